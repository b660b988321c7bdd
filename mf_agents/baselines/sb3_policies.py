"""SB3 policies that read the action mask from their input, so that any algorithm's `train` respects it.

An input is a node's features, an encoded state or observation, and a penalty for each action.
"""

import copy
import math

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import Tensor, nn

from mf_agents.baselines.features import Features
from mf_agents.core.networks import Reals
from mf_agents.core.torch_modules import convolutional
from mf_envs.checks import Ints, Mask

# Added to the score of an action that is not allowed. It is finite, so that 0 × log 0 needs no care.
PENALTY = np.float32(-1e9)


def input_width(features: Features, n_masked: int) -> int:
    return features.nodes.shape[1] + math.prod(features.shape) + n_masked


def encode(features: Features, nodes: Ints, inputs: np.ndarray, masks: Mask) -> Reals:
    """What a policy is shown of n steps."""
    rows = np.zeros((len(nodes), input_width(features, masks.shape[1])), dtype=np.float32)
    first, stop = features.nodes.shape[1], rows.shape[1] - masks.shape[1]
    rows[:, :first] = features.nodes.take(nodes, axis=0)
    features.encode(inputs, rows[:, first:stop])
    if not masks.all():
        rows[:, stop:] = PENALTY * ~masks
    return rows


class Unmasked(BaseFeaturesExtractor):
    """An input without its penalties. The observation passes through a copy of `decoder`, if there is one."""

    def __init__(
        self, space: spaces.Box, start: int, shape: tuple[int, ...], decoder: str | nn.Module | None
    ) -> None:
        if decoder is not None:
            decoder = (
                convolutional(shape) if isinstance(decoder, str) else copy.deepcopy(decoder).cpu().float()
            )
        width = math.prod(shape) if decoder is None else _output_width(decoder, shape)
        super().__init__(space, start + width)
        self.start, self.stop, self.shape, self.decoder = start, start + math.prod(shape), shape, decoder

    def forward(self, inputs: Tensor) -> Tensor:
        if self.decoder is None:
            return inputs[:, : self.stop]
        decoded = self.decoder(inputs[:, self.start : self.stop].reshape(-1, *self.shape))
        return torch.cat([inputs[:, : self.start], decoded], dim=1)


def _output_width(decoder: nn.Module, shape: tuple[int, ...]) -> int:
    wanted = f"decoder must map observations (n, {', '.join(map(str, shape))}) to features (n, d)"
    try:
        output = decoder.eval()(torch.zeros(2, *shape))
    except RuntimeError as error:
        raise ValueError(f"{wanted}: {error}") from error
    if output.ndim != 2:
        raise ValueError(f"{wanted}, but it gave {tuple(output.shape)} for n = 2")
    return output.shape[1]


class MaskedQNetwork(QNetwork):
    def forward(self, obs: Tensor) -> Tensor:  # type: ignore[override]
        return self.q_net(self.features_extractor(obs)) + obs[:, -self.action_space.n :]


class MaskedDQNPolicy(DQNPolicy):
    def make_q_net(self) -> QNetwork:
        extractor = self.make_features_extractor()
        arguments = self.net_args | {"features_extractor": extractor, "features_dim": extractor.features_dim}
        return MaskedQNetwork(**arguments)  # type: ignore[arg-type]


class MaskedActorCriticPolicy(ActorCriticPolicy):
    def get_distribution(self, obs: Tensor) -> Distribution:  # type: ignore[override]
        return self._distribution_and_values(obs)[0]

    def evaluate_actions(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:  # type: ignore[override]
        distribution, values = self._distribution_and_values(obs)
        return values, distribution.log_prob(actions), distribution.entropy()

    def _distribution_and_values(self, obs: Tensor) -> tuple[Distribution, Tensor]:
        actor, critic = self.mlp_extractor(self.features_extractor(obs))
        logits = self.action_net(actor)
        return self.action_dist.proba_distribution(logits + obs[:, -logits.shape[1] :]), self.value_net(
            critic
        )
