"""The default planner: methods with different strengths take turns, each while it makes progress.

1. Mirror ascent with a step size for each state settles congestion games, however large.
2. Anderson acceleration finishes from nearby, also at equilibria that ascent circles around.
3. Where those fail, damped best responses, a random restart and the central path get a turn too.
"""

import itertools
import math

import numpy as np

from mf_agents.planning.mean_field import classic, homotopy, kernels
from mf_agents.planning.mean_field.anderson import Anderson
from mf_agents.planning.mean_field.driver import Point, Search, Steps
from mf_envs.checks import Floats
from mf_envs.compiling import unroll
from mf_envs.mean_field.projection import project

# A logit has to move this much further than a probability, for a like effect.
LOGIT_SCALE = 3
FLOOR_MARGIN = 2.5
ANDERSON_MEMORY = 10
# Above this many policy entries, Anderson's history would take more memory than all the rest.
ANDERSON_MAX_ENTRIES = 2**21
JACOBIANS_PER_ROUND = 6
PATIENCE_GROWTH = 1.15
FRUITLESS_ROUNDS = 20


class Attempt:
    """A method that can be paused and resumed, with the best point that it has seen."""

    def __init__(self, steps: Steps[None], start: Point) -> None:
        self.best = start
        self._steps = steps
        self._latest: Point | None = None

    def run(self, patience: float) -> Steps[None]:
        """Go on until the gap has not halved for `patience` passes, nor in the last half of the turn."""
        mark, waited = self.best.gap, 0
        for passes in itertools.count():
            if waited >= max(patience, passes / 2):
                return
            try:
                table = self._steps.send(self._latest) if self._latest else next(self._steps)
            except StopIteration:
                return
            self._latest = point = yield table
            waited += 1
            if point.gap < self.best.gap:
                self.best = point
            if point.gap < mark / 2:
                mark, waited = point.gap, 0


def auto(search: Search, start: Point) -> Steps[None]:
    # Many games have a pure equilibrium one best response away.
    yield start.crowd.best_response()
    shape, size = start.policy.shape, start.policy.size
    first_step = _first_step_size(start)
    step_sizes = np.full(shape[:2], LOGIT_SCALE * first_step)
    main = Attempt(_ascend(start, step_sizes), start)
    path = Attempt(homotopy.follow_central_path(search.model.policy_shape, 4 * first_step), start)
    damped = Attempt(classic.fixed_point(search, start), start)
    # Changes travel along the horizon a step at a time, and back, so long games get longer turns.
    patience = max(20.0, 5.0 * shape[0])
    yield from main.run(patience)
    rng, fruitless, record = search.rng(), 0, math.inf
    while fruitless < FRUITLESS_ROUNDS:
        before = main.best.gap
        guessed_step = first_step * 10 ** rng.uniform(-1.5, 0.5)
        step = guessed_step if fruitless % 2 else first_step / 2
        found = yield from _finish(main.best, step, patience)
        if found.gap < main.best.gap / 2:
            main = Attempt(_ascend(found, step_sizes), found)
        yield from main.run(patience)
        if main.best.gap > 0.7 * before:
            yield from damped.run(patience)
            fresh = yield rng.dirichlet(np.ones(shape[2]), shape[:2])
            restart = Attempt(_ascend(fresh, np.full(shape[:2], LOGIT_SCALE * first_step)), fresh)
            yield from restart.run(patience)
            yield from _finish(restart.best, guessed_step, patience)
            if size <= homotopy.MAX_ENTRIES:
                yield from path.run(JACOBIANS_PER_ROUND * size)
                yield from _finish(path.best, guessed_step, patience)
        patience *= PATIENCE_GROWTH
        fruitless += 1
        if search.best.gap < 0.7 * record:
            fruitless, record = 0, search.best.gap


def _first_step_size(point: Point) -> float:
    """A step that moves a typical agent's policy by about 0.3, whatever the rewards' scale."""
    spread = float(np.vdot(point.crowd.flow[:-1], np.ptp(point.q, axis=-1)))
    # Near a mixed equilibrium the Q-values tie, and only the rewards still show the scale.
    return 0.3 * len(point.policy) / max(spread, 0.02 * point.crowd.return_range())


def _ascend(point: Point, step_sizes: Floats) -> Steps[None]:
    logits, previous = kernels.logits_of(point.policy), point.policy
    velocity, actions = np.zeros_like(logits), unroll(logits.shape[2], logits.size)
    most_at_stake, floor = max(point.crowd.return_range(), point.gap) * logits.shape[2], 0.0
    while True:
        # Bad actions keep a chance that costs a small part of the gap, so they can return quickly.
        floor = min(floor, math.log(max(point.gap / most_at_stake, 1e-16)) - FLOOR_MARGIN)
        kernels.adaptive_step(logits, velocity, step_sizes, point.policy, previous, point.q, floor, actions)
        previous = point.policy
        point = yield kernels.rescale(np.exp(logits), actions)


def _finish(point: Point, step: float, patience: float) -> Steps[Point]:
    attempt = Attempt(_accelerate(point, step), point)
    if point.policy.size <= ANDERSON_MAX_ENTRIES:
        yield from attempt.run(patience)
    return attempt.best


def _accelerate(point: Point, step: float) -> Steps[None]:
    """Seek x = π + step · Q(π) with π the projection of x, which holds exactly at equilibria."""
    anderson = Anderson(point.policy.size, ANDERSON_MEMORY)
    position = point.policy - 1 / point.policy.shape[2]
    while True:
        image = point.policy + step * point.q
        image -= image.mean(axis=-1, keepdims=True)
        position = anderson.next_point(image, image - position)
        point = yield project(position)
