"""The Euclidean projection onto policies."""

import numpy as np

from mf_envs.checks import Floats
from mf_envs.compiling import compiled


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
