"""One step of an estimated factored game, whose backups never build the joint transition table."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mf_agents.planning.games.empirical import Prior, StepModel, TransitionCounts, ridge_means, step_mean
from mf_envs import simplex
from mf_envs.checks import Floats
from mf_envs.markov_games.factored import contract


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
        arrivals = pooled(counts.arrivals[i], group, [i])
        law = simplex.normalise(local_means(arrivals, arrivals.sum(axis=-1), step_mean))
        moves.append(
            np.broadcast_to(law, (*sizes, *law.shape[players:])).reshape(-1, action_counts[i], law.shape[-1])
        )
    return FactoredModel(joint(means), joint(variances), joint(widths), dimension // players, moves)
