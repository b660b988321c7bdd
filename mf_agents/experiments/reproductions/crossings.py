"""Reading off a learning curve how many episodes a fixed gap takes."""

import math
from collections.abc import Sequence

import numpy as np

from mf_envs.checks import Floats


def episodes_to(target: float, points: Sequence[int], gaps: Floats) -> float:
    """Where the gap falls to `target` for good, interpolated on a log scale of episodes.

    That is NaN if it never does or the gaps are NaN, and the first point if it is there from the start.
    """
    above = np.flatnonzero(~(gaps <= target))
    if not len(above):
        return float(points[0])
    last = above[-1]
    if last + 1 == len(points):
        return math.nan
    share = (gaps[last] - target) / (gaps[last] - gaps[last + 1])
    return float(points[last] * (points[last + 1] / points[last]) ** share)
