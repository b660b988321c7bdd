"""How often a policy gets to each state, which is its weight there in fictitious play's average."""

import numpy as np

from mf_agents.baselines.trajectories import Trajectories
from mf_envs import simplex
from mf_envs.checks import Floats

# States that no episode reached get this much weight, so that they average the responses evenly.
UNSEEN = 1e-9


def sampled_occupancy(table: Floats, trajectories: Trajectories) -> Floats:
    """The (H, S, A) occupancy of a policy, estimated from episodes that explored around it.

    The mass on each state and action moves on as the samples from there did. Mass with no sample
    is shared among the rest.
    """
    horizon, n_states, n_actions = table.shape
    states, occupancy = trajectories.inputs, np.empty(table.shape)
    density = np.bincount(states[:, 0], minlength=n_states) / len(states)
    for h in range(horizon):
        occupancy[h] = (density[:, None] + UNSEEN) * table[h]
        pairs = states[:, h] * n_actions + trajectories.actions[:, h]
        shares = occupancy[h].take(pairs) / np.bincount(pairs).take(pairs)
        density = simplex.normalise(np.bincount(states[:, h + 1], shares, n_states).astype(np.float64))
    return occupancy
