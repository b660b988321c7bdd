"""The regression that judges a decoder ψ: what follows a step, on the features ψ(o) ⊗ e_a."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mf_agents.markov_games.representation.linear_algebra import Array, principal_axes, whitened
from mf_envs.checks import Floats, Ints


@dataclass(frozen=True, eq=False)
class Samples:
    """Transitions of one step, the most informative first.

    Attributes:
        inputs: (n, D) observations.
        groups: (n,) what else the outcome depends on: the joint action.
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
    def targets(self) -> Array:
        """Rewards and successors, less their mean in each group."""
        targets = np.hstack([self.rewards, self.successors], dtype=np.float32)
        for rows in self.members:
            targets[rows] -= targets[rows].mean(axis=0)
        return targets

    @cached_property
    def members(self) -> list[Ints]:
        order = np.argsort(self.groups, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.groups[order])) + 1)

    @cached_property
    def splits(self) -> list[tuple[Ints, Ints]]:
        """The training rows and the held-out rows of each group that has any of the former."""
        pairs = [(rows[~self.held_out[rows]], rows[self.held_out[rows]]) for rows in self.members]
        return [pair for pair in pairs if len(pair[0])]


def samples_of(
    inputs: Array,
    groups: Ints,
    rewards: Array,
    following: list[Array],
    held_out: Array,
    rng: np.random.Generator,
) -> Samples:
    """Whiten the outcomes. `following` holds blocks of features of the next observation."""
    # Each further target adds noise, so the minor axes join only as the data grow.
    limit = int(np.clip(len(inputs) // 500, 6, 32))
    successors = whitened(np.hstack([whitened(block, rng, limit) for block in following]), rng)
    return Samples(inputs, groups, whitened(rewards, rng), successors, held_out)


def cross_moments(samples: Samples, left: Array, right: Array) -> Array:
    """(groups, L, R): the training rows' cross-moments, scaled so that noise is alike in all groups."""
    return np.stack([left[rows].T @ right[rows] / len(rows) ** 0.5 for rows, _ in samples.splits])


def leading_directions(moments: Array, count: int) -> Array:
    """(L, count): the directions of the left variable that tell most about the right one."""
    stacked = moments.swapaxes(0, 1).reshape(moments.shape[1], -1).astype(np.float64)
    return np.linalg.eigh(stacked @ stacked.T)[1][:, ::-1][:, :count].astype(np.float32)


def held_out_errors(samples: Samples, features: Array) -> Floats:
    """The squared error on each held-out sample of a regression fitted to the others.

    Coefficients are shrunk as by James and Stein, so that a state costs nothing where it has no effect.
    """
    errors = []
    for training, held_out in samples.splits:
        known = features[training].astype(np.float64)
        scales, axes = np.linalg.eigh(known.T @ known)
        root = axes / np.sqrt(scales + 0.1) @ axes.T
        effects = root @ (known.T @ samples.targets[training])
        strength = np.square(effects).sum(axis=1, keepdims=True)
        effects *= 1 - effects.shape[1] / np.maximum(strength, effects.shape[1])
        errors.append(
            np.square(samples.targets[held_out] - features[held_out] @ (root @ effects)).sum(axis=1)
        )
    return np.concatenate(errors)


def excess(errors: Floats, others: Floats) -> float:
    """By how many standard errors `errors` exceed `others`, sample by sample."""
    differences = errors - others
    return float(differences.sum() / np.sqrt(np.square(differences).sum() + 1e-6))


class Misfit(NamedTuple):
    """`score` is standard normal if the features miss nothing. `share` is the part of the
    predictable variance that they miss."""

    score: float
    share: float


def misfit(samples: Samples, features: Array, evidence: Array, rng: np.random.Generator) -> Misfit:
    """Test whether some function of `evidence` (n, E) predicts what the features leave unexplained.

    This is the discriminator's part in Algorithm 3, over random features. One half of each group
    picks the direction and the other half tests it, which needs no assumption on the noise.
    """
    probes = _probes(evidence, rng)
    total = variance = missed = explained = 0.0
    for rows in samples.members:
        if len(rows) < 4 * (features.shape[1] + 1):
            continue
        halves = []
        for half in (rows[::2], rows[1::2]):
            known, both = features[half], np.hstack([probes[half], samples.targets[half]])
            gram = known.T.astype(np.float64) @ known + 1e-6 * np.eye(known.shape[1])
            fitted = known @ np.linalg.solve(gram, known.T @ both).astype(np.float32)
            explained += np.square(fitted[:, probes.shape[1] :]).sum()
            halves.append(np.hsplit(both - fitted, [probes.shape[1]]))
        (first_probes, first_errors), (second_probes, second_errors) = halves
        terms = (second_probes @ (first_probes.T @ first_errors) * second_errors).sum(
            axis=1, dtype=np.float64
        )
        total += terms.sum()
        variance += np.square(terms).sum() / (1 - features.shape[1] / len(terms))
        missed += 4 * terms.sum() / len(rows)
    if missed < 1e-4 * len(features):
        return Misfit(0.0, 0.0)
    return Misfit(float(total / np.sqrt(variance)), float(missed / (missed + explained)))


def _probes(evidence: Array, rng: np.random.Generator) -> Array:
    axes = principal_axes(evidence, rng, 32)
    white = axes.whiten(evidence).astype(np.float32)
    if not white.shape[1]:
        return white
    # Half of the units see the data's own geometry, and half give quiet directions an equal say.
    count = int(np.clip(len(evidence) // 200, 8, 32))
    scales = np.repeat(np.stack([axes.deviations, np.ones_like(axes.deviations)], axis=1), count, axis=1)
    weights = rng.standard_normal(scales.shape) * scales / np.linalg.norm(scales, axis=0)
    waves = np.cos(white @ (1.5 * weights).astype(np.float32) + 6.28 * rng.random(2 * count, np.float32))
    return whitened(np.hstack([white, waves]), rng)
