"""MFGLib's games whose agents interact through a mean."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import shared
from mf_envs.mean_field.evaluation.rows import Rows
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.rewards import Batched
from mf_envs.numerics import simplex
from mf_envs.numerics.compiling import compiled

# Firms that compete on one market, from Guo et al. (2022), as MFGLib sets them.


def equilibrium_price(
    horizon: int = 5,
    max_stock: int = 3,
    max_output: int = 2,
    max_order: int = 2,
    demand: float = 1.0,
    base_supply: float = 1.0,
    elasticity: float = 1.0,
    costs: ArrayLike = 1.0,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Choose output and an order of raw material, at a price that falls with the mean output.

    Args:
        horizon: The number of decisions.
        max_stock: The most raw material that a firm can hold.
        max_output: The most that it can produce in a step.
        max_order: The most that it can order in a step.
        demand: The price is (demand / (mean output + base_supply))^(1 / elasticity).
        base_supply: The supply that does not come from the firms.
        elasticity: The price elasticity of demand.
        costs: One number, or five: unit, quadratic, material, shortage and storage cost.
        initial: The start distribution; uniform by default.
    """
    n_states = checks.whole_number("max_stock", max_stock, 0) + 1
    n_outputs = checks.whole_number("max_output", max_output, 0) + 1
    n_orders = checks.whole_number("max_order", max_order, 0) + 1
    shared.refuse_large_game(horizon, n_states, n_outputs * n_orders, 1)
    demand = checks.real_number("demand", demand, 0)
    base_supply = checks.positive("base_supply", base_supply)
    exponent = 1 / checks.positive("elasticity", elasticity)
    unit, quadratic, material, shortage, storage = shared.one_each("costs", costs, 5)

    stock = shared.cells((n_states,))
    output, order = shared.cells((n_outputs, n_orders)).T
    lacking = np.maximum(output - stock, 0)
    cost = unit * output + quadratic * output**2 + material * (order + lacking) + shortage * lacking
    cost = (cost + storage * stock).ravel()
    outputs = np.tile(output.astype(np.float64), n_states)

    def reward(steps: Ints, densities: Floats) -> Floats:
        prices = (demand / (densities.reshape(len(steps), 1, -1).dot(outputs) + base_supply)) ** exponent
        return (prices * outputs - cost).reshape(densities.shape)

    successors = np.minimum(np.maximum(stock - output, 0) + order, max_stock)[..., None]
    return MeanFieldModel(
        horizon,
        shared.start(initial, n_states),
        len(output),
        np.ones(successors.shape),
        Batched(reward),
        coupling="state_action",
        successors=successors,
        coordinates=stock,
    )


# The linear-quadratic game of Perrin et al. (2020), rounded to a grid as in MFGLib.

SHOCKS = np.arange(-3, 4)
# Up to this many states, filling a dense array takes less time than building a sparse matrix.
DENSE_STATES = 64


def linear_quadratic(
    horizon: int = 4,
    radius: int = 5,
    max_move: int = 2,
    sigma: float = 3.0,
    dt: float = 0.1,
    reversion: float = 1.0,
    alignment: float = 0.01,
    running_cost: float = 0.5,
    terminal_cost: float = 1.0,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Steer towards the population's mean position, at a quadratic cost of effort.

    Args:
        horizon: The number of decisions.
        radius: The positions run from -radius to radius.
        max_move: The moves run from -max_move to max_move.
        sigma: The size of the noise.
        dt: The length of a step.
        reversion: The strength of the drift towards the mean position.
        alignment: The reward for a move towards the mean.
        running_cost: The weight of the squared distance to the mean.
        terminal_cost: That weight at the last step.
        initial: The start distribution; uniform by default.
    """
    radius, max_move = checks.whole_number("radius", radius, 0), checks.whole_number("max_move", max_move, 0)
    n_states, n_actions = 2 * radius + 1, 2 * max_move + 1
    shared.refuse_large_game(horizon, n_states, n_actions, len(SHOCKS))
    checks.refuse_oversize("the transitions of all steps", horizon, n_states, n_actions, len(SHOCKS))
    sigma, dt = checks.real_number("sigma", sigma, 0), checks.positive("dt", dt)
    positions, moves = np.arange(-radius, radius + 1.0), np.arange(-max_move, max_move + 1.0)

    # The reward is a quadratic in the distance to the mean, with other coefficients at the last step.
    quadratics = np.zeros((2, 3, n_actions))
    quadratics[0, 0] = -dt * moves**2 / 2
    quadratics[0, 1] = dt * checks.real_number("alignment", alignment) * moves
    quadratics[0, 2] = -dt * checks.real_number("running_cost", running_cost) / 2
    quadratics[1, 2] = -checks.real_number("terminal_cost", terminal_cost) / 2
    by_step = quadratics[[0] * (horizon - 1) + [1]]

    def reward(steps: Ints, densities: Floats) -> Floats:
        powers = np.ones((len(steps), n_states, 3))
        powers[..., 1] = distances = densities.dot(positions)[:, None] - positions
        powers[..., 2] = distances * distances
        return powers @ by_step.take(steps, axis=0)

    # MFGLib scales its seven shocks by sigma twice, and weights them after the first scaling.
    shocks = SHOCKS * sigma
    jumps, weights = sigma * shocks * math.sqrt(dt), simplex.softmax(-(shocks**2) / 2)
    reversion = checks.real_number("reversion", reversion)
    all_weights = np.tile(weights, n_states * n_actions)

    def transition(h: int, density: Floats) -> Any:
        if n_states > DENSE_STATES:
            successors = _successors(density, n_actions, reversion, dt, jumps, 0)
            return Rows.of(successors.reshape(-1, len(jumps)), weights)
        entries = _successors(density, n_actions, reversion, dt, jumps, n_states)
        return np.bincount(entries, all_weights, n_states**2 * n_actions).reshape(n_states, -1, n_states)

    start = shared.start(initial, n_states)
    return MeanFieldModel(
        horizon, start, n_actions, transition, Batched(reward), coordinates=shared.cells((n_states,))
    )


# No fast math: many points fall exactly between two cells, where the order of operations decides.
@partial(compiled, fastmath=False)
def _successors(
    density: Floats, n_actions: int, reversion: float, dt: float, jumps: Floats, stride: int
) -> Ints:
    """The next state after each state, action and jump, plus `stride` times its row s*A + a."""
    radius, max_move = len(density) // 2, n_actions // 2
    mean = 0.0
    for state in range(len(density)):
        mean += (state - radius) * density[state]
    successors = np.empty(len(density) * n_actions * len(jumps), dtype=np.int64)
    for state in range(len(density)):
        for action in range(n_actions):
            row = state * n_actions + action
            centre = state - radius + (reversion * (mean - state + radius) + action - max_move) * dt
            for k in range(len(jumps)):
                position = min(max(np.rint(centre + jumps[k]), -radius), radius)
                successors[row * len(jumps) + k] = row * stride + int(position) + radius
    return successors
