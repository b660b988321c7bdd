"""A large Markov chain. Iteration suits those that mix fast, and sparse LU those with local moves."""

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from mf_envs.checks import Floats
from mf_envs.mean_field.transitions import Rows

LAZY_STEPS = 300
# One application of the resolvent averages over about 1 / SHIFT steps.
SHIFT = 1e-6
RESOLVENT_STEPS = 1000
SETTLED = 1e-14


class SparseChain:
    """A `MarkovChain`."""

    def __init__(self, rows: Rows, rule: Floats) -> None:
        n_states, size = len(rule), rows.starts[-1]
        weights = rows.probabilities[:size] * np.repeat(rule.ravel(), np.diff(rows.starts))
        entries = (weights, rows.successors[:size], rows.starts[:: rule.shape[1]])
        self._matrix = sparse.csr_array(entries, shape=(n_states, n_states), copy=True)
        self._matrix.eliminate_zeros()
        self._matrix.sum_duplicates()

    def limit(self, initial: Floats) -> Floats:
        density, onward = initial, self._matrix.T.tocsr()
        for _ in range(LAZY_STEPS):
            # Staying put half of the time keeps the limit, and ends any period.
            density, before = (density + onward @ density) / 2, density
            if np.abs(density - before).sum() <= SETTLED / 100:
                return density
        factors = linalg.splu(_less_identity(onward, 1 - SHIFT))
        for _ in range(RESOLVENT_STEPS):
            averaged = np.maximum(factors.solve(density), 0)
            density, before = averaged / averaged.sum(), density
            if np.abs(density - before).sum() <= SETTLED / SHIFT:
                return density
        raise ValueError(
            f"the population has not settled after {RESOLVENT_STEPS / SHIFT:.0e} steps under this policy"
        )

    def values(self, rewards: Floats, discount: float) -> Floats:
        return _solve(_less_identity(self._matrix, discount), rewards)

    def visits(self, initial: Floats, discount: float) -> Floats:
        return np.maximum(_solve(_less_identity(self._matrix.T.tocsr(), discount), initial), 0)


def _less_identity(matrix: sparse.csr_array, factor: float) -> sparse.csc_array:
    return sparse.csc_array(sparse.eye_array(matrix.shape[0]) - factor * matrix)


def _solve(system: sparse.csc_array, right: Floats) -> Floats:
    solution, unfinished = linalg.gmres(system, right, rtol=SETTLED, restart=30, maxiter=10)
    return linalg.splu(system).solve(right) if unfinished else solution
