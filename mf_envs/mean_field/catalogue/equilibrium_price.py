"""Firms that compete on one market, from Guo et al. (2022), as MFGLib sets them."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import grids, parameters
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.rewards import Batched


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
    parameters.refuse_large_game(horizon, n_states, n_outputs * n_orders, 1)
    demand = checks.real_number("demand", demand, 0)
    base_supply = checks.positive("base_supply", base_supply)
    exponent = 1 / checks.positive("elasticity", elasticity)
    unit, quadratic, material, shortage, storage = parameters.one_each("costs", costs, 5)

    stock = grids.cells((n_states,))
    output, order = grids.cells((n_outputs, n_orders)).T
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
        parameters.start(initial, n_states),
        len(output),
        np.ones(successors.shape),
        Batched(reward),
        coupling="state_action",
        successors=successors,
        coordinates=stock,
    )
