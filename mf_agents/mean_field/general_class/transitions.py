"""Transitions as a function of the step and the density.

The probabilities of a state and action are the sum of three parts, of which the last two are kept
only where the data call for them:

1. a table that all steps share, smoothed by Dirichlet priors that similar rows share;
2. a linear function of the density;
3. a correction for each stage.
"""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array, csr_array

from mf_agents.core.tools import grouped
from mf_agents.mean_field.general_class import regression
from mf_agents.mean_field.general_class import transition_kernels as kernels
from mf_agents.mean_field.general_class.features import likeliest_successors, principal_axes
from mf_agents.mean_field.general_class.priors import smoothed_rows, twin_actions, ways_to_tie
from mf_agents.mean_field.general_class.samples import PopulationSamples, StackedSamples, Stages
from mf_agents.mean_field.general_class.settings import ModelSettings
from mf_agents.mean_field.general_class.transition_kernels import Cells, LinearRows, Residuals
from mf_envs.checks import Floats, Ints

# Up to this many states, a dense array is made and read sooner than a sparse one.
DENSE_STATES = 40
RANK = 6
# The columns of a row's features. "Ahead" is its likeliest destination; the last two sets are the
# principal components of the density of states, and of states and actions.
HERE, HERE_ROOT, AHEAD, AHEAD_ROOT, OWN_PAIR, OWN_ACTION = range(6)
STATE_TOTALS, PAIR_TOTALS = list(range(6, 6 + RANK)), list(range(6 + RANK, 6 + 2 * RANK))
FEATURE_SETS = (
    [HERE],
    [HERE, HERE_ROOT],
    [AHEAD],
    [AHEAD, AHEAD_ROOT],
    [OWN_PAIR],
    [OWN_ACTION],
    STATE_TOTALS,
    PAIR_TOTALS,
    [HERE, AHEAD, OWN_PAIR, OWN_ACTION, *STATE_TOTALS],
)


@dataclass(frozen=True, eq=False)
class FittedTransitions:
    """The `rows`, in one table or one for each shock, and their effective sample sizes (stages, S, A)."""

    rows: LinearRows
    sample_sizes: Floats

    @property
    def depends_on_density(self) -> bool:
        return self.rows.slopes.shape[1] > 0

    @property
    def depends_on_stage(self) -> bool:
        return len(self.rows.offsets) > 1 or len(self.tables) > 1

    @property
    def needs_actions(self) -> bool:
        return self.depends_on_density and bool(
            self.rows.slopes[:, [OWN_PAIR, OWN_ACTION, *PAIR_TOTALS]].any()
        )

    @cached_property
    def tables(self) -> list[csr_array]:
        """The transitions (S*A, S) at typical densities."""
        rows, n_pairs = self.rows, len(self.rows.axes)
        whole = csr_array(
            (rows.table, rows.successors, rows.starts), shape=(len(rows.places), self.sample_sizes.shape[1])
        )
        return [whole[first : first + n_pairs] for first in range(0, len(rows.places), n_pairs)]

    def at(self, stage: int, shock: int, density: Floats) -> csr_array | Floats:
        """The transition at a density (S,) or (S, A), in the form that a model reads soonest."""
        if len(density) > DENSE_STATES:
            return self.sparse_at(stage, shock, density)
        return kernels.dense(self.rows[:], stage, shock, density.reshape(1, len(density), -1))

    def sparse_at(self, stage: int, shock: int, density: Floats) -> csr_array:
        matrix = copy.copy(self.tables[shock % len(self.tables)])
        matrix.data = kernels.probabilities(self.rows, stage, shock, density.reshape(1, len(density), -1))
        return matrix

    def densities(
        self, batch: PopulationSamples, initial: Floats, stages: Stages, model_samples: float = np.inf
    ) -> Floats:
        """The density (nodes, S) of a batch's population.

        Each row moves its mass by the batch's own samples, and by `model_samples` more from the model.
        """
        visits, line = batch.visits, stages.timeline
        seen = (visits.rows, visits.successors, visits.counts / model_samples)
        nodes = (line.parents, stages.of_node, line.shocks)
        return kernels.densities(self.rows, nodes, seen, initial, batch.population)


