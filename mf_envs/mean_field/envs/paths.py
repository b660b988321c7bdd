"""Infinite crowds along drawn paths of shocks, a step at a time. They need no tree."""

from collections.abc import Callable, Iterator

import numpy as np

from mf_envs import checks, masks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.continuous.gaussian import GaussianModel
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.models.model import Rules
from mf_envs.mean_field.protocols import MeanField, State, States
from mf_envs.numerics import sampling


class CrowdPaths:
    """The crowds of n episodes, and in each one agent who is too small to move it.

    Episodes with the same start and the same shocks so far share a crowd, which is computed once.
    So it is cheap to repeat a path. Arguments are trusted, not checked.

    Args:
        model: A mean-field model with a horizon.
        population: What the crowds play, as `model.discretize().rules(policy)`.
        paths: The episodes' nodes (H, n), as `timeline.draw_paths` gives them.
        starts: The first density (S,) of all episodes, or (n, S) of each. By default it is the model's.

    Attributes:
        h: The number of steps played.
        nodes: (n,) each episode's node. After the last step, that step's nodes and masks stand.
        computed: The number of nodes at which a crowd has been computed so far.
    """

    def __init__(
        self, model: MeanField, population: Rules, paths: Ints, starts: Floats | None = None
    ) -> None:
        self._model, self._grid = model, model.discretize()
        self._population, self._paths = population, paths
        self._cells: Callable[[States], Ints] = (
            model.grid.cells if isinstance(model, GaussianModel) else np.asarray
        )
        self.computed = 0
        starts = self._grid.initial if starts is None else starts
        if starts.ndim == 1:
            self._arrive(0, starts[None], np.zeros(paths.shape[1], dtype=np.int64))
        else:
            self._arrive(0, *np.unique(starts, axis=0, return_inverse=True))

    @property
    def densities(self) -> Floats:
        """(n, S) the state density in each episode."""
        return self._densities.take(self._crowds, axis=0)

    @property
    def has_masks(self) -> bool:
        return self._allowed is not None

    def allowed(self, states: States) -> Mask | None:
        """(n, A) which actions the agents may take, or None if all may take any."""
        return None if self._allowed is None else self._allowed[self._crowds, self._cells(states)]

    def probabilities(self, policy: Rules, states: States) -> Floats:
        """(n, A) how the agents would choose by another policy, which reads these crowds."""
        return policy(self._nodes, self._densities)[self._crowds, self._cells(states)]

    def start(self, rng: np.random.Generator) -> States:
        """The agents' first states."""
        cells = sampling.draw_rows(self._densities.cumsum(axis=1), self._crowds, rng.random(len(self.nodes)))
        return self._model.states_in(cells, rng)

    def step(self, states: States, actions: Ints, rng: np.random.Generator) -> tuple[States, Floats]:
        """Move the crowds on, and return the agents' next states and rewards, as `Crowd.step` does."""
        grid = self._grid
        if (allowed := self.allowed(states)) is not None:
            actions = masks.played(actions, allowed)
        if isinstance(self._model, GaussianModel):
            states, rewards = self._move_positions(self._model, states, actions, rng)
            densities = grid.push(self._nodes, self._densities, self._rules)
        else:
            rewards = self._rewards[self._crowds, states, actions]
            states, densities = self._move(states * grid.n_actions + actions, rng.random(len(states)))
        if self.h + 1 == len(self._paths) and grid.reward.has_terminal:
            terminal = grid.reward.terminal(self._nodes, densities)
            rewards += grid.discount * terminal[self._crowds % len(terminal), self._cells(states)]
        before = vars(self).copy()
        try:
            self._arrive(self.h + 1, densities, self._crowds)
        except BaseException:
            vars(self).update(before)  # The user's functions were cut short, so the env has made no step.
            raise
        return states, rewards

    def step_one(self, state: State, action: State, rng: np.random.Generator) -> tuple[State, float]:
        """`step` where there is one episode."""
        states, rewards = self.step(np.array([state]), np.array([action]), rng)
        return states[0].tolist(), rewards.item()

    def _move(self, pairs: Ints, uniforms: Floats) -> tuple[Ints, Floats]:
        """The agents' next states from their pairs s*A + a, and the crowds' next densities."""
        grid = self._grid
        if (fixed := grid.transitions.fixed) is not None:
            rows = fixed.matrices[self.nodes] * self._rules[0].size + pairs
            arrivals = sampling.draw_successors(*grid.transitions.joined, rows, uniforms)
            return arrivals, grid.push(self._nodes, self._densities, self._rules)
        # One crowd's transitions at a time, since those of all may not fit in memory.
        arrivals, densities = np.empty_like(pairs), np.empty_like(self._densities)
        for i, (node, density, agents) in enumerate(self._each_crowd()):
            moves = grid.transitions.at(node, density)
            densities[i] = moves.push(self._rules[i], self._densities[i])
            arrivals[agents] = sampling.draw_successors(*moves, pairs[agents], uniforms[agents])
        return arrivals, densities

    def _move_positions(
        self, model: GaussianModel, positions: Floats, actions: Ints, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        timeline, arrivals, rewards = self._grid.timeline, np.empty_like(positions), np.empty(len(positions))
        for node, density, agents in self._each_crowd():
            arrivals[agents], rewards[agents] = model.step_agents(
                self.h, positions[agents], actions[agents], density, rng, *timeline.shock_at(node)
            )
        return arrivals, rewards

    def _each_crowd(self) -> Iterator[tuple[int, Floats, Ints]]:
        """Its node, a copy of its density as the model's functions see it, and its episodes."""
        order, stops = self._crowds.argsort(), np.bincount(self._crowds).cumsum().tolist()
        episodes = map(order.__getitem__, map(slice, [0, *stops], stops))
        coupled = self._grid.coupled(self._densities.copy(), self._rules)
        return zip(self._nodes.tolist(), coupled, episodes, strict=True)

    def _arrive(self, h: int, densities: Floats, crowds: Ints) -> None:
        """Split the crowds, which have these densities, by the shocks of step h."""
        grid, self.h = self._grid, h
        if h == len(self._paths):
            self._densities: Floats = densities
            return
        self.nodes = self._paths[h]
        if len(densities) < len(crowds):
            keys = crowds.ravel() * grid.timeline.n_nodes + self.nodes
            _, firsts, self._crowds = np.unique(keys, return_index=True, return_inverse=True)
            self._nodes, self._densities = self.nodes[firsts], densities[crowds[firsts]]
        else:
            self._crowds, self._nodes, self._densities = np.arange(len(crowds)), self.nodes, densities[crowds]
        checks.refuse_oversize("the decision rules of all copies", len(self._nodes), *grid.rule_shape)
        self._rules = self._population(self._nodes, self._densities)
        if self._model is grid:
            self._rewards = grid.reward.batch(self._nodes, grid.coupled(self._densities, self._rules))
            self._allowed = None if kernels.all_finite(self._rewards.ravel()) else self._rewards > -np.inf
        else:
            self._allowed = None if grid.legal is None else grid.legal[self._nodes]
        self.computed += len(self._nodes)
