"""Real actions: the chain's moments, exact answers, and the envs."""

import inspect
from pathlib import Path

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch

import mf_agents
import mf_envs
from benchmarks import continuous as exact
from mf_envs import ContinuousPolicy, GaussianModel
from mf_envs.mean_field.catalogue import diffusions
from mf_envs.mean_field.continuous import grid_model, unlisted
from mf_envs.mean_field.continuous.grids import BOUNDARIES, Grid
from mf_envs.mean_field.continuous.moves import Moves, Noise
from mf_envs.mean_field.evaluation.tensors import TensorPass

X = (np.arange(30) + 0.5) / 5 - 3
BELL = np.exp(-2 * (X - 0.3) ** 2) / np.exp(-2 * (X - 0.3) ** 2).sum()


def line(**changes):
    settings = {
        "horizon": 3,
        "initial": BELL,
        "n_actions": 9,
        "drift": lambda h, x, a, mu: x + 0.3 * a,
        "reward": lambda h, x, a, mu: -(x[:, 0] ** 2) - a[:, 0] ** 2,
        "sigma": 0.15,
        "low": -3,
        "high": 3,
        "bins": 30,
        "actions": (-1, 1),
    }
    return GaussianModel(**settings | changes)


def plane(**changes):
    """Everything at once. Its functions work on arrays and on tensors."""
    settings = {
        "horizon": 3,
        "initial": np.random.default_rng(0).dirichlet(np.ones(132)),
        "n_actions": [2, 3],
        "drift": lambda h, x, a, mu, z: 1.2 * x + 0.3 * a + 3 * mu[:20, 1].sum() - 0.3 * z,
        "reward": lambda h, x, a, mu, z: -(x**2).sum(1) + a[:, 0] * (mu[:, 0].sum() - z),
        "terminal_reward": lambda mu, z: -(z + 1) * mu,
        "sigma": [0.2, 0.03],
        "low": -1,
        "bins": [12, 11],
        "actions": ([-1, 0], 1),
        "coupling": "state_action",
        "shocks": mf_envs.Shocks([0.5, 0.5], [[0.7, 0.3], [0.4, 0.6]]),
        "discount": 0.9,
    }
    return GaussianModel(**settings | changes)


def sampled_return(model, policy, population, n=20_000):
    envs, rng = gym.make_vec("mf/MeanField-v0", num_envs=n, model=model), np.random.default_rng(0)
    observations, total = envs.reset(seed=0, options={"population": population})[0], 0.0
    for h in range(model.horizon):
        observations, rewards, *_ = envs.step(policy.act(h, observations, rng))
        total += model.discretize().discount ** h * rewards.mean()
    return total


@pytest.mark.parametrize("sigma", [0, 0.01, 0.3, 0.5, 0.7, 1, 4, 30])
def test_moves_have_their_mean_and_variance_or_the_least_there_is(sigma):
    grid, means = Grid((0.0,), (801.0,), (801,), "reflect"), np.linspace(399, 402, 61)
    cells, probabilities = Moves(means[:, None], Noise(grid, np.array([[sigma]]))).listed()
    distances, beyond = cells + 0.5 - means[:, None], (means - 0.5) % 1
    assert probabilities.min() >= 0
    assert cells.shape[1] <= 5 + 12 * sigma
    for power, moment in enumerate([1, 0, np.maximum(sigma**2, beyond * (1 - beyond))]):
        np.testing.assert_allclose((probabilities * distances**power).sum(axis=1), moment, atol=1e-10)


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("sigma", [[0.2, 0.03], lambda h, x, a, mu, z: 0.05 * (2 + x[:, 0] + z)])
def test_the_listed_the_unlisted_and_the_torch_chain_agree(boundary, sigma, monkeypatch):
    listed, in_torch = (plane(boundary=boundary, sigma=sigma, device=device) for device in (None, "cpu"))
    monkeypatch.setattr(grid_model, "MOST_LISTED", 0)
    monkeypatch.setattr(unlisted, "MOST_MEANS", 2000)
    large = plane(boundary=boundary, sigma=sigma)
    table = np.random.default_rng(1).dirichlet(np.ones(6), (14, 132))

    def scores(model):
        gaps = [mf_envs.exploitability(model, table, temperature=tau) for tau in (0, 0.1)]
        return [*gaps, mf_envs.value(model, None, table), *mf_envs.q_values(model, table).ravel()]

    np.testing.assert_allclose(scores(large), scores(listed), atol=1e-12)
    assert mf_envs.value(in_torch, table) == pytest.approx(mf_envs.value(listed, table))
    flow = TensorPass(in_torch.discretize()).forward(torch.tensor(table)).flow
    np.testing.assert_allclose(flow, listed.crowd(table).flow, atol=1e-14)


