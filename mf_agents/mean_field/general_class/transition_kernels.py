"""Compiled loops over transitions that are linear in a few features of the density."""

from typing import NamedTuple

import numpy as np

from mf_envs.checks import Floats, Ints
from mf_envs.numerics.compiling import compiled


class LinearRows(NamedTuple):
    """One or more tables of S*A compressed rows. An entry is a row with one of its successors.

    An entry's probability is `table + offsets + slopes @ features`, cut at zero and normalised.
    """

    starts: Ints  # (rows + 1,) where each row's entries begin
    successors: Ints  # (entries,)
    table: Floats  # (entries,) the probabilities at each row's typical density
    offsets: Floats  # (stages or 1, entries) each stage's correction, with the slopes' intercepts
    slopes: Floats  # (entries, features), with no columns if the density has no effect
    places: Ints  # (rows, features) where each row's features lie among the `statistics`
    axes: Floats  # (S*A, components) the weights of the density's principal components
    bounds: Floats  # (2, statistics) beyond which each has no further effect

    def take(self, rows: Ints) -> "LinearRows":
        widths = np.diff(self.starts)[rows]
        starts = np.append(0, widths.cumsum())
        entries = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], widths)
        by_entry = self.successors[entries], self.table[entries], self.offsets.take(entries, axis=1)
        return LinearRows(starts, *by_entry, self.slopes[entries], self.places[rows], self.axes, self.bounds)


class Cells(NamedTuple):
    """The cells of `StackedSamples`, and their entries."""

    rows: Ints
    stages: Ints
    contexts: Ints
    first_entries: Ints
    slots: Ints  # each entry's place in `LinearRows`
    counts: Floats  # each entry's samples


@compiled
def statistics(occupancies: Floats, axes: Floats) -> Floats:
    """For each occupancy (S, A): the masses of states, their roots, those of pairs and of actions, and
    the principal components. An occupancy (S, 1) stands for a density of states alone.
    """
    n_contexts, n_states, n_given = occupancies.shape
    n_actions, first_action = len(axes) // n_states, 2 * n_states + len(axes)
    out = np.zeros((n_contexts, first_action + n_actions + axes.shape[1]))
    for i in range(n_contexts):
        for state in range(n_states):
            for action in range(n_given):
                mass, pair = occupancies[i, state, action], state * n_actions + action
                out[i, state] += mass
                out[i, 2 * n_states + pair] = mass
                out[i, first_action + action] += mass
                for k in range(axes.shape[1]):
                    out[i, first_action + n_actions + k] += mass * axes[pair, k]
            # The offset keeps the slope finite in an empty state.
            out[i, n_states + state] = np.sqrt(max(out[i, state], 0) + 0.01 / n_states)
    return out


@compiled
def probabilities(rows: LinearRows, stage: int, shock: int, occupancy: Floats) -> Floats:
    """The entries of one shock's table, at a stage and an occupancy (1, S, A)."""
    first_row = shock * len(rows.axes) % len(rows.places)
    stop = first_row + len(rows.axes)
    values = statistics(occupancy, rows.axes) if rows.slopes.shape[1] else np.zeros((1, 1))
    for k in range(values.shape[1]):
        values[0, k] = min(max(values[0, k], rows.bounds[0, k]), rows.bounds[1, k])
    out = np.empty(rows.starts[stop] - rows.starts[first_row])
    _predict(rows, first_row, stop, stage % len(rows.offsets), values, 0, out)
    return out


@compiled
def dense(
    fields: tuple[Ints, Ints, Floats, Floats, Floats, Ints, Floats, Floats],
    stage: int,
    shock: int,
    occupancy: Floats,
) -> Floats:
    """`probabilities` as (S, A, S). The rows come as a plain tuple, which Numba reads sooner."""
    rows = LinearRows(*fields)
    entries, n_pairs, n_states = (
        probabilities(rows, stage, shock, occupancy),
        len(rows.axes),
        occupancy.shape[1],
    )
    first_row, out = shock * n_pairs % len(rows.places), np.zeros((n_pairs, n_states))
    for pair in range(n_pairs):
        for entry in range(rows.starts[first_row + pair], rows.starts[first_row + pair + 1]):
            out[pair, rows.successors[entry]] = entries[entry - rows.starts[first_row]]
    return out.reshape(n_states, -1, n_states)


