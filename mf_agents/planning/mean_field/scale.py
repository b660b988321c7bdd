"""The size of a game's incentives, from which default targets come, whatever a dominated action costs.

The uniform policy's gap is the usual measure. But users often rule an action out by a huge penalty,
and then that gap measures the penalty. So actions whose disadvantage lies far above all the others
are left out of the uniform policy, as illegal ones are.
"""

import math
from dataclasses import dataclass

import numpy as np

from mf_agents.planning.mean_field import kernels
from mf_agents.planning.mean_field.iterates import Point
from mf_envs import masks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation.crowd import Crowd, present
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.numerics.compiling import compiled

# A disadvantage is a penalty if it is this many times the mean of the smaller ones.
PENALTY_RATIO = 30.0
# Leaving actions out must shrink the gap this much to be worth a departure from the uniform policy.
MATERIAL_RATIO = 4.0
# Leaving actions out changes the density, at which others may be penalised in turn.
MOST_ROUNDS = 4
RESOLUTION = 1e-12
# Values this close, as a share of their size, are equal as far as float64 can tell.
ROUNDING = 1e-15


@dataclass(frozen=True, eq=False)
class Scale:
    """The size of what can be gained and lost in a game.

    Attributes:
        crowd: The crowd of the reference policy, which is uniform over the actions that are neither
            illegal nor penalised. In a game with no penalty it is the uniform policy.
        gap: That policy's exploitability. It is always finite, and zero if the policy is an equilibrium.
        return_range: The spread of the returns that those actions can earn in that crowd.
        rounding: The error of float64 in a return of this game.
        q_spread: What a typical decision can lose: the spread of one state's Q-values. It is positive,
            and at least the temperature.
    """

    crowd: Crowd
    gap: float
    return_range: float
    rounding: float
    q_spread: float

    def target(self, share: float, resolution: float = RESOLUTION) -> float:
        """`share` of the gap, but at least `resolution` of the return's range, and the rounding error."""
        return max(share * self.gap, resolution * self.return_range, self.rounding)


def scale_of(model: MeanFieldModel, uniform: Point | None = None) -> Scale:
    """The scale of a model with discrete states, given the uniform policy's point if that is at hand.

    It costs two or three passes. Multiplying the rewards by a constant multiplies the scale by it.
    Raising a dominated action's penalty, even to -inf, leaves the scale as it is.
    """
    point = uniform or Point.of(model, model.table(None))
    for _ in range(MOST_ROUNDS):
        if (threshold := _penalty_threshold(point)) is None:
            break
        q = point.optimal_q
        trimmed = Point.of(
            model, masks.restricted(point.policy, q.max(axis=-1, keepdims=True) - q <= threshold)
        )
        if math.isfinite(point.gap) and point.gap <= MATERIAL_RATIO * trimmed.gap:
            break
        point = trimmed
    crowd, weights = point.crowd, model.timeline.weights
    _, regret, spread = _disadvantages(point.q, crowd.policy, crowd.visited, weights, math.inf)
    lowest, highest = _reward_bounds(crowd, crowd.policy, crowd.visited, crowd.flow)
    counts = np.append(weights, model.discount * weights[model.timeline.leaves])
    return_range = float(counts @ (highest - lowest))
    rounding = ROUNDING * float(counts @ np.maximum(highest, -lowest))
    if model.timeline.stationary:
        # Its values come from a linear solve with this condition number.
        rounding /= 1 - model.discount
    # Near a mixed equilibrium the Q-values tie, and only the rewards still show the scale.
    q_spread = max(spread, 0.02 * return_range, 100 * rounding, 1e-200) / model.timeline.total_weight
    q_spread = max(q_spread, crowd.temperature)
    return Scale(
        crowd, point.gap if math.isfinite(point.gap) else regret, return_range, rounding, float(q_spread)
    )


