"""Action masks, and the one rule for an action that a mask rules out: the first allowed one is played."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints, Mask


def played(actions: Ints, allowed: Mask) -> Ints:
    """The actions (…) that are played when these are chosen, given the masks (…, A)."""
    kept = np.take_along_axis(allowed, actions[..., None], axis=-1)[..., 0]
    return np.where(kept, actions, allowed.argmax(axis=-1))


def played_policy(policy: Floats, allowed: Mask) -> Floats:
    """The probabilities (…, A) of the actions that are played, when they are chosen by `policy`."""
    first = allowed.argmax(axis=-1)[..., None] == np.arange(allowed.shape[-1])
    return policy * allowed + first * (policy * ~allowed).sum(axis=-1, keepdims=True)


def restricted(policy: Floats, allowed: Mask) -> Floats:
    """A policy (…, A) conditioned on the allowed actions. Where it has none of them, it is uniform."""
    weights = policy * allowed
    weights = np.where(weights.any(axis=-1, keepdims=True), weights, allowed)
    return weights / weights.sum(axis=-1, keepdims=True)


def booleans(name: str, values: ArrayLike) -> Mask:
    """A private copy of an array of booleans, which may be written as 0 and 1."""
    array = checks.floats(name, values)
    if not ((array == 0) | (array == 1)).all():
        raise ValueError(f"{name} must hold booleans: True for an action that may be taken")
    return array.astype(bool)
