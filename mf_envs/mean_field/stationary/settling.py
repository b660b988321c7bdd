"""Where a population settles when its transitions depend on its own density.

Such dynamics may have several invariant densities, unstable ones, and thresholds on the way. So the
population is followed: step by step, by an ODE solver while it drifts slowly, and at last along any leak
that is too slow to show in a step. A leak shows in the *frozen chain*: the Markov chain whose transitions
stay as they are at one density.
"""

import itertools
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.evaluation.rows import Rows
from mf_envs.mean_field.stationary.markov_chains import chain_of
from mf_envs.numerics import simplex
from mf_envs.numerics.compiling import compiled
from mf_envs.numerics.sampling import Successors

RowsAt = Callable[[Floats], Rows]


@dataclass(frozen=True)
class SettlingSettings:
    """How a population is followed. Distances between densities are sums of absolute differences.

    Attributes:
        settled: The distance left to the limit at which the population has settled.
        rounding: A step this short is rounding.
        first_review: The step at which shortcuts are first tried. They are again at each doubling of it.
        most_steps: A population that still moves after so many is refused.
        cycle_steps: After so many, one that keeps coming back is refused.
        probes: The densities of each of two kinds at which transitions must agree to count as constant.
        drift: The ODE solver takes over if a step is shorter than this,
        bend: and differs from the last by less than this share.
        drift_tolerance: That solver's relative error.
        drift_calls: Its most evaluations, not counting Jacobians.
        largest_jacobian: The most states for which it is used.
        trace: A smaller mass may be all that is left of a group that dies out.
        jitter: Functions computed in float32 may move a settled density by this much in each step,
        blur: and blur the limit by this much.
        longest_stride, most_strides: Of the walk along a leak.
        extrapolations: The most steps of Anderson acceleration near a guess,
        secants: and the most that it remembers.
        implicit_steps: The most implicit steps, each of which takes a Jacobian.
        time_steps: The time that the first one spans, and that from which one is Newton's step.
        time_growth: The factor of that time after each,
        longest_leap: unless the step would be longer than this.
    """

    settled: float = 1e-13
    rounding: float = 4e-16
    first_review: int = 256
    most_steps: int = 2**16
    cycle_steps: int = 2048
    probes: int = 32
    drift: float = 1e-3
    bend: float = 0.01
    drift_tolerance: float = 1e-8
    drift_calls: int = 3000
    largest_jacobian: int = 2000
    trace: float = 1e-11
    jitter: float = 1e-7
    blur: float = 1e-6
    longest_stride: float = 0.02
    most_strides: int = 400
    extrapolations: int = 40
    secants: int = 20
    implicit_steps: int = 60
    time_steps: tuple[float, float] = (10.0, 1e13)
    time_growth: float = 30.0
    longest_leap: float = 0.3


SETTINGS = SettlingSettings()


class UnsettledError(ValueError):
    """Under this policy the population of a stationary game reaches no invariant density."""


def settle(rows_at: RowsAt, rule: Floats, initial: Floats) -> Floats:
    """The invariant density (S,) that a population reaches from `initial` under the decision rule (S, A)."""
    population = Population(rows_at, rule)
    may_integrate, may_leak = len(initial) <= SETTINGS.largest_jacobian, True
    density, movement = initial, np.inf
    # Since the last review: where the population was, and its shortest step. Then that of the stretch before.
    landmark, least, least_before, review = initial, np.inf, np.inf, SETTINGS.first_review
    for step in range(1, SETTINGS.most_steps + 1):
        before, movement_before = density, movement
        density, movement = population.step(before)
        least = min(least, movement)
        # A geometric approach has movement / (1 - rate) left to go. A tiny group that still grows,
        # such as the first cases of an epidemic, has not settled however little it moves.
        shortest = max(SETTINGS.settled * (1 - movement / movement_before), SETTINGS.rounding)
        if movement <= shortest and not _grows(before, density):
            if (limit := population.after_leaks(density)) is not None:
                return limit
            break
        if step < review:
            continue
        if step == SETTINGS.first_review and (limit := population.limit_if_constant(density)) is not None:
            return limit
        is_returning = _distance(density, landmark) < least * step / 8
        has_stalled = movement <= SETTINGS.jitter and least >= 0.9 * least_before
        if may_integrate and population.drifts(before, density):
            density, may_integrate = population.after_drift(density)
        elif may_leak and has_stalled and (is_returning or population.confirmed(density) is None):
            # More steps would show nothing new, since this movement is rounding, or a leak.
            if (limit := population.after_leaks(density)) is not None:
                return limit
            may_leak = False
        if is_returning and step >= SETTINGS.cycle_steps and least >= 0.999 * least_before:
            break
        landmark, least, least_before, review = density, np.inf, least, 2 * review
    raise UnsettledError(
        f"the population never settles under this policy, or too slowly to follow: after {step:,} steps its "
        f"density still moves by {movement / 2:.2g} in each. A stationary game has no score there; give it "
        "a horizon."
    )