@pytest.mark.parametrize("objective", ["nash", "social"])
def test_planners_work_on_an_unlisted_chain(objective, monkeypatch):
    crowded = {"reward": lambda h, x, a, mu: -(x[:, 0] ** 2) - a[:, 0] ** 2 - np.interp(x[:, 0], X, mu)}
    listed = line(**crowded)
    monkeypatch.setattr(grid_model, "MOST_LISTED", 0)
    one, other = (mf_agents.solve(m, objective=objective, iterations=40) for m in (listed, line(**crowded)))
    assert one.details["value"] == pytest.approx(other.details["value"], rel=1e-3)


def test_systemic_risk_converges_at_second_order_and_knows_its_error():
    errors = []
    for bins in (20, 40):
        result = mf_agents.solve(exact.banks(10, bins, bins + 1, sigma=1.0))
        errors.append(abs(result.details["value"] - exact.riccati(10, sigma=1.0)[0]))
        assert errors[-1] / 2 < result.details["discretization_error"] < 10 * errors[-1]
    assert 3 < errors[0] / errors[1] < 6


def test_agents_still_move_when_the_step_is_short():
    result = mf_agents.solve(exact.banks(400, 40, 41))
    assert result.details["value"] == pytest.approx(exact.riccati(400)[0], rel=0.015)
    x = np.array([[-0.31], [0.77]])
    np.testing.assert_allclose(result.policy.control(0, x), exact.riccati(400)[1][0] * (0.3 - x), atol=0.1)


def test_optimal_execution_follows_its_closed_form():
    model = gym.make("mf/OptimalExecution-v0").unwrapped.model
    inventories = mf_envs.flow(model, mf_agents.solve(model).policy) @ model.centres[:, 0]
    np.testing.assert_allclose(inventories, exact.mean_inventory(np.arange(50) / 10), atol=0.003)


@pytest.mark.parametrize(("strength", "low", "high"), [(1.0, 0, 0.06), (3.0, 0.6, 1)])
def test_kuramoto_synchronises_only_above_its_critical_strength(strength, low, high):
    model = gym.make("mf/Kuramoto-v0", strength=strength).unwrapped.model
    flow = mf_envs.flow(model, mf_agents.solve(model).policy)
    assert low <= abs(flow[70] @ np.exp(1j * model.centres[:, 0])) <= high


def test_a_control_is_scored_at_its_exact_actions():
    model, control = line(n_actions=2), ContinuousPolicy(lambda h, x: -0.4 * x)
    square, cost = BELL @ X**2, 0.0
    for _ in range(3):
        cost, square = cost + 1.16 * square, 0.88**2 * square + 0.15**2
    assert mf_envs.value(model, control) == pytest.approx(-cost, rel=1e-4)
    assert mf_envs.value(model, control, None) == pytest.approx(-cost, rel=1e-4)
    assert sampled_return(model, control, control) == pytest.approx(-cost, rel=0.03)
    assert mf_envs.best_response(model, control).table.shape == (3, 30, 2)
    assert 0 < mf_envs.exploitability(line(), control) < 0.1


def test_a_master_policy_reads_the_crowd_of_a_control():
    model, right = line(), ContinuousPolicy(lambda h, x: np.ones_like(x))
    follower = mf_envs.MasterPolicy(lambda h, mu: np.tile(np.eye(9)[8 * (mu @ X > 0.5)], (30, 1)))
    left_then_right = np.eye(9)[[0, 8, 8]][:, None].repeat(30, axis=1)
    assert mf_envs.value(model, follower, right) == pytest.approx(
        mf_envs.value(model, left_then_right, right)
    )


def test_a_random_control_is_scored_as_its_table_is():
    model = plane()
    table = np.random.default_rng(0).dirichlet(np.ones(6), (3, 132))
    control = ContinuousPolicy(lambda h, x, z: (np.tile(model.action_values, (len(x), 1, 1)), table[h]))
    assert mf_envs.exploitability(model, control) == pytest.approx(mf_envs.exploitability(model, table))


def test_samples_under_shocks_and_coupled_actions_match_the_score():
    model = plane(boundary="wrap", bins=[24, 22], initial=np.full(528, 1 / 528))
    policy = model.as_policy(np.random.default_rng(0).dirichlet(np.ones(6), (14, 528)))
    assert sampled_return(model, policy, policy) == pytest.approx(mf_envs.value(model, policy), abs=0.03)
    game, rng, total = mf_envs.FinitePopulation(model, 200, copies=200), np.random.default_rng(0), 0.0
    game.reset(rng)
    for h in range(3):
        total += 0.9**h * game.step(game.act(policy, rng), rng)[1].mean()
    assert total == pytest.approx(mf_envs.value(model, policy), abs=0.05)


