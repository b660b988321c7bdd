"""How this project's Numba kernels are compiled."""

import numba

# Reassociation lets sums vectorise; NaN and infinity keep their meaning.
compiled = numba.njit(
    cache=True, fastmath={"reassoc", "contract"}, error_model="numpy", no_cfunc_wrapper=True
)

# A tuple's length is part of its type, so a kernel that loops over `len(unroll)` is compiled for
# that length, and unrolled. With the empty tuple it takes the length from its arrays.
Unroll = tuple[int, ...]
LONGEST_UNROLL = 8
SMALLEST_UNROLLED_ARRAY = 100_000


def unroll(length: int, entries: int) -> Unroll:
    """Unroll only short loops over arrays large enough to repay another compilation."""
    return (0,) * length if length <= LONGEST_UNROLL and entries >= SMALLEST_UNROLLED_ARRAY else ()
