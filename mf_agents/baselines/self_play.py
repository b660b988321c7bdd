"""The DQN self-play of Ni et al. (2022), with the values of their Tables 3 and 4: `literal=True`."""

import math
from dataclasses import dataclass

import numpy as np
from torch import nn

from mf_agents.baselines.fictitious_play import DQNFictitiousPlay
from mf_agents.baselines.rounds import Episodes
from mf_agents.baselines.settings import Changes, FictitiousPlaySettings
from mf_agents.core.specs import GameSpec

DECAY_STEPS = 8000  # ε's distance from its last value falls by a factor of e in this many steps
# The tables leave these open.
REQUEST_EPISODES = 10
REPLAY_STEPS = 100_000


@dataclass(frozen=True)
class SelfPlaySettings(FictitiousPlaySettings):
    """The settings of fictitious play, and the tables' self-play δ.

    Attributes:
        lead: A turn ends only once the responder's mean return over a request is this far above the
            other players'. It is 1.5, or 2 from a horizon of 10.
    """

    lead: float | None = None


class SelfPlay(DQNFictitiousPlay):
    Settings = SelfPlaySettings

    def changes(self, family: str) -> Changes:
        if family != "dqn" or not isinstance(self.spec, GameSpec) or self.spec.n_players < 2:
            raise ValueError(
                "literal=True is the paper's DQN self-play: it needs DQN and two or more players"
            )
        request_steps = REQUEST_EPISODES * self.spec.horizon
        return {
            "hidden": (32, 32, 32),
            "activation": nn.ReLU,
            "learning_rate": 1e-4,
            "weight_decay": 0,
            "batch_size": 8000,
            "exploration": (1.0, 0.01),
            "target_interval": max(1, round(1000 / request_steps)),
            "lead": 1.5 if self.spec.horizon < 10 else 2.0,
            "recency": 0,
            "anticipation": 0,
            "updates": 1,
            "round_episodes": REQUEST_EPISODES,
            "growth": 0,
            "round_requests": 1,
            "memory": REPLAY_STEPS / request_steps,
        }

    def may_end_turn(self, reply: Episodes) -> bool:
        returns, player = reply.rewards.sum(axis=1).mean(axis=0), self.state.turn
        return bool(returns[player] - np.delete(returns, player).mean() > self.recipe.lead)

    def epsilon(self, own_episodes: int) -> float:
        first, last = self.recipe.exploration
        return last + (first - last) * math.exp(-own_episodes * self.spec.horizon / DECAY_STEPS)

    def rates(self, episodes: int) -> tuple[float, float]:
        return 1, 1


class PPOSelfPlay(SelfPlay):
    algorithm = "ppo"
