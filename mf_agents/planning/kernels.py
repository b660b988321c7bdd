"""Compiled policy updates. Arrays are (H, S, A) and C-ordered."""

import numpy as np

from mf_envs.checks import Floats
from mf_envs.mean_field.kernels import compiled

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
) -> None:
    """Move centred `logits` along `q`, in place, with a step size (H, S) for each state.

    While a state's last move still points uphill its step grows and the move is carried on;
    once it has overshot, the step shrinks and the momentum is dropped. No logit falls below `floor`.
    """
    horizon, n_states, n_actions = policy.shape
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
def project(points: Floats) -> Floats:
    """The nearest policy in Euclidean distance, by Michelot's method, which needs no sort."""
    horizon, n_states, n_actions = points.shape
    policy = np.empty_like(points)
    for h in range(horizon):
        for s in range(n_states):
            top = points[h, s, 0]
            for a in range(1, n_actions):
                top = max(top, points[h, s, a])
            threshold, kept = -1.0, n_actions + 1
            while True:
                total, count = 0.0, 0
                for a in range(n_actions):
                    if points[h, s, a] - top > threshold:
                        total += points[h, s, a] - top
                        count += 1
                if count >= kept or count == 0:
                    break
                threshold, kept = (total - 1) / count, count
            for a in range(n_actions):
                policy[h, s, a] = max(points[h, s, a] - top - threshold, 0.0)
    return policy


@compiled
def centre(values: Floats) -> Floats:
    """Subtract each state's largest entry, in place."""
    horizon, n_states, n_actions = values.shape
    for h in range(horizon):
        for s in range(n_states):
            top = values[h, s, 0]
            for a in range(1, n_actions):
                top = max(top, values[h, s, a])
            for a in range(n_actions):
                values[h, s, a] -= top
    return values


@compiled
def rescale(weights: Floats) -> Floats:
    """Divide each state's entries by their sum, in place."""
    horizon, n_states, n_actions = weights.shape
    for h in range(horizon):
        for s in range(n_states):
            total = 0.0
            for a in range(n_actions):
                total += weights[h, s, a]
            share = 1 / total
            for a in range(n_actions):
                weights[h, s, a] *= share
    return weights


def softmax(logits: Floats) -> Floats:
    """The softmax policy. The logits are centred in place, which leaves their meaning as it is."""
    # The floor keeps weights and their products clear of subnormal numbers, which are slow.
    weights = np.maximum(centre(logits), -300)
    return rescale(np.exp(weights, out=weights))


def logits_of(policy: Floats) -> Floats:
    """Centred logits from which an action that the policy never takes can still return."""
    return centre(np.log(np.maximum(policy, 1e-10)))