def settle_near(rows_at: RowsAt, rule: Floats, guess: Floats) -> Floats | None:
    """An invariant density near `guess` by Anderson acceleration or else by implicit steps, or None.

    It takes few calls, but the population need not reach this density from its start.
    """
    population, density = Population(rows_at, rule), guess
    seen: deque[tuple[Floats, Floats]] = deque(maxlen=1 + min(len(guess), SETTINGS.secants))
    for _ in range(SETTINGS.extrapolations):
        arrivals, movement = population.step(density)
        if movement <= SETTINGS.settled / 10:
            has_traces = ((arrivals > 0) & (arrivals < SETTINGS.trace)).any()
            return population.confirmed(arrivals) if has_traces else arrivals
        # The mix of the latest images whose residuals cancel best (Anderson, 1965).
        seen.append((arrivals - density, arrivals))
        residuals, images = np.diff(seen, axis=0).transpose(1, 2, 0)
        weights = np.linalg.lstsq(residuals, arrivals - density)[0]
        density = simplex.normalise(np.maximum(arrivals - images @ weights, arrivals / 100))
    return population.after_implicit_steps(guess) if len(guess) <= SETTINGS.largest_jacobian else None


def invariance_residual(rows: Rows, rule: Floats, density: Floats) -> float:
    """How far one step moves a density, in the sum of absolute differences."""
    return _advance(*rows, rule, density)[1]


