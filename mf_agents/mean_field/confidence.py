"""Confidence sets: the models that the data have not ruled out (Alg. 1, lines 8 and 9).

Both kinds give their `members` with the likeliest first, and `labels` that name them across rounds.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mf_agents.mean_field import estimation
from mf_agents.mean_field.task import Batch
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.classes.continuous import ContinuousClass
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.storage import Storable

MOST_SAMPLES, LEAST_SAMPLES, SAMPLED_ENTRIES = 24, 8, 2**20
PULLS = 3


@dataclass
class FiniteSet(Storable):
    """The first `size` of the `ranked` members are in the set. It holds the truth at all times with
    probability 1 - `level`."""

    level: float
    ranked: Ints
    log_likelihoods: Floats
    size: int

    @classmethod
    def whole(cls, model_class: FiniteClass, level: float, rng: np.random.Generator) -> "FiniteSet":
        # A random order breaks ties, so that a member's place in the user's list earns it nothing.
        return cls(level, rng.permutation(len(model_class)), np.zeros(len(model_class)), len(model_class))

    @property
    def labels(self) -> Ints:
        return self.ranked[: self.size]

    def members(self, model_class: Any) -> FiniteClass:
        return model_class.take(self.labels)

    def observe(self, model_class: FiniteClass, batch: Batch, radius: float | None = None) -> None:
        """Keep the members within `radius` of the best log-likelihood, as the paper does.

        Without a radius, drop for good those below `level` times the class's mean likelihood. The mean
        over the truth's likelihood is a martingale, and this set lies within radius log(|M| / level).
        """
        totals = self.log_likelihoods + batch.log_likelihoods(model_class.take(self.ranked))
        order = np.argsort(-totals, kind="stable")
        order = order[np.isfinite(totals[order])]
        # Only differences matter, and they keep their precision this way.
        totals = totals[order] - totals[order[:1]]
        if radius is None and len(order):
            kept = totals > math.log(np.exp(totals).sum() * self.level / len(model_class))
            order, totals = order[kept], totals[kept]
        self.ranked, self.log_likelihoods = self.ranked[order], totals
        self.size = len(order) if radius is None else int((totals >= -radius).sum())

    def keep(self, kept: Any) -> None:
        """Drop the members of the set where the mask `kept` is false."""
        self.ranked, self.log_likelihoods = self.labels[kept], self.log_likelihoods[: self.size][kept]
        self.size = len(self.ranked)


@dataclass
class SampledSet(Storable):
    """Samples from the set of all θ with ℓ(θ) ≥ Σ log q_t - log(1 / `level`).

    q_t predicts batch t from earlier data only, so the whole set holds the truth at all times with
    probability 1 - `level`. A worst case over samples of it is only an estimate.
    """

    level: float
    parameters: Floats
    log_likelihoods: Floats
    batches: list[Batch] = field(default_factory=list)
    predicted: float = 0.0
    fits: int = 0

    @classmethod
    def whole(cls, model_class: ContinuousClass, level: float, rng: np.random.Generator) -> "SampledSet":
        n = min(MOST_SAMPLES, max(LEAST_SAMPLES, SAMPLED_ENTRIES // math.prod(model_class.shape)))
        return cls(level, model_class.draw(n, rng), np.zeros(n))

    @property
    def size(self) -> int:
        return len(self.parameters)

    @property
    def labels(self) -> Ints:
        return self.fits * self.size + np.arange(self.size)

    def members(self, model_class: Any) -> FiniteClass:
        return model_class.trusted_members(self.parameters)

    def observe(self, model_class: ContinuousClass, batches: list[Batch], rng: np.random.Generator) -> None:
        fresh = estimation.log_likelihoods(self.members(model_class), batches)
        self.predicted += float(np.logaddexp.reduce(fresh)) - math.log(self.size)
        for batch in batches:
            # Each population costs a flow for every parameter tried, so equal ones share a batch.
            repeats = self.batches and np.all(self.batches[-1].population == batch.population)
            self.batches.append(self.batches.pop().joined(batch) if repeats else batch)
        self.fits += 1
        start = self.parameters[np.argsort(-(self.log_likelihoods + fresh), kind="stable")]
        parameters = estimation.estimate(model_class, start, self.batches, rng)
        totals = estimation.log_likelihoods(model_class.trusted_members(parameters), self.batches)
        slack = max(totals[0] - self.predicted, 0) - math.log(self.level)
        for _ in range(PULLS):
            outside = np.flatnonzero(totals[0] - totals > slack)
            if not len(outside):
                break
            # The log-likelihood is nearly quadratic, so this share of the way is just inside.
            shares = 0.9 * np.sqrt(slack / (totals[0] - totals[outside]))
            offsets = np.einsum("n,n...->n...", shares, parameters[outside] - parameters[0])
            parameters[outside] = parameters[0] + offsets
            totals[outside] = estimation.log_likelihoods(
                model_class.trusted_members(parameters[outside]), self.batches
            )
        self.parameters, self.log_likelihoods = parameters, totals
