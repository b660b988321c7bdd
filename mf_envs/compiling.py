"""How this project's Numba kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Reassociation lets sums vectorise; NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def compiled(kernel: Kernel, **options: Any) -> Kernel:
    try:
        return cast(Kernel, numba.njit(cache=True, **_OPTIONS, **options)(kernel))
    except RuntimeError:
        # Numba found no folder that it may write to, as in a read-only container.
        return cast(Kernel, numba.njit(**_OPTIONS, **options)(kernel))


def borrowing(kernel: Kernel) -> Kernel:
    """`compiled`, for a kernel that neither makes nor returns an array.

    It counts no references to its arrays, which in a small game takes longer than the arithmetic.
    """
    return compiled(kernel, _nrt=False)


# A tuple's length is part of its type, so a kernel that loops over `len(unroll)` is compiled for
# that length, and unrolled. With the empty tuple it takes the length from its arrays.
Unroll = tuple[int, ...]
LONGEST_UNROLL = 8
SMALLEST_UNROLLED_ARRAY = 100_000


def unroll(length: int, entries: int) -> Unroll:
    """Unroll only short loops over arrays large enough to repay another compilation."""
    return (0,) * length if length <= LONGEST_UNROLL and entries >= SMALLEST_UNROLLED_ARRAY else ()
