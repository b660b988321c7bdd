"""`bridge`: Alg. 2 of Huang, Yardim and He, with the survivors' coordinatewise median as the bridge model.

The median is continuous in the density, so it has an equilibrium and needs no grid. Wherever the truth
differs from it, half of the models behind it differ at least as much. `paper.py` has the printed form.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mf_agents.core.messages.requests import QueryCounts, QueryRequest
from mf_agents.core.settings import NonNegative, PositiveCount
from mf_agents.mean_field.theory.lipschitz import squared_hellinger
from mf_agents.mean_field.with_class import plans, probing
from mf_agents.mean_field.with_class.confidence import FiniteSet
from mf_agents.mean_field.with_class.learner import ClassLearner, ClassState
from mf_agents.mean_field.with_class.plans import MemberPlan
from mf_agents.mean_field.with_class.settings import BridgeSettings
from mf_agents.planning.mean_field.scale import scale_of
from mf_envs import masks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.numerics.simplex import project
from mf_envs.storage import Storable


@dataclass(frozen=True)
class PracticalBridgeSettings(BridgeSettings):
    """The tuning values of the default `bridge`.

    Attributes:
        largest_committee: The median is taken over this many of the likeliest survivors,
        committee_entries: or over as many as have this many transition probabilities in a step.
        first_batch: The queries of the first batches.
        batch_growth: Later batches are this share of all queries so far.
        focus: A row's share of the queries grows with this power of the models' disagreement on it.
    """

    largest_committee: PositiveCount = 15
    committee_entries: PositiveCount = 2**16
    first_batch: PositiveCount = 4
    batch_growth: NonNegative = 0.25
    focus: NonNegative = 4.0

    def committee_size(self, members: FiniteClass) -> int:
        _, n_states, n_actions = members.known.policy_shape
        room = max(1, self.committee_entries // (n_states**2 * n_actions))
        return min(len(members), self.largest_committee, room)


@dataclass(frozen=True, eq=False)
class SolvedBridge(Storable, tag="solved-bridge"):
    """The median of the members `committee`, with its equilibrium and that policy's gaps."""

    committee: Ints
    plan: MemberPlan
    densities: Floats  # along the equilibrium
    labels: Ints  # the survivors when it was solved, sorted
    gaps: Floats  # theirs
    epsilon: float
    queries: int  # spent by then

    def gaps_of(self, labels: Ints) -> Floats:
        return self.gaps[self.labels.searchsorted(labels)]


@dataclass
class BridgeState(ClassState, Storable, tag="bridge"):
    confidence: FiniteSet
    bridge: SolvedBridge | None = None
    rounds: int = 0