def _penalty_threshold(point: Point) -> float | None:
    """Take in disadvantages from the small ones up, until the next is PENALTY_RATIO times their mean.

    None if that takes in every action that the policy plays.
    """
    crowd = point.crowd
    arguments = point.optimal_q, crowd.policy, crowd.visited, crowd.timeline.weights
    cheapest, dearest = _extreme_disadvantages(*arguments[:3])
    if not len(cheapest):
        return None
    cheapest.partition(len(cheapest) // 4)
    typical = cheapest.item(len(cheapest) // 4)
    # Most states may offer nothing but one action and penalties, and a few near ties may pass for
    # the typical disadvantage. The rewards that a best response earns are a second opinion on both.
    response = kernels.greedy(point.optimal_q)
    flow = crowd.deviator_flow(response)
    lowest, highest = _reward_bounds(crowd, response, present(crowd.timeline, flow), flow)
    size = float(max(highest.max(), -lowest.min())) or typical
    threshold = max(PENALTY_RATIO * min(typical, size), min(3 * size, 10 * PENALTY_RATIO * typical))
    while threshold < dearest:
        mass, total, _ = _disadvantages(*arguments, threshold)
        if not PENALTY_RATIO * total > threshold * mass * (1 + 1e-9):
            return threshold
        threshold = PENALTY_RATIO * total / mass
    return None


def _reward_bounds(crowd: Crowd, policy: Floats, densities: Floats, flow: Floats) -> tuple[Floats, Floats]:
    """The least and most that a policy earns: at each node's `densities`, and where its flow ends."""
    leaves = crowd.timeline.leaves
    return _bounds(*crowd.reward_tables, crowd.terminal, policy, densities, flow[-len(leaves) :])


@compiled
def _bounds(
    tables: Floats,
    phases: Ints,
    by_state: Floats,
    terminal: Floats,
    policy: Floats,
    densities: Floats,
    last: Floats,
) -> tuple[Floats, Floats]:
    n_nodes, n_states, n_actions = policy.shape
    lowest, highest = np.zeros(n_nodes + len(last)), np.zeros(n_nodes + len(last))
    for row in range(len(lowest)):
        low, high = np.inf, -np.inf
        for s in range(n_states):
            if row >= n_nodes and last[row - n_nodes, s] > 0:
                reward = terminal[(row - n_nodes) % len(terminal), s]
                low, high = min(low, reward), max(high, reward)
            elif row < n_nodes and densities[row, s] > 0:
                for a in range(n_actions):
                    reward = tables[phases[row], s, a] + by_state[row % len(by_state), s]
                    if policy[row, s, a] > 0 and reward > -np.inf:
                        low, high = min(low, reward), max(high, reward)
        if low <= high:
            lowest[row], highest[row] = low, high
    return lowest, highest


@compiled
def _costs(q: Floats, rule: Floats, costs: Floats) -> None:
    """One state's disadvantages. They are zero for ties, and for actions that are forbidden or not played."""
    best = -np.inf
    for a in range(len(q)):
        best = max(best, q[a])
    for a in range(len(q)):
        is_costly = rule[a] > 0 and 100 * ROUNDING * abs(best) < best - q[a] < np.inf
        costs[a] = best - q[a] if is_costly else 0.0


@compiled
def _extreme_disadvantages(q: Floats, policy: Floats, densities: Floats) -> tuple[Floats, float]:
    """The smallest disadvantage in each occupied state that has one, and the largest of all."""
    cheapest, found, dearest, costs = np.empty(densities.size), 0, 0.0, np.empty(q.shape[2])
    for node in range(len(q)):
        for s in range(q.shape[1]):
            if densities[node, s] > 0:
                _costs(q[node, s], policy[node, s], costs)
                least = np.inf
                for cost in costs:
                    least, dearest = min(least, cost if cost > 0 else np.inf), max(dearest, cost)
                cheapest[found] = least
                found += least < np.inf
    return cheapest[:found], dearest


@compiled
def _disadvantages(
    q: Floats, policy: Floats, densities: Floats, weights: Floats, threshold: float
) -> tuple[float, float, float]:
    """Weighted sums over the disadvantages up to `threshold`: of 1, of them, and of each state's largest."""
    mass, total, spread, costs = 0.0, 0.0, 0.0, np.empty(q.shape[2])
    for node in range(len(q)):
        for s in range(q.shape[1]):
            _costs(q[node, s], policy[node, s], costs)
            weight, largest = weights[node] * densities[node, s], 0.0
            for a in range(len(costs)):
                if 0 < costs[a] <= threshold:
                    mass += weight * policy[node, s, a]
                    total += weight * policy[node, s, a] * costs[a]
                    largest = max(largest, costs[a])
            spread += weight * largest
    return mass, total, spread
