"""The reward of most crowd games: a fixed table, less a multiple of the logarithm of the density."""

import math
from dataclasses import dataclass

import numpy as np

from mf_envs.checks import Floats, Ints
from mf_envs.compiling import compiled
from mf_envs.mean_field.rewards import Batched


@dataclass(frozen=True, eq=False)
class CrowdAversion:
    """r(h, s, a) = tables[phases[h], s, a] - strength · log(max(μ(s), floor) + offset), in batches.

    Steps share the few distinct `tables` (K, S, A), so memory does not grow with the horizon.
    """

    tables: Floats
    phases: Ints
    strength: float
    offset: float
    floor: float = 0.0

    @classmethod
    def stationary(
        cls, horizon: int, table: Floats, strength: float, offset: float, floor: float = 0.0
    ) -> "CrowdAversion":
        return cls(table[None].copy(), np.zeros(horizon, dtype=np.int64), strength, offset, floor)

    @classmethod
    def with_moves(
        cls, horizon: int, places: Floats, move_costs: Floats, strength: float, offset: float
    ) -> "CrowdAversion":
        """Rewards for places (S,) less costs of moves (A,).

        OpenSpiel charges a move at the next decision. Charging it at once, and not at the last
        step, gives the same returns without keeping the move in the state.
        """
        tables = places[:, None] - np.array([move_costs, 0 * move_costs])[:, None]
        return cls(tables, (np.arange(horizon) == horizon - 1).astype(np.int64), strength, offset)

    def __call__(self, steps: Ints, densities: Floats) -> Floats:
        rewards = self.tables.take(self.phases.take(steps), axis=0)
        _subtract_logarithms(rewards, densities, self.strength, self.offset, self.floor)
        return rewards

    def gradient(self, h: int, density: Floats, weights: Floats) -> Floats:
        felt = self.strength * weights.sum(axis=1)
        return -np.divide(felt, density + self.offset, out=np.zeros_like(felt), where=density > self.floor)

    def batched(self) -> Batched:
        return Batched(self, self.gradient)


@compiled
def _subtract_logarithms(
    rewards: Floats, densities: Floats, strength: float, offset: float, floor: float
) -> None:
    if densities.shape != rewards.shape[:2]:
        raise ValueError("a density must have one entry for each state")
    for i in range(len(rewards)):
        for state in range(rewards.shape[1]):
            penalty = strength * math.log(max(densities[i, state], floor) + offset)
            for action in range(rewards.shape[2]):
                rewards[i, state, action] -= penalty
