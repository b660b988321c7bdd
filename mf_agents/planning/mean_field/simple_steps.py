"""Two plain methods that `auto` tries briefly, since each is the quickest of all on some games."""

import math

import numpy as np

from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Steps
from mf_envs.mean_field.projection import project

# The step size grows quickly until the first move that undoes the last, and slowly from then on.
FIRST_GROWTH, GROWTH, SHRINKAGE = 1.3, 1.08, 0.7


def damped_responses(point: Point, share: float, setback: float) -> Steps[None]:
    """Move a `share` of the way to the best response, until that multiplies the gap by `setback`."""
    gap = math.inf
    while point.gap < setback * gap:
        table, gap = point.best_response(), point.gap
        if share < 1:
            table *= share / (1 - share)
            table += point.policy
            table *= 1 - share
        point = yield table
        del table


def adaptive_projection(point: Point, step_size: float) -> Steps[None]:
    """Projected ascent. Its one step size shrinks whenever a move undoes the last.

    It suits games in which most states have one best action, and a few switch at small margins.
    """
    last_move, growth = np.zeros(point.policy.shape), FIRST_GROWTH
    while True:
        table = project(point.policy + step_size * point.q)
        move = table - point.policy
        if np.vdot(point.crowd.present[..., None] * move, last_move) < 0:
            step_size, growth = SHRINKAGE * step_size, GROWTH
        else:
            step_size *= growth
        point, last_move = (yield table), move
