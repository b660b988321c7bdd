"""A sweep is data: envs × instances × agents × settings × seeds. This checks it and lists its runs."""

import itertools
import json
import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mf_agents.core.registry import AGENTS
from mf_agents.experiments.environments import full_id, short_name
from mf_agents.experiments.runs import Run
from mf_agents.experiments.sources import Sources, references
from mf_envs import checks
from mf_envs.storage import PathLike

MAX_RUNS = 100_000
MAX_POINTS = 1_000
DEFAULT_SEEDS = 5
DEFAULT_POINTS = 7

# An env's table may set any of these for itself.
SHARED_KEYS = ("agents", "episodes", "seeds", "instances", "points", "concept", "objective", "measures")
ENV_KEYS = ("id", "label", "settings", "grid", *SHARED_KEYS)
AGENT_KEYS = ("name", "label", "settings", "grid", "mode")
GOAL_SETTINGS = {"concept": ("nash", "cce", "ce"), "objective": ("nash", "social")}


class Labels(NamedTuple):
    env: str
    agent: str


@dataclass(frozen=True)
class Sweep:
    """The runs, the labels of each series of runs, and the user's code that they need."""

    runs: list[Run]
    labels: dict[str, Labels]
    sources: Sources


def load_sweep(sweep: PathLike | Mapping[str, Any]) -> Sweep:
    """From a TOML file, or from a dict of the same shape."""
    if isinstance(sweep, Mapping):
        return _expand(sweep, Sources([Path.cwd()]))
    path = Path(sweep)
    with _within(str(path)):
        try:
            data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError("a sweep file must be saved as UTF-8") from None
        return _expand(data, Sources([path.parent, Path.cwd()]))


def describe(settings: Mapping[str, Any]) -> str:
    """Settings as a label shows them."""
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def qualified(label: str, settings: Mapping[str, Any]) -> str:
    return f"{label} ({describe(settings)})" if settings else label


