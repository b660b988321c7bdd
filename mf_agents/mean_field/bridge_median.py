"""The practical bridge: the coordinatewise median of the survivors' transitions.

It is continuous in the density, so it has an equilibrium and needs no grid. Wherever the truth differs
from it, half of the models behind it differ at least as much.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mf_agents.mean_field.distances import squared_hellinger
from mf_agents.mean_field.selection import Plan, Verdict, equilibrium, nash_verdict, planner_tolerance
from mf_agents.mean_field.task import ClassSettings
from mf_envs import simplex
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.projection import project
from mf_envs.storage import Storable

# The median is taken over the likeliest survivors: this many, or as many as fit in these numbers.
LARGEST_COMMITTEE, COMMITTEE_ENTRIES = 15, 2**16
FIRST_BATCH, GROWTH = 4, 0.25
# A row's share of the queries grows with this power of the models' disagreement on it.
FOCUS = 4


def median_model(members: FiniteClass) -> MeanFieldModel:
    """The model whose rows are the members' coordinatewise median, projected onto the simplex."""
    if len(members) == 1:
        return members[0]
    n_states, middle = members.known.n_states, (len(members) - 1) // 2

    def transition(h: int, density: Floats) -> Floats:
        ordered = np.sort(members.step(h, density).dense(), axis=0)
        median = (ordered[middle] + ordered[-1 - middle]) / 2
        return project(median.reshape(n_states, -1, n_states))

    return members.family.with_transition(transition)


@dataclass
class MedianBridge(Storable):
    """The present bridge, its equilibrium, and that policy's gap in every survivor."""

    covers_truth: ClassVar[bool] = True
    phase: ClassVar[str] = "learn"

    rounds: int = 0
    verdict: Verdict | None = None
    plan: Plan | None = None
    densities: Floats | None = None  # along the bridge's equilibrium
    rows: Floats | None = None  # the bridge's transitions (H, S*A, S) there
    committee: Ints | None = None
    labels: Ints | None = None  # the survivors when it was solved, sorted
    gaps: Floats | None = None  # theirs
    solved_at: int = 0  # queries
    worst: int = 0  # a position among the present survivors

    def review(self, members: FiniteClass, labels: Ints, queries: int, settings: ClassSettings) -> None:
        """Bring the verdict up to date with the survivors, on a new bridge if the old one is spent."""
        if self.verdict is not None:
            self._judge(labels, self.verdict.epsilon)
        while self.verdict is None or (
            self.verdict.bound > self.verdict.epsilon and self._spent(labels, queries)
        ):
            self._solve(members, labels, settings)
            self.solved_at = queries

    def next_queries(self, members: FiniteClass, queries: int, room: float, rng: np.random.Generator) -> Ints:
        """Samples (H, S, A): half where the worst survivor differs from the bridge, half where most do."""
        assert self.densities is not None and self.rows is not None
        rivals = members.take([self.worst, *range(_committee_size(members))])
        distances = np.array(
            [
                squared_hellinger(rivals.step(h, mu).dense(), self.rows[h])
                for h, mu in enumerate(self.densities)
            ]
        )
        disagreements = np.array([distances[:, 0].ravel(), distances[:, 1:].mean(axis=1).ravel()])
        relative = disagreements / np.maximum(disagreements.max(axis=1, keepdims=True), 1e-300)
        shares = simplex.normalise(relative**FOCUS).mean(axis=0)
        size = int(min(max(FIRST_BATCH, GROWTH * queries), room))
        return rng.multinomial(size, shares).reshape(members.known.policy_shape)

    def _spent(self, labels: Ints, queries: int) -> bool:
        assert self.labels is not None and self.committee is not None and self.verdict is not None
        assert self.plan is not None
        if not self.plan.is_fine_enough(self.verdict.epsilon, self.verdict.bound):
            return True
        if len(labels) == len(self.labels):
            return False
        halved = 2 * len(labels) <= len(self.labels) or np.isin(self.committee, labels).mean() <= 0.5
        return halved or queries >= 2 * self.solved_at or self.verdict.stalled

    def _solve(self, members: FiniteClass, labels: Ints, settings: ClassSettings) -> None:
        size = _committee_size(members)
        bridge, likeliest = median_model(members.take(slice(size))), members[0]
        uniform_gap = likeliest.crowd(None).exploitability()
        epsilon = settings.target(likeliest, uniform_gap)
        bound = uniform_gap if self.verdict is None else self.verdict.bound
        start = None if self.plan is None else self.plan.table
        self.plan = equilibrium(bridge, planner_tolerance(epsilon, bound), start, settings)
        self.densities = bridge.crowd_of_table(self.plan.table).densities
        self.rows = np.array([bridge.transition(h, mu) for h, mu in enumerate(self.densities)]).reshape(
            bridge.horizon, -1, bridge.n_states
        )
        order = np.argsort(labels)
        self.committee, self.labels = labels[:size], labels[order]
        self.gaps = members.exploitability(self.plan.table)[order]
        self.rounds += 1
        self._judge(labels, epsilon)

    def _judge(self, labels: Ints, epsilon: float) -> None:
        assert self.labels is not None and self.gaps is not None and self.plan is not None
        gaps = self.gaps[self.labels.searchsorted(labels)]
        self.verdict, self.worst = nash_verdict(self.plan, gaps, epsilon), int(gaps.argmax())


def _committee_size(members: FiniteClass) -> int:
    _, n_states, n_actions = members.known.policy_shape
    return min(len(members), LARGEST_COMMITTEE, max(1, COMMITTEE_ENTRIES // (n_states**2 * n_actions)))
