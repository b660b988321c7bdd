"""Partitions of whitened points by linear discriminants."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from mf_agents.markov_games.representation.linear_algebra import (
    Array,
    class_means,
    noise_edge,
    numbered,
    squared_distances,
)
from mf_envs.checks import Floats, Ints

_FEWEST = 3
# Clustering needs only the most informative samples, which come first.
CLUSTERED = 2048
# The least within-class variance, so that observations without noise need no special case.
_FLOOR = 1e-4


class Partition(NamedTuple):
    """`labels` is the argmax of `points @ weights + bias`."""

    labels: Ints
    weights: Array
    bias: Array

    @classmethod
    def of(cls, points: Array, weights: Array, bias: Array) -> "Partition":
        """Without the classes that win no point."""
        labels = (points @ weights + bias).argmax(axis=1)
        won = np.bincount(labels, minlength=len(bias)) > 0
        return cls(numbered(labels), weights[:, won], bias[won])

    def is_separated(self, points: Array) -> bool:
        return are_separated(points @ self.weights + self.bias, self.labels)


def are_separated(scores: Array, labels: Ints) -> bool:
    """Whether the middle quarter of the way between any two classes is all but empty.

    `scores` (n, Z) are affine, and a label is their argmax. Of many classes some are always too rare to
    judge, so two in every ten may fail.
    """
    sizes = np.bincount(labels, minlength=scores.shape[1])
    margins = np.take_along_axis(scores, labels[:, None], axis=1) - scores
    required = (class_means(margins, labels)[0] / 4).astype(scores.dtype).take(numbered(labels), axis=0)
    between = np.bincount(labels, (margins < required).any(axis=1), len(sizes))
    failing = (sizes < _FEWEST) | (between > 1e-3 * sizes)
    return int(failing.sum()) <= 2 * (len(sizes) // 10)


def _fisher(points: Array, labels: Ints) -> tuple[Floats, Floats, Floats]:
    """The weights (D, Z), the products (Z, Z) of the means in the within-class metric, and the shares."""
    means, sizes = class_means(points, labels)
    shares = sizes / len(points)
    # The within-class covariance is I - meansᵀ diag(shares) means; Woodbury inverts it at size Z.
    total = 1 + _FLOOR
    weights = means.T @ np.linalg.inv(total * np.eye(len(means)) - shares[:, None] * (means @ means.T))
    return weights, means @ weights, shares


def discriminant(points: Array, labels: Ints) -> Partition:
    """Fisher's discriminant for these labels. The points' covariance must be the identity."""
    weights, products, shares = _fisher(points, labels)
    bias = np.log(shares) - np.diag(products) / 2
    return Partition.of(points, weights.astype(points.dtype), bias.astype(points.dtype))


def separations(points: Array, labels: Ints) -> Floats:
    """(Z, Z): the distances between the classes' means, in within-class deviations."""
    return np.sqrt(squared_distances(_fisher(points, labels)[1]))


def discriminating_axes(points: Array, labels: Ints) -> Array:
    """(D, R): the directions in which the classes differ by more than noise, in within-class deviations."""
    means, sizes = class_means(points, labels)
    between, axes = np.linalg.eigh(means.T * (sizes / len(points)) @ means)
    within = np.maximum(1 - between, _FLOOR)
    is_real = len(points) * between > noise_edge(*means.shape) * within
    return (axes / np.sqrt(within))[:, is_real].astype(points.dtype)


def overlapping(points: Array, labels: Ints, separation: float) -> Ints:
    """For each class, the number of the set of classes that no linear function tells it from."""
    # Noise alone sets the means of small classes apart.
    noise = points.shape[1] / np.bincount(labels)
    near = separations(points, labels) ** 2 < separation**2 + noise[:, None] + noise
    return connected_components(near)[1].astype(np.int64)


def recentred(points: Array, labels: Ints) -> Partition:
    """Refit the discriminant to its own labels, which moves its boundaries into gaps of the density."""
    for _ in range(5):
        partition = discriminant(points, labels)
        if np.array_equal(partition.labels, labels):
            break
        labels = partition.labels
    return partition


def refinements(points: Array, labels: Ints, separation: float) -> list[Partition]:
    """The recentred partition; then, if classes lie closer than `separation`, the one that joins them."""
    partition = recentred(points, labels)
    clusters = overlapping(points, partition.labels, separation)
    if 1 < clusters.max() + 1 < len(partition.bias):
        return [partition, recentred(points, clusters[partition.labels])]
    return [partition]


def with_outliers(points: Array, labels: Ints) -> Partition:
    """Make a new class of a point far from its own, and of its classmates that stray the same way."""
    residuals = points - class_means(points, labels)[0].astype(points.dtype).take(labels, axis=0)
    within = residuals.T @ residuals / len(points) + _FLOOR * np.eye(points.shape[1])
    scaled = residuals @ np.linalg.inv(within).astype(points.dtype)
    # One or two strays make no class, and must not hide a larger one behind them.
    furthest = np.einsum("nd,nd->n", scaled, residuals).argsort()[-_FEWEST:][0]
    progress = residuals @ scaled[furthest]
    straying = (progress > 0.4 * progress[furthest]) & (labels == labels[furthest])
    return recentred(points, np.where(straying, labels.max() + 1, labels))


def is_compact(features: Array, points: Array, deviations: Array, labels: Ints, compactness: float) -> bool:
    """Whether there are several classes, each tight enough to be one cluster.

    `points` are the `features` whitened, and `deviations` those of their principal axes.
    """
    means, sizes = class_means(points, labels)
    if len(means) < 2:
        return False
    means = means * deviations
    within = np.diag(deviations.astype(np.float64) ** 2) - means.T * (sizes / len(points)) @ means
    closest = squared_distances(means @ means.T)[np.triu_indices(len(means), 1)].min()
    if closest <= compactness**2 * np.linalg.eigvalsh(within)[-1]:
        return False
    # A class of many sparse patterns, such as one bright pixel anywhere, has little variance along any axis.
    features, labels = features[:CLUSTERED], numbered(labels[:CLUSTERED])
    strays = np.abs(features - class_means(features, labels)[0][labels]).max(axis=1)
    return bool(np.quantile(strays, 0.9) < np.sqrt(closest) / 2)
