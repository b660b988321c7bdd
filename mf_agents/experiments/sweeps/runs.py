"""One run as plain data, and the record that it leaves."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mf_agents.experiments.labels import plain
from mf_agents.experiments.sweeps.digests import digest

# What a run aims at and is scored on: an equilibrium concept, or the population's best return.
GOALS = {"nash": "Exploitability", "cce": "CCE gap", "ce": "CE gap", "social": "Population return"}
GOAL_SETTINGS = {"concept": ("nash", "cce", "ce"), "objective": ("nash", "social")}
EXACT, ESTIMATE, LOWER_BOUND, UPPER_BOUND = "exact", "estimate", "lower bound", "upper bound"
# Stands for the digest of an input that did not stay the same throughout a run.
CHANGED = "changed"

Settings = dict[str, Any]
Inputs = dict[str, str]  # a digest of each thing that a run depended on, by a name that messages can show
Point = dict[str, int | float]


class Labels(NamedTuple):
    env: str
    agent: str

    def __str__(self) -> str:
        return f"{plain(self.agent)} on {plain(self.env)}"


@dataclass(frozen=True)
class Run:
    """Everything that determines a result. Labels are not part of it.

    Attributes:
        env: A registered id, or the "module:name" of the user's model or simulator.
        instance: The env's `instance=`, if the sweep sets it.
        mode: The env mode for this agent alone.
        goal: One of `GOALS`, or None for the env's default.
        points: The budgets, in episodes, at which the policy is scored. The last is the whole budget.
        measures: "module:function" by column name; each is called on the final policy.
        code: Names the state of the code and data that the run used. It is empty until a sweep assigns it.
        options: Those of `horizon`, `mean_field` and `score_episodes` that the sweep sets.
        search: If tuning chose its settings: that "choice", the grid's "size" and the number of "seeds".
    """

    env: str
    env_settings: Settings
    instance: int | None
    agent: str
    settings: Settings
    mode: str | None
    goal: str | None
    seed: int
    points: list[int]
    measures: dict[str, str]
    code: str = ""
    options: Settings = field(default_factory=dict)
    search: Settings = field(default_factory=dict)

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

    @functools.cached_property
    def setup(self) -> str:
        """The key shared by series that differ only in the state of the code and data."""
        return digest(self.data() | {"instance": None, "seed": None, "code": ""})

    @property
    def references(self) -> tuple[str, ...]:
        """Every "module:name" that the run holds."""
        named = [
            self.env,
            self.agent,
            *self.measures.values(),
            *objects_in([self.env_settings, self.settings]),
        ]
        return tuple(sorted({name for name in named if ":" in name}))

    def data(self) -> Settings:
        # Without options or a search, a run has the keys that it had in format version 1.
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value for name, value in values.items() if value or name not in ("options", "search")}


@dataclass(frozen=True)
class RunRecord:
    """What became of a run. The defaults are also what a record of format version 1 stands for.

    Attributes:
        goal: What it was scored on.
        status: The agent's last status, or "failed".
        message: What that status means; for a failed run, the error.
        given: What the agent knew in advance.
        settings: Every setting of the agent, defaults included.
        curve: For each of `run.points`: episodes, queries, iterations, seconds, exploitability,
            standard_error and value. A figure that cannot be had is left out.
        trace: The same for a planner, which spends no episodes, at iterations spread on a log scale.
            Its answer is its best policy so far, so each point also has the score of its latest "iterate".
        scoring: How the scores were had: "exact", "estimate", "lower bound" or "upper bound".
        model_class: The class that a learner's certificate rests on.
        learner_seconds: CPU time of learning, sampling and the final answer.
        scoring_seconds: CPU time of the curve's earlier answers, all scores, the measures and compiling.
        inputs: Digests of the library, the user's modules, the files that were read and the model.
        labels: The names of its env and agent in tables and figures.
        policy_file: The saved final policy, only on its way from a worker to the folder.
    """

    run: Run
    goal: str
    status: str
    message: str
    given: str = ""
    settings: Settings = field(default_factory=dict)
    curve: list[Point] = field(default_factory=list)
    trace: list[Point] = field(default_factory=list)
    scoring: str = EXACT
    certificate: float | None = None
    model_class: str = ""
    estimate: float | None = None
    measures: dict[str, float] = field(default_factory=dict)
    learner_seconds: float | None = None
    scoring_seconds: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    inputs: Inputs = field(default_factory=dict)
    labels: Labels = Labels("", "")  # noqa: RUF009
    traceback: str = ""
    policy_file: bytes = field(default=b"", repr=False)

    @property
    def failed(self) -> bool:
        return self.status == "failed"


def score_name(goal: str) -> str:
    """The entry of a curve's point that ranks runs with this goal."""
    return "value" if goal == "social" else "exploitability"


def qualified(label: str, settings: Mapping[str, object]) -> str:
    """A label with the settings that tell it from others."""
    shown = ", ".join(f"{name}={value}" for name, value in settings.items())
    return f"{label} ({shown})" if settings else label


def objects_in(settings: object) -> Iterator[str]:
    """Every "module:name" that some settings hold as {object = "module:name"}."""
    match settings:
        case {"object": str(reference), **others} if not others:
            yield reference
        case dict():
            yield from objects_in(list(settings.values()))
        case list():
            for value in settings:
                yield from objects_in(value)