@dataclass(frozen=True)
class _Entry:
    """One table of `envs` or of `agents`."""

    name: str
    table: dict[str, Any]

    @property
    def size(self) -> int:
        return math.prod(len(values) for values in self.table["grid"].values())

    def variants(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The label and the settings of each point of the grid."""
        fixed, grid = self.table["settings"], self.table["grid"]
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            if "label" in self.table:
                yield qualified(self.table["label"], point), fixed | point
            else:
                yield qualified(short_name(self.name), fixed | point), fixed | point


@dataclass(frozen=True)
class _Block:
    """One env entry with all that is run on it."""

    env: _Entry
    agents: list[_Entry]
    instances: Sequence[int | None]
    seeds: Sequence[int]
    points: list[int]
    goal: str | None
    measures: dict[str, str]

    @property
    def size(self) -> int:
        agents = sum(agent.size for agent in self.agents)
        return self.env.size * agents * len(self.instances) * len(self.seeds)

    def runs(self, sources: Sources) -> Iterator[tuple[Run, Labels]]:
        env = self.env.name
        for (env_label, env_settings), agent in itertools.product(self.env.variants(), self.agents):
            for agent_label, settings in agent.variants():
                named = [env, agent.name, *self.measures.values(), *references([env_settings, settings])]
                common = {
                    "env": env,
                    "env_settings": env_settings,
                    "agent": agent.name,
                    "settings": settings,
                    "mode": agent.table.get("mode"),
                    "goal": _goal(settings) or self.goal,
                    "points": self.points,
                    "measures": self.measures,
                    "code": sources.code(named),
                }
                for instance, seed in itertools.product(self.instances, self.seeds):
                    yield Run(instance=instance, seed=seed, **common), Labels(env_label, agent_label)


def _expand(data: Mapping[str, Any], sources: Sources) -> Sweep:
    sweep = _table("sweep", json.loads(json.dumps(dict(data), default=_plain)), ("envs", *SHARED_KEYS))
    blocks = []
    for env in _entries("envs", sweep, "id", ENV_KEYS):
        with _within(short_name(env.name)):
            blocks.append(_block(env, sweep | env.table))
    _refuse_oversize(sum(block.size for block in blocks))
    runs: dict[str, Run] = {}
    labels: dict[str, Labels] = {}
    for block in blocks:
        for run, label in block.runs(sources):
            if runs.setdefault(run.key, run) is not run:
                raise ValueError(f"{label.agent} on {label.env} is listed twice with the seed {run.seed}")
            labels.setdefault(run.series, label)
    return Sweep(list(runs.values()), labels, sources)


def _block(env: _Entry, table: dict[str, Any]) -> _Block:
    if "episodes" not in table:
        raise ValueError("episodes is missing: give each run's budget, as in episodes = 10000")
    budget = checks.whole_number("episodes", checks.count("episodes", table["episodes"]))
    instances: Sequence[int | None] = [None]
    if "instances" in table:
        if "instance" in env.table["settings"] | env.table["grid"]:
            raise ValueError("instances and the setting instance are both given; keep one")
        instances = _numbers("instances", table["instances"])
    measures = _table("measures", table.get("measures", {}))
    for name, function in measures.items():
        if ":" not in _text(f"the measure {name}", function):
            raise ValueError(f'the measure {name} must be "module:function", got {function!r}')
    return _Block(
        env,
        _entries("agents", table, "name", AGENT_KEYS),
        instances,
        _numbers("seeds", table.get("seeds", DEFAULT_SEEDS)),
        _points(table.get("points", DEFAULT_POINTS), budget),
        _goal(env.table) or _goal(table),
        measures,
    )


def _entries(key: str, parent: dict[str, Any], name_key: str, keys: Sequence[str]) -> list[_Entry]:
    items = parent.get(key)
    if not isinstance(items, list) or not items:
        raise ValueError(f"{key} must list at least one name, or one [[{key}]] table; got {items!r}")
    entries = []
    for number, item in enumerate(items, 1):
        with _within(f"entry {number} of {key}"):
            table = _table(key, {name_key: item} if isinstance(item, str) else item, keys)
            name = _text(name_key, table.get(name_key))
            if key == "envs":
                name = full_id(name)
            elif ":" not in name:
                checks.one_of("agent", name, AGENTS)
            for text in ("label", "mode"):
                _text(text, table.get(text, name))
            settings, grid = (_table(part, table.get(part, {})) for part in ("settings", "grid"))
            for setting, values in grid.items():
                if not isinstance(values, list) or not values:
                    raise ValueError(f"the grid of {setting} must be a list of values, got {values!r}")
                if setting in settings:
                    raise ValueError(f"{setting} is in both settings and grid")
            entries.append(_Entry(name, table | {"settings": settings, "grid": grid}))
    return entries


def _goal(table: dict[str, Any]) -> str | None:
    named = [name for name in GOAL_SETTINGS if name in table]
    if len(named) > 1:
        raise ValueError("give concept (for Markov games) or objective (for mean-field games), not both")
    return checks.one_of(named[0], table[named[0]], GOAL_SETTINGS[named[0]]) if named else None


def _numbers(name: str, value: Any) -> Sequence[int]:
    """A count n stands for 0 … n-1."""
    if isinstance(value, list) and value:
        return [checks.whole_number(f"each of {name}", number, 0) for number in value]
    _refuse_oversize(checks.whole_number(name, value))
    return range(value)


def _points(value: Any, budget: int) -> list[int]:
    """A count stands for that many budgets, evenly spaced on a log scale over the last two decades."""
    count = len(value) if isinstance(value, list) else checks.whole_number("points", value)
    if count > MAX_POINTS:
        raise ValueError(f"a curve may have {MAX_POINTS:,} points, not {count:,}")
    if isinstance(value, list):
        points = [checks.whole_number("each of points", checks.count("each of points", n)) for n in value]
        if max(points, default=0) > budget:
            raise ValueError(f"the point {max(points):,} lies beyond the budget of {budget:,} episodes")
    else:
        points = [max(1, round(budget * share)) for share in np.geomspace(1, 0.01, count)]
    return sorted({*points, budget})


def _refuse_oversize(runs: int) -> None:
    if runs > MAX_RUNS:
        raise ValueError(f"this sweep has {runs:,} runs or more; the limit is {MAX_RUNS:,}. Split it.")


def _table(name: str, value: Any, keys: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a table, got {value!r}")
    for key in value if keys else ():
        checks.one_of("key", key, keys)
    return value


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be text, got {value!r}")
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, range):
        _refuse_oversize(len(value))
        return list(value)
    raise ValueError(
        f"a sweep holds text, numbers, lists and tables, not {value!r}. Name an agent or a model as "
        '"module:name", and an object among the settings as {"object": "module:name"}.'
    )


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
