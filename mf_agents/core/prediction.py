"""Acting on observations with Stable-Baselines3's `predict` signature."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_agents.core.specs import GameSpec, MeanFieldSpec, Spec
from mf_envs import checks


@dataclass(frozen=True)
class Seat:
    """One player of an agent that plays them all, for a one-seat env."""

    predict_jointly: Callable[..., tuple[Any, Any]]
    player: int

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[Any, Any]:
        actions, state = self.predict_jointly(observation, state, episode_start)
        return actions.T[self.player], state


def predict(
    spec: Spec, policy: Any, observation: Any, state: Any, episode_start: Any, rng: np.random.Generator
) -> tuple[Any, Any]:
    if isinstance(spec, GameSpec):
        return _in_game(spec, policy, observation, state, episode_start, rng)
    return _in_mean_field(spec, policy, observation, rng), None


def _in_mean_field(spec: MeanFieldSpec, policy: Any, observation: Any, rng: np.random.Generator) -> Any:
    if isinstance(observation, dict):
        observation = observation["agent"]
    if spec.mode == "control":
        batch, single = _as_batch(observation, (1 + spec.n_states,))
        steps = _deciding(np.rint(batch[:, 0] * spec.horizon).astype(int), spec.horizon)
        actions = policy.table[steps].reshape(len(batch), -1).astype(np.float32)
    else:
        batch, single = _as_batch(observation, spec.observer.space.shape)
        steps, states = spec.observer.decode(batch)
        actions = _act(policy, _deciding(steps, spec.horizon), spec.observer.cells(states), rng)
    return actions[0] if single else actions


def _in_game(
    spec: GameSpec, policy: Any, observation: Any, state: Any, episode_start: Any, rng: np.random.Generator
) -> tuple[Any, Any]:
    if isinstance(observation, dict):
        observation = next(iter(observation.values()))  # a PettingZoo env gives all players the same one
    batch, single = _as_batch(observation, spec.observation_space.shape)
    starts = np.broadcast_to(np.asarray(False if episode_start is None else episode_start, bool), len(batch))
    if state is None and not starts.all():
        raise ValueError(
            "a rich observation does not show the step: pass episode_start=True on an episode's "
            "first call, and after that the state that the previous call returned"
        )
    carried = 0 if state is None else np.reshape(state[0], len(batch))
    steps = np.where(starts, 0, carried)
    if steps.max() > spec.horizon:
        raise ValueError("state has run past the horizon: pass episode_start=True when an episode begins")
    actions = _act(policy, _deciding(steps, spec.horizon), batch.reshape(len(batch), -1), rng)
    actions = actions.reshape(len(batch), -1)
    if spec.seat is not None:
        actions = actions[:, spec.seat]
    return actions[0] if single else actions, (steps + 1,)


def _deciding(steps: Any, horizon: int) -> Any:
    """The step whose rule applies. A vector env wants an action after the last step too, to ignore."""
    return np.minimum(checks.indices("step", steps, horizon + 1), horizon - 1)


def _as_batch(observation: Any, shape: Any) -> tuple[Any, bool]:
    array = np.asarray(observation)
    if shape not in (array.shape, array.shape[1:]):
        raise ValueError(f"an observation must have shape {shape}, or be a batch of those; got {array.shape}")
    return (array[None], True) if array.shape == shape else (array, False)


def _act(policy: Any, steps: Any, inputs: Any, rng: np.random.Generator) -> Any:
    if (steps == steps[0]).all():
        return policy.act(int(steps[0]), inputs, rng)
    by_step = np.concatenate([policy.act(int(h), inputs[steps == h], rng) for h in np.unique(steps)])
    actions = np.empty_like(by_step)
    actions[np.argsort(steps, kind="stable")] = by_step
    return actions
