"""A policy after one pass of the model, which is what every planner works from."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mf_agents.planning.mean_field import kernels
from mf_envs import masks
from mf_envs.checks import Floats
from mf_envs.mean_field.crowd import Crowd
from mf_envs.mean_field.markov_chains import chain_of
from mf_envs.mean_field.model import MeanFieldModel

# Giving up forbidden actions moves the density, at which others may be forbidden in turn.
MOST_REPAIRS = 5


@dataclass(eq=False)
class Point:
    """A policy's crowd, its own Q-values (nodes, S, A) and its exploitability."""

    crowd: Crowd
    q: Floats
    gap: float

    @classmethod
    def of(cls, model: MeanFieldModel, table: Floats) -> "Point":
        """Evaluate `table`, less any actions that pay -inf at the density that it leads to."""
        if not math.isfinite(np.vdot(table, table)):
            raise FloatingPointError("the method's own arithmetic overflowed")
        crowd = model.crowd_of_table(table)
        for _ in range(MOST_REPAIRS):
            if crowd.allowed is None or not crowd.policy.any(where=~crowd.allowed):
                break
            crowd = model.crowd_of_table(masks.restricted(crowd.policy, crowd.allowed))
        q, gap = crowd.backward(crowd.policy, crowd.flow, optimal=False)
        if math.isnan(gap) or (math.isinf(gap) and crowd.allowed is None):
            raise FloatingPointError("the values overflowed; scale the rewards down")
        return cls(crowd, q, gap)

    @property
    def policy(self) -> Floats:
        return self.crowd.policy

    @cached_property
    def optimal_q(self) -> Floats:
        return self.crowd.q_values()

    @cached_property
    def value(self) -> float:
        return self.crowd.value()

    def best_response(self) -> Floats:
        return kernels.greedy(self.optimal_q)

    def population_occupancy(self, policy: Floats) -> Floats:
        """(nodes, S, A) where a population that played `policy` would be, if it moved as this crowd does."""
        if self.crowd.timeline.stationary:
            return chain_of(self.crowd.rows.at(0), policy[0]).limit(self.crowd.flow[0])[:, None] * policy
        return self.crowd.deviator_occupancy(policy)
