"""`nash-vi`: optimistic Nash value iteration on observations that repeat.

After Liu, Yu, Bai and Jin, "A Sharp Analysis of Model-based Reinforcement Learning with Self-Play" (2021).
It plans once a round and not once an episode, and it shares `gerl`'s pooling of steps and cautious answer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mf_agents.core.learner import Learner, Report, Status
from mf_agents.core.messages.requests import GameEpisodes, GameRequest
from mf_agents.core.messages.specs import GameSpec
from mf_agents.core.tools.process import one_thread
from mf_agents.planning.games import penalties
from mf_agents.planning.games.counts import MAX_ENTRIES, GameCounts, by_step
from mf_agents.planning.games.empirical import cell_means, ridge_model
from mf_agents.planning.games.estimated import EstimatedGame, PlanSettings
from mf_agents.planning.games.observations import ObservationTable
from mf_agents.planning.games.policies import DecodedPolicy
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.policies import Policy, UniformPolicy
from mf_envs.storage import Storable

# Observations are taken never to repeat once this many have all been different.
FEWEST_OBSERVATIONS = 200


@dataclass(eq=False)
class NashVIState(Storable, tag="nash-vi-state"):
    """The counts over the cells of `table`, and the range of rewards with and without penalties."""

    counts: GameCounts
    table: ObservationTable | None = None
    episodes: int = 0
    seen_rewards: tuple[float, float] = (math.inf, -math.inf)
    ordinary_rewards: tuple[float, float] | None = None


class NashVI(Learner):
    """Counts a model on the distinct observations, and explores with a CCE of the game with a bonus.

    `details` holds each player's estimated return as `values`, the number of distinct observations as
    `states`, and the runs of steps that share their counts as `pooled_steps`.
    """

    Settings = PlanSettings
    accepts = (GameSpec,)
    joins_views = True
    spec: GameSpec
    settings: PlanSettings
    state: NashVIState

    def __init__(
        self, spec: GameSpec, settings: PlanSettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        super().__init__(spec, settings, rng, budget)
        self._refuse_oversize(2)
        self.state = NashVIState(GameCounts.blank(spec.horizon, spec.action_counts))

    def ask(self) -> GameRequest:
        spec, settings, state = self.spec, self.settings, self.state
        policy: Policy = UniformPolicy(spec.action_counts)
        episodes = min(settings.smallest_round, spec.max_episodes)
        if state.table is not None:
            rewards = penalties.reward_range(state.seen_rewards, spec.reward_range, state.ordinary_rewards)
            with one_thread():
                game = self._game(exploring=True)
                rules = game.explore(settings, rewards)[0]
                episodes = game.round_length(
                    game.leverage(rules), settings.spread_growth * state.episodes, settings
                )
            policy = self._policy(rules)
        return GameRequest(
            episodes=episodes,
            policy=policy,
            action_counts=spec.action_counts,
            private=spec.shared is None,
        )

    def tell(self, request: GameRequest, reply: GameEpisodes) -> None:
        state, steps = self.state, by_step(reply, self.spec.action_counts)
        seen = [step.observations for step in steps]
        state.table = table = ObservationTable.of(seen) if state.table is None else state.table.extended(seen)
        self._refuse_oversize(table.n_cells)
        state.counts.grow(table.n_cells)
        for h, new in enumerate(steps):
            is_last = h + 1 == len(steps)
            following = (
                np.zeros(len(new), np.int64) if is_last else table.decode(h + 1, new.next_observations)
            )
            state.counts.add(h, new, table.decode(h, new.observations), following)
        low, high = state.seen_rewards
        state.seen_rewards = min(low, float(reply.rewards.min())), max(high, float(reply.rewards.max()))
        state.episodes += len(reply.rewards)
        self._require_repeats()
        state.ordinary_rewards = penalties.ordinary_range(
            state.counts.counts, self.spec.action_counts, self.settings.penalty_ratio
        )

    def report(self) -> Report:
        settings, table = self.settings, self.state.table
        if table is None:
            return Report(UniformPolicy(self.spec.action_counts))
        with one_thread():
            game = self._game()
            plan, notes, _ = game.answer(settings)
        values = (game.start @ plan.values).tolist()
        details = {"values": values, "states": table.n_cells - 1, "pooled_steps": self._runs()}
        reason = " ".join([Status.BUDGET.message, *notes]) if notes else ""
        return Report(self._policy(plan.rules), details=details, reason=reason)

    def _runs(self) -> list[list[int]]:
        return self.state.counts.runs([0] * self.spec.horizon, self.settings.change_score)

    def _game(self, exploring: bool = False) -> EstimatedGame:
        pooled = self.state.counts.pooled(self._runs(), exploring)
        ordinary, horizon = self.state.ordinary_rewards, self.spec.horizon
        steps = [penalties.softened(step, ordinary, horizon) for step in pooled.counts]
        models = [ridge_model(step, None, self.settings.ridge, cell_means) for step in steps]
        return EstimatedGame(
            self.spec, models, self.state.counts.start, pooled.legal(self.spec.action_counts)
        )

    def _policy(self, rules: Sequence[Floats]) -> Policy:
        assert self.state.table is not None
        return DecodedPolicy(
            self.state.table, tuple(rule.reshape(-1, *self.spec.action_counts) for rule in rules)
        )

    def _require_repeats(self) -> None:
        """The first step is left out where there are others, since even a noisy env may have one start."""
        steps = self.state.counts.counts
        visits = np.sum([counts.visits.sum(axis=1) for counts in steps[1:] or steps], axis=0)
        if visits.sum() >= FEWEST_OBSERVATIONS and visits.max() == 1:
            raise ValueError(
                f"nash-vi needs observations that repeat exactly, but {visits.sum():,.0f} of this env's were "
                "all different. Use gerl, which learns the states behind noisy observations."
            )

    def _refuse_oversize(self, n_cells: int) -> None:
        sizes = self.spec.horizon, n_cells, math.prod(self.spec.action_counts), self.spec.n_players
        remedy = "That is steps × distinct observations × joint actions × players. For noisy ones, use gerl."
        checks.refuse_oversize("nash-vi's table", *sizes, remedy=remedy, limit=MAX_ENTRIES)
