"""Random draws: categorical ones, and streams that are kept apart."""

import numpy as np
from numpy.typing import NDArray

from mf_envs.checks import Floats, Ints
from mf_envs.numerics.compiling import compiled

# Categorical draws, all by inverting the distribution function. Probability zero is never drawn.
#
# Rows that are used once are scanned. Long rows that are used often are searched in their running sums.

Successors = NDArray[np.int32]
# Stands for the outcomes of rows that list every outcome in order.
DENSE: Successors = np.empty(0, dtype=np.int32)
SHORT_ROW = 16
Guides = NDArray[np.int32]
# A power of two, so that a uniform number falls into its slice without rounding.
SLICES = 32


def draw(probabilities: NDArray[np.floating], rng: np.random.Generator) -> Ints:
    """One index from each row of (n, K)."""
    n, width = len(probabilities), probabilities.shape[1]
    entries = np.require(probabilities, np.float64, ["C", "W"]).ravel()
    return draw_successors(np.arange(n + 1) * width, DENSE, entries, np.arange(n), rng.random(n))


def draw_many(weights: Floats, n: int, rng: np.random.Generator) -> Ints:
    """n indices, in proportion to one vector of weights."""
    return draw_rows(weights.cumsum()[None], np.zeros(n, dtype=np.int64), rng.random(n))


@compiled
def draw_successor(
    starts: Ints, successors: Successors, probabilities: Floats, row: int, uniform: float
) -> int:
    """The outcome that a uniform number picks from one row of a matrix in compressed sparse rows."""
    first, stop = np.uint64(starts[row]), np.uint64(starts[row + 1])
    k = chosen = first
    # Short rows are read to their end, which leaves no branch to mispredict.
    while (k < stop) & ((k < first + np.uint64(SHORT_ROW)) | (uniform >= 0)):
        chosen = k if (uniform >= 0) & (probabilities[k] > 0) else chosen
        uniform -= probabilities[k]
        k += np.uint64(1)
    return int(successors[chosen]) if len(successors) else int(np.int64(chosen - first))


@compiled
def draw_successors(
    starts: Ints, successors: Successors, probabilities: Floats, rows: Ints, uniforms: Floats
) -> Ints:
    """`draw_successor` for each of the chosen rows."""
    drawn = np.empty(len(rows), dtype=np.int64)
    for i in range(len(rows)):
        drawn[i] = draw_successor(starts, successors, probabilities, rows[i], uniforms[i])
    return drawn


@compiled
def draw_rows(cumulative: Floats, rows: Ints, uniforms: Floats) -> Ints:
    """One index from each of the chosen rows of running sums."""
    last = cumulative.shape[1] - 1
    drawn = np.empty(len(rows), dtype=np.int64)
    for i in range(len(rows)):
        row = np.uint64(rows[i])
        threshold = uniforms[i] * cumulative[row, last]
        low, high = 0, last
        while high - low > SHORT_ROW:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if cumulative[row, middle] <= threshold else (low, middle)
        # Counting through a short stretch has no branch to mispredict.
        passed = low
        for k in range(low, high):
            passed += cumulative[row, np.uint64(k)] <= threshold
        drawn[i] = passed
    return drawn


@compiled
def guides_of(cumulative: Floats) -> Guides:
    """Guide tables (Chen and Asau, 1974): the first outcome in each equal slice of each row's mass."""
    guides = np.empty((len(cumulative), SLICES), dtype=np.int32)
    for row in range(len(cumulative)):
        outcome, last = 0, cumulative.shape[1] - 1
        for part in range(SLICES):
            while outcome < last and cumulative[row, outcome] <= part / SLICES * cumulative[row, last]:
                outcome += 1
            guides[row, part] = outcome
    return guides


@compiled
def draw_guided(cumulative: Floats, guides: Guides, rows: Ints, uniforms: Floats) -> Ints:
    """`draw_rows` for rows that are drawn from so often that guide tables repay."""
    last = np.uint64(cumulative.shape[1] - 1)
    drawn = np.empty(len(rows), dtype=np.int64)
    for i in range(len(rows)):
        row = np.uint64(rows[i])
        threshold, outcome = (
            uniforms[i] * cumulative[row, last],
            np.uint64(guides[row, np.uint64(uniforms[i] * SLICES)]),
        )
        while outcome < last and cumulative[row, outcome] <= threshold:
            outcome += np.uint64(1)
        drawn[i] = outcome
    return drawn


# Keeping streams of random numbers apart.


def stream(seed: int, *key: int) -> np.random.Generator:
    """One of a seed's independent streams."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def separate(rng: np.random.Generator) -> None:
    """Move a freshly seeded generator far along its stream.

    `reset(seed=0)` and `default_rng(0)` start the same stream. Without this, a policy that draws
    from the second would choose each copy's action with the very number that chose its state.
    """
    rng.bit_generator.state = rng.bit_generator.jumped().state  # type: ignore[attr-defined]
