"""One step of a Markov game, estimated from counts by ridge regression.

C counts the step's cells (the decoded states), C′ the next step's, J the joint actions and M the players.
Equations and algorithms are those of Ni et al., "Representation Learning for General-sum Low-rank Markov
Games".
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mf_agents.planning.games.counts import Arrivals, TransitionCounts
from mf_agents.planning.games.counts import totals as totals
from mf_envs.checks import Floats
from mf_envs.markov_games.factored import contract
from mf_envs.numerics import simplex

EM_STEPS = 10

# What a ridge pulls the means (C, J, K) towards, from their sums and the visits (C, J). It may broadcast.
Prior = Callable[[Floats, Floats], Floats]


def zero_prior(sums: Floats, visits: Floats) -> Floats:
    """The paper's choice."""
    return np.zeros(sums.shape[-1])


def step_mean(sums: Floats, visits: Floats) -> Floats:
    """The mean of all the samples, so that shifting the rewards changes nothing."""
    return np.einsum("cjk->k", sums) / max(visits.sum(), 1)


def cell_means(sums: Floats, visits: Floats) -> Floats:
    """The mean of each cell's samples, and of one more that is the step's mean."""
    own = np.einsum("cjk->ck", sums) + step_mean(sums, visits)
    return (own / (visits.sum(axis=1, keepdims=True) + 1))[:, None]


def action_means(sums: Floats, visits: Floats) -> Floats:
    """Each joint action's mean. An untried one is like the median one, so that no penalty leaks into it."""
    sums, visits = sums.sum(axis=0), visits.sum(axis=0)
    tried = np.flatnonzero(visits)
    means = sums / np.maximum(visits, 1e-300)[:, None]
    if 0 < len(tried) < len(visits):
        distances = np.abs(means[tried] - np.median(means[tried], axis=0)).sum(axis=1)
        means[visits == 0] = means[tried[distances.argmin()]]
    return means


def ridge_means(sums: Floats, visits: Floats, ridge: float, prior: Prior = action_means) -> Floats:
    """Ridge regression on one-hot features: the means (C, J, K) of `sums` over `visits` (C, J).

    The prior counts as `ridge` visits.
    """
    return (sums + ridge * prior(sums, visits)) / (visits[..., None] + ridge)


def ridge_weights(moments: Floats, gram: Floats, ridge: float, prior: Prior = action_means) -> Floats:
    """The same on features that sum to 1: weights (J, Z, K) from `moments` (J, Z, K) and `gram` (J, Z, Z)."""
    sums = moments.swapaxes(0, 1)
    centre = np.broadcast_to(prior(sums, gram.sum(axis=2).T), sums.shape).swapaxes(0, 1)
    weights = np.linalg.solve(gram + ridge * np.eye(gram.shape[-1]), moments + ridge * centre)
    return weights.astype(np.float64, copy=False)


@dataclass(frozen=True)
class StepModel(ABC):
    """Estimates by cell and joint action.

    Attributes:
        rewards: (C, J, M) means, and `variances` of the same shape.
        widths: (C, J, F): ‖φ‖ in the norm of Σ⁻¹ (Eq. 4), for each of the bonus's F terms.
        dimension: The length d of φ, without the cells that have no visits.
    """

    rewards: Floats
    variances: Floats
    widths: Floats
    dimension: int

    @abstractmethod
    def expect(self, values: Floats) -> Floats:
        """(C, J, K): the means of the next step's `values` (C′, K)."""

    @abstractmethod
    def push(self, occupancy: Floats) -> Floats:
        """(C′,): where the mass `occupancy` (C, J) arrives."""


@dataclass(frozen=True)
class CountedModel(StepModel):
    """With one-hot features, the law of the next cell is the `ridge_means` of the sparse counts."""

    arrivals: Arrivals
    visits: Floats
    ridge: float
    prior: Prior

    def expect(self, values: Floats) -> Floats:
        return ridge_means(self.arrivals.sums(values, self.visits.shape), self.visits, self.ridge, self.prior)

    def push(self, occupancy: Floats) -> Floats:
        """The prior's share of the mass arrives as the step's samples did."""
        weights = occupancy / (self.visits + self.ridge)
        return self.arrivals.spread(weights + self.ridge * weights.sum() / max(self.visits.sum(), 1))


@dataclass(frozen=True)
class LinearModel(StepModel):
    """P(c′ | c, a) = `features[c] @ arrivals[a]`, with shapes (C, Z) and (J, Z, C′)."""

    features: Floats
    arrivals: Floats

    def expect(self, values: Floats) -> Floats:
        return (self.features @ (self.arrivals @ values)).swapaxes(0, 1)

    def push(self, occupancy: Floats) -> Floats:
        return np.tensordot(occupancy.T @ self.features, self.arrivals, 2)


def ridge_model(counts: TransitionCounts, features: Floats | None, ridge: float, prior: Prior) -> StepModel:
    """Algorithm 2, lines 10 and 11, with φ = ψ ⊗ e_a, so that Λ has one block for each joint action.

    `features` (C, Z) holds each cell's ψ, and is None where they are one-hot. See `ridge_means` for the rest.
    """
    if features is not None:
        return _linear_model(counts, features, ridge, prior)
    visits = counts.visits
    rewards, squares = (ridge_means(sums, visits, ridge, prior) for sums in (counts.rewards, counts.squares))
    variances, widths = np.maximum(squares - rewards**2, 0), (counts.counted[..., None] + ridge) ** -0.5
    dimension = max(int(visits.any(axis=1).sum()), 1) * visits.shape[1]
    return CountedModel(rewards, variances, widths, dimension, counts.arrivals[0], visits, ridge, prior)


