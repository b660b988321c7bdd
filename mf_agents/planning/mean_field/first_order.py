"""The first-order methods that `auto` draws on. Each takes its step sizes from the game's scale."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mf_agents.planning.mean_field import kernels
from mf_agents.planning.mean_field.anderson import Anderson
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.scale import Scale
from mf_agents.planning.mean_field.search import Steps
from mf_envs.checks import Floats
from mf_envs.compiling import compiled, unroll
from mf_envs.mean_field.projection import project

FLOOR_MARGIN = 2.5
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


class Pace(NamedTuple):
    """How boldly one iteration of the ascent moves."""

    adaptation: float  # the share by which a step size grows after a good move
    momentum: float
    momentum_after_overshoot: float
    longest_move: float  # of a logit; a long one can empty a state, where rewards such as -log μ blow up


def agile(iteration: int) -> Pace:
    """For games in which agents switch back and forth, as where their dynamics depend on the density."""
    return Pace(0.07, 0.9, 0.0, 4.0)


def steady(iteration: int) -> Pace:
    """For congestion games. One that takes many iterations is ill-conditioned, so the momentum builds up."""
    return Pace(0.06 / (1 + iteration / 200), 1.0, min(iteration / (iteration + 100), 0.97), 1.5)


def mirror_ascent(point: Point, scale: Scale, step_sizes: Floats, pace: Callable[[int], Pace]) -> Steps[None]:
    """Mirror ascent with momentum, and `step_sizes` (nodes*S,) that adapt in place to each state's moves."""
    logits, shape = kernels.ascent_logits(point.policy), point.policy.shape
    velocity, actions = np.zeros(logits.shape, dtype=np.float32), unroll(shape[2], logits.size)
    most_at_stake, floor = max(scale.return_range, scale.gap, scale.stake) * shape[2], 0.0
    stake = most_at_stake / point.crowd.timeline.weights.sum()
    step = kernels.adaptive_step.for_size(logits.size // 5)
    for iteration in itertools.count():
        # Bad actions keep a probability that costs a small part of the gap, so they can return quickly.
        floor = min(floor, math.log(min(max(point.gap / most_at_stake, 1e-16), 1)) - FLOOR_MARGIN)
        q, last, table = (
            point.q.reshape(logits.shape),
            point.policy.reshape(logits.shape),
            np.empty(logits.shape),
        )
        step(logits, velocity, step_sizes, q, last, table, *pace(iteration), floor, stake, actions)
        del q, last
        point = yield table.reshape(shape)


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
