"""Making the columns of observations (n, D) comparable, whatever their units and their tails."""

import math

import numpy as np
import torch

from mf_agents.core.tools.torch_modules import channel_axis, is_image
from mf_agents.core.tools.torch_settings import plain_torch
from mf_agents.markov_games.decoders import Scaler
from mf_agents.markov_games.representation.linear_algebra import Array

QUANTILE_SAMPLES = 512
# Tails begin this many times the range of the middle 80% from the median: 7.7 deviations of a Gaussian.
TAIL = 3.0


def standardise(observations: Array) -> tuple[Scaler, Array]:
    """The scaler that gives each column that varies mean 0 and variance 1, and what it gives."""
    sample = np.sort(observations[:: 1 + len(observations) // QUANTILE_SAMPLES].T, axis=1)
    low, median, high = sample[:, (np.array([0.1, 0.5, 0.9]) * sample.shape[1]).astype(int)].T.astype(float)
    extremes = np.maximum(observations.max(axis=0) - median, median - observations.min(axis=0))
    # A column that is mostly one value, such as a rare state's indicator, has no scale for tails.
    units = np.where(high > low, high - low, extremes)
    columns = np.flatnonzero(units)
    gains = 1 / units[columns]
    # Bending only the odd point would move it out of the data's subspace, where it looks like a new state.
    # So unless its tails are heavy, a column is bent only beyond what it has shown.
    reach = extremes[columns] * gains
    bounds = np.where(reach > 2 * TAIL, TAIL, np.maximum(reach, TAIL))
    values = Scaler(columns, median[columns], gains, bounds, 0 * gains)(observations)
    shares = np.full(len(values), 1 / len(values), dtype=np.float32)
    means = shares @ values
    values -= means
    deviations = np.sqrt(shares @ np.square(values))
    values /= deviations
    scaler = Scaler(
        columns,
        median[columns],
        gains / deviations,
        bounds / deviations,
        means / deviations.astype(float),
    )
    return scaler, values


def standardised(observations: Array) -> Array:
    return standardise(observations)[1]


def coarse(observations: Array, shape: tuple[int, ...], size: int) -> Array:
    """Large images averaged over blocks of pixels, to about `size` numbers. Others as they are."""
    if not is_image(shape) or math.prod(shape) <= size:
        return observations
    images = observations.reshape(-1, *shape)
    images = images[:, None] if len(shape) == 2 else np.moveaxis(images, 1 + channel_axis(shape), 1)
    side = math.ceil(math.sqrt(math.prod(shape) / size))
    with plain_torch():
        return torch.nn.functional.avg_pool2d(torch.tensor(images), side, ceil_mode=True).flatten(1).numpy()


def image_scaler(observations: Array, shape: tuple[int, ...]) -> Scaler:
    """Takes away the mean image, and gives all pixels of a channel one scale, as a convolution needs."""
    images = observations[: 8 * QUANTILE_SAMPLES].astype(float).reshape(-1, *shape)
    pixels = tuple(axis for axis in range(len(shape)) if len(shape) == 2 or axis != channel_axis(shape))
    deviations = np.broadcast_to(np.sqrt(images.var(axis=0).mean(axis=pixels, keepdims=True)), shape).ravel()
    gains = 1 / np.where(deviations > 0, deviations, np.inf)
    return Scaler(
        np.arange(len(gains)), images.mean(axis=0).ravel(), gains, np.full(len(gains), 20.0), 0 * gains
    )
