"""Exact flows, values and best responses. A continuous model is evaluated on its grid."""

from typing import Any

import numpy as np

from mf_envs.checks import Floats
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.policies import TabularPolicy


def flow(model: MeanFieldModel, policy: Any) -> Floats:
    """The state density (H, S) when everyone follows `policy` (Eq. 1)."""
    return model.discretize().crowd(policy).flow[:-1]


def value(model: MeanFieldModel, policy: Any, population: Any = None) -> float:
    """The mean return of one agent who plays `policy` among a population, by default the same."""
    model = model.discretize()
    if population is None:
        return model.crowd(policy).value()
    return model.crowd(population).value(model.table(policy))


def best_response(model: MeanFieldModel, population: Any) -> TabularPolicy:
    """An optimal deterministic policy for one agent among `population`."""
    return TabularPolicy(model.discretize().crowd(population).best_response())


def exploitability(model: MeanFieldModel, policy: Any) -> float:
    """What one agent gains by its best deviation from `policy` (Eq. 3)."""
    return model.discretize().crowd(policy).exploitability()


def exploitability_by_type(model: MeanFieldModel, policy: Any) -> Floats:
    """The gain of a member of each population. Their mean, weighted by mass, is the exploitability."""
    crowd = model.crowd(policy)
    types = np.zeros(model.n_states, dtype=np.int64) if model.types is None else model.types
    gains = np.zeros(types.max() + 1)
    for population in np.unique(types[model.initial > 0]):
        members = crowd.flow * (types == population)
        if not np.allclose(members.sum(axis=1), members[0].sum()):
            raise ValueError(f"agents enter or leave type {population}, so it is not a population")
        gains[population] = crowd.backward(crowd.policy, members, True)[1] / members[0].sum()
    return gains
