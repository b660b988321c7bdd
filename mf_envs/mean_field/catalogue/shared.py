"""What several games share: parameters, grids, crowd aversion and random draws."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.models.model import refuse_large_policy
from mf_envs.mean_field.models.rewards import Batched, Separable
from mf_envs.mean_field.models.timeline import Scheduled

if TYPE_CHECKING:
    from torch import Tensor


# Parameters and tables that many games have in common.


def one_each(name: str, values: ArrayLike, n: int) -> Floats:
    """n finite numbers, given as such or as one number for all."""
    array = checks.finite(name, values)
    if array.shape not in ((), (n,)):
        raise ValueError(f"{name} must be one number or {n} of them, got shape {array.shape}")
    return np.full(n, array)


def refuse_large_game(
    horizon: int, n_states: int, n_actions: int, n_successors: int, device: str | None = None
) -> None:
    """Check the horizon, and refuse sizes past the limit before any table is built."""
    checks.whole_number("horizon", horizon)
    refuse_large_policy(horizon, n_states, n_actions, device)
    checks.refuse_oversize(
        "the transitions (states × actions × successors)", n_states, n_actions, n_successors
    )


def start(initial: ArrayLike | None, *shape: int) -> Floats:
    """The start distribution (S,), given flat or in the grid's shape. None is uniform."""
    n_states = math.prod(shape)
    if initial is None:
        return np.full(n_states, 1 / n_states)
    array = checks.finite("initial", initial)
    if array.shape not in (shape, (n_states,)):
        raise ValueError(f"initial must have shape {shape}, got {array.shape}")
    return checks.distributions("initial", array.ravel())


# Cells of a grid, numbered in row-major order, and moves between them.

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


# The rewards of most crowd games: a fixed table, and a term for each state that depends on the density.


@dataclass(frozen=True)
class _LogAversion:
    strength: float
    offset: float
    floor: float

    def __call__(self, steps: Ints, densities: Floats, shock: Ints | None = None) -> Floats:
        # The model passes a copy, so the result can take its place.
        np.maximum(densities, self.floor, out=densities)
        densities += self.offset
        np.log(densities, out=densities)
        densities *= -self.strength
        return densities

    def in_torch(self, steps: "Tensor", densities: "Tensor") -> "Tensor":
        return -self.strength * (densities.clamp(min=self.floor) + self.offset).log()

    def gradient(self, h: int, density: Floats, weights: Floats, shock: int | None = None) -> Floats:
        felt = self.strength * weights
        return -np.divide(felt, density + self.offset, out=np.zeros_like(felt), where=density > self.floor)


def crowd_aversion(
    table: ArrayLike | Scheduled[ArrayLike],
    strength: float,
    offset: float,
    floor: float = 0.0,
    device: str | None = None,
) -> Separable:
    """r(s, a, μ) = table[s, a] - strength · log(max(μ(s), floor) + offset)."""
    aversion = _LogAversion(strength, offset, floor)
    return Separable(
        table, Batched(aversion, aversion.gradient) if device is None else Batched(aversion.in_torch)
    )


# The random numbers behind MFGLib's random games, so that `instance=k` is its `seed=k`.
#
# MFGLib draws from torch's CPU generator, which is the standard 32-bit Mersenne Twister.


def words(instance: int, n: int) -> NDArray[np.uint32]:
    """The first n outputs of the generator."""
    seed = checks.index("instance", checks.whole_number("instance", instance, 0), 2**32)
    return np.random.RandomState(seed).randint(2**32, size=n, dtype=np.uint32)


def uniforms(instance: int, n: int) -> NDArray[np.float32]:
    """n numbers in [0, 1), each the low 24 bits of an output, as torch makes its default float32."""
    return (words(instance, n) % 2**24 / 2**24).astype(np.float32)
