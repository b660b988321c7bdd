"""`gerl`: the default form of GERL_MG2. Each round collects episodes, refits decoders and plans with a bonus.

The method is Algorithm 2 of Ni et al., "Representation Learning for General-sum Low-rank Markov Games".
docs/gerl-paper.md says where this form departs from it, and why.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from mf_agents.core.learner import Report
from mf_agents.core.messages.requests import GameEpisodes, GameRequest
from mf_agents.core.tools.process import one_thread
from mf_agents.markov_games import diagnosis
from mf_agents.markov_games.base import GerlBase
from mf_agents.markov_games.decoders import BlindDecoder, LearnedDecoder, StepDecoder
from mf_agents.markov_games.experience import by_priority
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_agents.markov_games.representation.method import DecodingProblem, Effort
from mf_agents.markov_games.representation.objectives import LeastSquares, ObjectiveType
from mf_agents.markov_games.representation.regression import Samples
from mf_agents.markov_games.representation.search import Fit, search, suffices
from mf_agents.markov_games.representation.targets import alike_steps, clock, with_targets
from mf_agents.markov_games.schedule import Schedule
from mf_agents.markov_games.settings import GerlSettings
from mf_agents.markov_games.state import OptimisticIterate
from mf_agents.planning.games import penalties
from mf_agents.planning.games.counts import MAX_ENTRIES, Transitions, by_step
from mf_agents.planning.games.empirical import cell_means
from mf_agents.planning.games.estimated import EstimatedGame
from mf_agents.planning.games.induction import GamePlan
from mf_agents.planning.games.observations import ObservationTable
from mf_agents.planning.games.policies import MixturePolicy
from mf_envs.numerics import sampling
from mf_envs.policies import Policy, UniformPolicy


class Gerl(GerlBase):
    """Learns features on which the outcomes of a step are linear, and plans by least squares."""

    Settings: ClassVar[type] = GerlSettings
    objective: ObjectiveType = LeastSquares
    prior = cell_means
    shares_decoders = True
    settings: GerlSettings

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.spec, self.settings, self.decoder_class, self.capacity)

    def ask(self) -> GameRequest:
        """Follow the exploring policy. For the sake of a step's own decoder, turn uniform at some step."""
        spec, state, settings = self.spec, self.state, self.settings
        policy: Policy = UniformPolicy(spec.action_counts)
        episodes, switches = min(settings.smallest_round, spec.max_episodes), None
        if state.latest is not None:
            with one_thread():
                game, policy = self._pooled_game(exploring=True), state.latest.policy
                leverage = game.leverage(state.latest.rules)
            growth = settings.spread_growth if state.experience.is_shared else settings.round_growth
            episodes = game.round_length(leverage, growth * state.episodes, settings)
            if not state.experience.is_shared:
                # Squared, so that a long row of well-known steps does not outweigh the one that is new.
                switches = sampling.draw_many(leverage**2, episodes, self.rng)
        return GameRequest(
            episodes=episodes,
            policy=policy,
            action_counts=spec.action_counts,
            uniform_from=switches,
            private=spec.shared is None,
        )

    def tell(self, request: GameRequest, reply: GameEpisodes) -> dict[str, object]:
        spec, state, settings = self.spec, self.state, self.settings
        before = state.episodes
        state.note(reply.rewards)
        with one_thread():
            steps = by_step(reply, spec.action_counts)
            if state.latest is not None and self.schedule.is_due(before, state.episodes):
                diagnosis.check_returns(state, steps, self._pooled_game(), settings)
            self._extend_table(steps)
            room = self.schedule.room(state.experience)
            state.experience.add_episodes(steps, room, settings.held_out, self.rng)
            self._learn_representation(steps)
            self._check_markov(steps)
            state.ordinary_rewards = penalties.ordinary_range(
                state.experience.counts, spec.action_counts, settings.penalty_ratio
            )
            state.latest = self._plan_optimistically()
        return state.latest.details()

    def report(self) -> Report:
        """The cautious plan from all the data."""
        state, settings = self.state, self.settings
        if state.latest is None:
            return Report(UniformPolicy(self.spec.action_counts))
        with one_thread():
            game = self._pooled_game()
            plan, notes, is_precise = game.answer(settings)
        details = state.latest.details() | {"values": (game.start @ plan.values).tolist()}
        details["pooled_steps"] = state.experience.runs(state.experience.labels, settings.change_score)
        # A finite class brings its decoders, so there is no search to wait for.
        searched = None if state.evidence is not None else state.episodes >= self.schedule.ample_episodes
        policy = self._policy(plan, by_cell_only=not is_precise or game.legal is not None)
        return diagnosis.report(policy, details, notes, state, self.decoder_class, searched)

    def _check_markov(self, latest: list[Transitions]) -> None:
        """Early rounds are too short for the test, but then the buffers still hold all episodes in order."""
        state, steps = self.state, latest
        is_due = state.episodes >= 4 * state.tested_episodes or state.non_markov_step is not None
        if is_due and state.tested_episodes < diagnosis.MOST_EPISODES and state.experience.is_whole:
            buffers = state.experience.buffers
            steps = [buffer.transitions or step for buffer, step in zip(buffers, latest, strict=True)]
        diagnosis.check_markov(state, steps, self.settings, self.rng)

    # Planning.

    def _pooled_game(self, exploring: bool = False) -> EstimatedGame:
        experience = self.state.experience
        runs = experience.runs(experience.labels, self.settings.change_score)
        return self._game(experience.pooled(runs, exploring))

    def _plan_optimistically(self) -> OptimisticIterate:
        state, settings, (low, high) = self.state, self.settings, self.state.reward_range(self.spec)
        game = self._pooled_game(exploring=True)
        if not state.experience.is_shared:
            # These episodes stray once, where they turn uniform. Straying at every step too would keep them
            # from the deepest states, which a decoder must see often before any bonus points there.
            settings = replace(settings, spread=0)
        rules, upper, lower = game.explore(settings, (low, high))
        delta = float((upper - lower).max()) + (high - low) * self._slack(1 / state.episodes)
        return OptimisticIterate(state.policy(rules, self.spec), upper, lower, delta)

    def _policy(self, plan: GamePlan, by_cell_only: bool) -> Policy:
        """Where features are soft, it can solve each observation's own game, with no margin or masks."""
        spec, decoders = self.spec, self.state.experience.decoders
        by_cell, features = self.state.policy(plan.rules, spec), [step.cell_features for step in decoders]
        if by_cell_only or all(step is None for step in features):
            return by_cell
        shape = (-1, *spec.action_counts, spec.n_players)
        payoffs = [
            None if step is None else np.tensordot(np.linalg.pinv(step), q, 1).reshape(shape)
            for step, q in zip(features, plan.q, strict=True)
        ]
        memberships = LearnedDecoder(decoders, spec.n_features)
        return MixturePolicy(memberships, payoffs, self.settings.concept, by_cell)

    # Decoders.

    def _extend_table(self, steps: list[Transitions]) -> None:
        """Each distinct observation is a state, until some step has shown more of them than `n_latent`."""
        spec, experience, seen = self.spec, self.state.experience, [step.observations for step in steps]
        if experience.table is not None:
            table = experience.table.extended(seen)
        elif self.state.latest is None and self.shares_decoders and self.decoder_class.kind == "auto":
            table = ObservationTable.of(seen)
        else:
            return
        most = max(
            len(np.union1d(np.flatnonzero(counts.visits.any(axis=1)), table.decode(h, seen[h])))
            for h, counts in enumerate(experience.counts)
        )
        entries = spec.horizon * table.n_cells * math.prod(spec.action_counts) * spec.n_players
        if most <= self.decoder_class.n_latent and entries <= MAX_ENTRIES:
            experience.use_table(table)
        else:
            experience.restart([BlindDecoder()] * spec.horizon)

    def _learn_representation(self, steps: list[Transitions]) -> None:
        """Later steps come first, since their decoded states are what earlier ones must predict."""
        experience, schedule, after = self.state.experience, self.schedule, self.state.episodes
        if experience.table is not None:
            return
        before, groups = after - len(steps[0]), experience.groups
        is_blind = all(decoder.n_cells == 1 for decoder in experience.decoders)
        is_due = is_blind or schedule.is_due(before, after, period=2)
        # To join a group, a step must count all its samples again.
        if is_due and self.shares_decoders and experience.is_whole:
            groups = alike_steps(experience.buffers, self.decoder_class.shape, self.settings, self.rng)
        for group in reversed(groups):
            effort = max(schedule.effort(experience, h, before, after) for h in group)
            if effort is Effort.NONE:
                continue
            if len(group) > 1:
                self._fit_together(group, effort, tests_each=is_due)
            else:
                self._install(group, self._fit(group[0], effort))

    def _fit_together(self, group: list[int], effort: Effort, tests_each: bool) -> None:
        """Search for one decoder on all these steps' samples. A step that it does not serve gets its own."""
        experience = self.state.experience
        # The decoder that most of them have comes first, and is the one to beat.
        sharing = Counter(experience.labels[h] for h in group)
        group = sorted(group, key=lambda h: (-sharing[experience.labels[h]], -h))
        previous = experience.fits[group[0]].decoder
        shared = search(self._problem(self._samples_of(group, previous, effort), effort), previous)
        members = []
        for h in group:
            problem = self._problem(self._samples(h), effort) if tests_each else None
            if problem is not None and not suffices(problem, shared.decoder):
                has_own = sharing[experience.labels[h]] == 1 and experience.fits[h].predictive
                own = self._fit(h, effort) if has_own else search(problem, shared.decoder)
                if own.decoder is not shared.decoder:
                    self._install([h], own)
                    continue
                shared = replace(shared, misfit=max(shared.misfit, own.misfit))
            members.append(h)
        if members:
            self._install(members, shared)

    def _install(self, steps: list[int], fit: Fit) -> None:
        experience = self.state.experience
        # One more of a few states is worth giving up counts for, even before it predicts anything.
        is_finer = fit.separated and fit.decoder.n_cells > experience.fits[steps[0]].decoder.n_cells
        is_needed = (fit.settled or is_finer) and not self.decoder_class.has_many_states
        experience.install(steps, fit, -math.inf if is_needed else self.settings.misfit_score)

    def _fit(self, h: int, *how: Any) -> Fit:
        (effort,) = how
        return search(self._problem(self._samples(h, effort), effort), self.state.experience.fits[h].decoder)

    def _problem(self, samples: Samples, effort: Effort) -> DecodingProblem:
        return DecodingProblem(samples, self.decoder_class, self.settings, self.objective, self.rng, effort)

    def _samples(self, h: int, effort: Effort = Effort.QUICK) -> Samples:
        return self._samples_of([h], self.state.experience.fits[h + 1].decoder, effort)

    def _samples_of(self, steps: list[int], following: StepDecoder, effort: Effort) -> Samples:
        settings, settled = self.settings, self.state.experience.fits[steps[0]].settled
        axes = settings.target_axes
        if effort is Effort.QUICK or settled:
            axes = min(axes, max(settings.quick_axes, self.decoder_class.n_latent))
        kept, held_out = self._transitions(steps)
        if len(steps) > 1 and self.decoder_class.neural_kind in ("linear", "mlp"):
            # These decoders leave out the columns that are constant in their samples.
            time = clock(self.state.experience.buffers)
            kept.observations[:, time] = kept.next_observations[:, time] = 0
        return with_targets(kept, held_out, following, self.decoder_class.shape, axes, settings, self.rng)

    def _transitions(self, steps: list[int]) -> tuple[Transitions, Array]:
        """What to fit a decoder to, and which of it is held out. A settled one needs only a check."""
        experience = self.state.experience
        rows = self.schedule.checked_rows if experience.fits[steps[0]].settled else self.schedule.fitted_rows
        # Steps that look alike may have other rules. Many states have too few samples to allow for that.
        stride = 0 if self.decoder_class.has_many_states else math.prod(self.spec.action_counts)
        return by_priority([experience.buffers[h] for h in steps], max(rows // len(steps), 1), stride)
