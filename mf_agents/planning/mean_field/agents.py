"""The planners as agents, so that they can stand beside learners in a comparison."""

from typing import Any, ClassVar

from mf_agents.core.learner import Learner
from mf_agents.core.requests import Request
from mf_agents.core.results import Report
from mf_agents.core.specs import MeanFieldSpec
from mf_agents.planning.mean_field.search import Search
from mf_agents.planning.mean_field.solving import PlannerSettings, begin


class Planner(Learner):
    """Its state is only the number of iterations: a search is deterministic, so loading replays it."""

    method: ClassVar[str]
    Settings = PlannerSettings
    accepts = (MeanFieldSpec,)
    privileged = True
    ends_alone = True
    given = "the true model"
    state: int = 0

    def reveal(self, model: Any) -> None:
        self._model = model
        self._seed = int(self.rng.integers(2**63))
        self._search: Search | None = begin(model, self.method, self.settings, self._seed)

    def __getstate__(self) -> dict[str, Any]:
        # A running generator cannot be copied.
        return self.__dict__ | {"_search": None}

    def ask(self) -> Request | None:
        finished = self._caught_up().finished or self.state >= self.settings.last_iteration(self.method)
        return None if finished else Request()

    def tell(self, request: Request, reply: None) -> dict[str, Any]:
        self.state += 1
        return self._caught_up().record()

    def report(self) -> Report:
        return self._caught_up().report()

    def _caught_up(self) -> Search:
        if self._search is None:
            self._search = begin(self._model, self.method, self.settings, self._seed)
        while self._search.iterations < self.state and not self._search.exhausted:
            self._search.advance()
        return self._search


class Auto(Planner):
    method = "auto"


class FictitiousPlay(Planner):
    method = "fictitious-play"


class FixedPoint(Planner):
    method = "fixed-point"


class MirrorDescent(Planner):
    method = "mirror-descent"


class PriorDescent(Planner):
    method = "prior-descent"


class Proximal(Planner):
    method = "proximal"