def test_a_stationary_crowd_has_the_variance_of_its_autoregression():
    model = line(horizon=None, discount=0.9, sigma=0.3, n_actions=21)
    (density,) = mf_envs.flow(model, ContinuousPolicy(lambda h, x: -0.5 * x))
    assert density @ X**2 == pytest.approx(0.09 / (1 - 0.85**2), rel=0.01)
    assert mf_agents.solve(model).status == "converged"
    env = gym.make("mf/MeanField-v0", model=model)
    env.reset(seed=0)
    assert env.step(np.zeros(1))[0] in env.observation_space


def test_results_name_a_coarse_grid_and_a_crowded_wall():
    for coarse in (line(n_actions=2), line(bins=4, initial=[0, 0.5, 0.5, 0])):
        result = mf_agents.solve(coarse)
        assert result.status == "stalled"
        assert "raise bins and n_actions" in result.message
    result = mf_agents.solve(line(horizon=10, reward=lambda h, x, a, mu: x[:, 0]))
    assert "piles up at the wall x[0] = 3" in result.message
    assert "wall" not in mf_agents.solve(line()).message


def test_a_saved_result_keeps_its_control(tmp_path):
    policy = mf_agents.solve(line()).policy
    policy.save(tmp_path / "policy.npz")
    assert mf_envs.load_policy(tmp_path / "policy.npz").control(0, [[1.0]]) == policy.control(0, [[1.0]]) < 0


def test_every_env_clips_actions_and_names_bad_ones():
    model = line(sigma=0)
    one, batch = gym.make("mf/MeanField-v0", model=model), gym.make_vec("mf/MeanField-v0", 1, model=model)
    many = pettingzoo.make("parallel", "mf/MeanField-v0", model=model, n_agents=1)
    for env, wrap, position in [
        (one, np.array, lambda seen: seen[1]),
        (batch, lambda action: [action], lambda seen: seen[0, 1]),
        (many, lambda action: {"agent_0": action}, lambda seen: seen["agent_0"][1]),
    ]:
        before = position(env.reset(seed=0)[0])
        for action, message in [
            ([np.nan], "actions? must be finite"),
            ([0.1, 0.2], "actions? must have shape"),
        ]:
            with pytest.raises(ValueError, match=message):
                env.step(wrap(action))
        assert position(env.step(wrap([7.0]))[0]) == pytest.approx(before + 0.3)


@pytest.mark.parametrize(
    ("changes", "control", "message"),
    [
        ({"actions": (1, 1)}, None, "box of actions is empty"),
        ({"actions": 3}, None, "pair"),
        ({"actions": (0, np.inf)}, None, "high must be finite"),
        ({"n_actions": 1}, None, "n_actions must be an integer of at least 2"),
        ({"n_actions": 10**6, "actions": ([0, 0], 1)}, None, "fewer bins, actions or steps"),
        ({"sigma": lambda h, x, a, mu: x}, None, "sigma at step 0 must not be negative"),
        ({"legal": np.ones((30, 9), dtype=bool)}, None, "legal= lists discrete actions"),
        ({}, lambda h, x: x[:, 0], "actions at step 0 must have shape"),
        ({}, lambda h, x: np.hstack([x, x]), r"this model's have shape \(n, 1\)"),
        ({}, lambda h, x: np.nan * x, "actions at step 0 must be finite"),
    ],
)
def test_bad_input_is_named(changes, control, message):
    with pytest.raises(ValueError, match=message):
        mf_envs.value(line(**changes), control and ContinuousPolicy(control))


def test_a_result_plays_its_own_actions_on_another_grid():
    policy = mf_agents.solve(line()).policy
    # The same cells' centres but for ten more, and the same levels among others.
    wider = line(high=5, bins=40, initial=np.pad(BELL, (0, 10)), actions=(-2, 2), n_actions=33)
    assert mf_envs.value(wider, policy) == pytest.approx(mf_envs.value(line(), policy), rel=1e-5)
    means = [mf_envs.flow(model, policy)[1] @ X for model in (line(), line(actions=(-2, 2)))]
    assert means[1] == pytest.approx(means[0], rel=1e-4)
    assert mf_agents.solve(wider, start=policy).status == "converged"
    with pytest.raises(ValueError, match="axes"):
        mf_envs.value(plane(), policy)


