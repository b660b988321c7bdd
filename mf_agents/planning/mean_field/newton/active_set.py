"""Projected ascent with implicit steps, which finishes from nearby also where the game is not monotone.

Each step moves the policy along the Q-values that it will have *after* the move, as the linearised model
predicts them, among the actions in use. The step size grows while those predictions hold, until this is
Newton's method. It is pseudo-transient continuation (Kelley and Keyes, 1998).
"""

import numpy as np

from mf_agents.planning.mean_field.newton.operators import values_ahead
from mf_agents.planning.mean_field.newton.systems import Systems
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs.mean_field.projection import project

# A step is taken back if it multiplies the gap by this. The step size then falls by the same factor.
SETBACK = 3.0
# The step size grows by this factor unless the projection has undone too large a share of the step.
GROWTH, MOST_UNDONE = 1.6, 0.3
LONGEST_STEP = 1e7


def active_set_newton(search: Search, systems: Systems, start: Point) -> Steps[None]:
    """Go on from `start` for ever. Q-values are in stakes, so a step size of 1 is a bold explicit one."""
    stake, step = search.scale.stake, 1.0
    point = yield project(start.policy + 0.3 / stake * start.optimal_q)
    while True:
        crowd, policy, values = point.crowd, point.policy, point.optimal_q.max(axis=-1)
        advantages = (point.optimal_q - values[..., None]) / stake
        in_use = (project(policy + min(step, 1.0) * advantages) > 0) | (advantages == 0)
        ahead = values_ahead(crowd.timeline, values, crowd.terminal)
        system = yield from systems.at(crowd, ahead, in_use * step / stake, in_occupancy=False)
        direction = yield from system.solve(np.where(in_use, step * advantages, -policy))
        unprojected = policy + direction.policy
        table = project(np.where(in_use, unprojected, -np.inf))
        trial, mass = (yield table), crowd.present[..., None]
        if trial.gap > SETBACK * point.gap and step > 0.1:
            step /= SETBACK
            continue
        is_undone = (mass * np.abs(table - unprojected)).sum() > MOST_UNDONE * (
            mass * np.abs(table - policy)
        ).sum()
        point, step = trial, step / GROWTH if is_undone else min(step * GROWTH, LONGEST_STEP)
