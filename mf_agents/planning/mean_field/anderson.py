"""Anderson acceleration of a fixed-point iteration."""

import numpy as np

from mf_envs.checks import Floats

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
        ridge = RIDGE * (gram.diagonal() + np.vdot(residual, residual)) + np.finfo(float).tiny
        weights = np.linalg.solve(gram + np.diag(ridge), changes @ residual.ravel())
        return image - (weights @ self._image_changes[:used]).reshape(image.shape)
