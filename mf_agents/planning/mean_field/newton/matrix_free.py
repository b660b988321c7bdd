"""The Newton equations with no Jacobian, for games with many states and a coupling that is not local.

Without the coupling, and with θ = 0, one backward and one forward sweep solve them. What is left is
a fixed point in the change of density that the model's functions see. The generalised conjugate
residual method (Eisenstat, Elman and Schultz, 1983) finds it, at one call of each function for each
node and iteration. It needs no more iterations than the coupling has rank, so a price costs few.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from mf_agents.planning.mean_field.newton.coupling import Coupling
from mf_agents.planning.mean_field.newton.derivatives import Calls
from mf_agents.planning.mean_field.newton.equations import NewtonSystem, closed_classes, over_actions
from mf_agents.planning.mean_field.newton.operators import (
    RowArrays,
    as_matrix,
    by_state,
    expect,
    factorised,
    push,
)
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.numerics.compiling import compiled

# The most numbers that the stored iterations may hold.
MEMORY = 2**26


class Accuracy(NamedTuple):
    """When the iterations stop.

    Attributes:
        share: The residual, as a share of the size of the solution or of the right side.
        iterations: The most that are taken.
        power: Each density's change is measured in units of this power of the density.
    """

    share: float = 0.02
    iterations: int = 300
    power: float = 0.0


ROUGH = Accuracy()


class Response(NamedTuple):
    flow: Floats
    values: Floats
    q: Floats
    occupancy: Floats


class MatrixFreeSystem(NewtonSystem):
    def __init__(
        self,
        crowd: Crowd,
        coupling: Coupling,
        sensitivity: Floats,
        iteration_calls: int,
        accuracy: Accuracy = ROUGH,
    ) -> None:
        super().__init__(crowd, coupling, sensitivity, in_occupancy=False)
        self._iteration_calls, self._accuracy = iteration_calls, accuracy.share
        self._reaction = self.density[..., None] * sensitivity
        self._values = Sweep(crowd, self.weights, is_discounted=True, is_backward=True)
        self._flow = Sweep(crowd, crowd.policy, is_discounted=False, is_backward=False)
        self._seen = Seen(crowd, coupling, accuracy.power)
        self._krylov = Krylov(self._seen.size, accuracy.iterations)

    def _solve(
        self, source: Floats, offset: Floats, inflow: Floats | float
    ) -> Calls[tuple[Floats, Floats, Floats]]:
        inflow = inflow + np.zeros(offset.shape)
        free = self._respond(np.zeros(source.shape), np.zeros(offset.shape), source, offset, inflow)
        seen, _ = yield from self._krylov.solve(
            lambda change: self._seen_in(self._react(change)),
            self._seen_in(free),
            self._accuracy,
            self._iteration_calls,
        )
        reaction = self._react(seen)
        return free.flow + reaction.flow, free.values + reaction.values, free.q + reaction.q

    def _seen_in(self, response: Response) -> Floats:
        within = over_actions(response.occupancy) if self.coupling.by_state else response.occupancy
        return np.append(within, response.flow[self.timeline.leaves]) / self._seen.units

    def _react(self, seen: Floats) -> Response:
        """What the agents would do if the model's functions saw this change of density."""
        effects, shape, pairs = self.coupling.effects, self.weights.shape, self.weights[0].size
        within, last = self._seen.split(seen * self._seen.units)
        q, ahead, inflow = np.zeros((shape[0], pairs)), np.zeros(shape[:2]), np.zeros(shape[:2])
        if "reward" in effects:
            q += effects["reward"].along(within)
        if "transition" in effects:
            changes = effects["transition"].along(within)
            q += changes[:, :pairs]
            inflow += changes[:, pairs:]
        if "terminal" in effects:
            ahead[self.timeline.leaves] = self.timeline.discount * effects["terminal"].along(last)
        return self._respond(q.reshape(shape), ahead, 0.0, np.zeros(shape[:2]), inflow)

    def _respond(
        self, q: Floats, ahead: Floats, source: Floats | float, offset: Floats, inflow: Floats
    ) -> Response:
        """Solve the equations with no coupling, given the changes `q` and `ahead` in the rewards."""
        values, flow = offset.copy(), inflow.copy()
        self._values.pull(q, ahead, values)
        occupancy = q - (values - offset)[..., None]
        occupancy *= self._reaction
        occupancy += source
        self._flow.push(occupancy, flow)
        return Response(flow, values, q, occupancy)


