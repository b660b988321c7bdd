"""Compiled loops over transitions in compressed rows, where row s*A + a lists successors and chances.

`starts`, `successors` and `chances` are the three CSR arrays. Dense rows have no `successors`.
Over an episode each array has a leading axis: one entry if all steps share it, or one per step.
`actions` and `width` may fix the number of actions and the length of every row (see `Unroll`).
Indices are unsigned in the inner loops, which spares the test for negative ones.
"""

import numpy as np
from numpy.typing import NDArray

from mf_envs.checks import EXACT_SUM, SUM_TOLERANCE, Floats, Ints
from mf_envs.compiling import Unroll, compiled

Successors = NDArray[np.int32]
SHORT_ROW = 16


@compiled
def first_bad_row(starts: Ints, chances: Floats) -> int:
    """The first row that is no distribution, or -1. Rounding is divided out in place."""
    for row in range(len(starts) - 1):
        entries = chances[starts[row] : starts[row + 1]]
        total, negatives = 0.0, 0
        for k in range(len(entries)):
            total += entries[k]
            negatives += entries[k] < 0
        error = abs(total - 1)
        if negatives or not error <= SUM_TOLERANCE:
            return row
        if error > EXACT_SUM:
            for k in range(len(entries)):
                entries[k] /= total
    return -1


@compiled
def _span(starts: Ints, row: int, width: Unroll) -> tuple[np.uint64, np.uint64]:
    """Where a row begins, and its length."""
    if len(width):
        return np.uint64(row * len(width)), np.uint64(len(width))
    return np.uint64(starts[row]), np.uint64(starts[row + 1] - starts[row])


@compiled
def push(
    h: int,
    starts: Ints,
    successors: Successors,
    chances: Floats,
    policy: Floats,
    flow: Floats,
    actions: Unroll = (),
    width: Unroll = (),
) -> None:
    """Eq. 1: add to flow[h + 1] what moves there from flow[h]."""
    n_states, n_actions = policy.shape[1], len(actions) or policy.shape[2]
    present, rule, arrivals = flow[h], policy[h], flow[h + 1]
    for state in range(n_states):
        for action in range(n_actions):
            mass = present[state] * rule[state, action]
            if mass == 0:
                continue
            first, length = _span(starts, state * n_actions + action, width)
            if len(successors):
                for k in range(length):
                    arrivals[np.uint32(successors[first + k])] += mass * chances[first + k]
            else:
                for k in range(length):
                    arrivals[k] += mass * chances[first + k]


@compiled
def push_all(
    starts: Ints,
    successors: Successors,
    chances: Floats,
    policy: Floats,
    flow: Floats,
    actions: Unroll,
    width: Unroll,
) -> None:
    for h in range(len(policy)):
        pattern = h % len(starts)
        push(h, starts[pattern], successors[pattern], chances[h % len(chances)], policy, flow, actions, width)


@compiled
def backward(
    starts: Ints,
    successors: Successors,
    chances: Floats,
    rewards: Floats,
    policy: Floats,
    flow: Floats,
    optimal: bool,
    actions: Unroll,
    width: Unroll,
) -> tuple[Floats, float]:
    """The optimal Q-values or those of `policy`, and the regret of agents who follow it along `flow`.

    One sweep serves both recursions. The regret is the mean disadvantage of the actions taken,
    so it suffers no cancellation and is never negative.
    """
    horizon, n_states, n_actions = len(policy), policy.shape[1], len(actions) or policy.shape[2]
    q = np.empty_like(rewards)
    values = np.zeros((4, n_states))
    best_row = np.empty(n_actions)
    regret = 0.0
    for h in range(horizon - 1, -1, -1):
        row_starts, targets, weights = (
            starts[h % len(starts)],
            successors[h % len(starts)],
            chances[h % len(chances)],
        )
        best_now, best_next, own_now, own_next = (
            values[h % 2],
            values[1 - h % 2],
            values[2 + h % 2],
            values[3 - h % 2],
        )
        for state in range(n_states):
            best, own = -np.inf, 0.0
            for action in range(n_actions):
                first, length = _span(row_starts, state * n_actions + action, width)
                best_q = own_q = 0.0
                if len(targets):
                    for k in range(length):
                        target = np.uint32(targets[first + k])
                        best_q += weights[first + k] * best_next[target]
                        own_q += weights[first + k] * own_next[target]
                else:
                    for k in range(length):
                        best_q += weights[first + k] * best_next[k]
                        own_q += weights[first + k] * own_next[k]
                best_q += rewards[h, state, action]
                own_q += rewards[h, state, action]
                best_row[action] = best_q
                q[h, state, action] = best_q if optimal else own_q
                best = max(best, best_q)
                own += policy[h, state, action] * own_q
            loss = 0.0
            for action in range(n_actions):
                loss += policy[h, state, action] * (best - best_row[action])
            regret += flow[h, state] * loss
            best_now[state], own_now[state] = best, own
    return q, regret


@compiled
def expect(starts: Ints, successors: Successors, chances: Floats, values: Floats) -> Floats:
    """Each row's mean of `values`."""
    means = np.zeros(len(starts) - 1)
    for row in range(len(means)):
        for k in range(starts[row], starts[row + 1]):
            means[row] += chances[k] * values[successors[k] if len(successors) else k - starts[row]]
    return means


@compiled
def draw_successor(starts: Ints, successors: Successors, chances: Floats, row: int, uniform: float) -> int:
    """The next state that a uniform number picks from a row. It never has chance zero."""
    first, stop = np.uint64(starts[row]), np.uint64(starts[row + 1])
    k = chosen = first
    # Short rows are read to their end, which leaves no branch to mispredict.
    while (k < stop) & ((k < first + np.uint64(SHORT_ROW)) | (uniform >= 0)):
        chosen = k if (uniform >= 0) & (chances[k] > 0) else chosen
        uniform -= chances[k]
        k += np.uint64(1)
    return int(successors[chosen]) if len(successors) else int(np.int64(chosen - first))


@compiled
def draw_successors(
    starts: Ints, successors: Successors, chances: Floats, rows: Ints, uniforms: Floats
) -> Ints:
    states = np.empty(len(rows), dtype=np.int64)
    for i in range(len(rows)):
        states[i] = draw_successor(starts, successors, chances, rows[i], uniforms[i])
    return states
