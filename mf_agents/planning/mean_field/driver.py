"""The one loop behind every planner: it evaluates policies, keeps the best and decides when to stop.

A method is a generator that yields a policy table and is sent that policy's `Point`.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mf_agents.core.results import Report, Status
from mf_envs.checks import Floats
from mf_envs.mean_field.crowd import Crowd
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.policies import TabularPolicy

RELATIVE_TOLERANCE = 1e-6
RESOLUTION = 1e-12
# Values this close, as a share of their size, are equal as far as float64 can tell.
ROUNDING = 1e-15


@dataclass(slots=True, eq=False)
class Point:
    """A policy after one forward and one backward pass."""

    crowd: Crowd
    q: Floats  # the policy's own Q-values
    gap: float

    @classmethod
    def of(cls, model: MeanFieldModel, table: Floats) -> "Point":
        crowd = model.crowd_of_table(table)
        q, gap = crowd.backward(table, crowd.flow, optimal=False)
        if not math.isfinite(gap):
            raise FloatingPointError("the values overflowed; scale the rewards or the step size down")
        return cls(crowd, q, gap)

    @property
    def policy(self) -> Floats:
        return self.crowd.policy


Outcome = TypeVar("Outcome")
Steps = Generator[Floats, Point, Outcome]


class Search:
    """A search for a Nash equilibrium. One iteration evaluates one policy."""

    def __init__(
        self,
        model: MeanFieldModel,
        method: Callable[[Any, Point], Steps[Any]],
        start: Any,
        tolerance: float | None,
        seed: int,
    ) -> None:
        self.model, self.seed = model, seed
        first = Point.of(model, model.table(start))
        if tolerance is None:
            tolerance = self.default_tolerance(first if start is None else Point.of(model, model.table(None)))
        self.tolerance = tolerance
        self.best = self.latest = first
        self.iterations = 0
        self.exhausted = False
        self._steps = method(self, first)

    @staticmethod
    def default_tolerance(uniform: Point) -> float:
        rounding = ROUNDING * float(np.abs(uniform.q[0]).max())
        return max(RELATIVE_TOLERANCE * uniform.gap, RESOLUTION * uniform.crowd.return_range(), rounding)

    @property
    def finished(self) -> bool:
        return self.exhausted or self.best.gap <= self.tolerance

    def advance(self) -> None:
        if (table := self.propose()) is not None:
            self.accept(Point.of(self.model, table))

    def propose(self) -> Floats | None:
        """The next policy to evaluate, or None if the method has run out."""
        try:
            return self._steps.send(self.latest) if self.iterations else next(self._steps)
        except StopIteration:
            self.exhausted = True
            return None

    def accept(self, point: Point) -> None:
        self.latest = point
        self.iterations += 1
        self.consider(point)

    def consider(self, point: Point) -> None:
        if point.gap < self.best.gap:
            self.best = point

    def record(self) -> dict[str, float]:
        return {"exploitability": self.latest.gap}

    def report(self) -> Report:
        gap = self.best.gap
        status = Status.STALLED if self.exhausted else Status.BUDGET
        reason = (
            f"Not converged: the exploitability is {gap:.3g}, above {self.tolerance:.3g}. {status.message}"
        )
        if gap <= self.tolerance:
            status, reason = Status.CONVERGED, ""
        return Report(TabularPolicy(self.best.policy), status, gap, None, self.details(), reason)

    def details(self) -> dict[str, float]:
        return {
            "value": self.best.crowd.value(),
            "exploitability": self.best.gap,
            "tolerance": self.tolerance,
        }

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)
