"""The beach bar of Perrin et al. (2020), as MFGLib sets it."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.mean_field.catalogue import grids, parameters
from mf_envs.mean_field.catalogue.aversion import crowd_aversion
from mf_envs.mean_field.model import MeanFieldModel

MOVES = np.array([-1, 0, 1])


def beach_bar(
    horizon: int = 3,
    size: int = 4,
    bar: int | None = None,
    noise: float = 0.5,
    log_offset: float = 1e-20,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Find a place on a beach that is near the bar and away from the crowd.

    Args:
        horizon: The number of decisions.
        size: The number of places on the beach.
        bar: The bar's place; the middle by default.
        noise: The probability that a random step left or right is added to a move.
        log_offset: What is added to the density before its logarithm is taken.
        initial: The start distribution; uniform by default.
    """
    size = checks.whole_number("size", size)
    parameters.refuse_large_game(horizon, size, len(MOVES), len(MOVES))
    bar = size // 2 if bar is None else checks.index("bar", bar, size)
    noise = checks.real_number("noise", noise, 0, 1)
    # As in MFGLib, distance is measured round a ring although walking stops at the two ends.
    along = np.abs(np.arange(size) - bar)
    table = -np.minimum(along, size - along)[:, None] - np.abs(MOVES) / size
    reward = crowd_aversion(table, 1.0, checks.positive("log_offset", log_offset))
    successors = grids.destinations((size,), np.add.outer(MOVES, MOVES)[..., None], "clip")
    return MeanFieldModel(
        horizon,
        parameters.start(initial, size),
        len(MOVES),
        np.broadcast_to([noise / 2, 1 - noise, noise / 2], successors.shape),
        reward,
        successors=successors,
        coordinates=grids.cells((size,)),
    )
