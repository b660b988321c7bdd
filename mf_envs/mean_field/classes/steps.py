"""One step of many models at once, and the observed transitions that judge them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation.rows import EpisodeRows, Rows
from mf_envs.storage import Storable

if TYPE_CHECKING:
    from scipy.sparse import csr_array


# One step's transitions for n models at once, each kept in the cheapest form that it has.
#
# Row r = s*A + a is the distribution of the next state from state s by action a.


class Step(Protocol):
    def push(self, occupancies: Floats) -> Floats:
        """The next densities (n, S) from the masses (n, S*A) on the rows."""

    def expect(self, values: Floats) -> Floats:
        """Each row's mean (n, S*A) of its model's `values` (n, S)."""

    def probabilities(self, rows: Ints, next_states: Ints) -> Floats:
        """The probabilities (n, k) of k transitions."""

    def dense(self) -> Floats:
        """All rows, as (n, S*A, S)."""


class DenseStep(NamedTuple):
    table: Floats  # (n, S*A, S)

    def push(self, occupancies: Floats) -> Floats:
        return (occupancies[:, None] @ self.table)[:, 0]

    def expect(self, values: Floats) -> Floats:
        return (self.table @ values[:, :, None])[:, :, 0]

    def probabilities(self, rows: Ints, next_states: Ints) -> Floats:
        return self.table[:, rows, next_states]

    def dense(self) -> Floats:
        return self.table


class FactoredStep(NamedTuple):
    """Each row mixes d distributions. Nothing of size S*A*S is formed unless it is asked for."""

    weights: Floats  # (n, S*A, d)
    components: Floats  # (n, d, S)

    def push(self, occupancies: Floats) -> Floats:
        return (occupancies[:, None] @ self.weights @ self.components)[:, 0]

    def expect(self, values: Floats) -> Floats:
        return (self.weights @ (self.components @ values[:, :, None]))[:, :, 0]

    def probabilities(self, rows: Ints, next_states: Ints) -> Floats:
        return np.einsum("nkd,ndk->nk", self.weights[:, rows], self.components[:, :, next_states])

    def dense(self) -> Floats:
        return self.weights @ self.components


class SparseStep(NamedTuple):
    matrix: "csr_array"  # (n*S*A, S), with the models one below the other
    blocks: "csr_array"  # the same entries as a block diagonal (n*S*A, n*S)
    n: int

    def push(self, occupancies: Floats) -> Floats:
        return (occupancies.ravel() @ self.blocks).reshape(self.n, -1)

    def expect(self, values: Floats) -> Floats:
        return (self.blocks @ values.ravel()).reshape(self.n, -1)

    def probabilities(self, rows: Ints, next_states: Ints) -> Floats:
        first_rows = np.arange(self.n)[:, None] * (self.matrix.shape[0] // self.n)
        return self.matrix[(first_rows + rows).ravel(), np.tile(next_states, self.n)].reshape(self.n, -1)

    def dense(self) -> Floats:
        return self.matrix.toarray().reshape(self.n, -1, self.matrix.shape[1])


def stack(models: Sequence[Rows], n_states: int) -> Step:
    """The rows of separately written models as one step."""
    n = len(models)
    if n == 1 and not len(models[0].successors):
        # A large member comes alone, and a copy would cost as much as the rest of its pass.
        return DenseStep(models[0].probabilities.reshape(1, -1, n_states))
    if not any(len(rows.successors) for rows in models):
        return DenseStep(np.array([rows.probabilities for rows in models]).reshape(n, -1, n_states))
    from scipy.sparse import csr_array

    starts, successors, probabilities = EpisodeRows.stack(models).end_to_end()
    shifted = (successors.reshape(n, -1) + n_states * np.arange(n)[:, None]).ravel()
    n_rows = len(starts) - 1
    return SparseStep(
        csr_array((probabilities, successors, starts), shape=(n_rows, n_states)),
        csr_array((probabilities, shifted, starts), shape=(n_rows, n * n_states)),
        n,
    )


# Observed transitions, counted. They are all that a likelihood needs.


@dataclass(frozen=True, eq=False)
class CountedTransitions(Storable, tag="counted-transitions"):
    """k transitions from row s*A + a, in order of their node of the timeline, and how often each was seen.

    With continuous states, rows and next states refer to grid cells, and `positions` (k, d) says
    exactly where each transition began.
    """

    nodes: Ints
    rows: Ints
    next_states: Ints
    counts: Ints
    positions: Floats | None = None

    @classmethod
    def of(
        cls, nodes: Ints, rows: Ints, next_states: Ints, counts: Ints, positions: Floats | None = None
    ) -> "CountedTransitions":
        """From transitions in any order. Equal ones are merged."""
        if positions is not None:
            order = np.argsort(nodes, kind="stable")
            return cls(nodes[order], rows[order], next_states[order], counts[order], positions[order])
        n_rows, n_states = rows.max() + 1, next_states.max() + 1
        keys, which = np.unique((nodes * n_rows + rows) * n_states + next_states, return_inverse=True)
        totals = np.bincount(which, counts).astype(np.int64)
        return cls(keys // (n_rows * n_states), keys // n_states % n_rows, keys % n_states, totals)

    def __add__(self, other: "CountedTransitions") -> "CountedTransitions":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return self.of(*(np.concatenate(pair) for pair in pairs if pair[0] is not None))

    def by_node(self) -> Iterator[tuple[int, slice]]:
        """Each node that occurs, with its span of the arrays."""
        ends = self.nodes.searchsorted(np.arange(self.nodes[-1] + 2)).tolist()
        return ((n, slice(ends[n], ends[n + 1])) for n in range(len(ends) - 1) if ends[n] < ends[n + 1])


@dataclass(frozen=True, eq=False)
class Batch(Storable, tag="transition-batch"):
    """Transitions seen among one `population` (nodes, S, A), or queried at fixed `densities` (nodes, …)."""

    transitions: CountedTransitions
    population: Floats | None
    densities: Floats | None = None

    def appended_to(self, batches: list["Batch"]) -> list["Batch"]:
        """The list with this batch. Each batch costs a flow of every model, so like ones are merged."""
        last = batches[-1] if batches else None
        if last and np.all(last.population == self.population) and np.all(last.densities == self.densities):
            return [
                *batches[:-1],
                Batch(last.transitions + self.transitions, self.population, self.densities),
            ]
        return [*batches, self]
