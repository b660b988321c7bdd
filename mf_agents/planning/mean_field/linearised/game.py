"""The linearised copy of a game with a horizon, on which a whole pass is one compiled call."""

from typing import NamedTuple

import numpy as np

from mf_agents.planning.mean_field.linearised import secants
from mf_agents.planning.mean_field.linearised.secants import Secants, best_form, predict
from mf_envs.checks import Floats, Ints
from mf_envs.compiling import borrowing, compiled
from mf_envs.mean_field import kernels
from mf_envs.mean_field.crowd import Crowd
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.rewards import RewardTables
from mf_envs.mean_field.rows import EpisodeRows
from mf_envs.mean_field.timeline import Links

# In a game with more policy entries, the sweeps outweigh the calls that a copy would spare.
MOST_ENTRIES = 2**16

_backward = kernels.backward.serial


class LinearisedGame(NamedTuple):
    """A crowd's arrays, which each pass overwrites where they depend on the density, and their secants.

    A function that ignores the density has secants with no rows.
    """

    rows: EpisodeRows
    reward_tables: RewardTables
    terminal: Floats
    links: Links
    flow: Floats
    rewards: Floats  # (nodes, outputs): the tables or the terms by state, whichever feel the density
    of_reward: Secants
    of_transition: Secants
    of_terminal: Secants


CONSTANT = secants.flat_at(np.zeros((0, 0)), np.zeros((0, 0)), 0, is_local=False)


def linearised(model: MeanFieldModel, crowd: Crowd) -> LinearisedGame | None:
    """The copy that stays as `crowd` is, until it is corrected. None if the game can have no copy."""
    line, reward, n_states = model.timeline, model.reward, model.n_states
    if line.stationary or crowd.policy.size > MOST_ENTRIES:
        return None
    features = _features(crowd.policy, crowd.flow, line.parents, model.by_state)
    rows, tables, terminal = crowd.rows, crowd.reward_tables, crowd.terminal
    of_reward = of_transition = of_terminal = CONSTANT
    rewards = CONSTANT.results
    if model.transitions.fixed is None:
        # Each node needs a matrix of its own, all with the same successors, and dense slopes for it.
        if len(rows.starts) > 1 or len(rows.probabilities) < line.n_nodes:
            return None
        if n_states > secants.MOST_DENSE or n_states * rows.probabilities.size > secants.MOST_SLOPES:
            return None
        of_transition = secants.flat_at(features, rows.probabilities, n_states, is_local=False)
        rows = rows._replace(probabilities=rows.probabilities.copy())
    if not reward.constant:
        tables = RewardTables(tables.tables.copy(), tables.phases, tables.by_state.copy())
        rewards = _rewards(model, tables)
        of_reward = secants.flat_at(features, rewards, n_states, is_local=True)
    if not reward.terminal_is_constant:
        of_terminal = secants.flat_at(crowd.flow[line.leaves + 1], terminal, n_states, is_local=True)
    functions = of_reward, of_transition, of_terminal
    return LinearisedGame(rows, tables, terminal.copy(), line.links, crowd.flow.copy(), rewards, *functions)


def correct(game: LinearisedGame, model: MeanFieldModel, crowd: Crowd) -> bool:
    """Make the copy agree with a real `crowd`. False if its transitions have other successors."""
    features = _features(crowd.policy, crowd.flow, model.timeline.parents, model.by_state)
    if game.of_transition is not CONSTANT:
        starts, successors, probabilities, _ = crowd.rows
        if probabilities.shape != game.rows.probabilities.shape:
            return False
        if not (
            np.array_equal(successors, game.rows.successors) and np.array_equal(starts, game.rows.starts)
        ):
            return False
        secants.correct(game.of_transition, features, probabilities)
    if game.of_reward is not CONSTANT:
        secants.correct(game.of_reward, features, _rewards(model, crowd.reward_tables))
    if game.of_terminal is not CONSTANT:
        secants.correct(game.of_terminal, crowd.flow[-len(crowd.terminal) :], crowd.terminal)
    return True


def _rewards(model: MeanFieldModel, tables: RewardTables) -> Floats:
    """A view (nodes, outputs) of the part that feels the density."""
    return tables.by_state if model.reward.is_separable else tables.tables.reshape(len(tables.tables), -1)


def count_slopes(game: LinearisedGame) -> int:
    return game.of_reward.dense_slopes.size + game.of_transition.dense_slopes.size


@compiled
def evaluate(game: LinearisedGame, policy: Floats, q: Floats) -> float:
    """A pass: the policy's exploitability in the copy. Its own Q-values go into `q`."""
    rows, reward_tables, terminal, links, flow, rewards, of_reward, of_transition, of_terminal = game
    (starts, successors, probabilities, matrices), (tables, phases, by_state) = rows, reward_tables
    parents = links[0]
    reward_form, transition_form = best_form(of_reward), best_form(of_transition)
    features = np.empty(max(of_reward.features.shape[1], of_transition.features.shape[1], flow.shape[1]))
    for node in range(len(policy)):
        present, arrivals, rule = flow[parents[node] + 1], flow[node + 1], policy[node]
        _fill_features(rule, present, features)
        if len(rewards):
            predict(of_reward, reward_form, node, features, rewards[node])
        pattern, matrix = matrices[node] % len(starts), probabilities[matrices[node]]
        if len(of_transition.results):
            predict(of_transition, transition_form, node, features, matrix)
            _keep_to_distributions(starts[pattern], matrix)
        arrivals.fill(0.0)
        kernels.push(starts[pattern], successors[pattern], matrix, rule, present, arrivals, (), ())
    for leaf in range(len(of_terminal.results)):
        predict(of_terminal, best_form(of_terminal), leaf, flow[leaf - len(terminal)], terminal[leaf])
    return _backward(
        starts,
        successors,
        probabilities,
        matrices,
        None,
        tables,
        phases,
        by_state,
        terminal,
        links,
        policy,
        flow,
        bool(np.False_),  # a literal would get a compilation of its own
        q,
        (),
        (),
    )


@compiled
def _features(policy: Floats, flow: Floats, parents: Ints, by_state: bool) -> Floats:
    n_nodes, n_states, n_actions = policy.shape
    features = np.empty((n_nodes, n_states * (1 if by_state else 1 + n_actions)))
    for node in range(n_nodes):
        _fill_features(policy[node], flow[parents[node] + 1], features[node])
    return features


@borrowing
def _fill_features(rule: Floats, present: Floats, features: Floats) -> None:
    n_states, n_actions = rule.shape
    for s in range(n_states):
        features[s] = present[s]
    if len(features) > n_states:
        for s in range(n_states):
            for a in range(n_actions):
                features[np.uint64(n_states + s * n_actions + a)] = present[s] * rule[s, a]


@borrowing
def _keep_to_distributions(starts: Ints, probabilities: Floats) -> None:
    """Far from the calls, a linear probability may be negative. The rows' sums hold by themselves."""
    negatives = 0
    for k in range(len(probabilities)):
        negatives += probabilities[k] < 0
    for row in range(len(starts) - 1 if negatives else 0):
        total = 1e-300
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            probabilities[k] = max(probabilities[k], 0.0)
            total += probabilities[k]
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            probabilities[k] *= 1 / total
