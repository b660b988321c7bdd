"""One player's episodes, and the units in which a responder learns their rewards."""

import math
from dataclasses import dataclass

import numpy as np

from mf_agents.core.requests import Reply
from mf_envs.checks import Floats
from mf_envs.storage import Storable


@dataclass(frozen=True, eq=False)
class Trajectories(Reply, tag="trajectories"):
    """`inputs` are states (n, H + 1) or observations (n, H + 1, D); `actions` (n, H, …); `rewards` (n, H)."""

    inputs: np.ndarray
    actions: np.ndarray
    rewards: Floats

    def __len__(self) -> int:
        return len(self.rewards)

    def mean_return(self) -> float:
        return float(self.rewards.sum(axis=1).mean())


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

    def standardise(self, rewards: Floats) -> np.ndarray:
        """Rewards (n, H) less each step's mean, in standard deviations.

        Every episode has all H steps, so no best action changes, and values stay near 1 at any horizon.
        """
        spread = math.sqrt(self.variances.mean()) or 1.0
        return ((rewards - rewards.mean(axis=0)) / spread).astype(np.float32)
