"""Bench-MFG's stationary games on a line of cells, along which agents step left or right."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.catalogue import grids, parameters
from mf_envs.mean_field.catalogue.aversion import linear_congestion
from mf_envs.mean_field.model import MeanFieldModel

MOVES = np.array([-1, 0, 1])
SLIPS = (0.025, 0.95, 0.025)


def no_interaction(
    size: int = 7, move_cost: float = 0.1, discount: float = 0.9, initial: ArrayLike | None = None
) -> MeanFieldModel:
    """Walk to the right end, which pays most. The crowd does not matter, so this is an ordinary MDP.

    Args:
        size: The number of cells.
        move_cost: The cost of a step.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    return _line(_cells(size), move_cost, 0.0, discount, initial)


def lasry_lions(
    size: int = 7,
    move_cost: float = 2.0,
    attraction: float = 3.0,
    aversion: float = 40.0,
    discount: float = 0.9,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Stay near the centre and away from the crowd. The game is monotone, so its equilibrium is unique.

    Args:
        size: The number of cells.
        move_cost: The cost of a step.
        attraction: The cost of the squared distance to the centre.
        aversion: The cost of the density in one's own cell.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    places = -checks.real_number("attraction", attraction) * (_cells(size) - size // 2) ** 2
    return _line(places, move_cost, checks.real_number("aversion", aversion), discount, initial)


def two_bars(
    size: int = 7,
    bars: ArrayLike = (2, 4),
    move_cost: float = 4.0,
    attraction: float = 20.0,
    company: float = 5.0,
    discount: float = 0.9,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Get to either of two bars, and enjoy company. There are several equilibria.

    Args:
        size: The number of cells.
        bars: The bars' cells.
        move_cost: The cost of a step.
        attraction: The cost of the distance to the nearest bar.
        company: The reward for the density in one's own cell.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    distances = np.abs(_cells(size)[:, None] - checks.indices("a bar", bars, size).ravel()).min(axis=1)
    places = -checks.real_number("attraction", attraction) * distances
    return _line(places, move_cost, -checks.real_number("company", company), discount, initial)


def _cells(size: int) -> Floats:
    parameters.refuse_large_game(1, checks.whole_number("size", size), len(MOVES), len(SLIPS))
    return np.arange(size, dtype=np.float64)


def _line(
    places: Floats, move_cost: float, aversion: float, discount: float, initial: ArrayLike | None
) -> MeanFieldModel:
    size = len(places)
    table = places[:, None] - checks.real_number("move_cost", move_cost) * np.abs(MOVES)
    successors = grids.destinations((size,), np.add.outer(MOVES, MOVES)[..., None], "clip")
    return MeanFieldModel(
        None,
        parameters.start(initial, size),
        len(MOVES),
        np.broadcast_to(SLIPS, successors.shape),
        linear_congestion(table, aversion) if aversion else table,
        discount=discount,
        action_names=["left", "stay", "right"],
        successors=successors,
        coordinates=grids.cells((size,)),
    )
