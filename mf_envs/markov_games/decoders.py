"""From observations back to latent states, for the policies that are allowed to know them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.markov_games.kernels import Observations
from mf_envs.storage import Storable

EXAMPLES_PER_STATE, TEST_SAMPLES = 256, 1024


def observation_batch(
    observations: ArrayLike, n_features: int, dtype: DTypeLike = np.float32
) -> Observations:
    """n observations, flat or in their own shape, as (n, D)."""
    batch = np.asarray(observations, dtype=dtype)
    if batch.ndim < 2 or math.prod(batch.shape[1:]) != n_features:
        raise ValueError(
            f"observations must be a batch of {n_features} numbers each, got shape {batch.shape}"
        )
    if not np.isfinite(batch).all():
        raise ValueError("observations must be finite, but have NaN or infinity")
    return batch.reshape(len(batch), n_features)


class LatentDecoder(Protocol):
    def decode(self, h: int, observations: ArrayLike) -> Ints:
        """The latent states (n,) behind n observations."""


@dataclass(frozen=True, eq=False)
class NearestDecoder(Storable, tag="nearest-decoder"):
    """Takes the nearest example's state. Step h has `metrics[h]` (D, d) and `examples[h]` (Z, k, d)."""

    metrics: tuple[Floats, ...]
    examples: tuple[Floats, ...]

    def decode(self, h: int, observations: ArrayLike) -> Ints:
        points = observation_batch(observations, len(self.metrics[h]), np.float64) @ self.metrics[h]
        return _nearest(points, self.examples[h])


def fit_decoder(
    emit: Callable[[int, Ints, np.random.Generator], Observations], horizon: int, n_latent: int
) -> NearestDecoder:
    """For an emission that can only be sampled: at each step, the best of three on fresh samples."""
    rng = np.random.default_rng(0)
    latents = np.repeat(np.arange(n_latent), EXAMPLES_PER_STATE)
    fitted = []
    for h in range(horizon):
        tested = rng.integers(n_latent, size=TEST_SAMPLES)
        samples, fresh = (
            emit(h, states, rng).reshape(len(states), -1).astype(np.float64) for states in (latents, tested)
        )
        checks.refuse_oversize("a decoder for this emission", horizon, samples.shape[1], sum(samples.shape))
        examples = samples.reshape(n_latent, EXAMPLES_PER_STATE, -1)
        centres = examples.mean(axis=1, keepdims=True)
        spread = (examples - centres).reshape(samples.shape)
        # Each coordinate is measured by its own spread, so that its unit does not matter.
        units = np.where(np.ptp(samples, axis=0) > 0, samples.std(axis=0), np.inf)
        variances, axes = np.linalg.eigh((spread / units).T @ (spread / units) / len(spread))
        whitening = axes / np.sqrt(np.maximum(variances, 0) + 1e-6) / units[:, None]
        candidates = [
            (whitening, centres @ whitening),
            (whitening, examples @ whitening),
            (np.eye(len(whitening)), examples),
        ]
        errors = [(_nearest(fresh @ metric, points) != tested).sum() for metric, points in candidates]
        fitted.append(candidates[int(np.argmin(errors))])
    return NearestDecoder(*zip(*fitted, strict=True))


def _nearest(points: Floats, examples: Floats) -> Ints:
    flat = examples.reshape(-1, examples.shape[-1])
    points, flat = points - flat[0], flat - flat[0]  # a large offset would swamp the differences
    half_norms = (flat**2).sum(axis=1) / 2
    batches = np.array_split(points, 1 + len(points) * len(flat) // 2**20)
    return (
        np.concatenate([(batch @ flat.T - half_norms).argmax(axis=1) for batch in batches])
        // examples.shape[1]
    )
