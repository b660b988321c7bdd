"""Carrying out one run. This happens in a worker process, which does one run at a time."""

import dataclasses
import functools
import importlib.metadata
import json
import platform
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import mf_envs
from mf_agents.core.agent import Agent
from mf_agents.core.registry import learner_class, make
from mf_agents.core.results import Result
from mf_agents.experiments.environments import default_goal, is_game, make_env, resolve, with_objects
from mf_agents.experiments.runs import Run
from mf_agents.experiments.sweeps import GOAL_SETTINGS
from mf_envs import checks

PACKAGES = (
    "mean-field-rl",
    "numpy",
    "scipy",
    "numba",
    "torch",
    "stable-baselines3",
    "gymnasium",
    "pettingzoo",
)


def check(run: Run, progress: Callable[[float], None]) -> dict[str, Any]:
    """Build the env and the agent without learning, and say what is wrong with the run, if anything."""
    try:
        for function in run.measures.values():
            resolve(function)
        _, agent, goal = _set_up(run)
    except (ValueError, TypeError) as error:
        return {"refusal": str(error)}
    return {"goal": goal, "given": agent.learner.given}


def execute(run: Run, progress: Callable[[float], None]) -> dict[str, Any]:
    """The fields of the run's `Record`. `progress` is told the share of the budget that is spent."""
    env, agent, goal = _set_up(run)
    model, horizon = env.unwrapped.model, agent.spec.horizon
    learning, scoring = _Clock(), _Clock()
    curve: list[dict[str, float]] = []
    scored: Result | None = None

    def tell_progress(agent: Agent) -> None:
        progress((agent.episodes + agent.queries / horizon) / run.budget)

    for previous, point in zip([0, *run.points], run.points, strict=False):
        with learning:
            agent.advance(point - previous, callback=tell_progress)
        # Only the last answer is one that the learner would have had to give anyway.
        with learning if point == run.budget else scoring:
            result = agent.result()
        with scoring:
            spent = {"episodes": result.episodes, "queries": result.queries}
            curve.append(curve[-1] if result is scored else spent | _scores(model, result.policy, goal))
        scored = result
    with scoring:
        measures = {
            name: checks.real_number(f"the measure {name}", resolve(function)(env, result.policy, run.seed))
            for name, function in run.measures.items()
        }
    return {
        "goal": goal,
        "status": str(result.status),
        "message": result.message,
        "given": agent.learner.given,
        "settings": json.loads(json.dumps(_fields(agent.learner.settings), default=_shown)),
        "curve": curve,
        "certificate": None if result.certificate is None else float(result.certificate),
        "estimate": None if result.estimate is None else float(result.estimate),
        "measures": measures,
        "learner_seconds": learning.seconds,
        "scoring_seconds": scoring.seconds,
        "versions": _versions(),
    }


def _set_up(run: Run) -> tuple[Any, Agent, str]:
    kind = learner_class(run.agent)
    settings = with_objects(run.settings)
    _seed_globals(run.seed)
    # The env is built afresh, so that nothing cached by an earlier run can reach this one.
    env_settings = run.env_settings | ({} if run.instance is None else {"instance": run.instance})
    env_settings |= {} if run.mode is None else {"mode": run.mode}
    env = make_env(run.env, env_settings)
    model, budget = env.unwrapped.model, run.budget
    if kind.unit == "queries" and not is_game(model):
        if env_settings.setdefault("mode", "generative") != "generative":
            raise ValueError(f'{run.agent} needs mode="generative": ask for that, or leave the mode out')
        env, budget = make_env(run.env, env_settings), budget * model.horizon
    goal = run.goal or default_goal(env)
    aim, family = ("concept", "a Markov game") if is_game(model) else ("objective", "a mean-field game")
    checks.one_of(f"{aim} for {family}", goal, GOAL_SETTINGS[aim])
    if aim in [part.name for part in dataclasses.fields(kind.Settings)]:
        settings = {aim: goal} | settings
    return env, make(run.agent, env, run.seed, budget, **settings), goal


def _scores(model: Any, policy: Any, goal: str) -> dict[str, float]:
    if is_game(model):
        from mf_envs.markov_games.evaluation import evaluate

        evaluation = evaluate(model, policy, goal)
        # A CCE gain can be negative, and must not make up for another run's gap in a mean.
        gap, error, value = (
            max(evaluation.exploitability, 0),
            evaluation.standard_error,
            evaluation.returns[0],
        )
    else:
        gap, error, value = mf_envs.exploitability(model, policy), 0, mf_envs.value(model, policy)
    figures = {"exploitability": gap, "standard_error": error, "value": value}
    return {name: checks.real_number(f"the policy's {name}", figure) for name, figure in figures.items()}


def _seed_globals(seed: int) -> None:
    """A user's agent that draws from the global generators still scores the same on any worker."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed % 2**32)


def _fields(settings: Any) -> dict[str, Any]:
    return {part.name: getattr(settings, part.name) for part in dataclasses.fields(settings)}


def _shown(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


@functools.cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {
        name: importlib.metadata.version(name) for name in PACKAGES
    }


class _Clock:
    """Adds up the CPU time of its `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._started = time.process_time()

    def __exit__(self, *error: object) -> None:
        self.seconds += time.process_time() - self._started