@dataclass(frozen=True)
class Population:
    """The dynamics of a density under one decision rule."""

    rows_at: RowsAt
    rule: Floats

    def step(self, density: Floats) -> tuple[Floats, float]:
        """The next density, and its distance from this one."""
        return _advance(*self.rows_at(density), self.rule, density)

    def frozen_limit(self, density: Floats) -> Floats:
        return chain_of(self.rows_at(density), self.rule).limit(density)

    def limit_if_constant(self, density: Floats) -> Floats | None:
        """The long-run average, if the function returns fixed transitions, which may be periodic.

        They are compared on the straight way to that limit, and with a crowd in each part of the states.
        """
        rows, n_states = self.rows_at(density), len(density)

        def agrees(probe: Floats) -> bool:
            pairs = zip(self.rows_at(probe), rows, strict=True)
            return all(np.array_equal(np.asarray(one), np.asarray(other)) for one, other in pairs)

        states = np.arange(n_states)
        parts = np.array_split(states, min(SETTINGS.probes, n_states))
        crowds = (simplex.normalise(np.where(np.isin(states, part), 1, 0.01 / n_states)) for part in parts)
        if not agrees(self.step(density)[0]):
            return None
        limit = self.frozen_limit(density)
        try:
            is_constant = all(
                map(agrees, itertools.chain(np.linspace(limit, density, SETTINGS.probes), crowds))
            )
        except (ValueError, ArithmeticError):
            # The function need not hold where the population never is. If it fails, it reads the density.
            return None
        return limit if is_constant else None

    def drifts(self, before: Floats, density: Floats) -> bool:
        """Whether the steps are so short and straight that they trace a smooth curve."""
        after, movement = self.step(density)
        bend = _distance(after - density, density - before)
        return movement <= SETTINGS.drift and bend <= SETTINGS.bend * movement + 4 * SETTINGS.rounding

    def after_drift(self, start: Floats) -> tuple[Floats, bool]:
        """Follow a slow drift until it ends or quickens. Also say whether the solver may be of use again."""
        # Most games never need this module, which is slow to import.
        from scipy.integrate import LSODA

        def velocity(time: float, position: Floats) -> Floats:
            # With this correction, the curve passes through the steps to second order.
            density = simplex.normalise(np.maximum(position, 0))
            first = _net_flows(*self.rows_at(density), self.rule, density)
            ahead = np.maximum(density + first, 0)
            return 1.5 * first - 0.5 * _net_flows(*self.rows_at(ahead), self.rule, ahead)

        def jacobian(time: float, position: Floats) -> Floats:
            density = simplex.normalise(np.maximum(position, 0))
            slopes = self.linearised(density)[1]
            slopes -= (slopes @ density)[:, None]  # A position's sum has no effect.
            return slopes - 0.5 * slopes @ slopes

        # A tiny group has to be followed to its own precision, in case it grows.
        sizes = np.where(start > 0, np.clip(start, 1e-100, SETTINGS.blur), SETTINGS.blur)
        tolerance, ages = SETTINGS.drift_tolerance, 1 / SETTINGS.settled
        solver = LSODA(velocity, 0, start, ages, rtol=tolerance, atol=tolerance * sizes, jac=jacobian)
        density = start
        while solver.nfev < SETTINGS.drift_calls and solver.status == "running":
            with warnings.catch_warnings():
                # Noise in the transitions can stop the solver. Its status says so, and plain steps go on.
                warnings.filterwarnings("ignore", "lsoda")
                solver.step()
            before, density = density, simplex.normalise(np.maximum(solver.y, 0))
            after, movement = self.step(density)
            is_still = movement <= SETTINGS.rounding and _distance(before, density) <= SETTINGS.settled
            if movement > 2 * SETTINGS.drift or (is_still and solver.t > 1 and not _grows(density, after)):
                break
        else:
            # The solver has crawled. Where any path leads to the same end, a rough one will do.
            end = self.after_implicit_steps(density)
            if end is not None and self.leads_to(end, density):
                density, movement = end, 0.0
        # Where the path decides the end, steps are more exact than the curve, if they get there in time.
        if solver.t < SETTINGS.most_steps - SETTINGS.first_review and not self.leads_to(density, start):
            return start, False
        if movement > 2 * SETTINGS.drift:
            return density, True
        return (density if self.is_stable(density) else start), False

    def after_implicit_steps(self, density: Floats) -> Floats | None:
        """Where implicit Euler steps of growing length come to rest, or None if they do not.

        This is pseudo-transient continuation (Kelley and Keyes, 1998). It ends as Newton's method, so a
        population that mixes slowly takes no longer than any other. It follows the path only roughly.
        """
        (time, longest_time), identity = SETTINGS.time_steps, np.eye(len(density))
        for _ in range(SETTINGS.implicit_steps):
            change, slopes = self.linearised(density)
            while True:
                # The slopes conserve mass. Adding the density to each column makes them regular.
                leap = np.linalg.solve(identity / time - slopes + density[:, None], change)
                length = np.abs(leap).sum()
                if length < SETTINGS.longest_leap and (density + leap > -1e-3 / len(density)).all():
                    break
                time /= 4
            density = simplex.normalise(np.maximum(density + leap, density / 100))
            is_close = time == longest_time and length < SETTINGS.blur
            if is_close and self.step(density)[1] <= SETTINGS.settled / 10:
                return self.confirmed(density)
            time = min(SETTINGS.time_growth * time, longest_time)
        return None

    def linearised(self, density: Floats) -> tuple[Floats, Floats]:
        """One step's change of the density (S,), and its Jacobian (S, S).

        The differences are those of the probabilities. Those of the flows would lose a slow leak to rounding.
        """
        rows, nudge, columns = self.rows_at(density), 1e-10, []
        change = _net_flows(*rows, self.rule, density)
        for vertex in np.eye(len(density)):
            nudged = self.rows_at(density + nudge * (vertex - density))
            if np.array_equal(nudged.starts, rows.starts) and np.array_equal(
                nudged.successors, rows.successors
            ):
                sway = _net_flows(*rows[:2], nudged.probabilities - rows.probabilities, self.rule, density)
            else:
                sway = _net_flows(*nudged, self.rule, density) - change
            columns.append(_net_flows(*rows, self.rule, vertex) + sway / nudge)
        return change, np.column_stack(columns)

    def leads_to(self, end: Floats, start: Floats) -> bool:
        """Whether the frozen chain at a path's end leads there from its start. Then any path does."""
        return _distance(chain_of(self.rows_at(end), self.rule).limit(start), end) <= 10 * SETTINGS.blur

    def is_stable(self, density: Floats) -> bool:
        """Whether a nudge dies away. The ODE also comes to rest where the steps would start to oscillate."""
        nudged = start = _nudged(density, SETTINGS.drift_tolerance)
        for _ in range(SETTINGS.first_review):
            nudged = self.step(nudged)[0]
        return _distance(nudged, density) <= 10 * _distance(start, density) + SETTINGS.settled

    def after_leaks(self, still: Floats) -> Floats | None:
        """Where a population that hardly moves ends up, or None if that depends on its path."""
        if (confirmed := self.confirmed(still)) is not None:
            return confirmed
        start = density = _without_traces(still)
        if self.step(start)[1] <= SETTINGS.settled and self.leaks_are_closing(start):
            return start
        share, heading = 1.0, np.zeros(len(still))
        for _ in range(SETTINGS.most_strides):
            limit = self.frozen_limit(density)
            share = share / 2 if (limit - density) @ heading < 0 else min(1.2 * share, 1.0)
            heading = limit - density
            distance = np.abs(heading).sum()
            if distance <= SETTINGS.settled:
                break
            # Short strides do not leap over the nearest invariant density.
            density = _without_traces(density + min(share, SETTINGS.longest_stride / distance) * heading)
        # Jitter keeps turning the heading, so that the strides shrink to nothing.
        if distance > (SETTINGS.settled if share > SETTINGS.blur else 10 * SETTINGS.blur):
            return None
        return limit if self.leads_to(density, start) else None

    def confirmed(self, still: Floats) -> Floats | None:
        """The density if its frozen chain stays there, with exact zeros in the states that empty."""
        traces = still < SETTINGS.trace
        for density in (_without_traces(still), still) if still[traces].any() else (still,):
            limit = self.frozen_limit(density)
            if _distance(limit, density) <= SETTINGS.blur:
                return simplex.normalise(np.where(traces, limit, density))
        return None

    def leaks_are_closing(self, density: Floats) -> bool:
        """Whether the slightest change of the density shuts a leak, as when a cell has all but filled up."""
        one, other = (self.frozen_limit(_nudged(density, sign * 100 * SETTINGS.trace)) for sign in (1, -1))
        return _distance(one, other) > SETTINGS.blur


