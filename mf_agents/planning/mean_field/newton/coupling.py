"""How a crowd's density acts on one agent: the derivatives of the model's three functions."""

from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from mf_agents.planning.mean_field.newton.derivatives import (
    Calls,
    Derivative,
    Differentiable,
    Effect,
    Function,
    Sparse,
    discover,
)
from mf_agents.planning.mean_field.newton.operators import expect, push
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation.crowd import Crowd, present
from mf_envs.mean_field.evaluation.rows import EpisodeRows
from mf_envs.mean_field.models.model import MeanFieldModel

if TYPE_CHECKING:
    from mf_envs.mean_field.evaluation.tensors import TensorPass


class Coupling:
    """The effects of the density in the latest crowd, and their Jacobians.

    Attributes:
        by_state: Whether the functions read only the state density. Many with state-action coupling do.
        effects: Those that the model has, of "reward" (S*A outputs), "terminal" (S outputs at each leaf)
            and "transition". That one gives each row's mean of the values ahead, and then the arrivals (S,).
        derivatives: Their Jacobians, once measured.
    """

    def __init__(self, model: MeanFieldModel, accuracy: float = 1e-3) -> None:
        self.model, self.by_state, self._accuracy = model, model.by_state, accuracy
        self.effects: dict[str, Effect] = {}
        self.derivatives: dict[str, Derivative] = {}

    @cached_property
    def engine(self) -> "TensorPass":
        from mf_envs.mean_field.evaluation.tensors import TensorPass

        return TensorPass(self.model)

    @property
    def is_sparse(self) -> bool:
        return self.by_state and all(isinstance(part.pattern, Sparse) for part in self.derivatives.values())

    def look_for_state_coupling(self, crowd: Crowd) -> Calls[None]:
        """See whether the functions notice other actions, in the same states."""
        if self.by_state:
            return
        rng, shape = np.random.default_rng(0), crowd.policy.shape
        other = self.model.table(None) * rng.uniform(0.1, 1, shape)
        moved = crowd_at(self.model, other / other.sum(axis=-1, keepdims=True), crowd.flow)
        yield shape[0]
        probe = rng.random(shape[:2])
        pairs = (moved.rewards, crowd.rewards), (expect(moved.rows, probe), expect(crowd.rows, probe))
        self.by_state = all(np.allclose(after, before, rtol=1e-11, atol=0) for after, before in pairs)

    def move_to(self, crowd: Crowd, ahead: Floats) -> None:
        """Take the effects in `crowd`, whose agents expect the values `ahead` (nodes, S) after each node."""
        model, leaves, n_nodes = self.model, crowd.timeline.leaves, len(crowd.policy)
        occupancy = crowd.occupancy
        densities = crowd.present if self.by_state else occupancy.reshape(n_nodes, -1)

        def as_seen(nodes: Ints, flat: Floats) -> Floats:
            if self.by_state:
                return flat if model.by_state else flat[..., None] * crowd.policy[nodes]
            return flat.reshape(-1, *model.density_shape)

        def reward(nodes: Ints, flat: Floats) -> Floats:
            return model.reward.batch(nodes, as_seen(nodes, flat)).reshape(len(nodes), -1)

        def rows_at(nodes: Ints, flat: Floats) -> EpisodeRows:
            return model.transitions.at_each(nodes, as_seen(nodes, flat))

        def contracted(rows: EpisodeRows, values: Floats, weights: Floats) -> Floats:
            return np.hstack([expect(rows, values).reshape(len(values), -1), push(rows, weights)])

        def transition(nodes: Ints, flat: Floats) -> Floats:
            return contracted(rows_at(nodes, flat), ahead[nodes], occupancy[nodes])

        def typical_transition(nodes: Ints, flat: Floats) -> Floats:
            weights = np.random.default_rng(0).random((1, *occupancy.shape[1:])).repeat(len(nodes), axis=0)
            return contracted(rows_at(nodes, flat), weights[..., 0], weights)

        def terminal(rows: Ints, flat: Floats) -> Floats:
            return model.reward.terminal(leaves[rows], flat)

        functions: dict[str, Function] = {"reward": reward, "transition": transition, "terminal": terminal}
        if model.tensors is not None:
            from mf_agents.planning.mean_field.newton.autograd import TensorEffects

            linearised = TensorEffects(self.engine, crowd.policy, occupancy, ahead).linearised
            functions = {
                name: Differentiable(own, partial(linearised, name)) for name, own in functions.items()
            }
        if not model.reward.constant:
            owners = np.arange(occupancy[0].size) // (model.n_actions if self.by_state else 1)
            self.effects["reward"] = Effect(
                functions["reward"], densities, crowd.rewards.reshape(n_nodes, -1), owners
            )
        if model.transitions.fixed is None:
            results = contracted(crowd.rows, ahead, occupancy)
            relative = ahead - ahead.mean(axis=1, keepdims=True)
            relative /= np.abs(relative).sum(axis=1).max() + 1e-300
            setting = np.hstack([occupancy.reshape(n_nodes, -1), relative])
            self.effects["transition"] = Effect(
                functions["transition"], densities, results, None, typical_transition, setting
            )
        if not model.reward.terminal_is_constant:
            self.effects["terminal"] = Effect(
                functions["terminal"], crowd.flow[leaves + 1], crowd.terminal, np.arange(model.n_states)
            )

    def measure(self, largest: float = np.inf, drift: float = 0.0) -> Calls[bool]:
        """Bring the Jacobians up to date. False if one would hold over `largest` numbers.

        A transition's is kept at a node whose occupancy and values ahead have moved by less than `drift`.
        """
        for name, effect in self.effects.items():
            if name in self.derivatives:
                yield from self.derivatives[name].move_to(effect, self._accuracy, drift)
            elif (derivative := (yield from discover(effect, self._accuracy, largest))) is not None:
                self.derivatives[name] = derivative
            else:
                self.derivatives.clear()
                return False
        return True


def crowd_at(model: MeanFieldModel, table: Floats, flow: Floats) -> Crowd:
    """The model's functions along any `flow`, which need not be the one that `table` leads to."""
    timeline = model.timeline
    densities = model.coupled(present(timeline, flow), table)
    rows = model.transitions.fixed or model.transitions.at_each(timeline.nodes, densities)
    rewards = model.reward.tables(timeline.nodes, densities)
    terminal = model.reward.terminal(timeline.leaves, flow[timeline.leaves + 1])
    return Crowd(timeline, table, flow, densities, rows, rewards, terminal, model.transitions.unrolled)
