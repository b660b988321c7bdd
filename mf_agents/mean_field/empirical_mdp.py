"""The ordinary MDP that one agent faces in a fixed crowd, estimated row by row with no model class."""

from dataclasses import dataclass

import numpy as np

from mf_agents.mean_field.visits import Visits
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.compiling import compiled
from mf_envs.mean_field.timeline import Timeline


@dataclass(frozen=True, eq=False)
class EmpiricalReturn:
    """A policy's return in the empirical MDP, and what its sampling error depends on."""

    value: float
    policy: Floats  # (nodes, S, A)
    first_values: Floats  # (S,) the return from each first state
    next_values: Floats  # (nodes, S + 1) the discounted return after a node; in state S the episode is over
    occupancy: Floats  # (nodes, S, A) the probability of playing each row


class EmpiricalMDP:
    """Mean rewards and transition frequencies for each node, state and action.

    A row that was never visited is taken to be as good, or as bad, as anything that was seen.
    """

    def __init__(self, visits: Visits, first_states: Floats, legal: Mask, timeline: Timeline) -> None:
        self.legal, self.timeline, self._visits = legal, timeline, visits
        self.episodes = float(first_states.sum())
        self.initial = first_states / self.episodes
        self.counts = np.bincount(visits.rows, visits.counts, legal.size).reshape(legal.shape)
        self._starts = np.searchsorted(visits.rows, np.arange(legal.size + 1))
        self._frequencies = visits.counts / self.counts.flat[visits.rows]
        self.rewards = np.bincount(visits.rows, self._frequencies * visits.means, legal.size).reshape(
            legal.shape
        )
        self._nodes = visits.rows // legal[0].size
        self._reached = np.zeros((len(legal), len(first_states) + 1), dtype=bool)
        self._reached[self._nodes, visits.successors] = True

    def optimistic(self, policy: Floats | None = None, bonus: Floats | None = None) -> EmpiricalReturn:
        """Evaluate `policy`, or a best response, as if each row had one more sample of the best kind.

        That sample stands for the rare outcomes that the real ones have missed.
        """
        return self._evaluate(policy, 1 / (self.counts + 1), self.counts > 0, 1, bonus)

    def pessimistic(self, policy: Floats | None = None) -> EmpiricalReturn:
        """Evaluate `policy`, or a best response, as if each unvisited row were of the worst kind."""
        seen = self.counts > 0
        # A penalty on an action that the policy hardly plays says nothing about those that it does play.
        played = seen if policy is None else seen & (policy >= 0.01 / policy.shape[2])
        return self._evaluate(policy, (~seen).astype(np.float64), played if played.any() else seen, -1, None)

    def variances(self, next_values: Floats) -> Floats:
        """(nodes, S, A) the variance of one sample of a row's reward plus the value that follows."""
        return self._variances(self._returns(next_values), self._visits.scatters)

    def standard_error(self, first: EmpiricalReturn, second: EmpiricalReturn) -> float:
        """The standard error of `first.value - second.value`, by the delta method."""
        discounts = (self.timeline.discount**self.timeline.steps)[self._nodes]
        rows = self._visits.rows
        ours, theirs = discounts * first.occupancy.flat[rows], discounts * second.occupancy.flat[rows]
        influences = ours * self._returns(first.next_values) - theirs * self._returns(second.next_values)
        by_row = self._variances(influences, (ours - theirs) ** 2 * self._visits.scatters)
        gains = first.first_values - second.first_values
        by_start = self.initial @ (gains - self.initial @ gains) ** 2
        return float(np.sqrt((by_row / np.maximum(self.counts, 1)).sum() + by_start / self.episodes))

    def _returns(self, next_values: Floats) -> Floats:
        return self._visits.means + next_values[self._nodes, self._visits.successors]

    def _variances(self, outcomes: Floats, scatters: Floats) -> Floats:
        rows, size = self._visits.rows, self.legal.size
        deviations = outcomes - np.bincount(rows, self._frequencies * outcomes, size)[rows]
        squares = np.bincount(rows, scatters + self._visits.counts * deviations**2, size)
        return squares.reshape(self.legal.shape) / np.maximum(self.counts - 1, 1)

    def _evaluate(
        self, policy: Floats | None, doubts: Floats, known: Mask, sign: int, bonus: Floats | None
    ) -> EmpiricalReturn:
        """Each row gives the share `doubts` to the extreme of what is `known`: the best if `sign` is 1."""
        signed = np.where(known, sign * self.rewards, -np.inf)
        at_node = signed.max(axis=(1, 2), keepdims=True)
        # An unvisited row may be unlike the others of its node, which can be few.
        extremes = sign * np.where((self.counts > 0) & np.isfinite(at_node), at_node, signed.max())
        rewards = (1 - doubts) * self.rewards + doubts * extremes + (0 if bonus is None else bonus)
        table = self.legal.astype(np.float64) if policy is None else policy.copy()
        rows = (self._starts, self._visits.successors, self._frequencies)
        tree = (self.timeline.parents, self.timeline.branching)
        first_values, next_values = _backward(
            *rows, *tree, self.timeline.discount, rewards, doubts, self._reached, sign, table, policy is None
        )
        occupancy = _forward(*rows, *tree, self.initial, table)
        return EmpiricalReturn(
            float(self.initial @ first_values), table, first_values, next_values, occupancy
        )


