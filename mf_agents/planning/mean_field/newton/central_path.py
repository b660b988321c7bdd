"""The central path from a prior policy to an equilibrium, for games that are not monotone.

Each action has a probability π and a slack σ, with t = 1 / (1 + temperature) and

    π σ = (1 - t) · prior,    σ = 1 - t + t (V - Q) / spread.

At t = 0 only the prior solves this. At t = 1 the slack is the action's disadvantage, which is the condition
for an equilibrium. The path may turn back on its way, so it is followed by arc length (Allgower and Georg,
2003). The flow is among the unknowns, so an error in it does not grow along the horizon.

A *schedule* leads from a trivial game to the real one, as a *progress* rises from 0. It gives each node a
temperature, and a *link*: the share of its values that its parent sees. At the end there is no temperature,
and all links are 1.
"""

import contextlib
import copy
import dataclasses
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mf_agents.planning.mean_field.auto.settings import PathSettings
from mf_agents.planning.mean_field.iterates import Point
from mf_agents.planning.mean_field.newton.coupling import crowd_at
from mf_agents.planning.mean_field.newton.derivatives import Calls
from mf_agents.planning.mean_field.newton.equations import Direction, over_actions
from mf_agents.planning.mean_field.newton.operators import expect, push
from mf_agents.planning.mean_field.newton.systems import Systems
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs.checks import Floats
from mf_envs.mean_field.models.timeline import Timeline
from mf_envs.mean_field.stationary.settling import UnsettledError
from mf_envs.numerics import simplex

# A forbidden action counts as losing this many times the spread of the Q-values.
FORBIDDEN = 1e6


class Stage(NamedTuple):
    """Where a schedule stands, for each node. A rate is a derivative in the progress."""

    temperatures: Floats
    cooling_rates: Floats  # of the temperatures' logarithms, with the sign reversed
    links: Floats
    link_rates: Floats
    reach: Floats  # below 0, the node's flow matters to nobody yet; from 1 on, it counts in full


Schedule = Callable[[float], Stage]


def annealing(timeline: Timeline, settings: PathSettings) -> Schedule:
    """All nodes cool together."""
    ones = np.ones(timeline.n_nodes)

    def at(progress: float) -> Stage:
        temperature = settings.first_temperature * math.exp(-progress)
        return Stage(temperature * ones, ones, ones, 0 * ones, ones)

    return at


def growing_horizon(timeline: Timeline, settings: PathSettings) -> Schedule:
    """The steps join the game one after another, and each cools as it joins.

    Where the flow is chaotic, the values of the last steps swing wildly with the first actions. While they
    are unseen, the path need not follow those swings. Its length then grows about in step with the horizon.
    """
    ramp = settings.ramp

    def at(progress: float) -> Stage:
        ages = progress + 0.02 - timeline.steps
        joined = np.clip(ages / ramp, 0, 1)
        links, link_rates = joined**2 * (3 - 2 * joined), 6 * joined * (1 - joined) / ramp
        warmth = settings.warm * np.exp(-np.clip(ages, 0, 100)) / (links + 1e-6)
        # A colder step would only add corners to the path, until the last has joined.
        chill = math.exp(min(progress - timeline.n_steps - ramp - 2, 100))
        floor = settings.cold / (1 + chill)
        cooling = warmth * ((ages > 0) + link_rates / (links + 1e-6)) + floor * chill / (1 + chill)
        return Stage(warmth + floor, cooling / (warmth + floor), links, link_rates, ages + 0.5)

    return at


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
    progress_weight: float
    corner: float  # the width of the sharpest corners here

    def dot(self, first: Position, second: Position) -> float:
        """The inner product of two changes from here. A large slack counts by its relative change."""
        slacks = np.vdot(first.slack, second.slack / (1 + self.position.slack) ** 2)
        flows = np.vdot(first.flow, self.flow_weights * second.flow)
        progress = self.progress_weight * first.progress * second.progress
        return float(np.vdot(first.policy, second.policy) + slacks + flows + progress)


class Waypoint(NamedTuple):
    position: Position
    nearby: Linearised
    heading: float  # the sign of the progress


