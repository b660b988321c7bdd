"""The planner's problem: observe the step and the density, choose a decision rule for everyone."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from mf_envs import checks, masks
from mf_envs.bases import render_modes
from mf_envs.bases.vector import NOT_STARTED, LockstepVectorEnv, refuse_step
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field import rendering
from mf_envs.mean_field.envs.observers import Array
from mf_envs.mean_field.envs.probe import require_generative
from mf_envs.mean_field.envs.problems import Problem
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.timeline import Timeline
from mf_envs.numerics.simplex import project


def control_spaces(model: MeanFieldModel) -> tuple[spaces.Box, spaces.Box]:
    """Observations are (h / H, density, any shock one-hot); actions are A numbers for each state."""
    observations = spaces.Box(0, 1, (1 + model.n_states + model.timeline.n_shocks,), dtype=np.float32)
    return observations, spaces.Box(-1, 1, (model.n_states * model.n_actions,), dtype=np.float32)


def control_observations(timeline: Timeline, h: int, densities: Floats, nodes: Ints) -> Array:
    n, n_states = densities.shape
    observations = np.zeros((n, 1 + n_states + timeline.n_shocks), dtype=np.float32)
    observations[:, 0] = 0 if timeline.horizon is None else h / timeline.horizon
    observations[:, 1 : 1 + n_states] = densities
    if timeline.n_shocks:
        observations[np.arange(n), 1 + n_states + timeline.shocks[nodes]] = 1
    return observations


def decision_rules(actions: ArrayLike, n_states: int, legal: Mask | None = None) -> Floats:
    """The rules (n, S, A) that n actions stand for: each state's nearest distribution on its legal actions.

    A table of probabilities therefore stands for itself.
    """
    points = checks.floats("a control action", actions).copy()
    if not (largest := checks.largest(np.abs(points))) <= 1 + checks.SUM_TOLERANCE:
        checks.finite("a control action", points)
        raise ValueError(f"a control action is out of range: entries lie in [-1, 1], got {largest}")
    points = points.reshape(len(points), n_states, -1)
    return project(points if legal is None else np.where(legal, points, -np.inf))


def advance(model: MeanFieldModel, nodes: Ints, densities: Floats, rules: Floats) -> tuple[Floats, Floats]:
    """The next densities (n, S) and mean rewards (n,) of n populations that follow `rules`."""
    occupancy = densities[:, :, None] * rules
    rewards = model.reward.batch(nodes, densities if model.by_state else occupancy)
    if not kernels.all_finite(rewards.ravel()):
        if model.by_state:
            occupancy = masks.played_policy(occupancy, rewards > -np.inf)
        else:
            _, occupancy, rewards = model.reward.substitute_forbidden(nodes, occupancy, rewards)
        rewards = np.where(occupancy > 0, rewards, 0)
    coupled = densities if model.by_state else occupancy
    arrivals = model.transitions.push_each(nodes, coupled.copy(), occupancy)
    return arrivals, np.einsum("nsa,nsa->n", occupancy, rewards)


class Control:
    """What the single and the batched env share."""

    mode = "control"
    np_random: np.random.Generator

    def _set_up(self, problem: Problem, copies: int, render_mode: str | None) -> None:
        self.problem, self.model = problem, problem.model
        self.render_mode = render_modes.checked_mode(render_mode)
        self._grid = self.model.discretize()
        self.truncates, self._length = self._grid.timeline.stationary, self._grid.timeline.episode_length
        checks.refuse_oversize("the decision rules", copies, self._grid.n_states, self._grid.n_actions)
        self._densities = np.tile(self._grid.initial, (copies, 1))

    def query(self, *arguments: object, **options: object) -> None:
        require_generative(self.mode)

    def _start(self, options: dict[str, Any]) -> Array:
        checks.reset_options(options, "start", "reset_mask")
        self._densities[:] = self._grid.starts(options.get("start"), len(self._densities))
        self._paths = self._grid.timeline.draw_paths(len(self._densities), self.np_random)
        return self._observe(0)

    def _advance(self, h: int, actions: np.ndarray) -> tuple[Array, Floats]:
        grid, nodes = self._grid, self.nodes
        rules = decision_rules(actions, grid.n_states, None if grid.legal is None else grid.legal[nodes])
        self._densities, rewards = advance(grid, nodes, self._densities, rules)
        if h + 1 == grid.horizon and grid.reward.has_terminal:
            terminal = grid.reward.terminal(nodes, self._densities)
            rewards += grid.discount * (self._densities * terminal).sum(axis=1)
        return self._observe(h + 1), self.problem.noisy(rewards, self.np_random)

    def _observe(self, h: int) -> Array:
        self.nodes = self._paths[min(h, len(self._paths) - 1)].copy()
        return control_observations(self._grid.timeline, h, self._densities, self.nodes)

    def _frames(self) -> tuple[rendering.Image, ...]:
        return tuple(rendering.density_image(self._grid, density) for density in self._densities)


class ControlEnv(Control, gymnasium.Env[Array, Array]):
    metadata = render_modes.METADATA

    def __init__(self, problem: Problem, render_mode: str | None = None) -> None:
        self._set_up(problem, 1, render_mode)
        self.observation_space, self.action_space = control_spaces(self._grid)
        self._h = NOT_STARTED

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        observations = self._start(options or {})
        self._h = 0
        return observations[0], {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not 0 <= self._h < self._length:
            refuse_step(self._h)
        action = np.asarray(action)
        shapes = (self.action_space.shape, self._grid.rule_shape)
        if action.shape not in shapes:
            raise ValueError(
                f"a control action must have shape {shapes[0]} or {shapes[1]}, got {action.shape}"
            )
        observations, rewards = self._advance(self._h, action[None])
        self._h += 1
        ended = self._h == self._length
        return observations[0], float(rewards[0]), ended and not self.truncates, ended and self.truncates, {}

    def render(self) -> Any:
        return self._frames()[0] if self.render_mode else None


class ControlVectorEnv(Control, LockstepVectorEnv):
    def __init__(self, problem: Problem, num_envs: int, render_mode: str | None = None) -> None:
        self._set_up(problem, checks.whole_number("num_envs", num_envs), render_mode)
        super().__init__(num_envs, self._length, *control_spaces(self._grid))
