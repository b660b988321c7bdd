"""Transition probabilities from few samples: rows that look alike share theirs.

On a line or a grid, an action shifts most states by the same amounts. Elsewhere it leads to the same
states from anywhere, or it has no effect at all. Each is a way to tie parameters: the tied rows
share the mean of a Dirichlet prior. Empirical Bayes decides for each row which prior it follows, and how
closely. A row with many samples ends at its own frequencies, whatever its prior.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.special import gammaln, softmax

from mf_agents.mean_field.general_class.regression import mixture_posteriors
from mf_agents.mean_field.general_class.samples import StackedSamples
from mf_agents.mean_field.general_class.settings import ModelSettings
from mf_envs.checks import Floats, Ints


class Tying(NamedTuple):
    """Rows of one family have the same distribution of `successor - origin`, modulo S."""

    families: Ints
    origins: Ints


def ways_to_tie(n_shocks: int, n_states: int, n_actions: int, has_final_state: bool) -> list[Tying]:
    """The ways to tie the rows (shock, state, action)."""
    shocks, states, actions = np.indices((n_shocks, n_states, n_actions)).reshape(3, -1)
    by_action, zeros = shocks * n_actions + actions, np.zeros_like(states)
    found = [
        Tying(by_action, states),
        Tying(by_action, zeros),
        Tying(shocks * n_states + states, zeros),
    ]
    if n_shocks > 1:
        found.append(Tying(states * n_actions + actions, zeros))
    # The final state is never played. In a family of its own it borrows nothing, and so stays put.
    final = has_final_state & (states == n_states - 1)
    return [Tying(np.where(final, families.max() + 1, families), origins) for families, origins in found]


def twin_actions(samples: StackedSamples, least_score: float) -> Ints:
    """(S*A,) for each state and action, the first pair of that state whose action has the same effect.

    Actions that led to the same states are compared within each context (Mantel and Haenszel, 1959), since
    they may have been played at other steps and densities. They differ from a z-score of `least_score`.
    """
    n_states, n_pairs, pairs = samples.n_states, samples.n_states * samples.n_actions, samples.pairs
    counts = csr_array(
        (samples.entry_counts, (pairs[samples.cells], samples.successors)), (n_pairs, n_states)
    )
    seen = _Seen(counts)
    supports = _fingerprints(seen.rows, seen.successors, n_pairs)
    _, firsts, groups = np.unique(np.arange(n_pairs) // samples.n_actions + 1j * supports, True, True)
    strata = np.unique(samples.contexts * n_pairs + groups[pairs], return_inverse=True)[1]
    totals, n_strata = np.bincount(strata, samples.counts)[strata], strata.max() + 1
    shares = samples.entry_counts / totals[samples.cells]
    pooled = csr_array((shares, (strata[samples.cells], samples.successors)), (n_strata, n_states))
    expected, variances = (
        csr_array((samples.counts * factors, (pairs, strata)), (n_pairs, n_strata)) @ pooled
        for factors in (1, (totals - samples.counts) / np.maximum(totals - 1, 1))
    )
    variances.eliminate_zeros()
    squares = np.bincount(groups, ((counts - expected) ** 2 * variances.power(-1)).sum(axis=1))
    freedom = np.bincount(groups, np.maximum(np.diff(variances.indptr) - 1, 0))
    # With few samples side by side, the test would pass any two actions.
    are_alike = (squares < freedom + least_score * np.sqrt(2 * freedom))[groups] & (
        variances.sum(axis=1) > 10
    )
    return np.where(are_alike & are_alike[firsts[groups]], firsts[groups], np.arange(n_pairs))


def smoothed_rows(
    counts: csr_array, tyings: list[Tying], settings: ModelSettings
) -> tuple[csr_array, Floats]:
    """Each row's posterior mean, and its effective sample size.

    Args:
        counts: (rows, S) the transitions seen.
        tyings: The tyings to try; the first is also tried split. A row that was never visited follows
            their priors; without any, it stays at the first one's origin.
        settings: The priors' concentrations, and the limits that keep the rows sparse.
    """
    seen, concentrations = _Seen(counts), np.array(settings.concentrations)
    smallest = settings.smallest_probability
    tyings = [*tyings, _split_by_shifts(tyings[0], seen, settings.fewest_for_shifts)]
    priors = [_TiedPrior(seen, tying, settings) for tying in tyings]
    unrelated = seen.log_likelihoods(np.full(len(seen.counts), 1 / seen.n_states), concentrations[:3, None])
    prior_counts = np.append(np.full(3, 0.5), np.full(len(tyings) * len(concentrations), 0.05))
    for refinement in range(settings.refinements):
        hypotheses = np.hstack([unrelated, *(prior.log_likelihoods() for prior in priors)])
        visited, shares = mixture_posteriors(hypotheses[seen.totals > 0], prior_counts)
        posteriors = np.tile(shares, (len(seen.totals), 1))
        posteriors[seen.totals > 0] = visited
        by_prior = np.split(posteriors[:, 3:], len(tyings), axis=1)
        if refinement < settings.refinements - 1:
            for prior, memberships in zip(priors, by_prior, strict=True):
                prior.refit(memberships)

    # An unrelated row keeps its own frequencies: spreading a little over all states would make it dense.
    own_shares = posteriors[:, :3].sum(axis=1) / np.maximum(seen.totals, 1e-300)
    everyone, sizes = np.arange(len(seen.totals)), np.zeros(len(seen.totals))
    parts = [(seen.rows, seen.successors, own_shares[seen.rows] * seen.counts)]
    for prior, memberships in zip(priors, by_prior, strict=True):
        parts += prior.posterior_means(memberships)
        sizes += (memberships / (1 + seen.totals + prior.concentrations()).T).sum(axis=1)
    sizes = 1 / (sizes + posteriors[:, :3].sum(axis=1) / (1 + seen.totals)) - 1
    rows, successors, masses = map(np.concatenate, zip(*parts, strict=True))
    lent = coo_array((masses, (rows, successors)), shape=counts.shape).tocsr()
    lent.data *= lent.data > smallest
    lent.eliminate_zeros()
    # Every transition that was seen stays possible, and no row is empty.
    lost = everyone[(np.diff(lent.indptr) == 0) & (seen.totals == 0)]
    staying = coo_array((np.ones(len(lost)), (lost, tyings[0].origins[lost])), shape=counts.shape)
    means = (lent + staying + counts.sign() * smallest**2).tocsr()
    means.sort_indices()
    means.data /= np.repeat(means.sum(axis=1), np.diff(means.indptr))
    return means, sizes


def smoothed_start(counts: Floats) -> Floats:
    """The posterior mean of the start distribution, which is often uniform over all states or over some."""
    total, n_seen, n_states = counts.sum(), np.count_nonzero(counts), len(counts)
    priors = np.array([np.full(n_states, 1 / n_states), (counts > 0) / n_seen])
    sizes = (10.0 ** np.arange(-1, 9))[:, None, None] * priors
    concentrations, met = sizes.sum(axis=-1), sizes[..., counts > 0]
    evidences = (gammaln(met + counts[counts > 0]) - gammaln(met)).sum(axis=-1)
    evidences += gammaln(concentrations) - gammaln(concentrations + total)
    # The second prior has to pay for knowing which states occur.
    evidences[:, 1] -= gammaln(n_states + 1) - gammaln(n_seen + 1) - gammaln(n_states - n_seen + 1)
    means = (sizes + counts) / (concentrations + total)[..., None]
    start = np.einsum("cp,cps->s", softmax(evidences), means)
    if start[counts == 0].sum() < 0.5 / total:
        start[counts == 0] = 0
    return start / start.sum()


class _Seen:
    """The transitions that were seen, one entry for each row and successor."""

    def __init__(self, counts: csr_array) -> None:
        entries = counts.tocoo()
        self.rows, self.successors = entries.row.astype(np.int64), entries.col.astype(np.int64)
        self.counts, self.totals, self.n_states = entries.data, counts.sum(axis=1), counts.shape[1]

    def log_likelihoods(self, centres: Floats, concentrations: Floats) -> Floats:
        """(rows, C) under Dirichlet priors with these means (entries,) and concentrations (C, rows or 1)."""
        concentrations = np.broadcast_to(concentrations, (len(concentrations), len(self.totals)))
        sizes = concentrations[:, self.rows] * centres
        by_entry = gammaln(sizes + self.counts) - gammaln(sizes)
        by_row = np.array([np.bincount(self.rows, terms, len(self.totals)) for terms in by_entry])
        return (by_row + gammaln(concentrations) - gammaln(concentrations + self.totals)).T


def _split_by_shifts(tying: Tying, seen: _Seen, fewest: float) -> Tying:
    """Rows at a wall or an edge resemble each other. A row with enough samples shows which kind it is."""
    shifts = (seen.successors - tying.origins[seen.rows]) % seen.n_states
    kinds = _fingerprints(seen.rows, shifts, len(seen.totals)) * (seen.totals >= fewest)
    return tying._replace(families=np.unique(tying.families + 1j * kinds, return_inverse=True)[1])


def _fingerprints(rows: Ints, members: Ints, n_rows: int) -> Floats:
    """(rows,) numbers that are equal where the rows have the same set of members."""
    return np.bincount(rows, np.sqrt(members + np.pi), n_rows).astype(np.float64).round(9)


class _TiedPrior:
    """The prior mean that each family of one tying shares. A row is judged by the rest of its family."""

    def __init__(self, seen: _Seen, tying: Tying, settings: ModelSettings) -> None:
        self._settings, self._concentrations = settings, np.array(settings.concentrations)
        self._seen, self._families, self._origins = seen, *tying
        shifts = (seen.successors - self._origins[seen.rows]) % seen.n_states
        keys, self._keys = np.unique(self._families[seen.rows] * seen.n_states + shifts, return_inverse=True)
        self._key_families, self._key_shifts = np.divmod(keys, seen.n_states)
        self._weigh(4 / (4 + seen.totals))

    def refit(self, memberships: Floats) -> None:
        """Weigh each row's samples by how much they say about the prior mean."""
        totals = np.maximum(self._seen.totals, 1)[:, None]
        shares = (self._concentrations + 1) / (self._concentrations + totals)
        self._weigh((memberships * shares).sum(axis=1))

    def concentrations(self) -> Floats:
        """(C, rows): a prior is no sharper than the samples behind its mean."""
        return 1 / (1 / self._concentrations[:, None] + 1 / (self._others + 0.5))

    def log_likelihoods(self) -> Floats:
        seen = self._seen
        others = np.maximum(self._masses[self._keys] - self._lent, 0)
        centres = (others + 0.5 / seen.n_states) / (self._others[seen.rows] + 0.5)
        return seen.log_likelihoods(centres, self.concentrations())

    def posterior_means(self, memberships: Floats) -> list[tuple[Ints, Ints, Floats]]:
        """This prior's part of the rows' posterior means, as (rows, successors, masses) to be summed."""
        seen, concentrations = self._seen, self.concentrations().T
        own = memberships / (concentrations + seen.totals[:, None])
        shared = (own * concentrations).sum(axis=1) / (self._others + 0.5)
        order = np.lexsort((-self._masses, self._key_families))
        firsts = np.searchsorted(self._key_families, np.arange(self._families.max() + 2))
        borrowers = np.flatnonzero(shared * self._others > 10 * self._settings.smallest_probability)
        widths = np.minimum(np.diff(firsts), self._settings.widest_prior)[self._families[borrowers]]
        rows = np.repeat(borrowers, widths)
        keys = order[
            firsts[self._families[rows]] + np.arange(len(rows)) - np.repeat(widths.cumsum() - widths, widths)
        ]
        successors = (self._origins[rows] + self._key_shifts[keys]) % seen.n_states
        # The prior mean counts the row's own samples, which are taken out again where it lends them.
        ranks = np.argsort(order)[self._keys] - firsts[self._families[seen.rows]]
        returned = self._lent * (ranks < self._settings.widest_prior) * np.isin(seen.rows, borrowers)
        from_own = own.sum(axis=1)[seen.rows] * seen.counts - shared[seen.rows] * returned
        return [(rows, successors, shared[rows] * self._masses[keys]), (seen.rows, seen.successors, from_own)]

    def _weigh(self, weights: Floats) -> None:
        seen = self._seen
        self._lent = weights[seen.rows] * seen.counts
        self._masses = np.bincount(self._keys, self._lent)
        by_row = weights * seen.totals
        self._others = np.maximum(np.bincount(self._families, by_row)[self._families] - by_row, 0)
