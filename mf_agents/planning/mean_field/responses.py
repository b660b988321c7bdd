"""Damped best responses, which settle weakly coupled games in a few passes."""

import math

from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Steps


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