@compiled
def _backward(
    starts: Ints,
    successors: Ints,
    frequencies: Floats,
    parents: Ints,
    branching: Floats,
    discount: float,
    rewards: Floats,
    doubts: Floats,
    reached: Mask,
    sign: int,
    policy: Floats,
    improve: bool,
) -> tuple[Floats, Floats]:
    """Backward induction. With `improve`, `policy` comes as the legal actions and leaves as the best ones."""
    n_nodes, n_states, n_actions = policy.shape
    first_values, next_values = np.zeros(n_states), np.zeros((n_nodes, n_states + 1))
    q = np.empty(n_actions)
    for node in range(n_nodes - 1, -1, -1):
        later, extreme, any_reached = next_values[node], -np.inf, reached[node].any()
        for state in range(n_states + 1):
            if reached[node, state] or not any_reached:
                extreme = max(extreme, sign * later[state])
        for state in range(n_states):
            rule, best = policy[node, state], -np.inf
            for action in range(n_actions):
                row, mean = (node * n_states + state) * n_actions + action, 0.0
                for k in range(starts[row], starts[row + 1]):
                    mean += frequencies[k] * later[successors[k]]
                doubt = doubts[node, state, action]
                q[action] = rewards[node, state, action] + (1 - doubt) * mean + doubt * sign * extreme
                if rule[action] > 0:
                    best = max(best, q[action])
            value, mass = 0.0, 0.0
            for action in range(n_actions):
                if improve and q[action] < best:
                    rule[action] = 0
                value += rule[action] * q[action]
                mass += rule[action]
            if improve:
                for action in range(n_actions):
                    rule[action] /= mass
            if parents[node] < 0:
                first_values[state] += branching[node] * value / mass
            else:
                next_values[parents[node], state] += discount * branching[node] * value / mass
    return first_values, next_values


@compiled
def _forward(
    starts: Ints,
    successors: Ints,
    frequencies: Floats,
    parents: Ints,
    branching: Floats,
    initial: Floats,
    policy: Floats,
) -> Floats:
    """The probability of playing each row. Mass that enters an unvisited row is lost."""
    n_nodes, n_states, n_actions = policy.shape
    occupancy, arrivals = np.zeros(policy.shape), np.zeros((n_nodes, n_states + 1))
    for node in range(n_nodes):
        present = initial if parents[node] < 0 else arrivals[parents[node]]
        for state in range(n_states):
            for action in range(n_actions):
                mass = branching[node] * present[state] * policy[node, state, action]
                occupancy[node, state, action] = mass
                row = (node * n_states + state) * n_actions + action
                for k in range(starts[row], starts[row + 1]):
                    arrivals[node, successors[k]] += mass * frequencies[k]
    return occupancy
