"""From observations to features ψ(o), and to the finitely many cells that counts are kept over."""

import math
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mf_agents.core.tools.networks import perceptron
from mf_agents.core.tools.process import one_thread
from mf_agents.core.tools.torch_modules import TrainedModule
from mf_agents.markov_games.representation.linear_algebra import Array, k_means, nearest, one_hot
from mf_agents.planning.games.observations import ObservationTable
from mf_envs.checks import Floats, Ints
from mf_envs.markov_games.emissions import observation_batch
from mf_envs.numerics import simplex
from mf_envs.numerics.compiling import compiled
from mf_envs.storage import Storable

# Encoders: from observations (n, D) to the features (n, E) on which a decoder is affine.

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


# Decoders: from observations to features ψ(o), and to the finitely many cells that planning uses.

AGREEMENT = 0.98
NET_SAMPLES = 2**13


class StepDecoder(Storable, ABC):
    """Except in a `SoftDecoder`, a cell is a latent state and the features are one-hot."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, ...]:
        """The number of cells of each factor of the state."""

    @abstractmethod
    def cells(self, observations: Array) -> Ints:
        """The cell of each of the observations (n, D)."""

    @property
    def n_cells(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_linear(self) -> bool:
        return not isinstance(self, (BlockDecoder, SoftDecoder)) or self.network.is_linear

    @property
    def cell_features(self) -> Floats | None:
        """Each cell's ψ, (C, Z), unless it is one-hot."""
        return None

    def features(self, observations: Array) -> Array:
        return one_hot(self.cells(observations), self.n_cells)

    def sparse_features(self, observations: Array) -> Array:
        """The features, or just the cells (n,) where they are one-hot."""
        return self.cells(observations) if self.cell_features is None else self.features(observations)

    def renamed_as(self, other: "StepDecoder", observations: Array) -> "StepDecoder | None":
        """This decoder with the other's names for its cells, if the two all but agree on every cell."""
        return self if self.n_cells == other.n_cells == 1 else None


@dataclass(frozen=True, eq=False)
class BlindDecoder(StepDecoder, tag="gerl-blind-decoder"):
    """One cell for everything: the decoder before any evidence of a second state."""

    sizes = (1,)

    def cells(self, observations: Array) -> Ints:
        return np.zeros(len(observations), dtype=np.int64)


@dataclass(frozen=True, eq=False)
class TableDecoder(StepDecoder, tag="gerl-table-decoder"):
    """Each distinct observation is a state."""

    table: ObservationTable
    step: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.table.n_cells,)

    def cells(self, observations: Array) -> Ints:
        return self.table.decode(self.step, observations)


@dataclass(frozen=True, eq=False)
class BlockDecoder(StepDecoder, tag="gerl-block-decoder"):
    """The state is the network's largest output."""

    network: Network

    @property
    def sizes(self) -> tuple[int, ...]:
        return (len(self.network.bias),)

    def cells(self, observations: Array) -> Ints:
        return self.network(observations).argmax(axis=1)

    def renamed_as(self, other: StepDecoder, observations: Array) -> StepDecoder | None:
        size = self.n_cells
        if not isinstance(other, BlockDecoder) or other.n_cells != size:
            return None
        pairs = other.cells(observations) * size + self.cells(observations)
        confusion = np.bincount(pairs, minlength=size * size).reshape(size, size)
        order = confusion.argmax(axis=1)
        totals = np.maximum(confusion.sum(axis=1), confusion.sum(axis=0)[order])
        if (confusion.max(axis=1) <= AGREEMENT * totals).any():
            return None
        network = self.network
        return BlockDecoder(Network(network.encoder, network.weights[:, order], network.bias[order]))


@dataclass(frozen=True, eq=False)
class SoftDecoder(StepDecoder, tag="gerl-soft-decoder"):
    """ψ is the softmax of the network's output. `centres` (C, Z) is a net over ψ, the paper's 𝒩_h."""

    network: Network
    centres: Array

    @classmethod
    def of(cls, network: Network, features: Array, net_size: int, rng: np.random.Generator) -> "SoftDecoder":
        """The network with a net of at most `net_size` k-means centres over the features that it gives."""
        centres = k_means(np.ascontiguousarray(features[:NET_SAMPLES]), net_size, rng).astype(np.float64)
        return cls(network, simplex.normalise(centres))

    @property
    def cell_features(self) -> Floats:
        return self.centres

    @property
    def sizes(self) -> tuple[int, ...]:
        return (len(self.centres),)

    def features(self, observations: Array) -> Array:
        return simplex.softmax(np.asfortranarray(self.network(observations)))

    def cells(self, observations: Array) -> Ints:
        return nearest(self.features(observations), self.centres)


@dataclass(frozen=True, eq=False)
class ProductDecoder(StepDecoder, tag="gerl-product-decoder"):
    """One decoder for each of the equally long parts of an observation."""

    parts: tuple[StepDecoder, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(part.n_cells for part in self.parts)

    def cells(self, observations: Array) -> Ints:
        blocks = np.hsplit(observations, len(self.parts))
        local = [part.cells(block) for part, block in zip(self.parts, blocks, strict=True)]
        return np.ravel_multi_index(local, self.sizes)

    def renamed_as(self, other: StepDecoder, observations: Array) -> StepDecoder | None:
        assert isinstance(other, ProductDecoder)
        triples = zip(self.parts, other.parts, np.hsplit(observations, len(self.parts)), strict=True)
        renamed = [part.renamed_as(old, block) for part, old, block in triples]
        parts = tuple(part for part in renamed if part is not None)
        return ProductDecoder(parts) if len(parts) == len(renamed) else None


@dataclass(frozen=True, eq=False)
class LearnedDecoder(Storable, tag="gerl-decoder"):
    """Every step's decoder, on observations as users give them. This is what a policy holds."""

    steps: tuple[StepDecoder, ...]
    n_features: int

    def decode(self, h: int, observations: ArrayLike) -> Ints:
        """The cells (n,) of a batch of observations at step h."""
        flat = self._flat(observations)
        # BLAS gives a small batch one thread anyway.
        with one_thread() if flat.size > 1024 else nullcontext():
            return self.steps[h].cells(flat)

    def __call__(self, h: int, observations: ArrayLike) -> Floats:
        """Their features ψ, (n, Z)."""
        with one_thread():
            features = self.steps[h].features(self._flat(observations))
        return simplex.normalise(features.astype(np.float64))

    def _flat(self, observations: ArrayLike) -> Array:
        # A column with a large offset needs the double precision that it came in.
        batch = np.asarray(observations)
        return observation_batch(batch, self.n_features, np.promote_types(batch.dtype, np.float32))
