"""Rewards that depend on where an agent arrives, as a terminal reward does.

Averaged over a cell's few samples they would be noise. Fitted by successor, they are weighted by the
transitions instead, which all steps' samples have estimated.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, lsqr

from mf_agents.mean_field.general_class.samples import Samples
from mf_envs.checks import Floats, Ints

# The successors must explain this share of how the rewards of one cell differ between them.
LEAST_EXPLAINED = 0.5
# The F-statistic from which those differences are more than noise.
LEAST_F = 4.0


def arrival_rewards(samples: Samples) -> Floats:
    """(2, S) the reward for arriving in each state: before the last step, and after it.

    Only differences within a cell count, so each is known up to a constant, which the table takes up.
    """
    branching = (np.diff(samples.first_entries) > 1)[samples.cells]
    last = samples.layout.last[samples.stages[samples.cells]]
    return np.array(
        [_fit(samples, np.flatnonzero(branching & (last == is_last))) for is_last in (False, True)]
    )


def _fit(samples: Samples, entries: Ints) -> Floats:
    nothing = np.zeros(samples.n_states)
    if not len(entries):
        return nothing
    counts, successors = samples.entry_counts[entries], samples.successors[entries]
    cells = np.cumsum(np.diff(samples.cells[entries], prepend=-1) > 0) - 1
    totals, roots = np.bincount(cells, counts), np.sqrt(counts)

    def contrasts(values: Floats) -> Floats:
        return values - (np.bincount(cells, counts * values) / totals)[cells]

    rewards = samples.rewards[entries]
    deviations = contrasts(rewards)
    targets = roots * deviations * (np.abs(deviations) > 1e-12 * np.abs(rewards))
    n_used, energy = len(np.unique(successors)), targets @ targets
    if not energy:
        return nothing
    arrives = csr_array(
        (counts, (successors, np.arange(len(entries)))), shape=(samples.n_states, len(entries))
    )
    design = LinearOperator(
        arrives.shape[::-1],
        matvec=lambda effects: roots * contrasts(effects[successors]),
        rmatvec=lambda residuals: arrives @ contrasts(residuals / roots),
        dtype=np.float64,
    )
    effects, _, _, residual_norm, *_ = lsqr(design, targets, atol=1e-8, btol=1e-8, iter_lim=50)
    unexplained, freedom = residual_norm**2, counts.sum() - len(totals) - n_used
    noise = (unexplained + samples.scatters[entries].sum()) / max(freedom, 1)
    between = energy - (len(entries) - len(totals)) * noise
    is_real = freedom > 0 and energy - unexplained > max(LEAST_F * n_used * noise, LEAST_EXPLAINED * between)
    return effects if is_real else nothing
