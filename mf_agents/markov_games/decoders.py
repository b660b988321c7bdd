"""Decoders: from observations to features ψ(o), and to the finitely many cells that planning uses."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from mf_agents.core.torch_settings import plain_torch
from mf_agents.markov_games.representation.linear_algebra import Array, nearest, one_hot
from mf_envs import simplex
from mf_envs.checks import Ints
from mf_envs.storage import Storable

AGREEMENT = 0.98


@dataclass(frozen=True, eq=False)
class TrainedModule(Storable):
    """The user's module, kept untouched in `decoder`, and the weights learned for a copy of it."""

    decoder: torch.nn.Module
    weights: dict[str, Array]
    shape: tuple[int, ...]
    device: str

    def build(self) -> torch.nn.Module:
        module = copy.deepcopy(self.decoder).to(self.device, torch.float32)
        module.load_state_dict({name: torch.tensor(array) for name, array in self.weights.items()})
        return module

    @cached_property
    def _module(self) -> torch.nn.Module:
        return self.build().eval()

    def __call__(self, observations: Array) -> Array:
        inputs = torch.tensor(observations.reshape(-1, *self.shape), dtype=torch.float32)
        with plain_torch(), torch.no_grad():
            return torch.cat(
                [self._module(part.to(self.device)).cpu() for part in inputs.split(4096)]
            ).numpy()


@dataclass(frozen=True, eq=False)
class Network(Storable):
    """Affine layers with ReLU between them, on the observation or on the output of the user's module."""

    shift: Array
    layers: tuple[tuple[Array, Array], ...]
    module: TrainedModule | None = None

    @property
    def is_linear(self) -> bool:
        return self.module is None and len(self.layers) == 1

    @property
    def n_outputs(self) -> int:
        return len(self.layers[-1][1])

    def embed(self, observations: Array) -> Array:
        """The input of the last layer."""
        values = (observations if self.module is None else self.module(observations)) - self.shift
        for weights, bias in self.layers[:-1]:
            values = np.maximum(values @ weights + bias, 0)
        return values

    def __call__(self, observations: Array) -> Array:
        weights, bias = self.layers[-1]
        return self.embed(observations) @ weights + bias

    def with_head(self, weights: Array, bias: Array) -> "Network":
        return Network(self.shift, (*self.layers[:-1], (weights, bias)), self.module)


class Decoder(Storable, ABC):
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

    def features(self, observations: Array) -> Array:
        return one_hot(self.cells(observations), self.n_cells)

    def renamed_as(self, other: "Decoder", observations: Array) -> "Decoder | None":
        """This decoder with the other's names for its cells, if the two all but agree on every cell."""
        return self if self.n_cells == other.n_cells == 1 else None


@dataclass(frozen=True, eq=False)
class BlindDecoder(Decoder):
    """One cell for everything: the decoder before any evidence of a second state."""

    sizes = (1,)

    def cells(self, observations: Array) -> Ints:
        return np.zeros(len(observations), dtype=np.int64)


@dataclass(frozen=True, eq=False)
class BlockDecoder(Decoder):
    """The state is the network's largest output."""

    network: Network

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.network.n_outputs,)

    def cells(self, observations: Array) -> Ints:
        return self.network(observations).argmax(axis=1)

    def renamed_as(self, other: Decoder, observations: Array) -> Decoder | None:
        size = self.n_cells
        if not isinstance(other, BlockDecoder) or other.n_cells != size:
            return None
        pairs = other.cells(observations) * size + self.cells(observations)
        confusion = np.bincount(pairs, minlength=size * size).reshape(size, size)
        order = confusion.argmax(axis=1)
        totals = np.maximum(confusion.sum(axis=1), confusion.sum(axis=0)[order])
        if (confusion.max(axis=1) <= AGREEMENT * totals).any():
            return None
        weights, bias = self.network.layers[-1]
        return BlockDecoder(self.network.with_head(weights[:, order], bias[order]))


@dataclass(frozen=True, eq=False)
class SoftDecoder(Decoder):
    """ψ is the softmax of the network's output. `centres` (C, Z) is a net over ψ, the paper's 𝒩_h."""

    network: Network
    centres: Array

    @property
    def sizes(self) -> tuple[int, ...]:
        return (len(self.centres),)

    def features(self, observations: Array) -> Array:
        return simplex.softmax(np.asfortranarray(self.network(observations)))

    def cells(self, observations: Array) -> Ints:
        return nearest(self.features(observations), self.centres)


@dataclass(frozen=True, eq=False)
class ProductDecoder(Decoder):
    """One decoder for each of the equally long parts of an observation."""

    parts: tuple[Decoder, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(part.n_cells for part in self.parts)

    def cells(self, observations: Array) -> Ints:
        blocks = np.hsplit(observations, len(self.parts))
        local = [part.cells(block) for part, block in zip(self.parts, blocks, strict=True)]
        return np.ravel_multi_index(local, self.sizes)

    def renamed_as(self, other: Decoder, observations: Array) -> Decoder | None:
        assert isinstance(other, ProductDecoder)
        triples = zip(self.parts, other.parts, np.hsplit(observations, len(self.parts)), strict=True)
        renamed = [part.renamed_as(old, block) for part, old, block in triples]
        parts = tuple(part for part in renamed if part is not None)
        return ProductDecoder(parts) if len(parts) == len(renamed) else None
