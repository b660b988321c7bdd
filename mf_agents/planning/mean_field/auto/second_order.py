"""The turns of the methods that rest on Newton's equations. This module loads SciPy."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from mf_agents.planning.mean_field.auto.attempts import Attempt
from mf_agents.planning.mean_field.auto.renewal import renewal
from mf_agents.planning.mean_field.auto.settings import AutoSettings, PathSettings
from mf_agents.planning.mean_field.auto.subgames import Method, Subgames
from mf_agents.planning.mean_field.iterates import Point
from mf_agents.planning.mean_field.newton.active_set import active_set_newton
from mf_agents.planning.mean_field.newton.central_path import annealing, central_path, growing_horizon
from mf_agents.planning.mean_field.newton.interior_point import interior_point
from mf_agents.planning.mean_field.newton.systems import Systems
from mf_agents.planning.mean_field.search import FAILURES, Search, Steps
from mf_envs.checks import Floats
from mf_envs.numerics import simplex


def central_paths(
    search: Search, systems: Systems, settings: PathSettings, rng: np.random.Generator
) -> Iterator[Attempt]:
    """An endless series of paths, each of which can be paused. The first starts at the uniform policy.

    Their lengths differ wildly, and a short one is as good as a long one. So it pays to try many.
    """
    uniform, timeline = search.scale.crowd.policy, search.model.timeline
    may_be_chaotic = search.model.transitions.fixed is None and timeline.n_steps >= settings.long_horizon

    # The game's own temperature rounds the corners already. Cooling at the full horizon would only add folds.
    rounding = search.model.temperature / search.scale.q_spread / settings.cold
    settings = dataclasses.replace(settings, cold=settings.cold / (1 + min(rounding, settings.coldest) ** 2))

    def random_prior() -> Floats:
        """One random rule at all nodes, over the actions that the uniform policy takes."""
        _, n_states, n_actions = uniform.shape
        rule = rng.dirichlet(np.full(n_actions, settings.concentration), n_states)
        return simplex.normalise(uniform * (rule + 1e-6))

    def follow(number: int) -> Steps[None]:
        if may_be_chaotic and (number + 1) % settings.annealing_period:
            schedule = growing_horizon(timeline, settings)
            most_points = settings.points_per_step * timeline.n_steps
        else:
            schedule = annealing(timeline, settings)
            most_points = int(settings.annealing_points * settings.lengthening**number)
        prior = yield random_prior() if number else uniform
        steps = central_path(search, systems, prior, schedule, settings)
        yield from Attempt(search, steps, prior).run_to_points(most_points)

    for number in itertools.count():
        yield Attempt(search, follow(number), search.best)


class SecondOrder:
    """The methods share what they learn of the Jacobians. A turn's `length` multiplies its work.

    Args:
        solver: The method that solves subgames.
        newton_work: What the interior-point method is expected to take, in the seconds of `costs`.
    """

    def __init__(
        self,
        search: Search,
        settings: AutoSettings,
        solver: Method,
        rng: np.random.Generator,
        newton_work: float,
    ) -> None:
        self._search, self._settings, self._work = search, settings, newton_work
        self._systems = Systems(search.model, search.costs)
        self._subgames = Subgames(search, settings.subgames, solver, rng)
        self._paths = central_paths(search, self._systems, settings.paths, rng)
        self._path = next(self._paths)
        self._polished_gaps: set[float] = set()
        self._finished_at = math.inf
        self._has_started_cold = False

    def finish(self) -> Steps[None]:
        """The interior-point method from the best policy, if that is much better than the last time."""
        search, uniform = self._search, self._search.scale.crowd.policy
        if not search.best.gap < self._settings.newton_again * self._finished_at:
            return
        self._has_started_cold |= search.best.policy is uniform
        yield from self._interior_point(search.best)
        if self._finished_at == math.inf and not search.model.temperature:
            with contextlib.suppress(*FAILURES):
                yield from renewal(search, self._settings.renewal, self._settings.interior_point)
        if not self._has_started_cold:
            # A policy with a small gap can lie so near the boundary that every Newton step is short.
            # In a stationary game, ascent may also have all but cut the chain in parts.
            self._has_started_cold = True
            with contextlib.suppress(*FAILURES):
                yield from self._interior_point((yield uniform))
        yield from self._polish_if_near(search.best)
        self._finished_at = search.best.gap

    def polish(self, start: Point) -> Steps[None]:
        """The active set, once from each start: a second time would end as the first did."""
        if start.gap not in self._polished_gaps:
            self._polished_gaps.add(start.gap)
            settings = self._settings
            steps = active_set_newton(self._search, self._systems, start, settings.active_set)
            yield from Attempt(self._search, steps, start).run(settings.active_set_patience * self._work)

    def solve_subgames(self, length: float) -> Steps[None]:
        """In a long game, mend the best policy, and then a few stretched ones."""
        subgames, settings = self._subgames, self._settings.subgames
        if not subgames.applies:
            return
        work = length * settings.work * self._work
        with contextlib.suppress(*FAILURES):
            yield from subgames.mended(self._search.best, work)
            for _ in range(settings.stretches):
                stretched = yield from subgames.stretched(work)
                mended = yield from subgames.mended(stretched, work)
                yield from self._polish_if_near(mended)

    def follow_paths(self, length: float) -> Steps[None]:
        """Go on with the central path of the last turn, and then with new ones."""
        search, settings = self._search, self._settings
        end = search.work + length * settings.path_work * self._work
        for _ in range(settings.most_paths):
            before = search.best.gap
            yield from self._path.run_while(lambda: search.work < end)
            if search.best.gap < settings.good_path * before:
                yield from self.polish(search.best)
            if self._path.ended:
                self._path = next(self._paths)
            if search.best.gap < settings.decisive_path * before:
                # The cheaper methods may well finish from here.
                return

    def _polish_if_near(self, start: Point) -> Steps[None]:
        if start.gap < self._settings.near_the_end * self._search.scale.gap:
            yield from self.polish(start)

    def _interior_point(self, start: Point) -> Steps[Point]:
        steps = interior_point(self._search, self._systems, start, self._settings.interior_point)
        return Attempt(self._search, steps, start).run(math.inf)
