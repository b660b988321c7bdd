"""Process-wide state that a run must neither depend on nor leave changed."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from mf_envs.numerics import torch_globals


@cache
def _blas() -> ThreadpoolController:
    # A controller of all pools would also put back OpenMP's count, which is torch's.
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """Small matrix products are slower on many threads, and their sums would depend on the thread count.

    The limit is the process's, so threads take turns here.
    """
    with torch_globals.LOCK, _blas().limit(limits=1):
        yield


def seed(number: int) -> None:
    """Seed the global generators, which others' code draws from. Torch's counts once it is imported."""
    random.seed(number)
    np.random.seed(number % 2**32)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(number % 2**32)


def states() -> dict[str, Any]:
    """Each global generator's state, by the name of its library."""
    found = {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.get_rng_state().numpy()
    return found


@contextmanager
def seeded(number: int) -> Iterator[None]:
    """`seed` for a while. The user's states return after."""
    before = states()
    try:
        seed(number)
        yield
    finally:
        random.setstate(before["random"])
        np.random.set_state(before["numpy"])  # noqa: NPY002
        if "torch" in before:
            torch = sys.modules["torch"]
            torch.set_rng_state(torch.from_numpy(before["torch"]))
