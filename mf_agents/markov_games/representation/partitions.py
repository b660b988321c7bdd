"""Partitions of whitened points by linear discriminants."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mf_agents.markov_games.representation.linear_algebra import Array, class_means
from mf_envs.checks import Floats, Ints

# Halves of one Gaussian lie 2.7 deviations apart, and halves of a uniform density 3.5.
_ONE_CLUSTER = 5.0


class Partition(NamedTuple):
    """`labels` is the argmax of `points @ weights + bias`.

    `separations` (Z, Z) holds the distances between the classes' means, in within-class deviations.
    """

    labels: Ints
    weights: Array
    bias: Array
    separations: Floats

    def is_clear(self, points: Array) -> bool:
        """Whether the middle quarter of the way between any two classes is all but empty."""
        scores = points @ self.weights + self.bias
        margins = scores.max(axis=1, keepdims=True) - scores
        between = (margins < (self.separations**2 / 8)[self.labels]).any(axis=1)
        return bool((np.bincount(self.labels, between) <= 1e-3 * np.bincount(self.labels)).all())


def discriminant(points: Array, labels: Ints) -> Partition:
    """Fisher's discriminant for these labels. The points' covariance must be the identity."""
    means, sizes = class_means(points, labels)
    shares = sizes / len(points)
    # The within-class covariance is I - meansᵀ diag(shares) means; Woodbury inverts it at size Z.
    total = 1 + 1e-4
    weights = means.T @ np.linalg.inv(total * np.eye(len(means)) - shares[:, None] * (means @ means.T))
    products = means @ weights
    norms = np.diag(products)
    separations = np.sqrt(np.maximum(norms[:, None] + norms - products - products.T, 0))
    weights, bias = weights.astype(points.dtype), (np.log(shares) - norms / 2).astype(points.dtype)
    return Partition((points @ weights + bias).argmax(axis=1), weights, bias, separations)


def recentred(points: Array, labels: Ints) -> Partition:
    """Refit the discriminant to its own labels, which moves its boundaries into gaps of the density."""
    for _ in range(8):
        partition = discriminant(points, labels)
        if np.array_equal(partition.labels, labels):
            break
        labels = partition.labels
    while not np.bincount(partition.labels, minlength=len(partition.bias)).all():
        partition = discriminant(points, partition.labels)
    return partition


def refinements(points: Array, labels: Ints) -> Iterator[Partition]:
    """The recentred partition; then, if some classes only cut one cluster, the one that joins them."""
    first = partition = recentred(points, labels)
    yield first
    while len(partition.bias) > 2:
        separations = partition.separations + np.diag(np.full(len(partition.bias), np.inf))
        kept, dropped = np.unravel_index(separations.argmin(), separations.shape)
        if separations[kept, dropped] > _ONE_CLUSTER:
            break
        partition = discriminant(points, np.where(partition.labels == dropped, kept, partition.labels))
    if partition is not first:
        yield recentred(points, partition.labels)
