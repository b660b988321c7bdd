"""A kernel mean-field MDP (Prop. B.6 of Huang, Yardim and He)."""

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import random_classes
from mf_envs.mean_field.classes.families import Trusted
from mf_envs.mean_field.classes.linear import KernelClass
from mf_envs.mean_field.problems import Problem


def kernel(
    n_states: int = 6,
    n_actions: int = 3,
    horizon: int = 6,
    n_anchors: int = 8,
    bandwidth: float = 0.25,
    n_models: int | None = None,
    class_seed: int = 0,
    instance: int = 0,
) -> Problem:
    """Transitions that vary smoothly with the state, the action and the density at the state.

    Those three, each scaled to [0, 1], make the point that a Gaussian kernel compares with random
    anchors.

    Args:
        n_states: The number of states.
        n_actions: The number of actions.
        horizon: The number of steps.
        n_anchors: The number of anchors, each with an unknown distribution of the next state.
        bandwidth: The Gaussian kernel's standard deviation.
        n_models: The size of a finite model class. None makes the class continuous.
        class_seed: Draws what is known: the anchors, the reward and the members of a finite class.
        instance: Picks the true model, which in a finite class is member `instance % n_models`.
    """
    random_classes.check_sizes(n_states, n_actions, n_anchors=n_anchors)
    checks.real_number("bandwidth", bandwidth, 0.05)
    rng = random_classes.stream(class_seed, random_classes.STRUCTURE)
    places, moves = np.linspace(0, 1, n_states)[:, None], np.linspace(0, 1, n_actions)

    def embedding(steps: Ints, densities: Floats) -> Floats:
        points = np.empty((len(densities), n_states, n_actions, 3))
        points[..., 0], points[..., 1], points[..., 2] = places, moves, densities[:, :, None]
        return points / bandwidth

    family = KernelClass(
        horizon,
        np.full(n_states, 1 / n_states),
        n_actions,
        Trusted(embedding),
        random_classes.crowd_averse_reward(n_states, n_actions, rng),
        anchors=rng.random((n_anchors, 3)) * [1, 1, 0.5] / bandwidth,
    )
    return random_classes.problem_of(family, class_seed, instance, n_models)
