"""Legal actions, rewards of -inf, terminal rewards and random functions."""

import itertools

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import scipy.sparse
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test

import mf_envs
from mf_envs import MeanFieldModel

H, S, A = 2, 3, 3
LEGAL = np.array([[[0, 1, 1], [1, 0, 1], [1, 0, 0]], [[1, 1, 0], [0, 0, 1], [0, 1, 1]]], dtype=bool)
RNG = np.random.default_rng(0)
KERNELS, PAYOFFS = RNG.dirichlet(np.ones(S), (S, S, A)), RNG.normal(size=(S, S, A))
START = np.array([0.5, 0.3, 0.2])


def transition(h, mu):
    return np.where(LEGAL[h, :, :, None], np.tensordot(mu, KERNELS, 1), np.nan)


def reward(h, mu):
    return np.where(LEGAL[h], np.tensordot(mu, PAYOFFS, 1), np.nan)


def terminal(mu):
    return np.arange(S) - 3 * mu


@pytest.fixture
def model():
    return MeanFieldModel(
        H, START, A, transition, reward, legal=LEGAL, terminal_reward=terminal, discount=0.9
    )


def plain_value(policy, population):
    mu, own, total = START, START, 0.0
    for h in range(H):
        moves, rewards = np.nan_to_num(transition(h, mu)), np.nan_to_num(reward(h, mu))
        total += 0.9**h * np.einsum("s,sa,sa->", own, policy[h], rewards)
        own, mu = (np.einsum("s,sa,sat->t", *pair, moves) for pair in ((own, policy[h]), (mu, population[h])))
    return total + 0.9**H * own @ terminal(mu)


def test_scores_match_all_legal_pure_deviations(model):
    uniform = LEGAL / LEGAL.sum(axis=-1, keepdims=True)
    choices = [np.flatnonzero(row) for row in LEGAL.reshape(-1, A)]
    best = max(
        plain_value(np.eye(A)[np.reshape(pick, (H, S))], uniform) for pick in itertools.product(*choices)
    )
    assert mf_envs.value(model, None) == pytest.approx(plain_value(uniform, uniform), abs=1e-12)
    assert mf_envs.exploitability(model, None) == pytest.approx(
        best - plain_value(uniform, uniform), abs=1e-12
    )
    assert mf_envs.exploitability_by_type(model, None) == pytest.approx([mf_envs.exploitability(model, None)])
    assert not mf_envs.best_response(model, None).table[~LEGAL].any()


def test_mass_on_an_illegal_action_is_refused(model):
    with pytest.raises(ValueError, match=r"action 0 in state 0 at step 0 .* not legal"):
        mf_envs.exploitability(model, np.full((H, S, A), 1 / A))
    with pytest.raises(ValueError, match="not legal"):
        gym.make("mf/MeanField-v0", model=model, mode="generative").unwrapped.query(0, 0, 0, START)


@pytest.mark.parametrize("form", ["successors", "sparse"])
def test_an_illegal_move_may_lead_off_the_grid(form):
    targets = np.arange(3)[:, None] + [-1, 1]
    legal = (targets >= 0) & (targets < 3)
    if form == "sparse":
        moves = {"transition": scipy.sparse.csr_array((targets.reshape(-1, 1) == np.arange(3)) * 1.0)}
    else:
        moves = {"transition": np.ones((3, 2, 1)), "successors": targets[..., None]}
    model = MeanFieldModel(3, [1, 0, 0], 2, reward=np.zeros((3, 2)), legal=legal, **moves)
    assert mf_envs.flow(model, None).tolist() == [[1, 0, 0], [0, 1, 0], [0.5, 0, 0.5]]


def bridge():
    """State 1's second action is forbidden while more than half of the crowd is there."""

    def reward(h, mu):
        return np.array([[0, 0], [1, -np.inf if mu[1] > 0.5 else 2]])

    return MeanFieldModel(2, [1, 0], 2, np.tile(np.eye(2), (2, 1, 1)), reward)


def test_a_forbidden_action_counts_only_where_it_is_reached():
    def table(crossing, second):
        return np.array([[[1 - crossing, crossing], [0, 1]], [[1, 0], [1 - second, second]]])

    assert mf_envs.exploitability(bridge(), table(0.6, 0.1)) == np.inf
    assert mf_envs.value(bridge(), table(0.6, 0.1)) == -np.inf
    assert mf_envs.exploitability(bridge(), table(0.6, 0)) == pytest.approx(0.4)
    assert mf_envs.exploitability(bridge(), table(0.4, 1)) == pytest.approx(1.2)
    assert mf_envs.value(bridge(), table(0, 1), population=table(0.6, 0)) == 0


