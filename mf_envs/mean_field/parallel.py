"""A mean-field model with N agents, as a PettingZoo parallel env."""

from typing import Any

import numpy as np
from gymnasium import spaces

from mf_envs import checks, render_modes
from mf_envs.lockstep import NOT_STARTED
from mf_envs.mean_field import rendering
from mf_envs.mean_field.control import control_observations, control_spaces
from mf_envs.mean_field.population import FinitePopulation
from mf_envs.mean_field.problems import Problem
from mf_envs.multi_agent import LockstepParallelEnv

MAX_AGENTS = 2**20


class PopulationParallelEnv(LockstepParallelEnv):
    """The agents agent_0, agent_1 and so on each observe what the one agent of the probe env does.

    With `steps_left`, the observation ends with one more entry, H - h, scaled as the step is.
    """

    metadata = {"name": "mean_field_v0"} | render_modes.METADATA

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
        self.observer = self.model.observer(observation)
        self.observe_population, self.steps_left = observe_population, steps_left
        self.render_mode = render_modes.checked_mode(render_mode)
        self._population = FinitePopulation(self.model, n_agents)
        grid = self._population.grid
        self.state_space = control_spaces(grid)[0]
        space = _with_steps_left(self.observer.space) if steps_left else self.observer.space
        if observe_population:
            checks.refuse_oversize("the agents' copies of the density", n_agents, grid.n_states)
            density = spaces.Box(0, 1, (grid.n_states,), dtype=np.float32)
            space = spaces.Dict({"agent": space, "population": density})
        super().__init__("agent", grid.horizon, space, [grid.n_actions] * n_agents)

    def state(self) -> Any:
        """h / H, then the share of the agents in each state."""
        return control_observations(self._h, self.horizon, self._population.density())[0]

    def render(self) -> Any:
        if self.render_mode is None or self._h == NOT_STARTED:
            return None
        return rendering.density_image(self._population.grid, self._population.density()[0])

    def _start(self, options: dict[str, Any]) -> Any:
        return self._observe(0, self._population.reset(self.np_random)[0])

    def _advance(self, h: int, actions: list[int]) -> tuple[Any, list[float]]:
        states, rewards = self._population.step([actions], self.np_random)
        return self._observe(h + 1, states[0]), rewards[0].tolist()

    def _observe(self, h: int, states: Any) -> Any:
        observations = self.observer.encode(h, states)
        if self.steps_left:
            end = self.horizon if observations.dtype.kind == "i" else 1
            observations = np.hstack([observations, end - observations[:, :1]])
        if not self.observe_population:
            return observations
        density = self._population.density()[0].astype(np.float32)
        return [{"agent": agent, "population": density.copy()} for agent in observations]


def _with_steps_left(space: Any) -> spaces.Space[Any]:
    """The space with its first entry, the step, repeated at the end."""
    entries = [*range(space.shape[0]), 0]
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec[entries])
    return spaces.Box(space.low[entries], space.high[entries], dtype=space.dtype)
