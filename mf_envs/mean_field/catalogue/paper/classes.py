"""Envs that are drawn from a random model class."""

from collections.abc import Callable

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.classes.continuous import MAX_BOX_PARAMETERS, ContinuousClass, GeneralizedLinearClass
from mf_envs.mean_field.classes.families import Trusted
from mf_envs.mean_field.classes.linear import KernelClass, LinearMixtureClass, LowRankClass
from mf_envs.mean_field.envs.problems import Constant, Problem
from mf_envs.mean_field.models.rewards import Batched
from mf_envs.numerics import sampling

# What the envs that are drawn from a random model class have in common.

STRUCTURE, MEMBERS, TRUTH = range(3)


def stream(class_seed: int, *key: int) -> np.random.Generator:
    return sampling.stream(checks.whole_number("class_seed", class_seed, 0), *key)


def check_sizes(n_states: int, n_actions: int, **others: int) -> None:
    """Refuse sizes that are no counts, or whose product is too large, before anything is drawn."""
    for name, size in {"n_states": n_states, "n_actions": n_actions, **others}.items():
        checks.whole_number(name, size)
    checks.refuse_oversize("this model", n_states, n_actions, n_states, *others.values())


def crowd_averse_reward(n_states: int, n_actions: int, rng: np.random.Generator) -> Batched:
    """A prize in [0, 1] for each state, up to 0.1 for each action, less half the state's density.

    Actions pay little by themselves, so a good policy must know where they lead.
    """
    base = rng.permutation(np.linspace(0, 1, n_states))[:, None] + 0.1 * rng.random((n_states, n_actions))

    def reward(steps: Ints, densities: Floats) -> Floats:
        return base - 0.5 * densities[:, :, None]

    return Batched(reward)


def problem_of(
    family: ContinuousClass,
    class_seed: int,
    instance: int,
    n_models: int | None,
    draw: Callable[[int, np.random.Generator], Floats] | None = None,
) -> Problem:
    """The problem whose class is `n_models` random members, or the whole family if that is None.

    `instance` picks the truth and reaches nothing else.
    """
    draw = draw or family.draw
    checks.whole_number("instance", instance, 0)
    if n_models is None:
        return Problem(family.model(draw(1, stream(class_seed, TRUTH, instance))[0]), Constant(family))
    family.check_sample(n_models)
    members = family.members(draw(n_models, stream(class_seed, MEMBERS)))
    return Problem(members[instance % n_models], Constant(members))


# A random low-rank mean-field MDP with known features (Prop. 3.4 of Huang, Yardim and He).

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
    check_sizes(n_states, n_actions, rank=rank)
    rng = stream(class_seed, STRUCTURE)
    # The states fall into groups, and each group's mass pulls the features its own way.
    groups = np.eye(min(rank, n_states))[np.arange(n_states) % min(rank, n_states)]
    own, *pulled = rng.dirichlet(np.full(rank, 0.6 / rank), (1 + groups.shape[1], n_states, n_actions))
    corners = ((1 - DENSITY_SHARE) * own + DENSITY_SHARE * np.array(pulled)).reshape(groups.shape[1], -1)

    def features(steps: Ints, densities: Floats) -> Floats:
        return (densities @ groups @ corners).reshape(-1, n_states, n_actions, rank)

    reward = crowd_averse_reward(n_states, n_actions, rng)
    family = LowRankClass(horizon, np.full(n_states, 1 / n_states), n_actions, Trusted(features), reward)

    def draw(n: int, rng: np.random.Generator) -> Floats:
        # With no impossible transitions, no member is ruled out by a single observation.
        return (1 - UNIFORM_SHARE) * family.draw(n, rng) + UNIFORM_SHARE / n_states

    return problem_of(family, class_seed, instance, n_models, draw)


# An unknown mixture of known density-dependent kernels (Prop. B.3 of Huang, Yardim and He).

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
    check_sizes(n_states, n_actions, n_kernels=n_kernels, n_features=n_features)
    rng = stream(class_seed, STRUCTURE)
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
        crowd_averse_reward(n_states, n_actions, rng),
        features=rng.dirichlet(np.full(n_features, 0.5), (n_states, n_actions)),
    )
    return problem_of(family, class_seed, instance, n_models)


# A kernel mean-field MDP (Prop. B.6 of Huang, Yardim and He).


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
    check_sizes(n_states, n_actions, n_anchors=n_anchors)
    checks.real_number("bandwidth", bandwidth, 0.05)
    rng = stream(class_seed, STRUCTURE)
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
        crowd_averse_reward(n_states, n_actions, rng),
        anchors=rng.random((n_anchors, 3)) * [1, 1, 0.5] / bandwidth,
    )
    return problem_of(family, class_seed, instance, n_models)


# A generalised linear mean-field MDP (Prop. B.7 of Huang, Yardim and He).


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
    check_sizes(n_states, n_actions, n_features=n_features)
    checks.refuse_oversize("a parameter vector", n_features, n_states // 2, limit=MAX_BOX_PARAMETERS)
    rng = stream(class_seed, STRUCTURE)
    shape = (n_states, n_actions, n_features)
    own = rng.normal(0, n_features**-0.5, shape)
    corners = (own + rng.normal(0, n_features**-0.5, (n_states, *shape))).reshape(n_states, -1)

    def features(steps: Ints, densities: Floats) -> Floats:
        return (densities @ corners).reshape(-1, *shape)

    reward = crowd_averse_reward(n_states, n_actions, rng)
    initial = np.full(n_states, 1 / n_states)
    family = GeneralizedLinearClass(horizon, initial, n_actions, Trusted(features), reward)
    return problem_of(family, class_seed, instance, n_models)
