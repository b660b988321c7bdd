"""Optimistic maximum likelihood for mean-field games and control: Alg. 1 of Huang, Yardim and He."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mf_agents.core.learner import Learner
from mf_agents.core.requests import ProbeEpisodes, ProbeRequest
from mf_agents.core.results import Report, Status
from mf_agents.core.specs import MeanFieldSpec
from mf_agents.mean_field.confidence import FiniteSet, SampledSet
from mf_agents.mean_field.fit_test import FitTest
from mf_agents.mean_field.omle_literal import Regret2Pac, Rounds
from mf_agents.mean_field.probing import covering_probe
from mf_agents.mean_field.reporting import report_of
from mf_agents.mean_field.sample_sizes import regret2pac_sizes
from mf_agents.mean_field.selection import Choice, Selector, Verdict
from mf_agents.mean_field.task import (
    FIT_SHARE,
    SET_SHARE,
    Batch,
    ClassSettings,
    class_for,
    require_known_reward_along,
)
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.classes.linear import MAX_LINEAR_PARAMETERS, TabularClass
from mf_envs.mean_field.classes.tally import Tally
from mf_envs.policies import TabularPolicy
from mf_envs.storage import Storable

# On a finite class a batch is capped, so that an iteration's cost stops growing.
LARGEST_BATCH = 256
# A continuous class is refitted to every batch so far, so its batches grow fast and stay few.
FIRST_CONTINUOUS_BATCH, CONTINUOUS_GROWTH = 8, 0.5


@dataclass(frozen=True)
class OmleSettings(ClassSettings):
    """`ClassSettings`, and:

    Attributes:
        fit_episodes: The episodes that the test of fit takes for itself. 0 turns the test off.
        rounds: The paper's K, with `literal=True`. None runs until the target is reached.
    """

    fit_episodes: int = 800
    rounds: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole_number("fit_episodes", self.fit_episodes, 0)
        self.require_literal("rounds")
        if self.rounds is not None:
            checks.whole_number("rounds", self.rounds)


@dataclass
class OmleState(Storable):
    confidence: FiniteSet | SampledSet
    fit: FitTest
    rounds: Rounds | None
    selector: Selector = field(default_factory=Selector)
    verdict: Verdict | None = None
    episodes: int = 0  # without those of the test of fit
    episodes_by_model: dict[int, int] = field(default_factory=dict)
    widenings: int = 0
    rejected: bool = False


class OptimisticMLE(Learner):
    """Plan in a model that fits, find the model in which that plan is worst, and sample where they differ."""

    Settings = OmleSettings
    accepts = (MeanFieldSpec,)
    ends_alone = True
    state: OmleState

    def __init__(
        self, spec: MeanFieldSpec, settings: OmleSettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        super().__init__(spec, settings, rng, budget)
        chosen = class_for(spec, settings)
        self._classes: list[Any] = _generic_classes(spec) if chosen is None else [chosen]
        self._finite = isinstance(chosen, FiniteClass)
        level = SET_SHARE * settings.delta
        confidence: FiniteSet | SampledSet
        if isinstance(chosen, FiniteClass):
            confidence, self.given = FiniteSet.whole(chosen, level, rng), f"{len(chosen):,} models, reward"
        else:
            confidence = SampledSet.whole(self._classes[0], level, rng)
            self.given = f"{math.prod(chosen.shape):,}-parameter class, reward" if chosen else "reward, start"
        self._continuous_states = hasattr(confidence.members(self._classes[0])[0], "arrival_chances")
        rounds = Rounds(settings.rounds, settings.objective == "nash") if settings.literal else None
        self.state = OmleState(confidence, FitTest(settings.fit_episodes, FIT_SHARE * settings.delta), rounds)

    def ask(self) -> ProbeRequest | None:
        state, rounds = self.state, self.state.rounds
        if state.rejected:
            return None
        if self._testing():
            return self._fit_request()
        if self._ended():
            return None
        if rounds is not None and rounds.conversion is not None:
            table, episodes = rounds.conversion.wanted()
            return self._request(table, table, episodes)
        choice = state.selector.last
        if choice is None:
            return self._request(None, None, self._batch_size(None))
        policy = choice.probe if rounds is None or rounds.deviating else choice.population
        return self._request(choice.population, policy, self._batch_size(choice))

    def tell(self, request: ProbeRequest, reply: ProbeEpisodes) -> dict[str, Any]:
        state, rounds = self.state, self.state.rounds
        if self._testing():
            phase = "fit"
            self._test(self._batch(request, reply), request.episodes)
        elif rounds is not None and rounds.conversion is not None:
            phase = "regret2pac"
            rounds.conversion.add(reply.rewards)
            if rounds.conversion.finished:
                state.verdict = rounds.conversion.winner()
        else:
            phase = "learn"
            self._learn(request, reply)
        bound = None if state.verdict is None or math.isinf(state.verdict.bound) else state.verdict.bound
        return {"phase": phase, "bound": bound, "survivors": state.confidence.size}

    def report(self) -> Report:
        state, confidence = self.state, self.state.confidence
        details: dict[str, Any] = {"fit_episodes": state.fit.spent, "learning_episodes": state.episodes}
        if isinstance(confidence, FiniteSet):
            details |= {"survivors": confidence.size, "confidence_set": confidence.labels.tolist()}
        elif confidence.fits:
            details["parameter"] = confidence.parameters[0].copy()
        if state.rounds is not None:
            details["rounds"] = state.rounds.done
        report = report_of(self.spec, state.verdict, state.fit, state.rejected, self._finite, details)
        if not state.rejected and not self._ended():
            return dataclasses.replace(report, status=Status.BUDGET)
        return report

    @property
    def _class(self) -> Any:
        return self._classes[self.state.widenings]

    def _ended(self) -> bool:
        """Whether learning is over, the test of fit apart."""
        state, rounds = self.state, self.state.rounds
        if rounds is not None and not rounds.is_game:
            return rounds.conversion is not None and rounds.conversion.finished
        settled = state.verdict is not None and state.verdict.settled
        return settled or (rounds is not None and rounds.limit is not None and rounds.over)

    def _testing(self) -> bool:
        state = self.state
        return state.verdict is not None and state.fit.due(self._ended(), state.episodes)

    def _batch_size(self, choice: Choice | None) -> int:
        state = self.state
        if state.rounds is not None:
            return self.spec.horizon
        if not self._finite:
            return max(FIRST_CONTINUOUS_BATCH, int(CONTINUOUS_GROWTH * (state.episodes + state.fit.spent)))
        # A model that has lasted long earns a longer turn; a new one is tried briefly.
        on_this_model = 0 if choice is None else state.episodes_by_model.get(choice.label, 0)
        return min(LARGEST_BATCH, max(1, on_this_model // 6, state.episodes // 32))

    def _fit_request(self) -> ProbeRequest:
        """One population throughout. The probe first follows it, and then makes up for the rows it missed."""
        state, fit = self.state, self.state.fit
        if fit.own is None:
            assert state.verdict is not None
            return self._request(state.verdict.table, state.verdict.table, fit.next_size())
        policy = covering_probe(state.confidence.members(self._class), fit.own, fit.next_size())
        return self._request(fit.own.population, policy, fit.next_size())

    def _request(self, population: Floats | None, policy: Floats | None, episodes: int) -> ProbeRequest:
        crowd, probe = (
            TabularPolicy.uniform(*self.spec.policy_shape) if table is None else TabularPolicy(table)
            for table in (population, policy)
        )
        return ProbeRequest(population=crowd, policy=probe, episodes=min(episodes, self.spec.max_episodes))

    def _batch(self, request: ProbeRequest, reply: ProbeEpisodes, kept: Any = None) -> Batch:
        tally = Tally.of_episodes(reply.states, reply.actions, self.spec.observer, self.spec.n_actions, kept)
        if tally.positions is not None and not self._continuous_states:
            tally = Tally.of(tally.steps, tally.rows, tally.next_states, tally.counts)
        return Batch(tally, request.population.table.copy())

    def _learn(self, request: ProbeRequest, reply: ProbeEpisodes) -> None:
        state, rounds = self.state, self.state.rounds
        state.episodes += request.episodes
        if state.selector.last is not None and self._finite:
            label = state.selector.last.label
            state.episodes_by_model[label] = state.episodes_by_model.get(label, 0) + request.episodes
        # The paper keeps step h of the h-th episode alone.
        batch = self._batch(
            request, reply, None if rounds is None else np.eye(*reply.actions.shape, dtype=bool)
        )
        members = self._observe(batch)
        if members is None or (rounds is None and state.fit.rejects(members, batch)):
            members = self._reject()
        if members is not None and (rounds is None or rounds.ends_round()):
            self._select(members)

    def _test(self, batch: Batch, episodes: int) -> None:
        state = self.state
        # The literal confidence set of a finite class sees the paper's data only.
        aside = state.rounds is not None and self._finite
        members = state.confidence.members(self._class) if aside else self._observe(batch)
        if members is None or state.fit.rejects_own(members, batch, episodes):
            members = self._reject()
        if members is not None and state.rounds is None:
            self._select(members)

    def _observe(self, batch: Batch) -> FiniteClass | None:
        """The confidence set after a batch, or None if every model calls the data impossible."""
        confidence, rounds = self.state.confidence, self.state.rounds
        if isinstance(confidence, SampledSet):
            confidence.observe(self._class, [batch], self.rng)
        elif rounds is None:
            confidence.observe(self._class, batch)
        else:
            radius = rounds.radius(len(self._class), self.spec.horizon, self.settings.delta, self.budget)
            confidence.observe(self._class, batch, radius)
        return confidence.members(self._class) if confidence.size else None

    def _reject(self) -> FiniteClass | None:
        """Reject the class, or go on with the next wider generic one and return its confidence set."""
        state, old = self.state, self.state.confidence
        if isinstance(old, FiniteSet) or self._class is self._classes[-1]:
            state.rejected = True
            return None
        state.widenings += 1
        state.confidence = SampledSet.whole(self._class, old.level, self.rng)
        state.confidence.fits = old.fits
        state.confidence.observe(self._class, old.batches, self.rng)
        state.selector.plans.clear()
        return state.confidence.members(self._class)

    def _select(self, members: FiniteClass) -> None:
        state, rounds, old = self.state, self.state.rounds, self.state.verdict
        new = state.selector.choose(members, state.confidence.labels, self.settings, self.rng).verdict
        if not self._finite and rounds is None and self.settings.objective == "nash":
            # While little is known, a plan can be far worse than no plan.
            uniform = members.known.table(None)
            bound = float(members.exploitability(uniform).max())
            new = Verdict(uniform, bound, new.epsilon) if bound < new.bound else new
        if new.settled:
            require_known_reward_along(self.spec, members, new.table)
        # A bound over a finite set stays valid. Line 17 returns the least; by default the likeliest
        # model's plan is the better guess until some bound meets the target.
        lasts = old is not None and self._finite and (rounds is not None or old.bound <= old.epsilon)
        state.verdict = old if old is not None and lasts and old.bound < new.bound else new
        if rounds is not None and not rounds.is_game:
            rounds.add(new)
            if rounds.over:
                rounds.conversion = self._regret2pac(members, rounds.played)

    def _regret2pac(self, members: FiniteClass, played: list[Verdict]) -> Regret2Pac:
        # Alg. 3 takes returns to lie in [0, 1].
        spread, epsilon = (
            members[0].discretize().crowd(played[-1].table).return_range(),
            played[-1].epsilon,
        )
        sizes = regret2pac_sizes(epsilon / spread if spread > epsilon else 1.0, self.settings.delta)
        drawn = [
            self.state.selector.rescored(played[k], members)
            for k in self.rng.integers(len(played), size=sizes.policies)
        ]
        return Regret2Pac(drawn, sizes.episodes_each, np.zeros(sizes.policies))


def _generic_classes(spec: MeanFieldSpec) -> list[TabularClass]:
    """One table for all steps, and one for each step should the data refute that."""
    shared = (spec.horizon, spec.initial, spec.n_actions, spec.reward, spec.coupling)
    classes = [TabularClass(*shared)]
    if spec.horizon > 1 and math.prod(spec.policy_shape) * spec.n_states <= MAX_LINEAR_PARAMETERS:
        classes.append(TabularClass(*shared, by_step=True))
    return classes
