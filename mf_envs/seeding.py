"""Keeping streams of random numbers apart."""

import numpy as np


def stream(seed: int, *key: int) -> np.random.Generator:
    """One of a seed's independent streams."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def separate(rng: np.random.Generator) -> None:
    """Move a freshly seeded generator far along its stream.

    `reset(seed=0)` and `default_rng(0)` start the same stream. Without this, a policy that draws
    from the second would choose each copy's action with the very number that chose its state.
    """
    rng.bit_generator.state = rng.bit_generator.jumped().state  # type: ignore[attr-defined]
