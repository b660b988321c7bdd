"""One run as plain data, and the record that it leaves."""

import functools
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

# What a run aims at and is scored on: an equilibrium concept, or the population's best return.
GOALS = {"nash": "Exploitability", "cce": "CCE gap", "ce": "CE gap", "social": "Population return"}


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Run:
    """Everything that determines a result. Labels are not part of it.

    Attributes:
        env: A registered id, or the "module:name" of the user's model.
        instance: The env's `instance=`, if the sweep sets it.
        mode: The env mode for this agent alone.
        goal: One of `GOALS`, or None for the env's default.
        points: The budgets, in episodes, at which the policy is scored. The last is the whole budget.
        measures: "module:function" by column name; each is called on the final policy.
        code: Digests of this library's source and of the user's modules that the run names.
    """

    env: str
    env_settings: dict[str, Any]
    instance: int | None
    agent: str
    settings: dict[str, Any]
    mode: str | None
    goal: str | None
    seed: int
    points: list[int]
    measures: dict[str, str]
    code: str

    @property
    def budget(self) -> int:
        return self.points[-1]

    @functools.cached_property
    def key(self) -> str:
        return digest([self.series, self.instance, self.seed])

    @functools.cached_property
    def series(self) -> str:
        """The key shared by runs that differ only in instance and seed, and so may be averaged."""
        return digest(self.data() | {"instance": None, "seed": None})

    def data(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


@dataclass(frozen=True)
class Record:
    """What became of a run.

    Attributes:
        goal: What it was scored on.
        status: The agent's last status, or "failed".
        message: What that status means; for a failed run, the error.
        given: What the agent knew in advance.
        settings: Every setting of the agent, defaults included.
        curve: For each of `run.points`: episodes, queries, exploitability, standard_error, value.
        learner_seconds: CPU time of learning, sampling and the final answer.
        scoring_seconds: CPU time of the curve's earlier answers, all scores and the measures.
    """

    run: Run
    goal: str
    status: str
    message: str
    given: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    curve: list[dict[str, float]] = field(default_factory=list)
    certificate: float | None = None
    estimate: float | None = None
    measures: dict[str, float] = field(default_factory=dict)
    learner_seconds: float | None = None
    scoring_seconds: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    traceback: str = ""

    @property
    def failed(self) -> bool:
        return self.status == "failed"


def score_name(goal: str) -> str:
    """The entry of a curve's point that ranks runs with this goal."""
    return "value" if goal == "social" else "exploitability"
