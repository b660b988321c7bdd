"""The random numbers behind MFGLib's random games, so that `instance=k` is its `seed=k`.

MFGLib draws from torch's CPU generator, which is the standard 32-bit Mersenne Twister.
"""

import numpy as np
from numpy.typing import NDArray

from mf_envs import checks


def words(instance: int, n: int) -> NDArray[np.uint32]:
    """The first n outputs of the generator."""
    seed = checks.index("instance", checks.whole_number("instance", instance, 0), 2**32)
    return np.random.RandomState(seed).randint(2**32, size=n, dtype=np.uint32)


def uniforms(instance: int, n: int) -> NDArray[np.float32]:
    """n numbers in [0, 1), each the low 24 bits of an output, as torch makes its default float32."""
    return (words(instance, n) % 2**24 / 2**24).astype(np.float32)