@compiled
def _predict(
    rows: LinearRows, first_row: int, stop: int, stage: int, values: Floats, context: int, out: Floats
) -> None:
    starts, _, table, offsets, slopes, places, _, _ = rows
    first = starts[first_row]
    for row in range(first_row, stop):
        total = 0.0
        for entry in range(starts[row], starts[row + 1]):
            probability = table[entry] + offsets[stage, entry]
            for k in range(slopes.shape[1]):
                probability += slopes[entry, k] * values[context, places[row, k]]
            out[entry - first] = max(probability, 1e-9 * table[entry])
            total += out[entry - first]
        for entry in range(starts[row], starts[row + 1]):
            out[entry - first] /= total


@compiled
def densities(
    rows: LinearRows,
    nodes: tuple[Ints, Ints, Ints],
    seen: tuple[Ints, Ints, Floats],
    initial: Floats,
    policy: Floats,
) -> Floats:
    """The density (nodes, S) of a population that follows `policy`.

    Args:
        rows: The transitions. Each row counts as one sample.
        nodes: Each node's parent, stage and shock.
        seen: The rows, successors and counts of further samples, as in `Visits`.
        initial: The start distribution.
        policy: (nodes, S, A).
    """
    (parents, stages, shocks), (seen_rows, seen_successors, counts) = nodes, seen
    n_nodes, n_states, n_actions = policy.shape
    present, arrivals = np.zeros((n_nodes, n_states)), np.zeros((n_nodes, n_states))
    occupancy, sample, n_pairs = np.empty((1, n_states, n_actions)), 0, n_states * n_actions
    for node in range(n_nodes):
        for state in range(n_states):
            present[node, state] = initial[state] if parents[node] < 0 else arrivals[parents[node], state]
            for action in range(n_actions):
                occupancy[0, state, action] = present[node, state] * policy[node, state, action]
        predicted = probabilities(rows, stages[node], shocks[node], occupancy)
        first_row = shocks[node] * n_pairs % len(rows.places)
        for pair in range(n_pairs):
            first_sample, total = sample, 1.0
            while sample < len(seen_rows) and seen_rows[sample] == node * n_pairs + pair:
                total += counts[sample]
                sample += 1
            mass = occupancy[0, pair // n_actions, pair % n_actions] / total
            for k in range(first_sample, sample):
                arrivals[node, seen_successors[k]] += mass * counts[k]
            for entry in range(rows.starts[first_row + pair], rows.starts[first_row + pair + 1]):
                arrivals[node, rows.successors[entry]] += mass * predicted[entry - rows.starts[first_row]]
    return present


class Residuals(NamedTuple):
    """Sums over samples of the residual, which is the indicator of the next state less its probability."""

    sums: Floats  # (stages, entries) of the residuals
    counts: Floats  # (stages, rows) the number of samples
    squares: Floats  # (rows,) of the squared residuals


@compiled
def residuals(rows: LinearRows, cells: Cells, values: Floats, n_stages: int) -> Residuals:
    n_rows, n_entries = len(rows.places), len(rows.table)
    sums, counts = np.zeros((n_stages, n_entries)), np.zeros((n_stages, n_rows))
    squares, predicted = np.zeros(n_rows), np.empty(n_entries)
    for cell in range(len(cells.rows)):
        row, stage = cells.rows[cell], cells.stages[cell]
        _predict(rows, row, row + 1, stage % len(rows.offsets), values, cells.contexts[cell], predicted)
        first, n = rows.starts[row], 0.0
        for entry in range(cells.first_entries[cell], cells.first_entries[cell + 1]):
            count, slot = cells.counts[entry], cells.slots[entry]
            n += count
            sums[stage, slot] += count
            squares[row] += count * (1 - 2 * predicted[slot - first])
        for k in range(rows.starts[row + 1] - first):
            sums[stage, first + k] -= n * predicted[k]
            squares[row] += n * predicted[k] ** 2
        counts[stage, row] += n
    return Residuals(sums, counts, squares)
