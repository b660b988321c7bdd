"""Confidence intervals for a mean over a handful of runs."""

import math

import numpy as np
from scipy import special

from mf_envs.checks import Floats

CONFIDENCE = 0.95


def mean_interval(samples: Floats, gaps: bool) -> tuple[Floats, Floats, Floats]:
    """The mean (P,) of independent samples (n, P), and the two ends of its 95% Student's t interval.

    For `gaps`, which are skewed and never negative, the interval is that of the mean's cube root (Wilson
    and Hilferty's transformation). One sample has no interval, nor has an infinite mean: the ends are NaN.
    """
    n = len(samples)
    if n == 1:
        return samples[0], np.full_like(samples[0], np.nan), np.full_like(samples[0], np.nan)
    # This is scipy.stats.t.ppf, whose import would add half a second to every report.
    quantile = special.stdtrit(n - 1, (1 + CONFIDENCE) / 2)
    with np.errstate(invalid="ignore"):
        # Rounding must not give equal samples a width.
        constant = np.ptp(samples, axis=0) == 0
        mean = np.where(constant, samples[0], samples.mean(axis=0))
        radius = np.where(constant, 0, quantile * samples.std(axis=0, ddof=1) / math.sqrt(n))
        # Scores from samples may be a little negative.
        if not gaps or (samples < 0).any():
            return mean, mean - radius, mean + radius
        step = radius / np.where(mean > 0, 3 * mean, 1)
        return mean, mean * np.maximum(1 - step, 0) ** 3, mean * (1 + step) ** 3
