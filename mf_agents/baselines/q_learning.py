"""SB3's DQN as a responder."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from mf_agents.baselines.experience import Experience
from mf_agents.baselines.responder import Lesson, Responder, Training

MAX_REPLAY_ENTRIES = 2**24

# DQN's Huber loss learns a median, not a mean, from errors above 1, and so ignores rare large rewards.
# Shrinking rewards and Q-values by this factor, and restoring the gradient, moves that bound out of reach.
SHRINK = 2.0**-12


def _shrunk(module: torch.nn.Module, inputs: Any, values: torch.Tensor) -> torch.Tensor:
    shrunk = values * SHRINK
    if shrunk.requires_grad:
        shrunk.register_hook(lambda gradient: gradient / SHRINK**2)
    return shrunk


class EpisodeReplay:
    """Stands in for SB3's replay buffer. It stores each observation once, and encodes on drawing."""

    def __init__(self, training: Training, episodes: Experience, rng: np.random.Generator) -> None:
        self._features, self._rng = training.features, rng
        self._horizon = episodes.rewards.shape[1]
        self._inputs = episodes.inputs.reshape(-1, *episodes.inputs.shape[2:])
        self._actions = episodes.actions.reshape(-1, 1)
        self._rewards = training.units.standardise(episodes.rewards).reshape(-1, 1) * np.float32(SHRINK)

    def size(self) -> int:
        return len(self._rewards)

    def sample(self, batch_size: int, env: Any = None) -> ReplayBufferSamples:
        drawn = self._rng.integers(self.size(), size=batch_size)
        episodes, steps = np.divmod(drawn, self._horizon)
        rows = drawn + episodes
        both = self._features.encode(
            np.concatenate([steps, steps + 1]), self._inputs.take(np.concatenate([rows, rows + 1]), axis=0)
        )
        ended = (steps == self._horizon - 1).astype(np.float32)[:, None]
        parts = both[:batch_size], self._actions[drawn], both[batch_size:], ended, self._rewards[drawn]
        return ReplayBufferSamples(*map(torch.from_numpy, parts))


class QResponder(Responder):
    greedy = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for network in (self.model.q_net, self.model.q_net_target):
            network.q_net.register_forward_hook(_shrunk)

    def _options(self) -> dict[str, Any]:
        # `_fit` calls `_on_step` whenever the target network is due.
        return {"buffer_size": 1, "target_update_interval": 1, "batch_size": int(self.recipe.batch_size)}

    def _policy_options(self, action_space: spaces.Space[Any]) -> dict[str, Any]:
        # Targets keep moving, and a plain ReLU that dies then leaves states merged for good.
        activation = torch.nn.ReLU if self.recipe.literal else torch.nn.LeakyReLU
        return {"activation_fn": activation, **self._adam()}

    def _actor(self) -> list[torch.nn.Module]:
        return list(self.model.q_net.q_net)

    def _is_output(self, scores: torch.Tensor, features: torch.Tensor) -> bool:
        return torch.allclose(scores, self.model.q_net(features))

    def _fit(
        self, training: Training, experience: Experience, lesson: Lesson, rng: np.random.Generator
    ) -> Experience:
        model, recipe = self.model, self.recipe
        kept = min(lesson.replay_episodes, MAX_REPLAY_ENTRIES // experience.inputs[0].size) - len(experience)
        older = [] if training.replay is None or kept <= 0 else [training.replay[-kept:]]
        episodes = Experience.join([*older, experience])
        model.replay_buffer = EpisodeReplay(training, episodes, rng)
        updates, done = max(recipe.updates, math.ceil(experience.rewards.size / recipe.batch_size)), 0
        while done < updates:
            due = recipe.target_interval - model._n_updates % recipe.target_interval
            steps = min(due, updates - done)
            position = (done + steps / 2) / updates
            model._current_progress_remaining = (
                1 - position
            ) * lesson.first_rate + position * lesson.last_rate
            counted = model._n_updates
            model.train(gradient_steps=steps, batch_size=recipe.batch_size)
            model._n_updates = counted + steps  # a subclass's `train` need not count
            if steps == due:
                model._on_step()
            done += steps
        model.replay_buffer = None
        return episodes
