"""Crowd aversion on a circle, from Almulla, Ferreira and Gomes (2017), as OpenSpiel discretises it."""

import math

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks, simplex
from mf_envs.mean_field.catalogue import grids, parameters
from mf_envs.mean_field.catalogue.aversion import crowd_aversion, places_and_moves
from mf_envs.mean_field.model import MeanFieldModel

LOG_OFFSET = 1e-15


def periodic_aversion(
    horizon: int = 20,
    size: int = 21,
    max_move: int = 10,
    dt: float = 0.01,
    volatility: float = 1.0,
    aversion: float = 1.0,
    move_cost: float = 1.0,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Climb a periodic landscape at a quadratic cost of speed, and keep away from the crowd.

    Args:
        horizon: The number of decisions.
        size: The number of grid points from 0 to 1.
        max_move: The most grid points that a move covers.
        dt: The length of a step.
        volatility: The size of the noise.
        aversion: The weight of the crowding cost.
        move_cost: The weight of the squared speed.
        initial: The start distribution; uniform by default.
    """
    size, max_move = checks.whole_number("size", size, 2), checks.whole_number("max_move", max_move, 0)
    parameters.refuse_large_game(horizon, size, 2 * max_move + 1, 2 * max_move + 1)
    dt, volatility = checks.positive("dt", dt), checks.positive("volatility", volatility)
    aversion = checks.real_number("aversion", aversion)
    dx, moves = 1 / (size - 1), np.arange(-max_move, max_move + 1)
    angles = 2 * math.pi * dx * np.arange(size)
    landscape = 2 * math.pi**2 * (volatility * np.sin(angles) - np.cos(angles) ** 2)
    landscape += 2 / volatility**2 * np.sin(angles)
    # The aversion is to mass per length: log(μ/dx + ε) = log(μ + ε·dx) - log(dx).
    table = places_and_moves(
        horizon,
        dt * (landscape + aversion * math.log(dx)),
        dt * checks.real_number("move_cost", move_cost) * (moves * dx / dt) ** 2 / 2,
    )
    reward = crowd_aversion(table, dt * aversion, LOG_OFFSET * dx)
    successors = grids.destinations((size,), np.add.outer(moves, moves)[..., None], "wrap")
    noise = simplex.softmax(-((moves * dx / volatility) ** 2) / (2 * dt))
    return MeanFieldModel(
        horizon,
        parameters.start(initial, size),
        len(moves),
        np.broadcast_to(noise, successors.shape),
        reward,
        successors=successors,
        coordinates=grids.cells((size,)),
    )
