"""The Newton equations by block elimination along the timeline, in O(nodes · S³).

Each node is reduced to four (S, S) blocks: dμ' = F dμ + M dV' + f and dV = E dμ + B dV' + c. From the
leaves to the root, a Riccati recursion then finds the matrix G and vector g for which dV = G dμ + g.
"""

import numpy as np

from mf_agents.planning.mean_field.newton.coupling import Coupling
from mf_agents.planning.mean_field.newton.derivatives import Calls
from mf_agents.planning.mean_field.newton.equations import NewtonSystem, closed_classes
from mf_agents.planning.mean_field.newton.operators import changes_before, dense_solver, expect, push
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.models.timeline import Timeline
from mf_envs.numerics.compiling import compiled


class DenseSystem(NewtonSystem):
    def __init__(self, crowd: Crowd, coupling: Coupling, sensitivity: Floats, in_occupancy: bool) -> None:
        super().__init__(crowd, coupling, sensitivity, in_occupancy)
        n_nodes, n_states, n_actions = crowd.policy.shape
        rows, pairs = crowd.rows, n_states * n_actions
        nodes = range(n_nodes if len(rows.probabilities) > 1 else 1)
        moves = np.array([rows.at(node).dense(n_states) for node in nodes]).reshape(-1, pairs, n_states)
        jacobians = {name: part.pattern.dense(part.slopes) for name, part in coupling.derivatives.items()}
        size = n_states if coupling.by_state else pairs
        self._q_slopes = jacobians.get("reward", np.zeros((1, pairs, size)))
        self._arrival_slopes = np.zeros((1, n_states, size))
        if "transition" in jacobians:
            self._q_slopes = self._q_slopes + jacobians["transition"][:, :pairs]
            self._arrival_slopes = jacobians["transition"][:, pairs:]

        # The occupancy's response to dμ and to dV', side by side.
        responses = np.zeros((n_nodes, n_states, n_actions, 2 * n_states))
        responses[:, np.arange(n_states), :, np.arange(n_states)] = self.shares.transpose(1, 0, 2)
        responses = responses.reshape(n_nodes, pairs, -1)
        responses[..., n_states:] = self._respond(moves)
        value_blocks = np.zeros((n_nodes, n_states, 2 * n_states))
        value_blocks[..., n_states:] = self._mean(moves)
        value_blocks[:, np.arange(n_states), np.arange(n_states)] = -self.dilution
        if coupling.by_state:
            responses[..., :n_states] += self._respond(self._q_slopes)
            flow_blocks = moves.mT @ responses
            flow_blocks[..., :n_states] += self._arrival_slopes
            value_blocks[..., :n_states] += self._mean(self._q_slopes)
        else:
            # The occupancy acts on itself within the node.
            self._feedback = np.eye(pairs) - self._respond(self._q_slopes)
            self._feedback_inverse = np.linalg.inv(self._feedback)
            self._responses = self._feedback_inverse @ responses
            flow_blocks = (moves.mT + self._arrival_slopes) @ self._responses
            value_blocks += self._mean(self._q_slopes) @ self._responses
        self._blocks: _Tree | _Loop
        if self.timeline.stationary:
            self._blocks = _Loop(crowd, flow_blocks[0], value_blocks[0])
        else:
            self._blocks = _Tree(self.timeline, flow_blocks, value_blocks, jacobians.get("terminal"))

    def orientation(self) -> float:
        signs = np.linalg.slogdet(self._blocks.pivots)[0]
        within_nodes = 1.0 if self.coupling.by_state else np.linalg.slogdet(self._feedback)[0]
        return float(np.prod(signs * within_nodes))

    def _solve(
        self, source: Floats, offset: Floats, inflow: Floats | float
    ) -> Calls[tuple[Floats, Floats, Floats]]:
        yield from ()
        rows, shape = self.crowd.rows, source.shape
        if not self.coupling.by_state:
            flat = np.matvec(self._feedback_inverse, source.reshape(len(source), -1))
            source, inflow = flat.reshape(shape), inflow + np.matvec(self._arrival_slopes, flat)
            offset = offset + self._mean(np.matvec(self._q_slopes, flat))[..., 0]
        flow, values, ahead = self._blocks.solve(push(rows, source) + inflow, offset)
        seen = changes_before(self.timeline, flow)
        if not self.coupling.by_state:
            seen = np.matvec(self._responses, np.hstack([seen, ahead])) + flat
        return flow, values, np.matvec(self._q_slopes, seen).reshape(shape) + expect(rows, ahead)

    def _mean(self, q: Floats) -> Floats:
        """ω·dQ (nodes, S, k) for k columns of dQ (nodes or 1, S*A, k)."""
        return (self.weights[:, :, None] @ q.reshape(len(q), *self.weights.shape[1:], -1))[:, :, 0]

    def _respond(self, q: Floats) -> Floats:
        """K dQ (nodes, S*A, k), likewise."""
        advantages = q.reshape(len(q), *self.weights.shape[1:], -1) - self._mean(q)[:, :, None]
        advantages *= (self.density[..., None] * self.sensitivity)[..., None]
        return advantages.reshape(len(advantages), *q.shape[1:])


