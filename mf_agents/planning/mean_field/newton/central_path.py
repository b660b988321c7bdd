"""The central path from a prior policy to an equilibrium, for games that are not monotone.

Each action has a probability π and a slack σ, with π σ = (1 - t) · prior and σ = 1 - t + t (V - Q) / stake.
Here t = 1 / (1 + temperature). At t = 0 only the prior solves this. At t = 1 the slack is the action's
disadvantage, which is the condition for an equilibrium. The path may turn back on its way, so it is followed
by arc length (Allgower and Georg, 2003). The flow is among the unknowns, so an error in it does not grow
along the horizon.
"""

import contextlib
import copy
import dataclasses
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mf_agents.planning.mean_field.newton.coupling import crowd_at
from mf_agents.planning.mean_field.newton.derivatives import Calls
from mf_agents.planning.mean_field.newton.equations import Direction, over_actions
from mf_agents.planning.mean_field.newton.operators import expect, push, values_ahead
from mf_agents.planning.mean_field.newton.schedules import Schedule
from mf_agents.planning.mean_field.newton.systems import Systems
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs.checks import Floats
from mf_envs.mean_field.settling import UnsettledError
from mf_envs.mean_field.timeline import Timeline

LAST_TEMPERATURE = 1e-13
# The most progress in one step, and its weight in a step's length.
MOST_PROGRESS, PROGRESS_WEIGHT = 2.0, 0.03
# How the step's length changes after 1, 2, … corrections.
GROWTH = (1.6, 1.15, 0.8, 0.6)
# The last correction may be this long, and this share of the step.
ACCURACY, RELATIVE_ACCURACY = 0.1, 0.15
# Lengths, in units of the width of the path's sharpest corners.
CROSSING, SHORT, SHORTEST = 0.05, 0.03, 1e-3
# After a step back, this many steps are this much more accurate. No more steps than that can be undone.
CAREFUL_STEPS, CARE = 5, 0.1
# A transition's Jacobian at a node serves until what it was measured at has changed by this share.
DRIFT = 2e-3
# A forbidden action counts as losing this many stakes.
FORBIDDEN = 1e6


class Position(NamedTuple):
    """The unknowns, or a change in them."""

    policy: Floats
    slack: Floats
    flow: Floats  # after each node
    values: Floats
    progress: float

    def plus(self, length: float, change: "Position") -> "Position":
        policy, slack, flow, values = (a + length * b for a, b in zip(self[:4], change[:4], strict=True))
        return Position(policy, slack, flow, values, self.progress + length * change.progress)


class Linearised(NamedTuple):
    position: Position
    correction: Position  # Newton's step to the path, at this progress
    tangent: Position  # the path's derivative in the progress
    orientation: Callable[[], float]
    flow_weights: Floats  # (nodes, 1)
    corner: float  # the width of the sharpest corners here

    def dot(self, first: Position, second: Position) -> float:
        """The inner product of two changes from here. A large slack counts by its relative change."""
        slacks = np.vdot(first.slack, second.slack / (1 + self.position.slack) ** 2)
        flows = np.vdot(first.flow, self.flow_weights * second.flow)
        progress = PROGRESS_WEIGHT * first.progress * second.progress
        return float(np.vdot(first.policy, second.policy) + slacks + flows + progress)


class Waypoint(NamedTuple):
    position: Position
    nearby: Linearised
    heading: float  # the sign of the progress


def central_path(search: Search, systems: Systems, prior: Point, schedule: Schedule) -> Steps[None]:
    """Yield the policies along the path, until it ends or is lost."""
    path = _Equations(search, systems, prior.policy, schedule)
    values = over_actions(prior.policy * np.where(prior.policy > 0, np.maximum(prior.q, -1e300), 0))
    position = Position(prior.policy, np.ones_like(prior.q), prior.crowd.flow[1:], values, 0.0)
    for _ in range(3):
        first = yield from path.linearise(position)
        position = first.position.plus(1, first.correction)
    here, length, forward, careful_steps = Waypoint(position, first, 1.0), 0.5, first.orientation(), 0
    trail: deque[tuple[Waypoint, float]] = deque(maxlen=CAREFUL_STEPS)
    while (
        here.position.progress > -1 and schedule(here.position.progress).temperatures.max() > LAST_TEMPERATURE
    ):
        tangent, corner = here.nearby.tangent, here.nearby.corner
        speed = math.sqrt(here.nearby.dot(tangent, tangent))
        length = min(length, MOST_PROGRESS * speed)
        predicted = here.position.plus(here.heading * length / speed, tangent)
        landing = yield from _correct(path, predicted, length, CARE if careful_steps > 0 else 1.0)
        if landing is not None:
            there, arrival, corrections = landing
            onward = here.heading * math.copysign(1, there.dot(tangent, there.tangent))
            # Where the determinant disagrees about a turn, the step has jumped to another branch.
            # If even a short one does, the branches all but cross, and the determinant decides.
            by_determinant = forward * there.orientation() or onward
            if by_determinant == onward or length < CROSSING * corner:
                trail.append((here, length))
                here, careful_steps = Waypoint(arrival, there, by_determinant), careful_steps - 1
                length *= GROWTH[min(corrections, len(GROWTH) - 1)]
                with contextlib.suppress(UnsettledError):
                    yield path.smoothed(arrival).policy
                continue
        length /= 2
        if length < (SHORTEST if careful_steps > 0 else SHORT) * corner:
            # No step helps where the waypoint itself lies too far off the path.
            if not trail:
                return
            (here, length), careful_steps = trail.pop(), CAREFUL_STEPS
            length /= 3


