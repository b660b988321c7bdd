"""The reward as a function of the step and the density: a table, plus terms in the density."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mf_agents.mean_field.estimates.visits import pooled_moments
from mf_agents.mean_field.general_class.arrivals import ArrivalRewards, fit_arrival_rewards
from mf_agents.mean_field.general_class.regression import group_means, means_of
from mf_agents.mean_field.general_class.reward_regression import Errors, FittedTerms, RewardRegression
from mf_agents.mean_field.general_class.reward_table import foreseen_penalties, penalties, smoothed_table
from mf_agents.mean_field.general_class.reward_terms import Levels, Terms
from mf_agents.mean_field.general_class.samples import StackedSamples
from mf_agents.mean_field.general_class.settings import ModelSettings
from mf_envs.checks import Floats, Ints


@dataclass(frozen=True, eq=False)
class FittedReward:
    """The reward is the sum of the `table`, the `terms` and the `arrivals`.

    Attributes:
        table: (stages, S, A).
        terms: The parts that depend on the density.
        findings: What of the density the data show it to depend on, in words.
        arrivals: The part that depends on the state that follows.
        risks: (stages, S, A) the part of the table that guards against penalties on untried actions.
        variances: (stages, S, A) of the table's errors.
        noise: The typical variance of one sample.
        error: That of a state's mean reward, if all states had been visited evenly.
        spread: The standard deviation of the rewards, without penalties.
        has_penalties: Whether some rewards lie far below all the others.
    """

    table: Floats
    terms: FittedTerms
    findings: list[str]
    arrivals: ArrivalRewards
    risks: Floats
    variances: Floats
    noise: float
    error: float
    spread: float
    has_penalties: bool


class CellRewards(NamedTuple):
    """Each cell's mean reward, count, scatter, distance, row and pair, and 1 at the last step."""

    means: Floats
    counts: Floats
    scatters: Floats
    distances: Floats
    rows: Ints
    pairs: Ints
    last: Ints

    def noise(self, settings: ModelSettings) -> Floats:
        """The variance of one of each cell's rewards. It is shrunk from its pair's to the common one."""
        weights, freedom = self._outlier_weights(settings), self.counts - 1
        if not self.scatters.any():
            return np.zeros(len(weights))
        squares, totals = np.bincount(self.pairs, weights * self.scatters), np.bincount(self.pairs, freedom)
        own = squares / np.maximum(totals, 1)
        # A random penalty in a few pairs says nothing about the noise of the others.
        capped = np.minimum(own, 100 * np.median(own[own > 0]))
        common = max(np.average(capped, weights=np.sqrt(totals)), 1e-300)
        # A variance takes more samples to know, the rarer the rewards that make it up.
        surprises = weights * self.scatters - freedom * own[self.pairs]
        prior = 10 + 10 * ((surprises / np.maximum(own, common)[self.pairs]) ** 2).sum() / freedom.sum()
        return ((squares + prior * common) / (totals + prior))[self.pairs] / weights

    def _outlier_weights(self, settings: ModelSettings) -> Floats:
        """Weights that discount the cells with the largest rewards, as far as that leaves the means alone.

        Under symmetric noise it does, and tames heavy tails. Under skewed noise it would be a bias, which
        shows as discounted parts that share a sign. So the more samples there are, the less is discounted.
        """
        weights, counts = np.ones(len(self.means)), self.counts
        if not self.scatters.any():
            return weights
        for _ in range(3):
            deviations = self.means - means_of(self.means, weights * counts, self.rows)
            energies = self.scatters / counts + deviations**2 + 1e-12 * self.scatters.mean()
            caps = np.quantile(energies, 1 - np.array(settings.outlier_shares))
            weights = np.minimum(caps[0] / energies, 1)
        for cap in caps:
            weights = np.minimum(cap / energies, 1)
            parts = (1 - weights) * counts * deviations
            if max(_agreement(parts, groups) for groups in (0 * self.pairs, self.pairs)) < settings.skew:
                return weights
        return np.ones(len(weights))

    def variances(self, noise: Floats) -> Floats:
        """Each mean's noise, plus the multiple of the distance that explains how a row's cells differ."""
        means, distances, rows, last = self.means, self.distances, self.rows, self.last
        noise = noise / self.counts
        # The last step has a multiple of its own, since a terminal reward may be all that is misfitted.
        misfits = np.full(2, np.var(means))
        for _ in range(6):
            weights = 1 / (noise + misfits[last] * distances)
            totals = np.bincount(rows, weights)[rows]
            scores = weights * (means - means_of(means, weights, rows)) ** 2
            # One step of Fisher scoring for the restricted likelihood.
            shares, kept = distances * weights, 1 - weights / totals
            slopes, curvatures = (np.bincount(last, shares * x, 2) for x in (scores - kept, shares * kept))
            changes = np.divide(slopes, curvatures, out=np.zeros(2), where=curvatures > 1e-200)
            misfits = np.maximum(misfits + changes, misfits / 1e3)
        return noise + np.maximum(misfits, misfits.max() / 100)[last] * distances


