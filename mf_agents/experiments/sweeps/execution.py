"""Carrying out one run. This happens in a worker process, which does one run at a time."""

import dataclasses
import io
import json
import math
import platform
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from numbers import Real

import numpy as np

from mf_agents.core.agent import Agent
from mf_agents.core.learner import Result
from mf_agents.core.making import make
from mf_agents.core.messages.specs import GameSpec, MeanFieldSpec, Spec
from mf_agents.core.registry import AGENTS, learner_class
from mf_agents.core.samplers.choosing import Sampler, sampler_for
from mf_agents.core.samplers.wrappers import Env, innermost
from mf_agents.core.tools import process
from mf_agents.experiments.environments import make_env
from mf_agents.experiments.names import resolve, with_objects
from mf_agents.experiments.sweeps.clock import Clock
from mf_agents.experiments.sweeps.digests import OPTIONAL_PARTS, library_digest, package_versions
from mf_agents.experiments.sweeps.jobs import (
    Answer,
    Checked,
    Failure,
    Job,
    Progress,
    Refusal,
    Replay,
    score_scalars,
)
from mf_agents.experiments.sweeps.runs import (
    EXACT,
    GOAL_SETTINGS,
    Inputs,
    Point,
    Run,
    RunRecord,
    Settings,
    objects_in,
    score_name,
)
from mf_agents.experiments.sweeps.scores import Scorer
from mf_agents.experiments.sweeps.sources import FILE, file_input, isolated
from mf_envs import checks, storage
from mf_envs.mean_field.stationary.settling import UnsettledError
from mf_envs.policies import Policy

PROGRESS_SECONDS = 0.2
# A planner is scored each time that its iterations have grown by this factor. Bounds from sampled paths
# cost as much as fifty iterations, so they come more rarely.
TRACE_GROWTH, SAMPLED_TRACE_GROWTH = 1.25, 3
# A replay covers a run's first point, and any others that its agent reached within this CPU time.
REPLAY_SECONDS = 5
ENV = "the env with instance="
_SAMPLING = ("horizon", "mean_field")


def carry_out(job: Job, tell: Callable[[Progress], None]) -> Answer:
    """The job's answer, whatever the user's code does."""
    try:
        with isolated(job.run, job.snapshot) as files:
            if job.check is not None:
                return _check(job, files)
            if job.replay is not None:
                return _replay(job, job.replay)
            return _execute(job, files, tell)
    except (Exception, SystemExit) as error:
        return Failure(f"{type(error).__name__}: {error}", traceback.format_exc())


def _check(job: Job, files: Inputs) -> Checked | Refusal:
    run = job.run
    try:
        agent, scorer = _set_up(run)
        inputs = _inputs(job, scorer.sampler) | files
    except (ValueError, TypeError, OSError) as error:
        return Refusal(str(error))
    asked = {}
    for name in set(job.check or ()) - inputs.keys():
        if name.startswith(FILE):
            asked[name] = file_input(name)
        elif name.startswith(ENV):
            # An instance that this sweep does not use may be one that can no longer be built.
            with suppress(Exception):
                other = dataclasses.replace(run, instance=json.loads(name.removeprefix(ENV)))
                asked |= _behaviour(other, _built(other)[1])
    return Checked(scorer.goal, agent.given, inputs, asked, package_versions())


def _replay(job: Job, record: RunRecord) -> Replay:
    """This sees what no digest can, such as an environment variable or an installed package."""
    points = record.trace or record.curve
    recorded = _figures(points, record.measures)
    count = max(1, sum(point["seconds"] <= REPLAY_SECONDS for point in points))

    def repeated() -> dict[str, float]:
        if count == len(points):
            again = _execute(job, {}, lambda progress: None)
            return _figures(again.trace or again.curve, again.measures)
        training = _Training(job.run, *_set_up(job.run), lambda progress: None)
        if record.trace:
            return _figures(training.start_of_trace(count), {})
        return _figures([training.advance_to(budget) for budget in job.run.points[:count]], {})

    first = repeated()
    if not (differing := _differing(first, recorded)):
        return Replay.SAME
    return Replay.CHANGED if differing - _differing(first, repeated()) else Replay.UNREPEATABLE


def _figures(points: list[Point], measures: dict[str, float]) -> dict[str, float]:
    """Every number but the times."""
    figures = {
        f"{name} at point {n}": point[name]
        for n, point in enumerate(points)
        for name in point.keys() - {"seconds"}
    }
    return figures | measures


