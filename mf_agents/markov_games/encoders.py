"""Encoders: from observations (n, D) to the features (n, E) on which a decoder is affine."""

from dataclasses import dataclass

import numpy as np

from mf_agents.core.networks import perceptron
from mf_agents.core.torch_modules import TrainedModule
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_envs.checks import Floats, Ints
from mf_envs.compiling import compiled
from mf_envs.storage import Storable

Layer = tuple[Array, Array]


@dataclass(frozen=True, eq=False)
class Scaler(Storable, tag="gerl-scaler"):
    """Picks `columns`, and maps each x to squash((x − centre) · gain) − offset.

    The squash is the identity up to the column's bound, and beyond it rises towards twice the bound.
    """

    columns: Ints
    centres: Floats
    gains: Floats
    bounds: Floats
    offsets: Floats

    def __call__(self, observations: Array) -> Array:
        picked = observations if len(self.columns) == observations.shape[1] else observations[:, self.columns]
        return _scaled(np.ascontiguousarray(picked), self.centres, self.gains, self.bounds, self.offsets)

    def only(self, kept: Ints) -> "Scaler":
        """The scaler of some of its outputs."""
        return Scaler(*(array[kept] for array in vars(self).values()))


@compiled
def _scaled(values: Array, centres: Floats, gains: Floats, bounds: Floats, offsets: Floats) -> Array:
    scaled = np.empty(values.shape, dtype=np.float32)
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            value = (values[i, j] - centres[j]) * gains[j]
            if abs(value) > bounds[j]:
                value = np.copysign(bounds[j] * (2 - bounds[j] / abs(value)), value)
            scaled[i, j] = value - offsets[j]
    return scaled


@dataclass(frozen=True, eq=False)
class Quadratic(Storable, tag="gerl-quadratic"):
    """The components `inputs @ projection` with their products, and the `squared` columns with squares."""

    projection: Array
    squared: Ints

    @property
    def n_features(self) -> int:
        size = self.projection.shape[1]
        return size * (size + 3) // 2 + 2 * len(self.squared)

    def __call__(self, inputs: Array) -> Array:
        components, columns = (inputs @ self.projection).T.copy(), inputs.take(self.squared, axis=1).T
        products = (row * components[: i + 1] for i, row in enumerate(components))
        return np.vstack([components, *products, columns, np.square(columns)]).T


@dataclass(frozen=True, eq=False)
class HiddenLayers(Storable, tag="gerl-hidden-layers"):
    """Affine layers, each followed by ReLU."""

    layers: tuple[Layer, ...]

    def __call__(self, inputs: Array) -> Array:
        return np.maximum(perceptron(inputs, self.layers), 0)


# Stages that are applied in order. With none, the features are the observation itself.
Encoder = tuple[Scaler | Quadratic | HiddenLayers | TrainedModule, ...]


def is_trained(encoder: Encoder) -> bool:
    return any(isinstance(stage, (HiddenLayers, TrainedModule)) for stage in encoder)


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
        return all(isinstance(stage, Scaler) for stage in self.encoder)

    def __call__(self, observations: Array) -> Array:
        return encode(self.encoder, observations) @ self.weights + self.bias
