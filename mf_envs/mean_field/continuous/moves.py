"""A Markov chain on a grid whose moves have a given mean and variance (Kushner and Dupuis, 2001).

Along each axis, in units of cells, a move is a *hop* and then *noise*:

- The hop goes to the nearest cell or a neighbour. It has the whole mean, and the variance up to ¼. No
  law on the grid has less variance than |d|(1 - |d|), at a distance d from the nearest cell, so a hop
  that is asked for less has that. At d = ½ it is ¼, so the probabilities are continuous in the mean.
- The noise has the rest of the variance. It is symmetric, and close to normal.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.continuous.grids import BOUNDARIES, CLIP, WRAP, Grid
from mf_envs.mean_field.evaluation.rows import Rows
from mf_envs.numerics.compiling import borrowing, compiled
from mf_envs.numerics.sampling import DENSE, Successors

if TYPE_CHECKING:
    from scipy.sparse import csr_array

HOP_VARIANCE = 1 / 4
# At this variance, a step to either neighbour has the fourth moment of a normal law too.
STEP_VARIANCE = 1 / 3
# The normal curve is cut off at this share of its peak, or lower if it is wide.
TAIL = 1e-4
# Hops are worked out this many at a time, so that the loops vectorise.
BLOCK = 200


def noise_reach(variance: float) -> int:
    """The most cells that noise of this variance crosses."""
    bell = max(variance - STEP_VARIANCE, 0.0)
    return int(math.sqrt(2 * bell * math.log((1 + bell) / TAIL))) + (variance > 0)


def noise_weights(variances: Any, offsets: Any, xp: Any = np) -> Any:
    """The probabilities (…, 2R + 1) of the `offsets` -R … R, with exactly these variances (…, 1).

    They are the normal curve's values, and then a step to a neighbour that makes up the variance.
    `xp` is NumPy or torch.
    """
    bell = xp.clip(variances - STEP_VARIANCE, 1e-9, None)
    weights = xp.clip(xp.exp(-(offsets**2) / (2 * bell)) - TAIL / (1 + bell), 0, None)
    weights = weights / weights.sum(-1)[..., None]
    missing = xp.clip(variances - (weights * offsets**2).sum(-1)[..., None], 0, None)
    return (1 - missing) * weights + missing / 2 * (xp.roll(weights, 1, -1) + xp.roll(weights, -1, -1))


@dataclass(frozen=True, eq=False)
class Noise:
    """A grid, and the standard deviations of moves on it: (1, d) for all moves, or (n, d) for each."""

    grid: Grid
    sigma: Floats

    @cached_property
    def hops(self) -> Floats:
        """The hops' variances, as (d, 1) or (d, n)."""
        return np.ascontiguousarray(np.minimum(self._variances, HOP_VARIANCE))

    @cached_property
    def reaches(self) -> list[int]:
        return [noise_reach(rest.max()) for rest in self._variances - self.hops]

    @cached_property
    def widths(self) -> list[int]:
        """A row's length along each axis. One that would cover half of its axis lists all of it."""
        pairs = zip(self.reaches, self.grid.bins, strict=True)
        return [bins if 4 * reach + 6 > bins else 2 * reach + 3 for reach, bins in pairs]

    @cached_property
    def weights(self) -> list[Floats]:
        checks.refuse_oversize("the noise on this grid", len(self.sigma), 2 * max(self.reaches) + 1)
        pairs = zip(self._variances - self.hops, self.reaches, strict=True)
        return [noise_weights(rest[:, None], np.arange(-reach, reach + 1.0)) for rest, reach in pairs]

    @cached_property
    def _variances(self) -> Floats:
        return ((self.sigma / self.grid.widths) ** 2).T

    def along(self, axis: int, means: Floats, hops: Floats) -> tuple[Successors, Floats]:
        """The cells (n, W) that moves reach along one axis, and their probabilities."""
        boundary = BOUNDARIES.index(self.grid.boundary)
        return _along(means, hops, self.weights[axis], self.grid.bins[axis], self.widths[axis], boundary)

    # Where all moves share the noise, hops land on a grid with a margin, and the noise leads on from there.

    @cached_property
    def margins(self) -> Ints:
        return np.add(self.reaches, 2) if self.grid.boundary == "clip" else np.ones_like(self.reaches)

    @cached_property
    def hopping(self) -> tuple[Floats, int, tuple[int, ...]]:
        """What the kernels that hop take of the grid. The last has the places that a hop reaches."""
        grid, sizes = self.grid, self.grid.bins + 2 * self.margins
        axes = np.column_stack([grid.low, 1 / grid.widths, grid.bins, self.margins, self.hops[:, 0]])
        places = np.ravel_multi_index(tuple(np.indices((3,) * len(sizes))), sizes)
        # The kernels are compiled for a tuple's length, and unroll their loops over it.
        return axes, BOUNDARIES.index(grid.boundary), tuple(places.ravel(order="F").tolist())

    def smoothed(self, values: Floats) -> Floats:
        """The mean of `values` (2, S) after the noise, as a pair for each place where a hop may land."""
        return np.array([_along_each_axis(self._from_landings, each) for each in values]).T.ravel()

    def scattered(self, masses: Floats) -> Floats:
        """The density (S,) after the noise, of `masses` where hops land."""
        return _along_each_axis(self._to_cells, masses)

    @cached_property
    def n_landings(self) -> int:
        return math.prod(self.grid.bins + 2 * self.margins)

    @cached_property
    def _from_landings(self) -> list["csr_array"]:
        """For each axis, the probabilities (landings, bins) of the noise."""
        from scipy.sparse import csr_array

        matrices = []
        for axis, (bins, margin) in enumerate(zip(self.grid.bins, self.margins.tolist(), strict=True)):
            cells, probabilities = self.along(axis, np.arange(-margin, bins + margin, 1.0), np.zeros(1))
            starts = np.arange(0, cells.size + 1, cells.shape[1])
            matrices.append(csr_array((probabilities.ravel(), cells.ravel(), starts), (len(cells), bins)))
        return matrices

    @cached_property
    def _to_cells(self) -> list["csr_array"]:
        return [matrix.T.tocsr() for matrix in self._from_landings]


