"""The candidate decoders that need no training. Each method clusters its own projection of a view."""

from collections.abc import Sequence

import numpy as np

from mf_agents.markov_games.decoders import Encoder, Quadratic
from mf_agents.markov_games.representation import partitions, regression
from mf_agents.markov_games.representation.agglomeration import agglomerations
from mf_agents.markov_games.representation.linear_algebra import Array, k_means, nearest, numbered
from mf_agents.markov_games.representation.method import Candidate, DecodingProblem, EncodedView, least_error
from mf_agents.markov_games.settings import GerlSettings

# A limit on cost: the rare states that one search splits off.
MOST_SPLITS = 3


def clusters(problem: DecodingProblem, view: EncodedView, rivals: Sequence[Candidate]) -> list[Candidate]:
    """From the top principal components. They show a state once it is reached, before it predicts."""
    n_latent, points = problem.decoders.n_latent, view.points
    deviations = view.axes.deviations[: n_latent + 4]
    components = np.eye(points.shape[1], len(deviations), dtype=points.dtype)
    candidates = _clustered(problem, view, components * (deviations / deviations[0]))
    # A state that exploration has only just reached is too rare for k-means.
    finest = max((c for c in (*rivals, *candidates) if c.separated), key=lambda c: c.n_states)
    labels = numbered(finest.labels)
    split: list[partitions.Partition] = []
    for size in range(labels.max() + 2, n_latent + 1)[:MOST_SPLITS]:
        partition = partitions.with_outliers(points, labels)
        # A few points can lie apart by chance, but not far.
        if partitions.overlapping(points, partition.labels, problem.settings.compactness).max() + 1 != size:
            break
        # Two states that appear together lie in each other's gap, until both are split off.
        labels, split = partition.labels, [partition] if partition.is_separated(points) else split
    return candidates + [problem.blocks(view, partition) for partition in split]


def spectral(problem: DecodingProblem, view: EncodedView, rivals: Sequence[Candidate]) -> list[Candidate]:
    """From the directions that predict the outcomes, as in reduced-rank regression."""
    samples, n_latent = problem.samples, problem.decoders.n_latent
    if problem.decoders.has_many_states:
        # They seldom need a direction each, and the others would add only noise.
        directions, lengths = regression.related(
            view.points, samples.targets, samples.groups, samples.held_out
        )
        return _clustered(problem, view, directions * lengths / lengths.max(initial=1))
    directions = regression.predictive_directions(samples, view.points, samples.targets, n_latent - 1)
    return _clustered(problem, view, directions)


def regrouped(problem: DecodingProblem, view: EncodedView, rivals: Sequence[Candidate]) -> list[Candidate]:
    """From the directions in which the best states so far differ. What common ones teach shows rare ones."""
    best = least_error([c for c in rivals if c.view is view] or [problem.blind])
    return _clustered(problem, view, partitions.discriminating_axes(view.points, best.labels))


def _clustered(problem: DecodingProblem, view: EncodedView, projection: Array) -> list[Candidate]:
    points, n_latent = view.points, problem.decoders.n_latent
    if not projection.shape[1]:
        return []
    if problem.decoders.has_many_states:
        found = list(agglomerations(points, projection, n_latent, problem.settings, problem.rng))
    else:
        found = _k_means(points, projection, n_latent, problem)
        if 1 < len(found[-1].bias) < n_latent:
            # Some centres were spent on cutting a common state, while two rare ones may share one.
            finer = _k_means(points, projection, 2 * n_latent, problem)[-1]
            found += [finer] if len(finer.bias) <= n_latent else []
    return [problem.blocks(view, partition) for partition in found]


def _k_means(
    points: Array, projection: Array, k: int, problem: DecodingProblem
) -> list[partitions.Partition]:
    places = points @ projection
    labels = nearest(places, k_means(places[: partitions.CLUSTERED], k, problem.rng))
    return partitions.refinements(points, labels, problem.settings.separation)


# An encoder with no training: the columns, their squares, and products of the top principal components.
#
# Rings, states that show up to their sign, and a sprite that is anywhere in its cell are all linear in these.

# A limit on cost: a wider observation gets the products alone.
MOST_SQUARES = 256


def encoders(linear: EncodedView, settings: GerlSettings) -> list[Encoder]:
    """The encoder on top of a linear view, if the view has samples enough for it."""
    n_samples, n_columns = len(linear.points), len(linear.axes.mean)
    narrow = n_columns <= 2 * settings.product_axes
    projection = linear.axes.matrix[:, : n_columns if narrow else settings.product_axes]
    squared = np.arange(0 if narrow or n_columns > MOST_SQUARES else n_columns)
    stage = Quadratic(projection, squared)
    return [(*linear.encoder, stage)] if n_samples >= settings.samples_per_product * stage.n_features else []
