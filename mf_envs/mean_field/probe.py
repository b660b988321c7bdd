"""One agent among infinitely many: the paper's data collection (Def. 2.2) and generative model (5.1)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from mf_envs import checks, render_modes, seeding
from mf_envs.checks import Floats, Ints
from mf_envs.lockstep import NOT_STARTED, LockstepVectorEnv, refuse_step
from mf_envs.mean_field import rendering
from mf_envs.mean_field.problems import Problem


class Probe:
    """What the single and the batched env share: the crowd, the observations and the queries."""

    np_random: np.random.Generator
    _h: int

    def _set_up(
        self, problem: Problem, mode: str, observe_population: bool, observation: str, render_mode: str | None
    ) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        self.problem, self.model, self.mode = problem, problem.model, mode
        self.observe_population = observe_population
        self.observer = self.model.observer(observation)
        self.render_mode = render_modes.checked_mode(render_mode)
        self._crowd = self._next_crowd = self.model.crowd(None)
        space = self.observer.space
        if observe_population:
            density = spaces.Box(0, 1, self._crowd.flow.shape[1:], dtype=np.float32)
            space = spaces.Dict({"agent": space, "population": density})
        return space, spaces.Discrete(self.model.n_actions)

    def set_population(self, policy: Any) -> None:
        """Set what the crowd plays. An episode that has made a step ends with its old crowd."""
        self._next_crowd = self.model.crowd(policy)
        if self._h <= 0:
            self._crowd = self._next_crowd

    def query(self, h: int, state: int, action: int, mu: ArrayLike, n: int = 1) -> Ints:
        """n next states from a state and action at any density."""
        require_generative(self.mode)
        checks.refuse_oversize("the answer to this query", checks.whole_number("n", n, 0))
        return self.model.query(h, state, action, mu, n, self.np_random)

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return rendering.density_image(self.model.discretize(), self._crowd.flow[max(self._h, 0)])

    def _begin(self, options: dict[str, Any] | None) -> None:
        for name, value in (options or {}).items():
            if checks.one_of("reset option", name, ("population", "reset_mask")) == "population":
                self.set_population(value)
        self._crowd = self._next_crowd

    def _density(self, h: int) -> Any:
        return self._crowd.flow[h].astype(np.float32)


def require_generative(mode: str) -> None:
    if mode != "generative":
        raise RuntimeError(f'queries need an env made with mode="generative"; this one has mode="{mode}"')


class ProbeEnv(Probe, gymnasium.Env[Any, Any]):
    metadata = render_modes.METADATA

    def __init__(
        self,
        problem: Problem,
        mode: str = "probe",
        observe_population: bool = False,
        observation: str = "state",
        render_mode: str | None = None,
    ) -> None:
        self._h = NOT_STARTED
        self.observation_space, self.action_space = self._set_up(
            problem, mode, observe_population, observation, render_mode
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        if seed is not None:
            super().reset(seed=seed)
            seeding.separate(self.np_random)
        self._begin(options)
        self._h, self._state = 0, self._crowd.start_one(self.np_random)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        h, model = self._h, self.model
        if not 0 <= h < model.horizon:
            refuse_step(h)
        action = checks.index("action", action, model.n_actions)
        self._state, reward = self._crowd.step_one(h, self._state, action, self.np_random)
        self._h = h + 1
        return self._observe(), reward, h + 1 == model.horizon, False, {}

    def _observe(self) -> Any:
        agent = self.observer.encode_one(self._h, self._state)
        return {"agent": agent, "population": self._density(self._h)} if self.observe_population else agent


class ProbeVectorEnv(Probe, LockstepVectorEnv):
    """Many independent probe agents in one crowd."""

    metadata = LockstepVectorEnv.metadata | render_modes.METADATA

    def __init__(
        self,
        problem: Problem,
        num_envs: int,
        mode: str = "probe",
        observe_population: bool = False,
        observation: str = "state",
        render_mode: str | None = None,
    ) -> None:
        single_spaces = self._set_up(problem, mode, observe_population, observation, render_mode)
        super().__init__(num_envs, problem.model.horizon, *single_spaces)

    def render(self) -> Any:
        frame = super().render()
        return None if frame is None else (frame,) * self.num_envs

    def _start(self, options: dict[str, Any]) -> Any:
        self._begin(options)
        self._states = self._crowd.start(self.num_envs, self.np_random)
        return self._observe(0)

    def _advance(self, h: int, actions: np.ndarray) -> tuple[Any, Floats]:
        actions = checks.indices("action", actions, self.model.n_actions)
        self._states, rewards = self._crowd.step(h, self._states, actions, self.np_random)
        return self._observe(h + 1), rewards

    def _observe(self, h: int) -> Any:
        agents = self.observer.encode(h, self._states)
        if not self.observe_population:
            return agents
        return {"agent": agents, "population": np.tile(self._density(h), (self.num_envs, 1))}
