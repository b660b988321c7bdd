"""Fictitious play with best responses learned by Stable-Baselines3.

The players take turns. Each trains its responder against the others' averages (in a mean-field game,
against the population's), and then adds the response to its own average.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_agents.baselines.experience import Experience
from mf_agents.baselines.responder import Training
from mf_agents.baselines.rounds import Baseline
from mf_agents.baselines.settings import LITERAL_DECAY_STEPS, FictitiousPlaySettings
from mf_agents.core.requests import Request
from mf_agents.core.results import Report
from mf_envs.storage import Storable

BUDGET_DECAY = 0.5  # the share of the learning rate that is lost over a budget


@dataclass(eq=False)
class Averages(Storable):
    """Each player's average, and where it would be if the latest response were repeated.

    A responder trails its opponents by the rounds that it remembers, and in a game with cycles that
    lag keeps play circling the equilibrium. Training against the anticipated average cancels it.
    """

    present: list[Any]
    anticipated: list[Any]


class LearnedFictitiousPlay(Baseline):
    Settings = FictitiousPlaySettings

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        uniform = [self.arena.uniform_average(player) for player in range(len(self.responders))]
        self.state.answer = Averages(uniform, list(uniform))

    def ask(self) -> Request:
        player = self.state.turn
        resident = self._policy(self.state.answer.anticipated)
        return self.arena.request(resident, {player: self.exploring(player)}, self.request_episodes())

    def tell(self, request: Any, reply: Any) -> dict[str, Any] | None:
        state, player = self.state, self.state.turn
        requests = state.request + request.episodes / self.request_episodes()
        experience = self.train(player, reply)
        if not self.count(request.episodes) or not self._leads(reply, player):
            return None
        self._add_response(player, experience, self._weight(requests / self.recipe.round_requests))
        record = {"round": state.round, "player": player, "return": experience.mean_return()}
        state.turn = (player + 1) % len(self.responders)
        state.round += state.turn == 0
        return record

    def _add_response(self, player: int, latest: Experience, weight: float) -> None:
        training, averages = self.state.trainings[player], self.state.answer
        seen = latest if training.replay is None else training.replay
        response = self.arena.response(training.network.most_likely(), seen)
        ahead = 1 - (1 - weight) ** (1 + self.recipe.anticipation)
        averages.anticipated[player] = averages.present[player].mixed(response, ahead)
        averages.present[player] = averages.present[player].mixed(response, weight)

    def report(self) -> Report:
        return Report(self._policy(self.state.answer.present), details={"rounds": self.state.round - 1})

    def _policy(self, averages: list[Any]) -> Any:
        return self.arena.joint([self.arena.average_policy(average) for average in averages])

    def _weight(self, completeness: float) -> float:
        """The new response's share of the average. One whose turn was cut short counts for less."""
        weights = np.arange(1.0, self.state.round + 1) ** self.recipe.recency
        weights[-1] *= completeness
        # The uniform start has a weight of 1.
        return float(weights[-1] / (1 + weights.sum()))

    # The paper's self-play differs in when a turn ends and in its schedules.

    def _leads(self, reply: Any, player: int) -> bool:
        if self.recipe.lead is None:
            return True
        returns = reply.rewards.sum(axis=1).mean(axis=0)
        return bool(returns[player] - np.delete(returns, player).mean() > self.recipe.lead)

    def epsilon(self, training: Training) -> float:
        if not self.recipe.literal:
            return super().epsilon(training)
        first, last = self.recipe.exploration
        steps = training.units.episodes * self.spec.horizon
        return last + (first - last) * math.exp(-steps / LITERAL_DECAY_STEPS)

    def rates(self, episodes: int) -> tuple[float, float]:
        """Every round needs a new response, so a budget only lowers the rate at which a round starts."""
        if self.recipe.literal:
            return 1, 1
        height = 1 - BUDGET_DECAY * self.state.episodes / self.budget if self.budget else 1
        first, last = self.round_rates()
        return height * first, height * last


class DQNFictitiousPlay(LearnedFictitiousPlay):
    algorithm = "dqn"


class PPOFictitiousPlay(LearnedFictitiousPlay):
    algorithm = "ppo"
