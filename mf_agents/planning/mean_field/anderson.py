"""Anderson acceleration (1965) of projected ascent, which finishes small games, also ones that cycle."""

from typing import NamedTuple

import numpy as np

from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Steps
from mf_envs.checks import Floats, Ints
from mf_envs.compiling import compiled
from mf_envs.mean_field.projection import project

MEMORY = 10
RIDGE = 1e-8
# With more policy entries, that short history is seldom a match for the game.
FEW_ENTRIES = 300


class Anderson(NamedTuple):
    """The last few images of a map, and their residuals. Its arrays change in place."""

    position: Floats  # (size,) where the map is taken next
    latest: Floats  # (2, size) an image and its residual
    changes: Floats  # (MEMORY, 2, size) of those two
    gram: Floats  # (MEMORY, MEMORY) of the residuals' changes
    images_seen: Ints  # (1,)


@compiled
def starting_at(position: Floats) -> Anderson:
    size, seen = position.size, np.zeros(1, dtype=np.int64)
    latest, changes, gram = np.empty((2, size)), np.empty((MEMORY, 2, size)), np.empty((MEMORY, MEMORY))
    return Anderson(position.copy().reshape(size), latest, changes, gram, seen)


def accelerated_projection(point: Point, step_size: float) -> Steps[None]:
    """Seek x = π + step_size · Q(π) with π the projection of x, which holds exactly at equilibria."""
    anderson = starting_at(point.policy)
    while True:
        point = yield projection_step(anderson, point.policy, point.q, step_size)


@compiled
def projection_step(anderson: Anderson, policy: Floats, q: Floats, step_size: float) -> Floats:
    """The policy after this one."""
    image = np.empty_like(policy)
    for node in range(len(q)):
        for s in range(q.shape[1]):
            value = 0.0
            for a in range(q.shape[2]):
                value += policy[node, s, a] * max(q[node, s, a], -1e100)
            for a in range(q.shape[2]):
                # An action far below the rest is held at -1, where it cannot sway the others.
                image[node, s, a] = max(policy[node, s, a] + step_size * (q[node, s, a] - value), -1.0)
    target, values = image.reshape(image.size), q.reshape(q.size)
    extrapolate(anderson, target)
    for k in range(len(target)):
        target[k] = anderson.position[k] if values[k] > -np.inf else -np.inf
    return project(image)


@compiled
def extrapolate(anderson: Anderson, image: Floats) -> None:
    """Given the map's `image` of the position, move to the blend of images whose residuals cancel best."""
    position, latest, changes, gram, seen = anderson
    slot, used = (seen[0] - 1) % MEMORY, min(seen[0], MEMORY)
    seen[0] += 1
    residual_size = 0.0
    for k in range(len(image)):
        residual = image[k] - position[k]
        changes[slot, 0, k], changes[slot, 1, k] = image[k] - latest[0, k], residual - latest[1, k]
        latest[0, k], latest[1, k], position[k] = image[k], residual, image[k]
        residual_size += residual * residual
    weights = np.empty(used)
    for i in range(used):
        overlap = alignment = 0.0
        for k in range(len(image)):
            overlap += changes[i, 1, k] * changes[slot, 1, k]
            alignment += changes[i, 1, k] * latest[1, k]
        gram[i, slot], gram[slot, i], weights[i] = overlap, overlap, alignment
    _solve_with_ridge(gram.copy(), weights, residual_size)
    for i in range(used):
        for k in range(len(image)):
            position[k] -= weights[i] * changes[i, 0, k]


@compiled
def _solve_with_ridge(gram: Floats, right: Floats, residual_size: float) -> None:
    """Solve the normal equations in place. On a small game, a call of LAPACK would cost as much as a pass."""
    n = len(right)
    for k in range(n):
        gram[k, k] += RIDGE * (gram[k, k] + residual_size) + 1e-300
    for k in range(n):
        for i in range(n):
            if i != k:
                factor = gram[i, k] / gram[k, k]
                right[i] -= factor * right[k]
                for j in range(k, n):
                    gram[i, j] -= factor * gram[k, j]
    for k in range(n):
        right[k] /= gram[k, k]
