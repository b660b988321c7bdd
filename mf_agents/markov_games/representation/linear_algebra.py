"""Whitening and clustering of point clouds (n, D).

These run thousands of times on small arrays. Side by side, scikit-learn's KMeans took 2.4 to 4 times as
long, its PCA up to 5 times and its LDA 15 to 30 times, and importing it costs more than a typical run.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mf_agents.core.tools import grouped
from mf_envs.checks import Floats, Ints

Array = NDArray[Any]

MAX_AXES = 1024
_EXACT = 256
# Directions with less than this share of the largest variance are rounding error in float32.
_NEGLIGIBLE = 1e-11


class Axes(NamedTuple):
    """Principal axes, largest first. `(points - mean) @ matrix` has unit covariance."""

    mean: Array
    matrix: Array
    deviations: Array

    def whiten(self, points: Array) -> Array:
        return (points - self.mean) @ self.matrix


def principal_axes(points: Array, rng: np.random.Generator, limit: int = MAX_AXES) -> Axes:
    """At most `limit` axes; none if all the points are the same."""
    # Measured from one of the points, a constant column is exactly zero.
    centred = np.subtract(points, points[0], dtype=np.float64)
    # NumPy's own mean is slow down a narrow array.
    offset = np.full(len(points), 1 / len(points)) @ centred
    centred -= offset
    mean = points[0] + offset
    span = None
    if points.shape[1] > max(_EXACT, 3 * limit):
        # Subspace iteration finds a few axes of many far sooner than the whole covariance does.
        span = rng.standard_normal((points.shape[1], limit + 8))
        for _ in range(2):
            span = np.linalg.qr(centred.T @ (centred @ span))[0]
        centred = centred @ span
    variances, directions = np.linalg.eigh(centred.T @ centred / len(points))
    kept = np.flatnonzero(variances > _NEGLIGIBLE * variances.max(initial=0))[::-1][:limit]
    deviations = np.sqrt(variances[kept])
    matrix = (directions[:, kept] if span is None else span @ directions[:, kept]) / deviations
    return Axes(*(array.astype(points.dtype) for array in (mean, matrix, deviations)))


def whitened(points: Array, rng: np.random.Generator, limit: int = MAX_AXES) -> Array:
    return principal_axes(points, rng, limit).whiten(points)


def shared_spectrum(matrices: Array) -> tuple[Array, Array]:
    """The squared singular values, smallest first, and left vectors of matrices (G, L, R) side by side."""
    return np.linalg.eigh(np.tensordot(matrices, matrices, ([0, 2], [0, 2])))


def squared_norms(points: Array) -> Array:
    return np.einsum("nd,nd->n", points, points)


def squared_distances(products: Array) -> Array:
    """Between n points, from their inner products (n, n)."""
    norms = np.diag(products)
    return np.maximum(norms[:, None] + norms - products - products.T, 0)


def noise_edge(rows: int, columns: int) -> float:
    """A squared singular value just beyond the Marchenko–Pastur edge, which standard normal entries reach."""
    return 1.1 * (math.sqrt(rows) + math.sqrt(columns)) ** 2


def one_hot(labels: Ints, size: int) -> Array:
    rows = np.zeros((len(labels), size), dtype=np.float32)
    rows[np.arange(len(labels)), labels] = 1
    return rows


def numbered(labels: Ints) -> Ints:
    """The labels, renumbered without gaps."""
    return (np.cumsum(np.bincount(labels) > 0) - 1)[labels]


def nearest(points: Array, centres: Array) -> Ints:
    """The index of each point's nearest centre."""
    half_norms = 0.5 * np.square(centres).sum(axis=1)
    labels = np.empty(len(points), dtype=np.int64)
    # In blocks, so that the distances stay in the cache.
    block = max(1, 2**17 // len(centres))
    for start in range(0, len(points), block):
        scores = points[start : start + block] @ centres.T
        scores -= half_norms
        labels[start : start + block] = scores.argmax(axis=1)
    return labels


def class_means(points: Array, labels: Ints) -> tuple[Floats, Ints]:
    """The mean and the size of each class that occurs."""
    sizes = np.bincount(labels)
    sums = grouped.products(np.ones((len(labels), 1), dtype=np.float32), points, labels, len(sizes))[:, 0]
    return sums[sizes > 0] / sizes[sizes > 0, None], sizes[sizes > 0]


def k_means(points: Array, k: int, rng: np.random.Generator) -> Array:
    """At most k centres: the best of several runs of Lloyd's algorithm from greedy k-means++ seeds."""
    best, least = points[:1], math.inf
    for _ in range(3 if k <= 16 else 1):
        centres = _seeds(points, k, rng)
        labels = nearest(points, centres)
        for _ in range(8):
            centres = class_means(points, labels)[0].astype(points.dtype)
            labels, previous = nearest(points, centres), labels
            if np.array_equal(labels, previous):
                break
        if (spread := np.square(points - centres[labels]).sum()) < least:
            best, least = centres, spread
    return best


def _seeds(points: Array, k: int, rng: np.random.Generator) -> Array:
    norms = squared_norms(points)

    def distances_to(rows: Ints) -> Array:
        return np.maximum(norms[rows, None] + norms - 2 * points[rows] @ points.T, 0)

    chosen = [int(rng.integers(len(points)))]
    distances = distances_to(np.array(chosen))[0]
    while len(chosen) < k and distances.max() > 1e-5 * norms.max():
        cumulative = distances.cumsum(dtype=np.float64)
        trials = cumulative[:-1].searchsorted(rng.random(6) * cumulative[-1])
        outcomes = np.minimum(distances, distances_to(trials))
        winner = outcomes.sum(axis=1).argmin()
        chosen.append(int(trials[winner]))
        distances = outcomes[winner]
    return points[chosen]
