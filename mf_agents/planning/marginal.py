"""What an action is worth to the whole population: the gradient of the social return."""

import numpy as np

from mf_agents.planning import kernels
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
    return kernels.centre(q)


def _externality(model: MeanFieldModel, crowd: Crowd, h: int, values: Floats) -> Floats:
    """How the population's reward and continuation value change as mass enters each entry of the density.

    The differences move towards a vertex of the simplex, since a model is defined only on it.
    """
    density = crowd.densities[h].ravel()
    occupancy = (crowd.flow[h, :, None] * crowd.policy[h]).ravel()
    changes = np.zeros(len(density))
    moves_dynamics = model.transitions.fixed is None and h < model.horizon - 1
    if model.reward.fixed is not None and not moves_dynamics:
        return changes
    # Rewards such as -log μ bend sharply where mass is small, so the step shrinks with it.
    sizes = 1e-7 * np.sqrt(np.maximum(density, 1e-4))
    continuation = crowd.rows.at(h).expect(values)
    batch = max(1, BATCH_ENTRIES // len(occupancy))
    for first in range(0, len(density), batch):
        entries = np.arange(first, min(first + batch, len(density)))
        moved = np.outer(1 - sizes[entries], density)
        moved[entries - first, entries] += sizes[entries]
        moved = moved.reshape(len(entries), *model.density_shape)
        if model.reward.fixed is None:
            rewards = model.reward.batch(np.full(len(entries), h), moved) - crowd.rewards[h]
            changes[entries] += rewards.reshape(len(entries), -1) @ occupancy
        if moves_dynamics:
            for entry, nearby in zip(entries, moved, strict=True):
                changes[entry] += (model.transitions.at(h, nearby).expect(values) - continuation) @ occupancy
    return changes / sizes