@compiled
def _advance(
    starts: Ints, successors: Successors, probabilities: Floats, rule: Floats, density: Floats
) -> tuple[Floats, float]:
    arrivals = np.zeros(len(density))
    kernels.push(starts, successors, probabilities, rule, density, arrivals, (), ())
    total, movement = arrivals.sum(), 0.0
    for state in range(len(density)):
        # Where rows are linear in the density, a rounding error in its sum would double with each step.
        arrivals[state] /= total
        movement += abs(arrivals[state] - density[state])
    return arrivals, movement


@compiled
def _net_flows(
    starts: Ints, successors: Successors, probabilities: Floats, rule: Floats, density: Floats
) -> Floats:
    """One step's change of the density. Those who stay are left out, so a small change keeps its digits."""
    changes = np.zeros(len(density))
    for row in range(rule.size):
        state, action = divmod(row, rule.shape[1])
        for k in range(starts[row], starts[row + 1]):
            target = successors[k] if len(successors) else k - starts[row]
            if target != state:
                moved = density[state] * rule[state, action] * probabilities[k]
                changes[target] += moved
                changes[state] -= moved
    return changes


def _distance(one: Floats, other: Floats) -> float:
    return float(np.abs(one - other).sum())


def _grows(before: Floats, after: Floats) -> bool:
    return bool((after > before * (1 + SETTINGS.blur)).any())


def _nudged(density: Floats, share: float) -> Floats:
    return simplex.normalise(density * (1 + share * np.random.default_rng(0).normal(size=len(density))))


def _without_traces(density: Floats) -> Floats:
    return simplex.normalise(np.where(density < SETTINGS.trace, 0, density))
