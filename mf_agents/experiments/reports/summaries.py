"""From records to what tables and figures show: panels, each with series of runs to average."""

import functools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy import special

from mf_agents.experiments.sweeps.digests import digest
from mf_agents.experiments.sweeps.runs import EXACT, GOALS, Run, RunRecord, Settings, qualified, score_name
from mf_envs.checks import Floats

Item = TypeVar("Item")
Band = tuple[Floats, Floats, Floats]  # the mean, and the ends of its interval

OUTDATED = " (outdated)"
# What each status says of a run, after a count of runs.
OUTCOMES = {
    "converged": "converged",
    "estimated": "met the target by estimate",
    "budget": "ran out of budget",
    "stalled": "could not improve",
    "class_rejected": "rejected the model class",
    "failed": "failed",
}


@dataclass(frozen=True)
class Series:
    """One agent's runs on one env, which differ only in instance and seed."""

    label: str
    records: list[RunRecord]

    @property
    def run(self) -> Run:
        return self.records[0].run

    @functools.cached_property
    def finished(self) -> list[RunRecord]:
        return [record for record in self.records if not record.failed]

    @property
    def failures(self) -> str:
        """How many of its runs failed, in words, if any did."""
        failed = len(self.records) - len(self.finished)
        return f"{failed} of {len(self.records)} failed" if failed else ""

    @property
    def given(self) -> str:
        return "; ".join(dict.fromkeys(record.given for record in self.finished or self.records))

    @property
    def tuning(self) -> str | None:
        """The setting that tuning chose and the size of the search, in words."""
        if not (search := self.run.search):
            return None
        choice = ", ".join(f"{name}={value}" for name, value in search["choice"].items())
        return f"{choice}: the best of {search['size']} on {search['seeds']} tuning seeds"

    @property
    def outcomes(self) -> str:
        """How its runs ended, in words."""
        counts = Counter(map(_outcome, self.records))
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())

    @property
    def samples(self) -> bool:
        """Whether it spends episodes or queries, as planners and some reference policies do not."""
        return any(record.curve[-1]["episodes"] or record.curve[-1]["queries"] for record in self.finished)

    @functools.cached_property
    def curve(self) -> Band:
        """The score at each of the run's points."""
        name = score_name(self.finished[0].goal)
        band = self.band(lambda record: [point[name] for point in record.curve], name == "exploitability")
        if name != "exploitability" or "low" not in self.finished[0].curve[0]:
            return band
        # Estimates can all err the same way, which their spread would not show.
        ends = [[(point["low"], point["high"]) for point in record.curve] for record in self.finished]
        low, high = np.mean(ends, axis=0).T
        return band[0], np.fmin(band[1], low), np.fmax(band[2], high)

    def along(self, cost: str, best: bool = True) -> tuple[Floats, Band]:
        """The mean "iterations" or "seconds" at each point, and the score there. Format 1 gives NaN.

        Unless `best`, a planner's score is that of its latest iterate.
        """
        length = max(len(record.trace or record.curve) for record in self.finished)

        def column(name: str) -> Callable[[RunRecord], list[float]]:
            def figures(record: RunRecord) -> list[float]:
                # A run that ended early keeps its last point.
                points = record.trace or record.curve
                return [point.get(name, np.nan) for point in points + points[-1:] * (length - len(points))]

            return figures

        name = score_name(self.finished[0].goal)
        traced = any(record.trace for record in self.finished)
        shown = name if best else "iterate"
        if (
            not best
            and traced
            and not all(shown in record.trace[-1] for record in self.finished if record.trace)
        ):
            raise ValueError(
                f"the runs of {self.label} hold no exact scores of its iterates, as best=False needs"
            )
        scores = self.band(column(shown), name == "exploitability") if traced else self.curve
        return self.band(column(cost))[0], scores

    def band(self, figures: Callable[[RunRecord], Sequence[float]], gaps: bool = False) -> Band:
        """Seeds on one instance are not independent draws of the game, so the instances are the samples."""
        instances = grouped(self.finished, lambda record: record.run.instance)
        samples = [np.array([figures(record) for record in group], dtype=float) for group in instances]
        means = samples[0] if len(samples) == 1 else np.array([sample.mean(axis=0) for sample in samples])
        return mean_interval(means, gaps)

    def mean(self, figure: Callable[[RunRecord], float]) -> float:
        return statistics.fmean(figure(record) for record in self.finished)


