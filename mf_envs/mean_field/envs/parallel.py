"""A mean-field model with N agents, as a PettingZoo parallel env."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from mf_envs import checks
from mf_envs.bases import render_modes
from mf_envs.bases.multi_agent import LockstepParallelEnv
from mf_envs.mean_field import rendering
from mf_envs.mean_field.envs.control import control_observations, control_spaces
from mf_envs.mean_field.envs.observers import Array, observe
from mf_envs.mean_field.envs.population import FinitePopulation
from mf_envs.mean_field.envs.problems import Problem
from mf_envs.mean_field.protocols import States, box_of

MAX_AGENTS = 2**20


class PopulationParallelEnv(LockstepParallelEnv):
    """The agents agent_0, agent_1 and so on each observe what the one agent of the probe env does.

    With `steps_left`, the observation ends with one more entry, H - h, scaled as the step is. Under
    common noise it always does.
    """

    metadata = {"name": "mean_field_v0"} | LockstepParallelEnv.metadata

    def __init__(
        self,
        problem: Problem,
        n_agents: int,
        observe_population: bool = False,
        observation: str = "state",
        steps_left: bool = False,
        render_mode: str | None = None,
    ) -> None:
        checks.refuse_oversize(
            "a dict with an entry for each of n_agents",
            checks.whole_number("n_agents", n_agents),
            limit=MAX_AGENTS,
            remedy="mf_envs.FinitePopulation steps agents as arrays.",
        )
        self.problem, self.model = problem, problem.model
        timeline = self.model.discretize().timeline
        self.truncates, self._shows_masks = timeline.stationary, False
        self.observer = self.model.observer(observation)
        self.observe_population, self.steps_left = observe_population, steps_left and not timeline.n_shocks
        self.render_mode = render_modes.checked_mode(render_mode)
        self._population = FinitePopulation(self.model, n_agents)
        grid = self._population.grid
        self.state_space = control_spaces(grid)[0]
        space = _with_steps_left(self.observer.space) if self.steps_left else self.observer.space
        if observe_population:
            checks.refuse_oversize("the agents' copies of the density", n_agents, grid.n_states)
            density = spaces.Box(0, 1, (grid.n_states,), dtype=np.float32)
            space = spaces.Dict({"agent": space, "population": density})
        super().__init__("agent", timeline.episode_length, space, [grid.n_actions] * n_agents)

    def state(self) -> Array:
        """h / H, then the share of the agents in each state, then any shock as a one-hot vector."""
        population = self._population
        return control_observations(
            population.grid.timeline, self._h, population.density(), population.nodes
        )[0]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, infos = super().reset(seed, options)
        self._inform(infos)
        return observations, infos

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        outcome = super().step(actions)
        self._inform(outcome[-1])
        return outcome

    def _frame(self) -> render_modes.Frame:
        return rendering.density_image(self._population.grid, self._population.density()[0])

    def _start(self, options: dict[str, Any]) -> Any:
        checks.reset_options(options, "start", "options")  # PettingZoo's checkers pass the last key
        return self._observe(0, self._population.reset(self.np_random, options.get("start"))[0])

    def _advance(self, h: int, actions: list[int]) -> tuple[Any, list[float]]:
        states, rewards = self._population.step([actions], self.np_random)
        return self._observe(h + 1, states[0]), self.problem.noisy(rewards[0], self.np_random).tolist()

    def _inform(self, infos: dict[str, dict[str, object]]) -> None:
        population, grid = self._population, self._population.grid
        allowed = population.allowed()
        self._shows_masks |= allowed is not None
        if self._shows_masks:
            rows = np.ones((len(infos), grid.n_actions)) if allowed is None else allowed[0]
            for info, mask in zip(infos.values(), rows.astype(np.int8), strict=True):
                info["action_mask"] = mask
        if grid.timeline.n_shocks:
            node = population.nodes.item(0)
            for info in infos.values():
                info["shock"], info["node"] = grid.timeline.shocks.item(node), node

    def _observe(self, h: int, states: States) -> Any:
        population = self._population
        observations = observe(self.observer, population.grid.timeline, h, states, population.nodes.item(0))
        if self.steps_left:
            left = self.horizon - h if observations.dtype.kind == "i" else 1 - h / self.horizon
            observations = np.concatenate((observations, observations[:, :1]), axis=1)
            observations[:, -1] = 1 if self.truncates else left
        if not self.observe_population:
            return observations
        density = self._population.density()[0].astype(np.float32)
        return [{"agent": agent, "population": density.copy()} for agent in observations]


class RealParallelEnv(PopulationParallelEnv):
    """The agents' actions are real. One outside the box is clipped."""

    def __init__(self, problem: Problem, *settings: Any) -> None:
        super().__init__(problem, *settings)
        box = box_of(problem.model)
        assert box is not None
        # No integer is an action, so each one goes through `checked_action`.
        self._box, self._action_counts = box, dict.fromkeys(self.possible_agents, 0)

    @cached_property
    def action_spaces(self) -> dict[str, spaces.Box]:  # type: ignore[override]
        return {agent: self._box.space() for agent in self.possible_agents}

    def checked_action(self, agent: str, action: Any) -> Any:
        return self._box.clipped_one(f"{agent}'s action", action)


def _with_steps_left(space: Any) -> spaces.Space[Any]:
    """The space with its first entry, the step, repeated at the end."""
    entries = [*range(space.shape[0]), 0]
    if isinstance(space, spaces.MultiDiscrete):
        # A stationary game always has one step left.
        return spaces.MultiDiscrete([*space.nvec, max(space.nvec[0], 2)])
    return spaces.Box(space.low[entries], space.high[entries], dtype=space.dtype)