class Seen:
    """What the model's functions see, as one vector: each node's density, and that after each leaf."""

    def __init__(self, crowd: Crowd, coupling: Coupling, power: float) -> None:
        self._within = crowd.present if coupling.by_state else crowd.occupancy.reshape(len(crowd.policy), -1)
        self._last = crowd.flow[crowd.timeline.leaves + 1]
        self.size = self._within.size + self._last.size
        # An invariant density's change comes from a linear solve, which loses the digits of tiny entries.
        smallest = 1e-6 if crowd.timeline.stationary else 1e-100
        self.units = (np.append(self._within, self._last) + smallest) ** power

    def split(self, vector: Floats) -> tuple[Floats, Floats]:
        size = self._within.size
        return vector[:size].reshape(self._within.shape), vector[size:].reshape(self._last.shape)


class Krylov:
    """Solves x = A x + b. The directions tried, and their images, serve every right side b."""

    def __init__(self, size: int, iterations: int) -> None:
        most = min(iterations, size, MEMORY // (2 * size))
        # Both have orthonormal rows, and (I - A) directionsᵀ = imagesᵀ triangle.
        self._directions, self._images = np.empty((2, most, size))
        self._triangle, self.used = np.zeros((most, most)), 0

    def solve(
        self, apply: Callable[[Floats], Floats], right: Floats, accuracy: float, calls: int = 0
    ) -> Generator[int, object, tuple[Floats, bool]]:
        """x, and whether it is as accurate as was asked. It reports `calls` after each iteration."""
        residual, _ = _orthogonalised(right, self._images[: self.used])
        size = np.linalg.norm(right)
        while True:
            error = np.linalg.norm(residual)
            is_solved = error <= accuracy * size and error <= accuracy * np.linalg.norm(self._solution(right))
            if is_solved or self.used == len(self._images) or not self._extend(apply, residual / error):
                return self._solution(right), bool(is_solved)
            residual -= (self._images[self.used - 1] @ residual) * self._images[self.used - 1]
            yield calls

    def amplification(self) -> float:
        """The largest eigenvalue of (I - A)⁻¹ in size, as far as the directions tried can show it."""
        used = self.used
        overlaps = self._images[:used] @ self._directions[:used].T
        inverse = linalg.solve_triangular(self._triangle[:used, :used], overlaps, check_finite=False)
        return float(np.abs(np.linalg.eigvals(inverse)).max(initial=0))

    def _solution(self, right: Floats) -> Floats:
        triangle, coordinates = self._triangle[: self.used, : self.used], self._images[: self.used] @ right
        return (
            linalg.solve_triangular(triangle, coordinates, check_finite=False) @ self._directions[: self.used]
        )

    def _extend(self, apply: Callable[[Floats], Floats], residual: Floats) -> bool:
        """Try the residual's direction or, if that has not changed, the last image's. False if that fails."""
        used = self.used
        for candidate in (residual, *self._images[:used][-1:]):
            direction, _ = _orthogonalised(candidate, self._directions[:used])
            if (novelty := np.linalg.norm(direction)) > 1e-8:
                break
        else:
            return False
        direction /= novelty
        image, overlaps = _orthogonalised(direction - apply(direction), self._images[:used])
        if not (length := np.linalg.norm(image)) > 0:
            return False
        self._directions[used], self._images[used] = direction, image / length
        self._triangle[: used + 1, used], self.used = np.append(overlaps, length), used + 1
        return True


def _orthogonalised(vector: Floats, basis: Floats) -> tuple[Floats, Floats]:
    """The part of `vector` outside an orthonormal basis, and its coordinates in it. Twice is enough."""
    first = basis @ vector
    vector = vector - first @ basis
    second = basis @ vector
    return vector - second @ basis, first + second


class Sweep:
    """Carries a change along the timeline, among agents who choose by `weights` (nodes, S, A).

    Values are pulled back at a discount, and densities pushed on whole. In the adjoint equations it is
    the other way round. A stationary game takes a linear solve in place of a sweep.

    Args:
        conserved: What makes that solve regular if nothing is discounted, in place of `closed_classes`.
    """

    def __init__(
        self,
        crowd: Crowd,
        weights: Floats,
        is_discounted: bool,
        is_backward: bool,
        conserved: tuple[Ints, Ints] | None = None,
    ) -> None:
        self._rows, self._weights, self._timeline = crowd.rows, weights, crowd.timeline
        line, n_states = crowd.timeline, weights.shape[1]
        self._shares = line.discount * line.branching if is_discounted else np.ones(line.n_nodes)
        if line.stationary:
            moves = by_state(weights) @ as_matrix(crowd.rows.at(0), n_states)
            matrix = sparse.eye_array(n_states) - self._shares[0] * moves.T
            if not is_discounted:
                cells = conserved or closed_classes(crowd)
                matrix += sparse.coo_array((np.ones(len(cells[0])), cells), shape=matrix.shape)
            self.solve = factorised(matrix.T if is_backward else matrix)

    def pull(self, q: Floats, ahead: Floats, values: Floats) -> None:
        """In place: q += P ahead, values += weights · q, and ahead += the children's share of values."""
        if self._timeline.stationary:
            ahead[0] = self.solve((ahead + self._shares * (values + over_actions(self._weights * q)))[0])
            q += expect(self._rows, ahead)
            values += over_actions(self._weights * q)
        else:
            _pull(tuple(self._rows), self._timeline.parents, self._shares, self._weights, q, ahead, values)

    def push(self, occupancy: Floats, flow: Floats) -> None:
        """In place: occupancy += weights times the share of the parent's flow, and flow += Pᵀ occupancy."""
        if self._timeline.stationary:
            flow[0] = self.solve((flow + push(self._rows, occupancy))[0])
            occupancy += self._shares * flow[..., None] * self._weights
        else:
            _push(tuple(self._rows), self._timeline.parents, self._shares, self._weights, occupancy, flow)


@compiled
def _pull(
    rows: RowArrays, parents: Ints, shares: Floats, weights: Floats, q: Floats, ahead: Floats, values: Floats
) -> None:
    starts, successors, probabilities, matrices = rows
    n_nodes, n_states, n_actions = weights.shape
    for node in range(n_nodes - 1, -1, -1):
        pattern, matrix = matrices[node] % len(starts), probabilities[matrices[node]]
        means = kernels.expect(starts[pattern], successors[pattern], matrix, ahead[node])
        for state in range(n_states):
            total = values[node, state]
            for action in range(n_actions):
                q[node, state, action] += means[state * n_actions + action]
                total += weights[node, state, action] * q[node, state, action]
            values[node, state] = total
            if parents[node] >= 0:
                ahead[parents[node], state] += shares[node] * total


@compiled
def _push(
    rows: RowArrays, parents: Ints, shares: Floats, weights: Floats, occupancy: Floats, flow: Floats
) -> None:
    starts, successors, probabilities, matrices = rows
    n_nodes, n_states, n_actions = weights.shape
    ones = np.ones(n_states)
    for node in range(n_nodes):
        for state in range(n_states if parents[node] >= 0 else 0):
            arrived = shares[node] * flow[parents[node], state]
            for action in range(n_actions):
                occupancy[node, state, action] += arrived * weights[node, state, action]
        pattern, matrix = matrices[node] % len(starts), probabilities[matrices[node]]
        kernels.push(starts[pattern], successors[pattern], matrix, occupancy[node], ones, flow[node], (), ())
