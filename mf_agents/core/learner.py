"""The interface that every algorithm implements, and what it has to show.

The loop, the budget and the env are outside it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar, TypeAlias

import numpy as np

from mf_agents.core.messages.requests import AnyPolicy, Request

# Named figures, each documented by the agent that gives it.
Record: TypeAlias = dict[str, Any]


class Status(StrEnum):
    """Why an agent stands where it does. Each compares equal to its text, and has a `message`."""

    CONVERGED = "converged"
    ESTIMATED = "estimated"
    BUDGET = "budget"
    STALLED = "stalled"
    CLASS_REJECTED = "class_rejected"

    @property
    def message(self) -> str:
        """What it means for the user, in a sentence or two."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The policy's gap is proven to be within the target.",
    Status.ESTIMATED: "The estimated gap is within the target, but this is not proven.",
    Status.BUDGET: "The budget ended before any target was reached. Give it more to go on.",
    Status.STALLED: "More budget will not help. Try another method or other settings.",
    Status.CLASS_REJECTED: "No model in the class fits the data. Use a wider class.",
}


@dataclass(frozen=True, eq=False)
class Report:
    """A learner's present answer.

    Attributes:
        policy: The policy that it would return now.
        status: Why it stands where it does.
        certificate: A proven upper bound on the policy's gap, or None. For a learner it holds at
            confidence 1 - delta, given that the class holds the truth.
        estimate: An unproven estimate of that gap, or None.
        details: Further figures, documented by each agent.
        reason: What to tell the user in place of the status's own message.
    """

    policy: AnyPolicy = field(repr=False)
    status: Status = Status.BUDGET
    certificate: float | None = None
    estimate: float | None = None
    details: Record = field(default_factory=dict)
    reason: str = ""

    @property
    def message(self) -> str:
        """The `reason`, or else the status's own message."""
        return self.reason or self.status.message


@dataclass(frozen=True, eq=False)
class Result(Report):
    """A `Report` with what it cost.

    Its `policy`, `status`, `certificate`, `estimate`, `details` and `reason` are as in a `Report`.

    Attributes:
        episodes: The episodes spent in all.
        queries: The queries spent in all.
        iterations: The iterations made in all.
        history: A record for each iteration that logged one.
    """

    episodes: int = 0
    queries: int = 0
    iterations: int = 0
    history: tuple[Record, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class NoSettings:
    pass


class Learner(ABC):
    """An algorithm that asks for data and is told the answers.

    All that changes lives in `state` (see `mf_envs.storage.write` for what it may hold) and all
    chance comes from `rng`; a checkpoint stores those two. A learner must survive `copy.deepcopy`:
    after Ctrl-C or an error, the agent rebuilds it from such a copy by repeating `ask` and `tell`.

    Args:
        spec: All that it knows in advance: a `MeanFieldSpec` or a `GameSpec`.
        settings: An instance of its `Settings`.
        rng: Its generator.
        budget: All that it will be allowed to spend, in its `unit`, if the user has said.
    """

    Settings: ClassVar[type] = NoSettings  # a dataclass; its fields are the keywords of `make`
    accepts: ClassVar[tuple[type, ...]] = ()  # the spec types that it can learn; empty means all
    unit: ClassVar[str] = "episodes"  # what `budget` counts: "episodes" or "queries"
    privileged: ClassVar[bool] = False  # a planner or reference policy, which is shown the truth
    ends_alone: ClassVar[bool] = False  # whether `learn()` needs no limit
    needs_horizon: ClassVar[bool] = False  # whether it cannot learn a stationary game
    needs_table: ClassVar[bool] = True  # whether it cannot learn a mean-field game too large for a table
    knows_masks: ClassVar[bool] = False  # whether its tables need no renormalising on the masks seen so far
    private: ClassVar[bool] = False  # whether its players act on their own views, where a game has those
    joins_views: ClassVar[bool] = False  # whether, where players share nothing, one policy reads all views
    restartable: ClassVar[bool] = False  # whether a call that was cut short may just be made again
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
    def tell(self, request: Any, reply: Any) -> Record | None:
        """Learn from a reply, and return a record for the history if there is one.

        Where a budget ends, `request` has fewer episodes than were asked for.
        """

    @abstractmethod
    def report(self) -> Report:
        """The present answer, at any time. It must change neither `state` nor `rng`."""

    @property
    def target_met(self) -> bool:
        """Whether a `learn()` with no limit should stop, though the learner could go on improving."""
        return False

    def snapshot(self) -> object:
        """What a checkpoint stores. A learner with objects that a file cannot hold gives their data here."""
        return self.state

    def restore(self, snapshot: Any) -> None:
        """Take what `snapshot` gave, in a new learner."""
        self.state = snapshot

    def watch(
        self, callback: Any, agent: object
    ) -> AbstractContextManager[Callable[..., bool | None] | None]:
        """What `learn` calls with the agent after each request, made from the user's `callback`."""
        return nullcontext(callback)

    def set_logger(self, logger: Any) -> None:
        """Take a Stable-Baselines3 logger."""
        raise TypeError("only the Stable-Baselines3 baselines take a logger; use learn(tensorboard_log=...)")
