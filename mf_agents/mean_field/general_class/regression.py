"""Linear regression with priors that are fitted to the data, by their marginal likelihood."""

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri
from scipy.special import softmax

from mf_agents.core.tools import grouped
from mf_agents.mean_field.general_class.settings import ModelSettings
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.numerics.compiling import compiled

MIXTURE_ITERATIONS = 12


class SparseRegression:
    """Sparse Bayesian learning (MacKay, 1992; Tipping, 2001), with one prior variance for each term.

    The variances and the noise level are fitted together. That of a needless term falls to zero.

    Args:
        gram: (P + 1, P + 1) of the weighted features, with the targets first.
        owners: (P,) each coefficient's term.
        charges: (terms,) about the log evidence that each must gain to stay. One with none always stays.
        freedom: The number of independent samples.
        settings: The iterations.
        allowed: (P,) the coefficients that may be used.

    Attributes:
        means: (P,) the posterior means.
        kept: The coefficients whose prior variance is not zero.
        evidence: The log Bayes factor against all coefficients being zero.
        unexplained: The share of the targets' energy that is left.
    """

    def __init__(
        self,
        gram: Floats,
        owners: Ints,
        charges: Floats,
        freedom: float,
        settings: ModelSettings,
        allowed: Mask | bool = True,
    ) -> None:
        # In these units, a term whose prior variance is 1 is as large as the targets.
        energy, scores, gram = gram[0, 0], gram[0, 1:], gram[1:, 1:]
        sizes = np.sqrt(np.bincount(owners, gram.diagonal()))[owners].clip(1e-150)
        kept: Ints = np.flatnonzero((gram.diagonal() > 0) & (energy > 0) & (freedom > 2) & allowed)
        gram = gram[kept][:, kept] / np.outer(sizes[kept], sizes[kept])
        scores = scores[kept] / sizes[kept] / np.sqrt(energy or 1)
        variances, noise = np.full(len(kept), 0.1), 1e-3 / max(freedom, 1)
        self.means = np.zeros(len(owners))
        for iteration in range(settings.prior_iterations):
            if not len(kept):
                self.kept, self.evidence, self.unexplained = kept, 0.0, 1.0
                return
            ridges, terms = np.maximum(noise / variances, 1e-11), owners[kept]
            root = dpotrf((gram + np.diag(ridges)).T, lower=1, overwrite_a=1)[0]
            root = dtrtri(root, lower=1, overwrite_c=1)[0]
            means = root.T @ (root @ scores)
            self.kept, left = kept, max(1 - means @ scores, 1e-13)
            # The share of each coefficient that the data decide, summed over its term.
            shares = 1 - ridges * np.einsum("ij,ij->j", root, root)
            decided = np.bincount(terms, shares)[terms]
            noise = max(left - ridges @ means**2, 1e-13) / max(freedom - shares.sum(), freedom / 10)
            # Terms that resemble each other share the credit at first, so the charge comes in slowly.
            charge = charges[terms] * min((iteration + 0.2) / 4, 1)
            variances = np.bincount(terms, means**2)[terms] / np.maximum(decided + charge, 1e-9)
            variances += settings.certain_variance * noise * (charge == 0)
            if not (stays := (decided >= 0.05 * charge) & (variances > 1e-3 * noise)).all():
                kept, variances, scores = kept[stays], variances[stays], scores[stays]
                gram = gram[stays][:, stays]
        self.means[self.kept] = means * np.sqrt(energy) / sizes[self.kept]
        self.unexplained = left
        self.evidence = float(np.log(root.diagonal() * np.sqrt(ridges)).sum() - freedom * np.log(left) / 2)


@compiled
def nested_contrasts(
    values: Floats, weights: Floats, inner: Ints, outer: Ints, inner_variance: float, outer_variances: Floats
) -> Floats:
    """Whiten the columns of `values` for errors of three kinds (Fuller and Battese, 1973).

    Each row has its own, of variance 1 / `weights`, one that its `inner` group shares, and one that its
    `outer` group shares. Inner groups lie within outer ones.
    """
    n_rows, n_columns = values.shape
    inner_means, outer_means = np.zeros((inner.max() + 1, n_columns)), np.zeros((outer.max() + 1, n_columns))
    inner_totals = np.bincount(inner, weights)
    inner_kept = 1 / (1 + inner_variance * inner_totals)
    outer_totals = np.bincount(outer, weights * inner_kept[inner])
    inner_roots, outer_roots = np.sqrt(inner_kept), 1 / np.sqrt(1 + outer_variances * outer_totals)
    for i in range(n_rows):
        own, wider = (
            weights[i] / inner_totals[inner[i]],
            weights[i] * inner_kept[inner[i]] / outer_totals[outer[i]],
        )
        for k in range(n_columns):
            inner_means[inner[i], k] += own * values[i, k]
            outer_means[outer[i], k] += wider * values[i, k]
    contrasts = np.empty((n_rows, n_columns))
    for i in range(n_rows):
        root, inner_root, outer_root = np.sqrt(weights[i]), inner_roots[inner[i]], outer_roots[outer[i]]
        for k in range(n_columns):
            near, far = inner_means[inner[i], k], outer_means[outer[i], k]
            contrast = values[i, k] - near + inner_root * (near - far + outer_root * far)
            # What is left of a constant is rounding, which must not pass for a signal.
            contrasts[i, k] = root * contrast * (abs(contrast) > 1e-13 * abs(values[i, k]))
    return contrasts


