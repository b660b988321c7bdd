"""The beach bar that may close, of Perrin et al. (2020), as MFAX sets it."""

import math

import numpy as np

from mf_envs import checks
from mf_envs.checks import Ints
from mf_envs.mean_field.catalogue import grids, parameters
from mf_envs.mean_field.catalogue.aversion import crowd_aversion
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.schedules import Scheduled
from mf_envs.mean_field.timeline import Shocks

MOVES, NOISE = np.arange(-5, 6), np.arange(-2, 3)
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
    parameters.refuse_large_game(horizon * len(bars), size, len(MOVES), len(NOISE) * len(bars))
    checks.refuse_oversize("the shocks' transitions", horizon, 2 * len(bars), 2 * len(bars))
    states, steps, toss = np.arange(size - 1), np.arange(horizon), horizon // 2
    places, is_open = np.divmod(np.arange(2 * len(bars)), 2)

    changes = np.tile(np.eye(2 * len(bars)), (horizon - 1, 1, 1))
    changes[toss - 1] = (places[:, None] == places) / 2
    distances = np.abs(states + (states >= bars[:, None]) - bars[:, None])[:, None]
    by_state = -OUTLOOKS[:, :1] * distances - OUTLOOKS[:, 1:] * size * (distances == 1)
    tables = by_state.reshape(-1, size - 1, 1) - np.abs(MOVES) / size
    outlooks = np.where(is_open, np.where(steps[:, None] == toss - 1, AT_RISK, OPEN), CLOSED)
    table = Scheduled(tables, len(OUTLOOKS) * places + outlooks)
    moves = [parameters.sparse_moves(_arrivals(states, cell), NOISE_PROBABILITIES) for cell in bars.tolist()]
    return MeanFieldModel(
        horizon,
        parameters.start(None, size - 1),
        len(MOVES),
        Scheduled(moves, places[None]),
        crowd_aversion(table, aversion, LOG_OFFSET) if checks.real_number("aversion", aversion) else table,
        discount=discount,
        shocks=Shocks(is_open / len(bars), changes),
        action_names=[f"{move:+}" for move in MOVES],
        coordinates=grids.cells((size - 1,)),
    )


def _arrivals(states: Ints, bar: int) -> Ints:
    """(S, A, K) where each move and then each noise leads. Neither gets past the bar or off the beach."""
    left = (states < bar)[:, None, None]
    low, high = np.where(left, 0, bar), np.where(left, bar - 1, len(states) - 1)
    return np.clip(np.clip(states[:, None, None] + MOVES[:, None], low, high) + NOISE, low, high)
