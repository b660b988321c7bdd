"""An equilibrium from a generative model, by eliminating models: Alg. 2 of Huang, Yardim and He."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_agents.core.learner import Learner
from mf_agents.core.requests import QueryCounts, QueryRequest
from mf_agents.core.results import Report
from mf_agents.core.specs import MeanFieldSpec
from mf_agents.mean_field.bridge_grid import GridBridge, GridSettings
from mf_agents.mean_field.bridge_median import MedianBridge
from mf_agents.mean_field.confidence import FiniteSet
from mf_agents.mean_field.fit_test import FitTest
from mf_agents.mean_field.reporting import report_of
from mf_agents.mean_field.task import FIT_SHARE, SET_SHARE, Batch, class_for, require_known_reward_along
from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.classes.tally import Tally
from mf_envs.storage import Storable

FIT_QUERIES_PER_STEP, MOST_FIT_QUERIES = 700, 8000
MAX_TRANSITION_ENTRIES = 2**25


@dataclass(frozen=True)
class BridgeSettings(GridSettings):
    """`ClassSettings`, the literal form's `GridSettings`, and:

    Attributes:
        fit_queries: The queries that the test of fit takes for itself. None is 700 H, up to 8,000;
            0 turns the test off.
    """

    fit_queries: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective != "nash":
            raise ValueError('bridge finds equilibria only; for objective="social" use omle')
        if self.fit_queries is not None:
            checks.whole_number("fit_queries", self.fit_queries, 0)


@dataclass
class BridgeState(Storable):
    survivors: FiniteSet
    fit: FitTest
    search: MedianBridge | GridBridge
    queries: int = 0  # without those of the test of fit
    rejected: bool = False


class Bridge(Learner):
    """Solve a model that most survivors agree with; where the truth differs from it, they fall."""

    Settings = BridgeSettings
    accepts = (MeanFieldSpec,)
    unit = "queries"
    ends_alone = True
    state: BridgeState

    def __init__(
        self, spec: MeanFieldSpec, settings: BridgeSettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        super().__init__(spec, settings, rng, budget)
        if spec.mode != "generative":
            raise ValueError(
                f'bridge queries a generative model: make the env with mode="generative", not "{spec.mode}"'
            )
        if spec.continuous:
            raise ValueError("bridge needs discrete states; use omle, or an env of model.discretize()")
        chosen = class_for(spec, settings)
        if not isinstance(chosen, FiniteClass):
            raise ValueError(
                "bridge needs a finite class that holds the truth: pass model_class=FiniteClass(models), "
                "or make a built-in env with n_models="
            )
        checks.refuse_oversize(
            "a bridge model",
            *spec.policy_shape,
            spec.n_states,
            limit=MAX_TRANSITION_ENTRIES,
            remedy="Use omle.",
        )
        self._class, self.given = chosen, f"{len(chosen):,} models, reward"
        fit_queries = settings.fit_queries
        if fit_queries is None:
            fit_queries = min(FIT_QUERIES_PER_STEP * spec.horizon, MOST_FIT_QUERIES)
        level, fit = SET_SHARE * settings.delta, FitTest(fit_queries, FIT_SHARE * settings.delta)
        search = GridBridge.of(chosen, settings, level) if settings.literal else MedianBridge()
        self.state = BridgeState(FiniteSet.whole(chosen, level, rng), fit, search)

    @property
    def iterations(self) -> int | None:  # type: ignore[override]
        """The literal form counts the paper's rounds."""
        return self.state.search.rounds if self.settings.literal else None

    def ask(self) -> QueryRequest | None:
        state, search = self.state, self.state.search
        if state.rejected:
            return None
        members = state.survivors.members(self._class)
        if isinstance(search, MedianBridge) and search.verdict is None:
            search.review(members, state.survivors.labels, 0, self.settings)
        room = math.inf if self.budget is None else self.budget - state.queries - state.fit.spent
        if self._testing():
            densities = search.densities if state.fit.own is None else state.fit.own.densities
            return _request(self._spread_evenly(int(min(state.fit.next_size(), room))), densities)
        if search.verdict is not None and search.verdict.settled:
            return None
        if isinstance(search, GridBridge):
            return _request(*search.next_queries(members, self.settings))
        return _request(search.next_queries(members, state.queries, room, self.rng), search.densities)

    def tell(self, request: QueryRequest, reply: QueryCounts) -> dict[str, Any] | None:
        state, search, survivors = self.state, self.state.search, self.state.survivors
        batch, testing = self._batch(request, reply), self._testing()
        state.queries += 0 if testing else request.queries
        if isinstance(search, MedianBridge):
            survivors.observe(self._class, batch)
        elif not testing:
            survivors.keep(search.eliminate(survivors.members(self._class), request, reply))
        members = survivors.members(self._class)
        if not survivors.size:
            state.rejected = True
        elif testing:
            state.rejected = state.fit.rejects_own(members, batch, request.queries)
        else:
            state.rejected = state.fit.rejects(members, batch)
        if isinstance(search, MedianBridge) and not state.rejected:
            search.review(members, survivors.labels, state.queries, self.settings)
        if search.verdict is not None and search.verdict.settled and not state.rejected:
            require_known_reward_along(self.spec, members, search.verdict.table)
        if testing and isinstance(search, GridBridge):
            return None
        phase = "fit" if testing else search.phase
        bound = None if search.verdict is None else search.verdict.bound
        return {"phase": phase, "bound": bound, "survivors": survivors.size}

    def report(self) -> Report:
        state = self.state
        details = {
            "rounds": state.search.rounds,
            "survivors": state.survivors.size,
            "confidence_set": state.survivors.labels.tolist(),
            "learning_queries": state.queries,
            "fit_queries": state.fit.spent,
        }
        search = state.search
        return report_of(self.spec, search.verdict, state.fit, state.rejected, search.covers_truth, details)

    def _testing(self) -> bool:
        state, verdict = self.state, self.state.search.verdict
        # A literal round alone takes far more queries than the test, so the test waits for the end.
        spent = 0 if self.settings.literal else state.queries
        return verdict is not None and state.fit.due(verdict.settled, spent)

    def _spread_evenly(self, queries: int) -> Ints:
        n_rows = math.prod(self.spec.policy_shape)
        each, extra = divmod(queries, n_rows)
        return (each + (self.rng.permutation(n_rows) < extra)).reshape(self.spec.policy_shape)

    def _batch(self, request: QueryRequest, reply: QueryCounts) -> Batch:
        points, next_states = np.nonzero(reply.counts)
        rows = request.states * self.spec.n_actions + request.actions
        tally = Tally(request.steps[points], rows[points], next_states, reply.counts[points, next_states])
        own = self.state.fit.own
        if self._testing():
            return Batch(tally, None, self.state.search.densities if own is None else own.densities)
        densities = np.zeros((self.spec.horizon, *request.densities.shape[1:]))
        densities[request.steps] = request.densities
        return Batch(tally, None, densities)


def _request(samples: Ints, densities: Floats | None) -> QueryRequest:
    """The request for `samples` (H, S, A) at each step's density."""
    assert densities is not None
    steps, states, actions = np.nonzero(samples)
    return QueryRequest(
        steps=steps, states=states, actions=actions, densities=densities[steps], samples=samples[samples > 0]
    )
