"""Exact flows, values and best responses. A continuous model is evaluated on its grid.

A policy is a `TabularPolicy`, a bare (nodes, S, A) table, or None for the uniform one over legal actions.
"""

import numpy as np

from mf_envs.checks import Floats
from mf_envs.mean_field.protocols import MeanField
from mf_envs.policies import PolicyLike, TabularPolicy


def flow(model: MeanField, policy: PolicyLike) -> Floats:
    """The state density when everyone follows `policy` (Eq. 1 of Huang, Yardim and He).

    Returns:
        (H, S), with a row for each step. Under common noise there is a row for each of
        `model.histories`. A stationary game has one row: the invariant density reached from the start.
    """
    return model.discretize().crowd(policy).present


def value(model: MeanField, policy: PolicyLike, population: PolicyLike = None) -> float:
    """The mean return of one agent who plays `policy`.

    Args:
        model: A mean-field model.
        policy: What the agent plays.
        population: What all the others play; by default the same.

    Returns:
        The expected sum of discounted rewards. It is -inf if the agent reaches a forbidden action.
    """
    grid = model.discretize()
    if population is None:
        return grid.crowd(policy).value()
    return grid.crowd(population).value(grid.table(policy))


def best_response(model: MeanField, population: PolicyLike) -> TabularPolicy:
    """An optimal deterministic policy in `model` for one agent, while all the others play `population`."""
    return TabularPolicy(model.discretize().crowd(population).best_response())


def exploitability(model: MeanField, policy: PolicyLike) -> float:
    """What one agent gains by its best deviation from `policy` (Eq. 3 of Huang, Yardim and He)."""
    return model.discretize().crowd(policy).exploitability()


def exploitability_by_type(model: MeanField, policy: PolicyLike) -> Floats:
    """What a member of each population gains by its best deviation from `policy`.

    Returns:
        One gain for each of the model's `types`. Their mean, weighted by mass, is the exploitability.
    """
    grid = model.discretize()
    crowd = grid.crowd(policy)
    types = np.zeros(grid.n_states, dtype=np.int64) if grid.types is None else grid.types
    shortfalls = crowd.q_values()
    shortfalls = shortfalls.max(axis=-1, keepdims=True) - shortfalls
    shortfalls[(crowd.policy == 0) | (crowd.present == 0)[..., None]] = 0
    regrets = np.einsum("n,ns,nsa,nsa->s", grid.timeline.weights, crowd.present, crowd.policy, shortfalls)
    masses = np.bincount(types, grid.initial)
    for density in crowd.flow:
        changed = ~np.isclose(np.bincount(types, density), masses) & (masses > 0)
        if changed.any():
            raise ValueError(f"agents enter or leave type {changed.argmax()}, so it is not a population")
    return np.divide(np.bincount(types, regrets), masses, out=np.zeros(len(masses)), where=masses > 0)
