"""The messages between a sweep and its workers."""

from dataclasses import dataclass
from typing import NamedTuple

from mf_agents.experiments.sweeps.runs import Inputs, Point, Run, RunRecord
from mf_agents.experiments.sweeps.sources import Snapshot


@dataclass(frozen=True)
class Job:
    """Do a run, or with `check` only build it and give the present digests of those inputs."""

    run: Run
    snapshot: Snapshot
    time_limit: float | None
    check: tuple[str, ...] | None = None


class Progress(NamedTuple):
    """News from a run under way: the share of its budget that is spent, and figures to log at `step`."""

    key: str
    share: float
    step: int
    scalars: dict[str, float]


class Checked(NamedTuple):
    """A run could be built. It has this goal, its agent is given this, and these are its inputs so far."""

    goal: str
    given: str
    inputs: Inputs
    asked: Inputs


class Refusal(NamedTuple):
    """A run cannot be built as it is written."""

    message: str


class Failure(NamedTuple):
    """A run raised an exception, or its process ended."""

    message: str
    traceback: str = ""


Answer = RunRecord | Checked | Refusal | Failure


def score_scalars(point: Point) -> dict[str, float]:
    """A point's scores, under the names that `learn` gives them in TensorBoard."""
    return {
        f"score/{name}": point[name] for name in ("exploitability", "value", "low", "high") if name in point
    }
