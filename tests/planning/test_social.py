import itertools

import gymnasium as gym
import numpy as np
import pytest
from scipy import optimize

import mf_agents
import mf_envs
from mf_agents.planning.mean_field import marginal
from mf_agents.planning.mean_field.marginal import Marginals


def test_the_hand_worked_social_optimum_is_stochastic(two_roads):
    result = mf_agents.solve(two_roads, objective="social")
    assert result.policy.table[0, 0, 0] == pytest.approx(0.4, abs=1e-4)
    assert result.details["value"] == pytest.approx(-0.64)
    assert (result.status, result.certificate) == ("estimated", None)


def assert_gradient(model, q_values):
    weights = model.table(None) * np.random.default_rng(0).random((2, *model.policy_shape))
    policy, other = weights / weights.sum(axis=-1, keepdims=True)
    crowd = model.crowd(policy)
    mass = (model.timeline.weights[:, None] * crowd.present)[..., None]
    change = mf_envs.value(model, policy + 1e-6 * (other - policy)) - mf_envs.value(model, policy)
    assert (mass * q_values(crowd) * (other - policy)).sum() == pytest.approx(change / 1e-6, abs=1e-5)


@pytest.mark.parametrize("settings", [{}, {"coupling": "state_action"}, {"fixed_moves": True, "local": True}])
def test_marginal_values_are_the_returns_gradient(finish, game, timeline, settings):
    model = game(timeline, **settings)
    assert_gradient(model, lambda crowd: finish(Marginals(model).q_values(crowd)))


def test_so_they_are_where_the_jacobians_are_too_large_to_hold(finish, game, monkeypatch):
    monkeypatch.setattr(marginal, "LARGEST_JACOBIAN", 0)
    model = game("tree")
    assert_gradient(model, lambda crowd: finish(Marginals(model).q_values(crowd)))


def test_no_nearby_policy_beats_the_social_optimum(game, timeline):
    model = game(timeline)
    result = mf_agents.solve(model, objective="social", restarts=1)
    assert result.status == "estimated"
    for weights in model.table(None) * np.random.default_rng(0).random((20, *model.policy_shape)) ** 4:
        nearby = 0.99 * result.policy.table + 0.01 * weights / weights.sum(axis=-1, keepdims=True)
        assert mf_envs.value(model, nearby) <= result.details["value"] + 1e-8


@pytest.mark.parametrize("coupling", ["state", "state_action"])
@pytest.mark.parametrize("seed", range(4))
def test_the_social_optimum_matches_brute_force(random_model, seed, coupling):
    model = random_model(seed, horizon=2, n_states=2, coupling=coupling)

    def loss(chances):
        return -mf_envs.value(model, np.stack([chances, np.subtract(1, chances)], axis=-1).reshape(2, 2, 2))

    on_grid = min(itertools.product(np.linspace(0, 1, 6), repeat=4), key=loss)
    brute_force = -optimize.minimize(loss, on_grid, bounds=[(0, 1)] * 4).fun
    found = mf_envs.value(model, mf_agents.solve(model, objective="social").policy)
    assert found == pytest.approx(brute_force, abs=1e-6)
    assert found >= mf_agents.solve(model).details["value"]


def test_a_supplied_gradient_equals_finite_differences(finish, random_policy):
    model = gym.make("mf/BeachBar-v0").unwrapped.model
    plain = mf_envs.MeanFieldModel(
        model.horizon, model.initial, model.n_actions, model.transition, model.reward
    )
    assert model.reward.gradient is not None
    policy = random_policy(model)
    supplied, differenced = (finish(Marginals(form).q_values(form.crowd(policy))) for form in (model, plain))
    np.testing.assert_allclose(supplied, differenced, atol=1e-5)


@pytest.mark.parametrize("bribe", [1, 100])
def test_a_stationary_optimum_keeps_out_of_a_trap(bribe):
    # Action 1 ruins an agent, whom the bribe may tempt. All mixed policies end there, and have no slope.
    moves = np.eye(3)[[[1, 2], [0, 2], [2, 2]]]
    model = mf_envs.MeanFieldModel(
        None, [1, 0, 0], 2, moves, [[1, bribe], [1, bribe], [-1, -1]], discount=0.9
    )
    result = mf_agents.solve(model, objective="social", restarts=0)
    assert result.details["value"] == pytest.approx(10)


