"""The regression that judges a decoder ψ: what follows a step, on the features ψ(o) ⊗ e_a."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mf_agents.core.tools import grouped
from mf_agents.markov_games.decoders import Scaler
from mf_agents.markov_games.representation.columns import standardise
from mf_agents.markov_games.representation.linear_algebra import (
    Array,
    class_means,
    noise_edge,
    numbered,
    principal_axes,
    shared_spectrum,
    squared_norms,
    whitened,
)
from mf_envs.checks import Floats, Ints

RANK = 2
PROBED_AXES, MULTIPLIED_AXES = 32, 4
# In standard errors: what makes a column informative.
SCREENING = 5.0


@dataclass(frozen=True, eq=False)
class Samples:
    """Transitions of one step, the most informative first.

    Attributes:
        inputs: (n, D) observations.
        groups: (n,) what else the outcome depends on, such as the joint action, numbered without gaps.
        rewards: (n, R) whitened rewards.
        successors: (n, K) whitened features of the next observation: the linear discriminators.
        held_out: (n,) marks the samples on which nothing is trained.
    """

    inputs: Array
    groups: Ints
    rewards: Array
    successors: Array
    held_out: Array

    @cached_property
    def n_groups(self) -> int:
        return int(self.groups.max()) + 1

    @cached_property
    def targets(self) -> Array:
        """Rewards and successors, less their mean in each group."""
        targets = np.hstack([self.rewards, self.successors], dtype=np.float32)
        if not targets.shape[1]:
            return np.zeros((len(targets), 1), dtype=np.float32)
        return targets - class_means(targets, self.groups)[0].astype(np.float32).take(self.groups, axis=0)

    @cached_property
    def has_targets(self) -> bool:
        """Whether any outcome varies within a group."""
        return bool(np.abs(self.targets).max() > 1e-4)

    @cached_property
    def standardised(self) -> tuple[Scaler, Array]:
        return standardise(self.inputs)

    @property
    def n_varying_columns(self) -> int:
        return self.standardised[1].shape[1]

    @cached_property
    def informative_columns(self) -> Ints:
        """In a wide observation, the standardised columns that predict the targets alone, if they are few."""
        values = self.standardised[1]
        if values.shape[1] <= PROBED_AXES:
            return np.arange(0)
        sizes, scores = np.maximum(self.training_sizes, 1)[:, None, None], []
        power = squared_norms(self.targets)[:, None]
        for features in (values, np.square(values) - 1):
            found = (np.square(self.training_products(self.targets, features)) / sizes).sum(axis=(0, 1))
            chance = (self.training_products(power, np.square(features)) / sizes).sum(axis=(0, 1))
            scores.append((found / (chance + 1e-9) - 1) * np.sqrt(self.n_groups * self.targets.shape[1] / 2))
        columns = np.flatnonzero(np.maximum(*scores) > SCREENING)
        return columns if 2 * len(columns) < values.shape[1] else columns[:0]

    @cached_property
    def training_sizes(self) -> Ints:
        return np.bincount(self.groups[~self.held_out], minlength=self.n_groups)

    def training_products(self, left: Array, right: Array) -> Floats:
        """(G, L, R): leftᵀ right over the training rows of each group."""
        return grouped.products(left, right, self._folds, 2 * self.n_groups)[::2]

    @cached_property
    def _folds(self) -> Ints:
        return 2 * self.groups + self.held_out


def samples_of(
    inputs: Array,
    groups: Ints,
    rewards: Floats,
    following: list[Array],
    held_out: Array,
    rng: np.random.Generator,
) -> Samples:
    """Whiten the outcomes. `following` holds blocks of features of the next observation."""
    # Each further target adds noise, so the minor axes join only as the data grow.
    limit = int(np.clip(len(inputs) // 250, 6, 64))
    successors = whitened(np.hstack([whitened(block, rng, limit) for block in following]), rng)
    sizes = np.array([np.abs(column).max() or 1 for column in rewards.T])
    return Samples(inputs, numbered(groups), whitened(rewards / sizes, rng), successors, held_out)


def predictive_directions(samples: Samples, left: Array, right: Array, count: int) -> Array:
    """(L, count): the directions of `left` (n, L) that tell most about `right`, given the group.

    Each is as long as its effect is strong.
    """
    # Scaled so that noise is alike in all groups.
    moments = samples.training_products(left, right) / np.sqrt(1 + samples.training_sizes)[:, None, None]
    strengths, directions = shared_spectrum(moments)
    # Noise adds about the same to every direction. What is left of the weak ones is next to nothing.
    floor = np.median(strengths[: max(1, len(strengths) - count)]) if len(strengths) > count else 0
    lengths = np.sqrt(np.maximum(strengths - floor, 0) / (strengths[-1] + 1e-9) + 1e-4)
    return (directions * lengths)[:, ::-1][:, :count].astype(np.float32)


def related(left: Array, right: Array, groups: Ints, held_out: Array) -> tuple[Array, Array]:
    """The directions (L, K) of `left` that go with `right` in some groups, and by how much beyond chance.

    Both are whitened.
    """
    folds = 2 * groups + held_out
    sizes = np.bincount(folds, minlength=2 * groups.max() + 2)
    moments = grouped.products(left, right, folds, len(sizes))[::2]
    strengths, directions = shared_spectrum(moments / np.sqrt(np.maximum(sizes[::2], 1))[:, None, None])
    chance = np.count_nonzero(sizes[::2]) * right.shape[1]
    is_real = strengths > noise_edge(chance, left.shape[1])
    return directions[:, is_real].astype(left.dtype), np.sqrt(strengths[is_real] - chance).astype(left.dtype)


def _leading(moments: Floats, count: int) -> Floats:
    """(L, count): the leading left singular vectors that the matrices (G, L, R) share."""
    return shared_spectrum(moments)[1][:, ::-1][:, :count]


def n_states(features: Array) -> int:
    """The length of ψ. Features are (n, Z), or just the states (n,) where they are one-hot."""
    return features.shape[1] if features.ndim == 2 else int(features.max()) + 1


def _regressions(features: Array, groups: Ints, n_groups: int) -> tuple[Array, Ints, int]:
    """Each sample's regressors, the number of the regression that it is part of, and how many there are.

    With one-hot features each state has a regression of its own, on a constant.
    """
    if features.ndim == 2:
        return features, groups, n_groups
    size = n_states(features)
    return np.ones((len(groups), 1), dtype=np.float32), groups * size + features, n_groups * size


def held_out_errors(samples: Samples, features: Array) -> Floats:
    """The squared error on each held-out sample of a regression fitted to the others.

    Coefficients are shrunk as by James and Stein, so that a state costs nothing where it has no effect.
    """
    features, groups, n_groups = _regressions(features, samples.groups, samples.n_groups)
    training = features * ~samples.held_out[:, None]
    scales, axes = np.linalg.eigh(grouped.products(training, features, groups, n_groups))
    root = axes / np.sqrt(scales + 0.1)[:, None] @ axes.mT
    effects = root @ grouped.products(training, samples.targets, groups, n_groups)
    noise = effects.shape[-1]
    effects *= 1 - noise / np.maximum(np.square(effects).sum(axis=-1, keepdims=True), noise)
    rows = np.flatnonzero(samples.held_out)
    predicted = grouped.predictions(features.take(rows, axis=0), root @ effects, groups[rows])
    return squared_norms(samples.targets.take(rows, axis=0) - predicted).astype(np.float64)


def excess(errors: Floats, others: Floats) -> float:
    """By how many standard errors `errors` exceed `others`, sample by sample."""
    differences = errors - others
    return float(differences.sum() / np.sqrt(differences @ differences + 1e-6))


class Misfit(NamedTuple):
    """`score` is standard normal if the features miss nothing. `share` is a low estimate of the part of
    the predictable variance that they miss."""

    score: float
    share: float


def misfit(samples: Samples, features: Array, probes: Array) -> Misfit:
    """Test whether the whitened `probes` (n, P) predict what the features leave unexplained.

    This is the rival's part in Algorithm 3, line 5, in closed form. One half of each group picks the
    direction and the other half tests it, which needs no assumption on the noise.
    """
    groups, n_halves, n_features = samples.groups, 2 * samples.n_groups, n_states(features)
    halves = 2 * groups + np.arange(len(groups)) % 2
    sizes = np.bincount(halves, minlength=n_halves)[1::2]
    if sizes.max() < 2 * n_features:
        return Misfit(0.0, 0.0)
    features, parts, n_parts = _regressions(features, halves, n_halves)
    gram = grouped.products(features, features, parts, n_parts)
    inverse = np.linalg.inv(gram + 1e-6 * np.eye(features.shape[1]))

    def fitted(values: Array) -> Array:
        return grouped.predictions(
            features, inverse @ grouped.products(features, values, parts, n_parts), parts
        )

    explained = fitted(samples.targets)
    errors, probes = samples.targets - explained, probes - fitted(probes)
    directions = grouped.products(errors[::2], probes[::2], groups[::2].copy(), samples.n_groups)
    directions[sizes < 2 * n_features] = 0
    # A few missing states make a signal of low rank, while noise fills all the directions.
    across = _leading(directions.mT, RANK)
    along = _leading(directions @ across, RANK)
    directions, errors, probes = along.T @ directions @ across, errors[1::2] @ along, probes[1::2] @ across
    tested = groups[1::2].copy()
    terms = np.einsum("np,np->n", grouped.predictions(errors, directions, tested), probes, dtype=float)
    sizes = np.maximum(sizes, 2 * n_features)[tested]
    missed = 2 * (terms / sizes).sum()
    if missed <= 1e-4 * len(groups):
        return Misfit(0.0, 0.0)
    deviation = np.sqrt((terms**2 / (1 - n_features / sizes)).sum())
    return Misfit(float(terms.sum() / deviation), float(missed / (missed + squared_norms(explained).sum())))


def misfit_of(samples: Samples, features: Array, rng: np.random.Generator) -> Misfit:
    """`misfit` against functions of the samples' own inputs."""
    return misfit(samples, features, probes_of(samples, rng))


def probes_of(samples: Samples, rng: np.random.Generator) -> Array:
    """Whitened linear, quadratic and random Fourier features of the inputs, and their informative columns."""
    evidence = samples.standardised[1]
    axes = principal_axes(evidence, rng, PROBED_AXES)
    white = axes.whiten(evidence).astype(np.float32, copy=False)
    if not white.shape[1]:
        return white
    # Half of the waves follow the data's own geometry, and half give quiet directions an equal say.
    count = int(np.clip(len(evidence) // 200, 8, 16))
    scales = np.repeat(np.stack([axes.deviations, np.ones_like(axes.deviations)], axis=1), count, axis=1)
    weights = rng.standard_normal(scales.shape) * scales / np.linalg.norm(scales, axis=0)
    left, right = np.triu_indices(min(white.shape[1], MULTIPLIED_AXES))
    products = white[:, left] * white[:, right]
    waves = np.cos(white @ (1.5 * weights).astype(np.float32) + 6.28 * rng.random(2 * count, np.float32))
    return whitened(
        np.hstack([white, waves, products, evidence[:, samples.informative_columns[:PROBED_AXES]]]), rng
    )
