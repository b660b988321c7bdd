"""Keeping policies to the actions that are allowed, where only the replies' masks say which those are."""

import numpy as np

from mf_agents.core.replies import ProbeEpisodes
from mf_agents.core.specs import MeanFieldSpec
from mf_envs import masks
from mf_envs.checks import Mask
from mf_envs.policies import TabularPolicy


def updated(seen: Mask | None, reply: ProbeEpisodes, spec: MeanFieldSpec) -> Mask:
    """(nodes, S, A) which actions have ever been shown to be allowed, with this reply's masks added."""
    seen = np.zeros(spec.policy_shape, bool) if seen is None else seen.copy()
    steps = np.arange(spec.horizon)
    nodes = steps % len(seen) if reply.nodes is None else reply.nodes
    rows = nodes * spec.n_states + reply.states[:, :-1]
    played = slice(None) if reply.lengths is None else steps < reply.lengths[:, None]
    by_row, rows = seen.reshape(-1, spec.n_actions), rows[played].ravel()
    if reply.masks is None:
        by_row[rows] = True
    else:
        visits, actions = np.nonzero(reply.masks[played].reshape(-1, spec.n_actions))
        by_row[rows[visits], actions] = True
    return seen


def best_guess(seen: Mask | None, legal: Mask | None) -> Mask | None:
    """(nodes, S, A) the actions to play, or None if no action is known to be ruled out.

    Where a state was never visited at a node, its actions are those that it allowed at all its other
    visits. A state that was never visited at all gets those that every state allowed.
    """
    if seen is None:
        return legal
    visited = seen.any(axis=-1, keepdims=True)
    never_refused = seen | ~visited
    if (never_refused if legal is None else never_refused | ~legal).all():
        return legal
    always = never_refused.all(axis=0)
    guess = np.where(visited.any(axis=0), always, always.all(axis=0))
    allowed = np.where(visited, seen, guess) & (True if legal is None else legal)
    return np.where(allowed.any(axis=-1, keepdims=True), allowed, True if legal is None else legal)


def restricted(policy: TabularPolicy, allowed: Mask | None, spec: MeanFieldSpec) -> TabularPolicy:
    """The policy given that its actions are allowed. It is the same object if they all are."""
    table = policy.table
    if allowed is None or table.shape[1:] != allowed.shape[1:]:
        return policy
    if len(table) != len(allowed):
        if len(table) != spec.timeline.n_steps:
            return policy
        table = table[spec.timeline.steps]
    return TabularPolicy(masks.restricted(table, allowed)) if table.any(where=~allowed) else policy
