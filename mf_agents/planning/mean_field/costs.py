"""A model of how long each kind of work takes, by which `auto` shares out its effort.

It reads no clock, so that a search always takes the same course. Only the ratios matter, and roughly.
"""

import math

from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.models.model import MeanFieldModel

# Seconds for a Python function on small arrays, for each number that it returns, and for one flop of BLAS.
CALL, ENTRY, FLOP = 12e-6, 4e-9, 1e-10
# The calls that it takes to find an invariant density, where its transitions depend on its density.
SETTLING_STEPS = 30
# The iterations of the matrix-free solver in one Newton step.
KRYLOV_ITERATIONS = 40


class Costs:
    """Seconds for each kind of work on one model.

    Attributes:
        call: The model's functions at one node.
        evaluation: A pass over all nodes, and a first-order update.
        newton_arrays: What any Newton step spends on arrays of the policy's size.
    """

    def __init__(self, model: MeanFieldModel, crowd: Crowd) -> None:
        self._model = model
        n_nodes, n_states, n_actions = model.policy_shape
        self._pairs, entries = n_states * n_actions, crowd.rows.width
        self._entries, self._has_rows = entries, crowd.rows.are_at_hand
        self.call = ENTRY * self._pairs
        if not model.reward.constant:
            self.call += CALL / (n_nodes if model.reward.is_batched else 1)
        if model.transitions.fixed is None:
            self.call += CALL + 2 * ENTRY * entries
        self._sweep = 2 * CALL + n_nodes * ENTRY * (entries / 4 + 3 * self._pairs)
        self.newton_arrays = 8 * self._sweep
        self.evaluation = n_nodes * self.call + self._sweep
        if model.timeline.stationary:
            self.evaluation += 10 * CALL + 5 * ENTRY * n_states * min(n_states, 600)
            self.evaluation += 0 if model.transitions.fixed else SETTLING_STEPS * self.call

    def dense_elimination(self, by_state: bool) -> float:
        n_nodes, n_states, _ = self._model.policy_shape
        flops = 12 * n_states**3 + 4 * self._pairs * n_states**2 + (0 if by_state else 4 * self._pairs**3)
        overhead = CALL * (30 + 2 * self._model.timeline.n_steps)
        return overhead + n_nodes * (FLOP * flops + 2 * ENTRY * self._pairs * n_states)

    def sparse_elimination(self) -> float:
        n_nodes, n_states, _ = self._model.policy_shape
        separator = min(n_states, n_nodes * math.sqrt(n_states))
        # Forming the matrix multiplies each pair of an action's successors.
        products = ENTRY / 2 * self._entries**2 / self._pairs
        return 400 * CALL + n_nodes * (products + n_states * (CALL + 3000 * FLOP * separator / 2))

    def dense_step(self, by_state: bool) -> float:
        """With a Jacobian of the transitions. A reward's is often free, being linear or local."""
        n_nodes, n_states, _ = self._model.policy_shape
        columns = 1 if self._model.transitions.fixed else n_states if by_state else self._pairs
        return self.dense_elimination(by_state) + n_nodes * columns * self.call

    def matrix_free_iteration(self) -> float:
        return self._model.timeline.n_nodes * self.call + 3 * self._sweep + 10 * CALL

    def in_calls(self, seconds: float) -> int:
        return round(seconds / self.call)

    def newton_step(self) -> float:
        """What a step is expected to cost, before anything is known of the coupling."""
        if not self._has_rows:
            return math.inf  # A large grid's passes compute its transitions, which are too many to list.
        direct = min(
            self.dense_step(self._model.by_state or self._model.transitions.fixed is not None),
            self.sparse_elimination() if self._model.transitions.fixed else math.inf,
        )
        free = KRYLOV_ITERATIONS * self.matrix_free_iteration() * (10 if self._model.transitions.fixed else 1)
        return min(direct, free) + self.evaluation + self.newton_arrays
