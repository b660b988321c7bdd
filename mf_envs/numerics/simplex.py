"""Operations on probability distributions along the last axis."""

import numpy as np

from mf_envs.checks import Floats
from mf_envs.numerics.compiling import compiled


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def logarithm(probabilities: Floats) -> Floats:
    """Finite also at zero, so that a probability of zero cancels it."""
    return np.log(np.maximum(probabilities, 1e-300))


def entropy(probabilities: Floats) -> Floats:
    return -(probabilities * logarithm(probabilities)).sum(axis=-1)


def normalise(weights: Floats) -> Floats:
    """Non-negative weights as distributions; a row with no weight becomes uniform."""
    totals = weights.sum(axis=-1, keepdims=True)
    return np.divide(weights, totals, out=np.full(weights.shape, 1 / weights.shape[-1]), where=totals > 0)


@compiled
def project(points: Floats) -> Floats:
    """The nearest distribution to each row of a 3-axis array, by Michelot's method, which needs no sort."""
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
