"""A model's reward, as an object of its own so that a learner can hold it without the dynamics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks, masks
from mf_envs.checks import Floats, Immutable, Ints, Mask
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.models.timeline import Scheduled, Timeline

Function = Callable[..., ArrayLike]


@dataclass(frozen=True)
class Batched:
    """Marks a reward function that is called once for all steps.

    Args:
        function: Takes n steps (n,) and n densities, and gives (n, S, A). Under common noise it
            takes the n shocks too.
        gradient: `gradient(h, mu, weights)` is the derivative in one `mu` of the sum of `weights`
            (S, A) times the reward. It spares the planners their finite differences. Under common
            noise it takes the shock last.
    """

    function: Function
    gradient: Function | None = None


@dataclass(frozen=True, eq=False)
class Separable:
    """A reward that is a fixed table plus a term for each state: r(s, a, μ) = table[s, a] + term(μ)[s].

    Most crowd games have this form. Its passes never build an (H, S, A) array of rewards.

    Args:
        table: (S, A), (H, S, A) or `Scheduled`.
        term: A function (h, mu) that returns (S,). It may be `Batched`, with (n, S) as its result and
            (S,) as its gradient's weights.

    Example:
        >>> reward = Separable(np.zeros((10, 3)), lambda h, mu: -np.log(mu + 1e-20))
    """

    table: ArrayLike | Scheduled[ArrayLike]
    term: Function | Batched


RewardSource = ArrayLike | Scheduled[ArrayLike] | Function | Batched | Separable


class RewardTables(NamedTuple):
    """The rewards of n nodes: number i has tables[phases[i]], plus its row of `by_state` for each action."""

    tables: Floats  # (K, S, A)
    phases: Ints  # (n,)
    by_state: Floats  # (n, S), or (1, S) if all share it

    def at(self, i: int) -> Floats:
        """A new (S, A) array of number i's."""
        return self.tables[self.phases[i]] + self.by_state[i % len(self.by_state), :, None]

    def full(self) -> Floats:
        """All of them, as (n, S, A). It may be `tables` itself."""
        own_tables = len(self.tables) == len(self.phases) and (np.diff(self.phases) == 1).all()
        tables = self.tables if own_tables else self.tables.take(self.phases, axis=0)
        return tables + self.by_state[:, :, None] if self.by_state.any() else tables


