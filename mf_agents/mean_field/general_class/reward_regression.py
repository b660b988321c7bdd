"""One Bayesian regression of the rewards on all terms that there is room for."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from mf_agents.mean_field.general_class.features import N_STEPS, OWN_STATE, Feature
from mf_agents.mean_field.general_class.regression import SparseRegression, nested_contrasts, spread_gram
from mf_agents.mean_field.general_class.reward_terms import Source, Term
from mf_agents.mean_field.general_class.samples import StackedSamples
from mf_agents.mean_field.general_class.settings import ModelSettings
from mf_envs.checks import Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class FittedTerms:
    """The sum of the terms.

    Attributes:
        table: (stages, S, A) of those that do not depend on the density.
        coefficients: (regimes or 1, S or 1, A or 1, K) for each feature of the density that the data kept.
    """

    table: Floats
    coefficients: dict[Feature, Floats]

    def add_to(self, rewards: Floats, regimes: Ints, occupancies: Floats) -> None:
        """Add the density's part to the rewards (n, S, A) of n regimes and occupancies."""
        values = {one: one.of(occupancies) for one in {feature.statistic for feature in self.coefficients}}
        for feature, coefficients in self.coefficients.items():
            own = coefficients if len(coefficients) == 1 else coefficients[regimes]
            rewards += np.einsum("...k,...k->...", feature(values[feature.statistic]), own)

    def with_crowding(self, cost: float, n_states: int) -> "FittedTerms":
        """These terms, with a further logarithmic cost of the mass in a state, if that matters at all.

        Too few agents in a state let all others gain by going there, while too many lose only for
        themselves. So where rewards are in doubt, the gap is least for a crowd that is spread a little more.
        """
        if not any(feature.statistic is OWN_STATE for feature in self.coefficients):
            return self
        even = np.full((1, 1, 1), 1 / n_states)
        further = {Feature(OWN_STATE, "steep", even, even): np.full((1, 1, 1, 1), -cost)}
        return FittedTerms(self.table, self.coefficients | further)

    def at_cells(self, samples: StackedSamples) -> Floats:
        """(cells,) the density's part, at the estimated densities."""
        total, places = np.zeros(len(samples.states)), (samples.regimes, samples.states, samples.actions)
        for feature, coefficients in self.coefficients.items():
            values = feature(samples.at_cells(feature.statistic.of(samples.occupancies)), samples.states)
            own = tuple(place % size for place, size in zip(places, coefficients.shape, strict=False))
            total += np.einsum("nk,nk->n", values, coefficients[own])
        return total


class Errors(NamedTuple):
    """The variances of what the terms leave. With an infinite one, only differences within a group count."""

    of_cells: Floats
    misfit_share: float  # of those: the part that is not noise
    between_stages: float = 0.0  # of the reward of one state and action
    between_pairs: float = np.inf  # of the rewards of states and actions; at the last step always infinite


