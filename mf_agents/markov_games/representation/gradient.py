"""The candidate decoders that are trained by gradient descent."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mf_agents.markov_games.decoders import BlockDecoder, Encoder, Network, Scaler, SoftDecoder
from mf_agents.markov_games.representation import training
from mf_agents.markov_games.representation.columns import image_scaler
from mf_agents.markov_games.representation.decoder_class import DecoderClass
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_agents.markov_games.representation.method import Candidate, DecodingProblem, EncodedView, least_error
from mf_agents.markov_games.representation.objectives import softmax
from mf_agents.markov_games.representation.partitions import refinements
from mf_agents.markov_games.representation.regression import Samples
from mf_agents.markov_games.settings import GerlSettings
from mf_envs.numerics import simplex

# Encoders that are neural networks, trained to predict each step's outcomes through a bottleneck.


def train(
    samples: Samples, decoders: DecoderClass, settings: GerlSettings, rng: np.random.Generator
) -> Encoder:
    """Minimise ‖y − θₐᵀ g(o)‖², where g has `n_latent` outputs: the paper's loss without its softmax."""
    device = decoders.device
    rows, size = np.flatnonzero(~samples.held_out), settings.batch_size or settings.network_batch
    needed = settings.network_epochs * len(rows) // size
    steps = settings.gradient_steps or int(np.clip(needed, *settings.network_steps))
    targets, groups = training.tensor(samples.targets, device), torch.tensor(samples.groups, device=device)
    shape = (samples.n_groups, decoders.n_latent + 1, targets.shape[1])
    theta = training.tensor(0.1 * rng.standard_normal(shape) / shape[1] ** 0.5, device).requires_grad_()
    with training.isolated(rng, device):
        scaling = _scaling(samples, decoders)
        start = decoders.untrained(decoders.neural_kind, len(scaling[0].columns) if scaling else 0, rng)
        start = replace(start, encoder=(*scaling, *start.encoder))
        network = training.Trainable(start, samples.inputs, device)

        def loss() -> Tensor:
            batch = torch.from_numpy(rng.choice(rows, size)).to(device)
            features = torch.nn.functional.pad(network(batch), (0, 1), value=1)
            predicted = (features[..., None] * theta.index_select(0, groups[batch])).sum(dim=1)
            return (predicted - targets[batch]).square().mean()

        rate = settings.learning_rate * (settings.conv_rate if decoders.neural_kind == "conv" else 1)
        rates = training.falling_rates(rate, steps)
        training.minimise(loss, [*network.parameters, theta], rates)
        return network.network().encoder


def _scaling(samples: Samples, decoders: DecoderClass) -> tuple[Scaler, ...]:
    """What comes before the network. The user's module gets observations as the env gives them."""
    if decoders.neural_kind == "module":
        return ()
    if decoders.neural_kind == "conv":
        return (image_scaler(samples.inputs, decoders.shape),)
    return (samples.standardised[0],)


# Decoders from the paper's own loss: Adam on softmax features, from the best decoder of the view.
#
# This places boundaries where the density has no gap, and finds features that are mixtures of states.


def propose(problem: DecodingProblem, view: EncodedView, rivals: Sequence[Candidate]) -> list[Candidate]:
    guide = least_error([c for c in rivals if c.view is view] or [problem.blind])
    if problem.lacks_samples or not _is_promising(problem, guide, rivals):
        return []
    with training.isolated(problem.rng, problem.decoders.device):
        trained = _train(problem, view.points, _softened(problem, view, guide), guide.soft)
    features = simplex.softmax(np.asfortranarray(trained(view.points)))
    used, labels = np.unique(features.argmax(axis=1), return_inverse=True)
    rounded = BlockDecoder(view.network(trained.weights[:, used], trained.bias[used]))
    partitions = refinements(view.points, labels, problem.settings.separation)
    candidates = [problem.blocks(view, partition) for partition in partitions]
    candidates.append(problem.candidate(rounded, labels, view))
    if net_size := problem.decoders.net_size:
        soft = SoftDecoder.of(view.network(trained.weights, trained.bias), features, net_size, problem.rng)
        candidates.append(problem.candidate(soft, features, view))
    return candidates


def _is_promising(problem: DecodingProblem, guide: Candidate, rivals: Sequence[Candidate]) -> bool:
    """Whether the guide's view shows something, which no other view, and no simpler one, shows better."""
    blocks = [rival for rival in rivals if not rival.soft]
    if problem.is_better(least_error(blocks), guide) or not problem.is_better(guide, problem.blind):
        return False
    return guide.linear or problem.is_better(guide, least_error([rival for rival in blocks if rival.linear]))


def _softened(problem: DecodingProblem, view: EncodedView, guide: Candidate) -> Network:
    """The guide on the view's points, with logits small enough to pass gradients and `n_latent` outputs."""
    assert isinstance(guide.decoder, (BlockDecoder, SoftDecoder))
    logits = guide.decoder.network(problem.samples.inputs)
    logits -= logits.mean(axis=1, keepdims=True)
    weights, bias = view.points.T @ logits / len(logits), logits.mean(axis=0)
    scale = 1 if guide.soft else 2 / max(float(np.linalg.norm(weights, axis=0).max()), 1e-9)
    spare = max(problem.decoders.n_latent - len(bias), 0)
    extra = 0.1 * problem.rng.standard_normal((len(weights), spare))
    return Network((), np.hstack([scale * weights, extra]), np.append(scale * bias, np.zeros(spare)))


def _train(problem: DecodingProblem, points: Array, start: Network, is_near: bool) -> Network:
    settings, samples = problem.settings, problem.samples
    # Placing a sharp boundary takes many more steps than adjusting soft features.
    needed = len(points) // (1000 if is_near else 250)
    steps = settings.gradient_steps or int(np.clip(needed, *settings.affine_steps))
    size = max(problem.fewest_samples, int(np.clip(len(points) // 10, *settings.affine_batch)))
    batches = training.Batches(samples, settings.batch_size or size, problem.rng, problem.decoders.device)
    objective = problem.objective(samples, batches, simplex.softmax(start(points)), problem.rng)
    decoder = training.Trainable(start, points, problem.decoders.device)
    # Adam's steps are too short to make a boundary sharp, so the logits' scale is learned as a logarithm.
    sharpness = training.tensor(np.zeros(()), problem.decoders.device).requires_grad_()

    def loss() -> Tensor:
        rows = batches.draw()
        return objective(softmax(decoder(rows) * sharpness.exp()), rows)

    rates = training.falling_rates(settings.affine_rate * settings.learning_rate, steps)
    training.minimise(loss, [*decoder.parameters, sharpness, *objective.parameters], rates)
    trained, scale = decoder.network(), sharpness.exp().item()
    return Network((), scale * trained.weights, scale * trained.bias)
