"""Gradient descent on decoders, with torch. All chance comes from the learner's own generator."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from mf_agents.markov_games.decoders import Network, TrainedModule
from mf_agents.markov_games.representation.linear_algebra import Array, Axes
from mf_agents.markov_games.representation.regression import Samples

Layer = tuple[Array, Array]


def tensor(array: Array, device: str) -> Tensor:
    return torch.tensor(array, dtype=torch.float32, device=device)


def random_layers(sizes: Sequence[int], rng: np.random.Generator) -> list[Layer]:
    """Layers drawn as torch.nn.Linear draws them."""
    return [
        (rng.uniform(-1, 1, (inputs, outputs)) / inputs**0.5, rng.uniform(-1, 1, outputs) / inputs**0.5)
        for inputs, outputs in itertools.pairwise(sizes)
    ]


class Trainable(Protocol):
    """A decoder in training, bound to its samples."""

    parameters: list[Tensor]

    def __call__(self, rows: Tensor) -> Tensor:
        """The logits (*rows.shape, Z) of these samples."""

    def network(self) -> Network:
        """What it has become."""


class Perceptron:
    """Layers on `inputs` as `axes` whiten them."""

    def __init__(
        self,
        inputs: Array,
        axes: Axes,
        layers: Sequence[Layer],
        device: str,
        activation: Callable[[Tensor], Tensor] = torch.relu,
    ) -> None:
        self._inputs, self._axes, self._activation = tensor(axes.whiten(inputs), device), axes, activation
        self.parameters = [tensor(array, device).requires_grad_() for layer in layers for array in layer]

    def __call__(self, rows: Tensor) -> Tensor:
        values = self._inputs.index_select(0, rows.ravel())
        for start in range(0, len(self.parameters), 2):
            weights, bias = self.parameters[start : start + 2]
            values = torch.addmm(bias, self._activation(values) if start else values, weights)
        return values.unflatten(0, rows.shape)

    def network(self) -> Network:
        arrays = [parameter.numpy(force=True).copy() for parameter in self.parameters]
        arrays[0] = self._axes.matrix @ arrays[0]
        return Network(self._axes.mean, tuple(zip(arrays[::2], arrays[1::2], strict=True)))


def layers_on(axes: Axes, network: Network) -> list[Layer]:
    """A network's layers, rewritten for the inputs that `axes` whiten."""
    weights, bias = network.layers[0]
    first = (axes.matrix * axes.deviations**2).T @ weights, bias + (axes.mean - network.shift) @ weights
    return [first, *network.layers[1:]]


class UserModule:
    """A copy of the user's module, on observations as the env gives them."""

    def __init__(self, inputs: Array, start: TrainedModule, n_latent: int) -> None:
        self._start, self._module, self._n_latent = start, start.build().train(), n_latent
        self._inputs = tensor(inputs.reshape(-1, *start.shape), start.device)
        self.parameters: list[Tensor] = [part for part in self._module.parameters() if part.requires_grad]

    def __call__(self, rows: Tensor) -> Tensor:
        return self._module(self._inputs.index_select(0, rows.ravel())).unflatten(0, rows.shape)

    def network(self) -> Network:
        trained = module_of(self._start.decoder, self._module, self._start.shape, self._start.device)
        zeros = np.zeros(self._n_latent, dtype=np.float32)
        return Network(zeros, ((np.eye(self._n_latent, dtype=np.float32), zeros),), trained)


def module_of(
    template: torch.nn.Module, source: torch.nn.Module, shape: tuple[int, ...], device: str
) -> TrainedModule:
    """The template with a snapshot of the weights of `source`."""
    weights = {name: value.numpy(force=True).copy() for name, value in source.state_dict().items()}
    return TrainedModule(template, weights, shape, device)


class Batches:
    """Minibatches (G, m) with m training rows of each group, so that a regression per group is one bmm."""

    def __init__(self, samples: Samples, size: int, rng: np.random.Generator, device: str) -> None:
        rows = np.flatnonzero(~samples.held_out)
        self._order, self._rng, self.device = (
            rows[np.argsort(samples.groups[rows], kind="stable")],
            rng,
            device,
        )
        self._sizes = samples.training_sizes[samples.training_sizes > 0, None]
        self._starts = self._sizes.cumsum(axis=0) - self._sizes
        self._width = int(min(max(2, size // len(self._sizes)), 2 * self._sizes.max()))
        # The weight of one row in a mean over the data, with shape (G, 1, 1).
        self.weights = tensor(self._sizes[:, None] / (len(self._order) * self._width), device)

    def draw(self) -> Tensor:
        offsets = (self._rng.random((len(self._sizes), self._width)) * self._sizes).astype(np.int64)
        return torch.from_numpy(self._order[self._starts + offsets]).to(self.device)


def minimise(
    loss: Callable[[Tensor], Tensor], parameters: list[Tensor], batches: Batches, rates: Array
) -> None:
    """One step of Adam for each learning rate. The functional form spares torch.optim's slow import."""
    means, squares = ([torch.zeros_like(parameter) for parameter in parameters] for _ in range(2))
    counts = [torch.zeros(()) for _ in parameters]
    for rate in rates.tolist():
        with torch.enable_grad():
            gradients = torch.autograd.grad(loss(batches.draw()), parameters, materialize_grads=True)
        with torch.no_grad():
            adam(
                parameters,
                list(gradients),
                means,
                squares,
                [],
                counts,
                foreach=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.99,
                lr=rate,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise FloatingPointError("training the decoder gave NaN or infinity; lower learning_rate")


@contextmanager
def private_torch_generator(rng: np.random.Generator, device: str) -> Iterator[None]:
    """Seed what the user's module draws, such as dropout, and leave torch's generators as they were."""
    where = torch.device(device)
    on_cpu = where.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [where], device_type="cuda" if on_cpu else where.type):
        seeded = torch.Generator(where).manual_seed(int(rng.integers(2**63))).get_state()
        if on_cpu:
            torch.set_rng_state(seeded)
        else:
            torch.get_device_module(where).set_rng_state(seeded, where)
        yield
