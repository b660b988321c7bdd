"""Observed transitions, counted. They are all that a likelihood needs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mf_envs.checks import Floats, Ints
from mf_envs.storage import Storable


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
