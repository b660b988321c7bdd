"""Stable-Baselines3's PPO and A2C as responders. Their own `train` makes every update."""

import math

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer

from mf_agents.baselines.responder import Responder, UpdateSchedule, constant
from mf_agents.baselines.trajectories import Trajectories


class PolicyGradientResponder(Responder):
    greedy = False

    def options(self, action_space: spaces.Space) -> tuple[dict[str, object], dict[str, object]]:
        # `fit` sizes the rollout and the minibatches for each request.
        options: dict[str, object] = {"ent_coef": float(self.recipe.entropy), "n_steps": 2}
        spread: dict[str, object] = {"log_std_init": -1.0} if isinstance(action_space, spaces.Box) else {}
        if issubclass(self.recipe.algorithm, PPO):
            return options | {"batch_size": 2}, spread | self.adam(eps=1e-5)
        return options, spread

    def actor(self) -> list[torch.nn.Module]:
        return [*self.model.policy.mlp_extractor.policy_net, self.model.policy.action_net]

    def scores(self, features: torch.Tensor) -> torch.Tensor:
        distribution = self.model.policy.get_distribution(features).distribution
        return distribution.mean if isinstance(self.model.action_space, spaces.Box) else distribution.logits

    def fit(self, episodes: Trajectories, schedule: UpdateSchedule, rng: np.random.Generator) -> None:
        model, recipe, share = self.model, self.recipe, sum(schedule.rates) / 2
        model.rollout_buffer = self._rollout(episodes)
        if isinstance(model, PPO):
            minibatches = math.ceil(episodes.rewards.size / recipe.batch_size)
            model.batch_size = math.ceil(episodes.rewards.size / minibatches)
            model.n_epochs = math.ceil(recipe.updates / minibatches)
        for name in ("clip_range", "clip_range_vf"):
            if callable(decay := recipe.options.get(name)):
                setattr(model, name, constant(decay(share)))
        model.lr_schedule = constant(recipe.learning_rate * share)
        model.train()
        model.rollout_buffer = None

    def _rollout(self, episodes: Trajectories) -> RolloutBuffer:
        """SB3's rollout buffer, filled as if it had played the episodes side by side."""
        model, (n, horizon) = self.model, episodes.rewards.shape
        buffer = model.rollout_buffer_class(
            horizon,
            model.observation_space,
            model.action_space,
            device="cpu",
            gamma=model.gamma,
            gae_lambda=model.gae_lambda,
            n_envs=n,
            **model.rollout_buffer_kwargs,
        )
        inputs = episodes.inputs[:, :-1].swapaxes(0, 1).reshape(horizon * n, *episodes.inputs.shape[2:])
        features = self.memory.features.encode(np.arange(horizon).repeat(n), inputs)
        buffer.observations = features.reshape(buffer.observations.shape)
        buffer.actions[:] = episodes.actions.swapaxes(0, 1).reshape(buffer.actions.shape)
        buffer.rewards[:] = self.memory.moments.standardise(episodes.rewards).T
        buffer.episode_starts[0] = 1
        actions = torch.from_numpy(buffer.actions.reshape(horizon * n, *model.action_space.shape))
        model.policy.set_training_mode(False)
        with torch.no_grad():
            values, log_probabilities, _ = model.policy.evaluate_actions(torch.from_numpy(features), actions)
        buffer.values[:] = values.numpy().reshape(horizon, n)
        buffer.log_probs[:] = log_probabilities.numpy().reshape(horizon, n)
        buffer.pos, buffer.full = horizon, True
        buffer.compute_returns_and_advantage(last_values=torch.zeros(n), dones=np.ones(n, dtype=bool))
        return buffer
