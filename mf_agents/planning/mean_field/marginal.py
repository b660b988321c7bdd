"""What an action is worth to the whole population: the gradient of the social return."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from mf_agents.planning.mean_field.newton.coupling import Coupling
from mf_agents.planning.mean_field.newton.derivatives import Calls, Differentiable, Effect, towards_vertices
from mf_agents.planning.mean_field.newton.equations import over_actions
from mf_agents.planning.mean_field.newton.operators import as_matrix, by_state, expect
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.models.model import MeanFieldModel

LARGEST_JACOBIAN = 2**25
# A stationary population's return is its long-run average, which this discount stands in for.
NEARLY_ONE = 1 - 1e-9
# What a forbidden action is worth: finite, so that a probability of zero cancels it.
FORBIDDEN = -1e100


class Marginals:
    """Takes the gradients of one model, and keeps what it learns of the model's Jacobians between them."""

    def __init__(self, model: MeanFieldModel) -> None:
        self._model, self._is_first, self._has_jacobians = model, True, True
        self._coupling = Coupling(model, accuracy=1e-6)

    def rewards(self, crowd: Crowd) -> Calls[Floats]:
        """Rewards (nodes, S, A) that include each agent's effect on the others' rewards."""
        model, line, coupling = self._model, crowd.timeline, self._coupling
        if self._is_first and not model.reward.has_gradient:
            yield from coupling.look_for_state_coupling(crowd)
        self._is_first = False
        coupling.move_to(crowd, np.zeros(crowd.present.shape))
        if model.reward.has_gradient:
            del coupling.effects["reward"]
        # Autograd needs no Jacobians, but a stationary population's long run does.
        if model.tensors is None or (line.stationary and "transition" in coupling.effects):
            self._has_jacobians = self._has_jacobians and (yield from coupling.measure(LARGEST_JACOBIAN))

        occupancy = crowd.occupancy
        q = np.maximum(crowd.rewards, FORBIDDEN)
        if model.reward.has_gradient:
            for node in range(line.n_nodes):
                gradient = model.reward.gradient(node, crowd.densities[node], occupancy[node])
                q[node] += gradient.reshape(model.n_states, -1)
        return q + (yield from self._externality("reward", slice(None), occupancy.reshape(line.n_nodes, -1)))

    def q_values(self, crowd: Crowd) -> Calls[Floats]:
        """Q-values (nodes, S, A) that include each agent's effect on the others, less each state's largest.

        The return's derivative in π(a | node, s) is the node's weight times its density at s times this,
        up to a constant for each state.
        """
        line, q = crowd.timeline, (yield from self.rewards(crowd))
        if line.stationary:
            q += yield from self._continuation(crowd, slice(1), self._long_run_values(crowd, q))
            return q - q.max(axis=-1, keepdims=True)

        last = crowd.flow[line.leaves + 1]
        values = crowd.terminal + (yield from self._externality("terminal", slice(None), last))[..., 0]
        for h in reversed(range(line.n_steps)):
            step = slice(*line.first_nodes[h : h + 2])
            q[step] += yield from self._continuation(crowd, step, line.discount * values)
            values = line.branching[step, None] * over_actions(crowd.policy[step] * q[step])
            if line.widest > 1 and h:
                values = np.add.reduceat(
                    values, line.first_children[line.first_nodes[h - 1] : step.start] - step.start
                )
        return q - q.max(axis=-1, keepdims=True)

    def _continuation(self, crowd: Crowd, nodes: slice, ahead: Floats) -> Calls[Floats]:
        """What an action gains through the values `ahead`: by its own move, and by swaying the others'."""
        own = expect(crowd.rows._replace(matrices=crowd.rows.matrices[nodes]), ahead)
        if "transition" not in self._coupling.effects:
            return own
        weights = np.hstack([np.zeros((len(own), own[0].size)), ahead])
        return own + (yield from self._externality("transition", nodes, weights))

    def _externality(self, name: str, rows: slice, weights: Floats) -> Calls[Floats]:
        """The gradient (n, S, 1 or A) in the density of the sum of `weights` times an effect's results."""
        shape = (len(weights), self._model.n_states, -1)
        if name not in self._coupling.effects:
            return np.zeros((*shape[:2], 1))
        effect = self._coupling.effects[name]
        if isinstance(effect.function, Differentiable):
            yield len(weights)
            at = effect.function.linearised(np.arange(len(effect.densities))[rows], effect.densities[rows])
            return at.transposed_times(weights).reshape(shape)
        if not self._has_jacobians:
            return (yield from _by_differences(effect, rows, weights)).reshape(shape)
        derivative = self._coupling.derivatives[name]
        return derivative.pattern.transposed_times(derivative.slopes[rows], weights).reshape(shape)

    def _long_run_values(self, crowd: Crowd, rewards: Floats) -> Floats:
        """The relative values (1, S) of a stationary population that earns these `rewards` on average."""
        n_states, density = self._model.n_states, crowd.present[0]
        means = over_actions(crowd.policy * rewards)[0]
        means -= density @ means
        moves = by_state(crowd.policy) @ as_matrix(crowd.rows.at(0), n_states)
        if "transition" not in self._coupling.effects:
            return np.asarray(spsolve((sparse.eye_array(n_states) - NEARLY_ONE * moves).tocsc(), means))[None]
        if not self._has_jacobians:
            raise ValueError("this stationary game has too many states for a Jacobian of its transitions")
        derivative = self._coupling.derivatives["transition"]
        sway = derivative.pattern.dense(derivative.slopes)[0, -n_states:]
        if not self._coupling.by_state:
            sway = over_actions(sway.reshape(n_states, n_states, -1) * crowd.policy)
        return np.linalg.solve(np.eye(n_states) - NEARLY_ONE * (moves + sway.T) + density, means)[None]


def _by_differences(effect: Effect, rows: slice, weights: Floats) -> Calls[Floats]:
    """The same gradients for a function whose Jacobians are too large to hold: a call for every entry."""
    n_rows, size = effect.densities.shape
    checks.refuse_oversize(
        "the finite differences for one gradient of the social return",
        n_rows,
        size,
        effect.results.shape[1],
        remedy="Use fixed transitions and a Batched reward with gradient=.",
        limit=2 * checks.MAX_ENTRIES,
    )
    gradients, batch = np.empty((len(weights), size)), max(1, min(n_rows, 2**20 // effect.results.shape[1]))
    for i, row in enumerate(np.arange(n_rows)[rows, None]):
        for first in range(0, size, batch):
            entries = np.arange(first, min(first + batch, size))
            slopes = towards_vertices(
                effect.function, row, effect.densities[row], effect.results[row], entries
            )
            gradients[i, entries] = slopes[0] @ weights[i]
            yield len(entries)
    return gradients
