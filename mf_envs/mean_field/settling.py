"""Where a population settles when its transitions depend on its own density.

Such dynamics may have several invariant densities, or unstable ones, so the population is followed step
by step. Newton's method only finishes an approach that is slow. A leak that is too slow to show in the
steps shows in the *frozen chain*: the Markov chain whose transitions stay as they are at one density.
"""

from collections.abc import Callable

import numpy as np

from mf_envs import simplex
from mf_envs.checks import Floats, Ints
from mf_envs.compiling import compiled
from mf_envs.mean_field import kernels
from mf_envs.mean_field.extrapolation import Extrapolation
from mf_envs.mean_field.markov_chains import chain_of
from mf_envs.mean_field.rows import Rows
from mf_envs.sampling import Successors

RowsAt = Callable[[Floats], Rows]

# The distance left to the limit, in the sum of absolute differences, at which the population has settled.
SETTLED = 1e-13
ROUNDING = 4e-16
FIRST_SHORTCUT, MAX_STEPS = 256, 2**16
LARGEST_JACOBIAN = 2000
NUDGE = 1e-7
MAX_EXTRAPOLATIONS = 80
# A smaller mass may be all that is left of a group that dies out.
TRACE = 1e-11
# Functions computed in float32 leave a jitter in each step, and blur the limit by somewhat more.
JITTER, BLUR = 1e-7, 1e-6
MAX_STRIDES, LONGEST_STRIDE = 400, 0.02


class UnsettledError(ValueError):
    """Under this policy the population of a stationary game reaches no invariant density."""


def settle(rows_at: RowsAt, rule: Floats, initial: Floats) -> Floats:
    """The invariant density (S,) that a population reaches from `initial` under the decision rule (S, A)."""

    def advance(density: Floats) -> Floats:
        return _advance(*rows_at(density), rule, density)[0]

    density, movement, leaks_untried = initial, np.inf, True
    landmark, shortcut, least_before, least = initial, FIRST_SHORTCUT, np.inf, np.inf
    for step in range(1, MAX_STEPS + 1):
        before, movement_before = density, movement
        density, movement = _advance(*rows_at(before), rule, before)
        least = min(least, movement)
        # A geometric approach has movement / (1 - rate) left to go. A tiny group that still grows,
        # such as the first cases of an epidemic, has not settled however little it moves.
        if (
            movement <= max(SETTLED * (1 - movement / movement_before), ROUNDING)
            and (density <= before * (1 + 1e-6)).all()
        ):
            if (limit := _after_leaks(rows_at, rule, density)) is not None:
                return limit
            break
        if step == shortcut:
            limit = _limit_of_constant_chain(rows_at, rule, density)
            if limit is None:
                limit = _attractor(advance, density, landmark)
            returning = np.abs(density - landmark).sum() < least * step / 8
            if limit is None and movement <= JITTER and least >= 0.9 * least_before:
                # More steps would show nothing new if this movement is rounding, or a leak.
                stalled = returning or movement <= ROUNDING or _confirmed(rows_at, rule, density) is None
                limit = density if stalled else None
            if limit is not None and leaks_untried and not _is_invaded(rows_at, rule, limit):
                if (limit := _after_leaks(rows_at, rule, limit)) is not None:
                    return limit
                leaks_untried = False
            if step >= 8 * FIRST_SHORTCUT and least >= 0.999 * least_before and returning:
                break
            landmark, shortcut, least_before, least = density, 2 * shortcut, least, np.inf
    raise UnsettledError(
        f"the population never settles under this policy, or too slowly to follow: after {step:,} steps its "
        f"density still moves by {movement / 2:.2g} in each. A stationary game has no score there; give it "
        "a horizon."
    )


def settle_near(rows_at: RowsAt, rule: Floats, guess: Floats) -> Floats | None:
    """An invariant density near `guess` by Anderson acceleration, or None if that fails.

    It takes few calls, but the population need not reach this density from its start.
    """
    density, extrapolation = guess.copy(), Extrapolation(len(guess))
    for _ in range(MAX_EXTRAPOLATIONS):
        arrivals, movement = _advance(*rows_at(density), rule, density)
        if movement <= SETTLED / 10:
            has_traces = ((arrivals > 0) & (arrivals < TRACE)).any()
            return _confirmed(rows_at, rule, arrivals) if has_traces else arrivals
        extrapolation.improve(density, arrivals)
    return None


def invariance_residual(rows: Rows, rule: Floats, density: Floats) -> float:
    """How far one step moves a density, in the sum of absolute differences."""
    return _advance(*rows, rule, density)[1]


@compiled
def _advance(
    starts: Ints, successors: Successors, probabilities: Floats, rule: Floats, density: Floats
) -> tuple[Floats, float]:
    """The next density, and its distance from this one."""
    arrivals = np.zeros(len(density))
    kernels.push(starts, successors, probabilities, rule, density, arrivals, (), ())
    total, movement = arrivals.sum(), 0.0
    for state in range(len(density)):
        # Where rows are linear in the density, a rounding error in its sum would double with each step.
        arrivals[state] /= total
        movement += abs(arrivals[state] - density[state])
    return arrivals, movement


