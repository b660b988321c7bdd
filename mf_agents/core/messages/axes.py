"""A Gymnasium space as a few numbers, and the grid that tables have over them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from mf_agents.core.messages.layouts import AnySpace
from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.storage import Storable

# The default grids, by the number of axes. An odd number of levels includes the middle of the box.
STATE_BINS = {1: 24, 2: 12, 3: 6, 4: 4}
ACTION_LEVELS = {1: 11, 2: 5, 3: 3}
MAX_FACTORED_STATES = 2**13
# Envs often write the largest float32 for "no bound".
UNBOUNDED = 1e30


def finite_bounds(bounds: Floats) -> Floats:
    """The bounds (2, d), with each that is missing put just beyond 0 or the other bound."""
    return np.where(np.abs(bounds) < UNBOUNDED, bounds, np.clip(0, *bounds) + np.array([[-1], [1]]))


@dataclass(frozen=True)
class Axes(Storable, tag="axes"):
    """A space of d numbers, flattened, and a grid over it whose points are numbered in C order.

    Attributes:
        low, high: The bounds of each number.
        counts: The grid's points along each axis, or None if the space is too large for one.
        whole: Whether the numbers are whole. The grid then holds all their values.
        shape: That of the space.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    counts: tuple[int, ...] | None
    whole: bool
    shape: tuple[int, ...]

    @classmethod
    def of_box(cls, box: spaces.Box, name: str, counts: ArrayLike | None, defaults: dict[int, int]) -> Self:
        """`counts` is the simulator's attribute `name`, if it has one."""
        low, high = (tuple(bound.ravel().astype(np.float64).tolist()) for bound in (box.low, box.high))
        bounded = max(map(abs, low + high)) < UNBOUNDED
        if counts is not None and (not bounded or np.shape(counts) not in ((), (len(low),))):
            raise ValueError(f"{name} must be one number for all axes of a bounded Box, or one for each")
        counts = defaults.get(len(low)) if counts is None else counts
        if counts is None or not bounded:
            return cls(low, high, None, False, box.shape)
        each = np.broadcast_to(counts, len(low)).tolist()
        return cls(low, high, tuple(checks.whole_number(name, n, 2) for n in each), False, box.shape)

    @classmethod
    def of_factors(cls, starts: ArrayLike, sizes: ArrayLike) -> Self:
        low, counts = np.ravel(starts).tolist(), np.ravel(sizes).tolist()
        high = tuple(first + count - 1 for first, count in zip(low, counts, strict=True))
        small = math.prod(counts) <= MAX_FACTORED_STATES
        return cls(tuple(low), high, tuple(counts) if small else None, True, np.shape(sizes))

    @property
    def size(self) -> int:
        """The number of points, which is 1 where there is no grid."""
        return math.prod(self.counts or ())

    @cached_property
    def bounds(self) -> Floats:
        """(2, d)."""
        return np.array([self.low, self.high], dtype=np.float64)

    @cached_property
    def levels(self) -> Floats:
        """(size, d) evenly spaced points that include the bounds."""
        assert self.counts is not None
        axes = map(np.linspace, self.low, self.high, self.counts)
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(self.size, -1)

    @cached_property
    def centres(self) -> Floats:
        """(size, d) the centres of equal cells, or all the values of whole numbers."""
        if self.counts is None:
            return np.clip(0, *self.bounds)[None]
        middle = self.bounds.mean(axis=0)
        return self.levels if self.whole else self.levels - (self.levels - middle) / self.counts

    def cells(self, points: Floats) -> Ints:
        """The cells (n,) of points (n, d). A point outside the box counts for the nearest."""
        if self.counts is None:
            return np.zeros(len(points), dtype=np.int64)
        steps = ((points - self.bounds[0]) * self._cells_per_unit).astype(np.int64)
        return np.asarray(np.ravel_multi_index(tuple(steps.T), self.counts, mode="clip"))

    def nearest_levels(self, points: Floats) -> Ints:
        """The numbers (n,) of the `levels` that are nearest to points (n, d) of the box."""
        assert self.counts is not None
        steps = np.rint((points - self.bounds[0]) / np.ptp(self.bounds, axis=0) * np.subtract(self.counts, 1))
        return np.asarray(np.ravel_multi_index(tuple(steps.astype(np.int64).T), self.counts))

    def on_nearest_levels(self, points: Floats, weights: Floats) -> Floats:
        """The weights (n, M) of points (n, M, d), each moved to the nearest level, as (n, size)."""
        nearest = self.nearest_levels(points.reshape(weights.size, -1)).reshape(weights.shape)
        totals = np.zeros((len(weights), self.size))
        np.add.at(totals, (np.arange(len(weights))[:, None], nearest), weights)
        return totals

    @cached_property
    def _cells_per_unit(self) -> Floats:
        low, high = self.bounds
        return (
            np.ones(len(low)) if self.whole else np.array(self.counts) / np.where(high > low, high - low, 1)
        )

    def read(self, observations: ArrayLike) -> Floats:
        """One or n elements of the space, as checked rows (n, d)."""
        points = checks.finite("an observation", observations)
        if self.shape not in (points.shape, points.shape[1:]) and not (len(self.low) == 1 == points.ndim):
            raise ValueError(
                f"an observation must have shape {self.shape}, or be a batch of those; got {points.shape}"
            )
        points = points.reshape(-1, len(self.low))
        if self.whole and (points != np.clip(np.rint(points), *self.bounds)).any():
            raise ValueError(
                f"an observation must be whole numbers from {self.low} to {self.high}; "
                f"got {observations!r:.100}"
            )
        return points


def state_axes(space: AnySpace, bins: ArrayLike | None) -> Axes | None:
    """None for a space that cannot be a state."""
    match space:
        case spaces.Discrete():
            return Axes.of_factors(space.start, space.n)
        case spaces.MultiDiscrete():
            return Axes.of_factors(space.start, space.nvec)
        case spaces.MultiBinary():
            return Axes.of_factors(np.zeros(space.shape, int), np.full(space.shape, 2))
        case spaces.Tuple() if all(isinstance(part, spaces.Discrete) for part in space):
            return Axes.of_factors([part.start for part in space], [part.n for part in space])
        case spaces.Box() if space.dtype != np.uint64 and np.can_cast(space.dtype, np.int64) and bins is None:
            low, high = space.low.astype(np.int64), space.high.astype(np.int64)
            if space.is_bounded() and (high - low.astype(np.float64)).max() < MAX_FACTORED_STATES:
                return Axes.of_factors(low, high - low + 1)
    return Axes.of_box(space, "state_bins", bins, STATE_BINS) if isinstance(space, spaces.Box) else None


def action_axes(space: AnySpace, levels: ArrayLike | None) -> Axes | None:
    """None for a `Discrete` space."""
    if isinstance(space, spaces.Discrete):
        return None
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise ValueError(f"a simulator's actions must be Discrete or a Box of real numbers, got {space}")
    if not (space.low < space.high).all() or float(np.abs([space.low, space.high]).max()) >= UNBOUNDED:
        raise ValueError(f"a Box of actions must be bounded, with low below high on each axis; got {space}")
    return Axes.of_box(space, "action_levels", levels, ACTION_LEVELS)