def test_among_equal_long_runs_the_best_way_there_is_taken():
    moves = np.eye(2)[[[1, 1, 1], [1, 1, 1]]]
    model = mf_envs.MeanFieldModel(None, [1, 0], 3, moves, [[0, 5, 1], [2, 2, 2]], discount=0.9)
    assert mf_agents.solve(model, objective="social").policy.table[0, 0] == pytest.approx([0, 1, 0])


def test_an_optimum_at_kinks_matches_its_linear_programme():
    # Cabs share each zone's fares, so the fleet earns price * min(cabs, demand) there.
    rng, horizon, n_zones = np.random.default_rng(0), 5, 6
    moves = rng.dirichlet(np.full(n_zones, 0.2), (n_zones, 3))
    demand, price = rng.dirichlet(np.full(n_zones, 3), horizon), rng.uniform(1, 2, n_zones)
    costs, start = np.array([0, 0.1, 0.2]), np.full(n_zones, 1 / n_zones)

    def fares(h, mu):
        return (price * demand[h] / np.maximum(mu, demand[h]))[:, None] - costs

    # The unknowns are the occupancies, and then the rides.
    size = horizon * n_zones
    cabs = np.kron(np.eye(size), np.ones(3))
    balance = cabs - np.kron(np.eye(horizon, k=-1), moves.reshape(-1, n_zones).T)
    programme = optimize.linprog(
        np.append(np.tile(costs, size), -np.tile(price, horizon)),
        np.hstack([-cabs, np.eye(size)]),
        np.zeros(size),
        np.hstack([balance, np.zeros((size, size))]),
        np.pad(start, (0, size - n_zones)),
        [(0, None)] * 3 * size + [(0, most) for most in demand.ravel()],
    )
    model = mf_envs.MeanFieldModel(horizon, start, 3, moves, fares)
    result = mf_agents.solve(model, objective="social", restarts=0)
    assert result.details["value"] == pytest.approx(-programme.fun, rel=1e-4)


def test_a_smooth_optimum_is_reached_in_few_passes():
    """With a linear cost of crowding, the optimum is the equilibrium at twice that cost."""
    size, rng = 20, np.random.default_rng(3)
    moves = np.eye(size)[(np.arange(size)[:, None] + [-1, 0, 1]) % size]
    tastes = np.cos(np.linspace(0, 2 * np.pi, size))[:, None] + 0.1 * rng.random((size, 3))
    start = rng.dirichlet(np.full(size, 3))

    def game(cost):
        return mf_envs.MeanFieldModel(10, start, 3, moves, lambda h, mu: tastes - cost * mu[:, None])

    result = mf_agents.solve(game(10), objective="social", iterations=2000)
    assert result.status == "estimated"
    tolled = mf_agents.solve(game(20), tolerance=1e-8).policy
    assert result.details["value"] == pytest.approx(mf_envs.value(game(10), tolled), abs=1e-5)


def test_a_stationary_optimum_shares_out_a_crowd_that_stays_put():
    """Moving costs, so all stay, and a mass m in a cell earns m (taste - cost · m). Marginals are equal."""
    size, cost = 12, 8
    tastes = np.random.default_rng(0).random(size)
    moves = np.eye(size)[(np.arange(size)[:, None] + [-1, 0, 1]) % size]

    def reward(h, mu):
        return (tastes - cost * mu)[:, None] - [0.1, 0, 0.1]

    model = mf_envs.MeanFieldModel(None, np.eye(size)[0], 3, moves, reward, discount=0.9)
    result = mf_agents.solve(model, objective="social", restarts=0, iterations=2000)
    masses = 1 / size + (tastes - tastes.mean()) / (2 * cost)
    assert result.status == "estimated"
    assert result.details["value"] == pytest.approx(10 * masses @ (tastes - cost * masses), abs=1e-5)
    assert mf_envs.flow(model, result.policy)[0] == pytest.approx(masses, abs=1e-3)
