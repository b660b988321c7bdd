"""The default planner: a race among methods with different strengths, the cheapest first.

1. Damped best responses settle weakly coupled games in a few passes.
2. Mirror ascent settles congestion games, however large.
3. Once those promise to take longer than it would, the interior-point method takes over.
4. Where all three fail, the game is not monotone. Then they take turns with Anderson acceleration,
   restarts and the central path, each for as long as it makes progress.
"""

import math
from collections import deque
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mf_agents.planning.mean_field import first_order
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import FAILURES, Search, Steps, resume

if TYPE_CHECKING:
    from mf_agents.planning.mean_field.newton.systems import Systems
# Damped responses keep their turn while the gap halves within this many passes.
RESPONSE_PATIENCE = 3
# The steps that the interior-point method is expected to take.
NEWTON_STEPS = 12
# Above this many policy entries, Anderson's history or Newton's arrays would outweigh all the rest.
MOST_ENTRIES = 2**22
FRUITLESS_ROUNDS = 12
ROUND_GROWTH = 1.3


class Attempt:
    """A method that can be paused and resumed, with the best point that it has seen and its own work."""

    def __init__(self, search: Search, steps: Steps[None], start: Point) -> None:
        self.best, self.work, self.ended = start, 0.0, False
        self._search, self._steps = search, steps
        self._reply: Point | Exception | None = None
        self.progress = deque([(0.0, start.gap)])

    def step(self) -> Steps[None]:
        """Do one piece of work. A numerical failure ends this attempt, and no other."""
        before = self._search.work
        try:
            proposal = resume(self._steps, self._reply)
        except (StopIteration, *FAILURES):
            self.ended = True
            return
        try:
            self._reply = point = yield proposal
            if isinstance(proposal, np.ndarray) and point.gap < self.best.gap:
                self.best = point
        except FAILURES as error:
            self._reply = error
        self.work += self._search.work - before

    def run(self, patience: float) -> Steps[None]:
        """Go on until the gap has not halved for `patience` seconds, nor in the last third of the turn."""
        began = improved = self.work
        mark = self.best.gap
        while not self.ended and self.work - improved < max(patience, (self.work - began) / 3):
            yield from self.step()
            if self.best.gap < mark / 2:
                mark, improved = self.best.gap, self.work

    def work_left(self) -> float:
        """The work to the tolerance, at the rate of the second half of the work so far."""
        self.progress.append((self.work, self.best.gap))
        while len(self.progress) > 2 and self.progress[1][0] <= self.work / 2:
            self.progress.popleft()
        work, gap = self.progress[0]
        if not 0 < self.best.gap < gap:
            return math.inf
        target = max(self._search.tolerance, 1e-12 * self.best.gap)
        return (self.work - work) * math.log(self.best.gap / target) / math.log(gap / self.best.gap)


class Portfolio:
    """The methods as attempts. The second-order ones are imported only when needed, as they load SciPy."""

    def __init__(self, search: Search) -> None:
        self.search, self.scale = search, search.scale
        self.is_small = search.best.policy.size <= MOST_ENTRIES
        self.newton_work = NEWTON_STEPS * search.costs.newton_step() if self.is_small else math.inf

    def ascent(self, start: Point) -> Attempt:
        return Attempt(self.search, first_order.mirror_ascent(start, self.scale), start)

    def responses(self, start: Point, share: float) -> Attempt:
        return Attempt(self.search, first_order.damped_responses(start, share), start)

    def anderson(self, start: Point, step: float) -> Attempt:
        return Attempt(self.search, first_order.accelerated_projection(start, step / self.scale.stake), start)

    def market_clearing(self, start: Point) -> Attempt:
        from mf_agents.planning.mean_field.market_clearing import clear_market

        return Attempt(self.search, clear_market(self.search, start), start)

    def interior_point(self, start: Point) -> Attempt:
        from mf_agents.planning.mean_field.newton.interior_point import interior_point

        return Attempt(self.search, interior_point(self.search, self._systems, start), start)

    def central_path(self, prior: Point) -> Attempt:
        from mf_agents.planning.mean_field.newton.central_path import central_path

        return Attempt(self.search, central_path(self.search, self._systems, prior), prior)

    @cached_property
    def _systems(self) -> "Systems":
        from mf_agents.planning.mean_field.newton.systems import Systems

        return Systems(self.search.model, self.search.costs)


def auto(search: Search, start: Point) -> Steps[None]:
    # Many games have a pure equilibrium one best response away.
    opening = Attempt(search, first_order.damped_responses(start, 1.0), start)
    yield from opening.step()
    start = yield from search.without_penalties(start)
    methods, one_pass, model = Portfolio(search), search.costs.evaluation, search.model
    if model.timeline.stationary and model.by_state and model.transitions.fixed and not model.reward.constant:
        yield from methods.market_clearing(start).run(math.inf)

    is_promising = opening.best.gap < start.gap / 2
    responses = methods.responses(opening.best, 1.0) if is_promising else methods.responses(start, 0.4)
    del opening
    yield from responses.run((RESPONSE_PATIENCE - 0.5) * one_pass)
    ascent = methods.ascent(responses.best if responses.best.gap < start.gap / 30 else start)
    del responses
    # Changes travel along the horizon a step at a time, and back, so long games get longer turns.
    patience = max(20, 5 * model.timeline.n_steps) * one_pass
    while not ascent.ended:
        yield from ascent.step()
        work_left = ascent.work_left()
        if ascent.work > min(0.2 * methods.newton_work, patience) and work_left > min(
            methods.newton_work, 100 * patience
        ):
            break
    yield from _take_turns(search, methods, ascent, patience)


def _take_turns(search: Search, methods: Portfolio, ascent: Attempt, patience: float) -> Steps[None]:
    rng, fruitless, record = search.rng(), 0, math.inf
    reference, newton_start = methods.scale.crowd.policy, math.inf
    path = None
    while fruitless < FRUITLESS_ROUNDS:
        # A Newton method starts only once the others have had a fair part of its time.
        affordable = search.work > 0.2 * methods.newton_work
        if affordable and search.best.gap < newton_start / 2:
            yield from methods.interior_point(search.best).run(math.inf)
            newton_start = search.best.gap
        if methods.is_small:
            step = 0.3 * 10 ** rng.uniform(-1.5, 0.5) if fruitless % 2 else 0.15
            finish = methods.anderson(search.best, step)
            yield from finish.run(patience)
            if finish.best.gap < ascent.best.gap / 2:
                ascent = methods.ascent(finish.best)
        yield from ascent.run(patience)
        if search.best.gap < 0.5 * record:
            fruitless, record = 0, search.best.gap
            if not affordable or search.work < 2 * methods.newton_work:
                continue
        yield from methods.responses(search.best, 0.2).run(patience / 4)
        weights = reference * rng.exponential(size=reference.shape)
        try:
            restart = methods.ascent((yield weights / weights.sum(axis=-1, keepdims=True)))
            yield from restart.run(patience)
            if affordable:
                yield from methods.interior_point(restart.best).run(math.inf)
                if path is None or path.ended:
                    path = methods.central_path(
                        (yield reference if path is None else 0.9 * search.best.policy + 0.1 * reference)
                    )
                yield from path.run(10 * methods.newton_work * ROUND_GROWTH**fruitless)
                if path.ended:
                    yield from methods.interior_point(path.best).run(math.inf)
        except FAILURES:
            pass
        fruitless += 1
        patience *= 1.15
