"""Tabular Q-learning for mean-field games, inside mirror descent or fictitious play. Loads no torch.

Each round holds the population still, samples episodes, updates a table of Q-values from them, and then
moves the population's policy.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_agents.baselines.occupancy import UNSEEN, sampled_occupancy
from mf_agents.baselines.trajectories import Trajectories
from mf_agents.core.learner import Learner
from mf_agents.core.requests import ProbeEpisodes, ProbeRequest
from mf_agents.core.results import Report
from mf_agents.core.specs import MeanFieldSpec
from mf_envs import checks, simplex
from mf_envs.checks import Floats, Ints
from mf_envs.policies import TabularPolicy
from mf_envs.storage import Storable

STEP_DECAY = 0.25  # mirror descent's step in round k is in proportion to k to the minus this power


@dataclass(frozen=True)
class TabularSettings:
    """The settings of both tabular baselines.

    Attributes:
        round_episodes: Round k samples `round_episodes * k ** growth` episodes.
        growth: See `round_episodes`.
        exploration: The probability ε of a uniformly random action while sampling.
        retention: The share of its weight in a Q-value that a sample keeps from one round to the next.
    """

    round_episodes: float = 2
    growth: float = 0.5
    exploration: float = 0.3
    retention: float = 0.5

    def __post_init__(self) -> None:
        checks.real_number("round_episodes", self.round_episodes, 1e-9)
        checks.real_number("growth", self.growth, 0, 4)
        checks.real_number("exploration", self.exploration, 0, 1)
        checks.real_number("retention", self.retention, 1e-9, 1)


@dataclass(frozen=True)
class TabularMirrorSettings(TabularSettings):
    """The settings of `q-md`.

    Attributes:
        step_size: The first step of mirror descent, as the change in a logit for a typical advantage.
    """

    step_size: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.real_number("step_size", self.step_size, 0, 1e6)


@dataclass(frozen=True)
class TabularFictitiousSettings(TabularSettings):
    """The settings of `q-fp`.

    Attributes:
        recency: Response k has a weight in the average in proportion to `k ** recency`.
    """

    round_episodes: float = 10
    recency: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.real_number("recency", self.recency, 0, 8)


@dataclass(eq=False)
class QTables(Storable, tag="q-tables"):
    """What a tabular baseline has learned. The arrays are (nodes, S, A).

    Attributes:
        visits: The weight of the samples behind each Q-value. It is 0 for an action never tried.
        total: The sum over rounds: of steps in mirror descent, and of occupancies in fictitious play.
        squared_advantages: The sum of each round's squared mean absolute advantage. As in AdaGrad, mirror
            descent divides by its root, so that the rewards' units do not matter.
    """

    q: Floats
    visits: Floats
    total: Floats
    squared_advantages: float = 0
    round: int = 1


class TabularQLearning(Learner):
    accepts = (MeanFieldSpec,)
    state: QTables

    def __init__(self, spec: MeanFieldSpec, settings: Any, rng: np.random.Generator, budget: int | None):
        super().__init__(spec, settings, rng, budget)
        if spec.mode == "control":
            raise ValueError('of the baselines only "ppo" applies to mode="control"; this needs mode="probe"')
        self.state = QTables(*(np.zeros(spec.policy_shape) for _ in range(3)))

    @abstractmethod
    def population(self) -> Floats:
        """The table that the population plays, which is the answer."""

    @abstractmethod
    def target_policy(self, rows: Any = ...) -> Floats:
        """These rows of the policy whose Q-values are learned."""

    @abstractmethod
    def move_population(self, trajectories: Trajectories) -> None:
        """End a round."""

    def ask(self) -> ProbeRequest:
        settings, epsilon = self.settings, self.settings.exploration
        episodes = math.ceil(settings.round_episodes * self.state.round**settings.growth)
        return ProbeRequest(
            population=TabularPolicy(self.population()),
            policy=TabularPolicy((1 - epsilon) * self.target_policy() + epsilon / self.spec.n_actions),
            episodes=min(episodes, self.spec.max_episodes),
        )

    def tell(self, request: ProbeRequest, reply: ProbeEpisodes) -> dict[str, float]:
        states = reply.states.reshape(-1, *reply.states.shape[2:])
        cells = self.spec.observer.cells(states).reshape(reply.states.shape[:2])
        trajectories = Trajectories(cells, reply.actions, reply.rewards)
        self._update_q(trajectories)
        self.move_population(trajectories)
        self.state.round += 1
        return {"round": self.state.round - 1, "return": trajectories.mean_return()}

    def report(self) -> Report:
        return Report(TabularPolicy(self.population()), details={"rounds": self.state.round - 1})

    def _update_q(self, trajectories: Trajectories) -> None:
        """Q-learning with a step of 1 / visits, from the last step back, so that targets are fresh."""
        state, next_values = self.state, np.zeros(len(trajectories))
        state.visits *= self.settings.retention
        for h in reversed(range(self.spec.horizon)):
            rows: tuple[int, Ints] = (h, trajectories.inputs[:, h])
            pairs = (*rows, trajectories.actions[:, h])
            errors = trajectories.rewards[:, h] + next_values - state.q[pairs]
            np.add.at(state.visits, pairs, 1)
            np.add.at(state.q, pairs, errors / state.visits[pairs])
            next_values = self.values(rows)

    def values(self, rows: Any = ...) -> Floats:
        """The target policy's values in these rows, over the actions that have been tried."""
        weights = simplex.normalise((self.target_policy(rows) + UNSEEN) * (self.state.visits[rows] > 0))
        return np.einsum("...a,...a->...", weights, self.state.q[rows])


class TabularMirrorDescent(TabularQLearning):
    """Online mirror descent (Perolat et al., 2021), on the population's own Q-values by expected SARSA."""

    Settings = TabularMirrorSettings

    def population(self) -> Floats:
        return self.target_policy()

    def target_policy(self, rows: Any = ...) -> Floats:
        return simplex.softmax(self.state.total[rows])

    def move_population(self, trajectories: Trajectories) -> None:
        state = self.state
        advantages = np.where(state.visits > 0, state.q - self.values()[..., None], 0)
        sampled = advantages[np.arange(self.spec.horizon), trajectories.inputs[:, :-1], trajectories.actions]
        state.squared_advantages += float(np.abs(sampled).mean()) ** 2
        if state.squared_advantages:
            typical = math.sqrt(state.squared_advantages / state.round)
            state.total += self.settings.step_size / state.round**STEP_DECAY * advantages / typical


class TabularFictitiousPlay(TabularQLearning):
    """Fictitious play (Perrin et al., 2020), with each best response by Q-learning."""

    Settings = TabularFictitiousSettings

    def population(self) -> Floats:
        return simplex.normalise(self.state.total + UNSEEN)

    def target_policy(self, rows: Any = ...) -> Floats:
        q = np.where(self.state.visits[rows] > 0, self.state.q[rows], -np.inf)
        return simplex.normalise((q == q.max(axis=-1, keepdims=True)).astype(np.float64))

    def move_population(self, trajectories: Trajectories) -> None:
        weight = self.state.round**self.settings.recency
        self.state.total += weight * sampled_occupancy(self.target_policy(), trajectories)
