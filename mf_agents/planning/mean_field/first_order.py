"""The first-order methods that `auto` draws on. Each takes its step sizes from the game's scale."""

import math

import numpy as np

from mf_agents.planning.mean_field.anderson import Anderson
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Steps
from mf_envs.checks import Floats
from mf_envs.compiling import compiled
from mf_envs.mean_field.projection import project

ANDERSON_MEMORY = 10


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


def accelerated_projection(point: Point, step: float) -> Steps[None]:
    """Seek x = π + step · Q(π) with π the projection of x, which holds exactly at equilibria."""
    anderson, position = Anderson(point.policy.size, ANDERSON_MEMORY), point.policy
    has_masks = point.crowd.allowed is not None
    while True:
        allowed = point.crowd.allowed if has_masks else None
        image = _projection_image(point.policy, point.q, step)
        position = anderson.next_point(image, image - position)
        point = yield project(position if allowed is None else np.where(allowed, position, -np.inf))


@compiled
def _projection_image(policy: Floats, q: Floats, step: float) -> Floats:
    """π + step · (Q - V). An action far below the rest is held at -1, where it cannot sway the others."""
    image = np.empty_like(policy)
    for node in range(len(q)):
        for s in range(q.shape[1]):
            value = 0.0
            for a in range(q.shape[2]):
                value += policy[node, s, a] * max(q[node, s, a], -1e100)
            for a in range(q.shape[2]):
                image[node, s, a] = max(policy[node, s, a] + step * (q[node, s, a] - value), -1.0)
    return image
