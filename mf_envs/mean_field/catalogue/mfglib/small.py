"""MFGLib's games of a few states."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import shared
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.rewards import Batched
from mf_envs.numerics.compiling import compiled


def _choice_game(horizon: int, payoffs: ArrayLike, initial: ArrayLike) -> MeanFieldModel:
    """State 0 has not chosen yet. Action a leads to state 1 + a, which earns (payoffs @ μ[1:])[a]."""
    by_state = np.pad(np.array(payoffs, dtype=np.float64), (1, 0))
    n_states, n_actions = len(by_state), len(by_state) - 1
    shared.refuse_large_game(horizon, n_states, n_actions, n_states)
    weights = by_state.T.repeat(n_actions, axis=1)

    def reward(steps: Ints, densities: Floats) -> Floats:
        return densities.dot(weights).reshape(-1, n_states, n_actions)

    transition = np.tile(np.eye(n_states)[1:], (n_states, 1, 1))
    return MeanFieldModel(horizon, shared.start(initial, n_states), n_actions, transition, Batched(reward))


# The left-right game of Cui and Koeppl (2021), as MFGLib sets it.


def left_right(horizon: int = 2, initial: ArrayLike = (1, 0, 0)) -> MeanFieldModel:
    """Go left or right, and pay for the share that went the same way, twice over on the right.

    Args:
        horizon: The number of decisions.
        initial: The shares in the centre, on the left and on the right.
    """
    return _choice_game(horizon, [[-1, 0], [0, -2]], initial)


# The lopsided rock-paper-scissors of Cui and Koeppl (2021), as MFGLib sets it.


def rock_paper_scissors(horizon: int = 2, initial: ArrayLike = (1, 0, 0, 0)) -> MeanFieldModel:
    """Rock, paper or scissors against the whole population, with stakes of 1, 2 and 3.

    Args:
        horizon: The number of decisions.
        initial: The shares that are undecided, and that hold rock, paper and scissors.
    """
    return _choice_game(horizon, [[0, -1, 2], [4, 0, -2], [-3, 6, 0]], initial)


# MFGLib's random game, whose rewards and transition logits are affine in the joint density.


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
    shared.refuse_large_game(horizon, size, size, size)
    checks.refuse_oversize("the transitions of all steps and their tensors", horizon + 4, size, size, size)
    shapes = {"R1": (size,) * 2, "R2": (size,) * 2, "P1": (size,) * 3, "P2": (size,) * 3}
    if tensors is None:
        scale = checks.real_number("scale", scale, 0)
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        parts = np.split(2 * scale * shared.uniforms(instance, ends[-1]) - scale, ends[:-1])
        tensors = [part.reshape(shape) for part, shape in zip(parts, shapes.values(), strict=True)]
    if not isinstance(tensors, (list, tuple)) or len(tensors) != len(shapes):
        raise ValueError("tensors must be a list or tuple of the four arrays (R1, R2, P1, P2)")
    r1, r2, p1, p2 = (
        checks.finite(f"with size={size}, the tensor {name}", tensor, shape)
        for tensor, (name, shape) in zip(tensors, shapes.items(), strict=True)
    )

    def reward(steps: Ints, densities: Floats) -> Floats:
        return r1 @ densities + r2

    weights, biases = p1.transpose(1, 0, 2).reshape(-1, size), p2.transpose(1, 2, 0).copy()

    def transition(h: int, density: Floats) -> Floats:
        return _softmax_rows(weights.dot(density), biases)

    start = shared.start(initial, size)
    return MeanFieldModel(horizon, start, size, transition, Batched(reward), coupling="state_action")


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


# Conservative treasure hunting, from Guo et al. (2022), as MFGLib sets it.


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
    shared.refuse_large_game(horizon, size, size, size)
    checks.refuse_oversize("the transitions of all steps", horizon, size, size, size)
    confusions = shared.one_each("confusion", confusion, horizon - 1)
    if (confusions < 0).any():
        raise ValueError(f"confusion must not be negative, got {confusion!r}")
    by_step, pay = [0.0, *confusions.tolist()], shared.one_each("treasures", treasures, size)

    def transition(h: int, density: Floats) -> Floats:
        return _confused_moves(by_step[h], density)

    def reward(steps: Ints, densities: Floats) -> Floats:
        if densities.shape != (len(steps), size, size):
            raise ValueError("a density must have one entry for each state and action")
        return _treasure_shares(pay, steps, densities)

    start = shared.start(initial, size)
    return MeanFieldModel(horizon, start, size, transition, Batched(reward), coupling="state_action")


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
