"""The linearised copy: it learns a model from real passes, spares calls, and never decides a certificate."""

import numpy as np
import pytest
import scipy.sparse

import mf_agents
import mf_envs
from benchmarks import solver_games
from mf_agents.planning.mean_field.linearised.game import correct, evaluate, linearised
from mf_envs import MeanFieldModel, Separable, Shocks

N_STATES = 4
RNG = np.random.default_rng(0)
TASTES, MOVES = RNG.random((N_STATES, 3)), RNG.dirichlet(np.ones(N_STATES), (N_STATES, 3))
PAYOFFS = RNG.normal(size=(N_STATES, 3, N_STATES * 3))


def states(mu):
    return mu.reshape(N_STATES, -1).sum(axis=1)


# The parts of games that a copy can match exactly, with the real passes that this may take.
EXACT = {
    "own state": ({"reward": lambda h, mu, *z: TASTES - (1 + h + sum(z)) * states(mu)[:, None]}, 2),
    "logarithm": ({"reward": lambda h, mu, *z: TASTES - np.log(states(mu) + 1e-20)[:, None]}, 2),
    "separable": ({"reward": Separable(TASTES, lambda h, mu, *z: -2 * states(mu))}, 2),
    "own pair": ({"reward": lambda h, mu, *z: TASTES - 3 * mu, "coupling": "state_action"}, 2),
    "all states": ({"reward": lambda h, mu, *z: PAYOFFS[..., :N_STATES] @ states(mu)}, 30),
    "all pairs": ({"reward": lambda h, mu, *z: PAYOFFS @ mu.ravel(), "coupling": "state_action"}, 400),
    "moves": ({"transition": lambda h, mu, *z: 0.7 * MOVES + 0.3 * states(mu)}, 30),
    "terminal": ({"terminal_reward": lambda mu, *z: -5 * mu}, 2),
}


def game_with(parts, **settings):
    usual = {"initial": np.full(N_STATES, 1 / N_STATES), "transition": MOVES, "reward": TASTES}
    return MeanFieldModel(3, n_actions=3, **usual | settings | parts)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"coupling": "state_action", "discount": 0.9},
        {"shocks": Shocks([0.3, 0.7], np.full((2, 2), 0.5)), "legal": TASTES.min(axis=1)[:, None] < TASTES},
    ],
    ids=["chain", "pairs", "masked tree"],
)
@pytest.mark.parametrize("kind", EXACT)
def test_a_copy_comes_to_score_new_policies_as_the_model_does(kind, settings, random_policy):
    parts, passes = EXACT[kind]
    model = game_with(parts, **settings)
    game = linearised(model, model.crowd(None))
    for seed in range(passes):
        assert correct(game, model, model.crowd(random_policy(model, seed)))
    unseen, q = random_policy(model, 1000), np.empty(model.policy_shape)
    assert evaluate(game, unseen, q) == pytest.approx(mf_envs.exploitability(model, unseen), rel=1e-4)
    np.testing.assert_allclose(q, model.crowd(unseen).q_values(unseen), atol=1e-3)


def test_passes_of_a_copy_leave_the_real_crowd_alone(game, random_policy):
    model = game("tree", "state_action")
    crowd, same = model.crowd(None), model.crowd(None)
    copy = linearised(model, crowd)
    correct(copy, model, model.crowd(random_policy(model, 0)))
    evaluate(copy, random_policy(model, 1), np.empty(model.policy_shape))
    np.testing.assert_array_equal(crowd.q_values(), same.q_values())
    np.testing.assert_array_equal(crowd.flow, same.flow)


@pytest.mark.parametrize("family", [solver_games.congestion, solver_games.log_congestion])
def test_a_crowd_game_takes_a_handful_of_real_passes(family):
    model = solver_games.build(family, 7, 6, 3)
    result = mf_agents.solve(model)
    assert result.status == "converged"
    assert result.iterations <= 8 < mf_agents.solve(model, "mirror-descent", step_size=0.1).iterations


def test_every_gap_in_the_history_is_one_that_the_real_functions_gave():
    seen = []

    def reward(h, mu):
        seen.append(h)
        return TASTES - np.abs(np.sin(9 * mu))[:, None]

    model = game_with({"reward": reward})
    result = mf_agents.solve(model, iterations=12)
    assert len(seen) >= 3 * len(result.history)
    assert result.certificate == min(record["exploitability"] for record in result.history)
    assert result.certificate == pytest.approx(mf_envs.exploitability(model, result.policy), abs=1e-14)


def test_a_game_whose_successors_change_is_solved_without_a_copy():
    def transition(h, mu):
        # The crowd at state 0 pushes everyone on, so the pattern depends on the density.
        moves = solver_games.ring(N_STATES)
        pushed = max(0.0, mu[0] - 0.26)
        return scipy.sparse.csr_array(
            ((1 - pushed) * moves + pushed * np.roll(moves, 1, 2)).reshape(-1, N_STATES)
        )

    model = game_with({"transition": transition, "reward": lambda h, mu: TASTES - 3 * mu[:, None]})
    result = mf_agents.solve(model)
    assert result.status == "converged"
    assert mf_envs.exploitability(model, result.policy) <= result.details["tolerance"]
