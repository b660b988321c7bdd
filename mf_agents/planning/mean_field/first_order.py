"""The first-order methods that `auto` draws on. Each takes its step sizes from the game's scale."""

import math

import numpy as np

from mf_agents.planning.mean_field import kernels
from mf_agents.planning.mean_field.anderson import Anderson
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.scale import Scale
from mf_agents.planning.mean_field.search import Steps
from mf_envs.checks import Floats
from mf_envs.compiling import unroll
from mf_envs.mean_field.projection import project

# A logit's first move, for an action that is one stake better than another.
FIRST_MOVE = 0.9
FLOOR_MARGIN = 2.5
ANDERSON_MEMORY = 10


def damped_responses(point: Point, share: float) -> Steps[None]:
    """Move a `share` of the way to the best response. The share halves whenever the gap grows."""
    while share > 1e-3:
        last, point = point, (yield (1 - share) * point.policy + share * point.best_response())
        if point.gap >= last.gap:
            point, share = last if point.gap > 2 * last.gap else point, share / 2


def mirror_ascent(point: Point, scale: Scale) -> Steps[None]:
    """Mirror ascent with momentum, and a step size for each state that adapts to its last move."""
    logits, previous = kernels.logits_of(point.policy), point.policy
    velocity, actions = np.zeros_like(logits), unroll(logits.shape[2], logits.size)
    step_sizes = np.full(logits.shape[:2], FIRST_MOVE / scale.stake)
    most_at_stake, floor = max(scale.return_range, scale.gap, point.gap) * logits.shape[2], 0.0
    stake = most_at_stake / point.crowd.timeline.weights.sum()
    while True:
        # Bad actions keep a probability that costs a small part of the gap, so they can return quickly.
        floor = min(floor, math.log(max(point.gap / most_at_stake, 1e-16)) - FLOOR_MARGIN)
        exponents = kernels.adaptive_step(
            logits, velocity, step_sizes, point.policy, previous, point.q, floor, stake, actions
        )
        previous = point.policy
        point = yield kernels.softmax(exponents)


def accelerated_projection(point: Point, step: float) -> Steps[None]:
    """Seek x = π + step · Q(π) with π the projection of x, which holds exactly at equilibria."""
    anderson, position = Anderson(point.policy.size, ANDERSON_MEMORY), point.policy
    while True:
        image = _projection_image(point.policy, point.q, step)
        position = anderson.next_point(image, image - position)
        allowed = point.crowd.allowed
        point = yield project(position if allowed is None else np.where(allowed, position, -np.inf))


def _projection_image(policy: Floats, q: Floats, step: float) -> Floats:
    """π + step · (Q - V). An action far below the rest is held at -1, where it cannot sway the others."""
    q = np.maximum(q, -1e300)
    return np.maximum(policy + step * (q - np.einsum("nsa,nsa->ns", policy, q)[..., None]), -1)
