"""The building evacuation of Perolat et al. (2021), as MFGLib sets it."""

import math

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.mean_field.catalogue import grids, parameters
from mf_envs.mean_field.catalogue.aversion import crowd_aversion
from mf_envs.mean_field.model import MeanFieldModel

MOVES = np.array([(0, 1, 0), (0, -1, 0), (0, 0, -1), (0, 0, 1), (-1, 0, 0), (1, 0, 0)])
DOWNSTAIRS, UPSTAIRS = 4, 5


def building_evacuation(
    horizon: int = 4,
    n_floors: int = 5,
    length: int = 10,
    width: int = 10,
    aversion: float = 1.0,
    safety_reward: float = 10.0,
    log_floor: float = 1e-20,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Reach the ground floor by a staircase in one corner, and keep away from the crowd.

    Args:
        horizon: The number of decisions.
        n_floors: The number of floors.
        length: The rows of each floor.
        width: The columns of each floor.
        aversion: The weight of the crowding cost -log μ(s).
        safety_reward: The reward for a step on the ground floor.
        log_floor: The least density whose logarithm is taken.
        initial: The start distribution; uniform by default.
    """
    sizes = {"n_floors": n_floors, "length": length, "width": width}
    shape = tuple(checks.whole_number(name, size) for name, size in sizes.items())
    parameters.refuse_large_game(horizon, math.prod(shape), len(MOVES), 1)
    cells = grids.cells(shape)
    successors = grids.destinations(shape, MOVES, "clip")
    for action, stairs in ((DOWNSTAIRS, (0, 0)), (UPSTAIRS, (length - 1, width - 1))):
        elsewhere = np.flatnonzero((cells[:, 1:] != stairs).any(axis=1))
        successors[elsewhere, action] = elsewhere
    reward = crowd_aversion(
        checks.real_number("safety_reward", safety_reward) * (cells[:, :1] == 0).repeat(len(MOVES), axis=1),
        checks.real_number("aversion", aversion),
        offset=0.0,
        floor=checks.positive("log_floor", log_floor),
    )
    return MeanFieldModel(
        horizon,
        parameters.start(initial, *shape),
        len(MOVES),
        np.ones((*successors.shape, 1)),
        reward,
        successors=successors[..., None],
        coordinates=cells,
    )
