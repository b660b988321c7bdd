"""The textbook methods for mean-field games. Each has one step size, which has to suit the game.

At a temperature τ, best responses are soft. The other steps maximise their own objective plus τ times the
entropy of the new policy, which keeps them stable however large τ is.
"""

import itertools

import numpy as np

from mf_agents.planning.mean_field import kernels
from mf_agents.planning.mean_field.iterates import Point
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs.checks import Floats
from mf_envs.numerics import simplex

PRIOR_PERIOD = 50


def fictitious_play(search: Search, point: Point, step_size: float | None = None) -> Steps[None]:
    """Perrin et al. (2020). The k-th best response has weight 1 / (k + 1), or `step_size`.

    In each state the responses count by how often they get there. Where none does, the start stays.
    """
    point = yield from search.without_penalties(point)
    occupancy, fallback = point.population_occupancy(point.policy), 1e-200 * point.policy
    for k in itertools.count(1):
        weight = 1 / (k + 1) if step_size is None else step_size
        occupancy = (1 - weight) * occupancy + weight * point.population_occupancy(point.best_response())
        point = yield simplex.normalise(occupancy + fallback)


def fixed_point(search: Search, point: Point, step_size: float = 0.1) -> Steps[None]:
    """Move the policy a share `step_size` of the way to its best response."""
    point = yield from search.without_penalties(point)
    while True:
        point = yield (1 - step_size) * point.policy + step_size * point.best_response()


def mirror_descent(search: Search, point: Point, step_size: float = 1.0) -> Steps[None]:
    """Perolat et al. (2021): the softmax of the summed Q-values."""
    point = yield from search.without_penalties(point)
    logits = kernels.logits_of(point.policy)
    while True:
        point = yield _mirror_step(logits, step_size, point.q, point.crowd.temperature)


def prior_descent(search: Search, point: Point, step_size: float = 1.0) -> Steps[None]:
    """Cui and Koeppl (2021): softmax responses at temperature 1 / `step_size` around a moving prior."""
    point = yield from search.without_penalties(point)
    prior = kernels.logits_of(point.policy)
    while True:
        for _ in range(PRIOR_PERIOD):
            logits = prior.copy()
            point = yield _mirror_step(logits, step_size, point.optimal_q, point.crowd.temperature)
        prior = logits


def proximal(search: Search, point: Point, step_size: float = 0.5) -> Steps[None]:
    """Appendix E of Huang, Yardim and He: argmax of Q·u - ‖π - u‖², which is a step size of ½."""
    point = yield from search.without_penalties(point)
    while True:
        target, smoothing = point.policy + step_size * point.q, step_size * point.crowd.temperature
        point = yield _soft_projection(target, smoothing) if smoothing else simplex.project(target)


def _mirror_step(logits: Floats, step_size: float, q: Floats, temperature: float) -> Floats:
    """Set the logits to (logits + η Q) / (1 + η τ), and return their softmax."""
    if temperature:
        logits /= 1 + step_size * temperature
    return kernels.mirror_step(logits, step_size / (1 + step_size * temperature), q)


def _soft_projection(target: Floats, smoothing: float) -> Floats:
    """The distributions u that minimise ‖u - target‖² / 2 - smoothing · entropy(u).

    Each entry solves u + smoothing · log u = target - level. Newton's method raises the level from where
    the largest entry is 1, and never overshoots, since the sum is convex in it.
    """
    from scipy.special import wrightomega

    excess = target - target.max(axis=-1, keepdims=True) + 1
    while True:
        shares = smoothing * wrightomega(excess / smoothing - np.log(smoothing))
        surplus = shares.sum(axis=-1, keepdims=True) - 1
        if not surplus.max() > 1e-12:
            return shares / (1 + surplus)
        excess -= surplus / (shares / (shares + smoothing)).sum(axis=-1, keepdims=True)
