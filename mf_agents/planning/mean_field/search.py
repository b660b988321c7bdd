"""The one loop behind every planner: it evaluates policies, keeps the best and decides when to stop.

A method is a generator. It yields a policy table, and is sent that policy's `Point`. Or it yields the
size of a piece of other work, in calls of the model's functions, so that it can be stopped between pieces.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from functools import cached_property
from typing import Generic, Protocol, TypeVar

import numpy as np

from mf_agents.core.learner import Report, Status
from mf_agents.planning.mean_field.costs import Costs
from mf_agents.planning.mean_field.iterates import Point, Recycler
from mf_agents.planning.mean_field.scale import ROUNDING, Scale, scale_of
from mf_envs.checks import Floats
from mf_envs.mean_field.continuous.gaussian import GaussianModel
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.stationary.settling import UnsettledError
from mf_envs.policies import PolicyLike, TabularPolicy

RELATIVE_TOLERANCE = 1e-6
# At a temperature the gap is quadratic in the policy's error, and so must be smaller to mean as much.
REGULARISED_TOLERANCE = 1e-10
# Rounding decides a score if it moves it by this share.
SENSITIVE = 0.002
# What a method may meet through no fault of the model. It is raised inside the method, which may go on.
FAILURES = (FloatingPointError, OverflowError, np.linalg.LinAlgError, UnsettledError)

# Policies this far apart, in the mean over states of the sum of absolute differences, are much the same.
NEARBY = 0.5
# The iterations at which the real model confirms the best policy.
SPOT_CHECKS = frozenset(8**power for power in range(2, 8))

Outcome = TypeVar("Outcome")
Steps = Generator[Floats | int, Point, Outcome]


class Scored(Protocol):
    """What is read of an evaluated policy, wherever it was evaluated."""

    gap: float

    @property
    def policy(self) -> Floats: ...

    @property
    def value(self) -> float: ...


Kept = TypeVar("Kept", bound=Scored)


class BaseSearch(ABC, Generic[Kept]):
    """The books of a search, on the host or on a GPU: its latest policy, its best, and what to say of that.

    Attributes:
        work: The seconds spent so far, as `costs` models them.
        next_work: Likewise, what the method says that its next piece of work will take.
        failure: What ended the method, if something did.
        is_broken: Whether an exception has passed through the method, whose generator then cannot go on.
            The best policy still stands. An exception in the evaluation of a policy breaks nothing.
    """

    tolerance: float

    def __init__(self, model: MeanFieldModel, first: Kept) -> None:
        self.model, self.best, self.latest = model, first, first
        self._start_gap = first.gap
        self.iterations, self.work, self.next_work = 0, 0.0, 0.0
        self.exhausted, self.failure, self.is_broken = False, "", False

    @abstractmethod
    def advance(self) -> bool:
        """Do about a pass's work, and say whether that was an iteration."""

    def report(self) -> Report:
        return self.verdict(self.best)

    @property
    def finished(self) -> bool:
        return self.exhausted or self.best.gap <= self.tolerance

    def accept(self, point: Kept) -> None:
        self.latest = point
        # One assignment, so that an interrupt cannot leave a count without its best policy.
        self.best, self.iterations = self.better(self.best, point), self.iterations + 1

    def better(self, first: Kept, second: Kept) -> Kept:
        return second if second.gap < first.gap else first

    def record(self) -> dict[str, float]:
        return {"exploitability": self.latest.gap}

    def digits(self) -> tuple[float, float]:
        """The orders of magnitude by which the gap has fallen, and those by which it has to."""
        first, target = self._start_gap, self.tolerance
        if not 0 < target < first < math.inf:
            return 0.0, 0.0
        return math.log10(first / max(self.best.gap, target)), math.log10(first / target)

    def verdict(self, best: Kept) -> Report:
        """What the objective's own measure says of the best policy."""
        gap, policy = best.gap, TabularPolicy(best.policy, self.model.horizon)
        status = Status.STALLED if self.finished and not self.is_broken else Status.BUDGET
        if (other := self._score_by_other_rounding(best)) is not None:
            reason = (
                "No certificate: the flow is so sensitive that rounding decides the score. A change in the "
                f"policy's last digits moves its exploitability from {gap:.3g} to {other:.3g}. The dynamics "
                "are chaotic or discontinuous here; shorten the horizon, or smooth them."
            )
            return Report(policy, status, None, max(gap, other), self.details(best), reason)
        if gap <= self.tolerance:
            reason = f"Converged: the exploitability is {gap:.3g}, within the tolerance {self.tolerance:.3g}."
            return Report(policy, Status.CONVERGED, gap, None, self.details(best), reason)
        cause = f"The method ended early: {self.failure}" if self.failure else status.message
        reason = f"Not converged: the exploitability is {gap:.3g}, above {self.tolerance:.3g}. {cause}"
        return Report(policy, status, gap, None, self.details(best), reason)

    def details(self, point: Kept) -> dict[str, float]:
        return {"value": point.value, "exploitability": point.gap, "tolerance": self.tolerance}

    def _is_same_gap(self, gap: float, other: float) -> bool:
        return other == gap or abs(other - gap) <= SENSITIVE * max(min(other, gap), self.tolerance)

    @abstractmethod
    def _score_by_other_rounding(self, best: Kept) -> float | None:
        """The best policy's gap after a change in its last digits, if that is a different one."""


