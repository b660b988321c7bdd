"""The representation updates as printed: Algorithm 3, and line 7 of Algorithm 1."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from mf_agents.markov_games.decoders import Network
from mf_agents.markov_games.representation import training
from mf_agents.markov_games.representation.linear_algebra import Array, Axes
from mf_agents.markov_games.representation.objectives import ridge_loss, softmax
from mf_agents.markov_games.representation.regression import Samples
from mf_agents.markov_games.representation.trainer import LITERAL_STEPS, Trainer
from mf_agents.markov_games.representation.training import Perceptron, Trainable
from mf_agents.markov_games.settings import ModelFreeSettings

RIDGE = 0.01


def maximum_likelihood(
    samples: Samples, start: Network | None, trainer: Trainer, rng: np.random.Generator
) -> Network:
    with training.private_torch_generator(rng, trainer.settings.device):
        return trainer.train(_decoder(samples, start, trainer, rng), samples, _rates(trainer), rng)


def min_max_min(
    samples: Samples, start: Network | None, trainer: Trainer, rng: np.random.Generator
) -> Network:
    """Algorithm 3. The discriminators read `samples.successors`; the rewards are further targets."""
    with training.private_torch_generator(rng, trainer.settings.device):
        game = _Adversaries(samples, trainer, rng)
        decoder = _decoder(samples, start, trainer, rng)
        targets = training.tensor(samples.rewards, trainer.settings.device)
        for _ in range(game.settings.rounds + 1):
            targets = torch.cat([targets, game.select_discriminator(decoder)], dim=1)
            game.select_features(decoder, targets)
        return decoder.network()


class _Adversaries:
    def __init__(self, samples: Samples, trainer: Trainer, rng: np.random.Generator) -> None:
        assert isinstance(trainer.settings, ModelFreeSettings)
        self.samples, self.trainer, self.settings, self.rng = samples, trainer, trainer.settings, rng
        self.batches = trainer.batches(samples, rng)

    def select_discriminator(self, decoder: Trainable) -> Tensor:
        """Line 5: the values (n, 1) of the f on which the decoder falls furthest behind a rival."""
        following, device = self.samples.successors, self.settings.device
        layers = training.random_layers([following.shape[1], self.settings.discriminator_width, 1], self.rng)
        discriminator = Perceptron(following, _unchanged(following), layers, device, torch.tanh)
        rival = _decoder(self.samples, None, self.trainer, self.rng)
        every_row = torch.arange(len(following), device=device)
        with torch.no_grad():
            features = softmax(decoder(every_row))

        def shortfall(rows: Tensor) -> Tensor:
            values = discriminator(rows).tanh()
            return self._loss(softmax(rival(rows)), values) - self._loss(features[rows], values)

        parameters = discriminator.parameters + rival.parameters
        training.minimise(shortfall, parameters, self.batches, _rates(self.trainer))
        with torch.no_grad():
            return discriminator(every_row).tanh()

    def select_features(self, decoder: Trainable, targets: Tensor) -> None:
        """Line 6: fit all the discriminators so far."""

        def loss(rows: Tensor) -> Tensor:
            return self._loss(softmax(decoder(rows)), targets[rows])

        training.minimise(loss, decoder.parameters, self.batches, _rates(self.trainer))

    def _loss(self, features: Tensor, targets: Tensor) -> Tensor:
        return ridge_loss(features, targets, self.batches.weights, RIDGE).sum()


def _decoder(
    samples: Samples, start: Network | None, trainer: Trainer, rng: np.random.Generator
) -> Trainable:
    return trainer.build(samples.inputs, _unchanged(samples.inputs), start, trainer.kind != "mlp", rng)


def _unchanged(points: Array) -> Axes:
    ones = np.ones(points.shape[1], dtype=np.float32)
    identity: Any = sparse.diags_array(ones, format="csr")
    return Axes(0 * ones, identity, ones)


def _rates(trainer: Trainer) -> Array:
    return np.full(trainer.settings.gradient_steps or LITERAL_STEPS, trainer.settings.learning_rate)