def _linear_model(counts: TransitionCounts, features: Floats, ridge: float, prior: Prior) -> LinearModel:
    tables = (counts.rewards, counts.squares, counts.arrivals[0].dense(counts.visits.shape))
    gram, counted = (features.T * n.T[:, None] @ features for n in (counts.visits, counts.counted))
    moments = (features.T @ sums.swapaxes(0, 1) for sums in tables)
    *weights, arrivals = (ridge_weights(moment, gram, ridge, prior) for moment in moments)
    rewards, squares = ((features @ weight).swapaxes(0, 1) for weight in weights)
    precision = np.linalg.inv(counted + ridge * np.eye(features.shape[1]))
    widths = np.sqrt((features @ precision * features).sum(axis=-1)).T
    variances, dimension = np.maximum(squares - rewards**2, 0), arrivals.shape[0] * arrivals.shape[1]
    return LinearModel(rewards, variances, widths[..., None], dimension, features, arrivals)


def likelihood_model(
    counts: TransitionCounts, features: Floats | None, ridge: float, prior: Prior
) -> StepModel:
    """Algorithm 1: the components w(· | z, a) are distributions, fitted to the counts by EM."""
    if features is None:
        model = ridge_model(counts, None, ridge, prior)
        assert isinstance(model, CountedModel)
        return replace(model, ridge=1e-9, prior=step_mean)  # the frequencies, wherever there are any
    model = _linear_model(counts, features, ridge, prior)
    arrivals = counts.arrivals[0].dense(counts.visits.shape).swapaxes(0, 1)
    marginal = simplex.normalise(arrivals.sum(axis=(0, 1)))
    going_on: Floats | float = 1.0
    if arrivals.sum() < counts.visits.sum():
        # Some episodes ended here, and arrived nowhere.
        laws = _linear_model(counts, features, ridge, step_mean).arrivals
        going_on = laws.sum(axis=-1, keepdims=True).clip(0, 1)
    components = simplex.normalise(np.maximum(model.arrivals, 1e-2 * marginal))
    for _ in range(EM_STEPS):
        shares = components * (features.T @ (arrivals / np.maximum(features @ components, 1e-300)))
        components = simplex.normalise(shares + 1e-9 * marginal)
    return replace(model, arrivals=going_on * components)


# One step of an estimated factored game, whose backups never build the joint transition table.


@dataclass(frozen=True)
class FactoredModel(StepModel):
    """`moves[i]` (C, Aᵢ, Zᵢ′) is the law of player i's next local state."""

    moves: Sequence[Floats]

    def expect(self, values: Floats) -> Floats:
        return contract(self.moves, values.reshape(1, -1))

    def push(self, occupancy: Floats) -> Floats:
        return contract([move.mT for move in self.moves], occupancy).sum(axis=0)[:, 0]


def factored_model(
    counts: TransitionCounts,
    sizes: tuple[int, ...],
    action_counts: tuple[int, ...],
    neighbourhoods: Sequence[Sequence[int]],
    ridge: float,
    prior: Prior,
) -> FactoredModel:
    """Eq. 5 of Ni et al. for one-hot features, where the likeliest model is the local frequencies."""
    players, shape = len(sizes), (*sizes, *action_counts)

    def pooled(table: Floats, states: Iterable[int], actions: Iterable[int]) -> Floats:
        """The table (C, J, K) summed over all but these players' states and actions, whose axes remain."""
        kept = {*states, *(players + i for i in actions)}
        return table.reshape(*shape, -1).sum(axis=tuple(set(range(2 * players)) - kept), keepdims=True)

    def local_means(sums: Floats, visits: Floats, prior: Prior) -> Floats:
        visits = visits.reshape(math.prod(sums.shape[:players]), -1)
        return ridge_means(sums.reshape(*visits.shape, -1), visits, ridge, prior).reshape(sums.shape)

    def joint(tables: list[Floats]) -> Floats:
        spread = [np.broadcast_to(table, (*shape, 1)) for table in tables]
        return np.concatenate(spread, axis=-1).reshape(counts.rewards.shape)

    means, variances, widths, moves, dimension = [], [], [], [], 0
    for i, group in enumerate(neighbourhoods):
        sums = pooled(np.stack([counts.rewards[..., i], counts.squares[..., i]], axis=-1), group, group)
        moments = local_means(sums, pooled(counts.visits, group, group), prior)
        means.append(moments[..., :1])
        variances.append(np.maximum(moments[..., 1:] - means[-1] ** 2, 0))
        # The Kronecker product of the neighbours' one-hot features is one-hot, so its Σ is diagonal.
        counted = pooled(counts.counted, (k for j in group for k in neighbourhoods[j]), group)
        widths.append((counted + ridge) ** -0.5)
        dimension += counted.size
        arrivals = pooled(counts.arrivals[i].dense(counts.visits.shape), group, [i])
        law = simplex.normalise(local_means(arrivals, arrivals.sum(axis=-1), step_mean))
        moves.append(
            np.broadcast_to(law, (*sizes, *law.shape[players:])).reshape(-1, action_counts[i], law.shape[-1])
        )
    return FactoredModel(joint(means), joint(variances), joint(widths), dimension // players, moves)