def _along_each_axis(matrices: list["csr_array"], values: Floats) -> Floats:
    """Multiply each axis of a flat grid of `values` by its matrix. An axis that is done moves to the end."""
    for matrix in matrices:
        values = (matrix @ values.reshape(matrix.shape[1], -1)).T
    return values.ravel()


@dataclass(frozen=True, eq=False)
class Moves:
    """n moves, by their means (n, d) and noise. It stands in for `Rows`, and lists them if it must."""

    means: Floats
    noise: Noise

    @property
    def size(self) -> int:
        """The number of probabilities that listing them takes."""
        return math.prod([len(self.means), *self.noise.widths])

    def listed(self) -> tuple[Successors, Floats]:
        """The cells (n, K) that each move may reach, and their probabilities. A cell may occur twice."""
        noise, grid = self.noise, self.noise.grid
        remedy = "Use fewer bins or actions."
        checks.refuse_oversize("the transitions on this grid", self.size, remedy=remedy)
        in_cells = np.ascontiguousarray(((self.means - grid.low) / grid.widths - 0.5).T)
        cells, probabilities = noise.along(0, in_cells[0], noise.hops[0])
        for axis in range(1, len(in_cells)):
            more = noise.along(axis, in_cells[axis], noise.hops[axis])
            cells, probabilities = _crossed(cells, probabilities, *more, grid.bins[axis])
        return cells, probabilities

    def rows(self) -> Rows:
        cells, probabilities = self.listed()
        successors = DENSE if cells.shape[1] == self.noise.grid.n_cells else cells.ravel()
        return Rows(np.arange(len(cells) + 1) * cells.shape[1], successors, probabilities.ravel())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows())

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Rows, name) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.rows(), name)

    def equals(self, other: "Moves") -> bool:
        pairs = (self.noise.sigma, other.noise.sigma), (self.means, other.means)
        return self is other or all(np.array_equal(*pair) for pair in pairs)

    def expect(self, values: Floats) -> Floats:
        """Each move's mean of `values` (S,)."""
        return self.expect_pair(np.array([values, values]))[0]

    def expect_pair(self, values: Floats) -> Floats:
        """`expect` for two sets of values (2, S), as (2, n)."""
        if len(self.noise.sigma) > 1:
            return np.array(list(map(self.rows().expect, values)))
        means, smoothed = np.empty((2, len(self.means))), self.noise.smoothed(values)
        _expect(np.ascontiguousarray(self.means.T), *self.noise.hopping, smoothed, means)
        return means

    def push(self, rule: Floats, present: Floats) -> Floats:
        """The next density (S,) of agents at `present` (S,) who follow the decision rule (S, A)."""
        if len(self.noise.sigma) > 1:
            return self.rows().push(rule, present)
        landed, masses = np.zeros(self.noise.n_landings), (present[:, None] * rule).ravel()
        _push(np.ascontiguousarray(self.means.T), *self.noise.hopping, masses, landed)
        return self.noise.scattered(landed)


@borrowing
def _inside(mean: float, bins: float, margin: float, boundary: int) -> float:
    """A mean, in cells, from which a hop stays within the margin and has the same outcome."""
    if boundary == CLIP:
        return min(max(mean, 1 - margin), bins + margin - 2)
    if -0.5 <= mean < bins - 0.5:
        return mean
    # A finite drift may overflow in units of cells, and the remainder of infinity is no place.
    offset = (min(max(mean, -1e300), 1e300) + 0.5) % (bins if boundary == WRAP else 2 * bins)
    return min(offset, 2 * bins - offset) - 0.5


