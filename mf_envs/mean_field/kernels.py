"""Compiled loops over transitions in compressed rows, where row s*A + a lists successors and chances.

`starts`, `successors` and `chances` are the three CSR arrays. Dense rows have no `successors`.
Over an episode each array has a leading axis: one entry if all steps share it, or one per step.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from mf_envs.checks import EXACT_SUM, SUM_TOLERANCE, Floats, Ints

Successors = NDArray[np.int32]

# Reassociation lets sums vectorise; NaN and infinity keep their meaning.
compiled = numba.njit(cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")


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
def push(h: int, starts: Ints, successors: Successors, chances: Floats, policy: Floats, flow: Floats) -> None:
    """Eq. 1: add to flow[h + 1] what moves there from flow[h]."""
    n_states, n_actions = policy.shape[1:]
    arrivals = flow[h + 1]
    for state in range(n_states):
        if flow[h, state] == 0:
            continue
        for action in range(n_actions):
            mass = flow[h, state] * policy[h, state, action]
            if mass == 0:
                continue
            row = state * n_actions + action
            if len(successors):
                # Unsigned indices spare the test for negative ones.
                for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
                    arrivals[np.uint32(successors[k])] += mass * chances[k]
            else:
                entries = chances[starts[row] : starts[row + 1]]
                for k in range(n_states):
                    arrivals[k] += mass * entries[k]


@compiled
def push_all(starts: Ints, successors: Successors, chances: Floats, policy: Floats, flow: Floats) -> None:
    for h in range(len(policy)):
        pattern = h % len(starts)
        push(h, starts[pattern], successors[pattern], chances[h % len(chances)], policy, flow)


@compiled
def expect(starts: Ints, successors: Successors, chances: Floats, values: Floats, out: Floats) -> None:
    """Add each row's mean of `values` to out[row]."""
    if len(successors):
        for row in range(len(out)):
            total = 0.0
            k, stop = np.uint64(starts[row]), np.uint64(starts[row + 1])
            # Rows are short, and a `for` loop would be vectorised at a loss.
            while k < stop:
                total += chances[k] * values[np.uint32(successors[k])]
                k += np.uint64(1)
            out[row] += total
    else:
        for row in range(len(out)):
            entries = chances[starts[row] : starts[row + 1]]
            total = 0.0
            for j in range(len(values)):
                total += entries[j] * values[j]
            out[row] += total


@compiled
def backward(
    starts: Ints, successors: Successors, chances: Floats, q: Floats, policy: Floats, optimal: bool
) -> None:
    """Turn the rewards in `q` (H, S, A) into Q-values: optimal ones, or those of `policy`."""
    horizon, n_states, n_actions = q.shape
    values = np.empty(n_states)
    rows = q.reshape(horizon, n_states * n_actions)
    for h in range(horizon - 1, 0, -1):
        for state in range(n_states):
            value = q[h, state, 0] if optimal else 0.0
            for action in range(n_actions):
                if optimal:
                    value = max(value, q[h, state, action])
                else:
                    value += policy[h, state, action] * q[h, state, action]
            values[state] = value
        pattern = (h - 1) % len(starts)
        expect(starts[pattern], successors[pattern], chances[(h - 1) % len(chances)], values, rows[h - 1])


@compiled
def regret(flow: Floats, policy: Floats, optimal_q: Floats) -> float:
    """Exploitability as the mean disadvantage of the actions taken: no cancellation, never negative."""
    horizon, n_states, n_actions = policy.shape
    total = 0.0
    for h in range(horizon):
        for state in range(n_states):
            best = optimal_q[h, state, 0]
            for action in range(1, n_actions):
                best = max(best, optimal_q[h, state, action])
            loss = 0.0
            for action in range(n_actions):
                loss += policy[h, state, action] * (best - optimal_q[h, state, action])
            total += flow[h, state] * loss
    return total


@compiled
def draw_successor(starts: Ints, successors: Successors, chances: Floats, row: int, uniform: float) -> int:
    """The next state that a uniform number picks from a row. It never has chance zero."""
    chosen = starts[row]
    for k in range(starts[row], starts[row + 1]):
        if uniform >= 0 and chances[k] > 0:
            chosen = k
        uniform -= chances[k]
    return successors[chosen] if len(successors) else chosen - starts[row]


@compiled
def draw_successors(
    starts: Ints, successors: Successors, chances: Floats, rows: Ints, uniforms: Floats
) -> Ints:
    states = np.empty(len(rows), dtype=np.int64)
    for i in range(len(rows)):
        states[i] = draw_successor(starts, successors, chances, rows[i], uniforms[i])
    return states
