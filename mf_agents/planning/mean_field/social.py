"""The social optimum: gradient ascent on the population's return, from several starts.

The return is not concave in the policy, so the result is a local optimum with no certificate.
"""

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from mf_agents.core.learner import Report, Status
from mf_agents.planning.mean_field.auto.attempts import Attempt
from mf_agents.planning.mean_field.auto.first_order import MirrorAscent
from mf_agents.planning.mean_field.auto.race import auto
from mf_agents.planning.mean_field.auto.settings import AscentSettings
from mf_agents.planning.mean_field.iterates import Point
from mf_agents.planning.mean_field.marginal import FORBIDDEN, Marginals
from mf_agents.planning.mean_field.newton.operators import as_matrix, by_state, factorised
from mf_agents.planning.mean_field.search import FAILURES, RELATIVE_TOLERANCE, Search, Steps
from mf_envs.checks import Floats
from mf_envs.mean_field.stationary.crowd import starting_from
from mf_envs.numerics import simplex
from mf_envs.policies import TabularPolicy


@dataclass(frozen=True)
class SocialSettings:
    """The tuning values of `social`.

    Attributes:
        draws_per_restart: Half of the restarts begin at the best of this many random policies.
        scouting: The most steps of a first climb, and how many of them it may take with neither a
            higher return nor a smaller slope.
        final: The same for the last climb.
        patience: The steps without progress that end mirror ascent, or affine scaling.
        smooth_gain: The later methods go on from their end if they have cut the slope to this share.
        line_search_memory: The line search compares with the worst of this many recent values
            (Birgin, Martínez and Raydan, 2000).
        kink_steps: The steps of the subgradient method, which follows a climb that has stalled.
        kink_step_sizes: Its first and its last step, in probability for an action of typical disadvantage.
        momentum: The share of its direction that it keeps from one step to the next.
        empty_mass: A stationary game's state is empty if its invariant density is below this.
    """

    draws_per_restart: int = 8
    scouting: tuple[int, int] = (40, 6)
    final: tuple[int, int] = (3000, 60)
    patience: int = 150
    smooth_gain: float = 0.01
    line_search_memory: int = 10
    kink_steps: int = 6000
    kink_step_sizes: tuple[float, float] = (0.1, 3e-4)
    momentum: float = 0.85
    empty_mass: float = 1e-9


class SocialSearch(Search):
    """A search that keeps the policy with the highest return.

    Attributes:
        gain: What a linear approximation could still gain, where the best policy last had its gradient taken.
    """

    gain: float | None = None

    def default_tolerance(self) -> float:
        return self.scale.target(RELATIVE_TOLERANCE, resolution=1e-8)

    @property
    def finished(self) -> bool:
        return self.exhausted

    def better(self, first: Point, second: Point) -> Point:
        is_tie = self.model.timeline.stationary and abs(second.value - first.value) <= self.scale.target(0)
        if is_tie and first.crowd.present.min() < SocialSettings.empty_mass:
            # The long run is blind to states that empty, so the way there decides.
            return max(first, second, key=lambda point: starting_from(point.crowd, "initial").value())
        return second if second.value > first.value else first

    def record(self) -> dict[str, float]:
        return {"value": self.latest.value}

    def digits(self) -> tuple[float, float]:
        return 0.0, 0.0

    def verdict(self, best: Point) -> Report:
        status, reason = Status.BUDGET, ""
        if self.failure:
            status, reason = Status.STALLED, f"The method ended early: {self.failure}"
        elif self.exhausted and self.gain is not None and self.gain <= self.tolerance:
            status, reason = Status.ESTIMATED, "This is the best local optimum found; a better one may exist."
        elif self.exhausted:
            status = Status.STALLED
            reason = (
                "The return has stopped rising, but its slope has not vanished. So it is with an optimum "
                "at a kink, and with coarse rounding."
            )
        policy = TabularPolicy(best.policy, self.model.horizon)
        return Report(policy, status, None, self.gain, self.details(best), reason)


def social(
    search: Search, first: Point, restarts: int = 8, settings: SocialSettings = SocialSettings()
) -> Steps[None]:
    """Climb a little from the start, from Nash and from random policies; then finish the best."""
    assert isinstance(search, SocialSearch)
    ascent = _Ascent(search, settings)
    yield from ascent.climb((yield from search.without_penalties(first)), *settings.scouting)
    # With the equilibrium among the candidates, the answer is never worse than it.
    yield from ascent.climb((yield from _equilibrium(search)), *settings.scouting)
    rng, ordinary = search.rng(), search.scale.crowd.policy > 0
    for restart in range(restarts):
        # Nearly pure and well mixed starts take turns.
        concentration = np.full(search.model.n_actions, 1.0 if restart % 2 else 0.2)
        chosen = None
        for _ in range(settings.draws_per_restart if restart % 4 < 2 else 1):
            weights = rng.dirichlet(concentration, ordinary.shape[:2])
            with contextlib.suppress(*FAILURES):
                point = yield simplex.normalise((weights + 1e-200) * ordinary)
                chosen = point if chosen is None or point.value > chosen.value else chosen
        if chosen is not None:
            yield from ascent.climb(chosen, *settings.scouting)
    # The structure of the model's Jacobians is sought afresh, in case it is another near the optimum.
    yield from _finish(search, _Ascent(search, settings), settings)


