"""Mehrotra's (1992) predictor-corrector method, which solves a monotone game in a few dozen steps.

The unknowns are the policy π, the values V and the slacks z = V - Q. Each step aims all the products π z at
one target, a share of their present mean. The flow always comes from a real pass of the model.
"""

from typing import NamedTuple

import numpy as np

from mf_agents.planning.mean_field.newton.derivatives import Calls
from mf_agents.planning.mean_field.newton.equations import over_actions
from mf_agents.planning.mean_field.newton.operators import expect, values_ahead
from mf_agents.planning.mean_field.newton.systems import Systems
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs.checks import Floats
from mf_envs.mean_field.crowd import Crowd

# A short step means that the equations are nearly singular, as they may be where the game is not monotone.
# A proximal term then damps the policy's change, until the steps are long again.
SHORT_STEP, LONG_STEP = 0.15, 0.6


class Caution(NamedTuple):
    to_boundary: float  # the share of the way to the boundary that a step may go
    negligible: float  # actions with this share of the mass do not shorten a step, and are clipped instead
    patience: int  # the method has jammed once this many steps have not quartered the mean product,
    most_damping: float  # or once the damping has reached this


BOLD = Caution(0.95, 1e-4, 12, 100.0)
# An invariant density can hang on tiny probabilities, such as those of crossing between two crowded regions.
CAREFUL = Caution(0.7, 0.0, 30, 1e4)


class Iterate(NamedTuple):
    policy: Floats
    slack: Floats
    values: Floats
    length: float  # the share of the Newton step that was taken
    mean: float  # the mean product before it


def interior_point(search: Search, systems: Systems, start: Point) -> Steps[None]:
    """Go from `start` to an equilibrium, or until the steps jam."""
    scale, total_weight = search.scale, search.model.timeline.total_weight
    # No probability or slack may begin at the boundary.
    share = min(0.1, start.gap / total_weight / scale.stake)
    point = yield (1 - share) * start.policy + share * scale.crowd.policy
    values = point.optimal_q.max(axis=-1)
    slack = values[..., None] - point.optimal_q + 3 * min(point.gap, 1e3 * scale.gap) / total_weight
    means: list[float] = []
    damping = 0.0
    caution = CAREFUL if search.model.timeline.stationary and search.model.transitions.fixed else BOLD
    patience = caution.patience
    while damping < caution.most_damping and (len(means) <= patience or means[-1] < means[-1 - patience] / 4):
        policy, slack, values, length, mean = yield from _step(
            systems, point.crowd, slack, values, damping, scale.stake, caution
        )
        means.append(mean)
        if length < SHORT_STEP:
            damping = max(5 * damping, 3.0)
        elif length > LONG_STEP:
            damping *= 0.3
        point = yield policy


def _step(
    systems: Systems,
    crowd: Crowd,
    slack: Floats,
    values: Floats,
    damping: float,
    stake: float,
    caution: Caution,
) -> Calls[Iterate]:
    line, policy = crowd.timeline, crowd.policy
    ahead = values_ahead(line, values, crowd.terminal)
    disadvantages = values[..., None] - crowd.rewards - expect(crowd.rows, ahead)
    played = (policy > 0) & np.isfinite(disadvantages)
    mass = (line.weights[:, None] * crowd.present)[..., None] * played
    mass /= mass.sum()
    slack = np.where(played, slack, 1.0)
    residual = np.where(played, disadvantages - slack, 0.0)
    mean = float(np.vdot(mass, policy * slack))
    stiffness = slack + damping * mean * policy
    sensitivity = policy * played / stiffness
    system = yield from systems.at(crowd, ahead, sensitivity, in_occupancy=True)

    def direction(drive: Floats) -> Calls[tuple[Floats, Floats, Floats, float]]:
        """The changes in x / μ, z and V, and how far they may go in the occupied states."""
        change = yield from system.solve(drive)
        move = change.policy + change.growth * policy
        slack_move = (change.slack + residual + damping * mean * move) * played
        falls = np.minimum(move / (policy + 1e-300), slack_move / slack)
        return move, slack_move, change.values, _room(falls, mass, caution.negligible)

    # The predictor aims at zero. How far it gets sets the target, and its error corrects the real step.
    drive = -sensitivity * (slack + residual)
    move, slack_move, _, room = yield from direction(drive)
    length = min(1.0, room)
    predicted = float(np.vdot(mass, (policy + length * move) * (slack + length * slack_move)))
    target = mean * min(predicted / mean, 1.0) ** 2
    drive += (target - length * move * slack_move) * played / stiffness
    move, slack_move, value_move, room = yield from direction(drive)

    length = min(1.0, caution.to_boundary * room)
    slack = np.maximum(slack + length * slack_move, (1 - caution.to_boundary) * slack)
    policy = np.maximum(policy + length * move, (1 - caution.to_boundary) * policy) * played
    # An action that was forbidden or penalised at an earlier density may be worth taking now.
    returning = ~played & (disadvantages < stake)
    slack[returning] = np.maximum(disadvantages[returning], 0) + 10 * mean
    policy[returning] = 0.1 * mean / slack[returning]
    return Iterate(
        policy / over_actions(policy)[..., None], slack, values + length * value_move, length, mean
    )


def _room(falls: Floats, mass: Floats, negligible: float) -> float:
    """The step, up to 2, at which more than a negligible mass meets the boundary."""
    steep = falls < -0.5
    falls, mass = falls[steep], mass[steep]
    order = np.argsort(falls)
    first = np.searchsorted(mass[order].cumsum(), negligible, side="right")
    return -1 / float(falls[order[first]]) if first < len(order) else 2.0
