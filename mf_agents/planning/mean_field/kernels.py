"""Compiled policy updates. Arrays are (nodes, S, A) and C-ordered. A forbidden action's Q is -inf."""

import numpy as np

from mf_envs.checks import Floats
from mf_envs.numerics.compiling import Unroll, compiled, unroll

# The weight of an action that a policy never takes: low, but not so low that it cannot return.
UNUSED = 1e-10
# Weights stay above the exponential of this, and so clear of subnormal numbers, which are slow.
LOWEST = -300.0


@compiled
def _rescale(weights: Floats, actions: Unroll) -> Floats:
    n_actions = len(actions) or weights.shape[2]
    flat = weights.reshape(weights.size)
    for row in range(weights.size // n_actions):
        total = 0.0
        for a in range(n_actions):
            total += flat[np.uint64(row * n_actions + a)]
        share = 1 / total
        for a in range(n_actions):
            flat[np.uint64(row * n_actions + a)] *= share
    return weights


def mirror_step(logits: Floats, step_size: float, q: Floats) -> Floats:
    """Add `step_size` times `q` to the logits, in place, and return their softmax."""
    actions = unroll(q.shape[2], q.size)
    exponents = _add_and_centre(logits, float(step_size), q, actions)
    return _rescale(np.exp(exponents, out=exponents), actions)


@compiled
def _add_and_centre(logits: Floats, step_size: float, q: Floats, actions: Unroll) -> Floats:
    n_nodes, n_states, n_actions = len(q), q.shape[1], len(actions) or q.shape[2]
    exponents = np.empty_like(logits)
    for node in range(n_nodes):
        for s in range(n_states):
            top = -np.inf
            for a in range(n_actions):
                logits[node, s, a] += step_size * q[node, s, a]
                top = max(top, logits[node, s, a])
            for a in range(n_actions):
                logits[node, s, a] -= top
                exponents[node, s, a] = max(logits[node, s, a], LOWEST)
                if q[node, s, a] == -np.inf:
                    # It may be allowed again at another density.
                    logits[node, s, a], exponents[node, s, a] = np.log(UNUSED), -np.inf
    return exponents


def logits_of(policy: Floats) -> Floats:
    """Centred logits from which an action that the policy never takes can still return."""
    return np.log(np.maximum(policy / policy.max(axis=-1, keepdims=True), UNUSED))


def greedy(q: Floats) -> Floats:
    """The pure policy that takes each state's first best action."""
    return _mark_best(q, np.zeros(q.shape))  # NumPy's zeros take no time, however many they are


@compiled
def _mark_best(q: Floats, policy: Floats) -> Floats:
    for node in range(len(q)):
        for s in range(q.shape[1]):
            best = 0
            for a in range(1, q.shape[2]):
                if q[node, s, a] > q[node, s, best]:
                    best = a
            policy[node, s, best] = 1.0
    return policy
