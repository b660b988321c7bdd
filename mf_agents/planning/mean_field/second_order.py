"""The turns of the methods that rest on Newton's equations. This module loads SciPy."""

import contextlib
import math

import numpy as np

from mf_agents.planning.mean_field import excerpts
from mf_agents.planning.mean_field.attempts import Attempt
from mf_agents.planning.mean_field.newton.active_set import active_set_newton
from mf_agents.planning.mean_field.newton.interior_point import interior_point
from mf_agents.planning.mean_field.newton.systems import Systems
from mf_agents.planning.mean_field.paths import Paths
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import FAILURES, Search, Steps

# Above this share of the uniform gap, the active set is tried only once the cheaper methods have failed.
NEAR_THE_END = 0.01
# Turns, as multiples of the interior-point method's expected work.
ACTIVE_SET_WORK, EXCERPT_WORK, WINDOW_WORK, PATCH_WORK, PATH_WORK = 2, 5, 3, 70, 50
# The most of each in one turn.
STRETCHES, PATHS = 4, 3


class SecondOrder:
    """The methods share what they learn of the Jacobians. `newton_work` is in the seconds of `costs`."""

    def __init__(self, search: Search, rng: np.random.Generator, newton_work: float) -> None:
        self._search, self._rng, self._work = search, rng, newton_work
        self._systems = Systems(search.model, search.costs)
        self._paths = Paths(search, self._systems, rng)
        self._path = next(self._paths)
        self._polished_gaps: set[float] = set()
        self._has_started_cold = False

    def finish(self) -> Steps[None]:
        """The interior-point method from the best policy, and then the active set if that is near."""
        search, uniform = self._search, self._search.scale.crowd.policy
        self._has_started_cold |= search.best.policy is uniform
        yield from self._interior_point(search.best)
        if not self._has_started_cold:
            # A policy with a small gap can lie so near the boundary that every Newton step is short.
            # In a stationary game, ascent may also have all but cut the chain in parts.
            self._has_started_cold = True
            with contextlib.suppress(*FAILURES):
                yield from self._interior_point((yield uniform))
        yield from self._polish_if_near(search.best)

    def polish(self, start: Point) -> Steps[None]:
        """The active set, once from each start: a second time would end as the first did."""
        if start.gap not in self._polished_gaps:
            self._polished_gaps.add(start.gap)
            yield from self._active_set(start, ACTIVE_SET_WORK * self._work)

    def solve_excerpts(self, method: excerpts.Method, length: float) -> Steps[None]:
        """In a long game, mend the best policy, and then a few stretched ones."""
        if not (excerpts.has_excerpts(self._search.model) and excerpts.is_long(self._search.model)):
            return
        solver = excerpts.Excerpts(self._search, method, self._rng, EXCERPT_WORK * self._work * length)
        with contextlib.suppress(*FAILURES):
            yield from solver.mended(self._search.best)
            for _ in range(STRETCHES):
                stretched = yield from solver.stretched()
                yield from self._polish_if_near((yield from solver.mended(stretched)))

    def patch(self, method: excerpts.Method, length: float) -> Steps[None]:
        """Solve short windows of a nearly solved game anew, and smooth their edges by Newton's method."""
        search, point = self._search, self._search.best
        if not excerpts.has_excerpts(search.model):
            return
        solver = excerpts.Excerpts(search, method, self._rng, WINDOW_WORK * self._work)
        end = search.work + PATCH_WORK * self._work * length
        while search.work < end:
            patched = yield from solver.patched(point)
            smoothed = yield from self._active_set(patched, self._work / 2)
            # A fault often moves on before it vanishes, so a small setback is kept.
            point = smoothed if smoothed.gap < min(2 * point.gap, 10 * search.best.gap) else point

    def follow_paths(self, length: float) -> Steps[None]:
        """Go on with the central path of the last turn, and then with new ones."""
        search = self._search
        end = search.work + PATH_WORK * self._work * length
        for _ in range(PATHS):
            before = search.best.gap
            yield from self._path.run_while(lambda: search.work < end)
            if search.best.gap < before / 3:
                yield from self.polish(search.best)
            if self._path.ended:
                self._path = next(self._paths)
            if search.best.gap < before / 100:
                # The cheaper methods may well finish from here.
                return

    def _polish_if_near(self, start: Point) -> Steps[None]:
        if start.gap < NEAR_THE_END * self._search.scale.gap:
            yield from self.polish(start)

    def _active_set(self, start: Point, patience: float) -> Steps[Point]:
        attempt = Attempt(self._search, active_set_newton(self._search, self._systems, start), start)
        yield from attempt.run(patience)
        return attempt.best

    def _interior_point(self, start: Point) -> Steps[None]:
        steps = interior_point(self._search, self._systems, start)
        return Attempt(self._search, steps, start).run(math.inf)
