"""The Newton equations by one sparse LU, for large games whose moves and couplings are both local."""

import numpy as np
from scipy import sparse

from mf_agents.planning.mean_field.newton.coupling import Coupling
from mf_agents.planning.mean_field.newton.derivatives import Calls, Sparse
from mf_agents.planning.mean_field.newton.equations import NewtonSystem, closed_classes
from mf_agents.planning.mean_field.newton.operators import as_matrix, by_state, factorised
from mf_envs.checks import Floats
from mf_envs.mean_field.evaluation.crowd import Crowd


class SparseSystem(NewtonSystem):
    """The blocks of `dense`, each as one matrix over all the nodes' states."""

    def __init__(self, crowd: Crowd, coupling: Coupling, sensitivity: Floats, in_occupancy: bool) -> None:
        super().__init__(crowd, coupling, sensitivity, in_occupancy)
        line, (n_nodes, n_states, n_actions) = self.timeline, crowd.policy.shape
        size, pairs = n_nodes * n_states, n_states * n_actions
        self._moves = moves = sparse.block_diag(
            [as_matrix(crowd.rows.at(node), n_states) for node in range(n_nodes)], format="csr"
        )
        # The unknowns are (dμ', dV). These two matrices take them to dμ and to dV'.
        parents = line.nodes if line.stationary else line.parents
        later = np.flatnonzero(parents >= 0)
        links = sparse.coo_array((np.ones(len(later)), (later, parents[later])), shape=(n_nodes, n_nodes))
        before = sparse.kron(links, sparse.eye_array(n_states), format="csr")
        children = sparse.csr_array(before.T * line.branching.repeat(n_states))
        terminal = self._jacobian("terminal", slice(n_states), n_states)
        ahead = line.discount * sparse.hstack([terminal, children], format="csr")
        before = sparse.hstack([before, sparse.csr_array((size, size))], format="csr")

        of_rewards, of_moves = (
            self._jacobian(name, slice(pairs), pairs) for name in ("reward", "transition")
        )
        self._q = (of_rewards + of_moves) @ before + moves @ ahead
        mean_q = by_state(self.weights) @ self._q
        response = self.density[..., None] * sensitivity
        flows = (
            moves.T @ (sparse.diags_array(response.ravel()) @ self._q)
            - (by_state(response) @ moves).T @ mean_q
            + ((by_state(self.shares) @ moves).T + self._jacobian("transition", slice(pairs, None), n_states))
            @ before
        )
        values = mean_q - sparse.diags_array(self.dilution.ravel()) @ before
        matrix = sparse.eye_array(2 * size) - sparse.vstack([flows, values])
        if line.stationary:
            rows, columns = closed_classes(crowd)
            matrix += sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=matrix.shape)
        self._solve_matrix = factorised(matrix)

    def _solve(
        self, source: Floats, offset: Floats, inflow: Floats | float
    ) -> Calls[tuple[Floats, Floats, Floats]]:
        yield from ()
        arrivals = (self._moves.T @ source.ravel()).reshape(offset.shape) + inflow
        solution = self._solve_matrix(np.append(arrivals, offset))
        flow, values = solution.reshape(2, *offset.shape)
        return flow, values, (self._q @ solution).reshape(source.shape)

    def _jacobian(self, name: str, outputs: slice, height: int) -> sparse.csr_array:
        """These outputs' Jacobians along the diagonal. The terminal reward's are those of the last nodes."""
        n_nodes, n_states = self.density.shape
        shape = (n_nodes * height, n_nodes * n_states)
        if name not in self.coupling.derivatives:
            return sparse.csr_array(shape)
        derivative = self.coupling.derivatives[name]
        assert isinstance(derivative.pattern, Sparse)
        slopes, columns = derivative.slopes[:, outputs], derivative.pattern.columns[outputs]
        nodes, rows, colours = np.nonzero(slopes)
        skipped = n_nodes - len(slopes)
        cells = (skipped + nodes) * height + rows, (skipped + nodes) * n_states + columns[rows, colours]
        return sparse.csr_array((slopes[nodes, rows, colours], cells), shape=shape)
