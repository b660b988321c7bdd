"""Anderson acceleration of a fixed-point iteration."""

import numpy as np

from mf_envs.checks import Floats
from mf_envs.compiling import compiled

RIDGE = 1e-8


class Anderson:
    """Combines the last few images of a map so that their residuals cancel as far as they can."""

    def __init__(self, size: int, memory: int) -> None:
        self._image_changes = np.empty((memory, size))
        self._residual_changes = np.empty((memory, size))
        self._gram = np.empty((memory, memory))
        self._last: tuple[Floats, Floats] | None = None
        self._stored = 0

    def next_point(self, image: Floats, residual: Floats) -> Floats:
        """Where to go, given the map's value at the present point and that value less the point."""
        last, self._last = self._last, (image, residual)
        if last is None:
            return image
        slot = self._stored % len(self._gram)
        self._stored += 1
        used = min(self._stored, len(self._gram))
        self._image_changes[slot] = (image - last[0]).ravel()
        self._residual_changes[slot] = (residual - last[1]).ravel()
        changes, gram = self._residual_changes[:used], self._gram[:used, :used]
        gram[slot] = gram[:, slot] = changes @ changes[slot]
        weights = _ridge_solution(gram.copy(), changes @ residual.ravel(), float(np.vdot(residual, residual)))
        return image - (weights @ self._image_changes[:used]).reshape(image.shape)


@compiled
def _ridge_solution(gram: Floats, right: Floats, residual_size: float) -> Floats:
    """Solve the normal equations in place. On a small game, a call of LAPACK would cost as much as a pass."""
    n = len(right)
    for k in range(n):
        gram[k, k] += RIDGE * (gram[k, k] + residual_size) + 1e-300
    for k in range(n):
        for i in range(n):
            if i != k:
                factor = gram[i, k] / gram[k, k]
                right[i] -= factor * right[k]
                for j in range(k, n):
                    gram[i, j] -= factor * gram[k, j]
    for k in range(n):
        right[k] /= gram[k, k]
    return right
