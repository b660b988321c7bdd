"""What the deep baselines share: a responder for each player, and the schedule of rounds and requests."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from mf_agents.baselines.arenas import GameArena, MeanFieldArena
from mf_agents.baselines.dqn import DQNResponder
from mf_agents.baselines.networks import NetworkPolicy
from mf_agents.baselines.policy_gradient import PolicyGradientResponder
from mf_agents.baselines.responder import Responder, UpdateSchedule
from mf_agents.baselines.settings import BaselineSettings, Changes, family_of, recipe_of
from mf_agents.baselines.trajectories import Trajectories
from mf_agents.core.learner import Learner
from mf_agents.core.requests import Reply
from mf_agents.core.specs import GameSpec, Spec
from mf_agents.planning.averaging import OccupancyAverage
from mf_envs.policies import Policy, TabularPolicy
from mf_envs.storage import Storable

# The most features that PPO and A2C, which encode a whole request at once, may hold.
MAX_ROLLOUT_ENTRIES = 2**25


@dataclass(eq=False)
class Progress(Storable, tag="baseline-progress"):
    """A baseline's state, apart from what its responders have learned.

    Attributes:
        round: The present round, from 1.
        turn: The player whose turn it is in fictitious play. On control, 1 when a trace is due.
        request: The requests answered in this turn.
        episodes: All episodes so far.
        averages: In fictitious play, each player's average.
        anticipated: Where each average would be if the latest response were repeated.
        best: On control, the best decision rules that were traced, and their value.
    """

    round: int = 1
    turn: int = 0
    request: int = 0
    episodes: int = 0
    averages: list[OccupancyAverage | NetworkPolicy] = field(default_factory=list)
    anticipated: list[OccupancyAverage | NetworkPolicy] = field(default_factory=list)
    best: tuple[TabularPolicy, float] | None = None


class Baseline(Learner):
    """Rounds grow, so that responses sharpen while the training cost per episode falls."""

    Settings: ClassVar[type] = BaselineSettings
    algorithm: ClassVar[str]  # unless the settings name another
    state: Progress

    def __init__(
        self, spec: Spec, settings: BaselineSettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        super().__init__(spec, settings, rng, budget)
        self.recipe = recipe_of(settings, spec, self.algorithm, self.changes)
        self.greedy = family_of(self.recipe.algorithm) == "dqn"
        self.arena = self.new_arena()
        self.responders = [
            self.responder_class()(self.recipe, self.arena.features, space, int(rng.integers(2**32)))
            for space in self.arena.action_spaces
        ]
        self.state = Progress()

    def changes(self, family: str) -> Changes:
        """This learner's departures from the tuned values of "dqn", "ppo" or "a2c"."""
        return {}

    def new_arena(self) -> Any:
        return GameArena(self.spec) if isinstance(self.spec, GameSpec) else MeanFieldArena(self.spec)

    def responder_class(self) -> type[Responder]:
        return DQNResponder if self.greedy else PolicyGradientResponder

    def snapshot(self) -> tuple[Progress, list[dict]]:
        return self.state, [responder.snapshot() for responder in self.responders]

    def restore(self, data: tuple[Progress, list[dict]]) -> None:
        self.state, snapshots = data
        for responder, snapshot in zip(self.responders, snapshots, strict=True):
            responder.restore(snapshot)

    def request_episodes(self) -> int:
        """The size of each request in the present round."""
        recipe, most = self.recipe, self.spec.max_episodes
        if not self.greedy:
            most = min(most, max(1, MAX_ROLLOUT_ENTRIES // (self.spec.horizon * self.arena.features.width)))
        wanted = recipe.round_episodes * self.state.round**recipe.growth / recipe.round_requests
        # Rewards are centred on a request's own mean, which takes two episodes.
        return min(most, max(2, math.ceil(wanted)))

    def exploring(self, player: int) -> Policy:
        """The policy by which a player's responder collects the next request."""
        responder = self.responders[player]
        epsilon = self.epsilon(responder.memory.moments.episodes) if self.greedy else 0
        return self.arena.policy(player, responder.network(), epsilon)

    def epsilon(self, own_episodes: int) -> float:
        if not own_episodes:
            return 1.0
        if self.budget:
            position = self.state.episodes / self.budget
        else:
            last = self.recipe.round_requests - 1
            position = self.state.request / last if last else 0.5
        return float(np.interp(position, (0, 1), self.recipe.exploration))

    def rates(self, episodes: int) -> tuple[float, float]:
        """The shares of the learning rate before and after a request of this size."""
        if not self.budget:
            return self.round_rates()
        left = self.budget - self.state.episodes
        return left / self.budget, (left - episodes) / self.budget

    def round_rates(self) -> tuple[float, float]:
        left = self.recipe.round_requests - self.state.request
        return left / self.recipe.round_requests, (left - 1) / self.recipe.round_requests

    def train(self, player: int, reply: Reply) -> Trajectories:
        """Train a player's responder on its share of a reply, and return that share."""
        episodes = self.arena.trajectories(reply, player)
        replay_episodes = math.ceil(self.recipe.memory * self.recipe.round_requests * self.request_episodes())
        self.responders[player].train(
            episodes, UpdateSchedule(self.rates(len(episodes)), replay_episodes), self.rng
        )
        return episodes

    def count(self, episodes: int) -> bool:
        """Count an answered request, and say whether it was the last of its turn."""
        state = self.state
        state.episodes += episodes
        state.request = (state.request + 1) % self.recipe.round_requests
        return state.request == 0 or state.episodes == self.budget
