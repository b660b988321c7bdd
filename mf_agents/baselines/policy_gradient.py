"""SB3's PPO and A2C as responders."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO

from mf_agents.baselines.experience import Experience
from mf_agents.baselines.responder import Lesson, Responder, Training


class PolicyGradientResponder(Responder):
    greedy = False

    def _options(self) -> dict[str, Any]:
        options = {"ent_coef": float(self.recipe.entropy), "n_steps": 2}
        # `_fit` sizes the rollout and the minibatches for each request.
        return options | {"batch_size": 2} if issubclass(self.recipe.algorithm, PPO) else options

    def _policy_options(self, action_space: spaces.Space[Any]) -> dict[str, Any]:
        options: dict[str, Any] = {"log_std_init": -1.0} if isinstance(action_space, spaces.Box) else {}
        return options | self._adam(eps=1e-5) if issubclass(self.recipe.algorithm, PPO) else options

    def _actor(self) -> list[torch.nn.Module]:
        return [*self.model.policy.mlp_extractor.policy_net, self.model.policy.action_net]

    def _is_output(self, scores: torch.Tensor, features: torch.Tensor) -> bool:
        own = self.model.policy.get_distribution(features).distribution
        if isinstance(self.model.action_space, spaces.Box):
            return torch.allclose(scores, own.mean)
        return torch.allclose(scores.softmax(dim=1), own.probs)

    def _fit(
        self, training: Training, experience: Experience, lesson: Lesson, rng: np.random.Generator
    ) -> None:
        model, recipe = self.model, self.recipe
        model.rollout_buffer = self._rollout(training, experience)
        if isinstance(model, PPO):
            minibatches = math.ceil(experience.rewards.size / recipe.batch_size)
            model.batch_size = math.ceil(experience.rewards.size / minibatches)
            model.n_epochs = math.ceil(recipe.updates / minibatches)
        model._current_progress_remaining = (lesson.first_rate + lesson.last_rate) / 2
        model.train()
        model.rollout_buffer = None

    def _rollout(self, training: Training, experience: Experience) -> Any:
        """SB3's rollout buffer, filled as if it had played the episodes side by side."""
        model, (n, horizon) = self.model, experience.rewards.shape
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
        inputs = experience.inputs[:, :-1].swapaxes(0, 1).reshape(horizon * n, *experience.inputs.shape[2:])
        features = training.features.encode(np.arange(horizon).repeat(n), inputs)
        buffer.observations = features.reshape(buffer.observations.shape)
        buffer.actions[:] = experience.actions.swapaxes(0, 1).reshape(buffer.actions.shape)
        buffer.rewards[:] = training.units.standardise(experience.rewards).T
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
