"""Compiled policy updates. Arrays are (H, S, A) and C-ordered."""

import numpy as np

from mf_envs.checks import Floats
from mf_envs.compiling import Unroll, compiled, unroll

# How a state's step size changes when its last move proved right or wrong, and its momentum.
GROWTH, SHRINKAGE, MOMENTUM = 1.05, 0.9, 0.9
# A longer move of a logit could empty a state at once, where rewards such as -log μ blow up.
LONGEST_MOVE = 3.0


@compiled
def adaptive_step(
    logits: Floats,
    velocity: Floats,
    step_sizes: Floats,
    policy: Floats,
    previous: Floats,
    q: Floats,
    floor: float,
    actions: Unroll,
) -> None:
    """Move centred `logits` along `q`, in place, with a step size (H, S) for each state.

    While a state's last move still points uphill its step grows and the move is carried on;
    once it has overshot, the step shrinks and the momentum is dropped. No logit falls below `floor`.
    """
    horizon, n_states, n_actions = len(q), q.shape[1], len(actions) or q.shape[2]
    for h in range(horizon):
        for s in range(n_states):
            # Measured against the likeliest action, the moves of rare ones are not lost to rounding.
            baseline = 0.0
            for a in range(n_actions):
                if logits[h, s, a] == 0:
                    baseline = q[h, s, a]
            slope = 0.0
            for a in range(n_actions):
                slope += (policy[h, s, a] - previous[h, s, a]) * (q[h, s, a] - baseline)
            if slope != 0:
                step_sizes[h, s] *= GROWTH if slope > 0 else SHRINKAGE
            momentum, top = MOMENTUM if slope > 0 else 0.0, -np.inf
            for a in range(n_actions):
                push = momentum * velocity[h, s, a] + step_sizes[h, s] * (q[h, s, a] - baseline)
                velocity[h, s, a] = logits[h, s, a] + min(max(push, -LONGEST_MOVE), LONGEST_MOVE)
                top = max(top, velocity[h, s, a])
            for a in range(n_actions):
                moved = max(velocity[h, s, a] - top, floor)
                velocity[h, s, a] = moved - logits[h, s, a] + top
                logits[h, s, a] = moved


@compiled
def rescale(weights: Floats, actions: Unroll) -> Floats:
    """Divide each state's entries by their sum, in place."""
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
    actions = unroll(q.shape[2], q.size)
    exponents = _add_and_centre(logits, float(step_size), q, actions)
    return rescale(np.exp(exponents, out=exponents), actions)


@compiled
def _add_and_centre(logits: Floats, step_size: float, q: Floats, actions: Unroll) -> Floats:
    horizon, n_states, n_actions = len(q), q.shape[1], len(actions) or q.shape[2]
    exponents = np.empty_like(logits)
    for h in range(horizon):
        for s in range(n_states):
            top = -np.inf
            for a in range(n_actions):
                logits[h, s, a] += step_size * q[h, s, a]
                top = max(top, logits[h, s, a])
            for a in range(n_actions):
                logits[h, s, a] -= top
                # The floor keeps the weights clear of subnormal numbers, which are slow.
                exponents[h, s, a] = max(logits[h, s, a], -300.0)
    return exponents


def logits_of(policy: Floats) -> Floats:
    """Centred logits from which an action that the policy never takes can still return."""
    return np.log(np.maximum(policy / policy.max(axis=-1, keepdims=True), 1e-10))
