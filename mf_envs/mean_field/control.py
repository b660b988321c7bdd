"""The planner's problem: observe the step and the density, choose a decision rule for everyone."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from mf_envs import checks, render_modes
from mf_envs.checks import Floats
from mf_envs.lockstep import NOT_STARTED, LockstepVectorEnv, refuse_step
from mf_envs.mean_field import kernels, rendering
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.probe import require_generative
from mf_envs.mean_field.problems import Problem
from mf_envs.mean_field.projection import project


def control_spaces(model: MeanFieldModel) -> tuple[spaces.Box, spaces.Box]:
    """Observations are (h / H, density); actions are S*A numbers, A for each state."""
    observations = spaces.Box(0, 1, (1 + model.n_states,), dtype=np.float32)
    return observations, spaces.Box(-1, 1, (model.n_states * model.n_actions,), dtype=np.float32)


def control_observations(h: int, horizon: int, densities: Floats) -> Any:
    observations = np.empty((len(densities), 1 + densities.shape[1]), dtype=np.float32)
    observations[:, 0] = h / horizon
    observations[:, 1:] = densities
    return observations


def decision_rules(actions: Any, n_states: int) -> Floats:
    """The rules (n, S, A) that n actions stand for: each state's nearest distribution.

    A table of probabilities therefore stands for itself.
    """
    actions = checks.finite("a control action", actions)
    if np.abs(actions).max() > 1:
        raise ValueError(
            f"a control action is out of range: entries lie in [-1, 1], got {np.abs(actions).max()}"
        )
    return project(actions.reshape(len(actions), n_states, -1))


def advance(model: MeanFieldModel, h: int, densities: Floats, rules: Floats) -> tuple[Floats, Floats]:
    """The next densities (n, S) and mean rewards (n,) of n populations that follow `rules`."""
    occupancies = densities[:, :, None] * rules
    coupled = densities if model.coupling == "state" else occupancies
    rewards = model.reward.batch(np.full(len(densities), h), coupled)
    flows = np.zeros((len(densities), 2, model.n_states))
    flows[:, 0] = densities
    for i, flow in enumerate(flows):
        kernels.push(0, *model.transitions.at(h, coupled[i].copy()), rules[i : i + 1], flow)
    return flows[:, 1].copy(), np.einsum("nsa,nsa->n", occupancies, rewards)


class Control:
    """What the single and the batched env share."""

    mode = "control"

    def _set_up(self, problem: Problem, copies: int, render_mode: str | None) -> None:
        self.problem, self.model = problem, problem.model
        self.render_mode = render_modes.checked_mode(render_mode)
        self._grid = self.model.discretize()
        checks.refuse_oversize("the decision rules", copies, self._grid.n_states, self._grid.n_actions)
        self._densities = np.tile(self._grid.initial, (copies, 1))

    def query(self, *arguments: Any, **options: Any) -> None:
        require_generative(self.mode)

    def _start(self, options: dict[str, Any]) -> Any:
        self._densities[:] = self._grid.initial
        return control_observations(0, self._grid.horizon, self._densities)

    def _advance(self, h: int, actions: np.ndarray) -> tuple[Any, Floats]:
        rules = decision_rules(actions, self._grid.n_states)
        self._densities, rewards = advance(self._grid, h, self._densities, rules)
        return control_observations(h + 1, self._grid.horizon, self._densities), rewards

    def _frames(self) -> tuple[Any, ...]:
        return tuple(rendering.density_image(self._grid, density) for density in self._densities)


class ControlEnv(Control, gymnasium.Env[Any, Any]):
    metadata = render_modes.METADATA

    def __init__(self, problem: Problem, render_mode: str | None = None) -> None:
        self._set_up(problem, 1, render_mode)
        self.observation_space, self.action_space = control_spaces(self._grid)
        self._h = NOT_STARTED

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self._h = 0
        return self._start({})[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not 0 <= self._h < self._grid.horizon:
            refuse_step(self._h)
        action = np.asarray(action)
        shapes = (self.action_space.shape, self._grid.policy_shape[1:])
        if action.shape not in shapes:
            raise ValueError(
                f"a control action must have shape {shapes[0]} or {shapes[1]}, got {action.shape}"
            )
        observations, rewards = self._advance(self._h, action[None])
        self._h += 1
        return observations[0], float(rewards[0]), self._h == self._grid.horizon, False, {}

    def render(self) -> Any:
        return self._frames()[0] if self.render_mode else None


class ControlVectorEnv(Control, LockstepVectorEnv):
    metadata = LockstepVectorEnv.metadata | render_modes.METADATA

    def __init__(self, problem: Problem, num_envs: int, render_mode: str | None = None) -> None:
        self._set_up(problem, checks.whole_number("num_envs", num_envs), render_mode)
        super().__init__(num_envs, self._grid.horizon, *control_spaces(self._grid))

    def render(self) -> Any:
        return self._frames() if self.render_mode else None
