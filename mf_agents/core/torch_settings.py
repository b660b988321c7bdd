"""Keeping results independent of the process-wide settings that a user has given torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mf_agents.core.threads import one_thread


@contextmanager
def plain_torch() -> Iterator[None]:
    """Use float32 and one thread, in NumPy too. The user's settings are put back after."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    try:
        with one_thread():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
