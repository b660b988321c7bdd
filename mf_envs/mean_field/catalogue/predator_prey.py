"""Populations that chase each other round a cycle, from Perolat et al. (2021), as OpenSpiel sets them."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import grids, parameters
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.rewards import Batched

# Each move is (population, row, column): nobody changes population.
MOVES = np.array([(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, -1, 0), (0, 0, -1)])
CORNERS = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
LOG_OFFSET = 1e-25


def predator_prey(
    horizon: int = 10,
    size: int = 5,
    n_populations: int = 3,
    interactions: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    geometry: str = "square",
    noise: float = 0.8,
    aversion: float = 1.0,
) -> MeanFieldModel:
    """Equal populations on one grid. Each seeks its prey, flees its predator and avoids its own kind.

    A state is (population, row, column). interactions[i, j] is what a member of population i earns
    for the share of population j that is in its cell, and `starts` has one cell for each population.

    Args:
        horizon: The number of decisions.
        size: The side of the grid.
        n_populations: The number of populations.
        interactions: The payoffs between populations; by default a cycle of hunters.
        starts: Each population's first (row, column); by default the corners.
        geometry: "square" or "torus".
        noise: The probability that a random step follows each move.
        aversion: The weight of the cost of crowding by one's own kind.
    """
    size, n_populations = (
        checks.whole_number("size", size),
        checks.whole_number("n_populations", n_populations),
    )
    shape = (n_populations, size, size)
    parameters.refuse_large_game(horizon, n_populations * size * size, len(MOVES), len(MOVES))
    checks.refuse_oversize("the interactions", n_populations, n_populations)
    torus = checks.one_of("geometry", geometry, ("square", "torus")) == "torus"
    noise, aversion = checks.real_number("noise", noise, 0, 1), checks.real_number("aversion", aversion)
    if interactions is None:
        interactions = _food_cycle(n_populations)
    payoffs = checks.finite("interactions", interactions, (n_populations, n_populations))
    if starts is None:
        starts = (size - 1) * CORNERS[np.arange(n_populations) % len(CORNERS)]
    rows, columns = grids.positions("starts", starts, n_populations, shape[1:]).T
    initial = np.zeros(shape)
    initial[np.arange(n_populations), rows, columns] = 1 / n_populations

    def reward(steps: Ints, densities: Floats) -> Floats:
        shares = n_populations * densities.reshape(len(steps), n_populations, -1)
        by_state = payoffs @ shares - aversion * np.log(shares + LOG_OFFSET)
        return by_state.reshape(len(steps), -1, 1).repeat(len(MOVES), axis=2)

    moved = grids.destinations(shape, MOVES, "wrap" if torus else "clip")
    successors, cells = moved[moved], grids.cells(shape)
    return MeanFieldModel(
        horizon,
        initial.ravel(),
        len(MOVES),
        np.broadcast_to([1 - noise] + [noise / 4] * 4, successors.shape),
        Batched(reward),
        successors=successors,
        coordinates=cells,
        types=cells[:, 0],
    )


def _food_cycle(n_populations: int) -> Floats:
    """Each population hunts the one before it, and with three or more the first hunts the last."""
    hunts = np.eye(n_populations, k=-1)
    hunts[0, -1] = n_populations > 2
    return hunts - hunts.T