@dataclass(frozen=True)
class Panel:
    """The series that can be ranked against each other: one env, one goal."""

    label: str
    goal: str
    series: list[Series]

    @functools.cached_property
    def scoring(self) -> str:
        """How its scores were had: "exact", "estimate", "lower bound" or "upper bound"."""
        return next((one.finished[0].scoring for one in self.series if one.finished), EXACT)

    @property
    def score(self) -> str:
        """The name of the score, marked if it is not exact."""
        return GOALS[self.goal] + ("" if self.scoring == EXACT else f" ({self.scoring})")

    @functools.cached_property
    def givens_differ(self) -> bool:
        return len({one.given for one in self.series if one.given}) > 1


def summarise(records: Iterable[RunRecord], outdated: Collection[str] = ()) -> list[Panel]:
    """A panel for each env and goal. The `outdated` series say so in their labels."""
    all_series = grouped(records, lambda record: record.run.series)
    envs = grouped(all_series, lambda series: (series[0].labels.env, digest(env_facts(series[0].run))))
    env_labels = distinct([env[0][0].labels.env for env in envs], [env_facts(env[0][0].run) for env in envs])
    panels = []
    for env_label, env in zip(env_labels, envs, strict=True):
        for rivals in grouped(env, lambda series: series[0].goal):
            runs = [series[0].run for series in rivals]
            labels = distinct([series[0].labels.agent for series in rivals], list(map(agent_facts, runs)))
            marks = [OUTDATED if run.series in outdated else "" for run in runs]
            labels = distinct(list(map(str.__add__, labels, marks)), [{"code": run.code} for run in runs])
            panels.append(Panel(env_label, rivals[0][0].goal, list(map(Series, labels, rivals))))
    return panels


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def env_facts(run: Run) -> Settings:
    return {"id": run.env} | run.env_settings | run.options


def agent_facts(run: Run) -> Settings:
    own = {"agent": run.agent, "episodes": run.budget, "points": run.points, "mode": run.mode}
    own |= {"searched": run.search.get("size")}
    return own | run.settings | {"goal": run.goal, "measures": list(run.measures.values())}


def distinct(labels: list[str], facts: list[Settings]) -> list[str]:
    """The labels, with what tells them apart added to those that are equal."""
    different = list(labels)
    for places in grouped(range(len(labels)), labels.__getitem__):
        if len(places) == 1:
            continue
        names = dict.fromkeys(name for place in places for name in facts[place])
        differing = [name for name in names if len({repr(facts[place].get(name)) for place in places}) > 1]
        if "episodes" in differing and "points" in differing:
            differing.remove("points")
        for place in places:
            shown = {name: facts[place][name] for name in differing if facts[place].get(name) is not None}
            different[place] = qualified(labels[place], shown)
    return different


def _outcome(record: RunRecord) -> str:
    if record.status == "converged" and record.model_class:
        return f"certified if the truth is in the class ({record.model_class})"
    return OUTCOMES.get(record.status, record.status)


# Confidence intervals for a mean over a handful of runs.

CONFIDENCE = 0.95


def mean_interval(samples: Floats, gaps: bool) -> tuple[Floats, Floats, Floats]:
    """The mean (P,) of independent samples (n, P), and the two ends of its 95% Student's t interval.

    For `gaps`, which are skewed and never negative, the interval is that of the mean's cube root (Wilson
    and Hilferty's transformation). One sample has no interval, nor has an infinite mean: the ends are NaN.
    """
    n = len(samples)
    if n == 1:
        return samples[0], np.full_like(samples[0], np.nan), np.full_like(samples[0], np.nan)
    # This is scipy.stats.t.ppf, whose import would add half a second to every report.
    quantile = special.stdtrit(n - 1, (1 + CONFIDENCE) / 2)
    with np.errstate(invalid="ignore"):
        # Rounding must not give equal samples a width.
        constant = np.ptp(samples, axis=0) == 0
        mean = np.where(constant, samples[0], samples.mean(axis=0))
        radius = np.where(constant, 0, quantile * samples.std(axis=0, ddof=1) / math.sqrt(n))
        # Scores from samples may be a little negative.
        if not gaps or (samples < 0).any():
            return mean, mean - radius, mean + radius
        step = radius / np.where(mean > 0, 3 * mean, 1)
        return mean, mean * np.maximum(1 - step, 0) ** 3, mean * (1 + step) ** 3
