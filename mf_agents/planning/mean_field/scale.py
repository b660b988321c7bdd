"""The size of a game's incentives, from which default targets come, whatever a dominated action costs.

The uniform policy's gap is the usual measure. But users often rule an action out by a huge penalty,
and then that gap measures the penalty. So actions whose disadvantage lies far above all the others
are left out of the uniform policy, as illegal ones are.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mf_envs import simplex
from mf_envs.checks import Floats
from mf_envs.mean_field.crowd import Crowd
from mf_envs.mean_field.model import MeanFieldModel

# A disadvantage is a penalty if it is this many times the mean of the smaller ones.
PENALTY_RATIO = 30.0
# Leaving actions out must shrink the gap this much to be worth a departure from the uniform policy.
MATERIAL_RATIO = 4.0
# Leaving actions out changes the density, at which others may be penalised in turn.
MAX_ROUNDS = 4
RESOLUTION = 1e-12
# Values this close, as a share of their size, are equal as far as float64 can tell.
ROUNDING = 1e-15


@dataclass(frozen=True, eq=False)
class Scale:
    """What is at stake in a game.

    Attributes:
        crowd: The crowd of the reference policy, which is uniform over the actions that are neither
            illegal nor penalised. In a game with no penalty it is the uniform policy.
        gap: That policy's exploitability. It is always finite, and zero if the policy is an equilibrium.
        return_range: The spread of the returns that those actions can earn in that crowd.
        rounding: The error of float64 in a return of this game.
    """

    crowd: Crowd
    gap: float
    return_range: float
    rounding: float

    def target(self, share: float, resolution: float = RESOLUTION) -> float:
        """`share` of the gap, but at least `resolution` of the return's range, and the rounding error."""
        return max(share * self.gap, resolution * self.return_range, self.rounding)


def scale_of(model: MeanFieldModel) -> Scale:
    """The scale of a model with discrete states. It costs two or three passes.

    Multiplying the rewards by a constant multiplies the scale by it. Raising a dominated action's
    penalty, even to -inf, leaves the scale as it is.
    """
    crowd = model.crowd_of_table(model.table(None))
    q, gap = crowd.backward(crowd.policy, crowd.flow, optimal=True)
    for _ in range(MAX_ROUNDS):
        kept = _ordinary_actions(crowd, q)
        if kept is None:
            break
        trimmed = model.crowd_of_table(simplex.normalise(kept.astype(np.float64)))
        trimmed_q, trimmed_gap = trimmed.backward(trimmed.policy, trimmed.flow, optimal=True)
        if math.isfinite(gap) and gap <= MATERIAL_RATIO * trimmed_gap < math.inf:
            break
        crowd, q, gap = trimmed, trimmed_q, trimmed_gap
    taken = (crowd.policy > 0) & (crowd.flow[:-1, :, None] > 0) & np.isfinite(q)
    if not math.isfinite(gap):
        gap = float((crowd.flow[:-1, :, None] * crowd.policy)[taken] @ _disadvantages(q)[taken])
    highest = crowd.rewards.max(axis=(1, 2), where=taken, initial=-np.inf)
    lowest = crowd.rewards.min(axis=(1, 2), where=taken, initial=np.inf)
    return_range = float(np.maximum(highest - lowest, 0).sum())
    size = float(np.abs(q[0]).max(where=taken[0], initial=0))
    return Scale(crowd, gap, return_range, ROUNDING * size)


def _disadvantages(q: Floats) -> Floats:
    """How much less each action is worth than its state's best; infinite where it is not allowed."""
    best = q.max(axis=-1, keepdims=True)
    return np.where(np.isfinite(best), best, 0) - q


def _ordinary_actions(crowd: Crowd, q: Floats) -> NDArray[np.bool_] | None:
    """The actions that carry no penalty in this crowd, or None if it takes no others."""
    disadvantages = _disadvantages(q)
    occupancy = crowd.flow[:-1, :, None] * crowd.policy
    # Smaller differences are ties, broken by rounding.
    costly = (occupancy > 0) & (disadvantages > 100 * ROUNDING * np.abs(q)) & np.isfinite(q)
    threshold = _penalty_threshold(crowd, np.where(costly, disadvantages, np.inf), occupancy)
    penalised = disadvantages > threshold
    if not occupancy[penalised].any():
        return None
    kept = (crowd.policy > 0) & ~penalised
    # A state that is left with nothing falls back on its best actions, or on those that it had.
    kept |= (disadvantages == 0) & ~kept.any(axis=-1, keepdims=True)
    kept |= (crowd.policy > 0) & ~kept.any(axis=-1, keepdims=True)
    return kept


def _penalty_threshold(crowd: Crowd, costs: Floats, occupancy: Floats) -> float:
    """Take in `costs` from the small ones up, until the next is PENALTY_RATIO times their mean."""
    cheapest = costs.min(axis=-1)
    cheapest = cheapest[np.isfinite(cheapest)]
    if not cheapest.size:
        return float(np.finfo(float).max)
    typical = float(np.partition(cheapest, cheapest.size // 4)[cheapest.size // 4])
    # Most states may offer nothing but one action and penalties, and a few near ties may pass for
    # the typical cost. The rewards that a best response earns are a second opinion on both.
    earned = crowd.deviator_occupancy(crowd.best_response()) > 0
    size = float(np.abs(crowd.rewards).max(where=earned, initial=0)) or typical
    threshold = max(PENALTY_RATIO * min(typical, size), min(3 * size, 10 * PENALTY_RATIO * typical))
    while (below := costs <= threshold).any():
        raised = PENALTY_RATIO * float(np.average(costs[below], weights=occupancy[below]))
        if raised <= threshold:
            break
        threshold = raised
    return threshold