def test_a_state_with_no_allowed_action_is_refused():
    with pytest.raises(ValueError, match="state 1 has no legal action"):
        MeanFieldModel(1, [1, 0], 1, np.eye(2)[:, None], np.zeros((2, 1)), legal=[[True], [False]])
    with pytest.raises(ValueError, match="state 1 has no allowed action at step 0"):
        mf_envs.value(MeanFieldModel(1, [1, 0], 1, np.eye(2)[:, None], lambda h, mu: [[0], [-np.inf]]), None)


def test_envs_give_masks_and_pass_the_checkers(model):
    env = gym.make("mf/MeanField-v0", model=model).unwrapped
    (_, state), info = env.reset(seed=0)
    assert info["action_mask"].dtype == np.int8
    assert info["action_mask"].tolist() == env.action_masks().tolist() == LEGAL[0, state].tolist()
    check_env(env)
    check_env(gym.make("mf/MeanField-v0", model=model, mode="control").unwrapped)
    many = pettingzoo.make("parallel", "mf/MeanField-v0", model=model, n_agents=5)
    observations, infos = many.reset(seed=0)
    assert all(
        (infos[agent]["action_mask"] == LEGAL[tuple(seen)]).all() for agent, seen in observations.items()
    )
    parallel_api_test(many)


def test_an_illegal_action_plays_the_first_legal_one_in_every_env(model):
    first = np.eye(A)[LEGAL.argmax(axis=-1)]
    n, rng = 40_000, np.random.default_rng(0)
    envs = gym.make_vec("mf/MeanField-v0", n, model=model)
    envs.unwrapped.set_population(first)
    observations, infos = envs.reset(seed=0)
    assert (infos["action_mask"] == LEGAL[0, observations[:, 1]]).all()
    game = mf_envs.FinitePopulation(model, n)
    game.reset(rng)
    control = gym.make("mf/MeanField-v0", model=model, mode="control")
    control.reset()
    env = gym.make("mf/MeanField-v0", model=model)
    env.unwrapped.set_population(first)

    def alone(seed):
        env.reset(seed=seed)
        return sum(0.9**h * env.step(0)[1] for h in range(H))

    exact = plain_value(first, first)
    assert sum(0.9**h * envs.step(np.zeros(n, int))[1].mean() for h in range(H)) == pytest.approx(
        exact, abs=0.03
    )
    assert sum(0.9**h * game.step(np.zeros((1, n), int), rng)[1].mean() for h in range(H)) == pytest.approx(
        exact, abs=0.03
    )
    assert sum(0.9**h * control.step(first[h])[1] for h in range(H)) == pytest.approx(exact)
    assert np.mean([alone(seed) for seed in range(1500)]) == pytest.approx(exact, abs=0.12)


def test_a_mask_follows_the_density():
    env = gym.make("mf/MeanField-v0", model=bridge())
    for crossing, mask in ((0.4, [1, 1]), (0.6, [1, 0])):
        env.reset(seed=0, options={"population": np.tile([1 - crossing, crossing], (2, 2, 1))})
        env.step(1)
        assert env.unwrapped.action_masks().tolist() == mask
        assert env.step(1)[1] == sum(mask)


@pytest.mark.parametrize("part", ["reward", "transition", "terminal_reward"])
@pytest.mark.parametrize("seed", range(5))
def test_a_random_function_is_refused(part, seed):
    rng = np.random.default_rng(seed)
    parts = {"transition": np.full((2, 1, 2), 0.5), "reward": np.zeros((2, 1))}
    parts[part] = {
        "reward": lambda h, mu: 1e6 + np.full((2, 1), rng.integers(2)),
        "transition": lambda h, mu: np.eye(2)[rng.integers(2, size=(2, 1))],
        "terminal_reward": lambda mu: mu + 1e-4 * rng.normal(size=2),
    }[part]
    with pytest.raises(ValueError, match=r"must not be random.*common noise"):
        mf_envs.exploitability(MeanFieldModel(1, [1, 0], 1, **parts), None)


def test_a_separable_reward_equals_its_sum():
    table, moves = PAYOFFS[:H], KERNELS[0]
    separable = mf_envs.Separable(table, lambda h, mu: -(h + 1) * mu)
    models = [
        MeanFieldModel(H, START, A, moves, form, legal=LEGAL)
        for form in (separable, lambda h, mu: table[h] - (h + 1) * mu[:, None])
    ]
    for score in (mf_envs.value, mf_envs.exploitability):
        assert score(models[0], None) == pytest.approx(score(models[1], None), abs=1e-13)
    assert np.allclose(*(model.reward(1, START) for model in models))
