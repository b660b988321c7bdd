"""A swarm on a ring, with a continuous position (Prop. 3.5 of Huang, Yardim and He)."""

from functools import partial

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import random_classes
from mf_envs.mean_field.classes.continuous import ParametricClass
from mf_envs.mean_field.gaussian import GaussianModel
from mf_envs.mean_field.problems import Problem

# The bounds of (speed, wind, jam).
LOW, HIGH = (0.06, -0.05, 0.0), (0.16, 0.05, 0.5)
FOOD, MOVE_COST, CROWD_COST = 0.75, 0.1, 0.2


def swarm_model(parameter: Floats, horizon: int, bins: int, sigma: float) -> GaussianModel:
    speed, wind, jam = parameter
    # The cells' centres, with one more at each end to close the ring.
    cells = np.arange(-1, bins + 1)
    centres = (cells + 0.5) / bins

    def crowding(positions: Floats, mu: Floats) -> Floats:
        """The density at each position, where the uniform one is 1."""
        return np.interp(positions[:, 0], centres, bins * mu.take(cells, mode="wrap"))

    def drift(h: int, positions: Floats, actions: Ints, mu: Floats) -> Floats:
        return positions + (wind + speed * (actions - 1) / (1 + jam * crowding(positions, mu)))[:, None]

    def reward(h: int, positions: Floats, actions: Ints, mu: Floats) -> Floats:
        nearness = (1 + np.cos(2 * np.pi * (positions[:, 0] - FOOD))) / 2
        return nearness - MOVE_COST * (actions != 1) - CROWD_COST * crowding(positions, mu)

    start = np.exp(2 * np.cos(2 * np.pi * (centres[1:-1] - 0.3)))
    return GaussianModel(horizon, start / start.sum(), 3, drift, reward, sigma, 0.0, 1.0, bins, "wrap")


def swarm(
    horizon: int = 10,
    bins: int = 32,
    sigma: float = 0.05,
    n_models: int | None = None,
    class_seed: int = 0,
    instance: int = 0,
) -> Problem:
    """Agents on a ring go left, stay or go right towards food, in a wind, and are slowed by crowds.

    `instance` picks the speed, the wind and how much a crowd slows. With `n_models` the class is finite.
    """
    checks.refuse_oversize("the transitions on this grid", checks.whole_number("bins", bins), 3, bins)
    family = ParametricClass(partial(swarm_model, horizon=horizon, bins=bins, sigma=sigma), LOW, HIGH)
    return random_classes.problem_of(family, class_seed, instance, n_models)
