"""Finding many clusters of very unequal sizes: cut the points into small pieces, and join those that touch.

With one centre for each cluster, k-means would spend several on a common state and none on a rare one.
"""

import math
from collections.abc import Iterator

import numpy as np

from mf_agents.markov_games.representation.linear_algebra import (
    Array,
    class_means,
    k_means,
    nearest,
    numbered,
    squared_distances,
    squared_norms,
)
from mf_agents.markov_games.representation.partitions import Partition
from mf_agents.markov_games.settings import GerlSettings
from mf_envs.checks import Floats, Ints

# Clustering needs only the most informative samples, which come first.
POINTS_PER_PIECE = 20
# A piece's variance is shrunk towards that of all pieces, which counts as this many points.
PRIOR_POINTS = 5


def agglomerations(
    points: Array, projection: Array, k: int, settings: GerlSettings, rng: np.random.Generator
) -> Iterator[Partition]:
    """Partitions of the points by the nearest of about k centres in `points @ projection`."""
    places = points[: POINTS_PER_PIECE * settings.pieces * k] @ projection
    for centres in _centres(places, k, settings, rng):
        yield Partition.of(points, projection @ centres.T, -squared_norms(centres) / 2)
    # In directions alone, a cluster is not drawn out by a changing gain, such as an image's light.
    for centres in _centres(_directions(places), k, settings, rng):
        yield Partition.of(points, projection @ _directions(centres).T, np.zeros_like(centres[:, 0]))


def _directions(points: Array) -> Array:
    return points / np.sqrt(squared_norms(points) + 1e-12)[:, None]


def _centres(points: Array, k: int, settings: GerlSettings, rng: np.random.Generator) -> Iterator[Array]:
    """The clusters' centres when there are k of them, and when no two touch."""
    labels = numbered(nearest(points, k_means(points, settings.pieces * k, rng)))
    while True:
        means, sizes = class_means(points, labels)
        centres, surplus = means.astype(points.dtype), len(means) - k
        separations = _separations(points, labels, centres, sizes)
        # A piece joins only one other, and a larger one, so that no stray point bridges two clusters.
        ranks = sizes.argsort(kind="stable").argsort()
        separations[ranks[:, None] >= ranks] = np.inf
        gaps = separations.min(axis=1)
        touching = int(np.count_nonzero(gaps < settings.separation))
        if not touching and surplus <= settings.spare_states * k:
            yield centres
            return
        if not surplus:
            yield centres
        count = min(touching or surplus, math.ceil(surplus / 2)) if surplus > 0 else touching
        parents, joining = np.arange(len(sizes)), gaps.argsort()[:count]
        parents[joining] = separations[joining].argmin(axis=1)
        while not np.array_equal(parents, parents[parents]):
            parents = parents[parents]
        labels = numbered(parents)[labels]


def _separations(points: Array, labels: Ints, means: Array, sizes: Ints) -> Floats:
    """(K, K): the distance between two classes' means, in their deviations along the line between them."""
    residuals = (points - means[labels])[labels.argsort()]
    within = residuals.T @ residuals / max(len(points) - len(means), 1)
    # The line is not normalised, so these variances are too large by the squared distance.
    variances = PRIOR_POINTS * squared_distances(means @ within @ means.T)
    for i, own in enumerate(np.split(residuals, sizes.cumsum()[:-1])):
        along = means @ own.T
        variances[i] += squared_norms(along - along[i])
    variances /= sizes[:, None] - 1 + PRIOR_POINTS
    squares = 2 * squared_distances(means @ means.T) ** 2 / (variances + variances.T + 1e-20)
    # Noise alone sets the means of small classes apart.
    noise = points.shape[1] / sizes
    return np.sqrt(np.maximum(squares - noise[:, None] - noise, 0))