class _Tree:
    """The blocks [F M] and [E B] of a chain or a tree, eliminated a step at a time."""

    def __init__(
        self, timeline: Timeline, flow_blocks: Floats, value_blocks: Floats, terminal: Floats | None
    ) -> None:
        n_nodes, n, _ = flow_blocks.shape
        identity, first_nodes = np.eye(n), timeline.first_nodes.tolist()
        self._timeline, self._mixing = timeline, value_blocks[..., n:]
        # G', the response of the values ahead to the density after each node.
        self._gains = gains = np.zeros((n_nodes, n, n))
        if terminal is not None:
            gains[first_nodes[-2] :] = timeline.discount * terminal
        self.pivots = np.tile(identity, (n_nodes, 1, 1))
        # (I - M G')⁻¹ [F M I]. M is huge near the end, so multiplying by the inverse would lose all digits.
        solved = np.concatenate([flow_blocks, np.broadcast_to(identity, gains.shape)], axis=2)
        for h in reversed(range(timeline.n_steps)):
            step = slice(first_nodes[h], first_nodes[h + 1])
            if gains[step].any():
                self.pivots[step] -= flow_blocks[step, :, n:] @ gains[step]
                solved[step] = np.linalg.solve(self.pivots[step], solved[step])
            # A horizon that is still growing has steps that nobody sees.
            if h and timeline.branching[step].any():
                own = value_blocks[step, :, :n] + self._mixing[step] @ (gains[step] @ solved[step, :, :n])
                own *= timeline.discount * timeline.branching[step, None, None]
                if timeline.widest > 1:
                    siblings = timeline.first_children[first_nodes[h - 1] : first_nodes[h]] - first_nodes[h]
                    own = np.add.reduceat(own, siblings)
                gains[first_nodes[h - 1] : first_nodes[h]] = own
        self._solved, self._value_slopes = solved, value_blocks[..., :n]

    def solve(self, arrivals: Floats, offset: Floats) -> tuple[Floats, Floats, Floats]:
        """dμ', dV and dV', given f and c."""
        line, mixing = self._timeline, np.ascontiguousarray(self._mixing)
        shares = line.discount * line.branching
        flow, ahead = _substitute(line.parents, shares, self._solved, self._gains, mixing, arrivals, offset)
        values = np.matvec(self._value_slopes, changes_before(line, flow)) + np.matvec(mixing, ahead) + offset
        return flow, values, ahead


@compiled
def _add_product(out: Floats, matrix: Floats, first_column: int, vector: Floats) -> None:
    for i in range(len(out)):
        row, total = matrix[i, first_column:], 0.0
        for j in range(len(vector)):
            total += row[j] * vector[j]
        out[i] += total


@compiled
def _substitute(
    parents: Ints,
    shares: Floats,
    solved: Floats,
    gains: Floats,
    mixing: Floats,
    arrivals: Floats,
    offset: Floats,
) -> tuple[Floats, Floats]:
    """Back from the leaves as if each node's own density held still, then forward with its change."""
    n_nodes, n = arrivals.shape
    flow, ahead, work = np.zeros((n_nodes, n)), np.zeros((n_nodes, n)), np.empty((2, n))
    for node in range(n_nodes - 1, -1, -1):
        _add_product(flow[node], solved[node], n, ahead[node])
        _add_product(flow[node], solved[node], 2 * n, arrivals[node])
        if parents[node] >= 0:
            for s in range(n):
                work[0, s], work[1, s] = ahead[node, s], offset[node, s]
            _add_product(work[0], gains[node], 0, flow[node])
            _add_product(work[1], mixing[node], 0, work[0])
            for s in range(n):
                ahead[parents[node], s] += shares[node] * work[1, s]
    for node in range(n_nodes):
        if parents[node] >= 0:
            _add_product(flow[node], solved[node], 0, flow[parents[node]])
        _add_product(ahead[node], gains[node], 0, flow[node])
    return flow, ahead


class _Loop:
    """The blocks of a stationary game, in which dμ' = dμ and dV' = discount · dV."""

    def __init__(self, crowd: Crowd, flow_block: Floats, value_block: Floats) -> None:
        self._timeline, n = crowd.timeline, len(flow_block)
        blocks = np.vstack([flow_block, value_block])
        blocks[:, n:] *= self._timeline.discount
        matrix = np.eye(2 * n) - blocks
        np.add.at(matrix, closed_classes(crowd), 1)
        self.pivots, self._solve = matrix[None], dense_solver(matrix)

    def solve(self, arrivals: Floats, offset: Floats) -> tuple[Floats, Floats, Floats]:
        flow, values = self._solve(np.append(arrivals, offset)).reshape(2, 1, -1)
        return flow, values, self._timeline.values_ahead(values)
