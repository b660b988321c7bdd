"""Transitions in every form that users give them, checked and brought to compressed rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.compiling import unroll
from mf_envs.mean_field import kernels
from mf_envs.mean_field.kernels import Successors

SPARSE_REMEDY = "Give sparse transitions: a scipy.sparse matrix of shape (S*A, S), or successors=."
# A fixed array with fewer non-zeros than this share is kept sparse.
SPARSE_SHARE = 0.2
_DENSE = np.empty(0, dtype=np.int32)


class Rows(NamedTuple):
    """One step's transitions, as `kernels` describes them."""

    starts: Ints
    successors: Successors
    chances: Floats

    def expect(self, values: Floats) -> Floats:
        """Each row's mean of `values` (S,), as (S*A,)."""
        return kernels.expect(*self, values)

    def draw(self, rows: Ints, rng: np.random.Generator) -> Ints:
        """A next state for each entry s*A + a of `rows`, which the caller has checked."""
        return kernels.draw_successors(*self, rows, rng.random(len(rows)))

    def row(self, row: int, n_states: int) -> Floats:
        """One row as a distribution (S,)."""
        span = slice(self.starts[row], self.starts[row + 1])
        if len(self.successors):
            return np.bincount(self.successors[span], self.chances[span], n_states).astype(np.float64)
        return self.chances[span].copy()

    def dense(self, n_states: int) -> Floats:
        """All rows as a new (S, A, S) array."""
        n_rows = len(self.starts) - 1
        checks.refuse_oversize("a dense transition", n_rows, n_states)
        size = self.starts[-1]
        if not len(self.successors):
            return self.chances[:size].reshape(n_states, -1, n_states).copy()
        cells = np.repeat(np.arange(n_rows) * n_states, np.diff(self.starts)) + self.successors[:size]
        summed: Any = np.bincount(cells, self.chances[:size], n_rows * n_states)
        return summed.reshape(n_states, -1, n_states)


class EpisodeRows(NamedTuple):
    """The transitions of all steps, as `kernels` describes them."""

    starts: Ints
    successors: Successors
    chances: Floats

    def at(self, h: int) -> Rows:
        pattern = h % len(self.starts)
        return Rows(self.starts[pattern], self.successors[pattern], self.chances[h % len(self.chances)])

    @classmethod
    def stack(cls, steps: Sequence[Rows]) -> "EpisodeRows":
        first = steps[0]
        if all(step.starts is first.starts for step in steps):
            return cls(first.starts[None], first.successors[None], np.array([step.chances for step in steps]))
        width = max(len(step.chances) for step in steps)
        successors = np.zeros((len(steps), width), dtype=np.int32)
        chances = np.zeros((len(steps), width))
        for h, step in enumerate(steps):
            size = len(step.chances)
            successors[h, :size] = (
                step.successors if len(step.successors) else np.arange(size) % step.starts[1]
            )
            chances[h, :size] = step.chances
        return cls(np.array([step.starts for step in steps]), successors, chances)


