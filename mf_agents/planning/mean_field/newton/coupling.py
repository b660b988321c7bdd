"""How a crowd's density acts on one agent: the derivatives of the model's three functions."""

from dataclasses import dataclass

import numpy as np

from mf_agents.planning.mean_field.newton.derivatives import Calls, Derivative, Function, Sparse, difference
from mf_agents.planning.mean_field.newton.operators import expect, push
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.crowd import Crowd, present
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.transitions import EpisodeRows


@dataclass(frozen=True, eq=False)
class Effect:
    """One function of the density, with the densities (n, D) and its results (n, outputs) in a crowd."""

    function: Function
    densities: Floats
    results: Floats

    def along(self, directions: Floats) -> Floats:
        """The derivatives (n, outputs) along directions (n, D) that sum to zero, by one call for each."""
        reach = (np.abs(directions) / np.sqrt(np.maximum(self.densities, 1e-8))).max(axis=1)
        rows, slopes = np.flatnonzero(reach > 1e-200), np.zeros(self.results.shape)
        if len(rows):
            steps = 1e-7 / reach[rows, None]
            nearby = np.maximum(self.densities[rows] + steps * directions[rows], 0)
            nearby /= nearby.sum(axis=1, keepdims=True)
            slopes[rows] = difference(self.function(rows, nearby), self.results[rows]) / steps
        return slopes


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
        occupancy = crowd.present[..., None] * crowd.policy
        densities = crowd.present if self.by_state else occupancy.reshape(n_nodes, -1)

        def as_seen(nodes: Ints, flat: Floats) -> Floats:
            if self.by_state:
                return flat if model.by_state else flat[..., None] * crowd.policy[nodes]
            return flat.reshape(-1, *model.density_shape)

        def reward(nodes: Ints, flat: Floats) -> Floats:
            return model.reward.batch(nodes, as_seen(nodes, flat)).reshape(len(nodes), -1)

        def contracted(rows: EpisodeRows, nodes: Ints) -> Floats:
            means = expect(rows, ahead[nodes]).reshape(len(nodes), -1)
            return np.hstack([means, push(rows, occupancy[nodes])])

        def transition(nodes: Ints, flat: Floats) -> Floats:
            return contracted(rows_at(model, nodes, as_seen(nodes, flat)), nodes)

        def terminal(rows: Ints, flat: Floats) -> Floats:
            return model.reward.terminal(leaves[rows], flat)

        if not model.reward.constant:
            self.effects["reward"] = Effect(reward, densities, crowd.rewards.reshape(n_nodes, -1))
        if model.transitions.fixed is None:
            self.effects["transition"] = Effect(
                transition, densities, contracted(crowd.rows, crowd.timeline.nodes)
            )
        if not model.reward.terminal_is_constant:
            self.effects["terminal"] = Effect(terminal, crowd.flow[leaves + 1], crowd.terminal)

    def measure(self, largest: float = np.inf) -> Calls[bool]:
        """Bring the Jacobians up to date. False if one would hold over `largest` numbers."""
        for name, effect in self.effects.items():
            if name not in self.derivatives:
                self.derivatives[name] = Derivative(self._owners(name), name != "transition", self._accuracy)
            update = self.derivatives[name].update(effect.function, effect.densities, effect.results, largest)
            if not (yield from update):
                self.derivatives.clear()
                return False
        return True

    def _owners(self, name: str) -> Ints | None:
        _, n_states, n_actions = self.model.policy_shape
        if name == "reward":
            return np.arange(n_states * n_actions) // (n_actions if self.by_state else 1)
        return np.arange(n_states) if name == "terminal" else None


def rows_at(model: MeanFieldModel, nodes: Ints, densities: Floats) -> EpisodeRows:
    """The transitions at n nodes and densities, of a model in which they depend on the density."""
    pairs = zip(nodes.tolist(), densities.copy(), strict=True)
    return EpisodeRows.stack([model.transitions.at(node, density) for node, density in pairs])


def crowd_at(model: MeanFieldModel, table: Floats, flow: Floats) -> Crowd:
    """The model's functions along any `flow`, which need not be the one that `table` leads to."""
    timeline = model.timeline
    densities = model.coupled(present(timeline, flow), table)
    rows = model.transitions.fixed or rows_at(model, timeline.nodes, densities)
    rewards = model.reward.tables(timeline.nodes, densities)
    terminal = model.reward.terminal(timeline.leaves, flow[timeline.leaves + 1])
    return Crowd(timeline, table, flow, densities, rows, rewards, terminal, model.transitions.unrolled)
