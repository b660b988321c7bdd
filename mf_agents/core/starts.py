"""The first densities that a policy is trained or scored on, in place of the model's own."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats

# A function that draws a density (S,) from a generator, or some densities (n, S) to draw from.
Starts: TypeAlias = Callable[[np.random.Generator], ArrayLike] | ArrayLike | None


def checked_starts(starts: Starts, n_states: int) -> Starts:
    if starts is None or callable(starts):
        return starts
    densities = checks.distributions("starts", starts)
    if densities.shape[1:] != (n_states,) or not len(densities):
        raise ValueError(
            f"starts must be a function of a generator, or densities of shape (n, {n_states}), "
            f"got shape {densities.shape}"
        )
    return densities


def draw_starts(starts: Starts, n: int, n_states: int, rng: np.random.Generator) -> Floats:
    """(n, S), from checked starts that are not None."""
    if callable(starts):
        return np.array([checks.distributions("a start", starts(rng), (n_states,)) for _ in range(n)])
    return rng.choice(np.asarray(starts, dtype=np.float64), n)
