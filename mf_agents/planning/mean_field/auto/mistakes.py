"""Rare mistakes, which join the closed classes of a stationary chain at a small share of the tolerance."""

from dataclasses import dataclass

import numpy as np

from mf_agents.planning.mean_field.search import Search
from mf_envs import masks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.stationary.large_chains import chain_matrix, communicating_classes


@dataclass(frozen=True, eq=False)
class Mistakes:
    """For a `rule` (S, A) in a game with fixed transitions.

    Attributes:
        classes, is_closed: (S,) each state's communicating class under the rule, and whether that is closed.
        mistaken: (S, A) a rule of any ordinary action.
        rates: (S,) those at which it costs a tenth of the tolerance.
    """

    rule: Floats
    classes: Ints
    is_closed: Mask
    mistaken: Floats
    rates: Floats

    @classmethod
    def of(cls, search: Search, rule: Floats, q: Floats) -> "Mistakes | None":
        """None if the rule has only one closed class. `q` (S, A) are the optimal Q-values."""
        uniform = search.scale.crowd
        classes, is_closed = communicating_classes(chain_matrix(uniform.rows.at(0), rule))
        if np.ptp(classes[is_closed]) == 0:
            return None
        mistaken = masks.restricted(uniform.policy[0], q > -np.inf)
        costs = (mistaken * np.where(mistaken > 0, q.max(axis=1, keepdims=True) - q, 0)).sum(axis=1)
        allowance = search.tolerance / search.model.timeline.total_weight / 10
        return cls(rule, classes, is_closed, mistaken, allowance / (allowance + costs + 1e-300))

    def policy(self, rates: Floats) -> Floats:
        """(1, S, A) the rule with mistakes at these rates."""
        return (self.rule + rates[:, None] * (self.mistaken - self.rule))[None]
