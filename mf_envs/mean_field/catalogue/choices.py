"""Games in which each action leads straight to a state of its own, paid linearly in the density."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import parameters
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.rewards import Batched


def choice_game(horizon: int, payoffs: ArrayLike, initial: ArrayLike) -> MeanFieldModel:
    """State 0 has not chosen yet. Action a leads to state 1 + a, which earns (payoffs @ μ[1:])[a]."""
    by_state = np.pad(np.array(payoffs, dtype=np.float64), (1, 0))
    n_states, n_actions = len(by_state), len(by_state) - 1
    parameters.refuse_large_game(horizon, n_states, n_actions, n_states)
    weights = by_state.T.repeat(n_actions, axis=1)

    def reward(steps: Ints, densities: Floats) -> Floats:
        return densities.dot(weights).reshape(-1, n_states, n_actions)

    transition = np.tile(np.eye(n_states)[1:], (n_states, 1, 1))
    return MeanFieldModel(
        horizon, parameters.start(initial, n_states), n_actions, transition, Batched(reward)
    )
