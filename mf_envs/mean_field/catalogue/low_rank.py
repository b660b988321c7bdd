"""A random low-rank mean-field MDP with known features (Prop. 3.4 of Huang, Yardim and He)."""

import numpy as np

from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import random_classes
from mf_envs.mean_field.classes.families import Trusted
from mf_envs.mean_field.classes.linear import LowRankClass
from mf_envs.mean_field.problems import Problem

# The share of each feature that moves with the density, and of each component that is uniform.
DENSITY_SHARE, UNIFORM_SHARE = 0.3, 0.2


def low_rank(
    n_states: int = 4,
    n_actions: int = 3,
    horizon: int = 6,
    rank: int = 3,
    n_models: int | None = 256,
    class_seed: int = 0,
    instance: int = 0,
) -> Problem:
    """Random transitions of low rank, whose known features shift with the density.

    Args:
        n_states: The number of states.
        n_actions: The number of actions.
        horizon: The number of steps.
        rank: The number of unknown distributions that every row mixes.
        n_models: The size of a finite model class. None makes the class continuous.
        class_seed: Draws what is known: the features, the reward and the members of a finite class.
        instance: Picks the true model, which in a finite class is member `instance % n_models`.
    """
    random_classes.check_sizes(n_states, n_actions, rank=rank)
    rng = random_classes.stream(class_seed, random_classes.STRUCTURE)
    # The states fall into groups, and each group's mass pulls the features its own way.
    groups = np.eye(min(rank, n_states))[np.arange(n_states) % min(rank, n_states)]
    own, *pulled = rng.dirichlet(np.full(rank, 0.6 / rank), (1 + groups.shape[1], n_states, n_actions))
    corners = ((1 - DENSITY_SHARE) * own + DENSITY_SHARE * np.array(pulled)).reshape(groups.shape[1], -1)

    def features(steps: Ints, densities: Floats) -> Floats:
        return (densities @ groups @ corners).reshape(-1, n_states, n_actions, rank)

    reward = random_classes.crowd_averse_reward(n_states, n_actions, rng)
    family = LowRankClass(horizon, np.full(n_states, 1 / n_states), n_actions, Trusted(features), reward)

    def draw(n: int, rng: np.random.Generator) -> Floats:
        # With no impossible transitions, no member is ruled out by a single observation.
        return (1 - UNIFORM_SHARE) * family.draw(n, rng) + UNIFORM_SHARE / n_states

    return random_classes.problem_of(family, class_seed, instance, n_models, draw)