def _finish(search: SocialSearch, ascent: "_Ascent", settings: SocialSettings) -> Steps[None]:
    """Go on from the best policy, by ever more cautious methods, until its slope has vanished."""
    start, model, fixed = search.best, search.model, search.model.transitions.fixed
    # Dense transitions mix the population under any policy.
    is_local = fixed is not None and fixed.width < start.policy.size * model.n_states / 4
    smooth = ascent.shift_occupancy if model.timeline.stationary and is_local else ascent.mirror
    climb = functools.partial(ascent.climb, steps=settings.final[0], patience=settings.final[1])
    _, first_gain = yield from ascent.gradient(start)
    for method in (smooth, climb, ascent.follow_kinks):
        attempt = Attempt(search, method(start), start)
        yield from attempt.run_while(lambda: True)
        _, gain = yield from ascent.gradient(search.best)
        if gain <= search.tolerance:
            return
        # Where the smooth method has met kinks, its end is a worse start than its own was.
        if method is not smooth or gain < settings.smooth_gain * first_gain:
            start = attempt.best


def _equilibrium(search: SocialSearch) -> Steps[Point]:
    nash = Search(search.model, auto, None, None, search.seed)
    while not nash.finished:
        proposal = nash.propose()
        try:
            point = yield proposal
            if isinstance(proposal, np.ndarray):
                nash.accept(point)
        except FAILURES as error:
            nash.reject(error)
    return (yield nash.best.policy)


