"""What a decoder is trained to minimise. Features are (G, m, Z): m rows of each of G joint actions."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mf_agents.markov_games.representation.linear_algebra import Array, k_means, nearest
from mf_agents.markov_games.representation.partitions import discriminant, separations
from mf_agents.markov_games.representation.regression import Samples, predictive_directions
from mf_agents.markov_games.representation.training import Batches, tensor


class Objective(Protocol):
    parameters: list[Tensor]

    def __call__(self, features: Tensor, rows: Tensor) -> Tensor: ...


# Built from the samples, their batches and the features (n, Z) at the start of training.
ObjectiveType = Callable[[Samples, Batches, Array, np.random.Generator], Objective]


def ridge_loss(features: Tensor, targets: Tensor, weights: Tensor, ridge: float | Tensor) -> Tensor:
    """min over θ of E[(φᵀθ − f)²] + λ‖θ‖² for each column f of the targets, with φ = ψ ⊗ e_a."""
    # The best θ is stationary, so no gradient needs to pass through it.
    with torch.no_grad():
        weighted = (features * weights).mT
        identity = torch.eye(features.shape[-1], dtype=features.dtype, device=features.device)
        theta = torch.linalg.solve(weighted @ features + ridge * identity, weighted @ targets)
    errors = (features @ theta - targets).square() * weights
    return errors.sum(dim=(0, 1)) + (ridge * theta.square()).sum(dim=(0, 1))


class LeastSquares:
    """Algorithm 2, line 8, summed over an orthonormal basis of the linear discriminators."""

    def __init__(self, samples: Samples, batches: Batches, start: Array, rng: np.random.Generator) -> None:
        self._targets, self._weights = tensor(samples.targets, batches.device), batches.weights
        self.parameters: list[Tensor] = []

    def __call__(self, features: Tensor, rows: Tensor) -> Tensor:
        return ridge_loss(features, self._targets[rows], self._weights, 0.1 * self._weights).sum()


class Likelihood:
    """Algorithm 1, line 7: minus the log-likelihood of a normalised latent model.

    P(o′ | o, a) = Σ_k φ_k(o, a) w_k(o′), with φ(o, a) = Σ_z ψ_z(o) T(z, a, ·). The component w_k
    reweights the observed o′ by a softmax χ_k(o′) / E χ_k, so it has mass 1. Rewards are Gaussian.
    """

    def __init__(self, samples: Samples, batches: Batches, start: Array, rng: np.random.Generator) -> None:
        n_latent, successors, device = start.shape[1], samples.successors, batches.device
        # Components start as clusters along the directions of o′ that the first features predict.
        labels = np.zeros(len(start), dtype=np.int64)
        if successors.shape[1]:
            centred = samples.targets[:, samples.rewards.shape[1] :]
            points = successors @ predictive_directions(samples, centred, start, max(1, n_latent - 1))
            labels = nearest(points, k_means(points[:2048], n_latent, rng))
        components = discriminant(successors, labels)
        softness = 1 / max(1.0, separations(successors, labels).max() ** 2 / 16)
        arrivals = np.eye(len(components.bias), dtype=np.float32)[components.labels]
        counts = samples.training_products(start, arrivals)[samples.training_sizes > 0]
        initial = (softness * components.weights, softness * components.bias, np.log(counts + 1))
        self.parameters = [tensor(array, device).requires_grad_() for array in initial]
        self._rewards = tensor(samples.targets[:, : samples.rewards.shape[1]], device)
        self._successors, self._weights = tensor(successors, device), batches.weights

    def __call__(self, features: Tensor, rows: Tensor) -> Tensor:
        weights, bias, transitions = self.parameters
        memberships = softmax(self._successors[rows] @ weights + bias)
        components = memberships / ((memberships * self._weights).sum(dim=(0, 1)) + 1e-12)
        ratios = (features @ softmax(transitions) * components).sum(dim=-1, keepdim=True)
        variances = ridge_loss(features, self._rewards[rows], self._weights, 0.1 * self._weights)
        return 0.5 * (variances + 1e-2).log().sum() - ((ratios + 1e-12).log() * self._weights).sum()


def softmax(logits: Tensor) -> Tensor:
    """Along the last axis. On the CPU, torch's kernel is far slower when that axis is short."""
    return logits.mT.contiguous().softmax(dim=-2).mT
