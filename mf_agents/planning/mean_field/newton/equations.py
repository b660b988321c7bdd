"""The Newton equations of a regularised equilibrium, reduced to densities and values.

Each action has a probability π and a slack z = V - Q, whose product is held at a small target. With the
sensitivity d = π / z, a Newton step in each state is

    dπ = drive + d (dQ - dV) - θ π dμ / μ,    Σ dπ = 0.

With θ = 1 the target is on μ π z, and a monotone game is a monotone complementarity problem in the
occupancy x = μ π. With θ = 0 it is on π z. Eliminating dπ leaves, for the weights ω = d / Σ d,

    dx = α dμ + K dQ + source,       α = π + θ (ω - π),   K dQ = μ d (dQ - ω·dQ),
    dV = ω·dQ - e dμ + offset,       e = θ / (μ Σ d).

The model adds dQ = C dμ + P dV' and dμ' = Pᵀ dx + T dμ + inflow, where ' marks what follows the node, and
C and T are the coupling's Jacobians. So each node touches only its parent and its children.

At a temperature τ the slack is z = V - Q + τ log π. Then d = π / (z + τ), and e is smaller by θ τ / μ.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mf_agents.planning.mean_field.newton.coupling import Coupling
from mf_agents.planning.mean_field.newton.derivatives import Calls
from mf_agents.planning.mean_field.newton.operators import changes_before, push
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.stationary.large_chains import chain_matrix, communicating_classes

# A step is refined if its policy and its flow disagree by more than this share.
ROUGHEST = 1e-5


class Direction(NamedTuple):
    """A Newton step."""

    policy: Floats  # (nodes, S, A)
    slack: Floats  # (nodes, S, A) dV - dQ
    flow: Floats  # (nodes, S), after each node
    values: Floats  # (nodes, S)
    growth: Floats  # (nodes, S, 1) θ dμ / μ


class NewtonSystem(ABC):
    """The equations at one iterate, factorised once for any number of right sides.

    Args:
        sensitivity: d, (nodes, S, A). It is zero for an action that is not allowed.
        in_occupancy: Whether θ is 1 rather than 0. It is always 0 in a state that holds nobody.
    """

    def __init__(self, crowd: Crowd, coupling: Coupling, sensitivity: Floats, in_occupancy: bool) -> None:
        self.crowd, self.coupling, self.timeline = crowd, coupling, crowd.timeline
        self.sensitivity, self.density = sensitivity, crowd.present
        self.totals = over_actions(sensitivity)
        self.weights = sensitivity / self.totals[..., None]
        # An invariant density's change comes from a linear solve, which loses the digits of tiny entries.
        smallest = 1e-13 if self.timeline.stationary else 1e-200
        self.per_mass = in_occupancy * (self.density > 0) / (self.density + smallest)
        self.dilution = self.per_mass / self.totals - self.per_mass * crowd.temperature  # e

    @cached_property
    def shares(self) -> Floats:
        """α: how the actions share what arrives in a state."""
        theta = (self.per_mass * self.density)[..., None]
        return self.crowd.policy + theta * (self.weights - self.crowd.policy)

    def solve(self, drive: Floats, inflow: Floats | float = 0.0) -> Calls[Direction]:
        """The step for a `drive` (nodes, S, A), and the `inflow` (nodes, S) that the flow still lacks."""
        step = yield from self._step(drive, inflow)
        if "transition" in self.coupling.effects:
            return step
        # Near the end d is huge, and so is what rounding does to dπ. One round of refinement takes that out.
        arrived = changes_before(self.timeline, step.flow)[..., None] * self.crowd.policy
        missing = push(self.crowd.rows, self.density[..., None] * step.policy + arrived) + inflow - step.flow
        if np.abs(missing).max() <= ROUGHEST * np.abs(step.flow).max():
            return step
        correction = yield from self._step(np.zeros(drive.shape), missing)
        return Direction(*map(np.add, step, correction))

    def _step(self, drive: Floats, inflow: Floats | float) -> Calls[Direction]:
        surplus = over_actions(drive)
        drive = drive - self.weights * surplus[..., None]
        offset = surplus / self.totals
        flow, values, q = yield from self._solve(self.density[..., None] * drive, offset, inflow)
        growth = (self.per_mass * changes_before(self.timeline, flow))[..., None]
        advantages = q - over_actions(self.weights * q)[..., None]
        policy = drive + self.sensitivity * advantages + growth * (self.weights - self.crowd.policy)
        slack = offset[..., None] - growth / self.totals[..., None] - advantages
        slack += self.crowd.temperature * growth
        return Direction(policy, slack, flow, values, growth)

    def orientation(self) -> float:
        """The sign of the determinant, which flips where a path of solutions turns back; or 0 if unknown."""
        return 0.0

    @abstractmethod
    def _solve(
        self, source: Floats, offset: Floats, inflow: Floats | float
    ) -> Calls[tuple[Floats, Floats, Floats]]:
        """dμ' (nodes, S), dV (nodes, S) and dQ (nodes, S, A)."""


def over_actions(array: Floats) -> Floats:
    """The sum along the last axis. NumPy's own is slow where that axis is short."""
    return (array.reshape(-1, array.shape[-1]) @ np.ones(array.shape[-1])).reshape(array.shape[:-1])


def closed_classes(crowd: Crowd) -> tuple[Ints, Ints]:
    """The rows and columns of the ones to add to I - F in a stationary game, to make it regular.

    A closed class's flow equations sum to zero, so they leave its total mass open. Adding that total
    to the first of them fixes it.
    """
    classes, is_closed = communicating_classes(chain_matrix(crowd.rows.at(0), crowd.policy[0]))
    members = np.flatnonzero(is_closed)
    return np.unique(classes, return_index=True)[1][classes[members]], members
