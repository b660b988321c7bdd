"""What the envs that are drawn from a random model class have in common."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mf_envs import checks, seeding
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.classes.continuous import ContinuousClass
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.problems import Problem
from mf_envs.mean_field.rewards import Batched

STRUCTURE, MEMBERS, TRUTH = range(3)


def stream(class_seed: int, *key: int) -> np.random.Generator:
    return seeding.stream(checks.whole_number("class_seed", class_seed, 0), *key)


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
        return Problem(
            family.model(draw(1, stream(class_seed, TRUTH, instance))[0]), partial(_itself, family)
        )
    family.check_sample(n_models)
    members = family.members(draw(n_models, stream(class_seed, MEMBERS)))
    return Problem(members[instance % n_models], partial(_itself, members))


def _itself(model_class: ContinuousClass | FiniteClass) -> ContinuousClass | FiniteClass:
    return model_class
