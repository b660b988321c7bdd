"""The linear maps between nodes, for all nodes at once and for every kind of timeline."""

from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from mf_envs.checks import Floats
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.evaluation.rows import EpisodeRows, Rows
from mf_envs.mean_field.models.timeline import Timeline
from mf_envs.numerics.compiling import compiled

# `EpisodeRows` as a plain tuple, which Numba dispatches on more quickly.
RowArrays = tuple[np.ndarray, ...]


def expect(rows: EpisodeRows, values: Floats) -> Floats:
    """Each action's mean (n, S, A) of the next state's `values` (n, S)."""
    return _expect(tuple(rows), np.ascontiguousarray(values)).reshape(*values.shape, -1)


def push(rows: EpisodeRows, occupancy: Floats) -> Floats:
    """Where an `occupancy` (n, S, A) of any sign arrives, as (n, S)."""
    return _push(tuple(rows), np.ascontiguousarray(occupancy))


def as_matrix(rows: Rows, n_states: int) -> sparse.csr_array:
    """One node's transitions as a new sparse matrix (S*A, S)."""
    size = rows.starts[-1]
    successors = rows.successors[:size] if len(rows.successors) else np.arange(size) % n_states
    shape = (len(rows.starts) - 1, n_states)
    return sparse.csr_array((rows.probabilities[:size], successors, rows.starts), shape=shape, copy=True)


def by_state(weights: Floats) -> sparse.csr_array:
    """The matrix (n*S, n*S*A) that sums over each state's actions with `weights` (n, S, A)."""
    starts = np.arange(0, weights.size + 1, weights.shape[-1])
    return sparse.csr_array((weights.ravel(), np.arange(weights.size), starts))


def factorised(matrix: sparse.csr_array) -> Callable[[Floats], Floats]:
    """The function that solves equations with this matrix, by one LU factorisation."""
    if not np.isfinite(matrix.data).all():
        raise FloatingPointError("the Newton equations overflowed")
    if matrix.nnz > 0.05 * matrix.shape[0] ** 2:
        return dense_solver(matrix.toarray())
    try:
        return splu(matrix.tocsc()).solve
    except RuntimeError as error:
        raise np.linalg.LinAlgError(str(error)) from error


def dense_solver(matrix: Floats) -> Callable[[Floats], Floats]:
    factors, pivots, _ = linalg.lapack.dgetrf(matrix)
    return lambda right: linalg.lapack.dgetrs(factors, pivots, right)[0]


def changes_before(timeline: Timeline, changes_after: Floats) -> Floats:
    """The density's changes (nodes, S) at the nodes, from those after them. The start never changes."""
    if timeline.stationary:
        return changes_after
    changes = changes_after[timeline.parents]
    changes[: timeline.first_nodes[1]] = 0
    return changes


@compiled
def _expect(rows: RowArrays, values: Floats) -> Floats:
    starts, successors, probabilities, matrices = rows
    means = np.empty((len(values), starts.shape[1] - 1))
    for node in range(len(values)):
        pattern, matrix = matrices[node] % len(starts), probabilities[matrices[node]]
        row = kernels.expect(starts[pattern], successors[pattern], matrix, values[node])
        for i in range(len(row)):
            means[node, i] = row[i]
    return means


@compiled
def _push(rows: RowArrays, occupancy: Floats) -> Floats:
    starts, successors, probabilities, matrices = rows
    arrivals, ones = np.zeros(occupancy.shape[:2]), np.ones(occupancy.shape[1])
    for node in range(len(occupancy)):
        pattern, matrix = matrices[node] % len(starts), probabilities[matrices[node]]
        kernels.push(
            starts[pattern], successors[pattern], matrix, occupancy[node], ones, arrivals[node], (), ()
        )
    return arrivals
