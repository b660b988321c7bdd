"""The games with common noise, as MFAX sets them."""

import math

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import shared
from mf_envs.mean_field.catalogue.shared import crowd_aversion
from mf_envs.mean_field.evaluation.rows import Rows
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.rewards import Batched
from mf_envs.mean_field.models.timeline import Scheduled, Shocks
from mf_envs.numerics import simplex

# The beach bar that may close, of Perrin et al. (2020), as MFAX sets it.

BAR_MOVES, BAR_NOISE = np.arange(-5, 6), np.arange(-2, 3)
NOISE_PROBABILITIES = np.array([0.05, 0.1, 0.7, 0.1, 0.05])
LOG_OFFSET = 1e-20
# Whether the bar is open now, and the probability that it is closed at the next step.
OUTLOOKS = np.array([(0, 1.0), (1, 0.0), (1, 0.5)])
CLOSED, OPEN, AT_RISK = range(3)


def noisy_beach_bar(
    horizon: int = 30, size: int = 101, bar: int | None = None, aversion: float = 0.0, discount: float = 0.99
) -> MeanFieldModel:
    """Get near a bar while it is open, but not right beside it if it closes, as a coin decides halfway.

    Nobody stands in the bar's own cell, so the states are the other `size` - 1, from left to right.
    The shock is 2·k + 1 while the bar is open at the k-th of its possible places, and 2·k once closed.

    Args:
        horizon: The number of decisions. The coin is tossed at step `horizon` // 2.
        size: The number of cells on the beach.
        bar: The bar's cell. By default it is common noise too, uniform on the middle half of the beach.
        aversion: The weight of the crowding cost -log μ(s). MFAX has none, and Perrin et al. have 1.
        discount: The discount for each step.
    """
    size, horizon = checks.whole_number("size", size, 3), checks.whole_number("horizon", horizon, 2)
    bars = (
        np.arange(size // 4, math.ceil(0.75 * size))
        if bar is None
        else np.array([checks.index("bar", bar, size)])
    )
    shared.refuse_large_game(horizon * len(bars), size, len(BAR_MOVES), len(BAR_NOISE) * len(bars))
    checks.refuse_oversize("the shocks' transitions", horizon, 2 * len(bars), 2 * len(bars))
    states, steps, toss = np.arange(size - 1), np.arange(horizon), horizon // 2
    places, is_open = np.divmod(np.arange(2 * len(bars)), 2)

    changes = np.tile(np.eye(2 * len(bars)), (horizon - 1, 1, 1))
    changes[toss - 1] = (places[:, None] == places) / 2
    distances = np.abs(states + (states >= bars[:, None]) - bars[:, None])[:, None]
    by_state = -OUTLOOKS[:, :1] * distances - OUTLOOKS[:, 1:] * size * (distances == 1)
    tables = by_state.reshape(-1, size - 1, 1) - np.abs(BAR_MOVES) / size
    outlooks = np.where(is_open, np.where(steps[:, None] == toss - 1, AT_RISK, OPEN), CLOSED)
    table = Scheduled(tables, len(OUTLOOKS) * places + outlooks)
    moves = [Rows.of(_arrivals(states, cell), NOISE_PROBABILITIES) for cell in bars.tolist()]
    return MeanFieldModel(
        horizon,
        shared.start(None, size - 1),
        len(BAR_MOVES),
        Scheduled(moves, places[None]),
        crowd_aversion(table, aversion, LOG_OFFSET) if checks.real_number("aversion", aversion) else table,
        discount=discount,
        shocks=Shocks(is_open / len(bars), changes),
        action_names=[f"{move:+}" for move in BAR_MOVES],
        coordinates=shared.cells((size - 1,)),
    )


def _arrivals(states: Ints, bar: int) -> Ints:
    """(S, A, K) where each move and then each noise leads. Neither gets past the bar or off the beach."""
    left = (states < bar)[:, None, None]
    low, high = np.where(left, 0, bar), np.where(left, bar - 1, len(states) - 1)
    return np.clip(np.clip(states[:, None, None] + BAR_MOVES[:, None], low, high) + BAR_NOISE, low, high)


# The linear-quadratic game with common noise of Perrin et al. (2020), as MFAX sets it.

LQ_MOVES = LQ_NOISE = np.arange(-3, 4)
# The common push lasts until this step, and returns the other way after that one.
PUSH_ENDS, PUSH_RETURNS = 8, 20
MOVE_COST, ALIGNMENT, DISTANCE_COST, LAST_DISTANCE_COST = 0.5, 0.1, 0.25, 0.5


def noisy_linear_quadratic(
    horizon: int = 30,
    size: int = 99,
    sigma: float = 1.0,
    correlation: float = 0.5,
    push: float = 10.0,
    discount: float = 0.99,
) -> MeanFieldModel:
    """Keep near the population's mean position, while a coin decides which way all are pushed.

    Args:
        horizon: The number of decisions.
        size: The number of positions on the line.
        sigma: The size of all noise, common and individual.
        correlation: The weight ρ of the common noise; each agent's own has √(1 - ρ²).
        push: The size of the common noise, before those weights.
        discount: The discount for each step.
    """
    size = checks.whole_number("size", size)
    shared.refuse_large_game(horizon, size, len(LQ_MOVES), len(LQ_NOISE))
    sigma, rho = checks.real_number("sigma", sigma, 0), checks.real_number("correlation", correlation, 0, 1)
    positions, steps = np.arange(size), np.arange(horizon)

    # Phases 0, 1 and 2 are a push down, none and a push up. Shocks 0 and 1 are z = -1 and z = 1.
    phases = 1 + np.outer(1 * (steps > PUSH_RETURNS) - (steps < PUSH_ENDS), [-1, 1])
    pushes = sigma * rho * checks.real_number("push", push) * np.array([-1, 0, 1])
    aims = np.clip(pushes[:, None, None] + positions[:, None] + LQ_MOVES, 0, size - 1)
    arrivals = np.clip(np.rint(aims[..., None] + sigma * math.sqrt(1 - rho**2) * LQ_NOISE), 0, size - 1)
    noise = simplex.softmax(-(LQ_NOISE**2) / 2)
    mean_arrivals = arrivals @ noise
    transitions = [Rows.of(part.astype(np.int64), noise) for part in arrivals]

    # The reward is a quadratic in the distance to the next mean, with other coefficients at the last step.
    running = (steps < horizon - 1)[:, None]
    constant, linear = running * -MOVE_COST * LQ_MOVES**2, running * ALIGNMENT * LQ_MOVES
    quadratic = -np.where(running, DISTANCE_COST, LAST_DISTANCE_COST)

    def reward(h: Ints, densities: Floats, z: Ints) -> Floats:
        next_means = np.einsum("nsa,nsa->n", densities, mean_arrivals[phases[h, z]])
        distances = (next_means[:, None] - positions)[..., None]
        return constant[h, None] + distances * (linear[h, None] + quadratic[h, None] * distances)

    def gradient(h: int, density: Floats, weights: Floats, z: int) -> Floats:
        ahead = mean_arrivals[phases[h, z]]
        distances = (density * ahead).sum() - positions[:, None]
        return (weights * (linear[h] + 2 * quadratic[h] * distances)).sum() * ahead

    return MeanFieldModel(
        horizon,
        shared.start(None, size),
        len(LQ_MOVES),
        Scheduled(transitions, phases),
        Batched(reward, gradient),
        coupling="state_action",
        discount=discount,
        shocks=Shocks([0.5, 0.5], np.eye(2)),
        action_names=[f"{move:+}" for move in LQ_MOVES],
        coordinates=shared.cells((size,)),
    )
