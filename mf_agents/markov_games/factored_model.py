"""One step of an estimated factored game: local tables, Kronecker bonuses, and backups that never
build the joint transition table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mf_agents.markov_games.experience import Tally
from mf_agents.markov_games.step_models import StepModel
from mf_envs import simplex
from mf_envs.checks import Floats


@dataclass(frozen=True)
class FactoredModel(StepModel):
    """`moves[i]` (C, Aᵢ, Zᵢ′) is the law of player i's next local state."""

    moves: Sequence[Floats]

    def expect(self, values: Floats) -> Floats:
        return _contract(self.moves, values.reshape(1, -1))

    def push(self, occupancy: Floats) -> Floats:
        return _contract([move.mT for move in self.moves], occupancy).sum(axis=0)[:, 0]


def _contract(matrices: Sequence[Floats], array: Floats) -> Floats:
    """In each cell c, apply matrices[i][c] to the i-th of the axes that `array[c]` holds flattened."""
    result = array[:, None]
    for matrix in matrices:
        result = matrix[:, None] @ result.reshape(*result.shape[:2], matrix.shape[-1], -1)
        result = result.reshape(len(result), -1, result.shape[-1])
    return result


def factored_model(
    tally: Tally,
    sizes: tuple[int, ...],
    action_counts: tuple[int, ...],
    neighbourhoods: Sequence[Sequence[int]],
    ridge: float,
    centred: bool,
) -> FactoredModel:
    """Eq. 5 for one-hot features, where the likeliest model is the local frequencies."""
    players, shape = len(sizes), (*sizes, *action_counts)

    def pooled(table: Floats, states: Iterable[int], actions: Iterable[int]) -> Floats:
        """The table (C, A, K) summed over all but these players' states and actions, whose axes remain."""
        kept = {*states, *(players + i for i in actions)}
        return table.reshape(*shape, -1).sum(axis=tuple(set(range(2 * players)) - kept), keepdims=True)

    def joint(tables: list[Floats]) -> Floats:
        return np.concatenate([np.broadcast_to(t, (*shape, 1)) for t in tables], -1).reshape(
            tally.rewards.shape
        )

    means, variances, widths, moves, dimension = [], [], [], [], 0
    for i, group in enumerate(neighbourhoods):
        sums = np.stack([tally.visits, tally.rewards[..., i], tally.squares[..., i]], axis=-1)
        prior = sums.sum(axis=(0, 1)) / max(tally.visits.sum(), 1) * centred
        prior[0] = 1
        sums = pooled(sums, group, group) + ridge * prior
        means.append(sums[..., 1:2] / sums[..., :1])
        variances.append(np.maximum(sums[..., 2:] / sums[..., :1] - means[-1] ** 2, 0))
        # The Kronecker product of the neighbours' one-hot features is one-hot, so its Σ is diagonal.
        counted = pooled(tally.counted, (k for j in group for k in neighbourhoods[j]), group)
        widths.append((counted + ridge) ** -0.5)
        dimension += counted.size
        arrivals = pooled(tally.arrivals[i], group, [i])
        arrivals = arrivals + ridge * simplex.normalise(arrivals.reshape(-1, arrivals.shape[-1]).sum(axis=0))
        law = simplex.normalise(arrivals)
        moves.append(
            np.broadcast_to(law, (*sizes, *law.shape[players:])).reshape(-1, action_counts[i], law.shape[-1])
        )
    return FactoredModel(joint(means), joint(variances), joint(widths), dimension // players, moves)
