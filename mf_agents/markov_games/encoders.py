"""Encoders: from observations (n, D) to the features (n, E) on which a decoder is affine."""

from dataclasses import dataclass

import numpy as np

from mf_agents.core.networks import perceptron
from mf_agents.core.torch_modules import TrainedModule
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_envs.storage import Storable

Layer = tuple[Array, Array]


@dataclass(frozen=True, eq=False)
class HiddenLayers(Storable, tag="gerl-hidden-layers"):
    """Affine layers, each followed by ReLU."""

    layers: tuple[Layer, ...]

    def __call__(self, inputs: Array) -> Array:
        return np.maximum(perceptron(inputs, self.layers), 0)


# Stages that are applied in order. With none, the features are the observation itself.
Encoder = tuple[HiddenLayers | TrainedModule, ...]


def encode(encoder: Encoder, observations: Array) -> Array:
    for stage in encoder:
        observations = stage(observations)
    return observations


@dataclass(frozen=True, eq=False)
class Network(Storable, tag="gerl-network"):
    """An encoder, then an affine map to one logit for each latent state."""

    encoder: Encoder
    weights: Array
    bias: Array

    @property
    def is_linear(self) -> bool:
        return not self.encoder

    def __call__(self, observations: Array) -> Array:
        return encode(self.encoder, observations) @ self.weights + self.bias
