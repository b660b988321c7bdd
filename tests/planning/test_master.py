"""The master planner and the bounds, against exact gaps on trees that can be listed."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import mf_agents
import mf_envs
from mf_agents import experiments
from mf_agents.planning.mean_field.master import bounds, networks
from mf_agents.planning.mean_field.master.paths import Paths, UnlistedPass
from mf_agents.planning.mean_field.master.settings import MasterSettings
from mf_envs import MasterPolicy, MeanFieldModel, Shocks

S = 5
WEATHER = Shocks([0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]])
MOVES = 0.9 * np.eye(S)[(np.arange(S)[:, None] + [-1, 0, 1]) % S] + 0.1 / S
SUN = np.array([[1, 0.5, 0, 0, 0], [0, 0, 0, 1, 0.5]])
QUICK = {"lattice_iterations": 4, "width": 8, "bounding_batches": 1, "updates": 1}


def ring(horizon=5, unit=1.0, extra=lambda mu: np.zeros((S, 3)), **options):
    def reward(h, mu, z):
        return unit * ((SUN[z] - 2 * mu)[:, None] - [0.1, 0, 0.1] + extra(mu))

    options = {"terminal_reward": lambda mu, z: unit * (SUN[z] - mu), "discount": 0.9} | options
    return MeanFieldModel(horizon, np.full(S, 1 / S), 3, MOVES, reward, shocks=WEATHER, **options)


def drifting(h, mu, z):
    weights = np.exp(3 * MOVES @ (SUN[z] - mu))
    return weights / weights.sum(axis=1, keepdims=True)


def sampled(model, policy, n, seed=0, **settings):
    return bounds.sampled_bounds(model, policy, n, MasterSettings(**settings), np.random.default_rng(seed))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "prior": [0.2, 0.5, 0.3]}])
@pytest.mark.parametrize("policy", [None, MasterPolicy(drifting)])
def test_sampled_bounds_hold_the_exact_gap_closely(policy, options):
    model = ring()
    exact, found = mf_envs.exploitability(model, policy, **options), sampled(model, policy, 200, **options)
    assert 0.6 * exact < found.low <= exact <= found.high < 1.4 * exact
    assert found.clairvoyant > exact
    assert found.value == pytest.approx(mf_envs.value(model, policy, **options), abs=0.05)


def test_bounds_hold_with_values_that_are_nonsense():
    model, policy = ring(), MasterPolicy(drifting)
    paths, rng = Paths(model, MasterSettings(batch_paths=500)), np.random.default_rng(0)
    nonsense = networks.Network(torch.tensor(rng.normal(size=(5, 2, S))))
    found = bounds.estimate(
        paths, lambda h, z, mu: torch.tensor(policy.rules(h, mu.numpy(), z)), nonsense, 500, rng
    )
    assert found.low < mf_envs.exploitability(model, policy) < found.high / 2


def test_rounding_is_not_taken_for_a_gap():
    # No action changes anything, so every policy is an equilibrium.
    moves = np.repeat(MOVES[:, :1], 3, axis=1)
    for unit in np.random.default_rng(0).uniform(1, 1e6, 8):
        reward = unit * np.outer(2 + SUN[0], np.ones(3))
        found = sampled(MeanFieldModel(5, np.full(S, 1 / S), 3, moves, reward, shocks=WEATHER), None, 10)
        assert found.low == 0 < found.high < 1e-12 * unit


def test_the_upper_limit_allows_for_losses_on_rare_paths():
    # Student's limit alone falls short of this mean in 7.5% of these samples.
    samples = np.random.default_rng(0).gamma(0.1, 10, size=(2000, 200))
    assert 0.015 < np.mean([bounds.upper_limit(sample) < 1 for sample in samples]) < 0.05


def test_a_first_step_that_overshoots_is_not_returned():
    # The uniform policy is nearly an equilibrium, and a step sends most of the crowd down one road.
    choose, toll = np.tile(np.eye(2), (2, 1, 1)), np.array([0, 0.01])
    model = MeanFieldModel(
        4, [0.5, 0.5], 2, choose, lambda h, mu, z: -np.outer(mu + toll, [1, 1]), shocks=WEATHER
    )
    result = mf_agents.solve(model, "master", iterations=1)
    assert mf_envs.exploitability(model, result.policy) <= mf_envs.exploitability(model, None)


def test_a_small_tree_gets_its_exact_gap_and_starts_their_mean():
    model, starts = ring(), np.eye(S)[[0, 2]]
    found = mf_agents.bound_exploitability(model, None)
    assert found.low == found.high == mf_envs.exploitability(model, None)
    found = mf_agents.bound_exploitability(model, None, 200, starts)
    mean = np.mean([mf_envs.exploitability(model.starting_at(start), None) for start in starts])
    assert 0.8 * mean < found.low < mean < found.high < 1.2 * mean


def test_a_forbidden_action_makes_both_bounds_infinite():
    model = ring(25, extra=lambda mu: np.where(np.eye(S, 3), -np.inf, 0))
    found = mf_agents.bound_exploitability(model, None, paths=30)
    assert found.low == found.high == np.inf


def test_it_learns_under_masks_and_bans_in_any_units():
    legal, shares = ~np.eye(S, 3, dtype=bool), []
    for unit in (2.0**-20, 2.0**20):
        model = ring(unit=unit, legal=legal, extra=lambda mu: np.where(np.eye(S, 3, -2), -np.inf, 0))
        result = mf_agents.solve(model, "master", iterations=70)
        assert result.status == "budget"
        assert result.certificate is None
        assert result.details["high"] == mf_envs.exploitability(model, result.policy)
        shares.append(result.details["high"] / unit)
    assert shares[0] == pytest.approx(shares[1], rel=1e-3)
    assert shares[0] < 0.02 * mf_envs.exploitability(ring(), None)


def test_at_a_temperature_it_finds_the_regularised_equilibrium():
    model, options = ring(3), {"temperature": 0.5, "prior": [0.6, 0.4, 0]}
    learned = mf_agents.solve(model, "master", iterations=70, **options).policy
    np.testing.assert_allclose(
        model.table(learned), mf_agents.solve(model, **options).policy.table, atol=0.03
    )


def test_solve_turns_to_it_for_a_large_tree_and_for_starts():
    result = mf_agents.solve(ring(25), callback=lambda record: record["iterations"] < 3)
    assert result.iterations == 3
    assert 0 < result.details["low"] < result.details["high"] == result.estimate
    result = mf_agents.solve(ring(), starts=lambda rng: rng.dirichlet(np.ones(S)), seconds=0)
    np.testing.assert_allclose(result.policy.rule(0, np.eye(S)[0], 1), 1 / 3)


@pytest.mark.parametrize("stop", [2, 6])
def test_a_saved_run_goes_on_as_if_it_had_never_stopped(tmp_path, stop):
    env = gym.make("mf/MeanField-v0", model=ring(22))
    whole, part = (mf_agents.make("master", env, **QUICK) for _ in range(2))
    expected = whole.learn(iterations=8)
    part.learn(iterations=stop)
    part.save(tmp_path / "agent.npz")
    result = mf_agents.load(tmp_path / "agent.npz", env).learn(iterations=8 - stop)
    assert result.details == expected.details
    result.policy.save(tmp_path / "policy.npz")
    at = 3, np.arange(S) / 10, 1
    np.testing.assert_array_equal(
        mf_envs.load_policy(tmp_path / "policy.npz").rule(*at), expected.policy.rule(*at)
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"starts": lambda rng: np.ones(S)}, "a start must sum to 1"),
        ({"starts": np.eye(3)}, "densities of shape"),
        ({"paths": 1}, "paths must be an integer of at least 2"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1, "prior": [1, 1, 1]}, "prior must sum to 1"),
        ({"policy": MasterPolicy(lambda h, mu, z: np.full((S, 3), np.nan))}, "must be finite"),
        ({"policy": MasterPolicy(lambda h, mu, z: np.full((S, 2), 0.5))}, "must have shape"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        mf_agents.bound_exploitability(ring(25), **{"policy": None} | options)


def test_a_random_reward_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="must not be random"):
        mf_agents.solve(ring(25, extra=lambda mu: rng.normal(size=(S, 3))))


def test_the_macroeconomy_follows_its_definition():
    model = gym.make("mf/Macroeconomy-v0", size=30).unwrapped.model
    wealth = np.repeat(np.geomspace(0.25, 99.25, 30) - 0.25, 5)
    income = np.tile(np.geomspace(0.35, 2.25, 5) - 0.25, 30)
    mu = np.random.default_rng(0).dirichlet(np.ones(150))
    ratio, productivity = (mu @ income) / (mu @ wealth), np.exp(model.shocks.values[5])
    cash = (1 + productivity * 0.36 * ratio**0.64) * wealth + productivity * 0.64 * ratio**-0.36 * income
    shares = (np.arange(20) + 0.5) / 20
    np.testing.assert_allclose(model.reward(4, mu, 5), -1 / np.outer(cash, shares))
    np.testing.assert_allclose(model.reward(127, mu, 5)[:, 0], -1 / cash)
    moves = model.transition(4, mu, 5)
    np.testing.assert_allclose(moves @ wealth, np.outer(cash, 1 - shares).clip(max=99), atol=1e-12)
    np.testing.assert_allclose(moves[5, 3].reshape(30, 5).sum(axis=0), [0.9, 0.1, 0, 0, 0])


def test_mfrl_solve_labels_its_bounds():
    sizes = {"horizon": 22, "size": 4, "incomes": 2, "n_actions": 2, "n_shocks": 2}
    solution = experiments.solve_env("Macroeconomy", sizes, settings={"iterations": 1})
    row = dict(zip(solution.table().header, *solution.table().rows, strict=True))
    assert 0 <= row["Gap at least"] <= row["Gap at most"] == solution.results["nash"].details["high"]


def test_a_grid_that_is_not_listed_gives_the_same_bounds(monkeypatch):
    def bounded():
        model = mf_envs.GaussianModel(
            4,
            np.full(12, 1 / 12),
            5,
            lambda h, x, a, mu, z: x + 0.2 * a + 0.1 * z - mu[0],
            lambda h, x, a, mu, z: -((x[:, 0] - z) ** 2) - a[:, 0] ** 2 - mu[(12 * x[:, 0]).astype(int)],
            *(0.1, 0, 1, 12),
            actions=(-1, 1),
            shocks=WEATHER,
        ).discretize()
        return UnlistedPass.suits(model), vars(sampled(model, None, 20))

    is_unlisted, expected = bounded()
    assert not is_unlisted
    monkeypatch.setattr("mf_envs.mean_field.continuous.grid_model.MOST_LISTED", 0)
    assert bounded() == (True, pytest.approx(expected))


@pytest.mark.parametrize("method", ["master", "mirror-descent"])
def test_numpys_false_stops_a_solve(method):
    assert mf_agents.solve(ring(2), method, callback=lambda record: np.False_).iterations == 1
