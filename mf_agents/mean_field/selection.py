"""Policy selection (Alg. 1, lines 10 to 13): plan in one model, and score in all that are left."""

import dataclasses
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mf_agents.core.results import Status
from mf_agents.mean_field.probing import telling_probe
from mf_agents.mean_field.task import ClassSettings
from mf_agents.planning.mean_field.solving import solve
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.storage import Storable

# The planner's share of the target, and of the gap that uncertainty leaves anyway.
PLANNER_SHARE, ROUGH_SHARE = 0.1, 0.03
# Returns within this share of the target are equally optimistic.
OPTIMISM_SLACK = 0.25
OPTIMA_PER_ROUND = 2


@dataclass(frozen=True, eq=False)
class Plan(Storable):
    """A model's equilibrium with its gap, or its social optimum with its return.

    `final` says that the planner can do no better: it gave up, or the optimum is proven.
    """

    table: Floats
    score: float
    final: bool

    def is_fine_enough(self, epsilon: float, bound: float) -> bool:
        """Whether solving an equilibrium more finely would hardly lower its worst gap, `bound`."""
        return self.final or self.score <= 2 * planner_tolerance(epsilon, bound)


@dataclass(frozen=True, eq=False)
class Verdict(Storable):
    """A policy and its worst gap over a confidence set. `exact` is false if that rests on local search."""

    table: Floats
    bound: float
    epsilon: float
    exact: bool = True
    stalled: bool = False

    @property
    def settled(self) -> bool:
        return self.bound <= self.epsilon or self.stalled


@dataclass(frozen=True, eq=False)
class Choice(Storable):
    """The present answer, and what to sample next: a plan of the model `label`, and the probe's policy."""

    verdict: Verdict
    label: int
    population: Floats
    probe: Floats


def planner_tolerance(epsilon: float, bound: float) -> float:
    return max(PLANNER_SHARE * epsilon, ROUGH_SHARE * bound)


def equilibrium(model: Any, tolerance: float, start: Floats | None, settings: ClassSettings) -> Plan:
    found = solve(model, tolerance=tolerance, start=start, iterations=settings.planner_iterations)
    if found.status != Status.CONVERGED and start is not None:
        # A warm start can lie in a worse basin than the uniform policy does.
        again = solve(model, tolerance=tolerance, iterations=settings.planner_iterations)
        found = min(found, again, key=lambda result: result.details["exploitability"])
    return Plan(found.policy.table.copy(), found.details["exploitability"], found.status != Status.CONVERGED)


def nash_verdict(plan: Plan, gaps: Floats, epsilon: float) -> Verdict:
    """It is stalled if the planner failed and the models agree, so that data cannot help."""
    bound = float(gaps.max())
    stalled = plan.final and plan.score > epsilon and bound <= plan.score + epsilon / 4
    return Verdict(plan.table, bound, epsilon, stalled=stalled and bound > epsilon)


