"""The central path from a prior policy to an equilibrium, for games that are not monotone.

Each action has a probability π and a slack σ, with π σ = (1 - t) · prior and σ = 1 - t + t (V - Q) / stake.
At t = 0 only the prior solves this. At t = 1 the slack is the action's disadvantage, which is the condition
for an equilibrium. The path may turn back in t, so it is followed by arc length (Allgower and Georg, 2003).
The flow is among the unknowns, so an error in it does not grow along the horizon.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from mf_agents.planning.mean_field.newton.coupling import crowd_at
from mf_agents.planning.mean_field.newton.derivatives import Calls
from mf_agents.planning.mean_field.newton.equations import Direction, over_actions
from mf_agents.planning.mean_field.newton.operators import expect, push, values_ahead
from mf_agents.planning.mean_field.newton.systems import Systems
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs.checks import Floats
from mf_envs.mean_field.settling import UnsettledError

FIRST_T, LAST_REMAINDER = 1e-3, 1e-13
# How the step's length changes after 1, 2, … corrections.
GROWTH = (2.0, 1.5, 1.1, 0.8)
# The last correction may be this long, and this share of the step.
ACCURACY, RELATIVE_ACCURACY = 0.03, 0.15
CROSSING, SHORTEST = 0.05, 1e-5
# A forbidden action counts as losing this many stakes.
FORBIDDEN = 1e6


class Position(NamedTuple):
    """The unknowns, or a change in them."""

    policy: Floats
    slack: Floats
    flow: Floats  # after each node
    values: Floats
    t: float

    def plus(self, length: float, change: "Position") -> "Position":
        policy, slack, flow, values = (a + length * b for a, b in zip(self[:4], change[:4], strict=True))
        return Position(policy, slack, flow, values, self.t + length * change.t)

    def dot(self, first: "Position", second: "Position") -> float:
        """The inner product of two changes from here. A large slack counts by its relative change."""
        slacks = np.vdot(first.slack, second.slack / (1 + self.slack) ** 2)
        flows = np.vdot(first.flow, second.flow) * self.flow.shape[1]
        return float(np.vdot(first.policy, second.policy) + slacks + flows + first.t * second.t)


class Linearised(NamedTuple):
    position: Position
    correction: Position  # Newton's step to the path, at this t
    tangent: Position  # the path's derivative in t
    orientation: float


def central_path(search: Search, systems: Systems, prior: Point) -> Steps[None]:
    """Yield the policies along the path, until it ends or is lost."""
    path = _Equations(search, systems, prior.policy)
    values = over_actions(prior.policy * np.where(prior.policy > 0, np.maximum(prior.q, -1e300), 0))
    position = Position(prior.policy, np.ones_like(prior.q), prior.crowd.flow[1:], values, FIRST_T)
    for _ in range(3):
        here = yield from path.linearise(position)
        position = here.position.plus(1, here.correction)
    heading, length, forward = 1.0, 0.5, here.orientation
    while (remainder := 1 - position.t) > LAST_REMAINDER:
        speed = math.sqrt(position.dot(here.tangent, here.tangent))
        length = min(length, 0.9 * speed * (remainder if heading > 0 else position.t))
        landing = yield from _correct(path, position.plus(heading * length / speed, here.tangent), length)
        if landing is not None:
            there, arrival, corrections = landing
            onward = heading * math.copysign(1, arrival.dot(here.tangent, there.tangent))
            # Where the determinant disagrees about a turn, the step has jumped to another branch.
            # If even a short one does, the branches all but cross, and the determinant decides.
            by_determinant = forward * there.orientation or onward
            if by_determinant == onward or length < CROSSING * math.sqrt(remainder):
                here, position, heading = there, arrival, by_determinant
                length *= GROWTH[corrections]
                with contextlib.suppress(UnsettledError):
                    yield path.smoothed(position).policy
                continue
        length /= 2
        if length < SHORTEST * math.sqrt(remainder) or position.t < FIRST_T / 2:
            return


def _correct(
    path: "_Equations", position: Position, length: float
) -> Calls[tuple[Linearised, Position, int] | None]:
    """Newton's method back to the path, across it. None if that strays."""
    allowed = max(0.7 * length, ACCURACY * math.sqrt(1 - position.t))
    for corrections in range(len(GROWTH)):
        there = yield from path.linearise(position, remeasure=not corrections)
        position, correction, tangent, _ = there
        correction = correction.plus(
            -position.dot(correction, tangent) / position.dot(tangent, tangent), tangent
        )
        size = math.sqrt(position.dot(correction, correction))
        position = position.plus(1, correction)
        if not (size < allowed and 0 < position.t < 1):
            return None
        if size < min(ACCURACY, RELATIVE_ACCURACY * length):
            return there, position, corrections
        allowed = 0.7 * size
    return None


class _Equations:
    def __init__(self, search: Search, systems: Systems, prior: Floats) -> None:
        self._model, self._stake, self._systems = search.model, search.scale.stake, systems
        self._prior, self._played = prior, prior > 0

    def smoothed(self, position: Position) -> Position:
        """The position with the same π - σ at which π σ is on target, and the policy and flow are valid."""
        excess, product = position.policy - position.slack, (1 - position.t) * self._prior
        # The smaller of π and σ comes from their product, since a difference would cancel.
        larger = (np.abs(excess) + np.sqrt(excess * excess + 4 * product)) / 2
        smaller = product / larger
        policy, slack = np.where(excess > 0, larger, smaller), np.where(excess > 0, smaller, larger)
        flow = np.where(position.flow >= 0, position.flow, -1e-3 * position.flow)
        policy, flow = policy / over_actions(policy)[..., None], flow / over_actions(flow)[..., None]
        return Position(policy, slack, flow, position.values, position.t)

    def linearise(self, position: Position, remeasure: bool = True) -> Calls[Linearised]:
        policy, slack, flow, values, t = position = self.smoothed(position)
        if not math.isfinite(policy.sum() + flow.sum()):
            raise FloatingPointError("the central path was lost")
        line, played = self._model.timeline, self._played
        crowd = crowd_at(
            self._model, policy, np.vstack([flow if line.stationary else self._model.initial, flow])
        )
        yield line.n_nodes
        ahead = values_ahead(line, values, crowd.terminal)
        losses = (values[..., None] - crowd.rewards - expect(crowd.rows, ahead)) / self._stake
        losses = np.where(losses < np.inf, losses, FORBIDDEN)
        residual, pull = (1 - t + t * losses - slack) * played, (losses - 1) * played
        sensitivity = t / self._stake * policy / slack
        system = yield from self._systems.at(crowd, ahead, sensitivity, False, remeasure)

        def change(direction: Direction, slack_change: Floats, t_change: float) -> Position:
            slack_change = slack_change + t / self._stake * direction.slack * played
            return Position(direction.policy, slack_change, direction.flow, direction.values, t_change)

        inflow = push(crowd.rows, crowd.present[..., None] * policy) - flow
        to_path = yield from system.solve(
            ((1 - t) * self._prior - policy * residual) / slack - policy, inflow
        )
        onward = yield from system.solve(-(self._prior + policy * pull) / slack)
        return Linearised(
            position, change(to_path, residual, 0.0), change(onward, pull, 1.0), system.orientation()
        )
