"""A generalised linear mean-field MDP (Prop. B.7 of Huang, Yardim and He)."""

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import random_classes
from mf_envs.mean_field.classes.continuous import MAX_BOX_PARAMETERS, GeneralizedLinearClass
from mf_envs.mean_field.classes.families import Trusted
from mf_envs.mean_field.problems import Problem


def generalized_linear(
    n_states: int = 4,
    n_actions: int = 3,
    horizon: int = 6,
    n_features: int = 3,
    n_models: int | None = None,
    class_seed: int = 0,
    instance: int = 0,
) -> Problem:
    """Transitions that are a logistic function of known features, which shift with the density.

    Args:
        n_states: The number of states.
        n_actions: The number of actions.
        horizon: The number of steps.
        n_features: The length of a feature vector.
        n_models: The size of a finite model class. None makes the class continuous.
        class_seed: Draws what is known: the features, the reward and the members of a finite class.
        instance: Picks the true model, which in a finite class is member `instance % n_models`.
    """
    random_classes.check_sizes(n_states, n_actions, n_features=n_features)
    checks.refuse_oversize("a parameter vector", n_features, n_states // 2, limit=MAX_BOX_PARAMETERS)
    rng = random_classes.stream(class_seed, random_classes.STRUCTURE)
    shape = (n_states, n_actions, n_features)
    own = rng.normal(0, n_features**-0.5, shape)
    corners = (own + rng.normal(0, n_features**-0.5, (n_states, *shape))).reshape(n_states, -1)

    def features(steps: Ints, densities: Floats) -> Floats:
        return (densities @ corners).reshape(-1, *shape)

    reward = random_classes.crowd_averse_reward(n_states, n_actions, rng)
    initial = np.full(n_states, 1 / n_states)
    family = GeneralizedLinearClass(horizon, initial, n_actions, Trusted(features), reward)
    return random_classes.problem_of(family, class_seed, instance, n_models)
