"""The grid of densities on which the paper builds its hard family and its bridge model."""

import itertools

import numpy as np

from mf_envs.checks import Floats


def density_grid(size: int, resolution: int) -> Floats:
    """Eq. 24: all C(resolution + size - 1, size - 1) distributions with entries k / resolution."""
    slots = resolution + size - 1
    dividers = np.array(list(itertools.combinations(range(slots), size - 1)), dtype=np.int64)
    return (np.diff(dividers, prepend=-1, append=slots) - 1) / resolution
