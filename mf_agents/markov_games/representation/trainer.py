"""Builds the decoder that the settings ask for, and trains it on an objective."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_agents.markov_games.decoders import Network
from mf_agents.markov_games.representation import training
from mf_agents.markov_games.representation.linear_algebra import Array, Axes
from mf_agents.markov_games.representation.objectives import ObjectiveType, softmax
from mf_agents.markov_games.representation.regression import Samples
from mf_agents.markov_games.representation.training import Batches, Layer, Perceptron, Trainable, UserModule
from mf_agents.markov_games.settings import GerlSettings
from mf_envs.checks import Ints

LINEAR_STEPS, NETWORK_STEPS, IMITATION_STEPS, LITERAL_STEPS = 40, 600, 100, 256
# A linear decoder on whitened inputs tolerates this multiple of the learning rate.
LINEAR_SPEED = 10
# With fewer samples for each entry of φ, the inner regression fits any decoder.
SAMPLES_PER_FEATURE = 3


@dataclass(frozen=True, eq=False)
class Trainer:
    """`shape` is that of an observation. `net_size` is the most cells of a soft decoder, if one may be."""

    settings: GerlSettings
    objective: ObjectiveType
    n_latent: int
    shape: tuple[int, ...]
    net_size: int | None

    def __post_init__(self) -> None:
        if self.kind != "module":
            return
        try:
            with training.private_torch_generator(np.random.default_rng(0), self.settings.device):
                shape = self._untrained_module()(np.zeros((2, *self.shape))).shape
        except RuntimeError as error:
            raise ValueError(
                f"decoder= fails on a batch of observations of shape {self.shape}: {error}"
            ) from error
        if shape != (2, self.n_latent):
            raise ValueError(
                f"decoder= must give n_latent = {self.n_latent} logits, but gave shape {shape[1:]}"
            )
        assert isinstance(self.settings.decoder, torch.nn.Module)
        if not any(parameter.requires_grad for parameter in self.settings.decoder.parameters()):
            raise ValueError("decoder= has no parameter to train")

    @property
    def kind(self) -> str:
        return self.settings.decoder if isinstance(self.settings.decoder, str) else "module"

    def lacks_samples(self, samples: Samples) -> bool:
        return len(samples.inputs) < SAMPLES_PER_FEATURE * self.n_latent * samples.n_groups

    def batches(self, samples: Samples, rng: np.random.Generator) -> Batches:
        size = self.settings.batch_size or 512
        if not (self.settings.batch_size or self.settings.literal):
            size = max(1024, SAMPLES_PER_FEATURE * self.n_latent * samples.n_groups)
        return Batches(samples, size, rng, self.settings.device)

    def build(
        self, inputs: Array, axes: Axes, start: Network | None, linear: bool, rng: np.random.Generator
    ) -> Trainable:
        """A decoder that continues from `start` if that has the same form, and is new otherwise."""
        if self.kind == "module":
            module = start.module if start is not None and start.module else self._untrained_module()
            return UserModule(inputs, module, self.n_latent)
        sizes = [len(axes.deviations), *(() if linear else self.settings.hidden), self.n_latent]
        layers = training.random_layers(sizes, rng)
        if start is not None and len(start.layers) == len(layers):
            kept = training.layers_on(axes, start)
            # A last layer that was rounded to blocks is too steep to pass gradients.
            layers = kept if self.settings.literal else [*kept[:-1], layers[-1]]
        return Perceptron(inputs, axes, layers, self.settings.device)

    def train_linear(
        self, samples: Samples, axes: Axes, layers: list[Layer], rng: np.random.Generator
    ) -> Network:
        decoder = Perceptron(samples.inputs, axes, layers, self.settings.device)
        rates = LINEAR_SPEED * self._falling(self.settings.gradient_steps or LINEAR_STEPS)
        return self.train(decoder, samples, rates, rng)

    def train_network(
        self,
        samples: Samples,
        axes: Axes,
        start: Network | None,
        teacher: Ints | None,
        rng: np.random.Generator,
    ) -> Network:
        """Train the MLP or the user's module, after it has imitated the labels `teacher`, if any."""
        # Few samples get few steps, so that the network does not learn their noise.
        steps = int(np.clip(len(samples.inputs) // 40, LINEAR_STEPS, NETWORK_STEPS))
        with training.private_torch_generator(rng, self.settings.device):
            decoder = self.build(samples.inputs, axes, start, False, rng)
            if teacher is not None:
                labels, steps = torch.tensor(teacher, device=self.settings.device), LINEAR_STEPS

                def surprise(rows: Tensor) -> Tensor:
                    return torch.nn.functional.cross_entropy(decoder(rows).mT, labels[rows])

                rates = self._falling(IMITATION_STEPS)
                training.minimise(surprise, decoder.parameters, self.batches(samples, rng), rates)
            return self.train(decoder, samples, self._falling(self.settings.gradient_steps or steps), rng)

    def train(self, decoder: Trainable, samples: Samples, rates: Array, rng: np.random.Generator) -> Network:
        batches = self.batches(samples, rng)
        start = softmax(torch.from_numpy(decoder.network()(samples.inputs))).numpy()
        objective = self.objective(samples, batches, start, rng)
        parameters = decoder.parameters + objective.parameters
        training.minimise(lambda rows: objective(softmax(decoder(rows)), rows), parameters, batches, rates)
        return decoder.network()

    def _falling(self, steps: int) -> Array:
        return self.settings.learning_rate * np.minimum(1, np.linspace(2, 0, steps, endpoint=False))

    def _untrained_module(self) -> training.TrainedModule:
        template = self.settings.decoder
        assert isinstance(template, torch.nn.Module)
        return training.module_of(template, template, self.shape, self.settings.device)
