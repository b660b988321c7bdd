"""Stable-Baselines3's SAC (Haarnoja et al., 2018) as a responder. Its own `train` makes every update."""

import math

import numpy as np
import torch

from mf_agents.baselines.deep.dqn import replay_with
from mf_agents.baselines.deep.responder import Keywords, Responder, Unmasked, UpdateSchedule, constant
from mf_agents.baselines.episodes import Trajectories

STEPS_AT_ONE_RATE = 8


class SACResponder(Responder):
    greedy = False

    def options(self) -> tuple[Keywords, Keywords]:
        recipe = self.recipe
        options = {"policy": "MlpPolicy", "buffer_size": 1, "batch_size": int(recipe.batch_size)}
        policy_options = {"activation_fn": recipe.activation, **self.adam()}
        return options | {"ent_coef": float(recipe.entropy)}, policy_options

    def extractor(self) -> Unmasked:
        return self.model.actor.features_extractor

    def actor(self) -> list[torch.nn.Module]:
        return [*self.model.actor.latent_pi, self.model.actor.mu]

    def log_spread(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.model.actor.log_std.weight, self.model.actor.log_std.bias

    def scores(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model.actor.get_action_dist_params(inputs)[0]

    def fit(self, episodes: Trajectories, schedule: UpdateSchedule, rng: np.random.Generator) -> None:
        model, recipe = self.model, self.recipe
        model.replay_buffer = replay_with(self.memory, episodes, schedule, model.gamma, rng)
        # A high temperature steadies the first responses, but would bias the last ones to the box's middle.
        steps_seen = self.memory.moments.episodes * episodes.rewards.shape[1]
        model.ent_coef_tensor = torch.tensor(recipe.entropy / math.sqrt(1 + steps_seen / recipe.cooling))
        updates = max(recipe.updates, math.ceil(episodes.played.sum() / recipe.batch_size))
        for done in range(0, updates, STEPS_AT_ONE_RATE):
            steps = min(STEPS_AT_ONE_RATE, updates - done)
            share = np.interp(done + steps / 2, (0, updates), schedule.rates)
            model.lr_schedule = constant(recipe.learning_rate * share)
            model.train(gradient_steps=steps, batch_size=recipe.batch_size)