def _variance_between(
    deviations: Floats, weights: Floats, groups: Ints, fitted: int, least_score: float
) -> float:
    """The variance that a group's `deviations` share, beyond their noise (DerSimonian and Laird, 1986).

    They are residuals from so many `fitted` parameters. Only an excess over `least_score` errors counts.
    """
    totals = np.bincount(groups, weights)
    n_groups = int(np.count_nonzero(totals))
    freedom = max(n_groups - fitted, 1)
    squares = weights @ means_of(deviations, weights, groups) ** 2
    excess = squares - freedom - least_score * np.sqrt(2 * freedom)
    return float(max(excess, 0) / (totals.sum() * freedom / n_groups))


def fit_reward(
    samples: StackedSamples,
    transitions: csr_array,
    known: Floats | float,
    with_terms: bool,
    settings: ModelSettings,
) -> FittedReward:
    """Fit the terms, and then the table to what they leave.

    The densities are estimates, and the terms may have the wrong form. Both errors change little while
    the population does. So the table weighs the cells near the present population most, and there the
    fitted reward is right even if the class is wrong.

    Args:
        samples: The batches.
        transitions: (S*A, S) typical transitions, for congestion at an agent's destination.
        known: (cells,) the part of the reward that is known, at the estimated densities. It is left out.
        with_terms: Whether the rest may depend on the density.
        settings: The priors.
    """
    stages, n_pairs = samples.layout, samples.n_states * samples.n_actions
    shape = (len(stages), samples.n_states, samples.n_actions)
    rows, pairs = samples.rows, samples.regime_pairs
    arrivals = fit_arrival_rewards(samples, settings)
    _, means, scatters = pooled_moments(
        samples.cells,
        samples.first_entries[:-1],
        samples.entry_counts,
        samples.rewards - arrivals.at_entries(samples),
        samples.scatters,
    )

    seen = np.bincount(rows, minlength=len(stages) * n_pairs).reshape(shape) > 0
    by_row = _row_means(means, samples.counts, rows, shape)
    huge = penalties(by_row, seen)
    ordinary = (by_row - huge)[seen]
    spread = float(ordinary.std()) or float(np.abs(ordinary).max()) or 1.0
    # A known reward has its own penalties.
    has_penalties, huge = bool(huge.any()), huge * np.isscalar(known)
    rounding = ((1e-9 * spread) ** 2 + (1e-15 * means) ** 2) * samples.counts
    distances, left = samples.distances[samples.contexts], means - known - huge.flat[rows]
    cells = CellRewards(left, samples.counts, scatters, distances, rows, pairs, samples.regimes % 2)

    terms, findings = FittedTerms(np.zeros(shape), {}), list[str]()
    if with_terms:
        terms, findings = _fit_terms(samples, transitions, cells, rounding, settings)
    cells = cells._replace(means=(left := left - terms.at_cells(samples) - terms.table.flat[rows]))
    noise = cells.noise(settings) + rounding
    weights = 1 / cells.variances(noise)
    # The largest lone reward, in units of its pair's noise, is what one sample might add to any row.
    typical = 1 / means_of(1 / noise, samples.counts, pairs)
    leap = max(float((scatters / typical - 4 * (samples.counts - 1)).max()), 0)
    visits = np.bincount(rows, samples.counts, seen.size).reshape(shape)
    leaps = leap * _row_means(typical, samples.counts, rows, shape) / np.maximum(visits, 1) ** 2
    precisions = np.bincount(rows, weights, seen.size).reshape(shape)
    by_row, (certain, risks) = _row_means(left, weights, rows, shape), foreseen_penalties(huge, seen)
    table, variances = np.zeros(shape), np.zeros(shape)
    # Penalised rows and ordinary ones tell nothing about each other.
    for kind in (certain == 0, certain != 0):
        if precisions[kind].any():
            estimates, errors = smoothed_table(
                by_row, precisions * kind, leaps, stages, settings.table_charge
            )
            table[kind], variances[kind] = estimates[kind], errors[kind]
    pooled = np.bincount(pairs, weights, stages.n_regimes * n_pairs).reshape(-1, *shape[1:])[stages.regimes]
    variances += 1 / (pooled + 1 / spread**2)
    error = float(np.sqrt(np.median(noise) * samples.n_states / samples.counts.sum()))
    return FittedReward(
        table + terms.table + certain + risks,
        terms.with_crowding(settings.crowding_caution * error, samples.n_states),
        findings,
        arrivals,
        risks,
        variances,
        float(np.median(noise)),
        error,
        spread,
        has_penalties,
    )


