"""A beach bar in two dimensions whose bar wanders, after Perolat et al. (2021), as MFGLib sets it."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Ints
from mf_envs.mean_field.catalogue import grids, mersenne, parameters
from mf_envs.mean_field.catalogue.aversion import crowd_aversion
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.schedules import Scheduled

MOVES = np.array([(1, 0), (-1, 0), (0, 1), (0, -1), (0, 0)])


def crowd_motion(
    horizon: int = 4,
    length: int = 20,
    width: int = 20,
    bar_period: int = 2,
    attraction: float = 10.0,
    noise: float = 0.5,
    log_offset: float = 1e-10,
    instance: int = 0,
    bar_path: ArrayLike | None = None,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Follow a moving bar across a floor, and keep away from the crowd.

    Args:
        horizon: The number of decisions.
        length: The rows of the floor.
        width: The columns of the floor.
        bar_period: The number of steps between two moves of the bar.
        attraction: The weight of nearness to the bar.
        noise: The probability that a random step is added to a move.
        log_offset: What is added to the density before its logarithm is taken.
        instance: The seed of the bar's random walk.
        bar_path: The bar's (row, column) at each step, in place of that walk.
        initial: The start distribution; uniform by default.
    """
    shape = checks.whole_number("length", length), checks.whole_number("width", width)
    parameters.refuse_large_game(horizon, shape[0] * shape[1], len(MOVES), len(MOVES))
    noise = checks.real_number("noise", noise, 0, 1)
    if bar_path is None:
        bar_path = _wander(horizon, shape, checks.whole_number("bar_period", bar_period), instance)
    bars, phases = np.unique(
        grids.positions("bar_path", bar_path, horizon, shape), axis=0, return_inverse=True
    )
    cells = grids.cells(shape)
    closeness = 1 - np.abs(cells - bars[:, None]).sum(axis=-1) / sum(shape)
    tables = checks.real_number("attraction", attraction) * closeness[..., None].repeat(len(MOVES), axis=-1)
    reward = crowd_aversion(Scheduled(tables, phases.ravel()), 1.0, checks.positive("log_offset", log_offset))
    successors = grids.destinations(shape, MOVES[:, None] + MOVES, "clip")
    return MeanFieldModel(
        horizon,
        parameters.start(initial, *shape),
        len(MOVES),
        np.broadcast_to([noise / 4] * 4 + [1 - noise], successors.shape),
        reward,
        successors=successors,
        coordinates=cells,
    )


def _wander(horizon: int, shape: grids.Shape, period: int, instance: int) -> Ints:
    """From the centre, one random diagonal step every `period` steps, unless it would leave the floor."""
    n_moves = (horizon - 1) // period
    diagonals = 2 * (mersenne.words(instance, 2 * n_moves) % 2).astype(np.int64).reshape(-1, 2) - 1
    stops = [np.array(shape) // 2]
    for diagonal in diagonals:
        target = stops[-1] + diagonal
        stops.append(target if (target >= 0).all() and (target < shape).all() else stops[-1])
    return np.array(stops)[np.arange(horizon) // period]
