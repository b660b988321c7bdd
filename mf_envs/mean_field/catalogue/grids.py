"""Cells of a grid, numbered in row-major order, and moves between them."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Ints

Shape = tuple[int, ...]


def cells(shape: Shape) -> Ints:
    """The coordinates (S, d) of every cell."""
    return np.indices(shape).reshape(len(shape), -1).T


def destinations(shape: Shape, moves: ArrayLike, edge: Literal["clip", "wrap"]) -> Ints:
    """The cell (S, …) that each of the moves (…, d) leads to from each cell."""
    offsets = np.asarray(moves)
    targets = [np.add.outer(axis, offsets[..., k]) for k, axis in enumerate(cells(shape).T)]
    return np.ravel_multi_index(targets, shape, mode=edge)


def positions(name: str, values: ArrayLike, n: int, shape: Shape) -> Ints:
    """A user's n positions on the grid, checked, as (n, d)."""
    array = np.asarray(values)
    if array.shape != (n, len(shape)):
        raise ValueError(f"{name} must have shape {(n, len(shape))}, got {array.shape}")
    columns = [checks.indices(f"in {name}, coordinate", array[:, k], size) for k, size in enumerate(shape)]
    return np.stack(columns, axis=1)
