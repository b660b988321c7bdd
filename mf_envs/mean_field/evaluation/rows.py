"""Transitions in compressed rows, the one form that all kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation import kernels
from mf_envs.numerics import sampling
from mf_envs.numerics.compiling import SMALLEST_THREADED_LOOP, Unroll, unroll
from mf_envs.numerics.sampling import Successors


class Rows(NamedTuple):
    """One step's transitions, as `kernels` describes them. An illegal action's row is all zeros."""

    starts: Ints
    successors: Successors
    probabilities: Floats

    @classmethod
    def of(cls, successors: NDArray[Any], probabilities: Floats) -> "Rows":
        """Rows of one length K, from their `successors` (…, K) and a copy of their probabilities."""
        entries = np.broadcast_to(probabilities, successors.shape).flatten()
        return cls(np.arange(0, entries.size + 1, successors.shape[-1]), successors.ravel(), entries)

    def expect(self, values: Floats) -> Floats:
        """Each row's mean of `values` (S,), as (S*A,)."""
        return kernels.expect(*self, values)

    def push(self, rule: Floats, present: Floats, unrolled: tuple[Unroll, Unroll] = ((), ())) -> Floats:
        """The next density (S,) of agents at `present` (S,) who follow the decision rule (S, A)."""
        arrivals = np.zeros(len(present))
        kernels.push(*self, rule, present, arrivals, *unrolled)
        return arrivals

    def draw(self, rows: Ints, rng: np.random.Generator) -> Ints:
        """A next state for each entry s*A + a of `rows`, which the caller has checked."""
        return sampling.draw_successors(*self, rows, rng.random(len(rows)))

    def row(self, row: int, n_states: int) -> Floats:
        """One row as a distribution (S,)."""
        span = slice(self.starts[row], self.starts[row + 1])
        if len(self.successors):
            return np.bincount(self.successors[span], self.probabilities[span], n_states).astype(np.float64)
        return self.probabilities[span].copy()

    def without_zeros(self) -> "Rows":
        kept = np.flatnonzero(self.probabilities)
        successors = self.successors[kept] if len(self.successors) else kept % self.starts[1]
        return Rows(np.searchsorted(kept, self.starts), successors.astype(np.int32), self.probabilities[kept])

    def transposed(self, n_states: int) -> "Rows":
        """Of sparse rows: row s lists the rows that lead to state s."""
        # Zeros sort past the last state, where nothing reads them.
        successors = np.where(self.probabilities > 0, self.successors, n_states)
        order = np.argsort(successors, kind="stable")
        starts = np.searchsorted(successors[order], np.arange(n_states + 1))
        origins = np.searchsorted(self.starts, order, side="right") - 1
        return Rows(starts, origins.astype(np.int32), self.probabilities[order])

    def dense(self, n_states: int) -> Floats:
        """All rows as a new (S, A, S) array."""
        n_rows = len(self.starts) - 1
        checks.refuse_oversize("a dense transition", n_rows, n_states)
        size = self.starts[-1]
        if not len(self.successors):
            return self.probabilities[:size].reshape(n_states, -1, n_states).copy()
        cells = np.repeat(np.arange(n_rows) * n_states, np.diff(self.starts)) + self.successors[:size]
        summed = np.bincount(cells, self.probabilities[:size], n_rows * n_states).astype(np.float64)
        return summed.reshape(n_states, -1, n_states)