def _differing(figures: dict[str, float], others: dict[str, float]) -> set[str]:
    """Another processor may round differently, which is no change."""
    return {
        name
        for name, figure in figures.items()
        if name not in others or not np.isclose(figure, others[name], rtol=1e-9, atol=1e-14, equal_nan=True)
    }


def _execute(job: Job, files: Inputs, tell: Callable[[Progress], None]) -> RunRecord:
    run = job.run
    agent, scorer = _set_up(run)
    inputs = _inputs(job, scorer.sampler)
    training = _Training(run, agent, scorer, tell)
    with training.clock.sparing_compilation():
        curve = [training.advance_to(budget) for budget in run.points]
    result = agent.result()
    with training.clock.paused():
        measures = {
            name: checks.real_number(
                f"the measure {name}", resolve(function)(scorer.env, result.policy, run.seed)
            )
            for name, function in run.measures.items()
        }
        policy_file = _saved(result.policy) if job.keeps_policy else b""
    certified = result.certificate is not None and not agent.learner.privileged
    return RunRecord(
        run=run,
        goal=scorer.goal,
        status=str(result.status),
        message=result.message,
        given=agent.given,
        settings=json.loads(json.dumps(_fields(agent), default=_shown)),
        curve=curve,
        trace=[*training.trace, curve[-1]] if training.trace and not training.has_sampled else [],
        scoring=scorer.scoring,
        certificate=None if result.certificate is None else float(result.certificate),
        model_class=str(result.details.get("model_class", agent.given)) if certified else "",
        estimate=None if result.estimate is None else float(result.estimate),
        measures=measures,
        learner_seconds=curve[-1]["seconds"],
        scoring_seconds=training.clock.paused_seconds,
        versions={"python": platform.python_version()} | package_versions(),
        inputs=inputs | files,
        policy_file=policy_file,
    )


def _saved(policy: Policy) -> bytes:
    """A cluster's worker need not see the results folder."""
    storage.dump(file := io.BytesIO(), "policy", policy)
    return file.getvalue()


class _Training:
    """An agent that spends its budget point by point, with the CPU time of scoring kept off its clock."""

    def __init__(self, run: Run, agent: Agent, scorer: Scorer, tell: Callable[[Progress], None]) -> None:
        self._run, self._agent, self._scorer, self._tell = run, agent, scorer, tell
        self.trace: list[Point] = []
        self.clock = Clock()
        self._trace_growth = TRACE_GROWTH if scorer.scoring == EXACT else SAMPLED_TRACE_GROWTH
        self._allowed = 0
        self._scored: tuple[Result, Point] | None = None
        self._last_told = time.monotonic()

    @property
    def has_sampled(self) -> bool:
        return bool(self._agent.episodes or self._agent.queries)

    def advance_to(self, budget: int) -> Point:
        self._agent.advance(budget - self._allowed, callback=self._after_request)
        self._allowed = budget
        if budget < self._run.budget:
            return self._interim_point()
        self._agent.result()  # only the last answer is one that the learner would have had to give anyway
        return self._point(last=True)

    def start_of_trace(self, length: int) -> list[Point]:
        """Run a planner only until it has been scored so many times."""

        def goes_on(agent: Agent) -> bool:
            self._after_request(agent)
            return len(self.trace) < length

        self._agent.advance(self._run.points[0], callback=goes_on)
        return self.trace or [self._interim_point()]

    def _interim_point(self) -> Point:
        """An early policy of a stationary game may have no score, and the run is not lost for that."""
        try:
            return self._point(last=False)
        except UnsettledError:
            return self._spent() | {"exploitability": math.nan, "value": math.nan}

    def _point(self, last: bool) -> Point:
        spent = self._spent()
        with self.clock.paused():
            result = self._agent.result()
            # A Markov game's earlier points may be less precise than its last must be.
            rough = last and isinstance(self._agent.spec, GameSpec)
            if self._scored is None or self._scored[0] is not result or rough:
                self._scored = result, self._scorer.scores(result.policy, last)
                self._report(score_scalars(self._scored[1]))
        point = spent | {"iterations": result.iterations} | self._scored[1]
        latest = result.history[-1].get(score_name(self._scorer.goal)) if result.history else None
        return (
            point if self.has_sampled or not isinstance(latest, Real) else point | {"iterate": float(latest)}
        )

    def _spent(self) -> Point:
        agent = self._agent
        counts = {"episodes": agent.episodes, "queries": agent.queries, "iterations": agent.iterations}
        return {**counts, "seconds": self.clock.seconds}

    def _after_request(self, agent: Agent) -> None:
        last = self.trace[-1]["iterations"] if self.trace else 0
        if not self.has_sampled and agent.iterations > self._trace_growth * last:
            self.trace.append(self._interim_point())
        elif time.monotonic() - self._last_told > PROGRESS_SECONDS:
            self._last_told = time.monotonic()
            latest = agent.account.history[-1] if agent.account.history else {}
            self._report(
                {f"learner/{name}": float(value) for name, value in latest.items() if isinstance(value, Real)}
            )

    def _report(self, scalars: Point) -> None:
        agent = self._agent
        share = (agent.episodes + agent.queries / agent.spec.horizon) / self._run.budget
        self._tell(
            Progress(self._run.key, share, agent.episodes + agent.queries or agent.iterations, scalars)
        )


