"""The torch pass: one step of n populations at once, on any device, and differentiable to any order.

It takes every model. Gradients flow through the densities and the policy, and with `device=` also through
whatever the model's functions read. NumPy functions count as constants.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation.rows import EpisodeRows
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.tensors import TensorFunction, needs_gradient, once
from mf_envs.mean_field.models.timeline import Scheduled


class Moves(NamedTuple):
    """The transitions of n populations. Each leading axis has n entries, or one that all share.

    Attributes:
        probabilities: Dense rows (·, S*A, S), or the entries (·, E) of sparse ones, row after row.
        successors: (·, E) the state that each entry leads to, or None for dense rows.
        origins: (·, E) each entry's row s*A + a, or None if all rows are equally long.
    """

    n_states: int
    n_actions: int
    probabilities: Tensor
    successors: Tensor | None = None
    origins: Tensor | None = None

    def push(self, occupancy: Tensor) -> Tensor:
        """The next densities (n, S), given the shares (n, S, A) that take each action."""
        n, shares = len(occupancy), occupancy.flatten(1)
        if self.successors is None:
            is_shared = len(self.probabilities) == 1
            return (
                shares @ self.probabilities[0] if is_shared else (shares[:, None] @ self.probabilities)[:, 0]
            )
        if self.origins is None:
            masses = (shares[:, :, None] * self.probabilities.unflatten(1, (shares.shape[1], -1))).flatten(1)
        else:
            masses = shares.gather(1, self.origins.expand(n, -1)) * self.probabilities
        return masses.new_zeros(n, self.n_states).scatter_add(1, self.successors.expand(n, -1), masses)

    def expect(self, values: Tensor) -> Tensor:
        """The mean (n, S, A) of the next state's `values` (n, S), after each state and action."""
        n, n_rows = len(values), self.n_states * self.n_actions
        if self.successors is None:
            is_shared = len(self.probabilities) == 1
            means = values @ self.probabilities[0].T if is_shared else values[:, None] @ self.probabilities.mT
        else:
            terms = values.gather(1, self.successors.expand(n, -1)) * self.probabilities
            if self.origins is None:
                # A product sums short rows several times as fast as `sum` does.
                means = terms.reshape(n * n_rows, -1) @ terms.new_ones(terms.shape[1] // n_rows)
            else:
                means = terms.new_zeros(n, n_rows).scatter_add(1, self.origins.expand(n, -1), terms)
        return means.reshape(n, self.n_states, self.n_actions)

    def select(self, numbers: Ints) -> "Moves":
        """The transitions of these populations."""
        n_states, n_actions, *parts = self
        return Moves(n_states, n_actions, *(part if part is None else _take(part, numbers) for part in parts))  # type: ignore[arg-type]


class Step(NamedTuple):
    """One step of n populations. An action that is not allowed has the reward -inf."""

    moves: Moves
    rewards: Tensor  # (n, S, A)
    following: Tensor  # (n, S) the next densities


@dataclass(frozen=True, eq=False)
class Sweep:
    """A policy's crowd over all the nodes of a horizon: a `Crowd`, in tensors."""

    flow: Tensor  # (nodes + 1, S): the start, and then the density after each node
    steps: list[Step]  # each for all the nodes of its step
    terminal: Tensor  # (leaves, S)


class TensorPass:
    """A model's transitions and rewards for n populations, each at its own step, shock and density.

    `steps` and `shocks` are integer arrays (n,); the shocks are zeros without common noise. `densities` are
    (n, S), or (n, S, A) under state-action coupling. Make a new pass after a tensor argument has changed.
    """

    def __init__(self, model: MeanFieldModel) -> None:
        self.model, self._parts = model, model.tensors
        self.device = torch.device("cpu") if model.tensors is None else model.tensors.device
        self._pairs = model.n_states, model.n_actions
        self.initial = self._argument("initial", model.initial)
        fixed, table = model.transitions.fixed, model.reward.table
        self._fixed = None if fixed is None else self._read(fixed)
        self._tables = None if table is None else self.tensor(table.tables)
        self._pattern = None if model.transitions.pattern is None else self.tensor(model.transitions.pattern)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """An array on the model's device."""
        return torch.as_tensor(np.require(array, requirements=["C", "W"]), device=self.device)

    def step(self, h: int, shocks: Ints, present: Tensor, rules: Tensor) -> Step:
        """What n populations at `present` (n, S) meet at step h, and where the rules (n, S, A) take them."""
        steps, occupancy = np.full(len(shocks), h), present[:, :, None] * rules
        densities = present if self.model.by_state else occupancy
        moves = self.moves(steps, shocks, densities)
        return Step(moves, self.rewards(steps, shocks, densities), moves.push(occupancy))

    def moves(self, steps: Ints, shocks: Ints, densities: Tensor) -> Moves:
        given, dynamics = self._parts and self._parts.transition, self.model.transitions
        successors = self._pattern
        if isinstance(given, TensorFunction):
            *own_successors, probabilities = map(once, self._call(given, steps, shocks, densities))
            successors = own_successors[0].long() if own_successors else successors
        elif needs_gradient(given):
            probabilities = self._scheduled(given, 3, steps, shocks)
        elif self._fixed is not None and dynamics.fixed is not None:
            return self._fixed.select(dynamics.fixed.matrices[self._keys(steps, shocks)])
        else:
            return self._read(dynamics.at_each(self._keys(steps, shocks), densities.numpy(force=True)))
        shape = (*self._pairs, self._pairs[0] if successors is None else successors.shape[-1])
        if probabilities.shape[1:] != shape:
            raise ValueError(f"the transition must have shape {shape}, got {tuple(probabilities.shape[1:])}")
        if (legal := self._legal(steps)) is not None:
            probabilities = probabilities.where(legal[..., None], 0)
        if successors is None:
            return Moves(*self._pairs, probabilities.flatten(1, 2))
        return Moves(*self._pairs, probabilities.flatten(1), successors.reshape(-1, math.prod(shape)))

    def rewards(self, steps: Ints, shocks: Ints, densities: Tensor) -> Tensor:
        """(n, S, A), with -inf for an illegal action."""
        parts, table = self._parts, self.model.reward.table
        if parts is None:
            return self.tensor(
                self.model.reward.batch(self._keys(steps, shocks), densities.numpy(force=True))
            )
        rewards = None
        if needs_gradient(parts.reward_table):
            rewards = self._scheduled(parts.reward_table, 2, steps, shocks)
        elif self._tables is not None and table is not None:
            rewards = _take(self._tables, table.phases[self._keys(steps, shocks)])
        if parts.reward_function is not None:
            (called,) = self._call(parts.reward_function, steps, shocks, densities)
            rewards = called if rewards is None else rewards + called[:, :, None]
        assert rewards is not None
        if (legal := self._legal(steps)) is not None:
            rewards = rewards.where(legal, -torch.inf)
        return rewards.expand(len(steps), *self._pairs)

    def terminal(self, shocks: Ints, densities: Tensor) -> Tensor:
        """The terminal rewards (n, S), at the state densities (n, S) after the last step."""
        given = self._parts and self._parts.terminal_reward
        steps = np.full(len(shocks), self.model.timeline.n_steps - 1)
        if isinstance(given, TensorFunction):
            return self._call(given, steps, shocks, densities)[0]
        rewards = self.model.reward.terminal(self._keys(steps, shocks), densities.numpy(force=True))
        return self._argument("terminal_reward", rewards).expand(densities.shape)

    def check(self, h: int, shocks: Ints, present: Tensor, rules: Tensor, step: Step) -> None:
        """Refuse what tensor functions gave for a `step`, in the words that NumPy functions would get."""
        if self._parts is None:
            return
        lost = (step.following.sum(dim=1) - present.sum(dim=1)).abs().max()
        is_stochastic = lost <= checks.SUM_TOLERANCE and step.following.min() >= -checks.SUM_TOLERANCE
        if not (is_stochastic and step.rewards.amax(dim=2).isfinite().all()):
            keys = self._keys(np.full(len(shocks), h), shocks)
            densities = self.model.coupled(present.numpy(force=True), rules.numpy(force=True))
            self.model.reward.batch(keys, densities)
            for key, density in zip(keys.tolist(), densities, strict=True):
                self.model.transitions.at(key, density.copy())

    def forward(self, policy: Tensor) -> Sweep:
        """The crowd that follows a table (nodes, S, A), in a game with a horizon."""
        timeline = self.model.timeline
        flow, steps = [self.initial[None]], []
        for h, (nodes, parents) in enumerate(self._levels()):
            present = _take(flow[-1], parents).expand(len(parents), -1)
            steps.append(self.step(h, timeline.shocks[nodes], present, policy[nodes]))
            flow.append(steps[-1].following)
        return Sweep(torch.cat(flow), steps, self.terminal(timeline.shocks[timeline.leaves], flow[-1]))

    def backward(self, sweep: Sweep, value_of: Callable[[slice, Tensor], Tensor]) -> Tensor:
        """Q-values (nodes, S, A). `value_of(nodes, q)` gives the values (n, S) of one step's nodes."""
        timeline, ahead, q = self.model.timeline, sweep.terminal, []
        for (nodes, parents), step in zip(self._levels()[::-1], sweep.steps[::-1], strict=True):
            q.append(step.rewards + step.moves.expect(timeline.discount * ahead))
            ahead = value_of(nodes, q[-1])
            if timeline.widest > 1:
                weighted = self.tensor(timeline.branching[nodes, None]) * ahead
                ahead = ahead.new_zeros(parents[-1] + 1, ahead.shape[1])
                ahead = ahead.index_add(0, self.tensor(parents), weighted)
        return torch.cat(q[::-1])

    def _levels(self) -> list[tuple[slice, Ints]]:
        """Each step's nodes, and the places of their parents within the step before."""
        timeline = self.model.timeline
        levels = map(slice, timeline.first_nodes[:-1].tolist(), timeline.first_nodes[1:].tolist())
        return [(nodes, timeline.parents[nodes] - timeline.parents[nodes.start]) for nodes in levels]

    def _keys(self, steps: Ints, shocks: Ints) -> Ints:
        return self.model.timeline.pair_nodes[steps, shocks]

    def _legal(self, steps: Ints) -> Tensor | None:
        legal = self.model.legal
        return None if legal is None else self.tensor(legal[self.model.timeline.first_nodes[steps]])

    def _call(self, function: TensorFunction, steps: Ints, shocks: Ints, mu: Tensor) -> tuple[Tensor, ...]:
        return function(steps, mu, shocks) if self.model.shocks is not None else function(steps, mu)

    def _argument(self, name: str, checked: Floats) -> Tensor:
        """The user's own tensor if a gradient must reach it, and otherwise the model's checked copy."""
        given: Any = getattr(self._parts, name, None)
        return self._stacked(given) if needs_gradient(given) else self.tensor(checked)

    def _stacked(self, given: Any) -> Tensor:
        if isinstance(given, list | tuple):
            return torch.stack([self._stacked(part) for part in given])
        return given.double() if isinstance(given, Tensor) else self.tensor(np.array(given, dtype=np.float64))

    def _scheduled(self, given: Any, ndim: int, steps: Ints, shocks: Ints) -> Tensor:
        """The tables of `ndim` axes that apply, from one table, one for each step, or `Scheduled` ones."""
        if not isinstance(given, Scheduled):
            tables = self._stacked(given)
            return tables[None] if tables.ndim == ndim else _take(tables, steps)
        assert self._parts is not None
        phases = np.array(self._parts.array("phases", given.phases))
        phases = phases.reshape(len(phases), -1)
        return _take(self._stacked(given.tables), phases[steps % len(phases), shocks % phases.shape[1]])

    def _read(self, rows: EpisodeRows) -> Moves:
        probabilities = self.tensor(rows.probabilities)
        if not rows.successors.size:
            return Moves(*self._pairs, probabilities.unflatten(1, (-1, self._pairs[0])))
        successors = self.tensor(rows.successors.astype(np.int64))
        if rows.common_width():
            return Moves(*self._pairs, probabilities, successors)
        # Zeros pad the shorter matrices. They are counted to the last row.
        entries = np.arange(probabilities.shape[1])
        origins = np.array([np.searchsorted(starts[1:-1], entries, side="right") for starts in rows.starts])
        return Moves(*self._pairs, probabilities, successors, self.tensor(origins))


def _take(tensor: Tensor, numbers: Ints) -> Tensor:
    """`tensor[numbers]`, but only one entry if they are all the same."""
    if len(tensor) == 1:
        return tensor
    first = int(numbers[0])
    return tensor[first : first + 1] if (numbers == first).all() else tensor[numbers.tolist()]
