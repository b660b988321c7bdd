"""What makes a stationary game's Newton equations regular."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mf_agents.planning.mean_field.newton.operators import as_matrix
from mf_envs.checks import Ints
from mf_envs.mean_field.crowd import Crowd

SMALL = 64


def closed_classes(crowd: Crowd) -> tuple[Ints, Ints]:
    """The rows and columns of the ones to add to I - F, so that each closed class keeps its mass.

    A closed class's flow equations sum to zero, so they leave its total mass open. Adding that total
    to the first of them fixes it.
    """
    _, n_states, n_actions = crowd.policy.shape
    if n_states <= SMALL:
        # SciPy's graphs take a millisecond to set up.
        table = crowd.rows.at(0).dense(n_states)
        reaches = (np.einsum("sa,sat->st", crowd.policy[0], table) > 0) + np.eye(n_states)
        for _ in range(n_states.bit_length()):
            reaches = np.minimum(reaches @ reaches, 1)
        members = np.flatnonzero((reaches <= reaches.T).all(axis=1))
        return reaches[members].argmax(axis=1), members
    moves = as_matrix(crowd.rows.at(0), n_states).tocoo()
    made = (moves.data > 0) & (crowd.policy.ravel()[moves.row] > 0)
    sources, targets = moves.row[made] // n_actions, moves.col[made]
    graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), shape=(n_states, n_states))
    labels = connected_components(graph, connection="strong")[1]
    members = np.flatnonzero(~np.isin(labels, labels[sources[labels[sources] != labels[targets]]]))
    return np.unique(labels, return_index=True)[1][labels[members]], members
