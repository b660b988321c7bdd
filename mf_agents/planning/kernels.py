"""Compiled policy updates. Arrays are (H, S, A) and C-ordered."""

import numpy as np

from mf_envs.checks import Floats
from mf_envs.mean_field.kernels import compiled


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
    # Below -700 the exponential is subnormal, and arithmetic on it is many times slower.
    weights = np.maximum(centre(logits), -300)
    return rescale(np.exp(weights, out=weights))
