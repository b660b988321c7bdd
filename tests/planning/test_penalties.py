"""Illegal actions, rewards of -inf, and penalties that stand in for them."""

import numpy as np
import pytest

import mf_agents
import mf_envs
from mf_agents.planning.mean_field.scale import scale_of
from mf_agents.planning.mean_field.solving import METHODS

N_STATES = 6
RNG = np.random.default_rng(0)
TASTES, MOVES = RNG.random((N_STATES, 4)), RNG.dirichlet(np.full(N_STATES, 0.3), (N_STATES, 4))
FEW = np.tile(np.arange(4) == 3, (N_STATES, 1))
# Most states are left with a single action.
MOST = (np.arange(4) > 0) & ((np.arange(N_STATES) > 0)[:, None] | (np.arange(4) > 1))


def ruled_out(banned, penalty, horizon=5, units=1.0):
    """A congestion game whose `banned` actions pay the penalty, or are illegal if that is None."""

    def reward(h, mu):
        return units * (np.where(banned, penalty or 0, TASTES) - 5 * mu[:, None])

    legal = ~banned if penalty is None else None
    return mf_envs.MeanFieldModel(
        horizon, np.full(N_STATES, 1 / N_STATES), 4, MOVES, reward, legal=legal, discount=0.9
    )


def cliff(penalty):
    """Two roads, and a third action that leads to a state where every action pays the penalty."""
    moves = np.tile(np.eye(4)[1:], (4, 1, 1))
    return mf_envs.MeanFieldModel(
        2, [1, 0, 0, 0], 3, moves, lambda h, mu: np.tile([[0], [-mu[1]], [-2 * mu[2]], [penalty]], 3)
    )


@pytest.mark.parametrize("horizon", [5, None])
@pytest.mark.parametrize("banned", [FEW, MOST], ids=["few", "most"])
@pytest.mark.parametrize("objective", ["nash", "social"])
def test_a_penalty_changes_neither_the_answer_nor_the_target_nor_the_work(banned, horizon, objective):
    settings = {"objective": objective} | ({"restarts": 1} if objective == "social" else {})
    legal = mf_agents.solve(ruled_out(banned, None, horizon), **settings)
    for penalty in (-1e3, -1e13, -np.inf):
        result = mf_agents.solve(ruled_out(banned, penalty, horizon), **settings)
        assert result.status == legal.status != "stalled"
        assert result.details["tolerance"] == pytest.approx(legal.details["tolerance"])
        assert result.details["value"] == pytest.approx(legal.details["value"], abs=1e-3)
        assert result.iterations <= 3 * legal.iterations + 5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("penalty", [-1e3, -1e13])
def test_every_method_keeps_off_a_cliff(method, penalty):
    result = mf_agents.solve(cliff(penalty), method, tolerance=1e-3, iterations=2000)
    assert result.status == "converged"
    np.testing.assert_allclose(result.policy.table[0, 0], [2 / 3, 1 / 3, 0], atol=0.01)
    assert scale_of(cliff(penalty)).gap == pytest.approx(0.25)


def test_a_start_that_takes_the_penalty_is_put_right():
    model = ruled_out(FEW, -1e13)
    result = mf_agents.solve(model, start=model.table(None))
    assert result.status == "converged"
    assert result.certificate <= 1e-6 * mf_envs.exploitability(ruled_out(FEW, None), None)


@pytest.mark.parametrize("units", [1e-9, 1e9])
def test_the_scale_is_in_the_rewards_units(units):
    expected = units * mf_envs.exploitability(ruled_out(FEW, None), None)
    assert scale_of(ruled_out(FEW, -1e4, units=units)).gap == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(30))
def test_an_ordinary_games_scale_is_the_uniform_gap(random_model, seed):
    model = random_model(seed, horizon=2, n_states=2)
    assert scale_of(model).gap == pytest.approx(mf_envs.exploitability(model, None))


def savings(horizon, unaffordable):
    """What an agent can afford depends on the interest rate, which falls with the mean assets."""
    assets = np.linspace(0, 3, 7)

    def reward(h, mu):
        spent = 0.45 + (1.3 - 0.15 * mu @ assets) * assets[:, None] - assets
        return np.where(spent > 0, np.sqrt(np.abs(spent)), unaffordable)

    return mf_envs.MeanFieldModel(
        horizon, np.full(7, 1 / 7), 7, np.tile(np.eye(7), (7, 1, 1)), reward, discount=0.95
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("horizon", [5, None])
def test_every_method_avoids_what_the_density_forbids(method, horizon):
    model = savings(horizon, -np.inf)
    result = mf_agents.solve(model, method, iterations=150)
    assert result.certificate == pytest.approx(mf_envs.exploitability(model, result.policy))
    assert result.certificate <= (0.7 if method == "prior-descent" else 0.1) * scale_of(model).gap


@pytest.mark.parametrize("unaffordable", [-np.inf, -1e3, -1e13])
def test_a_penalty_that_depends_on_the_density_sets_no_scale(unaffordable):
    nash = mf_agents.solve(savings(5, unaffordable))
    assert nash.status == "converged"
    assert nash.details["tolerance"] < 1e-5
    social = mf_agents.solve(savings(5, unaffordable), objective="social", restarts=1)
    assert social.details["value"] >= nash.details["value"]


def test_the_lowest_float_serves_as_a_penalty():
    def roads(penalty):
        def reward(h, mu):
            return np.add.outer(-mu * [1, 2, 0], [0, 0, penalty])

        return mf_envs.MeanFieldModel(12, [1, 0, 0], 3, np.tile(np.eye(3), (3, 1, 1)), reward)

    lowest, forbidden = (mf_agents.solve(roads(each)) for each in (np.finfo(float).min, -np.inf))
    assert lowest.status == "converged"
    assert lowest.details == pytest.approx(forbidden.details, rel=1e-3, abs=1e-5)
