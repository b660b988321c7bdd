"""Projected ascent with implicit steps, which finishes from nearby also where the game is not monotone.

Each step moves the policy along the Q-values that it will have *after* the move, as the linearised model
predicts them, among the actions in use. The step size grows while those predictions hold, until this is
Newton's method. It is pseudo-transient continuation (Kelley and Keyes, 1998).

At a temperature all actions are in use, and plain Newton steps move their logits.
"""

from collections.abc import Callable

import numpy as np

from mf_agents.planning.mean_field.auto.settings import ActiveSetSettings
from mf_agents.planning.mean_field.iterates import Point
from mf_agents.planning.mean_field.newton.derivatives import Calls
from mf_agents.planning.mean_field.newton.equations import NewtonSystem, over_actions
from mf_agents.planning.mean_field.newton.systems import Systems
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs.checks import Floats
from mf_envs.numerics import simplex


def active_set_newton(
    search: Search, systems: Systems, start: Point, settings: ActiveSetSettings
) -> Steps[None]:
    """Go on from `start` for ever. A step size of 1 is a bold explicit one."""
    if start.crowd.temperature:
        return (yield from _in_logits(systems, start, settings))
    q_spread, step_size = search.scale.q_spread, 1.0
    point = yield simplex.project(start.policy + settings.opening_step / q_spread * start.optimal_q)
    while True:
        crowd, policy = point.crowd, point.policy
        values = point.optimal_q.max(axis=-1)
        advantages = (point.optimal_q - values[..., None]) / q_spread
        in_use = (simplex.project(policy + min(step_size, 1.0) * advantages) > 0) | (advantages == 0)

        ahead = crowd.timeline.values_ahead(values, crowd.terminal)
        system = yield from systems.at(crowd, ahead, in_use * step_size / q_spread, in_occupancy=False)
        direction = yield from system.solve(np.where(in_use, step_size * advantages, -policy))
        unprojected = policy + direction.policy
        table = simplex.project(np.where(in_use, unprojected, -np.inf))
        trial = yield table
        if trial.gap > settings.setback * point.gap and step_size > settings.shortest_step:
            step_size /= settings.setback
            continue

        mass = crowd.visited[..., None]
        undone, moved = (mass * np.abs(table - unprojected)).sum(), (mass * np.abs(table - policy)).sum()
        if undone > settings.most_undone * moved:
            step_size /= settings.growth
        else:
            step_size = min(step_size * settings.growth, settings.longest_step)
        point = trial


def _in_logits(systems: Systems, point: Point, settings: ActiveSetSettings) -> Steps[None]:
    while True:
        crowd = point.crowd
        ahead = crowd.timeline.values_ahead(point.optimal_values, crowd.terminal)
        system = yield from systems.at(crowd, ahead, point.policy / crowd.temperature, in_occupancy=False)
        policy_at, length = (yield from logit_step(system, point)), 1.0
        while not (trial := (yield policy_at(length))).gap < settings.setback * point.gap:
            if (length := length / 2) < settings.shortest_step:
                return
        point = trial


def logit_step(system: NewtonSystem, point: Point) -> Calls[Callable[[float], Floats]]:
    """The policy after any share of Newton's step. The system's sensitivity must be π / τ."""
    policy, losses = point.policy, point.disadvantages / point.crowd.temperature
    is_allowed = losses < np.inf
    gains = np.where(is_allowed, -losses, 0)
    gains -= over_actions(policy * gains)[..., None]
    direction = yield from system.solve(policy * gains)
    logits = np.where(is_allowed, simplex.logarithm(policy), -np.inf)
    change = gains - direction.slack / point.crowd.temperature
    return lambda length: simplex.softmax(logits + length * change)