class EpisodeRows(NamedTuple):
    """The transitions of all nodes, as `kernels` describes them."""

    starts: Ints
    successors: Successors
    probabilities: Floats
    matrices: Ints

    def at(self, node: int) -> Rows:
        return self.matrix(self.matrices[node])

    def matrix(self, number: int) -> Rows:
        pattern = number % len(self.starts)
        return Rows(self.starts[pattern], self.successors[pattern], self.probabilities[number])

    @property
    def width(self) -> int:
        """The probabilities that a pass reads at one node."""
        return int(self.probabilities.shape[1])

    @property
    def are_at_hand(self) -> bool:
        """Whether a method may read all rows at each step of its own. A large grid's stand-in may say no."""
        return True

    def equals(self, other: "EpisodeRows") -> bool:
        return all(
            np.array_equal(np.asarray(own), np.asarray(its)) for own, its in zip(self, other, strict=True)
        )

    def common_width(self) -> int:
        """The length of every row, or 0 if they differ."""
        lengths = np.diff(self.starts)
        return int(lengths.max()) if lengths.min() == lengths.max() else 0

    def transposed(self, n_states: int) -> "EpisodeRows":
        matrices = [self.matrix(number).transposed(n_states) for number in range(len(self.probabilities))]
        return EpisodeRows.stack(matrices)._replace(matrices=self.matrices)

    def end_to_end(self) -> Rows:
        """All matrices as one, in which matrix m's rows begin at m*S*A. One call then draws from all."""
        n, width = self.probabilities.shape
        starts = np.append(self.starts[:, :-1] + width * np.arange(n)[:, None], n * width)
        successors = np.tile(self.successors.ravel(), n // len(self.successors))
        return Rows(starts, successors, self.probabilities.ravel())

    @classmethod
    def stack(cls, steps: Sequence[Rows]) -> "EpisodeRows":
        """One matrix for each node."""
        first, matrices = steps[0], np.arange(len(steps))
        width = max(len(step.probabilities) for step in steps)
        checks.refuse_oversize("the transitions", len(steps), width)
        if all(step.starts is first.starts for step in steps):
            probabilities = np.array([step.probabilities for step in steps])
            return cls(first.starts[None], first.successors[None], probabilities, matrices)
        successors = np.zeros((len(steps), width), dtype=np.int32)
        probabilities = np.zeros((len(steps), width))
        for i, step in enumerate(steps):
            size = len(step.probabilities)
            successors[i, :size] = (
                step.successors if len(step.successors) else np.arange(size) % step.starts[1]
            )
            probabilities[i, :size] = step.probabilities
        return cls(np.array([step.starts for step in steps]), successors, probabilities, matrices)


# The forms in which a large game's fixed, sparse transitions are quickest to pass over.
#
# Many transitions are a certain move and then noise, so that all the ways into one *afterstate* have the same
# row (Sutton and Barto, 2018, section 6.8). A pass then takes each afterstate's row once.

# With fewer probabilities than this over all nodes, a pass is over before afterstates are found.
FEWEST_ENTRIES = 2**19
# Afterstates are used if they leave at most this share of the probabilities to be read.
MOST_KEPT = 0.6


@dataclass(frozen=True, eq=False)
class LargeMoves:
    """The transitions as `choices` that lead to afterstates, and the `noise` that leads on from these.

    Where rows seldom repeat, there is no noise, and the choices are the transitions themselves.
    """

    choices: EpisodeRows
    noise: kernels.Noise
    transposed_choices: EpisodeRows
    transposed_noise: kernels.Noise

    @classmethod
    def of(cls, rows: EpisodeRows, n_states: int) -> "LargeMoves | None":
        """None where `rows` are as quick as they are."""
        if not rows.successors.size:
            return None
        is_long = len(rows.matrices) * rows.probabilities.shape[1] >= FEWEST_ENTRIES
        if is_long and len(rows.probabilities) == 1 and (found := _afterstates(rows.at(0), n_states)):
            moves, noise = found
            choices = EpisodeRows.stack([moves])._replace(matrices=rows.matrices)
            transposed = choices.transposed(len(noise.starts) - 1), _unrolled(noise.transposed(n_states))
            return cls(choices, _unrolled(noise), *transposed)
        is_wide = rows.starts.shape[1] > SMALLEST_THREADED_LOOP
        return cls(rows, None, rows.transposed(n_states), None) if is_wide else None

    def forward(self, parents: Ints, policy: Floats, flow: Floats) -> None:
        gather = kernels.gather.for_size(policy[0].size)
        gather(*self.transposed_choices, self._transposed_width, self.transposed_noise, parents, policy, flow)

    @cached_property
    def _transposed_width(self) -> Unroll:
        return unroll(self.transposed_choices.common_width(), FEWEST_ENTRIES)


def _unrolled(rows: Rows) -> kernels.Noise:
    return *rows, unroll(EpisodeRows.stack([rows]).common_width(), FEWEST_ENTRIES)


def _afterstates(rows: Rows, n_states: int) -> tuple[Rows, Rows] | None:
    """The move from each row to its afterstate, and the afterstates' rows. None if that saves too little."""
    keys = rows.expect(np.random.default_rng(0).random(n_states))
    _, examples, groups = np.unique(keys, return_index=True, return_inverse=True)
    # In the order of their first rows, neighbours stay close in memory.
    afterstates, examples = np.argsort(np.argsort(examples))[groups], np.sort(examples)
    noise = _selected(rows, examples)
    if len(keys) + len(noise.probabilities) > MOST_KEPT * len(rows.probabilities):
        return None
    # Rows that differ by less than rounding have one key.
    rebuilt = _selected(noise, afterstates)
    if not all(np.array_equal(rebuilt[part], rows[part]) for part in (0, 1, 2)):
        return None
    return Rows(np.arange(len(keys) + 1), afterstates.astype(np.int32), np.ones(len(keys))), noise


def _selected(rows: Rows, numbers: Ints) -> Rows:
    lengths = np.diff(rows.starts)[numbers]
    starts = np.append(0, lengths.cumsum())
    entries = np.arange(starts[-1]) + np.repeat(rows.starts[numbers] - starts[:-1], lengths)
    return Rows(starts, rows.successors[entries], rows.probabilities[entries])
