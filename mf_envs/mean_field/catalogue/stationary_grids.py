"""Bench-MFG's stationary games on a square grid."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.catalogue import grids, parameters
from mf_envs.mean_field.catalogue.aversion import crowd_aversion
from mf_envs.mean_field.model import MeanFieldModel

MOVES = np.array([(1, 0), (0, 1), (-1, 0), (0, -1), (0, 0)])
MOVE_NAMES = ("next row", "next column", "previous row", "previous column", "stay")
LOG_FLOOR = 1e-12


def stationary_four_rooms(
    size: int = 11, aversion: float = 1.0, discount: float = 0.9, initial: ArrayLike | None = None
) -> MeanFieldModel:
    """Spread out over four rooms. A random move is added to each move, and a blocked sum stays put.

    Args:
        size: The side of the grid. Its middle row and column are walls, with a door in each half.
        aversion: The weight of the crowding cost -log μ(s).
        discount: The discount for each step.
        initial: The start distribution; uniform by default. Those who start in a wall soon leave it.
    """
    size = checks.whole_number("size", size, 5)
    parameters.refuse_large_game(1, size * size, len(MOVES), len(MOVES))
    middle, cells = size // 2, grids.cells((size, size))
    walls = np.zeros((size, size), dtype=bool)
    walls[middle] = True
    walls[middle, [middle // 2, (middle + size) // 2]] = False
    walls |= walls.T
    aims = cells[:, None, None] + MOVES[:, None] + MOVES
    blocked = np.pad(walls, 2, constant_values=True)[aims[..., 0] + 2, aims[..., 1] + 2]
    successors = np.where(blocked, np.arange(size * size)[:, None, None], aims @ [size, 1])
    table = np.zeros(successors.shape[:2])
    return MeanFieldModel(
        None,
        parameters.start(initial, size, size),
        len(MOVES),
        np.full(successors.shape, 1 / len(MOVES)),
        crowd_aversion(table, checks.real_number("aversion", aversion), offset=0.0, floor=LOG_FLOOR),
        discount=discount,
        action_names=MOVE_NAMES,
        successors=successors,
        coordinates=cells,
    )


def kinetic_congestion(
    size: int = 5,
    capacity: float = 0.18,
    move_cost: float = 0.1,
    discount: float = 0.9,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Reach the last corner through a crowd that blocks the way. Each step elsewhere costs 1.

    Args:
        size: The side of the grid.
        capacity: A move into a cell fails with probability its density over this, or always if fuller.
        move_cost: The cost of any action but staying.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    size, capacity = checks.whole_number("size", size), checks.positive("capacity", capacity)
    parameters.refuse_large_game(1, size * size, len(MOVES), 2)
    states, aims = np.arange(size * size)[:, None], grids.destinations((size, size), MOVES, "clip")

    def transition(h: int, density: Floats) -> Floats:
        outcomes = np.empty((len(density), 2))
        outcomes[:, 0] = np.minimum(density / capacity, 1)
        outcomes[:, 1] = 1 - outcomes[:, 0]
        return outcomes.take(aims, axis=0)

    return MeanFieldModel(
        None,
        parameters.start(initial, size, size),
        len(MOVES),
        transition,
        -1.0 * (states < len(states) - 1) - checks.real_number("move_cost", move_cost) * MOVES.any(axis=1),
        discount=discount,
        action_names=MOVE_NAMES,
        successors=np.stack(np.broadcast_arrays(states, aims), axis=-1),
        coordinates=grids.cells((size, size)),
    )