class RewardRegression:
    """Fits terms to the `rewards` of some `cells`, which are in the order of regime, state and action."""

    def __init__(
        self, samples: StackedSamples, cells: Ints, rewards: Floats, settings: ModelSettings
    ) -> None:
        self._samples, self._rewards, self._settings = samples, rewards, settings
        self._shape = (samples.layout.n_regimes, samples.n_states, samples.n_actions)
        pairs, firsts, self._pairs = np.unique(samples.regime_pairs[cells], True, True)
        self._places, self._starts = np.unravel_index(pairs, self._shape), np.append(firsts, len(cells))
        self._rows = np.unique(samples.rows[cells], return_inverse=True)[1]
        self._stages, self._states = samples.stages[cells], samples.states[cells]
        steps = samples.layout.timeline.steps[samples.layout.nodes]
        waves = np.arange(1, min(settings.clock_waves, steps[-1]) + 1)
        clock = np.cos(np.outer((steps + 0.5) / (steps[-1] + 1), np.pi * waves)) / waves
        self._by_stage = {"constant": np.ones((len(steps), 1)), "clock": clock}
        # A curve bends most finely near the present crowd.
        self._near = (distances := samples.distances[samples.contexts[cells]]) <= np.median(distances)
        self._statistic = cache(lambda one: samples.at_cells(one.of(samples.observed), cells))
        self._features: dict[Source, tuple[Feature, Floats]] = {}

    def fit(self, terms: list[Term], errors: Errors, with_findings: bool) -> tuple[FittedTerms, list[str]]:
        """The posterior mean, and the names of the statistics that the data need."""
        settings, (terms, sizes) = self._settings, self._with_room(terms, errors.misfit_share)
        between_pairs = np.where(self._places[0] % 2, np.inf, errors.between_pairs)
        gram, owners = self._gram(terms, sizes, errors, between_pairs), np.repeat(range(len(sizes)), sizes)
        # A misfit is shared by many cells, and does not average out as noise does.
        freedom = float(len(self._rewards) - np.isinf(between_pairs).sum())
        freedom /= 1 + errors.misfit_share * (1 + freedom / settings.misfit_samples)
        # A term with many coefficients has many ways to fit by chance.
        charges = {"certain": 0, "expected": settings.expected_charge, "possible": settings.term_charge}
        likely = np.array([term.likely for term in terms])
        prices = np.array([charges[one] for one in likely]) * np.where(likely == "possible", sizes, 1) ** 0.5
        regression = SparseRegression(gram, owners, prices, freedom, settings)

        table = np.zeros((len(self._samples.layout), *self._shape[1:]))
        coefficients: dict[Feature, Floats] = {}
        for number in np.unique(owners[regression.kept]):
            source, profile, _ = terms[number]
            means = regression.means[owners == number].reshape(-1, self._width(source))
            summed = (means[profile.numbers] * profile.scales[..., None]).sum(axis=-2)
            if isinstance(source, str):
                table += np.einsum("sak,nk->nsa", summed[0], self._by_stage[source])
            else:
                feature = self._features[source][0]
                coefficients[feature] = coefficients.get(feature, 0) + summed
        fitted = FittedTerms(table, coefficients)
        if not (with_findings and coefficients):
            return fitted, []

        # Statistics that move together can stand in for each other, so each must beat all plain rivals.
        names = np.array(["" if isinstance(one, str) else one[0].name for one, _, _ in terms])[owners]
        is_kept = np.isin(owners, owners[regression.kept])
        rivals = is_kept | (sizes[owners] <= self._shape[2])

        def without(columns: Mask) -> SparseRegression:
            return SparseRegression(gram, owners, prices, freedom, settings, rivals & ~columns)

        # Errors in the estimated densities leave a misfit, whose echoes must not be named.
        bar = regression.evidence - settings.decisive_evidence - errors.misfit_share * freedom / 3
        if (blind := without(names != "")).evidence >= bar:
            return fitted, []
        least = regression.unexplained + settings.least_effect * (blind.unexplained - regression.unexplained)
        fits = {str(name): without(names == name) for name in np.unique(names[is_kept]) if name}
        found = [name for name, fit in fits.items() if fit.evidence < bar and fit.unexplained > least]
        return fitted, found or ["the density"]

    def _with_room(self, terms: list[Term], misfit_share: float) -> tuple[list[Term], Ints]:
        """The terms that there is room for, and their numbers of coefficients."""
        # Flexible terms cost time, and come in as the plain ones misfit.
        room = float(np.interp(misfit_share, [0, 0.2], self._settings.most_coefficients))
        room, chosen, sizes = min(room, len(self._rewards) + 30), [], []
        for term in terms:
            size = self._width(term.source) * (int(term.profile.numbers.max()) + 1)
            if 0 < size <= room or term.source == "constant":
                room -= size
                chosen.append(term)
                sizes.append(size)
        return chosen, np.array(sizes)

    def _gram(self, terms: list[Term], sizes: Ints, errors: Errors, between_pairs: Floats) -> Floats:
        """That of generalised least squares, with the rewards first. Terms of one source share its values."""
        n_pairs, values, places = len(between_pairs), [self._rewards[:, None]], {}
        columns, targets, scales = [[0]], [np.zeros((n_pairs, 1), dtype=np.int64)], [np.ones((n_pairs, 1))]
        for (source, profile, _), first in zip(terms, 1 + sizes.cumsum() - sizes, strict=True):
            own = np.arange(self._width(source))
            if source not in places:
                places[source] = sum(one.shape[1] for one in values) + own
                values.append(self._values(source))
            shape = (*self._shape, profile.scales.shape[-1])
            numbers, factors = (np.broadcast_to(one, shape)[self._places] for one in profile)
            columns.append(places[source].tolist() * shape[-1])
            targets.append((first + numbers[..., None] * len(own) + own).reshape(n_pairs, -1))
            scales.append(factors.repeat(len(own), axis=1).astype(np.float64))
        groups = self._rows, self._pairs, errors.between_stages, between_pairs
        contrasts = nested_contrasts(np.hstack(values), 1 / errors.of_cells, *groups)
        layout = np.concatenate(columns), np.hstack(targets), np.hstack(scales)
        return spread_gram(contrasts, self._starts, *layout, 1 + sizes.sum())

    def _width(self, source: Source) -> int:
        if isinstance(source, str):
            return self._by_stage[source].shape[1]
        return N_STEPS if "steps" in source[1] else self._statistic(source[0]).shape[1]

    def _values(self, source: Source) -> Floats:
        """(cells, K) the feature at each cell."""
        if isinstance(source, str):
            return self._by_stage[source][self._stages]
        if source not in self._features:
            values, near = self._statistic(source[0]), self._near
            feature = Feature.of(*source, values[near], self._states[near], self._shape[1])
            self._features[source] = feature, feature(values, self._states)
        return self._features[source][1]
