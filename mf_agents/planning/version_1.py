"""A planner's checkpoint of format version 1, which holds a count of iterations and no policy.

The policy is found again by the search of that release, kept here for the purpose. Its central path is
not kept, and a social optimum is replayed by today's climb. Where the replay falls short of the best score
in the file's history, today's planner goes on from there until it has reached that score.
"""

import dataclasses
import itertools
import math

import numpy as np

from mf_agents.core.agent import Agent
from mf_agents.planning.mean_field import anderson, classic, kernels
from mf_agents.planning.mean_field.agents import Planner, PlannerResult
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Search, Steps
from mf_agents.planning.mean_field.solving import begin
from mf_envs import simplex
from mf_envs.checks import Floats
from mf_envs.mean_field.projection import project

CLASSES: dict[str, type] = {}


def restore(agent: Agent, iterations: int) -> None:
    planner = agent.learner
    assert isinstance(planner, Planner)
    model, settings = planner.model.discretize(), planner.settings
    # An explicit start keeps any penalised actions, as that release did.
    settings = dataclasses.replace(settings, start=model.table(settings.start))
    if planner.method == "auto" and settings.objective == "nash":
        search = Search(model, _released_auto, settings.start, settings.tolerance, planner.seed)
    else:
        search = begin(model, planner.method, settings, planner.seed)
    # The iteration in which a social search found that it had ended repeats the record before it.
    last_values = [record.get("value") for record in agent.account.history[-2:]]
    had_ended = settings.objective == "social" and len(last_values) == 2 and last_values[0] == last_values[1]
    while (had_ended or search.iterations < iterations) and not search.exhausted:
        search.advance()

    sign, score = (1, "exploitability") if settings.objective == "nash" else (-1, "value")
    recorded = min((sign * record[score] for record in agent.account.history), default=math.inf)
    allowed = recorded + 1e-3 * abs(recorded) * (sign > 0) + search.tolerance * 1e-2
    if sign * search.details(search.best)[score] > allowed:
        search = begin(
            model,
            "auto",
            dataclasses.replace(settings, start=search.best.policy, step_size=None),
            planner.seed,
        )
        while sign * search.details(search.best)[score] > allowed and not search.finished:
            search.advance()
    planner.restore(PlannerResult.of(search.report(), iterations))


class _Turns:
    def __init__(self, steps: Steps[None], start: Point) -> None:
        self.best, self._steps = start, steps
        self._latest: Point | None = None

    def run(self, patience: float) -> Steps[None]:
        mark, waited = self.best.gap, 0
        for passes in itertools.count():
            if waited >= max(patience, passes / 2):
                return
            self._latest = point = yield self._steps.send(self._latest) if self._latest else next(self._steps)
            self.best = min(self.best, point, key=lambda candidate: candidate.gap)
            mark, waited = (point.gap, 0) if point.gap < mark / 2 else (mark, waited + 1)


def _released_auto(search: Search, start: Point) -> Steps[None]:
    yield start.best_response()
    horizon, n_states, _ = start.policy.shape
    spread = float(np.vdot(start.crowd.present, np.ptp(start.q, axis=-1)))
    first_step = 0.3 * horizon / max(spread, 0.02 * _return_range(start))
    step_sizes = np.full((horizon, n_states, 1), 3 * first_step)
    main = _Turns(_ascend(start, step_sizes), start)
    damped = _Turns(classic.fixed_point(search, start), start)
    patience = max(20.0, 5.0 * horizon)
    yield from main.run(patience)
    rng, fruitless, record = search.rng(), 0, math.inf
    while fruitless < 20:
        before, guessed_step = main.best.gap, first_step * 10 ** rng.uniform(-1.5, 0.5)
        found = yield from _finish(main.best, guessed_step if fruitless % 2 else first_step / 2, patience)
        if found.gap < main.best.gap / 2:
            main = _Turns(_ascend(found, step_sizes), found)
        yield from main.run(patience)
        if main.best.gap > 0.7 * before:
            yield from damped.run(patience)
            fresh = yield rng.dirichlet(np.ones(start.policy.shape[2]), (horizon, n_states))
            restart = _Turns(_ascend(fresh, np.full(step_sizes.shape, 3 * first_step)), fresh)
            yield from restart.run(patience)
            yield from _finish(restart.best, guessed_step, patience)
            if start.policy.size <= 1500:
                return
        patience *= 1.15
        fruitless, record = (
            (0, search.best.gap) if search.best.gap < 0.7 * record else (fruitless + 1, record)
        )


def _return_range(point: Point) -> float:
    return float(np.ptp(point.crowd.rewards, axis=(1, 2)).sum())


def _ascend(point: Point, step_sizes: Floats) -> Steps[None]:
    logits, previous = kernels.logits_of(point.policy), point.policy
    velocity, floor = np.zeros_like(logits), 0.0
    most_at_stake = max(_return_range(point), point.gap) * logits.shape[2]
    while True:
        floor = min(floor, math.log(max(point.gap / most_at_stake, 1e-16)) - 2.5)
        likeliest = logits.shape[2] - 1 - logits[..., ::-1].argmax(axis=-1, keepdims=True)
        advantages = point.q - np.take_along_axis(point.q, likeliest, axis=-1)
        slopes = ((point.policy - previous) * advantages).sum(axis=-1, keepdims=True)
        step_sizes *= np.select([slopes > 0, slopes < 0], [1.05, 0.9], 1.0)
        pushed = logits + np.clip(0.9 * (slopes > 0) * velocity + step_sizes * advantages, -3, 3)
        top = pushed.max(axis=-1, keepdims=True)
        moved = np.maximum(pushed - top, floor)
        logits, velocity, previous = moved, moved - logits + top, point.policy
        point = yield simplex.softmax(logits)


def _finish(point: Point, step: float, patience: float) -> Steps[Point]:
    def accelerate(point: Point) -> Steps[None]:
        history = anderson.starting_at(point.policy - 1 / point.policy.shape[2])
        while True:
            image = point.policy + step * point.q
            image -= image.mean(axis=-1, keepdims=True)
            anderson.extrapolate(history, image.ravel())
            point = yield project(history.position.reshape(image.shape))

    turns = _Turns(accelerate(point), point)
    if point.policy.size <= 2**21:
        yield from turns.run(patience)
    return turns.best
