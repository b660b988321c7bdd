"""Finitely many agents in a mean-field model, who feel their own empirical density."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks, simplex
from mf_envs.checks import Floats, Ints
from mf_envs.lockstep import MAX_COPIES, NOT_STARTED, refuse_step
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.transitions import EpisodeRows, Rows


class FinitePopulation:
    """Independent copies of the N-agent game, as arrays whose first axes are (copies, n_agents).

    The density counts every agent, the one that it is applied to included. With state-action
    coupling it counts the actions of the step being played.
    """

    def __init__(self, model: Any, n_agents: int, copies: int = 1) -> None:
        if not hasattr(model, "crowd"):
            raise TypeError(f"expected a mean-field model, got a {type(model).__name__}")
        self.model = model
        self.grid: MeanFieldModel = model.discretize()
        self.shape = checks.whole_number("copies", copies), checks.whole_number("n_agents", n_agents)
        checks.refuse_oversize("the agents of all copies", *self.shape, limit=MAX_COPIES)
        checks.refuse_oversize("the rewards of all copies", copies, *self.grid.policy_shape[1:])
        self.h = NOT_STARTED
        self._observer = model.observer("state")
        self._limit = None if model is self.grid else model.crowd(None)
        self._offsets = np.arange(copies)[:, None] * self.grid.n_states

    def reset(self, rng: np.random.Generator) -> Any:
        """Draw every agent's first state independently, and return the states."""
        n = math.prod(self.shape)
        self._arrive(
            simplex.draw_many(self.grid.initial, n, rng) if self._limit is None else self._limit.start(n, rng)
        )
        self.h = 0
        return self.states

    def step(self, actions: ArrayLike, rng: np.random.Generator) -> tuple[Any, Floats]:
        """Play one step, and return the next states and the rewards."""
        grid = self.grid
        if not 0 <= self.h < grid.horizon:
            refuse_step(self.h)
        actions = checks.indices("action", actions, grid.n_actions)
        if actions.shape != self.shape:
            raise ValueError(f"actions must have shape {self.shape} (copies, agents), got {actions.shape}")
        places = self.cells + self._offsets
        pairs = places * grid.n_actions + actions
        densities = self._shares(places if grid.coupling == "state" else pairs, grid.density_shape)
        if self._limit is None:
            states, rewards = self._step_discrete(pairs, densities, rng)
        else:
            copies = zip(self.states, actions, densities, strict=True)
            states, rewards = zip(
                *(self.model.step_agents(self.h, *copy, rng) for copy in copies), strict=True
            )
            states, rewards = np.concatenate(states), np.array(rewards)
        self._arrive(states)
        self.h += 1
        return self.states, rewards

    def density(self) -> Floats:
        """The share (copies, S) of the agents in each state, or in each cell of a continuous model."""
        if self.h == NOT_STARTED:
            refuse_step(self.h)
        return self._shares(self.cells + self._offsets, (self.grid.n_states,))

    def backups(self, next_values: Floats) -> Floats:
        """For the last step of a discrete model: each copy's r + P·next_values, as (copies, S, A)."""
        return self._rewards + self._rows.expect(next_values).reshape(-1, *self._rewards.shape[1:])

    def _step_discrete(self, pairs: Ints, densities: Floats, rng: np.random.Generator) -> tuple[Any, Any]:
        grid, copies = self.grid, self.shape[0]
        self._rewards = grid.reward.batch(np.full(copies, self.h), densities)
        rewards = self._rewards.take(pairs)
        if grid.transitions.fixed is not None:
            self._rows = grid.transitions.fixed.at(self.h)
            pairs = pairs - self._offsets * grid.n_actions
        else:
            first = grid.transitions.at(self.h, densities[0])
            checks.refuse_oversize("the transitions of all copies", copies, len(first.chances))
            self._rows = _end_to_end([first, *(grid.transitions.at(self.h, mu) for mu in densities[1:])])
        return self._rows.draw(pairs.ravel(), rng), rewards

    def _arrive(self, states: Any) -> None:
        # Read-only, since the compiled loops trust these indices.
        self.cells: Ints = checks.read_only(self._observer.cells(states).reshape(self.shape))
        self.states = checks.read_only(states.reshape(*self.shape, *states.shape[1:]))

    def _shares(self, indices: Ints, shape: tuple[int, ...]) -> Floats:
        copies, n_agents = self.shape
        counts = np.bincount(indices.ravel(), minlength=copies * math.prod(shape))
        return counts.reshape(copies, *shape) / n_agents


def _end_to_end(copies: list[Rows]) -> Rows:
    """The rows of all copies as one table, so that one call draws for all their agents."""
    if len(copies) == 1:
        return copies[0]
    starts, successors, chances = EpisodeRows.stack(copies)
    n, width = chances.shape
    starts = np.append(starts[:, :-1] + width * np.arange(n)[:, None], chances.size)
    return Rows(starts, np.tile(successors.ravel(), n // len(successors)), chances.ravel())