@borrowing
def _hop(mean: float, variance: float, bins: float, margin: float) -> tuple[float, float, float, float]:
    """The nearest cell, and the probabilities of the one before it, itself and the one after it."""
    nearest = np.floor(mean + 0.5)
    nearest -= nearest > bins + margin - 2
    offset = mean - nearest
    leaving = max(variance + offset * offset, abs(offset))
    return nearest, (leaving - offset) / 2, 1 - leaving, (leaving + offset) / 2


@compiled
def _along(
    means: Floats, hops: Floats, noise: Floats, bins: int, width: int, boundary: int
) -> tuple[Successors, Floats]:
    cells, probabilities = np.empty((len(means), width), dtype=np.int32), np.zeros((len(means), width))
    reach, period = noise.shape[1] // 2, bins if boundary == WRAP else 2 * bins
    margin = reach + 2.0 if boundary == CLIP else 1.0
    for i in range(len(means)):
        mean = _inside(means[i], float(bins), margin, boundary)
        nearest, down, stay, up = _hop(mean, hops[min(i, len(hops) - 1)], float(bins), margin)
        own, last, before_last = min(i, len(noise) - 1), 0.0, 0.0
        for k in range(width):
            cells[i, k] = k
        for k in range(2 * reach + 3):
            weight, cell = noise[own, k] if k <= 2 * reach else 0.0, int(nearest) - reach - 1 + k
            if not 0 <= cell < bins:
                phase = cell % period
                cell = min(max(cell, 0), bins - 1) if boundary == CLIP else min(phase, 2 * bins - 1 - phase)
            place = cell if width == bins else k
            cells[i, place] = cell
            probabilities[i, place] += down * weight + stay * last + up * before_last
            last, before_last = weight, last
    return cells, probabilities


@compiled
def _crossed(
    cells: Successors, probabilities: Floats, next_cells: Successors, next_probabilities: Floats, bins: int
) -> tuple[Successors, Floats]:
    """Rows over some axes, and those over one more, as rows over them all."""
    n, width, next_width = len(cells), cells.shape[1], next_cells.shape[1]
    joined, products = np.empty((n, width * next_width), dtype=np.int32), np.empty((n, width * next_width))
    for i in range(n):
        for j in range(width):
            for k in range(next_width):
                joined[i, j * next_width + k] = cells[i, j] * bins + next_cells[i, k]
                products[i, j * next_width + k] = probabilities[i, j] * next_probabilities[i, k]
    return joined, products


@compiled
def _land(means: Floats, start: int, axes: Floats, boundary: int, firsts: Floats, shares: Floats) -> int:
    """Fill in a block of hops, and count them: each one's first place, and the `shares` of its 3ᵈ places.

    The last row of `shares` is room to work in.
    """
    n, filled, in_cells = min(BLOCK, means.shape[1] - start), 1, shares[-1]
    firsts.fill(0.0)
    shares[0].fill(1.0)
    for axis in range(len(axes)):
        low, scale, bins, margin, variance = axes[axis]
        given = means[axis, start:]
        outside = 0
        for i in range(n):
            in_cells[i] = mean = (given[i] - low) * scale - 0.5
            outside += (mean < -0.5) | (mean >= bins - 0.5)
        for i in range(n if outside else 0):
            in_cells[i] = _inside(in_cells[i], bins, margin, boundary)
        for i in range(n):
            nearest = _hop(in_cells[i], variance, bins, margin)[0]
            firsts[i] = firsts[i] * (bins + 2 * margin) + nearest + margin - 1
        for j in range(filled):
            before, middle, after = shares[j], shares[j + filled], shares[j + 2 * filled]
            for i in range(n):
                _, down, stay, up = _hop(in_cells[i], variance, bins, margin)
                before[i], middle[i], after[i] = before[i] * down, before[i] * stay, before[i] * up
        filled *= 3
    return n


@compiled
def _expect(
    means: Floats, axes: Floats, boundary: int, places: tuple[int, ...], pairs: Floats, out: Floats
) -> None:
    firsts, shares = np.empty(BLOCK), np.empty((len(places) + 1, BLOCK))
    for start in range(0, means.shape[1], BLOCK):
        for i in range(_land(means, start, axes, boundary, firsts, shares)):
            one = other = 0.0
            for j in range(len(places)):
                place = int(firsts[i]) + places[j]
                one += shares[j, i] * pairs[np.uint64(2 * place)]
                other += shares[j, i] * pairs[np.uint64(2 * place + 1)]
            out[0, start + i], out[1, start + i] = one, other


@compiled
def _push(
    means: Floats, axes: Floats, boundary: int, places: tuple[int, ...], masses: Floats, landed: Floats
) -> None:
    firsts, shares = np.empty(BLOCK), np.empty((len(places) + 1, BLOCK))
    for start in range(0, means.shape[1], BLOCK):
        for i in range(_land(means, start, axes, boundary, firsts, shares)):
            first, mass = int(firsts[i]), masses[start + i]
            if mass != 0:
                for j in range(len(places)):
                    landed[np.uint64(first + places[j])] += mass * shares[j, i]
