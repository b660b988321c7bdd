"""Bootstrap intervals for a mean over a handful of runs."""

import functools
import math

import numpy as np
from scipy import special

from mf_envs.checks import Floats

CONFIDENCE = 0.95
RESAMPLES = 2_000
_TAIL = (1 - CONFIDENCE) / 2
_BLOCK_ENTRIES = 2**20


def mean_interval(samples: Floats, gaps: bool) -> tuple[Floats, Floats, Floats]:
    """The mean (P,) of independent samples (n, P), and the two ends of its 95% interval.

    With few samples the percentile bootstrap is far too narrow: for three it can never pass their
    range, which misses the centre one time in four. So each end is moved away from the mean by the
    ratio of Student's interval to the normal one. For `gaps`, which are skewed and never negative,
    that is done on the log scale. One sample has no interval, and gives NaN.
    """
    n, mean = len(samples), samples.mean(axis=0)
    if n == 1:
        return mean, np.full_like(mean, np.nan), np.full_like(mean, np.nan)
    rng, block = np.random.default_rng(0), max(1, _BLOCK_ENTRIES // n)
    if block >= RESAMPLES:
        means = _shared_weights(n) @ samples
    else:
        sizes = np.diff([*range(0, RESAMPLES, block), RESAMPLES])
        means = np.concatenate([_weights(n, size, rng) @ samples for size in sizes])
    cut = round(_TAIL * RESAMPLES)
    ends = np.sort(means, axis=0)[[cut, -1 - cut]]
    widening = special.stdtrit(n - 1, _TAIL) / special.ndtri(_TAIL) * math.sqrt(n / (n - 1))
    if gaps:
        ends = mean * np.divide(ends, mean, out=np.ones_like(ends), where=mean > 0) ** widening
    else:
        ends = mean + widening * (ends - mean)
    constant = np.ptp(samples, axis=0) == 0
    low, mean, high = np.where(constant, samples[0], [ends[0], mean, ends[1]])
    return mean, low, high


@functools.lru_cache(maxsize=8)
def _shared_weights(n: int) -> Floats:
    return _weights(n, RESAMPLES, np.random.default_rng(0))


def _weights(n: int, resamples: int, rng: np.random.Generator) -> Floats:
    """(resamples, n): the share of each sample in each resample."""
    draws = rng.integers(n, size=(resamples, n)) + n * np.arange(resamples)[:, None]
    return np.bincount(draws.ravel(), minlength=resamples * n).reshape(resamples, n) / n
