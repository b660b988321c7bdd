"""Stable-Baselines3's PPO and A2C as responders. Their own `train` makes every update."""

import math

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer

from mf_agents.baselines.deep.responder import (
    Keywords,
    MaskedActorCriticPolicy,
    Responder,
    Unmasked,
    UpdateSchedule,
    constant,
    encode,
)
from mf_agents.baselines.episodes import Trajectories


class PolicyGradientResponder(Responder):
    greedy = False

    def options(self) -> tuple[Keywords, Keywords]:
        # `fit` sizes the rollout and the minibatches for each request.
        entropy = float(self.recipe.entropy)
        options: Keywords = {"policy": MaskedActorCriticPolicy, "ent_coef": entropy, "n_steps": 2}
        policy_options: Keywords = {}
        if isinstance(self.action_space, spaces.Box):
            options["policy"], policy_options["log_std_init"] = "MlpPolicy", -1.0
        if issubclass(self.recipe.algorithm, PPO):
            return options | {"batch_size": 2}, policy_options | self.adam(eps=1e-5)
        return options, policy_options

    def extractor(self) -> Unmasked:
        return self.model.policy.features_extractor

    def actor(self) -> list[torch.nn.Module]:
        return [*self.model.policy.mlp_extractor.policy_net, self.model.policy.action_net]

    def log_spread(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        if not isinstance(self.action_space, spaces.Box):
            return None
        return torch.zeros_like(self.model.policy.action_net.weight), self.model.policy.log_std

    def scores(self, inputs: torch.Tensor) -> torch.Tensor:
        distribution = self.model.policy.get_distribution(inputs).distribution
        return distribution.mean if isinstance(self.action_space, spaces.Box) else distribution.logits

    def fit(self, episodes: Trajectories, schedule: UpdateSchedule, rng: np.random.Generator) -> None:
        model, recipe, share = self.model, self.recipe, sum(schedule.rates) / 2
        if episodes.played.sum() < 2:
            return  # advantages are standardised, which takes two steps
        model.rollout_buffer = self._rollout(episodes)
        if isinstance(model, PPO):
            steps = episodes.played.sum()
            minibatches = math.ceil(steps / recipe.batch_size)
            model.batch_size = math.ceil(steps / minibatches)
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
        shown: tuple[np.ndarray, ...] = episodes.nodes, episodes.inputs, episodes.masks
        rows = (each.swapaxes(0, 1).reshape(n * (horizon + 1), *each.shape[2:]) for each in shown)
        inputs, last = torch.from_numpy(encode(self.memory.features, *rows)).split([n * horizon, n])
        buffer = self._buffer(horizon, n)
        buffer.observations = inputs.numpy().reshape(buffer.observations.shape)
        buffer.actions[:] = episodes.actions.swapaxes(0, 1).reshape(buffer.actions.shape)
        buffer.rewards[:] = self.memory.moments.standardise(episodes, model.gamma).T
        buffer.episode_starts[0], buffer.episode_starts[1:] = 1, ~episodes.continues.T[:-1]
        actions = torch.from_numpy(buffer.actions.reshape(horizon * n, *model.action_space.shape))
        model.policy.set_training_mode(False)
        with torch.no_grad():
            values, log_probabilities, _ = model.policy.evaluate_actions(inputs, actions)
            last_values = model.policy.predict_values(last)
        buffer.values[:] = values.numpy().reshape(horizon, n)
        buffer.log_probs[:] = log_probabilities.numpy().reshape(horizon, n)
        buffer.compute_returns_and_advantage(last_values, dones=~episodes.continues[:, -1])
        if episodes.played.all():
            return buffer
        played = self._buffer(int(episodes.played.sum()), 1)
        for name in ("observations", "actions", "values", "log_probs", "advantages", "returns"):
            setattr(played, name, getattr(buffer, name)[episodes.played.T][:, None])
        return played

    def _buffer(self, steps: int, n_envs: int) -> RolloutBuffer:
        model = self.model
        buffer = model.rollout_buffer_class(
            steps,
            model.observation_space,
            model.action_space,
            device="cpu",
            gamma=model.gamma,
            gae_lambda=model.gae_lambda,
            n_envs=n_envs,
            **model.rollout_buffer_kwargs,
        )
        buffer.pos, buffer.full = steps, True
        return buffer