class Bridge(ClassLearner):
    """Solve a model that most survivors agree with; where the truth differs from it, they fall."""

    Settings = PracticalBridgeSettings
    settings: PracticalBridgeSettings
    unit = "queries"
    model_class: FiniteClass
    state: BridgeState

    def _first_state(self) -> BridgeState:
        survivors, fit, first = self._beginning()
        assert isinstance(survivors, FiniteSet)
        return BridgeState(survivors, fit, first)

    def ask(self) -> QueryRequest | None:
        state = self.state
        if state.rejected_by:
            return None
        bridge = state.bridge or self._review()
        if self._testing():
            return probing.fit_query_request(
                self._members(), state.fit, bridge.densities, self._queries_left(), self.rng
            )
        if state.answer.settled:
            return None
        wanted = max(self.settings.first_batch, self.settings.batch_growth * state.samples)
        size = int(min(wanted, self._queries_left()))
        samples = self.rng.multinomial(size, self._query_shares(bridge))
        return probing.query_request(samples.reshape(self.spec.policy_shape), bridge.densities)

    def tell(self, request: QueryRequest, reply: QueryCounts) -> dict[str, object]:
        state, testing = self.state, self._testing()
        assert state.bridge is not None
        densities = state.fit.densities(state.bridge.densities) if testing else state.bridge.densities
        batch = probing.query_batch(self.spec, request, reply, densities)
        state.confidence.observe(self.model_class, batch, self.rng)
        refutes = state.fit.add_own(batch, request.queries) if testing else state.fit.add_learners(batch)
        state.samples += 0 if testing else request.queries
        if refutes(self._members()):
            state.rejected_by = "transitions"
        else:
            self._review()
            state.fit.aim(self._members().take([0]), state.answer, self.settings)
        return self._record("fit" if testing else "learn")

    def _details(self) -> dict[str, int]:
        return {"rounds": self.state.rounds}

    def _testing(self) -> bool:
        return self.state.fit.due(self.state.answer.settled, self.state.samples)

    def _review(self) -> SolvedBridge:
        """Bring the answer up to date with the survivors, on a new bridge if the old one is spent."""
        state = self.state
        bridge = state.bridge or self._solve()
        while True:
            gaps = bridge.gaps_of(state.confidence.labels)
            self._adopt(plans.bounded_equilibrium(bridge.plan, gaps, bridge.epsilon))
            if state.answer.bound <= bridge.epsilon or not self._is_spent(bridge):
                break
            bridge = self._solve()
        state.bridge = bridge
        return bridge

    def _is_spent(self, bridge: SolvedBridge) -> bool:
        state, labels = self.state, self.state.confidence.labels
        if not bridge.plan.is_fine_enough(bridge.epsilon, state.answer.bound):
            return True
        if len(labels) == len(bridge.labels):
            return False
        halved = 2 * len(labels) <= len(bridge.labels) or np.isin(bridge.committee, labels).mean() <= 0.5
        return halved or state.samples >= 2 * bridge.queries or state.answer.stalled

    def _solve(self) -> SolvedBridge:
        state, members, labels = self.state, self._members(), self.state.confidence.labels
        committee = labels[: self.settings.committee_size(members)]
        median = median_model(self.model_class.take(committee))
        scale = scale_of(members.discrete(0))
        epsilon = self.settings.target(scale)
        tolerance = plans.planner_tolerance(epsilon, min(scale.gap, state.answer.bound))
        plan = plans.equilibrium(median, tolerance, state.answer.table, self.settings)
        densities, order = median.crowd_of_table(plan.table).densities, np.argsort(labels)
        gaps = members.exploitability(plan.table)[order]
        state.rounds += 1
        return SolvedBridge(committee, plan, densities, labels[order], gaps, epsilon, state.samples)

    def _query_shares(self, bridge: SolvedBridge) -> Floats:
        """(H*S*A,): half go where the worst survivor differs from the bridge, and half where most do."""
        members, committee = self._members(), self.model_class.take(bridge.committee)
        worst = int(bridge.gaps_of(self.state.confidence.labels).argmax())
        rivals = members.take([worst, *range(self.settings.committee_size(members))])
        distances = np.array(
            [
                squared_hellinger(rivals.step(h, mu).dense(), _median_rows(committee, h, mu))
                for h, mu in enumerate(bridge.densities)
            ]
        )
        legal = members.known.table(None).ravel() > 0
        disagreements = legal * np.array([distances[:, 0].ravel(), distances[:, 1:].mean(axis=1).ravel()])
        relative = disagreements / np.maximum(disagreements.max(axis=1, keepdims=True), 1e-300)
        return masks.restricted(relative**self.settings.focus, legal).mean(axis=0)


def median_model(members: FiniteClass) -> MeanFieldModel:
    """The model whose rows are the members' coordinatewise median, projected onto the simplex."""
    if len(members) == 1:
        return members.discrete(0)
    return members.family.with_transition(partial(_median_rows, members))


def _median_rows(members: FiniteClass, h: int, density: Floats) -> Floats:
    ordered, middle = np.sort(members.step(h, density).dense(), axis=0), (len(members) - 1) // 2
    return project((ordered[middle] + ordered[-1 - middle])[None] / 2)[0]
