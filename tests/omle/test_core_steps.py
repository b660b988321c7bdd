"""Each algorithm's core steps by hand: the likelihood, the radius, the adversary and the elimination."""

import numpy as np
import pytest

import mf_agents
from mf_envs import FiniteClass, MeanFieldModel


def wins(request, outcomes):
    """A reply in which every step plays action 0, and episode i wins the prize if `outcomes[i]`."""
    states = np.column_stack([np.zeros(request.episodes, int), outcomes, outcomes])
    return mf_agents.ProbeEpisodes(states, np.zeros((request.episodes, 2), int), states[:, :2].astype(float))


def doors(*chances):
    """Each action wins the prize with its own probability."""
    rows = np.tile([[1 - chance, chance] for chance in chances], (2, 1, 1))
    return MeanFieldModel(2, [1, 0], len(chances), rows, np.outer([0, 1], np.ones(len(chances))))


def test_the_literal_radius_is_log_2mkh_over_delta(coin, env_of):
    # Two wins, and a radius of log(2 × 3 × 5 × 2 / 0.05) = log 1200: the ratios are 900 and 1600.
    members = FiniteClass([coin(0.9), coin(0.9 / 30), coin(0.9 / 40)])
    agent = mf_agents.make("omle", env_of(members[0], members), literal=True, rounds=5)
    agent.tell(wins(agent.ask(), [1, 1]))
    assert agent.result().details["confidence_set"] == [0, 1]


def test_each_member_is_scored_at_its_own_flow(env_of):
    def follower(first):
        """The first step wins with probability `first`, and the second with the winners' share."""
        return MeanFieldModel(
            2, [1, 0], 1, lambda h, mu: np.tile(mu if h else [1 - first, first], (2, 1, 1)), [[0], [1]]
        )

    members = FiniteClass([follower(0.2), follower(0.7)])
    assert members.log_likelihood(None, [[0, 1, 1]], [[0, 0]]) == pytest.approx(np.log([0.04, 0.49]))


@pytest.mark.parametrize("seed", range(4))
def test_the_adversary_deviates_where_some_model_gains_most(seed, env_of):
    # No reply can tell the members apart. Whichever is solved, the last or else the first gains most.
    members = FiniteClass([doors(0.5, 0.8, 0, 0), doors(0.5, 0, 0.6, 0), doors(0.5, 0, 0, 0.9)])
    agent = mf_agents.make("omle", env_of(members[0], members), seed, literal=True, epsilon=0.01)
    for _ in range(3):
        agent.tell(wins(agent.ask(), [1, 0]))
    request = agent.ask()
    planned, deviation = (policy.table[0, 0].argmax() for policy in (request.population, request.policy))
    assert deviation == (1 if planned == 3 else 3)
    assert agent.result().estimate == pytest.approx(0.8 if planned == 3 else 0.9, abs=0.03)


def test_the_default_probe_seeks_the_row_that_tells_the_models_apart(env_of):
    # Action 2 is never a best response, but only its row differs much.
    members = FiniteClass([doors(0.9, 0.88, 0.05), doors(0.88, 0.9, 0.6)])
    agent = mf_agents.make("omle", env_of(members[0], members), epsilon=0.001)
    agent.tell(wins(agent.ask(), [1]))
    assert agent.ask().policy.table[0, 0, 2] == pytest.approx(0.9)


@pytest.mark.parametrize("literal", [False, True])
def test_control_explores_with_the_most_optimistic_model(literal, env_of):
    members = FiniteClass([doors(0.6, 0.1), doors(0.5, 0.9)])
    agent = mf_agents.make("omle", env_of(members[0], members), objective="social", literal=literal)
    request = agent.ask()
    agent.tell(wins(request, [1] * request.episodes))
    assert agent.result().details["confidence_set"] == [0, 1]
    assert agent.ask().population.table[0, 0].tolist() == [0, 1]


def test_regret2pac_returns_the_drawn_policy_with_the_best_mean_return(env_of):
    members = FiniteClass([doors(0.8, 0.0), doors(0.8, 1.0)])
    settings = {"objective": "social", "literal": True, "rounds": 2, "epsilon": 0.5, "fit_episodes": 0}
    agent = mf_agents.make("omle", env_of(members[0], members), delta=0.001, **settings)
    # The first round cannot tell the members apart, so the optimist's action 1 is among those played.
    agent.tell(wins(agent.ask(), [1, 1]))
    assert agent.learn().policy.table[0, 0].tolist() == [1, 0]
    assert {policy.table[0, 0, 0] for policy in agent.learner.state.conversion.drawn} == {0, 1}


def answer_with(agent, rows):
    """Answer the queries with counts in proportion to the action's row."""
    request = agent.ask()
    hits = np.rint(request.samples * np.take(rows, request.actions)).astype(int)
    agent.tell(mf_agents.QueryCounts(np.column_stack([request.samples - hits, hits])))
    return sorted(agent.result().details["confidence_set"])


def test_the_literal_bridge_eliminates_at_half_its_radii(coin, env_of):
    settings = {"literal": True, "grid": 1, "alignment": 0.2}
    # No ball of radius 0.02 holds more than half, so line 5 keeps those within 0.01 in ℓ1.
    members = FiniteClass([coin(chance) for chance in (0.304, 0.306, 0.6, 0.9)])
    assert answer_with(mf_agents.make("bridge", env_of(members[0], members), **settings), [0.3, 0.5]) == [0]
    # Most agree, so the bridge is theirs, and line 11 keeps those within 0.1.
    members = FiniteClass([coin(chance) for chance in (0.34, 0.36, 0.9, 0.9, 0.9)])
    assert answer_with(mf_agents.make("bridge", env_of(members[0], members), **settings), [0.3, 0.5]) == [0]


def test_the_default_bridge_queries_where_the_models_differ_and_drops_the_unlikely(coin, env_of):
    members = FiniteClass([coin(0.99), coin(0.9), coin(0.1)])
    agent = mf_agents.make("bridge", env_of(members[0], members))
    assert not agent.ask().actions.any()
    # Four wins have the likelihoods 0.96, 0.66 and 0.0001.
    assert answer_with(agent, [1.0, 0.5]) == [0, 1]
