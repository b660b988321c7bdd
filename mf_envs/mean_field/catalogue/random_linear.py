"""MFGLib's random game, whose rewards and transition logits are affine in the joint density."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.compiling import compiled
from mf_envs.mean_field.catalogue import mersenne, parameters
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.rewards import Batched


def random_linear(
    horizon: int = 4,
    size: int = 5,
    scale: float = 10.0,
    instance: int = 0,
    tensors: Sequence[ArrayLike] | None = None,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """A game of `size` states and as many actions, drawn at random or built from `tensors`.

    With tensors (R1, R2, P1, P2), the reward is R1 @ μ + R2, and the transition is the softmax of
    P1 @ μ + P2 over the first axis, which is the next state.

    Args:
        horizon: The number of decisions.
        size: The number of states, and of actions.
        scale: The tensors' entries are uniform between -scale and scale.
        instance: The seed of the tensors.
        tensors: (R1, R2, P1, P2) of your own.
        initial: The start distribution; uniform by default.
    """
    size = checks.whole_number("size", size)
    parameters.refuse_large_game(horizon, size, size, size)
    checks.refuse_oversize("the transitions of all steps and their tensors", horizon + 4, size, size, size)
    shapes = {"R1": (size,) * 2, "R2": (size,) * 2, "P1": (size,) * 3, "P2": (size,) * 3}
    if tensors is None:
        scale = checks.real_number("scale", scale, 0)
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        parts = np.split(2 * scale * mersenne.uniforms(instance, ends[-1]) - scale, ends[:-1])
        tensors = [part.reshape(shape) for part, shape in zip(parts, shapes.values(), strict=True)]
    if not isinstance(tensors, (list, tuple)) or len(tensors) != len(shapes):
        raise ValueError("tensors must be a list or tuple of the four arrays (R1, R2, P1, P2)")
    r1, r2, p1, p2 = (
        checks.finite(f"with size={size}, the tensor {name}", tensor, shape)
        for tensor, (name, shape) in zip(tensors, shapes.items(), strict=True)
    )

    def reward(steps: Ints, densities: Floats) -> Floats:
        return r1 @ densities + r2

    transition = partial(_transition, p1.transpose(1, 0, 2).reshape(-1, size), p2.transpose(1, 2, 0).copy())
    start = parameters.start(initial, size)
    return MeanFieldModel(horizon, start, size, transition, Batched(reward), coupling="state_action")


def _transition(weights: Floats, biases: Floats, h: int, density: Floats) -> Floats:
    return _softmax_rows(weights.dot(density), biases)


@compiled
def _softmax_rows(products: Floats, biases: Floats) -> Floats:
    """The softmax over the next state t of products[s * S + t, a] + biases[s, a, t]."""
    size = len(biases)
    probabilities = biases.copy()
    for state in range(size):
        for action in range(size):
            row = probabilities[state, action]
            highest, total = -math.inf, 0.0
            for successor in range(size):
                row[successor] += products[state * size + successor, action]
                highest = max(highest, row[successor])
            for successor in range(size):
                row[successor] = math.exp(row[successor] - highest)
                total += row[successor]
            for successor in range(size):
                row[successor] /= total
    return probabilities