class Search(BaseSearch[Point]):
    """A search for a Nash equilibrium. One iteration evaluates one policy.

    Two shortcuts spare calls of the model's functions. Transitions that seem to ignore the density can be
    frozen, and an invariant density is sought near the last one. The real model confirms the best policy now
    and then, and before it is reported. If it disagrees, the search starts again without shortcuts.

    Attributes:
        model: The model that methods work on, which may be a frozen copy.
        continuous: The model whose grid is searched, if one was asked for. It has its say in the report.
    """

    continuous: GaussianModel | None = None

    def __init__(
        self,
        model: MeanFieldModel,
        method: Callable[["Search", Point], Steps[None]],
        start: PolicyLike,
        tolerance: float | None,
        seed: int,
    ) -> None:
        self.seed, self.is_warm = seed, start is not None
        first = Point.of(model, model.table(start)) if self.is_warm else _opening(model)
        super().__init__(model, first)
        self._uniform = None if self.is_warm else first
        self.tolerance = self.default_tolerance() if tolerance is None else tolerance
        self.costs = Costs(model, first.crowd)
        self._method, self._steps = method, method(self, first)
        self._real_model, self._allows_shortcuts = model, model.transitions.fixed is None
        self._confirmed = first if self._allows_shortcuts else None
        self._reply: Point | Exception | None = None
        self._pending: Floats | None = None
        self._memory = Recycler(model.policy_shape)

    @cached_property
    def scale(self) -> Scale:
        uniform, self._uniform = self._uniform, None
        return scale_of(self.model, uniform or _opening(self.model))

    def default_tolerance(self) -> float:
        if self.model.temperature:
            return self.scale.target(REGULARISED_TOLERANCE, resolution=0)
        return self.scale.target(RELATIVE_TOLERANCE)

    def without_penalties(self, first: Point) -> Steps[Point]:
        """The start, unless none was given and the uniform policy takes penalised actions."""
        if self.is_warm or self.scale.crowd is first.crowd:
            return first
        return (yield self.scale.crowd.policy)

    def freeze_constant_transitions(self, first: Point, second: Point) -> None:
        """Work on a copy with fixed transitions, if they are the same at two points."""
        if self._allows_shortcuts and first is not second:
            is_constant = first.crowd.rows.equals(second.crowd.rows)
            if is_constant and not np.array_equal(first.crowd.flow, second.crowd.flow):
                self.model = self.model.with_transitions_of(first.crowd)
                self.costs = Costs(self.model, first.crowd)

    def advance(self) -> bool:
        self.is_broken = True
        table = self.propose() if self._pending is None else self._pending
        is_iteration = isinstance(table, np.ndarray) and self._evaluate(table)
        if self._allows_shortcuts and (self.finished or (is_iteration and self.iterations in SPOT_CHECKS)):
            self._confirm()
        self.is_broken = False
        return is_iteration

    def _evaluate(self, table: Floats) -> bool:
        # Most interrupts, and most errors in the user's functions, come here. The policy waits meanwhile.
        self._pending, self.is_broken = table, False
        outcome: Point | Exception = self.latest
        if table is not self.latest.policy:
            self.latest.release()
            try:
                outcome = Point.of(self.model, table, self._density_guess(table), self._memory.empty())
            except FAILURES as error:
                outcome = error
        self.is_broken, self._pending = True, None
        if isinstance(outcome, Exception):
            self.reject(outcome)
            return False
        self.accept(outcome)
        return True

    def propose(self) -> Floats | int:
        """The next policy to evaluate, or the calls that the method has made without one."""
        try:
            # A method that overflows is found out by its results.
            with np.errstate(all="ignore"):
                proposal = resume(self._steps, self._reply)
        except StopIteration:
            proposal, self.exhausted = 0, True
        except FAILURES as error:
            proposal, self.exhausted, self.failure = 0, True, str(error)
        self._reply = self.latest
        self.next_work = proposal * self.costs.call if isinstance(proposal, int) else 0.0
        self.work += self.next_work if isinstance(proposal, int) else self.costs.evaluation
        return proposal

    def accept(self, point: Point) -> None:
        self._reply = point
        super().accept(point)

    def reject(self, error: Exception) -> None:
        self._reply = error

    def report(self) -> Report:
        """The best policy so far, with whatever the model has to say about its crowd."""
        best = self.confirmed_best()
        report = self.verdict(best)
        if self.continuous is None:
            caveats = self._real_model.caveats(best.crowd)
        else:
            caveats = self.continuous.caveats(best.crowd, (best.gap, self.scale.gap))
        status, message = report.status, report.message
        has_succeeded = status in (Status.CONVERGED, Status.ESTIMATED)
        if has_succeeded and any(caveat.blocks_convergence for caveat in caveats):
            status, message = Status.STALLED, "Not converged, although the tolerance is met."
        reason = " ".join([message, *(caveat.text for caveat in caveats)])
        details = report.details | {name: x for caveat in caveats for name, x in caveat.details.items()}
        policy = self.continuous.as_policy(report.policy) if self.continuous else report.policy
        return dataclasses.replace(report, policy=policy, status=status, details=details, reason=reason)

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def confirmed_best(self) -> Point:
        """The best policy, as the real model scores it."""
        is_approximate = self._seeks_nearby or self.model is not self._real_model
        if self._confirmed is None or self.best is self._confirmed or not is_approximate:
            return self.best
        try:
            return self.better(Point.of(self._real_model, self.best.policy), self._confirmed)
        except FAILURES:
            return self._confirmed

    @property
    def _seeks_nearby(self) -> bool:
        return self._allows_shortcuts and self.model.timeline.stationary and not self.model.transitions.fixed

    def _density_guess(self, table: Floats) -> Floats | None:
        """The last invariant density if the policy is much the same. Otherwise it may be in a wrong basin."""
        if not self._seeks_nearby:
            return None
        change = np.abs(table - self.latest.policy).sum(axis=-1).mean()
        return self.latest.crowd.flow[0] if change < NEARBY else self.model.initial

    def _confirm(self) -> None:
        claimed = self.best
        self.best = self._confirmed = real = self.confirmed_best()
        if real is claimed:
            return
        same_gap = math.isclose(real.gap, claimed.gap, rel_tol=0.01, abs_tol=0.01 * self.tolerance)
        if not (same_gap and np.allclose(real.crowd.flow, claimed.crowd.flow, rtol=0, atol=1e-6)):
            self.model, self.costs = self._real_model, Costs(self._real_model, real.crowd)
            self._allows_shortcuts, self.exhausted, self.failure, self.is_warm = False, False, "", True
            self._steps, self._reply, self.latest = self._method(self, real), None, real

    def _score_by_other_rounding(self, best: Point) -> float | None:
        model = self._real_model
        if model.transitions.fixed is not None:
            # Fixed transitions never amplify an error in the flow.
            if not model.reward.constant or model.reward.has_terminal:
                model.require_repeatable(best.crowd)
            return None
        try:
            other = model.crowd_of_table(jittered(best.policy)).exploitability()
        except UnsettledError:
            other = math.inf
        if self._is_same_gap(best.gap, other) or abs(other - best.gap) <= 10 * self.scale.target(0):
            return None
        model.require_repeatable(best.crowd)
        return other


def jittered(table: Floats) -> Floats:
    """A policy with other last digits."""
    return table * (1 + ROUNDING * np.resize(np.cos(np.arange(min(table.size, 65_537)) ** 2.0), table.shape))


def resume(steps: Steps[None], reply: Point | Exception | None) -> Floats | int:
    """Run a method to its next proposal, from its start or from the reply to its last one."""
    if reply is None:
        return next(steps)
    return steps.throw(reply) if isinstance(reply, Exception) else steps.send(reply)


def _opening(model: MeanFieldModel) -> Point:
    """The uniform policy or, in a stationary game where that never settles, a random one that does."""
    table = model.table(None)
    try:
        return Point.of(model, table)
    except UnsettledError:
        rng = np.random.default_rng(0)
        for sharpness in (1, 2, 4, 8, 16):
            weights = table * rng.random(table.shape) ** sharpness
            try:
                return Point.of(model, weights / weights.sum(axis=-1, keepdims=True))
            except UnsettledError:
                continue
        raise
