"""Observed transitions, counted. They are all that a likelihood needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.observers import Observer
from mf_envs.storage import Storable


@dataclass(frozen=True, eq=False)
class Tally(Storable):
    """k transitions from row s*A + a, in order of their step, and how often each was seen.

    With continuous states, rows and next states refer to grid cells, and `positions` (k, d) says
    exactly where each transition began.
    """

    steps: Ints
    rows: Ints
    next_states: Ints
    counts: Ints
    positions: Floats | None = None

    @classmethod
    def of(
        cls, steps: Ints, rows: Ints, next_states: Ints, counts: Ints, positions: Floats | None = None
    ) -> "Tally":
        """From transitions in any order. Equal ones are merged."""
        if positions is not None:
            order = np.argsort(steps, kind="stable")
            return cls(steps[order], rows[order], next_states[order], counts[order], positions[order])
        n_rows, n_states = rows.max() + 1, next_states.max() + 1
        keys, which = np.unique((steps * n_rows + rows) * n_states + next_states, return_inverse=True)
        totals = np.bincount(which, counts).astype(np.int64)
        return cls(keys // (n_rows * n_states), keys // n_states % n_rows, keys % n_states, totals)

    @classmethod
    def of_episodes(
        cls, states: Any, actions: Ints, observer: Observer, n_actions: int, kept: Any = None
    ) -> "Tally":
        """From `states` (n, H + 1, …) and `actions` (n, H). The mask `kept` (n, H) selects steps."""
        episodes, steps = np.nonzero(np.ones(actions.shape, dtype=bool) if kept is None else kept)
        origins = states[episodes, steps]
        rows = observer.cells(origins) * n_actions + actions[episodes, steps]
        next_states = observer.cells(states[episodes, steps + 1])
        return cls.of(steps, rows, next_states, np.ones_like(steps), origins if origins.ndim == 2 else None)

    def __add__(self, other: "Tally") -> "Tally":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        joined: list[Any] = [
            None if ours is None else np.concatenate([ours, theirs]) for ours, theirs in pairs
        ]
        return Tally.of(*joined)

    def by_step(self) -> Iterator[tuple[int, slice]]:
        """Each step that occurs, with its span of the arrays."""
        ends = self.steps.searchsorted(np.arange(self.steps[-1] + 2)).tolist()
        return ((h, slice(ends[h], ends[h + 1])) for h in range(len(ends) - 1) if ends[h] < ends[h + 1])

    def log_likelihoods(self, chances: Floats) -> Floats:
        """(n,) from each model's probabilities (n, k). An impossible transition gives -inf."""
        with np.errstate(divide="ignore"):
            return np.einsum("nk,k->n", np.log(chances), self.counts.astype(np.float64))