def test_a_control_refuses_observations_that_it_would_misread():
    rng, homing = np.random.default_rng(0), ContinuousPolicy(lambda h, x: -x[:, :1])
    one_hot = gym.make_vec("mf/MeanField-v0", 2, model=line(), observation="one-hot").reset(seed=0)[0]
    for policy in (homing, line().as_policy(homing)):
        with pytest.raises(ValueError, match="one-hot"):
            policy.act(0, one_hot, rng)
    shocked = gym.make_vec("mf/MeanField-v0", 2, model=plane()).reset(seed=0)[0]
    with pytest.raises(ValueError, match="takes a shock"):
        ContinuousPolicy(lambda h, x, z=0: z * x[:, :2]).act(0, shocked, rng)


def test_a_control_that_draws_its_own_noise_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="scored at one draw"):
        mf_envs.value(line(), ContinuousPolicy(lambda h, x: rng.normal(size=x.shape)))


def test_the_error_of_a_control_is_that_of_its_exact_actions():
    # Uniform within a cell of width 0.2, a start's mean square is 0.2² / 12 larger. Halves show ¾ of that.
    growth = 0.75 * 0.2**2 / 12 * 1.16 * (1 + 0.88**2 + 0.88**4)
    error = line(n_actions=2).discretization_error(ContinuousPolicy(lambda h, x: -0.4 * x), factor=2)
    assert error.value == pytest.approx(growth, rel=0.02)
    with pytest.raises(ValueError, match="would hold"):
        line().discretization_error(factor=10**12)


def test_a_solution_stands_where_the_finer_grid_fails():
    def reward(h, x, a, mu):  # It holds only within the outer centres.
        return np.where(abs(x[:, 0]) > 2.91, np.nan, -(x[:, 0] ** 2) - a[:, 0] ** 2)

    result = mf_agents.solve(line(reward=reward))
    assert "error is unknown, since on a finer grid the reward at step 0 must be finite" in result.message
    assert result.details["value"] == pytest.approx(mf_agents.solve(line()).details["value"])


def test_scores_follow_tensors_that_an_optimiser_changes():
    sigma, last = torch.tensor(0.125, requires_grad=True), torch.zeros(30, requires_grad=True)
    model = line(sigma=sigma, terminal_reward=last, device="cpu")
    with torch.no_grad():
        sigma += 0.375
        last += 1
    for policy in (None, ContinuousPolicy(lambda h, x: -0.4 * x)):
        assert mf_envs.value(model, policy) == pytest.approx(mf_envs.value(line(sigma=0.5), policy) + 1)


def test_the_torch_chain_has_room_for_a_noise_that_grows_with_the_crowd():
    model = line(sigma=lambda h, x, a, mu: 30 * mu.max() ** 2 + 0 * x, device="cpu")
    crowd = model.discretize().crowd(None)
    flow = TensorPass(model.discretize()).forward(torch.tensor(crowd.policy)).flow
    np.testing.assert_allclose(flow, crowd.flow, atol=1e-14)


@pytest.mark.parametrize("sigma", [[0.2, 0.03], lambda h, x, a, mu, z: 0.05 * (2 + x[:, 0] + z)])
def test_one_agent_steps_as_a_batch_of_one_does(sigma):
    crowd, action = plane(sigma=sigma).crowd(None), [0.3, 0.9]
    for node in (1, 4, 7, 12):
        moved, paid = crowd.step(node, np.array([[0.9, -0.4]]), np.array([action]), np.random.default_rng(0))
        position, reward = crowd.step_one(node, [0.9, -0.4], action, np.random.default_rng(0))
        assert [*position, reward] == pytest.approx([*moved[0], *paid])


@pytest.mark.parametrize(
    "name", ["systemic_risk", "optimal_execution", "kuramoto", "linear_quadratic", "beach_bar"]
)
def test_a_games_bad_setting_is_named(name):
    for setting in inspect.signature(build := getattr(diffusions, name)).parameters:
        for bad in (np.nan, "many"):
            with pytest.raises(ValueError, match=setting):
                build(**{setting: bad})


def test_released_checkpoints_of_swarm_open_and_are_scored_anew():
    folder, settings = Path(__file__).parents[1] / "stored" / "swarm", {"horizon": 3, "bins": 8}
    learner = mf_agents.load(folder / "omle-1.npz", gym.make("mf/Swarm-v0", n_models=4, **settings))
    assert learner.learn(episodes=20).episodes == 80
    env = gym.make("mf/Swarm-v0", **settings)
    result = mf_agents.load(folder / "auto-2.npz", env).learn(iterations=0)
    assert result.certificate == pytest.approx(mf_envs.exploitability(env.unwrapped.model, result.policy))
    with pytest.raises(mf_envs.CheckpointError, match="another environment"):
        mf_agents.load(folder / "auto-2.npz", gym.make("mf/Swarm-v0", instance=1, **settings))
