"""What stood between one of our envs and the SB3 model that a user trained on it."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import (
    SyncVectorEnv,
    VectorActionWrapper,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from scipy.spatial.distance import cdist
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from mf_agents.baselines.sb3.to_sb3 import BatchedVecEnv
from mf_agents.core.samplers.wrappers import PASSIVE, behaves_as, defines
from mf_envs.markov_games.game import MarkovGame
from mf_envs.mean_field.protocols import MeanField

Batch = Any  # of observations: an array, or a dict of arrays
MASK_CHECK_EPISODES = 20
SAMPLES = 1024  # of a game's observations over all steps, to compare a model's last ones with

# They change neither observations nor actions, so the policy is the same with and without them.
_HARMLESS = PASSIVE | {"NormalizeReward", "RewardWrapper", "TimeLimit", "VectorRewardWrapper"}
# What a model sees or does behind these depends on more than the present observation.
_UNSCORABLE = (
    vec_env.VecFrameStack,
    gymnasium.ActionWrapper,
    VectorActionWrapper,
    wrappers.DelayObservation,
    wrappers.FrameStackObservation,
    wrappers.MaxAndSkipObservation,
    wrappers.TimeAwareObservation,
)


@dataclass
class TrainingEnv:
    """An env, taken apart.

    Attributes:
        inner: The env inside all wrappers.
        inner_space, space: That of one observation, before and after the `transforms`.
        transforms: The changes to a batch of its observations, from the innermost wrapper out.
        normalize: The `VecNormalize`, which comes after them.
        unknown: The wrappers whose effect cannot be told.
        maskers: The wrappers that give masks of their own.
    """

    inner: Any
    inner_space: gymnasium.Space | None
    space: gymnasium.Space | None
    transforms: list[Callable[[Batch], Batch]] = field(default_factory=list)
    normalize: vec_env.VecNormalize | None = None
    unknown: list[str] = field(default_factory=list)
    maskers: list[Any] = field(default_factory=list)

    def transformed(self, observations: Batch) -> Batch:
        for transform in self.transforms:
            observations = transform(observations)
        return observations

    def inputs(self, observations: Batch) -> Batch:
        """What the model is shown for a batch of the inner env's observations."""
        inputs = self.transformed(copy.deepcopy(observations))
        if self.transforms and not _same(inputs, self.transformed(observations)):
            raise ValueError("a wrapper adds noise to the observations, so the model's policy has no table")
        return self.normalize.normalize_obs(inputs) if self.normalize else inputs


def _same(first: Batch, second: Batch) -> bool:
    if isinstance(first, dict):
        return all(np.array_equal(first[key], second[key]) for key in first)
    return np.array_equal(first, second)


def take_apart(env: object) -> TrainingEnv:
    """The parts of a single env, a Gymnasium vector env or a `VecEnv`."""
    match env:
        case BatchedVecEnv():
            return take_apart(env.env)
        case vec_env.DummyVecEnv() | SyncVectorEnv():
            return take_apart(env.envs[0])
        case vec_env.SubprocVecEnv():
            return _in_another_process(env)
        case vec_env.VecEnvWrapper():
            return _with_wrapper(take_apart(env.venv), env)
        case gymnasium.Wrapper() if defines(env, "set_population") and not defines(
            env.unwrapped, "set_population"
        ):
            pass  # This wrapper is the simulator.
        case gymnasium.Wrapper() | VectorWrapper():
            return _with_wrapper(take_apart(env.env), env)
    space = _single_space(env) if isinstance(env, (gymnasium.Env, VectorEnv)) else None
    return TrainingEnv(env, space, space)


def _single_space(env: gymnasium.Env | VectorEnv) -> gymnasium.Space:
    return env.single_observation_space if isinstance(env, VectorEnv) else env.observation_space


def _with_wrapper(parts: TrainingEnv, wrapper: Any) -> TrainingEnv:
    kind = type(wrapper)
    if isinstance(wrapper, _UNSCORABLE):
        raise ValueError(
            f"the model plays through {kind.__name__}, which gives it a memory or changes its actions. "
            "Exact scores need a Markov policy over the env's own actions: train without that wrapper."
        )
    if isinstance(wrapper, (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)) and (
        wrapper.update_running_mean
    ):
        raise ValueError("NormalizeObservation is still adapting: set its update_running_mean = False first")
    if defines(wrapper, "action_masks"):
        parts.maskers.append(wrapper)
    match wrapper:
        case vec_env.VecNormalize() if parts.normalize is None:
            parts.normalize = wrapper
        case wrappers.vector.VectorizeTransformObservation():
            parts.transforms.append(partial(_one_by_one, wrapper.wrapper))
        case VectorObservationWrapper():
            parts.transforms.append(wrapper.observations)
        case gymnasium.ObservationWrapper():
            parts.transforms.append(partial(_one_by_one, wrapper))
        case _ if behaves_as(wrapper) not in _HARMLESS:
            parts.unknown.append(kind.__name__)
    if isinstance(wrapper, (gymnasium.ObservationWrapper, VectorObservationWrapper)):
        parts.space = _single_space(wrapper)
    return parts


