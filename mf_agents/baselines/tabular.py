"""Tabular Q-learning for mean-field games, inside mirror descent or fictitious play. Loads no torch.

Each round holds the population still, samples episodes, updates a table of Q-values from them, and then
moves the population's policy.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from types import EllipsisType
from typing import Annotated

import numpy as np
from msgspec import Meta

from mf_agents.baselines.episodes import (
    UNSEEN,
    Trajectories,
    first_masks,
    first_occupancy,
    probe_trajectories,
    sampled_occupancy,
    whole_games,
)
from mf_agents.core.learner import Learner, Report
from mf_agents.core.messages.requests import ProbeEpisodes, ProbeRequest
from mf_agents.core.messages.specs import MeanFieldSpec
from mf_agents.core.settings import Positive, Share
from mf_envs import masks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.numerics import simplex
from mf_envs.policies import TabularPolicy
from mf_envs.storage import Storable

STEP_DECAY = 0.25  # mirror descent's step in round k is in proportion to k to the minus this power
# A stationary game's values feed back into themselves, so a round's samples are replayed this often.
STATIONARY_SWEEPS = 30

Growth = Annotated[float, Meta(ge=0, le=4)]
Recency = Annotated[float, Meta(ge=0, le=8)]
Rows = tuple[Ints, Ints] | EllipsisType  # nodes and states, or all of them


@dataclass(frozen=True)
class TabularSettings:
    """The settings of both tabular baselines.

    Attributes:
        round_episodes: Round k samples `round_episodes * k ** growth` episodes.
        growth: See `round_episodes`.
        exploration: The probability ε of a uniformly random action while sampling.
        retention: The share of its weight in a Q-value that a sample keeps from one round to the next.
    """

    round_episodes: Positive = 2
    growth: Growth = 0.5
    exploration: Share = 0.3
    retention: Annotated[float, Meta(gt=0, le=1)] = 0.5


@dataclass(frozen=True)
class TabularMirrorSettings(TabularSettings):
    """The settings of `q-md`.

    Attributes:
        step_size: The first step of mirror descent, as the change in a logit for a typical advantage.
    """

    step_size: Positive = 0.1


@dataclass(frozen=True)
class TabularFictitiousSettings(TabularSettings):
    """The settings of `q-fp`.

    Attributes:
        recency: Response k has a weight in the average in proportion to `k ** recency`.
    """

    round_episodes: Positive = 10
    recency: Recency = 1


@dataclass(eq=False)
class QTables(Storable, tag="q-tables"):
    """What a tabular baseline has learned. The arrays are (nodes, S, A).

    Attributes:
        visits: The weight of the samples behind each Q-value. It is 0 for an action never tried.
        allowed: The masks, as they were last seen.
        total: The sum over rounds: of steps in mirror descent, and of occupancies in fictitious play.
        squared_advantages: The sum of each round's squared mean absolute advantage. As in AdaGrad, mirror
            descent divides by its root, so that the rewards' units do not matter.
    """

    q: Floats
    visits: Floats
    total: Floats
    allowed: Mask
    squared_advantages: float = 0
    round: int = 1


class TabularQLearning(Learner):
    accepts = (MeanFieldSpec,)
    state: QTables

    def __init__(
        self, spec: MeanFieldSpec, settings: TabularSettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        super().__init__(spec, settings, rng, budget)
        shape = spec.policy_shape
        self.state = QTables(np.zeros(shape), np.zeros(shape), self.first_total(), first_masks(spec))

    def first_total(self) -> Floats:
        return np.zeros(self.spec.policy_shape)

    @abstractmethod
    def population(self) -> Floats:
        """The table that the population plays, which is the answer."""

    @abstractmethod
    def target_policy(self, rows: Rows = ...) -> Floats:
        """These rows of the policy whose Q-values are learned."""

    @abstractmethod
    def move_population(self, episodes: Trajectories) -> None:
        """End a round."""

    def ask(self) -> ProbeRequest:
        settings, epsilon = self.settings, self.settings.exploration
        uniform = simplex.normalise(self.state.allowed.astype(np.float64))
        return ProbeRequest(
            population=TabularPolicy(self.population()),
            policy=TabularPolicy((1 - epsilon) * self.target_policy() + epsilon * uniform),
            episodes=whole_games(self.spec, settings.round_episodes * self.state.round**settings.growth),
            with_crowd=True,
        )

    def tell(self, request: ProbeRequest, reply: ProbeEpisodes) -> dict[str, float]:
        episodes = probe_trajectories(self.spec, reply, self.state.allowed)
        self.state.visits *= self.settings.retention
        if self.spec.stationary:
            self._replay_to_fixed_point(episodes)
        else:
            self._sweep_backwards(episodes)
        self.move_population(episodes)
        self.state.round += 1
        return {"round": self.state.round - 1, "return": episodes.mean_return()}

    def report(self) -> Report:
        return Report(TabularPolicy(self.population()), details={"rounds": self.state.round - 1})

    def tried(self, rows: Rows = ...) -> Mask:
        """The allowed actions that have a Q-value."""
        return (self.state.visits[rows] > 0) & self.state.allowed[rows]

    def values(self, rows: Rows = ...) -> Floats:
        """The target policy's values in these rows, over the actions that have been tried."""
        weights = simplex.normalise((self.target_policy(rows) + UNSEEN) * self.tried(rows))
        return np.einsum("...a,...a->...", weights, self.state.q[rows])

    def _sweep_backwards(self, episodes: Trajectories) -> None:
        """Q-learning with a step of 1 / visits, from the last step back, so that targets are fresh."""
        state, next_values = self.state, np.zeros(len(episodes))
        for h in reversed(range(self.spec.horizon)):
            played = episodes.played[:, h]
            rows = episodes.nodes[played, h], episodes.inputs[played, h]
            pairs = (*rows, episodes.actions[played, h])
            errors = episodes.rewards[played, h] + self.spec.discount * next_values[played] - state.q[pairs]
            np.add.at(state.visits, pairs, 1)
            np.add.at(state.q, pairs, errors / state.visits[pairs])
            next_values[played] = self.values(rows)

    def _replay_to_fixed_point(self, episodes: Trajectories) -> None:
        """The same update for all steps at once. It bootstraps at the truncation too."""
        state, discount = self.state, self.spec.discount
        pairs = (episodes.inputs[:, :-1] * self.spec.n_actions + episodes.actions).ravel()
        counts = np.bincount(pairs, minlength=state.q.size).reshape(state.q.shape)
        # An action never tried is taken to earn the mean reward for ever.
        old = np.where(state.visits > 0, state.q, episodes.rewards.mean() / (1 - discount))
        state.q, state.visits = old, state.visits + counts
        for _ in range(STATIONARY_SWEEPS):
            targets = episodes.rewards + discount * self.values()[0, episodes.inputs[:, 1:]]
            errors = np.bincount(pairs, targets.ravel(), old.size).reshape(old.shape) - counts * old
            state.q = old + errors / np.maximum(state.visits, 1)


