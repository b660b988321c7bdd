"""Running Stable-Baselines3 without touching the user's global generators or thread counts."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# The generators and the thread count belong to the process, so its threads take turns.
_TURN = threading.RLock()


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Seed the global generators, which SB3 draws from, and use one thread. Both are put back after.

    These networks are too small to gain from threads, and the order of sums would depend on their number.
    """
    with _TURN:
        before = random.getstate(), np.random.get_state(False), torch.get_rng_state()  # noqa: NPY002
        threads = torch.get_num_threads()
        try:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            torch.default_generator.manual_seed(seed)
            torch.set_num_threads(1)
            with torch.enable_grad():
                yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])  # noqa: NPY002
            torch.set_rng_state(before[2])
            torch.set_num_threads(threads)
