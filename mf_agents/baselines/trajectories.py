"""One player's episodes, and the units in which a responder learns their rewards."""

import math
from dataclasses import dataclass

import numpy as np

from mf_envs.checks import Floats, Ints, Mask
from mf_envs.storage import Storable


@dataclass(frozen=True, eq=False)
class Trajectories(Storable, tag="trajectories"):
    """n episodes of H steps, as one player saw them.

    Attributes:
        inputs: States (n, H + 1), or flat observations (n, H + 1, D).
        actions: (n, H), or (n, H, D) on the control env.
        rewards: (n, H), undiscounted.
        nodes: (n, H + 1) rows of a policy's table: steps, or histories of shocks.
        masks: (n, H + 1, A) the allowed actions.
        played: (n, H) whether the player took the step, which it does not after an early end.
        continues: (n, H) whether the value of what follows the step counts. It does at a truncation.
    """

    inputs: np.ndarray
    actions: np.ndarray
    rewards: Floats
    nodes: Ints
    masks: Mask
    played: Mask
    continues: Mask

    @classmethod
    def of(
        cls,
        inputs: np.ndarray,
        actions: np.ndarray,
        rewards: Floats,
        masks: Mask,
        played: Mask | None = None,
        nodes: Ints | None = None,
        stationary: bool = False,
    ) -> "Trajectories":
        """`played` and `nodes` are (n, H) as in a reply, or None. `masks` may be broadcast."""
        n, horizon = rewards.shape
        played = np.ones((n, horizon), dtype=bool) if played is None else played
        continues = np.column_stack([played[:, 1:] & played[:, :-1], played[:, -1] & stationary])
        return cls(
            np.ascontiguousarray(inputs),
            np.ascontiguousarray(actions),
            rewards.astype(np.float64, order="C"),
            path_of(nodes, n, horizon, stationary),
            np.array(np.broadcast_to(masks, (n, horizon + 1, masks.shape[-1])), order="C"),
            played,
            continues,
        )

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, episodes: slice | Mask) -> "Trajectories":
        return Trajectories(*(array[episodes] for array in vars(self).values()))

    def followed_by(self, later: "Trajectories") -> "Trajectories":
        return Trajectories(*map(np.concatenate, zip(vars(self).values(), vars(later).values(), strict=True)))

    def mean_return(self) -> float:
        return float(self.rewards.sum(axis=1).mean())


def path_of(nodes: Ints | None, n: int, horizon: int, stationary: bool) -> Ints:
    """The nodes (n, H + 1) of n episodes. The last step's node stands after it too."""
    if nodes is None:
        nodes = np.broadcast_to(0 if stationary else np.arange(horizon), (n, horizon))
    return np.ascontiguousarray(np.column_stack([nodes, nodes[:, -1]]))


def played_steps(lengths: Ints | None, horizon: int) -> Mask | None:
    return None if lengths is None else np.arange(horizon) < lengths[:, None]


@dataclass(frozen=True, eq=False)
class RewardMoments(Storable, tag="reward-moments"):
    """The mean and the variance of each step's reward over all episodes so far."""

    episodes: int
    means: Floats
    variances: Floats

    def updated(self, rewards: Floats) -> "RewardMoments":
        episodes = self.episodes + len(rewards)
        share, shift = len(rewards) / episodes, rewards.mean(axis=0) - self.means
        variances = (1 - share) * (self.variances + share * shift**2) + share * rewards.var(axis=0)
        return RewardMoments(episodes, self.means + share * shift, variances)

    def standardise(self, episodes: Trajectories, discount: float) -> np.ndarray:
        """Rewards (n, H) less each step's mean, in standard deviations, so that values stay near 1.

        No best action changes, since every episode loses the same. One that ends early loses the means
        of its missing steps at its last one, and a stationary game has one mean for all steps.
        """
        stationary = episodes.continues[:, -1].any()
        centred = episodes.rewards - episodes.rewards.mean(axis=None if stationary else 0)
        if not episodes.played.all():
            for h in reversed(range(1, centred.shape[1])):
                centred[:, h - 1] += discount * centred[:, h] * ~episodes.played[:, h]
        return (centred / (math.sqrt(self.variances.mean()) or 1.0)).astype(np.float32)
