"""Operations on probability distributions along the last axis."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mf_envs.checks import Floats, Ints


def draw(probabilities: NDArray[Any], rng: np.random.Generator) -> Ints:
    """One index from each row of (n, K). An entry of probability zero is never drawn."""
    # With the long axis last, NumPy's reductions run along contiguous memory.
    cumulative = np.array(probabilities.T, dtype=np.float64, order="C")
    if len(cumulative) > cumulative.shape[1]:
        np.cumsum(cumulative, axis=0, out=cumulative)
    else:
        for k in range(1, len(cumulative)):
            cumulative[k] += cumulative[k - 1]
    thresholds = rng.random(len(probabilities)) * cumulative[-1]
    return (cumulative[:-1] <= thresholds).sum(axis=0)


def draw_many(distribution: Floats, n: int, rng: np.random.Generator) -> Ints:
    """n indices from one distribution."""
    cumulative = distribution.cumsum()
    return cumulative[:-1].searchsorted(rng.random(n) * cumulative[-1], side="right")


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def normalise(weights: Floats) -> Floats:
    """Non-negative weights as distributions; a row with no weight becomes uniform."""
    totals = weights.sum(axis=-1, keepdims=True)
    return np.divide(weights, totals, out=np.full(weights.shape, 1 / weights.shape[-1]), where=totals > 0)
