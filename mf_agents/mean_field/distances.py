"""Distances between distributions along the last axis, as Section 2.1 of the paper defines them."""

import numpy as np

from mf_envs.checks import Floats


def total_variation(p: Floats, q: Floats) -> Floats:
    return np.abs(p - q).sum(axis=-1) / 2


def squared_hellinger(p: Floats, q: Floats) -> Floats:
    """1 - Σ √(p q), in a form that is exactly 0 for equal rows."""
    return np.square(np.sqrt(p) - np.sqrt(q)).sum(axis=-1) / 2
