"""Bench-MFG's random stationary games, in which the density shifts both transitions and rewards."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.catalogue import parameters
from mf_envs.mean_field.catalogue.aversion import linear_interaction
from mf_envs.mean_field.model import MeanFieldModel

# This much of the base kernel always remains, so that no row is empty.
REMNANT = 1e-12


def stationary_garnet(
    size: int = 100,
    n_actions: int = 6,
    branching: int = 6,
    interaction: str = "potential",
    instance: int = 0,
    discount: float = 0.9,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """P is proportional to max(0, c·P₀ + ρ·Cμ), and r = c′·R₀ + ρ′·(Mμ)(s), with all of these random.

    Args:
        size: The number of states.
        n_actions: The number of actions.
        branching: The number of successors that are drawn for each row of P₀.
        interaction: "potential" makes M symmetric, and "cyclic" antisymmetric.
        instance: The seed. It draws the same game as Bench-MFG's seed does.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    size, n_actions = checks.whole_number("size", size), checks.whole_number("n_actions", n_actions)
    branching = checks.whole_number("branching", branching)
    checks.refuse_oversize(
        "the density's effect on the transitions", size, n_actions, size, max(size, branching)
    )
    sign = 1 if checks.one_of("interaction", interaction, ("potential", "cyclic")) == "potential" else -1
    rng = np.random.default_rng(checks.whole_number("instance", instance, 0))
    base_weight, crowd_weight, table_weight, interaction_weight = rng.random(4)
    base = np.zeros((size, n_actions, size))
    for row in base.reshape(-1, size):
        successors = rng.integers(size, size=branching)
        row[successors] = rng.dirichlet(np.ones(branching))
    effects = crowd_weight * rng.normal(size=(base.size, size))
    table, matrix = rng.normal(size=(size, n_actions)), rng.normal(size=(size, size))
    unmoved, remnant = base_weight * base, REMNANT * base

    def transition(h: int, density: Floats) -> Floats:
        weights = np.maximum(unmoved + (effects @ density).reshape(base.shape), remnant)
        return weights / weights.sum(axis=-1, keepdims=True)

    reward = linear_interaction(table_weight * table, interaction_weight * (matrix + sign * matrix.T) / 2)
    return MeanFieldModel(
        None, parameters.start(initial, size), n_actions, transition, reward, discount=discount
    )