@compiled
def spread_gram(
    values: Floats, starts: Ints, columns: Ints, targets: Ints, scales: Floats, size: int
) -> Floats:
    """The Gram matrix of a sparse design with `size` columns.

    Its run r of rows has `values[:, columns] * scales[r]` in the columns `targets[r]`, which rise.
    """
    gram = np.zeros((size, size))
    for run in range(len(targets)):
        rows = values[starts[run] : starts[run + 1]]
        block, own_targets, own_scales = rows.T @ rows, targets[run], scales[run]
        for i in range(len(columns)):
            products, sums, scale = block[columns[i]], gram[own_targets[i]], own_scales[i]
            for j in range(i + 1):
                sums[own_targets[j]] += products[columns[j]] * scale * own_scales[j]
    return gram + np.tril(gram, -1).T


def shrunk_means(values: Floats, weights: Floats, groups: Ints, n_groups: int, charge: float) -> Floats:
    """(G,) the posterior means of random effects, averaged over a range of prior variances.

    `charge` is the log odds that there are none. The `weights` count up to a factor.
    """
    precisions, sums = np.bincount(groups, weights, n_groups), np.bincount(groups, weights * values, n_groups)
    seen = np.flatnonzero(precisions)
    powers = np.array([-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12])
    variances = 10.0 ** powers[:, None] / precisions[seen].mean()
    scaled = variances * precisions[seen]
    explained = variances / (1 + scaled) @ sums[seen] ** 2 / max(weights @ values**2, 1e-300)
    evidences = -len(values) * np.log(np.maximum(1 - explained, 1e-14)) - np.log1p(scaled).sum(axis=1)
    # The prior falls with the variance, and zero comes first.
    chances = softmax(
        np.append(
            charge,
            evidences / 2 - np.log(2 + powers.clip(0) ** 2) - 1,
        )
    )[1:]
    return chances @ (variances / (1 + variances * precisions)) * sums


def spectra(matrices: Floats) -> tuple[Floats, Floats]:
    """Eigenvalues and eigenvectors of Gram matrices (G, K, K), with those lost in rounding set to zero."""
    values, vectors = np.linalg.eigh(matrices)
    return np.where(values > 1e-13 * values.max(initial=0), values, 0), vectors


def mixture_posteriors(log_likelihoods: Floats, prior_counts: Floats) -> tuple[Floats, Floats]:
    """Empirical Bayes for n items, each from one of C hypotheses, by expectation-maximisation.

    Args:
        log_likelihoods: (n, C) of each item under each hypothesis.
        prior_counts: (C,) imagined items that belong to each hypothesis.

    Returns:
        The posterior probabilities (n, C), and the hypotheses' fitted shares (C,).
    """
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    shares = prior_counts / prior_counts.sum()
    for _ in range(MIXTURE_ITERATIONS):
        shares = prior_counts + shares * (1 / (likelihoods @ shares) @ likelihoods)
        shares /= shares.sum()
    return likelihoods * shares / (likelihoods @ shares)[:, None], shares


def weighted_sums(features: Floats, weights: Floats, groups: Ints, n_groups: int) -> Floats:
    """(G, K) each group's weighted sum of x."""
    return grouped.products(weights[:, None], features, groups, n_groups)[:, 0]


def group_means(features: Floats, weights: Floats, groups: Ints, n_groups: int) -> Floats:
    """(G, K) each group's weighted mean of x, or zero if it has no weight."""
    totals = np.bincount(groups, weights, n_groups)
    return weighted_sums(features, weights, groups, n_groups) / np.where(totals > 0, totals, 1)[:, None]


def means_of(values: Floats, weights: Floats, groups: Ints) -> Floats:
    """For each value, the weighted mean of its group."""
    return np.bincount(groups, weights * values)[groups] / np.bincount(groups, weights)[groups]
