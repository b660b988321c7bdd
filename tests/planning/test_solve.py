import gymnasium as gym
import numpy as np
import pytest

import mf_agents
import mf_envs
from mf_agents.planning.mean_field.solving import METHODS
from mf_envs.mean_field.projection import project
from mf_envs.registration import MEAN_FIELD

CLASSIC = [method for method in METHODS if method != "auto"]

# The benchmarks solve these at their full size.
SMALLER = {
    "mf/GraphonSIS-v0": {"n_classes": 11, "horizon": 15},
    "mf/Braess-v0": {"horizon": 20, "time_step": 0.25},
}


def model_of(name, **settings):
    return gym.make(name, **settings).unwrapped.model


def circling_game(seed):
    """Skew-symmetric payoffs, around whose equilibria ascent methods circle."""
    rng = np.random.default_rng(seed)
    payoffs, moves = rng.normal(size=(6, 6)), rng.dirichlet(np.full(6, 0.1), (6, 4))
    skew = payoffs - payoffs.T
    return mf_envs.MeanFieldModel(4, np.full(6, 1 / 6), 4, moves, lambda h, mu: np.tile(mu @ skew, (4, 1)).T)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_approaches_the_hand_worked_equilibrium(two_roads, method):
    result = mf_agents.solve(two_roads, method, tolerance=1e-3, iterations=2000)
    assert result.status == "converged"
    assert result.policy.table[0, 0, 0] == pytest.approx(0.8, abs=0.01)
    assert result.certificate == pytest.approx(mf_envs.exploitability(two_roads, result.policy), abs=1e-15)


@pytest.mark.parametrize("env_id", [name for name in MEAN_FIELD if name != "mf/MeanField-v0"])
def test_auto_solves_every_built_in_game(env_id):
    model = model_of(env_id, **SMALLER.get(env_id, {})).discretize()
    uniform = mf_envs.exploitability(model, None)
    result = mf_agents.solve(model)
    assert result.status == "converged"
    assert mf_envs.exploitability(model, result.policy) <= max(1e-6 * uniform, 1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_auto_solves_games_that_circle(seed):
    assert mf_agents.solve(circling_game(seed)).status == "converged"


@pytest.mark.parametrize("sizes", [(1, 3, 2), (3, 1, 2), (3, 3, 1), (4, 4, 3)])
@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e5), (0, 1)])
def test_auto_ignores_the_rewards_units(random_model, sizes, scale, shift):
    result = mf_agents.solve(random_model(5, *sizes, "state_action", scale=scale, shift=shift))
    assert result.status == "converged"
    if scale:
        assert mf_envs.exploitability(random_model(5, *sizes, "state_action"), result.policy) < 1e-5


def test_large_games_take_the_unrolled_kernels_to_the_same_answer():
    large = model_of("mf/Garnet-v0", size=400, horizon=100)
    assert all(large.transitions.unrolled)
    policy = mf_agents.solve(large, iterations=5).policy
    transition, value, best = large.transition(0, large.initial), np.zeros(400), np.zeros(400)
    for h, density in reversed(list(enumerate(mf_envs.flow(large, policy)))):
        value = (policy.table[h] * (large.reward(h, density) + transition @ value)).sum(axis=1)
        best = (large.reward(h, density) + transition @ best).max(axis=1)
    assert mf_envs.exploitability(large, policy) == pytest.approx(large.initial @ (best - value))


def test_a_game_with_no_equilibrium_ends_as_stalled():
    # Whichever action is at least as popular as the other pays less, so someone always gains.
    def reward(h, mu):
        return np.array([[0.0, 1.0]] if mu[0, 0] >= 0.5 else [[1.0, 0.0]])

    result = mf_agents.solve(mf_envs.MeanFieldModel(1, [1], 2, np.ones((1, 2, 1)), reward, "state_action"))
    assert (result.status, result.certificate) == ("stalled", pytest.approx(0.5))
    assert "Not converged" in result.message


@pytest.mark.parametrize("method", CLASSIC)
def test_an_unfinished_run_returns_its_best_policy(method):
    model = model_of("mf/SIS-v0")
    result = mf_agents.solve(model, method, iterations=30)
    assert (result.status, result.iterations) == ("budget", 30)
    assert result.certificate <= min(record["exploitability"] for record in result.history)
    assert result.certificate == pytest.approx(mf_envs.exploitability(model, result.policy))


def test_a_warm_start_is_used():
    model = model_of("mf/BeachBar-v0")
    cold = mf_agents.solve(model)
    assert mf_agents.solve(model, start=cold.policy).iterations == 0
    assert mf_agents.solve(model, start=mf_envs.best_response(model, cold.policy)).status == "converged"


def test_the_proximal_step_is_the_papers_map(random_model, random_policy):
    model = random_model(0, n_actions=4)
    policy = random_policy(model)
    q = model.crowd(policy).q_values(policy)
    stepped = project(policy + q / 2)
    np.testing.assert_allclose(stepped.sum(axis=-1), 1)
    assert stepped.min() >= 0
    for candidate in np.random.default_rng(0).dirichlet(np.full(4, 0.3), 200):
        objective = [(q * u - (policy - u) ** 2).sum(axis=-1) for u in (stepped, candidate)]
        assert (objective[0] >= objective[1]).all()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "mirror_descent"}, "Did you mean 'mirror-descent'"),
        ({"objective": "control"}, "objective"),
        ({"method": "proximal", "objective": "social"}, "use method"),
        ({"step_size": 1}, "tunes itself"),
        ({"method": "fixed-point", "step_size": 2}, "between 0 and 1"),
        ({"tolerance": -1}, "tolerance"),
    ],
)
def test_bad_settings_are_named(two_roads, settings, cause):
    with pytest.raises(ValueError, match=cause):
        mf_agents.solve(two_roads, **settings)
