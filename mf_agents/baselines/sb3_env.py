"""A natively batched Gymnasium vector env as a Stable-Baselines3 `VecEnv`."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from mf_envs.lockstep import LockstepVectorEnv


def to_sb3(env: gymnasium.vector.VectorEnv[Any, Any, Any]) -> VecEnv:
    """The result of `gym.make_vec("mf/…", num_envs=n)` in the form that SB3 trains on."""
    if not isinstance(getattr(env, "unwrapped", None), LockstepVectorEnv):
        raise TypeError(
            f'to_sb3 takes a natively batched env from gym.make_vec("mf/…"), got a {type(env).__name__}. '
            "SB3 takes a single env as it is."
        )
    return BatchedVecEnv(env)


class BatchedVecEnv(VecEnv):
    """All copies are one env, so attributes, methods, the seed and reset options are shared."""

    def __init__(self, env: gymnasium.vector.VectorEnv[Any, Any, Any]) -> None:
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        # The base class would draw a missing seed from NumPy's global generator.
        self._seeds = [seed] * self.num_envs
        return self._seeds

    def set_options(self, options: list[dict[str, Any]] | dict[str, Any] | None = None) -> None:
        if isinstance(options, list):
            raise ValueError("the copies are one batched env, so they take one dict of options, not a list")
        self._options = [dict(options or {})] * self.num_envs

    def reset(self) -> VecEnvObs:
        observations, _ = self.env.reset(seed=self._seeds[0], options=self._options[0])
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, _, _ = self.env.step(self._actions)
        # A dict for each copy, since SB3's wrappers write into them.
        if not terminated[0]:
            infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        else:
            infos = [
                {"terminal_observation": last, "TimeLimit.truncated": False} for last in _rows(observations)
            ]
            observations, _ = self.env.reset()
        return observations, rewards.astype(np.float32), terminated, infos

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames: Any = self.env.render()
        return frames or [None] * self.num_envs

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = getattr(self.env.unwrapped, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(
            f"setting {attr_name!r} would not change how the env plays: "
            'use env_method("set_population", policy) or env_method("set_opponents", policy)'
        )

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise ValueError(f"the copies are one batched env, so {method_name!r} cannot go to only some")
        return [getattr(self.env.unwrapped, method_name)(*method_args, **method_kwargs)] * self.num_envs

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def _rows(observations: Any) -> Any:
    if isinstance(observations, dict):
        return [dict(zip(observations, row, strict=True)) for row in zip(*observations.values(), strict=True)]
    return observations
