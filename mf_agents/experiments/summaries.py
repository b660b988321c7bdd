"""From records to what tables and figures show: panels, each with series of runs to average."""

import functools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mf_agents.experiments.folder import Results
from mf_agents.experiments.intervals import mean_interval
from mf_agents.experiments.runs import Record, Run, digest, score_name
from mf_agents.experiments.sweeps import qualified
from mf_envs.checks import Floats

Item = TypeVar("Item")
Band = tuple[Floats, Floats, Floats]  # the mean, and the ends of its interval


@dataclass(frozen=True)
class Series:
    """One agent's runs on one env, which differ only in instance and seed."""

    label: str
    records: list[Record]

    @property
    def run(self) -> Run:
        return self.records[0].run

    @functools.cached_property
    def finished(self) -> list[Record]:
        return [record for record in self.records if not record.failed]

    @property
    def given(self) -> str:
        return "; ".join(dict.fromkeys(record.given for record in self.finished or self.records))

    @property
    def statuses(self) -> str:
        counts = Counter(record.status for record in self.records)
        return ", ".join(f"{count} {status}" for status, count in counts.most_common())

    @functools.cached_property
    def curve(self) -> Band:
        """The score at each of the run's points."""
        name = score_name(self.finished[0].goal)
        return self.band(lambda record: [point[name] for point in record.curve], name == "exploitability")

    def band(self, figures: Callable[[Record], Sequence[float]], gaps: bool = False) -> Band:
        """Seeds on one instance are not independent draws of the game, so instances are what is resampled."""
        instances = grouped(self.finished, lambda record: record.run.instance)
        samples = [np.array([figures(record) for record in group], dtype=float) for group in instances]
        means = samples[0] if len(samples) == 1 else np.array([sample.mean(axis=0) for sample in samples])
        return mean_interval(means, gaps)

    def mean(self, figure: Callable[[Record], Any]) -> float:
        return statistics.fmean(figure(record) for record in self.finished)


@dataclass(frozen=True)
class Panel:
    """The series that can be ranked against each other: one env, one goal."""

    label: str
    goal: str
    series: list[Series]


def summarise(results: Results) -> list[Panel]:
    all_series = grouped(results.records, lambda record: record.run.series)
    envs = grouped(
        all_series,
        lambda series: (results.labels_of(series[0].run).env, digest(_env_facts(series[0].run))),
    )
    env_labels = _distinct(
        [results.labels_of(env[0][0].run).env for env in envs], [_env_facts(env[0][0].run) for env in envs]
    )
    panels = []
    for env_label, env in zip(env_labels, envs, strict=True):
        for rivals in grouped(env, lambda series: series[0].goal):
            runs = [series[0].run for series in rivals]
            labels = _distinct([results.labels_of(run).agent for run in runs], list(map(_agent_facts, runs)))
            panels.append(Panel(env_label, rivals[0][0].goal, list(map(Series, labels, rivals))))
    return panels


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _env_facts(run: Run) -> dict[str, Any]:
    return {"id": run.env} | run.env_settings


def _agent_facts(run: Run) -> dict[str, Any]:
    own = {"agent": run.agent, "episodes": run.budget, "points": run.points, "mode": run.mode}
    return own | run.settings | {"goal": run.goal, "measures": list(run.measures.values()), "code": run.code}


def _distinct(labels: list[str], facts: list[dict[str, Any]]) -> list[str]:
    """The labels, with what tells them apart added to those that are equal."""
    distinct = list(labels)
    for places in grouped(range(len(labels)), labels.__getitem__):
        if len(places) == 1:
            continue
        names = dict.fromkeys(name for place in places for name in facts[place])
        differing = [name for name in names if len({repr(facts[place].get(name)) for place in places}) > 1]
        if "episodes" in differing:
            differing.remove("points")
        for place in places:
            shown = {name: facts[place][name] for name in differing if facts[place].get(name) is not None}
            distinct[place] = qualified(labels[place], shown)
    return distinct
