"""Conservative treasure hunting, from Guo et al. (2022), as MFGLib sets it."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.compiling import compiled
from mf_envs.mean_field.catalogue import parameters
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.rewards import Batched


def treasure_hunting(
    horizon: int = 6,
    size: int = 3,
    treasures: ArrayLike = 1.0,
    confusion: ArrayLike = 1.0,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Gather at one site and stay: pay is higher, and moves are surer, the more agents do so.

    Args:
        horizon: The number of decisions.
        size: The number of sites.
        treasures: The pay for staying: one number, or one for each site.
        confusion: How much a scattered crowd misleads: one number, or one for each step after the first.
        initial: The start distribution; uniform by default.
    """
    size = checks.whole_number("size", size)
    parameters.refuse_large_game(horizon, size, size, size)
    checks.refuse_oversize("the transitions of all steps", horizon, size, size, size)
    confusions = parameters.one_each("confusion", confusion, horizon - 1)
    if (confusions < 0).any():
        raise ValueError(f"confusion must not be negative, got {confusion!r}")
    return MeanFieldModel(
        horizon,
        parameters.start(initial, size),
        size,
        partial(_transition, [0.0, *confusions.tolist()]),
        Batched(partial(_reward, parameters.one_each("treasures", treasures, size))),
        coupling="state_action",
    )


def _transition(confusions: list[float], h: int, density: Floats) -> Floats:
    return _confused_moves(confusions[h], density)


def _reward(treasures: Floats, steps: Ints, densities: Floats) -> Floats:
    if densities.shape != (len(steps), len(treasures), len(treasures)):
        raise ValueError("a density must have one entry for each state and action")
    return _treasure_shares(treasures, steps, densities)


@compiled
def _distances(density: Floats) -> Floats:
    """For each site s, the squared distance of the density from everyone staying at s."""
    squares = 0.0
    for mass in density.flat:
        squares += mass * mass
    distances = np.empty(len(density))
    for site in range(len(density)):
        distances[site] = max(squares - 2 * density[site, site] + 1, 0.0)
    return distances


@compiled
def _confused_moves(confusion: float, density: Floats) -> Floats:
    size = len(density)
    distances = _distances(density)
    probabilities = np.empty((size, size, size))
    for site in range(size):
        sure = 1 / (1 + size * confusion * distances[site])
        for action in range(size):
            for successor in range(size):
                probabilities[site, action, successor] = sure * confusion * distances[site]
            probabilities[site, action, action] += sure
    return probabilities


@compiled
def _treasure_shares(treasures: Floats, steps: Ints, densities: Floats) -> Floats:
    rewards = np.zeros(densities.shape)
    for i in range(len(steps)):
        if steps[i] > 0:
            distances = _distances(densities[i])
            for site in range(len(treasures)):
                rewards[i, site, site] = treasures[site] * (1 - distances[site] / 2)
    return rewards