def _after_leaks(rows_at: RowsAt, rule: Floats, still: Floats) -> Floats | None:
    """Where a population that hardly moves ends up, or None if that depends on a path too slow to follow."""
    if (confirmed := _confirmed(rows_at, rule, still)) is not None:
        return confirmed
    start = density = _without_traces(still)
    if invariance_residual(rows_at(start), rule, start) <= SETTLED and _leaks_are_closing(
        rows_at, rule, start
    ):
        return start
    share, heading = 1.0, np.zeros(len(still))
    for _ in range(MAX_STRIDES):
        limit = _frozen_limit(rows_at, rule, density)
        share = share / 2 if (limit - density) @ heading < 0 else min(1.2 * share, 1.0)
        heading = limit - density
        distance = np.abs(heading).sum()
        if distance <= SETTLED:
            break
        # Short strides do not leap over the nearest invariant density.
        density = _without_traces(density + min(share, LONGEST_STRIDE / distance) * heading)
    # Jitter keeps turning the heading, so that the strides shrink to nothing.
    if distance > (SETTLED if share > BLUR else 10 * BLUR):
        return None
    # The path is of no account if the chain at its end leads there from its start as well.
    directly = chain_of(rows_at(density), rule).limit(start)
    return limit if np.abs(directly - limit).sum() <= BLUR else None


def _confirmed(rows_at: RowsAt, rule: Floats, still: Floats) -> Floats | None:
    """The density if its frozen chain stays there, with exact zeros in the states that empty.

    A trace left in such a state would make the gap infinite where the policy takes a forbidden action.
    """
    traces = still < TRACE
    for density in (_without_traces(still), still) if still[traces].any() else (still,):
        limit = _frozen_limit(rows_at, rule, density)
        if np.abs(limit - density).sum() <= BLUR:
            return simplex.normalise(np.where(traces, limit, density))
    return None


def _leaks_are_closing(rows_at: RowsAt, rule: Floats, density: Floats) -> bool:
    """Whether the slightest change of the density shuts a leak, as when a cell has all but filled up."""
    change = 100 * TRACE * np.random.default_rng(0).normal(size=len(density))
    one, other = (
        _frozen_limit(rows_at, rule, simplex.normalise(density * (1 + sign * change))) for sign in (1, -1)
    )
    return bool(np.abs(one - other).sum() > BLUR)


def _is_invaded(rows_at: RowsAt, rule: Floats, density: Floats) -> bool:
    """Whether a tiny group multiplies: the more members it has, the more its frozen chain gives it."""
    if not ((density > 0) & (density < BLUR)).any():
        return False
    first = _frozen_limit(rows_at, rule, density)
    second = _frozen_limit(rows_at, rule, first)
    return bool(((density < first) & (first < BLUR) & (second > first * (1 + 10 * BLUR))).any())


def _frozen_limit(rows_at: RowsAt, rule: Floats, density: Floats) -> Floats:
    return chain_of(rows_at(density), rule).limit(density)


def _without_traces(density: Floats) -> Floats:
    return simplex.normalise(np.where(density < TRACE, 0, density))


def _limit_of_constant_chain(rows_at: RowsAt, rule: Floats, density: Floats) -> Floats | None:
    """The long-run average, if the moves that the population makes ignore its density.

    That is so where a function returns fixed transitions, which may be periodic.
    """
    rows = rows_at(density)
    limit = chain_of(rows, rule).limit(density)
    generic = np.random.default_rng(0).random(len(density)) * (limit + density > 0)
    expected = rows.push(rule, generic)
    for other in (limit, rows.push(rule, density)):
        if np.abs(rows_at(other).push(rule, generic) - expected).sum() > ROUNDING * len(density):
            return None
    return limit


def _attractor(advance: Callable[[Floats], Floats], density: Floats, earlier: Floats) -> Floats | None:
    """The stable fixed point that the population is heading for, if Newton's method finds one."""
    if len(density) > LARGEST_JACOBIAN:
        return None
    limit = density
    for _ in range(60):
        arrivals = advance(limit)
        # Row s is the response to moving a little mass to state s, from all states in proportion.
        nudged = (1 - NUDGE) * limit + NUDGE * np.eye(len(limit))
        jacobian = (np.array([advance(row) for row in nudged]) - arrivals) / NUDGE
        # Only states that hold agents matter: nobody is there to set off an instability elsewhere.
        occupied = np.ix_(density > 0, density > 0)
        system = np.eye(len(limit)) - jacobian
        left, strengths, _ = np.linalg.svd(system[occupied].T)
        # A direction with no restoring force is a conserved quantity, such as each type's mass.
        conserved = left[:, strengths < 1e-8].T
        equations = np.vstack([system[occupied].T, conserved])
        residuals = np.append((arrivals - limit)[density > 0], conserved @ (density - limit)[density > 0])
        correction = np.zeros(len(limit))
        correction[density > 0] = np.linalg.lstsq(equations, residuals)[0]
        limit = np.maximum(limit + correction, 0)
        limit /= limit.sum()
        if np.abs(correction).sum() <= SETTLED or np.abs(arrivals - limit).sum() <= ROUNDING:
            break
    ahead = limit - density
    way = density + np.linspace(0, 0.9, 10)[:, None] * ahead
    moves = np.array([advance(point) - point for point in way])
    found = (
        np.abs(advance(limit) - limit).sum() <= SETTLED
        and np.abs(np.linalg.eigvals(jacobian[occupied])).max() <= 1 + NUDGE
        and np.abs(ahead).sum() < np.abs(limit - earlier).sum()
        and (moves @ ahead > 0).all()
        # Among a continuum of fixed points, as when an epidemic ends, the path decides which is reached.
        and np.abs(moves[:, density > 0] @ conserved.T).sum() <= 1e-6 * np.abs(moves).sum()
    )
    return limit if found else None
