"""What the deep baselines share: a responder for each player, and the schedule of rounds and requests."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import Logger

from mf_agents.baselines.deep.arenas import CrowdArena, GameArena, MeanFieldArena, PointArena
from mf_agents.baselines.deep.dqn import DQNResponder
from mf_agents.baselines.deep.policy_gradient import PolicyGradientResponder
from mf_agents.baselines.deep.responder import Responder, UpdateSchedule
from mf_agents.baselines.deep.sac import SACResponder
from mf_agents.baselines.deep.settings import BaselineSettings, Changes, family_of, plays_reals, recipe_of
from mf_agents.baselines.episodes import Trajectories
from mf_agents.baselines.networks import NetworkPolicy
from mf_agents.baselines.sb3.hosting import log_request, relayed
from mf_agents.core.agent import Agent
from mf_agents.core.learner import Learner
from mf_agents.core.messages.requests import ControlEpisodes, GameEpisodes, ProbeEpisodes
from mf_agents.core.messages.specs import GameSpec, Spec
from mf_agents.planning.averaging import OccupancyAverage
from mf_envs.policies import Policy, TabularPolicy
from mf_envs.storage import Storable

Episodes = ProbeEpisodes | GameEpisodes | ControlEpisodes

# The most features that PPO and A2C, which encode a whole request at once, may hold.
MAX_ROLLOUT_ENTRIES = 2**25


@dataclass(eq=False)
class BaselineState(Storable, tag="baseline-progress"):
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
    private = True
    needs_table = False
    state: BaselineState

    def __init__(
        self, spec: Spec, settings: BaselineSettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        super().__init__(spec, settings, rng, budget)
        self.recipe = recipe_of(settings, spec, self.algorithm, self.changes)
        self.off_policy = family_of(self.recipe.algorithm) in ("dqn", "sac")
        self.arena = self.new_arena()
        self.responders = [
            self.responder_class()(self.recipe, features, space, int(rng.integers(2**32)))
            for features, space in zip(self.arena.features, self.arena.action_spaces, strict=True)
        ]
        self.state = BaselineState()

    def changes(self, family: str) -> Changes:
        """This learner's departures from the tuned values of "dqn", "ppo", "a2c" or "sac"."""
        return {}

    def new_arena(self) -> Any:
        if isinstance(self.spec, GameSpec):
            return GameArena(self.spec)
        if self.recipe.reads_crowd:
            self.given = "sizes; sees the density"
            return CrowdArena(self.spec, not self.off_policy, self.recipe, self.rng)
        real, layout = plays_reals(self.spec, family_of(self.recipe.algorithm)), self.spec.layout
        if real or (layout is not None and layout.positions):
            return PointArena(self.spec, not self.off_policy, real)
        return MeanFieldArena(self.spec, on_policy=not self.off_policy)

    def responder_class(self) -> type[Responder]:
        responders = {"dqn": DQNResponder, "sac": SACResponder}
        return responders.get(family_of(self.recipe.algorithm), PolicyGradientResponder)

    def snapshot(self) -> dict[str, Any]:
        responders = [responder.snapshot() for responder in self.responders]
        return {"progress": self.state, "allowed": self.arena.allowed, "responders": responders}

    def restore(self, data: dict[str, Any]) -> None:
        self.state, self.arena.allowed = data["progress"], data["allowed"]
        for responder, snapshot in zip(self.responders, data["responders"], strict=True):
            responder.restore(snapshot)

    def watch(self, callback: object, agent: object) -> AbstractContextManager:
        callback = CallbackList(callback) if isinstance(callback, list) else callback
        if isinstance(callback, BaseCallback) and isinstance(agent, Agent):
            return relayed(callback, agent, self.responders[0].model)
        return nullcontext(callback)

    def set_logger(self, logger: Logger) -> None:
        self.responders[0].model.set_logger(logger)

    def request_episodes(self) -> int:
        """The size of each request in the present round."""
        recipe, most = self.recipe, self.spec.max_episodes
        if not self.off_policy:
            entries = self.spec.horizon * max(each.width for each in self.responders)
            most = min(most, max(1, MAX_ROLLOUT_ENTRIES // entries))
        wanted = recipe.round_episodes * self.state.round**recipe.growth / recipe.round_requests
        # Rewards are centred on a request's own mean, which takes two episodes.
        return self.arena.request_size(min(most, max(2, math.ceil(wanted))))

    def exploring(self, player: int) -> Policy:
        """The policy by which a player's responder collects the next request."""
        responder = self.responders[player]
        epsilon = self.epsilon(responder.memory.moments.episodes) if self.off_policy else 0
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

    def train(self, player: int, reply: Episodes) -> Trajectories:
        """Train a player's responder on its share of a reply, and return that share."""
        episodes = self.arena.trajectories(reply, player)
        replay_episodes = math.ceil(self.recipe.memory * self.recipe.round_requests * self.request_episodes())
        responder, spent = self.responders[player], len(reply.rewards)
        responder.model.num_timesteps = (self.state.episodes + spent) * self.spec.horizon
        responder.train(episodes, UpdateSchedule(self.rates(spent), replay_episodes), self.rng)
        return episodes

    def count(self, episodes: int) -> bool:
        """Count an answered request, and say whether it was the last of its turn."""
        state = self.state
        state.episodes += episodes
        log_request([responder.model for responder in self.responders], state.episodes * self.spec.horizon)
        state.request = (state.request + 1) % self.recipe.round_requests
        return state.request == 0 or state.episodes == self.budget