class Transitions:
    """A model's dynamics. `fixed` holds them whole where they do not depend on the density."""

    def __init__(
        self, source: Any, successors: ArrayLike | None, horizon: int, n_states: int, n_actions: int
    ) -> None:
        self._horizon = horizon
        self._shape = (n_states, n_actions, n_states)
        self._successors = _DENSE
        if successors is not None:
            pattern = checks.indices("a successor", successors, n_states)
            if pattern.ndim != 3 or pattern.shape[:2] != (n_states, n_actions) or not pattern.size:
                raise ValueError(
                    f"successors must have shape ({n_states}, {n_actions}, K), got {pattern.shape}"
                )
            self._shape = pattern.shape
            self._successors = pattern.astype(np.int32).ravel()
        self._starts = np.arange(n_states * n_actions + 1) * self._shape[2]
        self._function: Any = source if callable(source) else None
        self.fixed = None if callable(source) else self._read_fixed(source)
        width = self._shape[2] if successors is not None else 0
        if self.fixed is not None:
            lengths = np.diff(self.fixed.starts)
            width = int(lengths.max()) if lengths.min() == lengths.max() else 0
        entries = horizon * n_states * n_actions
        self.unrolled = (unroll(n_actions, entries), unroll(width, entries))

    def at(self, h: int, density: Floats) -> Rows:
        """The checked transitions of step h. The function may keep or change `density`."""
        if self.fixed is not None:
            return self.fixed.at(h)
        try:
            matrix = self._function(h, density)
        except MemoryError as error:
            raise ValueError(f"the transition at step {h} does not fit in memory. {SPARSE_REMEDY}") from error
        return self._read(matrix, h, self._horizon)

    def _read_fixed(self, source: Any) -> EpisodeRows:
        by_step = isinstance(source, (list, tuple)) and any(hasattr(matrix, "tocsr") for matrix in source)
        if not by_step and not hasattr(source, "tocsr"):
            source = source if isinstance(source, np.ndarray) else checks.floats("transition", source)
            by_step = source.ndim == 4
        if by_step and len(source) != self._horizon:
            raise ValueError(
                f"a transition that varies by step must have length {self._horizon} (the horizon), "
                f"got a wrong shape with length {len(source)}"
            )
        matrices = source if by_step else [source]
        steps = [
            self._read(matrix, h if by_step else None, len(matrices)) for h, matrix in enumerate(matrices)
        ]
        non_zeros = max(np.count_nonzero(step.chances) for step in steps)
        if non_zeros < SPARSE_SHARE * len(steps[0].chances):
            steps = [_without_zeros(step) for step in steps]
        return EpisodeRows.stack(steps)

    def _read(self, matrix: Any, h: int | None, copies: int) -> Rows:
        if not isinstance(matrix, np.ndarray) and hasattr(matrix, "tocsr"):
            rows = self._read_sparse(matrix, h)
        else:
            if not isinstance(matrix, np.ndarray):
                matrix = checks.floats(_name(h), matrix)
            if matrix.shape != self._shape:
                raise ValueError(f"{_name(h)} must have shape {self._shape}, got {matrix.shape}")
            if copies * matrix.size > checks.MAX_ENTRIES:
                remedy = "" if len(self._successors) else SPARSE_REMEDY
                checks.refuse_oversize("the transitions", copies, matrix.size, remedy=remedy)
            rows = Rows(self._starts, self._successors, matrix.astype(np.float64, order="C").ravel())
        bad_row = kernels.first_bad_row(rows.starts, rows.chances)
        if bad_row >= 0:
            state, action = divmod(bad_row, self._shape[1])
            entries = rows.chances[rows.starts[bad_row] : rows.starts[bad_row + 1]]
            raise ValueError(f"{_name(h)} from state {state} by action {action} {_fault(entries)}")
        return rows

    def _read_sparse(self, matrix: Any, h: int | None) -> Rows:
        n_states, n_actions, _ = self._shape
        if len(self._successors):
            raise ValueError(f"with successors=, {_name(h)} must be an array of shape {self._shape}")
        shape = (n_states * n_actions, n_states)
        if matrix.shape != shape:
            raise ValueError(f"{_name(h)}, being sparse, must have shape {shape}, got {matrix.shape}")
        matrix = matrix.tocsr()
        successors = checks.indices("a successor", matrix.indices, n_states).astype(np.int32)
        return Rows(matrix.indptr.astype(np.int64), successors, matrix.data.astype(np.float64))


def _name(h: int | None) -> str:
    return "the transition" if h is None else f"the transition at step {h}"


def _fault(row: Floats) -> str:
    if not np.isfinite(row).all():
        return "must be finite, but has NaN or infinity"
    if (row < 0).any():
        return f"has the negative probability {row.min():.6g}"
    return f"must sum to 1, but sums to {math.fsum(row):.9g}"


def _without_zeros(rows: Rows) -> Rows:
    kept = np.flatnonzero(rows.chances)
    successors = rows.successors[kept] if len(rows.successors) else kept % rows.starts[1]
    return Rows(np.searchsorted(kept, rows.starts), successors.astype(np.int32), rows.chances[kept])
