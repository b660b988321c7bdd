"""The default planner: a race among methods with different strengths, the cheapest first.

1. Best responses settle weakly coupled games in a few passes.
2. Mirror ascent settles congestion games, however large.
3. Once ascent promises to take longer than the interior-point method would, that takes over. It settles
   monotone games.
4. Where all of those fail, they take turns with random restarts, subgames and central paths, each for as
   long as it makes progress.

At a temperature the same methods run on the regularised game, less those that seek pure choices:
market clearing, projected ascent and subgames.

The second-order methods are imported only when their turn comes, since they load SciPy.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from mf_agents.planning.mean_field.auto.attempts import Attempt
from mf_agents.planning.mean_field.auto.first_order import (
    adaptive_projection,
    damped_responses,
    mirror_ascent,
)
from mf_agents.planning.mean_field.auto.settings import DEFAULTS, AutoSettings
from mf_agents.planning.mean_field.iterates import Point
from mf_agents.planning.mean_field.search import FAILURES, Search, Steps
from mf_envs.numerics import simplex

if TYPE_CHECKING:
    from mf_agents.planning.mean_field.auto.second_order import SecondOrder


def auto(search: Search, start: Point, settings: AutoSettings = DEFAULTS) -> Steps[None]:
    # Many games have a pure equilibrium one best response away.
    response = start
    with contextlib.suppress(*FAILURES):
        response = yield start.best_response()
    search.freeze_constant_transitions(start, response)
    start = yield from search.without_penalties(start)

    portfolio = Portfolio(search, settings)
    yield from portfolio.clear_market(start)
    yield from portfolio.repeat_responses(start, response)
    # A large game has no memory to spare for points that are done with.
    del response
    yield from portfolio.damp_responses(start)
    ascent = portfolio.new_ascent(start)
    del start
    yield from portfolio.ascend(ascent)
    yield from portfolio.project()
    yield from portfolio.take_turns(ascent)


class Portfolio:
    """The methods of one search. Work and patience are in the seconds of `costs`."""

    def __init__(self, search: Search, settings: AutoSettings) -> None:
        self._search, self._settings = search, settings
        self._rng = search.rng()
        self._pass = search.costs.evaluation
        self._has_fixed_transitions = search.model.transitions.fixed is not None

        self._newton_work = math.inf
        if search.best.policy.size <= settings.most_entries:
            self._newton_work = settings.newton_steps * search.costs.newton_step()
        self._head_start = settings.head_start * self._newton_work

        least = settings.least_patience * self._pass
        along_horizon = settings.patience_per_step * search.model.timeline.n_steps * self._pass
        self._ascent_patience = max(least, along_horizon)
        self._patience = max(least, min(along_horizon, 2 * self._newton_work))

    def clear_market(self, start: Point) -> Steps[None]:
        """In a stationary game whose rewards may read a price, look for the one that clears the market."""
        model = self._search.model
        has_prices = model.by_state and not model.reward.constant and not model.temperature
        if model.timeline.stationary and self._has_fixed_transitions and has_prices:
            from mf_agents.planning.mean_field.auto.market_clearing import clear_market

            yield from self._attempt(
                clear_market(self._search, start, self._settings.market), start, math.inf
            )

    def repeat_responses(self, start: Point, response: Point) -> Steps[None]:
        """Go on with best responses if the first has halved the gap. The more it gained, the longer."""
        settings = self._settings
        if response.gap < start.gap / 2:
            halvings = math.log2(start.gap / response.gap) if response.gap else math.inf
            passes = settings.response_patience * min(halvings, settings.most_halvings)
            steps = damped_responses(response, 1.0, settings.response_setback)
            yield from self._attempt(steps, response, passes * self._pass)

    def damp_responses(self, start: Point) -> Steps[None]:
        """Go half of the way to each best response, unless the whole ones have done well."""
        settings = self._settings
        if self._search.best.gap > settings.damped_until * start.gap:
            steps = damped_responses(start, 0.5, settings.damped_setback)
            yield from self._attempt(steps, start, settings.damped_patience * self._pass)

    def new_ascent(self, start: Point) -> Attempt:
        """Mirror ascent, which all later rounds resume. It leaves a pure policy only slowly."""
        search, settings = self._search, self._settings
        if search.best.gap < settings.warm_ascent * start.gap:
            start = search.best
        tuning = settings.ascent if self._has_fixed_transitions else settings.switching_ascent
        return Attempt(search, mirror_ascent(start, search.scale, tuning), start)

    def ascend(self, ascent: Attempt) -> Steps[None]:
        """Ascend until Newton's method looks quicker, or the ascent has all but stopped."""
        affordable = min(self._newton_work, self._settings.most_patiences * self._patience)
        while not ascent.ended:
            # The rate of progress is judged each time that the work has grown by an eighth.
            yield from ascent.run_for(max(1.5 * self._pass, ascent.work / 8))
            is_slow = ascent.work + ascent.work_left() > affordable
            if is_slow and ascent.work > min(self._head_start, self._patience):
                return

    def project(self) -> Steps[None]:
        """Give projected ascent a turn, where that costs little beside Newton's method."""
        best, least = self._search.best, self._settings.projection_patience * self._pass
        if least < self._head_start < math.inf and not best.crowd.temperature:
            yield from self._attempt(self._projection(best), best, min(4 * least, self._head_start))

    def take_turns(self, ascent: Attempt) -> Steps[None]:
        """Rounds of all methods, until several in a row have not halved the gap."""
        search, settings = self._search, self._settings
        fruitless = 0
        record = search.best.gap
        while fruitless < settings.fruitless_rounds:
            length = settings.round_growth**fruitless
            yield from self._go_on_from_the_best(ascent, length)
            if search.best.gap > record / 2:
                with contextlib.suppress(*FAILURES):
                    yield from self._look_elsewhere(record, length)
            if search.best.gap < record / 2:
                fruitless, record = 0, search.best.gap
            else:
                fruitless += 1

    def _go_on_from_the_best(self, ascent: Attempt, length: float) -> Steps[None]:
        newton = self._newton_if_due()
        if newton is not None:
            yield from newton.finish()
        before = ascent.best.gap
        yield from ascent.run(max(length * self._patience, self._ascent_patience))
        if newton is not None and ascent.best.gap > self._settings.good_ascent * before:
            yield from newton.solve_subgames(length)

    def _look_elsewhere(self, record: float, length: float) -> Steps[None]:
        restarted = yield from self._restart(length)
        newton = self._newton_if_due()
        if newton is None:
            return
        yield from newton.polish(restarted)
        yield from newton.polish(self._search.best)
        if self._search.best.gap > record / 2 or not self._is_within_reach():
            yield from newton.follow_paths(length)

    def _restart(self, length: float) -> Steps[Point]:
        """The best end of an ascent from a random policy, and of more restarts if the best gap is small."""
        search, settings = self._search, self._settings
        ascent = functools.partial(mirror_ascent, scale=search.scale, settings=settings.switching_ascent)
        best = yield from self._from_random_policy(ascent, length * self._patience)
        if self._is_within_reach() and self._newton_work < math.inf and not search.model.temperature:
            end = search.work + length * settings.restart_work * self._newton_work
            patience = 2 * settings.projection_patience * self._pass
            for _ in range(settings.most_restarts):
                if search.work >= end:
                    break
                found = yield from self._from_random_policy(self._projection, patience)
                best = search.better(best, found)
        return best

    def _from_random_policy(self, method: Callable[[Point], Steps[None]], patience: float) -> Steps[Point]:
        uniform = self._search.scale.crowd.policy
        start = yield simplex.normalise(uniform * self._rng.exponential(size=uniform.shape))
        return (yield from self._attempt(method(start), start, patience))

    def _attempt(self, steps: Steps[None], start: Point, patience: float) -> Steps[Point]:
        return Attempt(self._search, steps, start).run(patience)

    def _projection(self, start: Point) -> Steps[None]:
        return adaptive_projection(start, self._search.scale, self._settings.projection)

    def _is_within_reach(self) -> bool:
        """Never where the transitions feel the density, since a small fault may grow along the horizon."""
        search = self._search
        is_near = search.best.gap < self._settings.within_reach * search.scale.gap
        return is_near and self._has_fixed_transitions

    def _newton_if_due(self) -> "SecondOrder | None":
        return self._newton if self._search.work > self._head_start else None

    @functools.cached_property
    def _newton(self) -> "SecondOrder":
        from mf_agents.planning.mean_field.auto.second_order import SecondOrder

        solver = functools.partial(auto, settings=self._settings)
        return SecondOrder(self._search, self._settings, solver, self._rng, self._newton_work)
