"""Stable-Baselines3's DQN (Mnih et al., 2015) as a responder."""

import math

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update, update_learning_rate

from mf_agents.baselines.responder import Memory, Responder, UpdateSchedule, constant
from mf_agents.baselines.trajectories import Trajectories

MAX_REPLAY_ENTRIES = 2**24
MAX_STEPS_AT_ONCE = 8  # `train` draws the minibatches of all its gradient steps together


class SquaredErrorDQN(DQN):
    """DQN with the squared loss. Huber's learns a median from errors above 1, and so ignores rare prizes."""

    def targets(self, batch: ReplayBufferSamples) -> torch.Tensor:
        """r + γ max Q_target(s′, ·), as (n, 1)."""
        next_values = self.q_net_target(batch.next_observations).amax(dim=1, keepdim=True)
        return batch.rewards + (1 - batch.dones) * self.gamma * next_values

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        assert self.replay_buffer is not None
        self.policy.set_training_mode(True)
        optimizer, parameters = self.policy.optimizer, list(self.q_net.parameters())
        update_learning_rate(optimizer, self.lr_schedule(1))
        # The target network stands still meanwhile, so one pass gives every minibatch's targets.
        batch = self.replay_buffer.sample(gradient_steps * batch_size)
        with torch.no_grad():
            columns = batch.observations, batch.actions, self.targets(batch)
        for observations, actions, targets in zip(*(each.split(batch_size) for each in columns), strict=True):
            # Halved, it equals Huber's loss where that is quadratic.
            loss = torch.nn.functional.mse_loss(self.q_net(observations).gather(1, actions), targets) / 2
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
            optimizer.step()
        self.logger.record("train/loss", loss.item())


class EpisodeReplay:
    """Stands in for SB3's replay buffer. It stores each observation once, and encodes on drawing."""

    def __init__(self, memory: Memory, episodes: Trajectories, rng: np.random.Generator) -> None:
        self._features, self._rng = memory.features, rng
        self._horizon = episodes.rewards.shape[1]
        self._inputs = episodes.inputs.reshape(-1, *episodes.inputs.shape[2:])
        self._actions = episodes.actions.reshape(-1, 1)
        self._rewards = memory.moments.standardise(episodes.rewards).reshape(-1, 1)

    def size(self) -> int:
        return len(self._rewards)

    def sample(self, batch_size: int, env: None = None) -> ReplayBufferSamples:
        drawn = self._rng.integers(self.size(), size=batch_size)
        episodes, steps = np.divmod(drawn, self._horizon)
        rows = drawn + episodes
        both = self._features.encode(
            np.concatenate([steps, steps + 1]), self._inputs.take(np.concatenate([rows, rows + 1]), axis=0)
        )
        ended = (steps == self._horizon - 1).astype(np.float32)[:, None]
        parts = both[:batch_size], self._actions[drawn], both[batch_size:], ended, self._rewards[drawn]
        return ReplayBufferSamples(*map(torch.from_numpy, parts))


class DQNResponder(Responder):
    greedy = True
    base: type[DQN] = SquaredErrorDQN

    def algorithm(self) -> type:
        """A user's subclass comes first, so that its `super().train` is ours."""
        chosen = self.recipe.algorithm
        return self.base if issubclass(self.base, chosen) else type(chosen.__name__, (chosen, self.base), {})

    def options(self, action_space: spaces.Space) -> tuple[dict[str, object], dict[str, object]]:
        policy_options = {"activation_fn": self.recipe.activation, **self.adam()}
        return {"buffer_size": 1, "batch_size": int(self.recipe.batch_size)}, policy_options

    def actor(self) -> list[torch.nn.Module]:
        return list(self.model.q_net.q_net)

    def scores(self, features: torch.Tensor) -> torch.Tensor:
        return self.model.q_net(features)

    def fit(self, episodes: Trajectories, schedule: UpdateSchedule, rng: np.random.Generator) -> None:
        model, recipe, memory = self.model, self.recipe, self.memory
        kept = min(schedule.replay_episodes, MAX_REPLAY_ENTRIES // episodes.inputs[0].size) - len(episodes)
        older = [] if memory.replay is None or kept <= 0 else [memory.replay[-kept:]]
        memory.replay = Trajectories.join([*older, episodes])
        model.replay_buffer = EpisodeReplay(memory, memory.replay, rng)
        updates, done = max(recipe.updates, math.ceil(episodes.rewards.size / recipe.batch_size)), 0
        while done < updates:
            until_target = recipe.target_interval - memory.updates % recipe.target_interval
            steps = min(until_target, updates - done, MAX_STEPS_AT_ONCE)
            share = np.interp(done + steps / 2, (0, updates), schedule.rates)
            model.lr_schedule = constant(recipe.learning_rate * share)
            model.train(gradient_steps=steps, batch_size=recipe.batch_size)
            if steps == until_target:
                polyak_update(model.q_net.parameters(), model.q_net_target.parameters(), model.tau)
            memory.updates += steps
            done += steps
