"""The interface that every algorithm implements. The loop, the budget and the env are outside it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mf_agents.core.requests import Request
from mf_agents.core.results import Report


@dataclass(frozen=True)
class NoSettings:
    pass


class Learner(ABC):
    """An algorithm that asks for data and is told the answers.

    All that changes lives in `state` (see `mf_envs.storage.write` for what it may hold) and all
    chance comes from `rng`; a checkpoint stores those two. A learner must survive `copy.deepcopy`.
    """

    Settings: ClassVar[type] = NoSettings  # a dataclass; its fields are the keywords of `make`
    accepts: ClassVar[tuple[type, ...]] = ()  # the spec types that it can learn; empty means all
    unit: ClassVar[str] = "episodes"  # what `budget` counts: "episodes" or "queries"
    privileged: ClassVar[bool] = False  # a planner or reference policy, which is shown the truth
    ends_alone: ClassVar[bool] = False  # whether `learn()` needs no limit
    given: str = "sizes only"  # what it knows in advance, as tables print it
    iterations: int | None = None  # its own count, if an iteration is not one request
    state: Any = None

    def __init__(self, spec: Any, settings: Any, rng: np.random.Generator, budget: int | None) -> None:
        self.spec, self.settings, self.rng, self.budget = spec, settings, rng, budget

    def reveal(self, model: Any) -> None:  # noqa: B027
        """Called with the true model before anything else, on privileged learners only."""

    @abstractmethod
    def ask(self) -> Request | None:
        """The next request, or None when finished. It is not called again before `tell`."""

    @abstractmethod
    def tell(self, request: Any, reply: Any) -> dict[str, Any] | None:
        """Learn from a reply, and return a record for the history if there is one.

        Where a budget ends, `request` has fewer episodes than were asked for.
        """

    @abstractmethod
    def report(self) -> Report:
        """The present answer, at any time. It must change neither `state` nor `rng`."""