class _Ascent:
    """The ways to raise a policy's return by its marginal Q-values."""

    def __init__(self, search: SocialSearch, settings: SocialSettings) -> None:
        self._search, self._settings, self._marginals = search, settings, Marginals(search.model)
        self._ceiling = math.inf  # of the return's linear approximation, where `shift_occupancy` ended

    def gradient(self, point: Point) -> Steps[tuple[Floats, float]]:
        """The marginal Q-values, and the most that they promise to gain: zero at a local optimum."""
        q = yield from self._marginals.q_values(point.crowd)
        gain = abs(float(np.vdot(_mass(point) * point.policy, q)))
        if point is self._search.best:
            gain = self._search.gain = min(gain, abs(self._ceiling - point.value))
        return q, gain

    def climb(self, point: Point, steps: int, patience: int) -> Steps[None]:
        """Spectral projected gradient ascent, in the metric that weighs each state by its mass."""
        search = self._search
        if search.model.timeline.stationary:
            with contextlib.suppress(*FAILURES):
                point = yield from self._improve_empty_states(point, steps)
        values = [point.value]
        q, gain = yield from self.gradient(point)
        step = 1 / max(-float(q.min(where=search.scale.crowd.policy > 0, initial=0)), 1e-200)
        step = max(step, 1e-3 / search.scale.q_spread)
        record, least_gain, improved = point.value, gain, 0
        for taken in range(steps):
            if point.value > record + search.tolerance or gain < least_gain / 2:
                record, least_gain, improved = max(record, point.value), min(least_gain, gain), taken
            if gain <= search.tolerance / 4 or taken - improved > max(patience, taken / 2):
                return
            mass, target = _mass(point), simplex.project(point.policy + step * q)
            slope, share = float((mass * q * (target - point.policy)).sum()), 1.0
            while True:
                with contextlib.suppress(*FAILURES):
                    trial = yield (1 - share) * point.policy + share * target
                    if trial.value > min(values[-self._settings.line_search_memory :]) + 1e-4 * share * slope:
                        break
                share /= 3
                if share < 1e-9:
                    return
            values.append(trial.value)
            trial_q, gain = yield from self.gradient(trial)
            move = trial.policy - point.policy
            curvature = float((mass * move * (q - trial_q)).sum())
            spectral = float((mass * move * move).sum()) / curvature if curvature > 0 else math.inf
            step = max(min(spectral, 10 * step * share), 1e-3 * step * share)
            point, q = trial, trial_q

    def mirror(self, point: Point) -> Steps[None]:
        """The mirror ascent of `auto`. On a smooth return it takes a tenth of the steps that `climb` does."""
        ascent, least_gain, improved = MirrorAscent(self._search.scale, AscentSettings()), math.inf, 0
        for taken in itertools.count():
            q, gain = yield from self.gradient(point)
            if gain < least_gain / 2:
                least_gain, improved = gain, taken
            is_slow = taken - improved > max(self._settings.patience, taken / 2)
            if gain <= self._search.tolerance / 4 or is_slow:
                return
            point = yield ascent.moved(point.policy, np.where(q > FORBIDDEN / 2, q, -np.inf), gain)

    def shift_occupancy(self, point: Point) -> Steps[None]:
        """Affine scaling among the invariant occupancies of a stationary game with fixed transitions.

        Where agents may stay put, the density hangs on rare crossings, so the return is steep in the
        policy. In the occupancy it is as smooth as the rewards are.
        """
        search, uniform, settings = self._search, self._search.scale.crowd, self._settings
        n_states, shape = search.model.n_states, point.policy.shape
        # An invariant occupancy x has balanceᵀ x = 0. The last column keeps its total.
        outflows = by_state(np.ones(shape)).T - as_matrix(uniform.rows.at(0), n_states)
        balance = sparse.hstack([outflows, sparse.csr_array(np.ones((math.prod(shape), 1)))], format="csr")

        # A trace of the uniform crowd keeps the chain in one piece, at a small share of the tolerance.
        weight, step = search.model.timeline.total_weight, 1 / search.scale.q_spread
        trace = min(0.01, 0.02 * search.tolerance * step / weight)

        def policy_of(occupancy: Floats, share: float = trace) -> Floats:
            mixed = (1 - share) * occupancy.reshape(shape) + share * uniform.occupancy
            return simplex.normalise(mixed + 1e-200 * point.policy)

        point = yield policy_of(point.crowd.occupancy, 0.1)
        record, improved, last_move = point.value, 0, np.zeros(point.policy.size)
        for taken in range(settings.final[0]):
            rewards = (yield from self._marginals.rewards(point.crowd)).ravel()
            occupancy = point.crowd.occupancy.ravel()
            # The weighted least squares of the rewards on the balance leave a direction that keeps it.
            weighted: Any = balance.T * occupancy
            normal = weighted @ balance
            solve = factorised(normal + sparse.diags_array(1e-15 * normal.diagonal() + 1e-200))
            advantages = rewards - balance @ solve(weighted @ rewards)
            if point.value > record + search.tolerance / 10:
                record, improved, self._ceiling = point.value, taken, math.inf
            self._ceiling = min(self._ceiling, point.value + weight * advantages.max())
            # The ceiling comes down only long after the return has stopped rising.
            is_slow = taken - improved > max(settings.patience, 4 * improved)
            if self._ceiling - point.value <= search.tolerance / 2 or is_slow:
                return
            # The step shrinks whenever a move would undo the last.
            step *= 0.5 if np.vdot(last_move, advantages) < 0 else 1.1
            step = min(step, 0.9 / -advantages.min(where=occupancy > 0, initial=-1e-200))
            last_move = step * occupancy * advantages
            point = yield policy_of(occupancy + last_move)

    def follow_kinks(self, point: Point) -> Steps[None]:
        """The projected subgradient method, with momentum and steps that shrink geometrically (Goffin, 1977).

        At a kink no gradient leads uphill, so a line search stalls. These steps cross it to and fro, and
        their momentum averages the gradients of both sides into one along the ridge.
        """
        settings, ordinary = self._settings, self._search.scale.crowd.policy
        direction, _ = yield from self.gradient(point)
        mass = _mass(point)
        disadvantage = max(-float(np.vdot(mass * ordinary, direction) / mass.sum()), 1e-200)
        for step in np.geomspace(*settings.kink_step_sizes, settings.kink_steps):
            point = yield simplex.project(point.policy + step / disadvantage * direction)
            q, _ = yield from self.gradient(point)
            direction = settings.momentum * direction + (1 - settings.momentum) * q

    def _improve_empty_states(self, point: Point, steps: int) -> Steps[Point]:
        """Policy iteration in the states of a stationary game that hold no mass (Howard, 1960).

        The return has no slope there. Yet those choices decide where the population ends up.
        """
        for _ in range(steps):
            is_empty = point.crowd.present < self._settings.empty_mass
            if not is_empty.any():
                break
            q, _ = yield from self.gradient(point)
            improves = is_empty & ((point.policy * q).sum(axis=-1) < -self._search.scale.target(0, 1e-8))
            if not improves.any():
                break
            greedy = np.eye(q.shape[-1])[q.argmax(axis=-1)]
            point = yield np.where(improves[..., None], greedy, point.policy)
        return point


def _mass(point: Point) -> Floats:
    return (point.crowd.timeline.weights[:, None] * point.crowd.present)[..., None]
