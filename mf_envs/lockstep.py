"""What every natively batched env shares: all copies start and end their episodes together."""

from abc import ABC, abstractmethod
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from mf_envs import checks, seeding
from mf_envs.checks import Floats

MAX_COPIES = 2**24
NOT_STARTED = -1


def refuse_step(h: int) -> NoReturn:
    """The error for a step outside an episode."""
    if h == NOT_STARTED:
        raise gymnasium.error.ResetNeeded("call reset() before the first step()")
    raise gymnasium.error.ResetNeeded("step() after the end of the episode: call reset() first")


class LockstepVectorEnv(VectorEnv[Any, Any, Any], ABC):
    """The step after the last one resets every copy, ignores its actions and is no transition."""

    # Whether episodes are cut from a game that goes on, so that a learner should bootstrap.
    truncates = False
    metadata: dict[str, Any] = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int,
        horizon: int,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
    ) -> None:
        self.num_envs = checks.whole_number("num_envs", num_envs)
        checks.refuse_oversize("num_envs", num_envs, limit=MAX_COPIES)
        self.horizon = horizon
        self.single_observation_space = observation_space
        self.single_action_space = action_space
        self.observation_space = batch_space(observation_space, num_envs)
        self.action_space = batch_space(action_space, num_envs)
        self._h = NOT_STARTED

    @abstractmethod
    def _start(self, options: dict[str, Any]) -> Any:
        """Begin an episode in every copy and return the observations."""

    @abstractmethod
    def _advance(self, h: int, actions: np.ndarray) -> tuple[Any, Floats]:
        """Check the actions' range, play step h, and return the observations and rewards."""

    def _infos(self) -> dict[str, np.ndarray]:
        """Arrays with an entry for each copy, about the observations just made."""
        return {}

    def _batched_infos(self) -> dict[str, np.ndarray]:
        infos = self._infos()
        return infos and infos | {f"_{key}": np.ones(self.num_envs, dtype=bool) for key in infos}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        options = options or {}
        if not np.all(options.get("reset_mask", True)):
            raise ValueError("the copies run in lockstep, so reset_mask cannot reset only some of them")
        # One generator serves all copies, so neighbouring seeds share no stream.
        super().reset(seed=seed)
        if seed is not None:
            seeding.separate(self.np_random)
        observations = self._start(options)
        self._h = 0
        return observations, self._batched_infos()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._h == NOT_STARTED:
            refuse_step(self._h)
        if self._h == self.horizon:
            observations, rewards = self._start({}), np.zeros(self.num_envs)
            self._h = 0
        else:
            actions = np.asarray(actions)
            if actions.shape != self.action_space.shape:
                raise ValueError(f"actions must have shape {self.action_space.shape}, got {actions.shape}")
            observations, rewards = self._advance(self._h, actions)
            self._h += 1
        terminated, truncated = np.zeros(self.num_envs, dtype=bool), np.zeros(self.num_envs, dtype=bool)
        if self._h == self.horizon:
            (truncated if self.truncates else terminated)[:] = True
        return observations, rewards, terminated, truncated, self._batched_infos()
