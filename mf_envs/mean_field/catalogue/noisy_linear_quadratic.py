"""The linear-quadratic game with common noise of Perrin et al. (2020), as MFAX sets it."""

import math

import numpy as np

from mf_envs import checks, simplex
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import grids, parameters
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.rewards import Batched
from mf_envs.mean_field.schedules import Scheduled
from mf_envs.mean_field.timeline import Shocks

MOVES = NOISE = np.arange(-3, 4)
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
    parameters.refuse_large_game(horizon, size, len(MOVES), len(NOISE))
    sigma, rho = checks.real_number("sigma", sigma, 0), checks.real_number("correlation", correlation, 0, 1)
    positions, steps = np.arange(size), np.arange(horizon)

    # Phases 0, 1 and 2 are a push down, none and a push up. Shocks 0 and 1 are z = -1 and z = 1.
    phases = 1 + np.outer(1 * (steps > PUSH_RETURNS) - (steps < PUSH_ENDS), [-1, 1])
    pushes = sigma * rho * checks.real_number("push", push) * np.array([-1, 0, 1])
    aims = np.clip(pushes[:, None, None] + positions[:, None] + MOVES, 0, size - 1)
    arrivals = np.clip(np.rint(aims[..., None] + sigma * math.sqrt(1 - rho**2) * NOISE), 0, size - 1)
    noise = simplex.softmax(-(NOISE**2) / 2)
    mean_arrivals = arrivals @ noise
    transitions = [parameters.sparse_moves(part.astype(np.int64), noise) for part in arrivals]

    # The reward is a quadratic in the distance to the next mean, with other coefficients at the last step.
    running = (steps < horizon - 1)[:, None]
    constant, linear = running * -MOVE_COST * MOVES**2, running * ALIGNMENT * MOVES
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
        parameters.start(None, size),
        len(MOVES),
        Scheduled(transitions, phases),
        Batched(reward, gradient),
        coupling="state_action",
        discount=discount,
        shocks=Shocks([0.5, 0.5], np.eye(2)),
        action_names=[f"{move:+}" for move in MOVES],
        coordinates=grids.cells((size,)),
    )
