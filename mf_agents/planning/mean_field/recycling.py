"""Reuse of a search's large arrays. Fresh memory costs a large part of a pass at its first touch."""

import math
import weakref
from collections import deque

import numpy as np

from mf_envs.checks import Floats

# The C library itself reuses arrays with fewer entries.
SMALLEST = 2**20
MOST_SPARE = 2


class Recycler:
    """Hands out arrays of one shape, and takes back the memory of those that nobody holds any more."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._size = shape, math.prod(shape)
        self._spare: deque[Floats] = deque(maxlen=MOST_SPARE)

    def empty(self) -> Floats:
        if self._size < SMALLEST:
            return np.empty(self._shape)
        memory = self._spare.pop() if self._spare else np.empty(self._size)
        # Every view of this array keeps it alive, and not just `memory`.
        array = np.frombuffer(memory.data)
        weakref.finalize(array, self._spare.append, memory)
        return array.reshape(self._shape)