def _one_by_one(wrapper: gymnasium.ObservationWrapper, observations: Batch) -> Batch:
    space = wrapper.observation_space
    rows = [
        wrapper.observation(row) for row in iterate(batch_space(wrapper.env.observation_space), observations)
    ]
    batch: Batch = create_empty_array(space, len(rows))
    return concatenate(space, rows, batch)


def _in_another_process(env: vec_env.SubprocVecEnv) -> TrainingEnv:
    """Wrappers may hold open files, which a worker cannot send. So they are known only by name."""
    inner = env.get_attr("unwrapped", 0)[0]
    outer = env.env_method("__str__", indices=0)[0].removesuffix(">").split(str(inner))[0]
    names = re.findall(r"<(\w+)", outer)
    parts = take_apart(wrappers.FlattenObservation(inner) if "FlattenObservation" in names else inner)
    known = _HARMLESS | {"FlattenObservation", "ClipReward", "TransformReward"}
    parts.unknown = [f"{name} in another process" for name in names if name not in known]
    return parts


def require_own_masks(masker: Any) -> None:
    """Refuse a wrapper, such as sb3-contrib's ActionMasker, whose masks are not those of the env."""
    if not isinstance(masker, gymnasium.Wrapper):
        raise ValueError(
            f"{type(masker).__name__} gives masks of its own: declare them as legal= in the model"
        )
    env: Any = copy.copy(masker)
    inner: Any = copy.deepcopy(masker.unwrapped)
    env.env = inner
    rng = np.random.default_rng(0)
    for episode in range(MASK_CHECK_EPISODES):
        inner.reset(seed=episode)
        ended = False
        while not ended:
            everything = np.ones(inner.action_space.n, bool)
            own = inner.action_masks() if "action_masks" in dir(inner) else everything
            if not np.array_equal(np.asarray(env.action_masks(), dtype=bool), own):
                raise ValueError(
                    f"{type(masker).__name__} masks other actions than the env does, so the model plays "
                    "another game than the one that is scored. Declare them as legal= in the model."
                )
            ended = any(inner.step(rng.choice(np.flatnonzero(own)))[2:4])


def was_normalised(model: BaseAlgorithm, env: TrainingEnv, truth: MeanField | MarkovGame | None) -> bool:
    """Whether the model's last observations in training were standardised. Its file has no other trace.

    `truth` is the env's model, or None for a simulator.
    """
    seen, original = vars(model).get("_last_obs"), vars(model).get("_last_original_obs")
    if original is None or not isinstance(model.observation_space, spaces.Box | spaces.Dict):
        return False
    # An on-policy algorithm keeps `original` only behind a VecNormalize, and an off-policy one always.
    # Even so, that VecNormalize may have scaled the rewards alone.
    in_doubt = not isinstance(model, OffPolicyAlgorithm)
    if seen is None:
        return in_doubt
    space = model.observation_space
    if not all(space.contains(row) for row in iterate(batch_space(space), seen)):
        return True
    if isinstance(truth, MarkovGame):
        return _far_from_emissions(truth, seen.reshape(len(seen), -1)[:16])
    horizon = None if truth is None else truth.discretize().horizon
    if env.transforms or horizon is None:
        return in_doubt
    steps = (seen["agent"] if isinstance(seen, dict) else seen)[:, 0] * horizon
    return not np.allclose(steps, np.rint(steps), atol=1e-3)


def _far_from_emissions(game: MarkovGame, seen: np.ndarray) -> bool:
    rng, each = np.random.default_rng(0), max(16, SAMPLES // (game.horizon + 1))

    def observations(h: int) -> np.ndarray:
        return game.observe(h, rng.integers(game.n_states, size=each), rng).reshape(each, -1)

    known, fresh = (np.vstack([observations(h) for h in range(game.horizon + 1)]) for _ in range(2))
    return bool(np.median(cdist(seen, known).min(axis=1)) > 1.5 * cdist(fresh, known).min(axis=1).max())