def _fit_terms(
    samples: StackedSamples,
    transitions: csr_array,
    cells: CellRewards,
    rounding: Floats,
    settings: ModelSettings,
) -> tuple[FittedTerms, list[str]]:
    """Fit twice: the residuals of the plainest terms show how to weigh the cells for all of them."""
    # The cells with the most samples say the most.
    kept = np.argsort(cells.counts, kind="stable")[-settings.most_cells :]
    kept = kept[cells.pairs[kept].argsort(kind="stable")]
    cells, rounding = CellRewards._make(column[kept] for column in cells), rounding[kept]
    states, actions, pairs = samples.states[kept], samples.actions[kept], samples.pairs[kept]
    regression = RewardRegression(samples, kept, cells.means - np.median(cells.means), settings)
    terms = Terms(samples, transitions, settings)

    def errors_and_levels(residuals: CellRewards, rewards: Floats) -> tuple[Errors, Levels]:
        noise = residuals.noise(settings) + rounding
        variances = residuals.variances(noise)
        by_state = _row_means(rewards, 1 / variances, states, (1, samples.n_states, 1))
        by_pair = _row_means(rewards, 1 / variances, pairs, (1, samples.n_states, samples.n_actions))
        return Errors(variances, 1 - float(np.mean(noise / cells.counts / variances))), (by_state, by_pair)

    errors, levels = errors_and_levels(cells, cells.means)
    first, _ = regression.fit(terms.plain(levels) + terms.drifts(), errors, with_findings=False)
    at_mean_density = cells.means - first.at_cells(samples)[kept]
    residuals = at_mean_density - first.table.flat[cells.rows]
    errors, levels = errors_and_levels(cells._replace(means=residuals), at_mean_density)
    # With little noise the table learns each step by itself, and the room is better spent on the density.
    is_exact = errors.misfit_share > 0.5
    has_drifts = bool(first.table.any()) and not is_exact
    residuals = residuals if has_drifts else at_mean_density
    changes = (cells.means - means_of(cells.means, cells.counts, cells.pairs)) ** 2 > rounding
    varies = np.bincount(states, changes, samples.n_states) > 0
    chosen = terms.plain(levels) + terms.drifts() * has_drifts + terms.flexible(levels, varies, is_exact)

    # The crowd's changes over the steps show the slopes well, unless the steps differ in themselves.
    weights = 1 / errors.of_cells
    deviations, n_pairs = residuals - means_of(residuals, weights, cells.pairs), len(np.unique(cells.pairs))
    between_stages = _variance_between(deviations, weights, cells.rows, n_pairs, settings.common_misfit)
    errors = errors._replace(between_stages=settings.stage_caution * between_stages)
    if samples.n_states <= settings.most_states and len(running := np.flatnonzero(cells.last == 0)):
        # The fixed terms explain about what effects of the state, the action and staying put do.
        weights, deviations = 1 / (errors.of_cells + between_stages)[running], residuals[running]
        for groups in 3 * (states, actions, 1 * terms.stays.flat[pairs]):
            deviations = deviations - means_of(deviations, weights, groups[running])
        n_effects = samples.n_states + samples.n_actions
        between_pairs = _variance_between(deviations, weights, cells.pairs[running], n_effects, 0)
        errors, chosen = errors._replace(between_pairs=between_pairs), terms.fixed() + chosen
    return regression.fit(chosen, errors, with_findings=True)


def _row_means(values: Floats, weights: Floats, rows: Ints, shape: tuple[int, ...]) -> Floats:
    return group_means(values[:, None], weights, rows, int(np.prod(shape))).reshape(shape)


def _agreement(parts: Floats, groups: Ints) -> float:
    """The z-score of the products of parts within a group, were their signs a matter of chance."""
    parts = parts / max(np.abs(parts).max(), 1e-300)
    squares = parts**2
    products = (np.bincount(groups, parts) ** 2).sum() - squares.sum()
    return float(
        products / np.sqrt(2 * abs((np.bincount(groups, squares) ** 2).sum() - squares @ squares) + 1e-12)
    )