def fit_transitions(samples: StackedSamples, settings: ModelSettings) -> FittedTransitions:
    """One table for all shocks, unless the stages then prove to differ."""
    shared = _TransitionRegression(samples, 1, settings).fit()
    if shared.depends_on_stage and samples.layout.n_shocks > 1:
        return _TransitionRegression(samples, samples.layout.n_shocks, settings).fit()
    return shared


class _TransitionRegression:
    def __init__(self, samples: StackedSamples, n_tables: int, settings: ModelSettings) -> None:
        n_pairs = samples.n_states * samples.n_actions
        self._samples, self._tables = samples, samples.layout.shocks % n_tables
        self._settings = settings
        self._shape = (n_tables * n_pairs, samples.n_states)
        twins = twin_actions(samples, settings.common_misfit)
        self._twins = (np.arange(n_tables)[:, None] * n_pairs + twins).ravel()
        self._own_rows = self._tables[samples.stages] * n_pairs + samples.pairs
        self._rows = self._twins[self._own_rows]
        self._tyings = ways_to_tie(n_tables, samples.n_states, samples.n_actions, samples.has_final_state)
        self._axes = _principal_components(samples)
        self._statistics = kernels.statistics(samples.observed, self._axes)
        # On its way from the start a stationary crowd is far from all samples, where a slope may trap it.
        lowest, highest = self._statistics.min(axis=0), self._statistics.max(axis=0)
        margin = settings.extrapolation * (highest - lowest) if samples.layout.timeline.stationary else np.inf
        self._bounds = np.array([lowest - margin, highest + margin])

    def fit(self) -> FittedTransitions:
        samples, settings = self._samples, self._settings
        seen = (self._rows[samples.cells], samples.successors)
        counts = coo_array((samples.entry_counts, seen), shape=self._shape).tocsr()
        table, sample_sizes = smoothed_rows(counts, self._tyings, settings)
        starts, successors = table.indptr.astype(np.int64), table.indices.astype(np.int64)
        no_offsets, no_slopes = np.zeros((1, table.nnz)), np.zeros((table.nnz, 0))
        places = _places(table, samples.n_actions)
        rows = LinearRows(
            starts, successors, table.data, no_offsets, no_slopes, places, self._axes, self._bounds
        )
        slots = (_owners(starts) * samples.n_states + successors).searchsorted(
            seen[0] * samples.n_states + seen[1]
        )
        entries = (samples.first_entries, slots, samples.entry_counts)
        cells = Cells(self._rows, samples.stages, samples.contexts, *entries)

        def residuals_of(rows: LinearRows) -> Residuals:
            return kernels.residuals(rows, cells, self._statistics, len(samples.layout))

        # The density changes with the step, and must not be blamed for what the clock does. So all that
        # differs between stages is first put down to the clock, and then only what the slopes leave.
        plain, residuals = rows, residuals_of(rows)
        between_stages = _between_stages(rows, residuals, settings)
        for _ in range(2 if between_stages.any() else 1):
            sloped = self._with_slopes(plain, cells, counts, between_stages)
            if sloped is plain:
                break
            rows, residuals = sloped, residuals_of(sloped)
            between_stages = _between_stages(rows, residuals, settings)
        if between_stages.any():
            shares = between_stages / (1 + between_stages * residuals.counts)
            rows = rows._replace(offsets=rows.offsets + residuals.sums * shares[:, _owners(starts)])
        # A row that differs between stages counts as little more than its own stage's samples.
        sample_sizes = np.minimum(sample_sizes, residuals.counts + 1 / np.maximum(between_stages, 1e-12))
        # Twins keep their own shares of the samples, so that probes go on testing whether they are alike.
        own = np.bincount(self._own_rows, samples.counts, len(self._twins)) + 1e-9
        sample_sizes = sample_sizes[:, self._twins] * own / np.bincount(self._twins, own)[self._twins]
        sample_sizes = sample_sizes.reshape(len(self._tables), -1, *samples.observed.shape[1:])
        return FittedTransitions(
            rows.take(self._twins), sample_sizes[np.arange(len(self._tables)), self._tables]
        )

    def _moments(
        self, rows: LinearRows, cells: Cells, between_stages: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Each row's mean features and centred Gram matrix, and each cell's centred features.

        Where a row differs `between_stages`, only the differences within a stage count in full.
        """
        samples, n_rows = self._samples, len(rows.places)
        masses = samples.counts
        features = self._statistics[cells.contexts[:, None], rows.places[cells.rows]]
        centres = regression.group_means(features, masses, cells.rows, n_rows)
        if not between_stages.any():
            whitened = scored = features - centres[cells.rows]
        else:
            keys, groups = np.unique(cells.stages * n_rows + cells.rows, return_inverse=True)
            owners, totals = keys % n_rows, np.bincount(groups, masses)
            kept = 1 / (1 + self._settings.stage_caution * between_stages[owners] * totals)[:, None]
            by_stage = regression.group_means(features, masses, groups, len(keys))
            between = by_stage - regression.group_means(by_stage, totals * kept[:, 0], owners, n_rows)[owners]
            within = features - by_stage[groups]
            whitened, scored = within + (np.sqrt(kept) * between)[groups], within + (kept * between)[groups]
        weighted = whitened * np.sqrt(masses)[:, None]
        grams = grouped.products(weighted, weighted, cells.rows, n_rows)
        return centres, grams, scored

    def _with_slopes(
        self, rows: LinearRows, cells: Cells, counts: csr_array, between_stages: Floats
    ) -> LinearRows:
        totals, widths = counts.sum(axis=1), np.diff(counts.indptr)
        testable = (totals >= self._settings.fewest_samples) & (widths > 1)
        if not testable.any():
            return rows
        centres, grams, scored = self._moments(rows, cells, between_stages)
        samples, n_entries = self._samples, len(rows.table)
        sums = regression.weighted_sums(scored[samples.cells], cells.counts, cells.slots, n_entries)
        # Each feature is measured in its spread, and the components of one set in their common spread.
        spreads = np.einsum("rkk->k", grams[testable]) / totals[testable].sum()
        spreads[STATE_TOTALS], spreads[PAIR_TOTALS] = spreads[STATE_TOTALS].sum(), spreads[PAIR_TOTALS].sum()
        units = np.where(spreads > 1e-20, 1 / np.sqrt(spreads + 1e-300), 0)
        owners = _owners(rows.starts)
        entries = np.flatnonzero(testable[owners])
        # Rare successors are far from normal. One that came at a far density must not pass for a slope.
        reaches = scored**2 @ units**2 + 1e-300
        far_counts = np.bincount(cells.slots, cells.counts * reaches[samples.cells], n_entries)[entries]
        far_shares = far_counts / np.bincount(cells.rows, samples.counts * reaches)[owners[entries]]
        noise = np.sqrt(np.maximum(rows.table[entries], far_shares) + 2 / totals[owners[entries]])[:, None]
        standardised = _posterior_slopes(
            grams[testable] * units * units[:, None],
            sums[entries] * units / noise,
            (testable.cumsum() - 1)[owners[entries]],
            widths[testable] - 1,
            self._settings,
        )
        if standardised is None:
            return rows
        slopes = np.zeros(sums.shape)
        slopes[entries] = standardised * units * noise
        return rows._replace(slopes=slopes, offsets=-(slopes * centres[owners]).sum(axis=1)[None])


def _posterior_slopes(
    grams: Floats, scores: Floats, owners: Ints, freedom: Ints, settings: ModelSettings
) -> Floats | None:
    """Average each row's ridge regressions over feature sets and priors; None if no row needs any.

    Args:
        grams: (rows, F, F) of the centred features.
        scores: (entries, F) the features summed over each successor's samples, in units of their noise.
        owners: (entries,) each entry's row.
        freedom: (rows,) the number of free probabilities.
        settings: The priors.
    """
    evidences, estimates = [np.zeros((1, len(grams)))], []
    variances = np.array(settings.slope_variances)[:, None, None]
    for columns in FEATURE_SETS:
        spectrum, axes = regression.spectra(grams[:, columns][:, :, columns])
        projections = np.einsum("ekj,ek->ej", axes[owners], scores[:, columns])
        energies = regression.weighted_sums(projections**2, np.ones(len(owners)), owners, len(grams))
        scaled = variances * spectrum
        shrinkages = variances / (1 + scaled)
        evidences.append(((shrinkages * energies).sum(axis=-1) - freedom * np.log1p(scaled).sum(axis=-1)) / 2)
        estimates.append((axes, projections, shrinkages))
    hypotheses = np.concatenate(evidences).T
    prior_counts = np.append(1, np.full(hypotheses.shape[1] - 1, 1 / hypotheses.shape[1]))
    posteriors, shares = regression.mixture_posteriors(hypotheses, prior_counts)
    if (np.log(shares[0]) - np.log(posteriors[:, 0] + 1e-300)).sum() < settings.decisive_evidence:
        return None
    slopes = np.zeros_like(scores)
    by_set = np.split(np.where(posteriors > 0.02, posteriors, 0)[:, 1:], len(FEATURE_SETS), axis=1)
    for columns, weights, (axes, projections, shrinkages) in zip(
        FEATURE_SETS, by_set, estimates, strict=True
    ):
        shrunk = np.einsum("rv,vrj->rj", weights, shrinkages)[owners] * projections
        slopes[:, columns] += np.einsum("ekj,ej->ek", axes[owners], shrunk)
    return slopes


def _between_stages(rows: LinearRows, residuals: Residuals, settings: ModelSettings) -> Floats:
    """(rows,) the variance that the samples of one stage share, over that of one sample, if significant.

    If the stages are alike, the product of two samples' residuals has mean zero.
    """
    owners = _owners(rows.starts)
    # What all stages share is the prior's pull on the table, and no difference between them.
    shares = (residuals.counts / residuals.counts.sum(axis=0).clip(1))[:, owners]
    centred = residuals.sums - shares * residuals.sums.sum(axis=0)
    products = np.bincount(owners, (centred**2).sum(axis=0)) - residuals.squares
    couples = (residuals.counts * (residuals.counts - 1)).sum(axis=0)
    squares, cubes = np.bincount(owners, rows.table**2), np.bincount(owners, rows.table**3)
    if_equal = couples * (1 - squares)
    # Few couples, or rare successors, give heavy tails, for which the constant allows.
    errors = np.sqrt(2 * couples * np.maximum(squares - 2 * cubes + squares**2, 0) + 1)
    alone = products > settings.row_misfit * errors
    # The most visited rows must not decide for all.
    shares = ~alone / errors
    together = shares @ products > settings.common_misfit * np.sqrt(
        max(int(np.count_nonzero(shares * if_equal > 0.1)), 1)
    )
    common = shares @ products / max(float(shares @ if_equal), 1e-12) if together else 0.0
    correlations = np.minimum(np.where(alone, products / np.maximum(if_equal, 1e-12), common), 0.99)
    return correlations / (1 - correlations)


def _principal_components(samples: StackedSamples) -> Floats:
    occupancies, weights = samples.observed, 1 / (1 + samples.distances)
    of_states = principal_axes(occupancies.sum(axis=2), weights, RANK).repeat(samples.n_actions, axis=0)
    of_pairs = principal_axes(occupancies.reshape(len(weights), -1), weights, RANK)
    return np.hstack([np.pad(axes, ((0, 0), (0, RANK - axes.shape[1]))) for axes in (of_states, of_pairs)])


def _owners(starts: Ints) -> Ints:
    """The row of each entry of compressed rows."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _places(table: csr_array, n_actions: int) -> Ints:
    """Where each row's features lie in the result of `kernels.statistics`."""
    n_states, owners = table.shape[1], _owners(table.indptr.astype(np.int64))
    pairs = np.arange(table.shape[0]) % (n_states * n_actions)
    states, actions = np.divmod(pairs, n_actions)
    ahead = likeliest_successors(table, table.indices != states[owners])
    first_action = 2 * n_states + n_states * n_actions
    local = [states, n_states + states, ahead, n_states + ahead, 2 * n_states + pairs, first_action + actions]
    components = np.broadcast_to(first_action + n_actions + np.arange(2 * RANK), (len(pairs), 2 * RANK))
    return np.ascontiguousarray(np.column_stack([*local, components]), dtype=np.int64)
