"""What the baselines share: a responder for each player, and the schedule of rounds and requests."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mf_agents.baselines.arenas import ControlArena, GameArena, MeanFieldArena
from mf_agents.baselines.experience import Experience
from mf_agents.baselines.policy_gradient import PolicyGradientResponder
from mf_agents.baselines.q_learning import QResponder
from mf_agents.baselines.responder import Lesson, Training
from mf_agents.baselines.settings import BaselineSettings, Recipe, family_of, recipe_of
from mf_agents.core.learner import Learner
from mf_agents.core.specs import GameSpec, Spec
from mf_envs.storage import Storable

# The most features that PPO and A2C, which encode a whole request at once, may hold.
MAX_ROLLOUT_ENTRIES = 2**25


@dataclass(eq=False)
class Progress(Storable):
    """A baseline's whole state.

    Attributes:
        trainings: What each player's responder has learned.
        answer: What the learner keeps for its report, such as the averages.
        round: The present round, from 1.
        turn: The player whose turn it is in fictitious play. On control, 1 when a trace is due.
        request: The requests answered in this turn.
        episodes: All episodes so far.
    """

    trainings: list[Training]
    answer: Any = None
    round: int = 1
    turn: int = 0
    request: int = 0
    episodes: int = 0


class Baseline(Learner):
    """Rounds grow, so that responses sharpen while the training cost per episode falls."""

    Settings: ClassVar[type] = BaselineSettings
    algorithm: ClassVar[str]  # unless the settings name another
    changes: ClassVar[dict[str, dict[str, Any]]] = {}  # to the tuned values, by algorithm
    controls: ClassVar[bool] = False  # whether it applies to mode="control"
    state: Progress

    def __init__(self, spec: Spec, settings: Any, rng: np.random.Generator, budget: int | None) -> None:
        super().__init__(spec, settings, rng, budget)
        self.recipe = self._recipe()
        self.greedy = family_of(self.recipe.algorithm) == "dqn"
        self.arena: Any
        if isinstance(spec, GameSpec):
            self.arena = GameArena(spec)
        elif spec.mode != "control":
            self.arena = MeanFieldArena(spec)
        elif self.controls and not self.greedy:
            self.arena = ControlArena(spec)
        else:
            raise ValueError(
                'of the baselines only "ppo" applies to mode="control"; the others need mode="probe"'
            )
        kind = QResponder if self.greedy else PolicyGradientResponder
        self.responders = [
            kind(self.recipe, self.arena.features, space, rng) for space in self.arena.action_spaces
        ]
        self.state = Progress([responder.untrained for responder in self.responders])

    def _recipe(self) -> Recipe:
        return recipe_of(self.settings, self.spec, self.algorithm, self.changes)

    def request_episodes(self) -> int:
        """The size of each request in the present round."""
        recipe, most = self.recipe, self.spec.max_episodes
        if not self.greedy:
            most = min(most, max(1, MAX_ROLLOUT_ENTRIES // (self.spec.horizon * self.arena.features.width)))
        wanted = recipe.round_episodes * self.state.round**recipe.growth / recipe.round_requests
        # Rewards are centred on a request's own mean, which takes two episodes.
        return min(most, max(2, math.ceil(wanted)))

    def exploring(self, player: int) -> Any:
        """The policy by which a player's responder collects the next request."""
        training = self.state.trainings[player]
        epsilon = self.epsilon(training) if self.greedy else 0
        return self.arena.policy(player, training.network, epsilon)

    def epsilon(self, training: Training) -> float:
        if not training.units.episodes:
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

    def train(self, player: int, reply: Any) -> Experience:
        """Train a player's responder on its share of a reply, and return that share."""
        experience, trainings = self.arena.experience(reply, player), self.state.trainings
        replay_episodes = math.ceil(self.recipe.memory * self.recipe.round_requests * self.request_episodes())
        lesson = Lesson(*self.rates(len(experience)), replay_episodes)
        trainings[player] = self.responders[player].train(trainings[player], experience, lesson, self.rng)
        return experience

    def count(self, episodes: int) -> bool:
        """Count an answered request, and say whether it was the last of its turn."""
        state = self.state
        state.episodes += episodes
        state.request = (state.request + 1) % self.recipe.round_requests
        return state.request == 0 or state.episodes == self.budget