def _correct(
    path: "_Equations", position: Position, length: float, care: float
) -> Calls[tuple[Linearised, Position, int] | None]:
    """Newton's method back to the path, across it. None if that strays."""
    allowed = math.inf
    for corrections in range(len(GROWTH) + (care < 1)):
        there = yield from path.linearise(position, math.inf if corrections and care == 1 else DRIFT)
        correction, tangent = there.correction, there.tangent
        correction = correction.plus(-there.dot(correction, tangent) / there.dot(tangent, tangent), tangent)
        size, position = math.sqrt(there.dot(correction, correction)), there.position.plus(1, correction)
        if not size < min(allowed, max(0.7 * length, ACCURACY * there.corner)):
            return None
        if size < care * min(ACCURACY, RELATIVE_ACCURACY * length):
            return there, position, corrections
        allowed = 0.7 * size
    return None


class _Equations:
    def __init__(self, search: Search, systems: Systems, prior: Floats, schedule: Schedule) -> None:
        self._model, self._stake, self._systems = search.model, search.scale.stake, systems
        self._prior, self._played, self._schedule = prior, prior > 0, schedule

    def smoothed(self, position: Position) -> Position:
        """The position with the same π - σ at which π σ is on target, and the policy and flow are valid."""
        temperatures = self._schedule(position.progress).temperatures[:, None, None]
        excess, product = position.policy - position.slack, temperatures / (1 + temperatures) * self._prior
        # The smaller of π and σ comes from their product, since a difference would cancel.
        larger = (np.abs(excess) + np.sqrt(excess * excess + 4 * product)) / 2
        smaller = product / larger
        policy, slack = np.where(excess > 0, larger, smaller), np.where(excess > 0, smaller, larger)
        flow = np.where(position.flow >= 0, position.flow, -1e-3 * position.flow)
        policy, flow = policy / over_actions(policy)[..., None], flow / over_actions(flow)[..., None]
        return Position(policy, slack, flow, position.values, position.progress)

    def linearise(self, position: Position, drift: float = 0.0) -> Calls[Linearised]:
        policy, slack, flow, values, progress = position = self.smoothed(position)
        if not math.isfinite(policy.sum() + flow.sum()):
            raise FloatingPointError("the central path was lost")
        model, stage, played = self._model, self._schedule(progress), self._played
        t = 1 / (1 + stage.temperatures[:, None, None])
        remainder = t * stage.temperatures[:, None, None]
        t_rate = t * remainder * stage.cooling_rates[:, None, None]
        crowd = crowd_at(
            model, policy, np.vstack([flow if model.timeline.stationary else model.initial, flow])
        )
        yield model.timeline.n_nodes
        crowd = dataclasses.replace(crowd, timeline=_with_links(model.timeline, stage.links))
        ahead = values_ahead(crowd.timeline, values, crowd.terminal)
        losses = (values[..., None] - crowd.rewards - expect(crowd.rows, ahead)) / self._stake
        losses = np.where(losses < np.inf, losses, FORBIDDEN)
        residual, pull = (remainder + t * losses - slack) * played, t_rate * (losses - 1) * played
        if stage.link_rates.any():
            coming = values_ahead(_with_links(model.timeline, stage.link_rates), values)
            pull -= t / self._stake * expect(crowd.rows, coming) * played
        sensitivity = t / self._stake * policy / slack
        system = yield from self._systems.at(crowd, ahead, sensitivity, False, drift)
        is_reached = stage.reach[:, None] > -1

        def change(direction: Direction, slack_change: Floats, progress_change: float) -> Position:
            slack_change = slack_change + t / self._stake * direction.slack * played
            return Position(
                direction.policy, slack_change, direction.flow * is_reached, direction.values, progress_change
            )

        inflow = push(crowd.rows, crowd.present[..., None] * policy) - flow
        to_path = yield from system.solve(
            (remainder * self._prior - policy * residual) / slack - policy, inflow
        )
        onward = yield from system.solve(-(t_rate * self._prior + policy * pull) / slack)
        return Linearised(
            position,
            change(to_path, residual, 0.0),
            change(onward, pull, 1.0),
            system.orientation,
            model.n_states * np.clip(stage.reach, 0, 1)[:, None],
            math.sqrt(remainder.min()),
        )


def _with_links(timeline: Timeline, links: Floats) -> Timeline:
    weakened = copy.copy(timeline)
    weakened.branching = timeline.branching * links
    return weakened
