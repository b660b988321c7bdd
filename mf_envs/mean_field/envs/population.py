"""Finitely many agents in a mean-field model, who feel their own empirical density."""

import math

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks, masks
from mf_envs.bases.vector import MAX_COPIES, NOT_STARTED, refuse_step
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.continuous.controls import RealActionPolicy
from mf_envs.mean_field.continuous.gaussian import GaussianModel
from mf_envs.mean_field.continuous.grid_model import Actions
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.evaluation.rows import EpisodeRows, Rows
from mf_envs.mean_field.models.model import Rules
from mf_envs.mean_field.protocols import MeanField, States, box_of, require_mean_field
from mf_envs.numerics import sampling
from mf_envs.policies import Policy, PolicyLike


class FinitePopulation:
    """Independent copies of the N-agent game, as arrays whose first axes are (copies, n_agents).

    The density counts every agent, the one that it is applied to included. With state-action
    coupling it counts the actions of the step being played. All agents of a copy share its common
    noise. In a stationary game they start from `initial`, and an episode is truncated.

    Args:
        model: A `MeanFieldModel` or a `GaussianModel`.
        n_agents: The number N of agents in each copy.
        copies: The number of games that are played side by side.

    Attributes:
        h: The number of steps played.
        states: (copies, n_agents) the agents' states.
        nodes: (copies,) the row of a policy's table that applies in each copy.
    """

    def __init__(self, model: MeanField, n_agents: int, copies: int = 1) -> None:
        self.model = require_mean_field(model)
        self.grid, self._box = model.discretize(), box_of(model)
        self.shape = checks.whole_number("copies", copies), checks.whole_number("n_agents", n_agents)
        checks.refuse_oversize("the agents of all copies", *self.shape, limit=MAX_COPIES)
        checks.refuse_oversize("the rewards of all copies", copies, *self.grid.rule_shape)
        self.h = NOT_STARTED
        self._timeline = self.grid.timeline
        self._observer = model.observer("state")
        self._followed: tuple[PolicyLike, Rules] | None = None
        self._copies = np.arange(copies)[:, None]
        self._offsets = self._copies * self.grid.n_states

    def reset(self, rng: np.random.Generator, start: ArrayLike | None = None) -> States:
        """Draw every agent's first state independently, and return the states.

        `start` is the density (S,) to draw from, or (copies, S). By default it is the model's `initial`.
        """
        copies, n_agents = self.shape
        sums = np.atleast_2d(self.grid.starts(start, copies)).cumsum(axis=1)
        self._paths = self._timeline.draw_paths(copies, rng)
        rows = (np.arange(copies) % len(sums)).repeat(n_agents)
        cells = sampling.draw_rows(sums, rows, rng.random(len(rows)))
        self._arrive(0, self.model.states_in(cells, rng))
        return self.states

    def act(self, policy: PolicyLike, rng: np.random.Generator) -> Actions:
        """Draw each agent's action (copies, n_agents) from a policy of the model, at its copy's node.

        A `MasterPolicy` reads each copy's own empirical density. Real actions are (copies, n_agents, k).
        """
        if not 0 <= self.h < self._timeline.episode_length:
            refuse_step(self.h)
        if self._box and isinstance(policy, RealActionPolicy):
            each = zip(self.states, map(self._timeline.shock_at, self.nodes), strict=True)
            return np.array([policy.draw(self._step, states, rng, *shock) for states, shock in each])
        # A Policy never changes, so its table is not copied and checked again at every step.
        if self._followed is None or self._followed[0] is not policy or not isinstance(policy, Policy | None):
            self._followed = policy, self.grid.rules(policy)
        rules = self._followed[1](self.nodes, self._density)[self._copies, self.cells]
        return self.at_levels(sampling.draw(rules.reshape(-1, self.grid.n_actions), rng).reshape(self.shape))

    def at_levels(self, columns: Ints) -> Actions:
        """The actions that these columns of a policy's table stand for."""
        return self._box.values[columns] if self._box else columns

    def step(self, actions: ArrayLike, rng: np.random.Generator) -> tuple[States, Floats]:
        """Play one step, and return the next states and the rewards, which are not discounted.

        An action that is not allowed is replaced by the first that is. The last rewards include the
        terminal one, discounted by one step. Real actions are (copies, n_agents, k), and integers
        (copies, n_agents) stand for the levels with those numbers.
        """
        if not 0 <= self.h < self._timeline.episode_length:
            refuse_step(self.h)
        grid, chosen = self.grid, self._checked(actions)
        if (allowed := self.allowed()) is not None:
            chosen = masks.played(chosen, allowed)
        states: States
        if isinstance(self.model, GaussianModel):
            states, rewards = self._step_continuous(self.model, chosen, rng)
        else:
            states, rewards = self._step_discrete(chosen, rng)
        before = vars(self).copy()
        try:
            self._arrive(self.h + 1, states)
            if self.h == grid.horizon and grid.reward.has_terminal:
                terminal = grid.reward.terminal(self.nodes, self.density())
                rewards += grid.discount * terminal[self._copies % len(terminal), self.cells]
        except BaseException:
            vars(self).update(before)  # The user's functions were cut short, so the env has made no step.
            raise
        return self.states, rewards

    def density(self) -> Floats:
        """The share (copies, S) of the agents in each state, or in each cell of a continuous model."""
        if self.h == NOT_STARTED:
            refuse_step(self.h)
        return self._density.copy()

    def allowed(self) -> Mask | None:
        """(copies, n_agents, A) which actions each agent may take now, or None if all may take any.

        With state-action coupling a reward depends on what all the agents choose, so only `legal` counts.
        """
        return self._allowed

    def _checked(self, actions: ArrayLike) -> Actions:
        given = np.asanyarray(actions)
        if self._box and (given.shape != self.shape or given.dtype.kind not in "iu"):
            return self._box.clipped("actions", given, *self.shape)
        if (columns := checks.indices("action", given, self.grid.n_actions)).shape != self.shape:
            raise ValueError(f"actions must have shape {self.shape} (copies, agents), got {columns.shape}")
        return self.at_levels(columns)

    def _find_allowed(self) -> Mask | None:
        grid = self.grid
        known_ahead = grid.by_state and self.model is grid and self.h < self._timeline.episode_length
        if known_ahead:
            self._rewards = grid.reward.batch(self.nodes, self._density)
            if not kernels.all_finite(self._rewards.ravel()):
                return self._rewards[self._copies, self.cells] > -np.inf
        return None if grid.legal is None else grid.legal[self.nodes[:, None], self.cells]

    def backups(self, next_values: Floats) -> Floats:
        """For the last step of a discrete model: r + P·next_values at each agent's state and action.

        `next_values` is (copies, S), or (1, S) for all copies.
        """
        tables, pairs, by_copy, joined = self._last_step
        if len(next_values) == 1:
            ahead = joined.expect(next_values[0])
        else:
            ahead = np.concatenate(list(map(Rows.expect, by_copy, next_values)))
        return tables.take(pairs) + np.resize(ahead, tables.size).take(pairs)

    @property
    def _step(self) -> int:
        """The step that the model's functions get, which in a stationary game is 0."""
        return self.h % self._timeline.n_steps

    def _step_continuous(
        self, model: GaussianModel, actions: Actions, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        positions, rewards = np.empty(self.states.shape), np.empty(self.shape)
        for i, shock in enumerate(map(self._timeline.shock_at, self.nodes)):
            agents = self.states[i], actions[i], model.empirical_density(self.cells[i], actions[i])
            positions[i], rewards[i] = model.step_agents(self._step, *agents, rng, *shock)
        return positions.reshape(-1, self.states.shape[2]), rewards

    def _step_discrete(self, actions: Ints, rng: np.random.Generator) -> tuple[Ints, Floats]:
        grid, fixed = self.grid, self.grid.transitions.fixed
        # Each copy numbers its pairs of a state and an action after those of the copy before.
        pairs = self._places * grid.n_actions + actions
        if grid.by_state:
            densities, tables = self._density, self._rewards
        else:
            densities = self._shares(pairs, grid.density_shape)
            tables = grid.reward.batch(self.nodes, densities)
            if not kernels.all_finite(tables.ravel()):
                played, densities, tables = grid.reward.substitute_forbidden(self.nodes, densities, tables)
                pairs += played.take(pairs) - actions
        if fixed is not None:
            own_pairs = pairs if len(pairs) == 1 else pairs - self._offsets * grid.n_actions
            if self._timeline.n_shocks:
                by_copy = list(map(fixed.at, self.nodes.tolist()))
                states = np.concatenate(
                    [rows.draw(own, rng) for rows, own in zip(by_copy, own_pairs, strict=True)]
                )
            else:
                by_copy = [fixed.at(self.nodes.item(0))]
                states = by_copy[0].draw(own_pairs.ravel(), rng)
            joined = by_copy[0]
        else:
            densities = densities.copy()  # the function may keep or change them
            by_copy = [joined := grid.transitions.at(self.nodes.item(0), densities[0])]
            if len(pairs) > 1:
                checks.refuse_oversize("the transitions of all copies", len(pairs), len(joined.probabilities))
                by_copy += map(grid.transitions.at, self.nodes[1:].tolist(), densities[1:])
                joined = EpisodeRows.stack(by_copy).end_to_end()
            states = joined.draw(pairs.ravel(), rng)
        self._last_step = tables, pairs, by_copy, joined
        return states, tables.take(pairs)

    def _arrive(self, h: int, states: States) -> None:
        self.h, self.nodes = h, self._paths[min(h, len(self._paths) - 1)].copy()
        # Read-only, since the compiled loops trust these indices.
        self.cells: Ints = checks.read_only(self._observer.cells(states).reshape(self.shape))
        self.states = checks.read_only(states.reshape(*self.shape, *states.shape[1:]))
        self._places: Ints = self.cells if len(self.cells) == 1 else self.cells + self._offsets
        self._density: Floats = self._shares(self._places, (self.grid.n_states,))
        self._allowed: Mask | None = self._find_allowed()

    def _shares(self, indices: Ints, shape: tuple[int, ...]) -> Floats:
        copies, n_agents = self.shape
        counts = np.bincount(indices.ravel(), minlength=copies * math.prod(shape))
        return counts.reshape(copies, *shape) / float(n_agents)