class Reward(Immutable):
    """The checked reward r(h, density) -> (S, A), and the terminal one. An illegal action's is -inf.

    Attributes:
        table: The part of the running reward that is a fixed table, if any.
        constant: Whether the running reward ignores the density.
        is_batched: Whether one call of its function serves all nodes.
        has_gradient: Whether `gradient` is known.
        has_terminal: Whether there is a terminal reward.
        terminal_is_constant: Whether that, if any, ignores the density.
    """

    def __init__(
        self,
        source: RewardSource,
        terminal: ArrayLike | Function | None,
        timeline: Timeline,
        shape: tuple[int, int],
        legal: Mask | None,
    ) -> None:
        self.timeline, self.shape, self.legal = timeline, shape, legal
        self._zeros = np.zeros((1, shape[0]))
        function: Function | Batched | None = None
        table: RewardTables | None = None
        if isinstance(source, Separable):
            if not callable(source.term) and not isinstance(source.term, Batched):
                raise TypeError("a Separable reward's term must be a function (h, mu), or Batched")
            function, table = source.term, self._read_table(source.table)
        elif callable(source) or isinstance(source, Batched):
            function = source
        else:
            table = self._read_table(source)
        self._function, self.table = function, table
        if function is not None:
            called = function.function if isinstance(function, Batched) else function
            timeline.require_takes_shock("the reward", called, "h", "mu")
        self.is_batched = isinstance(function, Batched)
        self._gradient = function.gradient if isinstance(function, Batched) else None
        if self._gradient is not None:
            timeline.require_takes_shock("the reward's gradient", self._gradient, "h", "mu", "weights")
        self.constant, self.has_gradient = function is None, self._gradient is not None

        self.has_terminal, self.terminal_is_constant = terminal is not None, not callable(terminal)
        if timeline.stationary and self.has_terminal:
            raise ValueError("a stationary game (horizon=None) never ends, so it has no terminal_reward")
        self._terminal = self._zeros if terminal is None else self._read_terminal(terminal)

    @property
    def fixed(self) -> Floats | None:
        """A new (nodes, S, A) array of the rewards if they ignore the density, or else None."""
        return self.table.full().copy() if self.table is not None and self.constant else None

    def __call__(self, h: int, density: ArrayLike, shock: int | None = None) -> Floats:
        return self.batch(np.array([self.timeline.node(h, shock)]), checks.floats("mu", density)[None])[0]

    def batch(self, nodes: Ints, densities: Floats) -> Floats:
        """A new (n, S, A) array of the rewards at n nodes and densities."""
        if self.table is None:
            rewards = self._call(nodes, densities, self.shape)
            legal = None if self.legal is None else self.legal[nodes]
            self._check(rewards, self.timeline.steps, nodes, legal)
            return rewards
        rewards = self.table.tables.take(self.table.phases[nodes], axis=0)
        if not self.constant:
            rewards += self._term(nodes, densities)[:, :, None]
        return rewards

    def tables(self, nodes: Ints, densities: Floats) -> RewardTables:
        """The rewards at n nodes and densities, in the least memory that their form allows."""
        if self.table is None:
            return RewardTables(self.batch(nodes, densities), np.arange(len(nodes)), self._zeros)
        by_state = self._zeros if self.constant else self._term(nodes, densities)
        return RewardTables(self.table.tables, self.table.phases[nodes], by_state)

    def substitute_forbidden(
        self, nodes: Ints, occupancy: Floats, rewards: Floats
    ) -> tuple[Ints, Floats, Floats]:
        """Move the agents who chose an action that pays -inf to the first allowed one.

        It is for state-action coupling, where the move changes the rewards and may forbid more actions.

        Args:
            nodes: (n,) where n populations stand.
            occupancy: (n, S, A) the share of each that chose each action in each state.
            rewards: (n, S, A) the rewards at that occupancy.

        Returns:
            The action that is played for each choice, and the occupancy and rewards then, all (n, S, A).
        """
        played = np.broadcast_to(np.arange(self.shape[1]), rewards.shape)
        abandoned = np.zeros(rewards.shape, dtype=bool)
        while (forbidden := (rewards == -np.inf) & (occupancy > 0)).any():
            abandoned |= forbidden
            allowed = (rewards > -np.inf) & ~abandoned
            if (stuck := forbidden.any(axis=2) & ~allowed.any(axis=2)).any():
                i, state = np.argwhere(stuck)[0]
                raise ValueError(
                    f"the agents in state {state} at step {self.timeline.steps[nodes[i]]} chose an action "
                    "that pays -inf, and each other action pays -inf too once they have moved to it. "
                    "Give an overloaded action a finite penalty."
                )
            moves = np.take_along_axis(forbidden, played, axis=2)
            played = np.where(moves, allowed.argmax(axis=2, keepdims=True), played)
            occupancy = masks.played_policy(occupancy, allowed)
            rewards = self.batch(nodes, occupancy)
        return played, occupancy, rewards

    def terminal(self, leaves: Ints, densities: Floats) -> Floats:
        """The terminal rewards after n nodes of the last step, at the state densities (n, S) that follow.

        They are (n, S), or (1, S) if they ignore the density. The caller must not change them.
        """
        if isinstance(self._terminal, np.ndarray):
            return self._terminal
        rewards = np.empty(densities.shape)
        for i, leaf in enumerate(leaves.tolist()):
            given = self._terminal(densities[i].copy(), *self.timeline.shock_at(leaf))
            rewards[i] = checks.finite("the terminal reward", given, self.shape[:1])
        return rewards

    def gradient(self, node: int, density: Floats, weights: Floats) -> Floats:
        """The derivative in the density of the sum of `weights` (S, A) times the reward."""
        assert self._gradient is not None
        h = self.timeline.steps.item(node)
        weights = weights.copy() if self.table is None else weights.sum(axis=1)
        gradient = self._gradient(h, density.copy(), weights, *self.timeline.shock_at(node))
        return checks.finite(f"the reward's gradient at step {h}", gradient, density.shape)

    def _term(self, nodes: Ints, densities: Floats) -> Floats:
        by_state = self._call(nodes, densities, self.shape[:1])
        if not kernels.all_finite(by_state.ravel()):
            for h, term in zip(self.timeline.steps[nodes], by_state, strict=True):
                checks.finite(f"the reward's term at step {h}", term)
        return by_state

    def _call(self, nodes: Ints, densities: Floats, shape: tuple[int, ...]) -> Floats:
        function, steps = self._function, self.timeline.steps[nodes]
        assert function is not None
        # The function gets a copy, which it may keep or change.
        copies, shocks = densities.copy(), [self.timeline.shocks[nodes]] if self.timeline.n_shocks else []
        if isinstance(function, Batched):
            rewards = checks.floats("a batched reward", function.function(steps, copies, *shocks)).copy()
            if rewards.shape != (len(steps), *shape):
                raise ValueError(
                    f"a batched reward must have shape {(len(steps), *shape)}, got {rewards.shape}"
                )
            return rewards
        rewards = np.empty((len(steps), *shape))
        for i, table in enumerate(map(function, steps.tolist(), copies, *map(np.ndarray.tolist, shocks))):
            if type(table) is not np.ndarray or table.dtype.kind == "c":
                table = checks.floats(f"the reward at step {steps[i]}", table)
            if table.shape != shape:
                raise ValueError(f"the reward at step {steps[i]} must have shape {shape}, got {table.shape}")
            rewards[i] = table
        return rewards

    def _read_terminal(self, terminal: ArrayLike | Function) -> Function | Floats:
        if callable(terminal):
            self.timeline.require_takes_shock("terminal_reward", terminal, "mu")
            return terminal
        return checks.finite("terminal_reward", terminal, self.shape[:1])[None]

    def _read_table(self, source: ArrayLike | Scheduled[ArrayLike]) -> RewardTables:
        timeline, legal = self.timeline, self.legal
        if isinstance(source, Scheduled):
            tables, phases = checks.floats("reward", source.tables), source.by_node(timeline)
            if tables.shape[1:] != self.shape:
                raise ValueError(
                    f"each scheduled reward must have shape {self.shape}, got {tables.shape[1:]}"
                )
        else:
            tables, by_step = checks.floats("reward", source), (timeline.n_steps, *self.shape)
            if tables.shape not in (self.shape, by_step):
                raise ValueError(f"reward must have shape {self.shape} or {by_step}, got {tables.shape}")
            tables = tables.reshape(-1, *self.shape)
            phases = timeline.steps % len(tables)
        # Where the legal actions vary, each step needs tables of its own.
        keys = phases if legal is None or legal.strides[0] == 0 else timeline.steps * len(tables) + phases
        used, examples, phases = np.unique(keys, return_index=True, return_inverse=True)
        tables = tables.take(used % len(tables), axis=0)
        self._check(tables, timeline.steps, examples, None if legal is None else legal[examples])
        return RewardTables(tables, phases, self._zeros)

    @staticmethod
    def _check(rewards: Floats, steps: Ints, nodes: Ints, legal: Mask | None) -> None:
        """Write -inf over the illegal actions' rewards, and refuse what no agent could act on."""
        if legal is not None:
            np.copyto(rewards, -np.inf, where=~legal)
        elif kernels.all_finite(rewards.ravel()):
            return
        best = rewards.max(axis=2)
        if np.isfinite(best).all():
            return
        i, state = np.argwhere(~np.isfinite(best))[0]
        if best[i, state] == -np.inf:
            raise ValueError(
                f"state {state} has no allowed action at step {steps[nodes[i]]}: each is illegal or pays -inf"
            )
        action = np.argmin(rewards[i, state] < np.inf)
        raise ValueError(
            f"the reward at step {steps[nodes[i]]} must be finite, or -inf for an action that is not "
            f"allowed, but has {checks.NOT_FINITE} at ({state}, {action})"
        )
