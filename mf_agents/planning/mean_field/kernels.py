"""Compiled policy updates. Arrays are (nodes, S, A) and C-ordered. A forbidden action's Q is -inf."""

import numba
import numpy as np
from numpy.typing import NDArray

from mf_envs.checks import Floats
from mf_envs.compiling import Unroll, compiled, unroll
from mf_envs.multicore import Threaded

# A state whose moves always prove right would otherwise grow its step until that overflows.
LARGEST_STEP = 1e100
# The weight of an action that a policy never takes: low, but not so low that it cannot return.
UNUSED = 1e-10
# Weights stay above the exponential of this, and so clear of subnormal numbers, which are slow.
LOWEST = -300.0


@Threaded
def adaptive_step(
    logits: Floats,
    velocity: NDArray[np.float32],
    step_sizes: Floats,
    q: Floats,
    last: Floats,
    policy: Floats,
    adaptation: float,
    momentum: float,
    momentum_after_overshoot: float,
    longest_move: float,
    floor: float,
    stake: float,
    actions: Unroll,
) -> None:
    """Move centred `logits` along `q`, in place, and write their policy. Arrays have a row for each state.

    While a state's last move still points uphill under its `last` policy, its step grows and the move is
    carried on. Once it has overshot, the step shrinks and less of it is. No logit falls below
    `floor`, and an action there that loses more than `stake` is rarer still, in proportion.
    """
    n_actions = len(actions) or q.shape[1]
    growth, shrinkage = 1 + adaptation, 1 - 2 * adaptation
    for row in numba.prange(len(q)):
        # Measured against the likeliest action, the moves of rare ones are not lost to rounding.
        baseline, likeliest = 0.0, -np.inf
        for a in range(n_actions):
            if logits[row, a] >= likeliest and q[row, a] > -np.inf:
                baseline, likeliest = q[row, a], logits[row, a]
        mean_move = mean_advantage = slope = 0.0
        for a in range(n_actions):
            weighted = last[row, a] * max(q[row, a] - baseline, -1e100)
            mean_move += last[row, a] * velocity[row, a]
            mean_advantage += weighted
            slope += weighted * velocity[row, a]
        slope -= mean_move * mean_advantage
        step = min(step_sizes[row] * (growth if slope > 0 else shrinkage if slope < 0 else 1.0), LARGEST_STEP)
        step_sizes[row], top = step, -np.inf
        carried = momentum if slope > 0 else momentum_after_overshoot
        for a in range(n_actions):
            push = carried * velocity[row, a] + step * (q[row, a] - baseline)
            policy[row, a] = logits[row, a] + min(max(push, -longest_move), longest_move)
            top = max(top, policy[row, a] if q[row, a] > -np.inf else -np.inf)
        total = 0.0
        for a in range(n_actions):
            loss = baseline - q[row, a]
            moved = max(policy[row, a] - top, floor) if loss < np.inf else floor
            velocity[row, a], logits[row, a] = moved - logits[row, a] + top, moved
            policy[row, a] = _weight(moved) * (stake / loss if loss > stake and moved == floor else 1.0)
            total += policy[row, a]
        share = 1 / total
        for a in range(n_actions):
            policy[row, a] *= share


@compiled
def _weight(logit: float) -> float:
    """(1 + x / 256)^256, which serves the ascent as well as the exponential does, and is much quicker."""
    weight = 1 + logit / 256
    for _ in range(8):
        weight *= weight
    return weight


def ascent_logits(policy: Floats) -> Floats:
    """The centred logits (nodes*S, A) at which `adaptive_step` gives this policy."""
    logits = logits_of(policy).reshape(-1, policy.shape[2])
    logits /= 256
    np.expm1(logits, out=logits)
    logits *= 256
    return logits


def softmax(exponents: Floats) -> Floats:
    """The policy of centred logits, in their place."""
    return _rescale(np.exp(exponents, out=exponents), unroll(exponents.shape[2], exponents.size))


@compiled
def _rescale(weights: Floats, actions: Unroll) -> Floats:
    n_actions = len(actions) or weights.shape[2]
    flat = weights.reshape(weights.size)
    for row in range(weights.size // n_actions):
        total = 0.0
        for a in range(n_actions):
            total += flat[np.uint64(row * n_actions + a)]
        share = 1 / total
        for a in range(n_actions):
            flat[np.uint64(row * n_actions + a)] *= share
    return weights


def mirror_step(logits: Floats, step_size: float, q: Floats) -> Floats:
    """Add `step_size` times `q` to the logits, in place, and return their softmax."""
    return softmax(_add_and_centre(logits, float(step_size), q, unroll(q.shape[2], q.size)))


@compiled
def _add_and_centre(logits: Floats, step_size: float, q: Floats, actions: Unroll) -> Floats:
    n_nodes, n_states, n_actions = len(q), q.shape[1], len(actions) or q.shape[2]
    exponents = np.empty_like(logits)
    for node in range(n_nodes):
        for s in range(n_states):
            top = -np.inf
            for a in range(n_actions):
                logits[node, s, a] += step_size * q[node, s, a]
                top = max(top, logits[node, s, a])
            for a in range(n_actions):
                logits[node, s, a] -= top
                exponents[node, s, a] = max(logits[node, s, a], LOWEST)
                if q[node, s, a] == -np.inf:
                    # It may be allowed again at another density.
                    logits[node, s, a], exponents[node, s, a] = np.log(UNUSED), -np.inf
    return exponents


def logits_of(policy: Floats) -> Floats:
    """Centred logits from which an action that the policy never takes can still return."""
    ratios = _ratios_to_likeliest(policy, np.empty(policy.shape))
    return np.log(ratios, out=ratios)


@compiled
def _ratios_to_likeliest(policy: Floats, ratios: Floats) -> Floats:
    for node in range(len(policy)):
        for s in range(policy.shape[1]):
            top = 0.0
            for a in range(policy.shape[2]):
                top = max(top, policy[node, s, a])
            for a in range(policy.shape[2]):
                ratios[node, s, a] = max(policy[node, s, a] / top, UNUSED)
    return ratios


@compiled
def greedy(q: Floats, policy: Floats) -> Floats:
    """Make a `policy` of zeros the pure one that takes each state's first best action."""
    for node in range(len(q)):
        for s in range(q.shape[1]):
            best = 0
            for a in range(1, q.shape[2]):
                if q[node, s, a] > q[node, s, best]:
                    best = a
            policy[node, s, best] = 1.0
    return policy


@compiled
def is_finite(table: Floats) -> bool:
    total = 0.0
    for entry in table.reshape(table.size):
        total += entry
    return abs(total) < np.inf