def _set_up(run: Run) -> tuple[Agent, Scorer]:
    process.seed(0)  # for what the user's modules draw as they are imported
    kind = learner_class(run.agent)
    for reference in run.references:
        resolve(reference)
    settings = {name: it for name, it in with_objects(run.settings).items() if name not in _SAMPLING}
    env, sampler = _built(run)
    spec, budget = sampler.spec, run.budget
    if kind.unit == "queries" and isinstance(spec, MeanFieldSpec) and sampler.model is not None:
        if (run.mode or run.env_settings.get("mode", "generative")) != "generative":
            raise ValueError(f'{run.agent} needs mode="generative": ask for that, or leave the mode out')
        env, sampler = _built(dataclasses.replace(run, mode="generative"))
        budget *= spec.horizon
    aim, goal = _goal(run, spec)
    if aim in [part.name for part in dataclasses.fields(learner_class(run.agent, settings, spec).Settings)]:
        settings = {aim: goal} | settings
    # A simulator has a state of its own, so the agent gets another copy than the one that scores it.
    own_copy = env if sampler.model is not None else _built(run)[0]
    process.seed(run.seed)  # so that an agent that draws from them scores the same on any worker
    agent = make(run.agent, own_copy, run.seed, budget, **_sampling(run, env), **settings)
    return agent, Scorer(env, sampler, goal, run)


def _built(run: Run) -> tuple[Env, Sampler]:
    """A new env, so that nothing cached by an earlier run reaches this one. It is alike for every seed."""
    process.seed(run.instance or 0)
    named = {"instance": run.instance, "mode": run.mode}
    env = make_env(run.env, run.env_settings | {name: it for name, it in named.items() if it is not None})
    return env, sampler_for(env, **_sampling(run, env))


def _sampling(run: Run, env: Env) -> Settings:
    """`make`'s horizon and mean_field, which an agent's settings may hold too."""
    chosen = {name: it for name, it in (run.options | run.settings).items() if name in _SAMPLING}
    return chosen if innermost(env) is not None else {"horizon": run.env_settings.get("horizon")} | chosen


def _goal(run: Run, spec: Spec) -> tuple[str, str]:
    """The name of the setting that holds a goal in this kind of game, and the run's goal."""
    if isinstance(spec, GameSpec):
        aim, family = "concept", "a Markov game"
        default = "nash" if spec.zero_sum or spec.n_players == 1 else "cce"
    else:
        aim, family = "objective", "a mean-field game"
        default = "social" if spec.mode == "control" else "nash"
    return aim, checks.one_of(f"{aim} for {family}", run.goal or default, GOAL_SETTINGS[aim])


def _inputs(job: Job, sampler: Sampler) -> Inputs:
    run, parts = job.run, list(OPTIONAL_PARTS)
    if set(run.references) <= {run.env} and sampler.model is not None:
        # Only the agent's own family is used. Its forms all lie in one package.
        parts = [part for part in parts if AGENTS[run.agent].learner.startswith(f"{part}.")]
    return {"the library": library_digest(*parts), "your code": job.snapshot.digest} | _behaviour(
        run, sampler
    )


def _behaviour(run: Run, sampler: Sampler) -> Inputs:
    """What the user's env does, which covers data that Python does not open itself, as in SQLite."""
    if ":" not in run.env and not any(objects_in(run.env_settings)):
        return {}
    return {ENV + json.dumps(run.instance): sampler.identity()}


def _fields(agent: Agent) -> Settings:
    settings = agent.learner.settings
    return {part.name: getattr(settings, part.name) for part in dataclasses.fields(settings)}


def _shown(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