@dataclass
class Selector(Storable):
    """It keeps the plans of the models that are still in the set, and starts new ones from the last."""

    plans: dict[int, Plan] = field(default_factory=dict)
    last: Choice | None = None
    optima: Floats | None = None  # in control, those behind the last choice

    def choose(
        self, members: FiniteClass, labels: Ints, settings: ClassSettings, rng: np.random.Generator
    ) -> Choice:
        """`members` has the likeliest first."""
        present = np.isin(list(self.plans), labels)
        self.plans = dict(itertools.compress(self.plans.items(), present))
        if settings.objective == "social":
            self.last = self._control(members, labels, settings)
        else:
            leader = int(rng.integers(len(members))) if settings.literal else 0
            self.last = self._game(members, leader, int(labels[leader]), settings)
        return self.last

    def rescored(self, verdict: Verdict, members: FiniteClass) -> Verdict:
        """An earlier control policy, judged on the members of the last choice."""
        assert self.optima is not None and self.last is not None
        bound = _worst_shortfall(members, self.optima, verdict.table)
        return dataclasses.replace(self.last.verdict, table=verdict.table, bound=bound)

    def _game(self, members: FiniteClass, leader: int, label: int, settings: ClassSettings) -> Choice:
        model = members[leader].discretize()
        uniform_gap = model.crowd(None).exploitability()
        epsilon = settings.target(model, uniform_gap)
        bound = uniform_gap if self.last is None else min(uniform_gap, self.last.verdict.bound)
        plan = self.plans.get(label)
        while True:
            if plan is None or not plan.is_fine_enough(epsilon, bound):
                start = plan.table if plan else self.last.population if self.last else None
                plan = equilibrium(model, planner_tolerance(epsilon, bound), start, settings)
            gaps = members.exploitability(plan.table)
            bound = float(gaps.max())
            if plan.is_fine_enough(epsilon, bound):
                break
        self.plans[label] = plan
        crowd = members[int(gaps.argmax())].discretize().crowd_of_table(plan.table)
        probe = crowd.best_response() if settings.literal else telling_probe(members, crowd, gaps, epsilon)
        return Choice(nash_verdict(plan, gaps, epsilon), label, plan.table, probe)

    def _control(self, members: FiniteClass, labels: Ints, settings: ClassSettings) -> Choice:
        known = members.family.social_optima(members.parameters)
        if known is not None:
            self.optima = known[1]
            return _optimistic(members, labels, *known, True, settings)
        effort = len(members) if settings.literal else OPTIMA_PER_ROUND
        while True:
            unsolved = [i for i, label in enumerate(labels.tolist()) if label not in self.plans]
            for i in unsolved[:effort]:
                self.plans[int(labels[i])] = self._optimum(members[i].discretize(), settings)
            solved = np.isin(labels, list(self.plans))
            plans = [self.plans[label] for label in labels[solved].tolist()]
            tables, self.optima = [plan.table for plan in plans], np.array([plan.score for plan in plans])
            exact = all(plan.final for plan in plans)
            choice = _optimistic(members.take(solved), labels[solved], tables, self.optima, exact, settings)
            if solved.all():
                return choice
            if not choice.verdict.settled:
                # Optimism among the solved models gives enough to explore, but no bound yet.
                unbounded = Verdict(choice.verdict.table, math.inf, choice.verdict.epsilon, exact=False)
                return Choice(unbounded, choice.label, choice.population, choice.probe)
            effort *= 2

    def _optimum(self, model: Any, settings: ClassSettings) -> Plan:
        if model.transitions.fixed is not None and model.reward.fixed is not None:
            # With no interaction this is an ordinary MDP, whose optimum is a best response.
            table = model.crowd(None).best_response()
            return Plan(table, model.crowd_of_table(table).value(), True)
        found = solve(
            model,
            objective="social",
            tolerance=PLANNER_SHARE * settings.target(model, model.crowd(None).exploitability()),
            start=None if self.last is None else self.last.verdict.table,
            iterations=settings.planner_iterations,
        )
        return Plan(found.policy.table.copy(), found.details["value"], False)


def _worst_shortfall(members: FiniteClass, optima: Floats, table: Floats) -> float:
    return max(float((optima - members.value(table)).max()), 0.0)


def _optimistic(
    members: FiniteClass, labels: Ints, tables: Any, optima: Floats, exact: bool, settings: ClassSettings
) -> Choice:
    """Explore with the most optimistic model's optimum; answer with it or the likeliest model's."""
    model = members[0].discretize()
    epsilon = settings.target(model, optima[0] - model.crowd(None).value())
    leader = int(np.argmax(optima >= optima.max() - (0 if settings.literal else OPTIMISM_SLACK * epsilon)))
    candidates = [leader] if settings.literal or leader == 0 else [0, leader]
    bounds = [_worst_shortfall(members, optima, tables[i]) for i in candidates]
    answer = int(np.argmin(bounds)) if min(bounds) <= epsilon else 0
    verdict = Verdict(tables[candidates[answer]].copy(), bounds[answer], epsilon, exact)
    table = tables[leader].copy()
    return Choice(verdict, int(labels[leader]), table, table)
