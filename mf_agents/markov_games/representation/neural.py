"""Encoders that are neural networks, trained to predict each step's outcomes through a bottleneck."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mf_agents.markov_games.encoders import Encoder
from mf_agents.markov_games.representation import training
from mf_agents.markov_games.representation.decoder_class import DecoderClass
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_agents.markov_games.representation.regression import Samples

BATCH, EPOCHS = 256, 8
FEWEST_STEPS, MOST_STEPS = 100, 2000


def train(samples: Samples, decoders: DecoderClass, rng: np.random.Generator) -> Encoder:
    """Minimise ‖y − θₐᵀ g(o)‖², where g has `n_latent` outputs: the paper's loss without its softmax."""
    settings, device = decoders.settings, decoders.settings.device
    rows, size = np.flatnonzero(~samples.held_out), settings.batch_size or BATCH
    steps = settings.gradient_steps or int(np.clip(EPOCHS * len(rows) // size, FEWEST_STEPS, MOST_STEPS))
    targets, groups = training.tensor(samples.targets, device), torch.tensor(samples.groups, device=device)
    shape = (samples.n_groups, decoders.n_latent + 1, targets.shape[1])
    theta = training.tensor(0.1 * rng.standard_normal(shape) / shape[1] ** 0.5, device).requires_grad_()
    with training.private_torch_generator(rng, device):
        start = decoders.untrained("mlp", samples.inputs.shape[1], rng)
        network = training.Trainable(start, samples.inputs, device)

        def loss() -> Tensor:
            batch = torch.from_numpy(rng.choice(rows, size)).to(device)
            features = torch.nn.functional.pad(network(batch), (0, 1), value=1)
            predicted = (features[..., None] * theta.index_select(0, groups[batch])).sum(dim=1)
            return (predicted - targets[batch]).square().mean()

        rates = training.falling_rates(settings.learning_rate, steps)
        training.minimise(loss, [*network.parameters, theta], rates)
        return network.network().encoder


def imitate(samples: Samples, features: Array, decoders: DecoderClass, rng: np.random.Generator) -> Encoder:
    """An encoder from which another decoder's features can be read."""
    one_group = np.zeros_like(samples.groups)
    return train(replace(samples, groups=one_group, rewards=features, successors=features), decoders, rng)
