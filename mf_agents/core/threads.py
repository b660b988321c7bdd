"""Small matrices are slower on many threads, and their sums would depend on the thread count."""

from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController

_pools = cache(ThreadpoolController)


def one_thread() -> AbstractContextManager[object]:
    """Keep NumPy's matrix products on one thread."""
    return _pools().limit(limits=1, user_api="blas")
