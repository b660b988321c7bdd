"""Compiled policy updates. Arrays are (nodes, S, A) and C-ordered. A forbidden action's Q is -inf."""

import numpy as np

from mf_envs.checks import Floats
from mf_envs.compiling import Unroll, compiled, unroll

# How a state's step size changes when its last move proved right or wrong, and its momentum.
GROWTH, SHRINKAGE, MOMENTUM = 1.05, 0.9, 0.9
# A longer move of a logit could empty a state at once, where rewards such as -log μ blow up.
LONGEST_MOVE = 3.0
# A state whose moves always prove right would otherwise grow its step until that overflows.
LARGEST_STEP = 1e100
# The logit of an action that a policy never takes: low, but not so low that it cannot return.
UNUSED = float(np.log(1e-10))
# Weights stay above the exponential of this, and so clear of subnormal numbers, which are slow.
LOWEST = -300.0


@compiled
def adaptive_step(
    logits: Floats,
    velocity: Floats,
    step_sizes: Floats,
    policy: Floats,
    previous: Floats,
    q: Floats,
    floor: float,
    stake: float,
    actions: Unroll,
) -> Floats:
    """Move centred `logits` along `q`, in place, with a step size (nodes, S) for each state.

    While a state's last move still points uphill its step grows and the move is carried on; once it
    has overshot, the step shrinks and the momentum is dropped. No logit falls below `floor`, unless
    its action loses more than `stake`: then the floor is lower in proportion. The result is the
    logits again, with -inf for the forbidden actions.
    """
    n_nodes, n_states, n_actions = len(q), q.shape[1], len(actions) or q.shape[2]
    exponents = np.empty_like(q)
    for node in range(n_nodes):
        for s in range(n_states):
            # Measured against the likeliest action, the moves of rare ones are not lost to rounding.
            baseline, likeliest = 0.0, -np.inf
            for a in range(n_actions):
                if logits[node, s, a] >= likeliest and q[node, s, a] > -np.inf:
                    baseline, likeliest = q[node, s, a], logits[node, s, a]
            slope = 0.0
            for a in range(n_actions):
                if q[node, s, a] > -np.inf:
                    slope += (policy[node, s, a] - previous[node, s, a]) * (q[node, s, a] - baseline)
            if slope != 0:
                step_sizes[node, s] = min(
                    step_sizes[node, s] * (GROWTH if slope > 0 else SHRINKAGE), LARGEST_STEP
                )
            momentum, top = MOMENTUM if slope > 0 else 0.0, -np.inf
            for a in range(n_actions):
                push = momentum * velocity[node, s, a] + step_sizes[node, s] * (q[node, s, a] - baseline)
                velocity[node, s, a] = logits[node, s, a] + min(max(push, -LONGEST_MOVE), LONGEST_MOVE)
                if q[node, s, a] > -np.inf:
                    top = max(top, velocity[node, s, a])
            for a in range(n_actions):
                loss, moved = baseline - q[node, s, a], max(velocity[node, s, a] - top, floor)
                velocity[node, s, a] = moved - logits[node, s, a] + top
                logits[node, s, a] = exponents[node, s, a] = moved
                if loss == np.inf:
                    logits[node, s, a], velocity[node, s, a], exponents[node, s, a] = floor, 0.0, -np.inf
                elif loss > stake and moved == floor:
                    exponents[node, s, a] -= np.log(loss / stake)
    return exponents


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
                    logits[node, s, a], exponents[node, s, a] = UNUSED, -np.inf
    return exponents


def logits_of(policy: Floats) -> Floats:
    """Centred logits from which an action that the policy never takes can still return."""
    return np.log(np.maximum(policy / policy.max(axis=-1, keepdims=True), np.exp(UNUSED)))


@compiled
def greedy(q: Floats) -> Floats:
    """The pure policy that takes each state's first best action."""
    policy = np.zeros_like(q)
    for node in range(len(q)):
        for s in range(q.shape[1]):
            best = 0
            for a in range(1, q.shape[2]):
                if q[node, s, a] > q[node, s, best]:
                    best = a
            policy[node, s, best] = 1.0
    return policy
