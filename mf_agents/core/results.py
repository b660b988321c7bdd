"""What an agent has to show."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, TypeAlias

# A `Policy`. Which subclass depends on the agent, and callers use its own attributes, such as `table`.
AnyPolicy: TypeAlias = Any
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
