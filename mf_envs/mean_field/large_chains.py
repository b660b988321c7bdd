"""Large Markov chains, with SciPy. Iteration suits those that mix fast, and elimination the others."""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import gmres, splu

from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.markov_chains import LARGEST_SMALL_CHAIN, DenseChain, long_run
from mf_envs.mean_field.rows import Rows

# Iteration goes on for as long as this many steps halve the distance that is left.
HALVING_STEPS = 50
ROUNDING = 1e-14
# Each round of iterative refinement gains eight digits.
REFINEMENTS, REFINEMENT_TOLERANCE = 4, 1e-8
# A matrix with more non-zeros than this share is quicker to eliminate as a dense one.
DENSE_SHARE = 0.1


class LargeDenseChain(DenseChain):
    """Its discounted sums come from LAPACK."""

    def values(self, rewards: Floats, discount: float) -> Floats:
        return linalg.lu_solve(self._factors(discount), rewards, trans=1, check_finite=False)

    def visits(self, initial: Floats, discount: float) -> Floats:
        return linalg.lu_solve(self._factors(discount), initial, check_finite=False)

    def _factors(self, discount: float) -> tuple[Floats, NDArray[np.int32]]:
        # The transpose needs no pivots, which would spread a large penalty's rounding to all states.
        system = self.matrix().T
        system *= -discount
        system[np.diag_indices_from(system)] += 1
        return linalg.lu_factor(system, overwrite_a=True, check_finite=False)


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
        classes = csgraph.connected_components(self._matrix, connection="strong")[1].astype(np.int64)
        density = _by_iteration(self._matrix, initial, classes)
        return _by_state_reduction(self._matrix, initial, classes) if density is None else density

    def values(self, rewards: Floats, discount: float) -> Floats:
        return _solve_discounted(self._matrix, rewards, discount)

    def visits(self, initial: Floats, discount: float) -> Floats:
        return np.maximum(_solve_discounted(self._matrix.T.tocsr(), initial, discount), 0)


def _by_iteration(matrix: sparse.csr_array, initial: Floats, classes: Ints) -> Floats | None:
    """The long-run density, or None if the chain mixes slowly.

    A density that has stopped moving may still leak, so two random ones must meet in each closed class.
    """
    origins, targets = matrix.nonzero()
    closed = ~np.isin(classes, classes[origins[classes[origins] != classes[targets]]])
    starts = np.random.default_rng(0).random((2, len(initial))) * closed
    one, other = (_scaled(start, classes, np.ones(classes.max() + 1)) for start in starts)
    n_closed = len(np.unique(classes[closed]))
    # With one closed class, all the mass ends there however long that takes.
    densities = np.column_stack([one, other, one if n_closed == 1 else initial])
    onward, distance = matrix.T.tocsr(), np.inf
    while distance > ROUNDING:
        for _ in range(HALVING_STEPS):
            # Staying put half of the time keeps the limit, and ends any period.
            densities = (densities + onward @ densities) / 2
        one, other, population = densities.T
        before, distance = distance, np.abs(one - other).sum() / n_closed + population[~closed].sum()
        if distance > before / 2:
            return None
    return _scaled(one, classes, _masses(population, classes))


def _by_state_reduction(matrix: sparse.csr_array, mass: Floats, classes: Ints) -> Floats:
    """`long_run`, after cutting out many states at a time for as long as the chain stays sparse."""
    moves, rounds = _without_loops(matrix), []
    while len(mass) > LARGEST_SMALL_CHAIN and 0 < moves.nnz < DENSE_SHARE * len(mass) ** 2:
        cut = _cheap_to_cut(moves)
        staying, onward = moves[~cut], moves[cut][:, ~cut]
        leaving, inflows = onward.sum(axis=1), staying[:, cut]
        onward.data /= np.repeat(leaving, np.diff(onward.indptr))
        rounds.append((cut, inflows, leaving, classes))
        moves = _without_loops(staying[:, ~cut] + inflows @ onward)
        mass, classes = mass[~cut] + mass[cut] @ onward, classes[~cut]
    density = long_run(moves.toarray(), mass.copy()) if moves.nnz else mass
    for cut, inflows, leaving, classes in reversed(rounds):
        masses = _masses(density, classes[~cut], classes.max() + 1)
        restored = np.empty(len(cut))
        # The floor keeps the ratio finite.
        restored[~cut], restored[cut] = density, density @ inflows / np.maximum(leaving, 1e-300)
        density = _scaled(restored, classes, masses)
    return density


def _cheap_to_cut(moves: sparse.csr_array) -> Mask:
    """The states whose removal adds fewer moves than any neighbour's would. No two are neighbours."""
    origins, targets = moves.nonzero()
    exits, entries = np.diff(moves.indptr), np.bincount(targets, minlength=moves.shape[0])
    cut = exits > 0
    costs = np.where(cut, exits * entries + np.random.default_rng(0).random(len(cut)), np.inf)
    cut[np.where(costs[origins] > costs[targets], origins, targets)] = False
    return cut


def _without_loops(matrix: sparse.csr_array) -> sparse.csr_array:
    return matrix - sparse.diags_array(matrix.diagonal())


def _masses(density: Floats, classes: Ints, n_classes: int = 0) -> Floats:
    return np.bincount(classes, density, n_classes).astype(np.float64)


def _scaled(density: Floats, classes: Ints, masses: Floats) -> Floats:
    """The density with these masses in its classes, but for those in which it is zero."""
    totals = _masses(density, classes)[classes]
    return np.divide(density, totals, out=np.zeros(len(density)), where=totals > 0) * masses[classes]


def _solve_discounted(matrix: sparse.csr_array, right: Floats, discount: float) -> Floats:
    """Each equation is met to its own rounding, so that one state's large penalty blurs no other's value."""
    system = sparse.eye_array(len(right), format="csr") - discount * matrix
    solution, sizes = np.zeros(len(right)), abs(system)
    for _ in range(REFINEMENTS):
        residuals = right - system @ solution
        residuals[np.abs(residuals) <= ROUNDING / 10 * (sizes @ np.abs(solution))] = 0
        if not residuals.any():
            break
        correction, unfinished = gmres(system, residuals, rtol=REFINEMENT_TOLERANCE, restart=30, maxiter=5)
        if unfinished:
            # The system is diagonally dominant, so it needs no pivots.
            return splu(system.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve(right)
        solution += correction
    return solution
