"""What an action is worth to the whole population: the gradient of the social return."""

from collections.abc import Callable

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.crowd import Crowd
from mf_envs.mean_field.model import MeanFieldModel

# Finite differences are taken in batches of at most this many numbers, which stay in the cache.
BATCH_ENTRIES = 2**17


def marginal_q(model: MeanFieldModel, crowd: Crowd) -> Floats:
    """Q-values that include each agent's effect on the others, less each state's largest.

    The return's derivative in π(a | h, s) is flow[h, s] times this, up to a constant per state.
    """
    q = np.empty(model.policy_shape)
    values = np.zeros(model.n_states)
    for h in reversed(range(model.horizon)):
        q[h] = crowd.rewards[h] + crowd.rows.at(h).expect(values).reshape(q.shape[1:])
        q[h] += _externality(model, crowd, h, values).reshape(model.n_states, -1)
        values = np.einsum("sa,sa->s", crowd.policy[h], q[h])
    return q - q.max(axis=-1, keepdims=True)


def refuse_slow_differences(model: MeanFieldModel) -> None:
    """Finite differences evaluate the model once for each entry of the density."""
    if _reward_needs_differences(model) or model.transitions.fixed is None:
        checks.refuse_oversize(
            "the finite differences for one gradient of the social return",
            *model.policy_shape,
            *model.density_shape,
            remedy="Use fixed transitions and a Batched reward with gradient=.",
        )


def _reward_needs_differences(model: MeanFieldModel) -> bool:
    return not (model.reward.constant or model.reward.has_gradient)


def _externality(model: MeanFieldModel, crowd: Crowd, h: int, values: Floats) -> Floats:
    """How the population's reward and continuation value change as mass enters each entry of the density."""
    density, occupancy = crowd.densities[h], crowd.flow[h, :, None] * crowd.policy[h]
    weights = occupancy.ravel()
    slopes = np.zeros(density.shape)
    if model.reward.has_gradient:
        gradient = model.reward.gradient(h, density.copy(), occupancy.copy())
        slopes += checks.finite(f"the reward's gradient at step {h}", gradient, density.shape)
    elif _reward_needs_differences(model):

        def reward_changes(nearby: Floats) -> Floats:
            changes = model.reward.batch(np.full(len(nearby), h), nearby) - crowd.rewards[h]
            return changes.reshape(len(nearby), -1) @ weights

        slopes += _differences(reward_changes, density, len(weights))
    if model.transitions.fixed is None and h < model.horizon - 1:
        continuation = crowd.rows.at(h).expect(values)

        def value_changes(nearby: Floats) -> Floats:
            return (
                np.array([model.transitions.at(h, mu).expect(values) for mu in nearby]) - continuation
            ) @ weights

        slopes += _differences(value_changes, density, len(weights))
    return slopes


def _differences(changes: Callable[[Floats], Floats], density: Floats, cost: int) -> Floats:
    """Slopes towards each vertex of the simplex, since a model is defined only on it.

    They differ from the partial derivatives by one constant, which no choice of action can feel.
    """
    flat = density.ravel()
    # Rewards such as -log μ bend sharply where mass is small, so the step shrinks with it.
    sizes = 1e-7 * np.sqrt(np.maximum(flat, 1e-4))
    slopes = np.empty(len(flat))
    batch = max(1, BATCH_ENTRIES // cost)
    for first in range(0, len(flat), batch):
        entries = np.arange(first, min(first + batch, len(flat)))
        nearby = np.outer(1 - sizes[entries], flat)
        nearby[entries - first, entries] += sizes[entries]
        slopes[entries] = changes(nearby.reshape(-1, *density.shape)) / sizes[entries]
    return slopes.reshape(density.shape)
