"""The methods of `auto` that need only passes of the model."""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from mf_agents.planning.mean_field.auto.settings import AscentSettings, ProjectionSettings
from mf_agents.planning.mean_field.iterates import Point
from mf_agents.planning.mean_field.scale import Scale
from mf_agents.planning.mean_field.search import Steps
from mf_envs.checks import Floats
from mf_envs.numerics import simplex
from mf_envs.numerics.compiling import Threaded, compiled

# A state whose moves always prove right would otherwise grow its step until that overflows.
LARGEST_STEP = 1e100
# States are moved this many at a time, with the states innermost, so that the loops vectorise.
BLOCK = 128

Parameters = tuple[float, ...]  # those of `schedule`, the floor and the largest loss


class MirrorAscent:
    """Mirror ascent with momentum, and a step size for each state that adapts to its moves."""

    def __init__(self, scale: Scale, settings: AscentSettings) -> None:
        n_nodes, n_states, n_actions = scale.crowd.policy.shape
        n_rows = n_nodes * n_states
        self._settings, self._iteration, self._floor = settings, 0, settings.floor_share
        self._temperature, self._total_weight = scale.crowd.temperature, scale.crowd.timeline.total_weight
        self._step_sizes = np.full(n_rows, settings.first_step / scale.q_spread)
        self._velocity = np.zeros((-(-n_rows // BLOCK), n_actions, min(n_rows, BLOCK)), dtype=np.float32)
        self._largest_loss = max(scale.return_range, scale.gap, scale.q_spread) * n_actions
        self._kernel = _move.for_size(n_rows * n_actions // 5)

    def moved(self, policy: Floats, q: Floats, gap: float) -> Floats:
        """The policy after one move along its Q-values, in their memory."""
        settings, rows = self._settings, (-1, q.shape[-1])
        self._floor = min(self._floor, settings.floor_share * max(gap / self._largest_loss, 1e-16))
        if self._temperature:
            q -= self._temperature * simplex.logarithm(policy)
            # A step of this size leads all the way to the softmax of the Q-values.
            np.minimum(self._step_sizes, 1 / self._temperature, out=self._step_sizes)
        parameters = (
            *schedule(settings, self._iteration),
            self._floor,
            self._largest_loss / self._total_weight,
        )
        self._kernel(q.reshape(rows), policy.reshape(rows), self._velocity, self._step_sizes, parameters)
        self._iteration += 1
        return q


def mirror_ascent(point: Point, scale: Scale, settings: AscentSettings) -> Steps[None]:
    """Ascend for ever."""
    ascent = MirrorAscent(scale, settings)
    while True:
        point = yield ascent.moved(point.policy, point.take_q(), point.gap)


def schedule(settings: AscentSettings, iteration: int) -> tuple[float, float, float, float]:
    """The adaptation, the two momenta and the longest move at this iteration."""
    adaptation = settings.adaptation / (1 + iteration / settings.adaptation_half_life)
    ramp = iteration / (iteration + settings.momentum_ramp)
    return adaptation, settings.momentum, min(ramp, settings.momentum_after_overshoot), settings.longest_move


@Threaded
def _move(
    q: Floats, last: Floats, velocity: NDArray[np.float32], step_sizes: Floats, parameters: Parameters
) -> None:
    """Overwrite `q`, which holds the Q-values of the `last` policy, with the next policy."""
    for block in numba.prange(len(velocity)):
        first, stop = block * BLOCK, (block + 1) * BLOCK
        _move_block(q[first:stop], last[first:stop], velocity[block], step_sizes[first:stop], parameters)


@compiled
def _move_block(
    q: Floats, last: Floats, velocity: NDArray[np.float32], step_sizes: Floats, parameters: Parameters
) -> None:
    """Move n states' logits along `q` (n, A), and leave their policy there. Their `velocity` is (A, n).

    While a state's last move still points uphill, its step grows and the move is carried on. Once it has
    overshot, the step shrinks and less of it is. No action falls below `floor` times the likeliest, unless
    it loses more than `largest_loss`: then it is rarer in proportion.
    """
    adaptation, momentum, momentum_after_overshoot, longest_move, floor, largest_loss = parameters
    n_states, n_actions = q.shape
    gains, weights = np.empty((2, n_actions, n_states))
    baseline, likeliest, mean_move, mean_gain, slope, carried, total = np.zeros((7, n_states))
    for s in range(n_states):
        for a in range(n_actions):
            gains[a, s], weights[a, s] = q[s, a], last[s, a]
    # Measured against the likeliest action, the moves of rare ones are not lost to rounding.
    for a in range(n_actions):
        for s in range(n_states):
            value, weight, other_value, other_weight = gains[a, s], weights[a, s], baseline[s], likeliest[s]
            leads = (weight >= other_weight) & (value > -np.inf)
            baseline[s], likeliest[s] = value if leads else other_value, weight if leads else other_weight
    for a in range(n_actions):
        for s in range(n_states):
            gains[a, s] -= baseline[s]
            weighted = weights[a, s] * max(gains[a, s], -1e100)
            mean_move[s] += weights[a, s] * velocity[a, s]
            mean_gain[s] += weighted
            slope[s] += weighted * velocity[a, s]
    for s in range(n_states):
        uphill = slope[s] - mean_move[s] * mean_gain[s]
        change = adaptation if uphill > 0 else -2 * adaptation if uphill < 0 else 0.0
        step_sizes[s] = min(step_sizes[s] * (1 + change), LARGEST_STEP)
        carried[s] = momentum if uphill > 0 else momentum_after_overshoot
    for a in range(n_actions):
        for s in range(n_states):
            gain, lowest = gains[a, s], floor * max(likeliest[s], 1e-100)
            move = carried[s] * velocity[a, s] + step_sizes[s] * gain
            move = min(max(move, -longest_move), longest_move)
            weight = max(weights[a, s], lowest) * _exp(move)
            rarest = lowest * largest_loss / max(largest_loss, -gain)
            is_free = (weight > lowest) & (gain > -np.inf)
            velocity[a, s], weights[a, s] = move if is_free else 0.0, weight if is_free else rarest
            total[s] += weight if is_free else rarest
    for s in range(n_states):
        share = 1 / total[s]
        for a in range(n_actions):
            q[s, a] = weights[a, s] * share


@compiled
def _exp(move: float) -> float:
    """Near enough for the ascent's short moves, and much quicker."""
    return (1 + move * (1 / 8 + move / 128)) ** 8


# `auto` tries the next two only briefly. Each is the quickest of all on some games.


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


def adaptive_projection(point: Point, scale: Scale, settings: ProjectionSettings) -> Steps[None]:
    """Projected ascent. Its one step size shrinks whenever a move undoes the last.

    It suits games in which most states have one best action, and a few switch at small margins.
    """
    step_size, growth = settings.first_step / scale.q_spread, settings.first_growth
    last_move = np.zeros(point.policy.shape)
    while True:
        table = simplex.project(point.policy + step_size * point.q)
        move = table - point.policy
        if np.vdot(point.crowd.visited[..., None] * move, last_move) < 0:
            step_size, growth = settings.shrinkage * step_size, settings.growth
        else:
            step_size *= growth
        point, last_move = (yield table), move
