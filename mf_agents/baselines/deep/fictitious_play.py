"""The deep baselines for games: fictitious play, the paper's self-play and independent learners."""

import math
from dataclasses import dataclass

import numpy as np
from torch import nn

from mf_agents.baselines.deep.rounds import Baseline, Episodes
from mf_agents.baselines.deep.settings import Changes, FictitiousPlaySettings
from mf_agents.baselines.episodes import Trajectories
from mf_agents.core.learner import Report
from mf_agents.core.messages.requests import Request
from mf_agents.core.messages.specs import GameSpec, MeanFieldSpec, Spec
from mf_envs.policies import Policy


class DQNFictitiousPlay(Baseline):
    """The players take turns. Each trains against the others' averages, and adds the response to its own.

    A responder trails its opponents by the rounds that it remembers, and in a game with cycles that lag keeps
    play circling the equilibrium. Training against an average that anticipates further rounds cancels it.
    """

    Settings = FictitiousPlaySettings
    algorithm = "dqn"

    def __init__(
        self, spec: Spec, settings: FictitiousPlaySettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        super().__init__(spec, settings, rng, budget)
        self.state.averages = [self.arena.uniform_average(player) for player in range(len(self.responders))]
        self.state.anticipated = list(self.state.averages)

    def ask(self) -> Request:
        player, resident = self.state.turn, self._policy(self.state.anticipated)
        return self.arena.request(resident, {player: self.exploring(player)}, self.request_episodes())

    def tell(self, request: Request, reply: Episodes) -> dict[str, float] | None:
        state, player = self.state, self.state.turn
        requests = state.request + request.episodes / self.request_episodes()
        episodes = self.train(player, reply)
        if not self.count(request.episodes) or not self.may_end_turn(reply):
            return None
        self._add_response(player, episodes, self._weight(requests / self.recipe.round_requests))
        record = {"round": state.round, "player": player, "return": episodes.mean_return()}
        state.turn = (player + 1) % len(self.responders)
        state.round += state.turn == 0
        return record

    def report(self) -> Report:
        return Report(self._policy(self.state.averages), details={"rounds": self.state.round - 1})

    def may_end_turn(self, reply: Episodes) -> bool:
        return True

    def rates(self, episodes: int) -> tuple[float, float]:
        """Every round needs a new response, so a budget only lowers the rate at which a round starts."""
        height = 1 - self.recipe.budget_decay * self.state.episodes / self.budget if self.budget else 1
        first, last = self.round_rates()
        return height * first, height * last

    def _add_response(self, player: int, latest: Trajectories, weight: float) -> None:
        responder, average = self.responders[player], self.state.averages[player]
        response = self.arena.response(responder.network().most_likely(), responder.memory.replay or latest)
        ahead = 1 - (1 - weight) ** (1 + self.recipe.anticipation)
        self.state.anticipated[player] = average.mixed(response, ahead)
        self.state.averages[player] = average.mixed(response, weight)

    def _policy(self, averages: list) -> Policy:
        return self.arena.joint([self.arena.average_policy(average) for average in averages])

    def _weight(self, completeness: float) -> float:
        """The new response's share of the average. One whose turn was cut short counts for less."""
        weights = np.arange(1.0, self.state.round + 1) ** self.recipe.recency
        weights[-1] *= completeness
        # The uniform start has a weight of 1.
        return float(weights[-1] / (1 + weights.sum()))


class PPOFictitiousPlay(DQNFictitiousPlay):
    algorithm = "ppo"


class SACFictitiousPlay(DQNFictitiousPlay):
    accepts = (MeanFieldSpec,)
    algorithm = "sac"


# The DQN self-play of Ni et al. (2022), with the values of their Tables 3 and 4: `literal=True`.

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


_INDEPENDENT: dict[str, Changes] = {
    # With no average to return, only a long memory damps the cycles of greedy play.
    "dqn": {
        "hidden": (64,),
        "exploration": (0.9, 0.1),
        "memory": 20,
        "learning_rate": 0.01,
        "weight_decay": 0.5,
    },
    "ppo": {"entropy": 0.1, "learning_rate": 0.003, "weight_decay": 0.1},
}


class IndependentDQN(Baseline):
    """All players train on the same episodes. Nothing is averaged: a population plays the latest policy."""

    algorithm = "dqn"

    def changes(self, family: str) -> Changes:
        return _INDEPENDENT.get(family, {})

    def ask(self) -> Request:
        playing = {player: self.exploring(player) for player in range(len(self.responders))}
        return self.arena.request(self._latest(), playing, self.request_episodes())

    def tell(self, request: Request, reply: Episodes) -> dict[str, float] | None:
        shares = [self.train(player, reply) for player in range(len(self.responders))]
        if not self.count(request.episodes):
            return None
        self.state.round += 1
        return {"round": self.state.round - 1, "return": shares[0].mean_return()}

    def report(self) -> Report:
        return Report(self._latest(), details={"rounds": self.state.round - 1})

    def _latest(self) -> Policy:
        epsilon = 0 if self.state.episodes else 1
        responders = enumerate(self.responders)
        return self.arena.joint([self.arena.policy(i, each.network(), epsilon) for i, each in responders])


class IndependentPPO(IndependentDQN):
    algorithm = "ppo"