def central_path(
    search: Search, systems: Systems, prior: Point, schedule: Schedule, settings: PathSettings
) -> Steps[None]:
    """Yield the policies along the path, until it ends or is lost."""
    path = _Equations(search, systems, prior.policy, schedule, settings.progress_weight)
    values = over_actions(prior.policy * np.where(prior.policy > 0, np.maximum(prior.q, -1e300), 0))
    position = Position(prior.policy, np.ones_like(prior.q), prior.crowd.flow[1:], values, 0.0)
    for _ in range(3):
        first = yield from path.linearise(position)
        position = first.position.plus(1, first.correction)
    here, forward = Waypoint(position, first, 1.0), first.orientation()
    length, careful_steps = settings.first_length, 0
    trail: deque[tuple[Waypoint, float]] = deque(maxlen=settings.careful_steps)
    while here.position.progress > -1:
        if not schedule(here.position.progress).temperatures.max() > settings.last_temperature:
            return
        tangent, corner = here.nearby.tangent, here.nearby.corner
        speed = math.sqrt(here.nearby.dot(tangent, tangent))
        length = min(length, settings.most_progress * speed)
        predicted = here.position.plus(here.heading * length / speed, tangent)
        landing = yield from _correct(path, predicted, length, careful_steps > 0, settings)
        if landing is not None:
            there, arrival, corrections = landing
            onward = here.heading * math.copysign(1, there.dot(tangent, there.tangent))
            # Where the determinant disagrees about a turn, the step has jumped to another branch.
            # If even a short one does, the branches all but cross, and the determinant decides.
            by_determinant = forward * there.orientation() or onward
            if by_determinant == onward or length < settings.crossing * corner:
                trail.append((here, length))
                here, careful_steps = Waypoint(arrival, there, by_determinant), careful_steps - 1
                length *= settings.growth[min(corrections, len(settings.growth) - 1)]
                with contextlib.suppress(UnsettledError):
                    yield path.smoothed(arrival).policy
                continue
        length /= 2
        if length < (settings.shortest if careful_steps > 0 else settings.short) * corner:
            # No step helps where the waypoint itself lies too far off the path.
            if not trail:
                return
            (here, length), careful_steps = trail.pop(), settings.careful_steps
            length /= 3


def _correct(
    path: "_Equations", position: Position, length: float, is_careful: bool, settings: PathSettings
) -> Calls[tuple[Linearised, Position, int] | None]:
    """Newton's method back to the path, across it. None if that strays."""
    allowed, care = math.inf, settings.care if is_careful else 1.0
    for corrections in range(len(settings.growth) + is_careful):
        drift = settings.drift if is_careful or not corrections else math.inf
        there = yield from path.linearise(position, drift)
        correction, tangent = there.correction, there.tangent
        correction = correction.plus(-there.dot(correction, tangent) / there.dot(tangent, tangent), tangent)
        size, position = math.sqrt(there.dot(correction, correction)), there.position.plus(1, correction)
        if not size < min(allowed, max(settings.contraction * length, settings.accuracy * there.corner)):
            return None
        if size < care * min(settings.accuracy, settings.relative_accuracy * length):
            return there, position, corrections
        allowed = settings.contraction * size
    return None


class _Equations:
    def __init__(
        self, search: Search, systems: Systems, prior: Floats, schedule: Schedule, progress_weight: float
    ) -> None:
        self._model, self._q_spread, self._systems = search.model, search.scale.q_spread, systems
        self._prior, self._played, self._schedule = prior, prior > 0, schedule
        self._progress_weight = progress_weight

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
        ahead = crowd.timeline.values_ahead(values, crowd.terminal)
        losses = (values[..., None] - crowd.rewards - expect(crowd.rows, ahead)) / self._q_spread
        # The game's own temperature stays, as the path's falls.
        entropy_weight = model.temperature / self._q_spread
        losses += entropy_weight and entropy_weight * simplex.logarithm(policy)
        losses = np.where(losses < np.inf, losses, FORBIDDEN)
        residual, pull = (remainder + t * losses - slack) * played, t_rate * (losses - 1) * played
        if stage.link_rates.any():
            coming = _with_links(model.timeline, stage.link_rates).values_ahead(values)
            pull -= t / self._q_spread * expect(crowd.rows, coming) * played
        stiffness = slack + t * entropy_weight
        sensitivity = t / self._q_spread * policy / stiffness
        system = yield from self._systems.at(crowd, ahead, sensitivity, False, drift)
        is_reached = stage.reach[:, None] > -1

        def change(direction: Direction, slack_change: Floats, progress_change: float) -> Position:
            slack_change = slack_change + t / self._q_spread * direction.slack * played
            slack_change += entropy_weight and t * entropy_weight * direction.policy / (policy + 1e-300)
            return Position(
                direction.policy, slack_change, direction.flow * is_reached, direction.values, progress_change
            )

        inflow = push(crowd.rows, crowd.occupancy) - flow
        to_path = yield from system.solve(
            (remainder * self._prior - policy * residual) / stiffness - policy * (slack / stiffness), inflow
        )
        onward = yield from system.solve(-(t_rate * self._prior + policy * pull) / stiffness)
        return Linearised(
            position,
            change(to_path, residual, 0.0),
            change(onward, pull, 1.0),
            system.orientation,
            model.n_states * np.clip(stage.reach, 0, 1)[:, None],
            self._progress_weight,
            math.sqrt(remainder.min() + entropy_weight),
        )


def _with_links(timeline: Timeline, links: Floats) -> Timeline:
    weakened = copy.copy(timeline)
    weakened.branching = timeline.branching * links
    return weakened
