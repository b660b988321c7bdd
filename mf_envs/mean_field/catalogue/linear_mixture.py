"""An unknown mixture of known density-dependent kernels (Prop. B.3 of Huang, Yardim and He)."""

import numpy as np

from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import random_classes
from mf_envs.mean_field.classes.families import Trusted
from mf_envs.mean_field.classes.linear import LinearMixtureClass
from mf_envs.mean_field.problems import Problem

MOST_HERDING = 0.5


def linear_mixture(
    n_states: int = 5,
    n_actions: int = 3,
    horizon: int = 6,
    n_kernels: int = 4,
    n_features: int = 1,
    n_models: int | None = None,
    class_seed: int = 0,
    instance: int = 0,
) -> Problem:
    """An unknown mixture of known random kernels, in each of which agents may follow the crowd.

    Args:
        n_states: The number of states.
        n_actions: The number of actions.
        horizon: The number of steps.
        n_kernels: The number of known kernels.
        n_features: Above 1, the mixture's weights depend on the state and action, through this many features.
        n_models: The size of a finite model class. None makes the class continuous.
        class_seed: Draws what is known: the kernels, the reward and the members of a finite class.
        instance: Picks the true model, which in a finite class is member `instance % n_models`.
    """
    random_classes.check_sizes(n_states, n_actions, n_kernels=n_kernels, n_features=n_features)
    rng = random_classes.stream(class_seed, random_classes.STRUCTURE)
    herding = rng.uniform(0, MOST_HERDING, (n_kernels, n_states, n_actions, 1))
    alone = (1 - herding) * rng.dirichlet(np.full(n_states, 1 / n_states), herding.shape[:-1])

    def kernels(steps: Ints, densities: Floats) -> Floats:
        probabilities = np.einsum("r,ns->nrs", herding.ravel(), densities).reshape(-1, *alone.shape)
        probabilities += alone
        return probabilities

    family = LinearMixtureClass(
        horizon,
        np.full(n_states, 1 / n_states),
        n_actions,
        Trusted(kernels),
        random_classes.crowd_averse_reward(n_states, n_actions, rng),
        features=rng.dirichlet(np.full(n_features, 0.5), (n_states, n_actions)),
    )
    return random_classes.problem_of(family, class_seed, instance, n_models)
