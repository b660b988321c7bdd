"""Where a population settles when its transitions depend on its own density.

Such dynamics may have several invariant densities, or unstable ones, so the population is followed step
by step. Newton's method only finishes an approach that is slow.
"""

from collections.abc import Callable

import numpy as np

from mf_envs.checks import Floats, Ints
from mf_envs.compiling import compiled
from mf_envs.mean_field import kernels
from mf_envs.mean_field.extrapolation import Extrapolation
from mf_envs.mean_field.markov_chains import chain_of
from mf_envs.mean_field.transitions import Rows
from mf_envs.sampling import Successors

RowsAt = Callable[[Floats], Rows]

# The distance left to the limit, in the sum of absolute differences, at which the population has settled.
SETTLED = 1e-13
ROUNDING = 4e-16
FIRST_SHORTCUT, MAX_STEPS = 256, 2**16
LARGEST_JACOBIAN = 2000
NUDGE = 1e-7
MAX_EXTRAPOLATIONS = 80


class UnsettledError(ValueError):
    """Under this policy the population of a stationary game reaches no invariant density."""


def settle(rows_at: RowsAt, rule: Floats, initial: Floats) -> Floats:
    """The invariant density (S,) that a population reaches from `initial` under the decision rule (S, A)."""

    def advance(density: Floats) -> Floats:
        return _advance(*rows_at(density), rule, density)[0]

    density, movement = initial, np.inf
    landmark, shortcut, least_before, least = initial, FIRST_SHORTCUT, np.inf, np.inf
    for step in range(1, MAX_STEPS + 1):
        before, movement_before = density, movement
        density, movement = _advance(*rows_at(before), rule, before)
        least = min(least, movement)
        # A geometric approach has movement / (1 - rate) left to go. A tiny group that still grows,
        # such as the first cases of an epidemic, has not settled however little it moves.
        if movement <= max(SETTLED * (1 - movement / movement_before), ROUNDING) and (
            (density <= before * (1 + 1e-6)).all() or step >= FIRST_SHORTCUT * 8
        ):
            return density
        if step == shortcut:
            limit = _limit_of_constant_chain(rows_at, rule, density)
            if limit is None:
                limit = _attractor(advance, density, landmark)
            if limit is not None:
                return limit
            returning = np.abs(density - landmark).sum() < least * step / 8
            if step >= 8 * FIRST_SHORTCUT and least >= 0.999 * least_before and returning:
                break
            landmark, shortcut, least_before, least = density, 2 * shortcut, least, np.inf
    # Functions computed in float32 leave a jitter that never dies down.
    if movement <= 1e-7 and least >= 0.5 * least_before and np.abs(density - landmark).sum() <= 1e-6:
        return density
    raise UnsettledError(
        f"the population never settles under this policy: after {step:,} steps its density still moves "
        f"by {movement / 2:.2g} in each. A stationary game has no score there; give it a horizon."
    )


def settle_near(rows_at: RowsAt, rule: Floats, guess: Floats) -> Floats | None:
    """An invariant density near `guess` by Anderson acceleration, or None if that fails.

    It takes few calls, but the population need not reach this density from its start.
    """
    density, extrapolation = guess.copy(), Extrapolation(len(guess))
    for _ in range(MAX_EXTRAPOLATIONS):
        arrivals, movement = _advance(*rows_at(density), rule, density)
        if movement <= SETTLED / 10:
            return arrivals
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