class TabularMirrorDescent(TabularQLearning):
    """Online mirror descent (Perolat et al., 2021), on the population's own Q-values by expected SARSA."""

    Settings = TabularMirrorSettings

    def population(self) -> Floats:
        return self.target_policy()

    def target_policy(self, rows: Rows = ...) -> Floats:
        return simplex.softmax(np.where(self.state.allowed[rows], self.state.total[rows], -np.inf))

    def move_population(self, episodes: Trajectories) -> None:
        state = self.state
        advantages = np.where(self.tried(), state.q - self.values()[..., None], 0)
        sampled = advantages[episodes.nodes[:, :-1], episodes.inputs[:, :-1], episodes.actions]
        chosen = episodes.played & (episodes.masks[:, :-1].sum(axis=-1) > 1)
        state.squared_advantages += float(np.abs(sampled[chosen]).sum() / max(1, chosen.sum())) ** 2
        if state.squared_advantages:
            typical = math.sqrt(state.squared_advantages / state.round)
            state.total += self.settings.step_size / state.round**STEP_DECAY * advantages / typical


class TabularFictitiousPlay(TabularQLearning):
    """Fictitious play (Perrin et al., 2020), with each best response by Q-learning."""

    Settings = TabularFictitiousSettings

    def first_total(self) -> Floats:
        return first_occupancy(self.spec)

    def population(self) -> Floats:
        return masks.restricted(self.state.total + UNSEEN, self.state.allowed)

    def target_policy(self, rows: Rows = ...) -> Floats:
        q = np.where(self.tried(rows), self.state.q[rows], -np.inf)
        return masks.restricted((q == q.max(axis=-1, keepdims=True)) * 1.0, self.state.allowed[rows])

    def move_population(self, episodes: Trajectories) -> None:
        weight = self.state.round**self.settings.recency
        self.state.total += weight * sampled_occupancy(self.spec.timeline, self.target_policy(), episodes)
