"""The mean-field MDP of Huang, Yardim and He (Section 2.1), with common noise and discounting."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks, masks
from mf_envs.checks import Floats, Immutable, Ints, Mask
from mf_envs.mean_field.envs import observers
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.evaluation.crowd import Caveat, Crowd, present
from mf_envs.mean_field.evaluation.rows import EpisodeRows, Rows
from mf_envs.mean_field.models.repeatability import SpotChecks, require_same
from mf_envs.mean_field.models.rewards import Function, Reward, RewardSource
from mf_envs.mean_field.models.timeline import Shocks, Timeline
from mf_envs.mean_field.models.transitions import ALL_LEGAL, Dynamics, TransitionSource
from mf_envs.mean_field.stationary.crowd import RESIDUAL, StationaryCrowd
from mf_envs.mean_field.stationary.markov_chains import chain_of
from mf_envs.mean_field.stationary.settling import invariance_residual, settle, settle_near
from mf_envs.numerics import sampling
from mf_envs.policies import ActionDistribution, MasterPolicy, PolicyLike, TabularPolicy, UniformPolicy
from mf_envs.storage.fingerprints import fingerprint

if TYPE_CHECKING:
    import torch

    from mf_envs.mean_field.models.tensors import TensorParts

COUPLINGS = ("state", "state_action")
# What mirror ascent holds for each entry of a policy, with room to spare: a dozen arrays of float64.
GPU_BYTES_PER_ENTRY = 96
# A policy's decision rules (n, S, A) at n nodes of one step, given the state densities (n, S) there.
Rules = Callable[[Ints, Floats], Floats]


class MeanFieldModel(Immutable):
    """One agent's MDP whose transitions and rewards depend on the density `mu` of all the others.

    Args:
        horizon: The number of decisions H, at steps h = 0 … H-1. None makes the game stationary: it
            needs a discount below 1, and its functions get h = 0.
        initial: The start distribution (S,).
        n_actions: The number of actions A.
        transition: An array, or a function (h, mu) that returns one: dense (S, A, S), or
            scipy.sparse (S*A, S) with row s*A + a. A fixed one may vary by step, as (H, S, A, S),
            a list of sparse matrices, or `Scheduled`.
        reward: An array (S, A) or (H, S, A), a function (h, mu) that returns (S, A), or `Batched`,
            `Scheduled` or `Separable`. A reward of -inf forbids an action at that density.
        coupling: "state" passes mu as (S,); "state_action" passes it as (S, A).
        legal: Booleans (S, A) or (H, S, A). An illegal action's transitions and rewards are never read.
        terminal_reward: (S,), or a function (mu) of the state density after the last step.
        discount: Step h's reward is weighted by discount**h, and the terminal one by discount**H.
        shocks: Common noise. The functions then take the latest shock as their last argument.
        state_names: A name for each state, for plots.
        action_names: A name for each action, for plots.
        successors: (S, A, K) next states. `transition` then gives only their (S, A, K) probabilities.
        coordinates: (S, d) integer grid positions, for pictures and coordinate observations.
        types: (S,) the population that each state belongs to, for games with several.
        device: "cpu" or "cuda", for a model that is written in torch. The arguments may then be tensors, and
            the functions get and return float64 tensors for one density, which `torch.vmap` batches. The
            transition may also return a pair (successors, probabilities), both (S, A, K).

    Example:
        Two roads, each of which costs its own load.

        >>> take_road = np.tile(np.eye(2), (2, 1, 1))
        >>> model = MeanFieldModel(3, [1, 0], 2, take_road, lambda h, mu: -np.outer(mu, [1, 1]))
    """

    tensors: "TensorParts | None" = None
    # Only the copies that `regularised` makes have another.
    temperature = 0.0

    def __init__(
        self,
        horizon: int | None,
        initial: "ArrayLike",
        n_actions: int,
        transition: "TransitionSource",
        reward: "RewardSource",
        coupling: str = "state",
        legal: "ArrayLike | None" = None,
        terminal_reward: "ArrayLike | Function | None" = None,
        discount: float = 1.0,
        shocks: "Shocks | None" = None,
        state_names: "Iterable[str] | None" = None,
        action_names: "Iterable[str] | None" = None,
        *,
        successors: "ArrayLike | None" = None,
        coordinates: "ArrayLike | None" = None,
        types: "ArrayLike | None" = None,
        device: "str | torch.device | None" = None,
    ) -> None:
        if device is not None:
            from mf_envs.mean_field.models import tensors

            parts = self.tensors = tensors.TensorParts(
                device, initial, n_actions, transition, reward, terminal_reward
            )
            initial, transition, reward, terminal_reward = parts.in_numpy()
            legal, successors = parts.array("legal", legal), parts.array("successors", successors)
            coordinates, types = parts.array("coordinates", coordinates), parts.array("types", types)
        self.n_actions = checks.whole_number("n_actions", n_actions)
        self.coupling = checks.one_of("coupling", coupling, COUPLINGS)
        self.by_state = coupling == "state"
        self.initial: Floats = checks.read_only(checks.distributions("initial", initial))
        if self.initial.ndim != 1:
            raise ValueError(f"initial must have shape (S,), got {self.initial.shape}")
        self.n_states = len(self.initial)
        self.rule_shape = pairs = self.n_states, self.n_actions
        n_steps = 1 if horizon is None else checks.whole_number("horizon", horizon)
        refuse_large_policy(n_steps, *pairs, device)
        self.timeline = timeline = Timeline(horizon, discount, shocks, self.n_states * self.n_actions)
        self.horizon, self.discount, self.shocks = timeline.horizon, timeline.discount, shocks
        self.density_shape = pairs[: 1 if self.by_state else 2]
        self.legal = legal_by_node(legal, timeline, pairs)
        self.transitions = Dynamics(transition, successors, timeline, pairs, self.legal)
        self.reward = Reward(reward, terminal_reward, timeline, pairs, self.legal)
        self.state_names = _names("state_names", state_names, self.n_states)
        self.action_names = _names("action_names", action_names, self.n_actions)
        self.coordinates = self._per_state("coordinates", coordinates, 2)
        self.types = self._per_state("types", types, 1)
        self._spot_checks = SpotChecks()

    def __repr__(self) -> str:
        discount = "" if self.discount == 1 else f", discount={self.discount}"
        histories = f"{self.timeline.n_nodes:,}" if self.timeline.is_listed else "unlisted"
        tree = "" if self.shocks is None else f", {histories} histories of shocks"
        return (
            f"MeanFieldModel(horizon={self.horizon}, n_states={self.n_states}, "
            f"n_actions={self.n_actions}, coupling={self.coupling!r}{discount}{tree})"
        )

    @property
    def device(self) -> str | None:
        """Where its tensors are, or None for a model in NumPy."""
        return None if self.tensors is None else str(self.tensors.device)

    @cached_property
    def policy_shape(self) -> tuple[int, int, int]:
        """(nodes, S, A). A node is a step, or one of the `histories`. A stationary game has one."""
        self.timeline.require_listed()
        return self.timeline.n_nodes, *self.rule_shape

    @property
    def histories(self) -> Sequence[tuple[int, ...]]:
        """The shocks (z_0, …, z_h) behind each row of a policy's table and of `flow`."""
        return self.timeline.histories

    def starting_at(self, initial: ArrayLike) -> Self:
        """The same model with another start distribution (S,)."""
        tensors = self.tensors
        if tensors is not None:
            tensors, initial = tensors.starting_at(initial), tensors.array("the start", initial)
        start = checks.distributions("the start", initial, (self.n_states,))
        return self._with(initial=checks.read_only(self.starts(start, 1)), tensors=tensors)

    def starts(self, start: ArrayLike | None, copies: int) -> Floats:
        """A user's start, checked: one density (S,), or (copies, S). None stands for `initial`."""
        if start is None:
            return self.initial
        if isinstance(start, str):
            raise ValueError(f"start={start!r} needs the probe of a stationary game: give a density (S,)")
        starts = checks.distributions("the start", start)
        if starts.shape not in ((self.n_states,), (copies, self.n_states)):
            each = f", or ({copies}, {self.n_states}) for one in each copy" * (copies > 1)
            raise ValueError(f"the start must have shape ({self.n_states},){each}, got {starts.shape}")
        return starts

    def refreshed(self) -> Self:
        """The model at the present values of its tensor arguments, which an optimiser changes in place."""
        if self.tensors is None:
            return self
        initial, transition, reward, terminal_reward = self.tensors.in_numpy()
        layout = self.timeline, self.rule_shape, self.legal
        return self._with(
            initial=checks.read_only(checks.distributions("initial", initial)),
            transitions=Dynamics(transition, self.transitions.pattern, *layout),
            reward=Reward(reward, terminal_reward, *layout),
        )

    def transition(self, h: int, density: ArrayLike, shock: int | None = None) -> Floats:
        """The transition at any step and density, as a dense (S, A, S) array."""
        return self.rows(h, density, shock).dense(self.n_states)

    def rows(self, h: int, density: ArrayLike, shock: int | None = None) -> Rows:
        """The transition at any step and density, in the compressed form that the kernels take."""
        density = checks.floats("mu", density)
        if density.shape != self.density_shape:
            raise ValueError(f"mu must have shape {self.density_shape}, got {density.shape}")
        density = density.flatten()
        # The compiled test is quick; the other one explains.
        if kernels.first_bad_row(np.array([0, len(density)]), density, ALL_LEGAL) >= 0:
            density = checks.distributions("mu", density)
        return self.transitions.at(self.timeline.node(h, shock), density.reshape(self.density_shape))

    def next_states(
        self, h: int, state: int, action: int, density: ArrayLike, shock: int | None = None
    ) -> Floats:
        """The distribution (S,) of the next state."""
        state = checks.index("state", state, self.n_states)
        action = checks.index("action", action, self.n_actions)
        if self.legal is not None and not self.legal[self.timeline.node(h, shock), state, action]:
            raise ValueError(f"action {action} is not legal in state {state} at step {h}")
        return self.rows(h, density, shock).row(state * self.n_actions + action, self.n_states)

    def query(
        self,
        h: int,
        state: int,
        action: int,
        mu: ArrayLike,
        n: int,
        rng: np.random.Generator,
        shock: int | None = None,
    ) -> Ints:
        """n draws of the next state."""
        return sampling.draw_many(self.next_states(h, state, action, mu, shock), n, rng)

    def table(self, policy: PolicyLike, crowd: Crowd | None = None) -> Floats:
        """A checked, writable (nodes, S, A) copy of a policy's table. None is uniform over legal actions.

        A `MasterPolicy` reads the densities of `crowd`, or by default those of its own followers.
        """
        if isinstance(policy, MasterPolicy):
            return self._unrolled_table(policy, crowd)
        n_nodes, table = self.policy_shape[0], self._table_as_given(policy)
        return table if len(table) == n_nodes else table[self.timeline.steps]

    def rules(self, policy: PolicyLike) -> Rules:
        """Any policy as a function of nodes and densities, whose results are checked. It needs no tree."""
        if isinstance(policy, MasterPolicy):
            return partial(self._master_rules, policy)
        table = self._table_as_given(policy)
        return partial(
            rules_in_table, table, self.timeline.steps if len(table) == self.timeline.n_steps else None
        )

    def crowd(self, population: PolicyLike) -> Crowd:
        """The ordinary MDP that one agent faces while all the others follow `population`."""
        return self.crowd_of_table(self.table(population))

    def crowd_of_table(self, table: Floats, near: Floats | None = None) -> Crowd:
        """`crowd` for inner loops: `table` must be a valid, writable, C-ordered float64 table.

        In a stationary game whose transitions depend on the density, `near` (S,) is where to look for
        the invariant density. That is quicker, but may find one that the population does not reach,
        so no score that is reported may rest on it.
        """
        timeline, dynamics = self.timeline, self.transitions
        flow = np.zeros((timeline.n_nodes + 1, self.n_states))
        flow[0] = self.initial
        if timeline.stationary:
            rows = self._settle(table, flow, near)
        else:
            rows = dynamics.forward(table, flow, self.by_state)
        densities = self.coupled(present(timeline, flow), table)
        rewards = self.reward.tables(timeline.nodes, densities)
        terminal = self.reward.terminal(timeline.leaves, flow[-len(timeline.leaves) :])
        kind = partial(StationaryCrowd, initial=self.initial) if timeline.stationary else dynamics.crowd_type
        large = None if timeline.stationary else dynamics.large
        crowd = kind(timeline, table, flow, densities, rows, rewards, terminal, dynamics.unrolled, large)
        crowd.temperature = self.temperature
        if repeats := self._spot_checks.repeats(timeline.n_nodes):
            self.require_repeatable(crowd, repeats)
            self._spot_checks.passed()
        return crowd

    def caveats(self, crowd: Crowd) -> list[Caveat]:
        """What a planner must tell the user about a solution with this crowd, however small its gap."""
        return list(crowd.caveats)

    def with_transitions_of(self, crowd: Crowd) -> "MeanFieldModel":
        """A copy of this model whose transitions stay as they are in `crowd`, whatever the density."""
        return self._with(transitions=self.transitions.frozen(crowd.rows))

    def coupled(self, densities: Floats, rules: Floats) -> Floats:
        """What the model's functions see of state densities (…, S) under decision rules (…, S, A)."""
        return densities if self.by_state else densities[..., None] * rules

    def push(self, nodes: Ints, densities: Floats, rules: Floats) -> Floats:
        """The next densities (n, S) of n populations at these nodes, which follow the rules (n, S, A)."""
        occupancy = densities[:, :, None] * rules
        return self.transitions.push_each(
            nodes, (densities if self.by_state else occupancy).copy(), occupancy
        )

    def require_repeatable(self, crowd: Crowd, repeats: int = 1) -> None:
        """Call the functions again at a crowd's densities, and refuse them if they are random."""
        nodes, leaves = self.timeline.nodes, self.timeline.leaves
        for _ in range(repeats):
            again = self.reward.tables(nodes, crowd.densities)
            require_same("the reward", crowd.reward_tables.tables, again.tables)
            require_same("the reward", crowd.reward_tables.by_state, again.by_state)
            if not self.reward.terminal_is_constant:
                last = self.reward.terminal(leaves, crowd.flow[leaves + 1])
                require_same("the terminal reward", crowd.terminal, last)
            if self.transitions.fixed is None:
                self._require_same_rows(nodes, crowd.densities, crowd.rows)

    def observer(self, observation: str) -> observers.Observer:
        """What an agent sees beside the step and any shock: its "state", "coordinates" or "one-hot" state."""
        if observation != "coordinates":
            return observers.state_observer(self.timeline, self.n_states, observation)
        if self.coordinates is None:
            raise ValueError('observation="coordinates" needs a model that was given coordinates=')
        plain = observers.CoordinateObserver(self.horizon or 0, self.coordinates)
        return observers.on_timeline(plain, self.timeline)

    def with_transition(self, transition: "TransitionSource") -> "MeanFieldModel":
        """The same model with other transitions, given as to the constructor but without `successors`.

        It is cheap enough for inner loops, since all such models share one series of checks for randomness.
        """
        model = object.__new__(MeanFieldModel)
        dynamics = Dynamics(transition, None, self.timeline, self.rule_shape, self.legal)
        vars(model).update(vars(self), transitions=dynamics, tensors=None)
        return model

    def discretize(self) -> "MeanFieldModel":
        """The model itself: its states are discrete already."""
        return self

    def states_in(self, cells: Ints, rng: np.random.Generator) -> Ints:
        """The states of agents in these cells. A discrete state is a cell of its own."""
        return cells

    def fingerprint(self) -> str:
        """A digest of how the model behaves under one fixed, generic policy."""
        rng, timeline = np.random.default_rng(0), self.timeline
        if not timeline.is_listed:
            return self._fingerprint_of_paths(rng)
        table = rng.dirichlet(np.ones(self.n_actions), self.policy_shape[:2])
        table = table if self.legal is None else masks.restricted(table, self.legal)
        probe = rng.random(self.n_states)
        if timeline.stationary:
            # The population may never settle under that policy, so a generic density stands in.
            densities = self.coupled(probe[None] / probe.sum(), table)
            means = self.transitions.at(0, densities[0].copy()).expect(probe)
            rewards = self.reward.batch(timeline.nodes, densities)
            return fingerprint(self.coupling, self.initial, rewards, means, self.discount)
        crowd = self.crowd(table)
        by_node = [crowd.rows.at(node).expect(probe) for node in range(timeline.n_nodes)]
        plain = self.discount == 1 and self.shocks is None and not self.reward.has_terminal
        extras = () if plain else (timeline.weights, timeline.shocks, self.discount * crowd.terminal)
        return fingerprint(self.coupling, self.initial, crowd.rewards, by_node, *extras)

    def _fingerprint_of_paths(self, rng: np.random.Generator) -> str:
        """For a tree that is not listed: the chain of shocks, and the functions along a few paths."""
        assert self.shocks is not None
        paths, probe, met = self.timeline.draw_paths(2, rng), rng.random(self.n_states), []
        densities = np.tile(self.initial, (2, 1))
        for nodes in paths:
            rules = rng.dirichlet(np.ones(self.n_actions), densities.shape)
            rules = rules if self.legal is None else masks.restricted(rules, self.legal[nodes])
            rewards = self.reward.batch(nodes, self.coupled(densities, rules))
            densities = self.push(nodes, densities, rules)
            met.append(fingerprint(rewards, densities @ probe))
        terminal = self.reward.terminal(paths[-1], densities)
        chain = self.shocks.initial, self.shocks.transition
        return fingerprint(self.coupling, self.initial, self.discount, chain, met, terminal)

    def _table_as_given(self, policy: PolicyLike) -> Floats:
        """A checked copy of a policy's table, with a row for each step or else for each node."""
        timeline, legal = self.timeline, self.legal
        by_step = timeline.first_nodes[:-1]
        if policy is None or (
            isinstance(policy, UniformPolicy) and policy.action_counts == (self.n_actions,)
        ):
            if legal is None:
                return np.full((timeline.n_steps, *self.rule_shape), 1 / self.n_actions)
            return np.ascontiguousarray(legal[by_step] / legal[by_step].sum(axis=-1, keepdims=True))
        table = given_table(policy, timeline, self.n_states)
        nodes = by_step if table.shape[:1] == by_step.shape or not timeline.is_listed else timeline.nodes
        if isinstance(policy, TabularPolicy) and table.shape == (len(nodes), *self.rule_shape):
            table = table.copy()
        else:
            table = checks.distributions("a policy", table, (len(nodes), *self.rule_shape))
        return self._require_legal(table, nodes)

    def _master_rules(self, policy: MasterPolicy, nodes: Ints, densities: Floats) -> Floats:
        timeline = self.timeline
        h = timeline.steps.item(nodes.item(0))
        rules = policy.rules(h, densities, timeline.shocks[nodes] if timeline.n_shocks else None)
        if rules.shape[1:] != self.rule_shape:
            raise ValueError(
                f"the policy's rule at step {h} must have shape {self.rule_shape}, got {rules.shape[1:]}"
            )
        return self._require_legal(rules, nodes)

    def _unrolled_table(self, policy: MasterPolicy, crowd: Crowd | None) -> Floats:
        timeline, table = self.timeline, np.empty(self.policy_shape)
        if crowd is None and timeline.stationary:
            raise ValueError(
                "a stationary game is scored at one density, so its population plays a table (S, A) and no "
                "MasterPolicy. Give the model a horizon to score how a crowd gets there."
            )
        flow = np.tile(self.initial, (len(table) + 1, 1)) if crowd is None else crowd.flow
        for nodes in np.split(timeline.nodes, timeline.first_nodes[1:-1]):
            densities = flow[timeline.parents[nodes] + 1]
            table[nodes] = rules = self._master_rules(policy, nodes, densities)
            if crowd is None and nodes[0] < timeline.leaves[0]:
                flow[nodes + 1] = self.push(nodes, densities, rules)
        return table

    def _require_legal(self, rules: Floats, nodes: Ints) -> Floats:
        if self.legal is not None and rules[illegal := ~self.legal[nodes]].any():
            i, state, action = np.argwhere((rules > 0) & illegal)[0]
            raise ValueError(
                f"the policy takes action {action} in state {state} at step {self.timeline.steps[nodes[i]]} "
                f"with probability {rules[i, state, action]:.3g}, but it is not legal there"
            )
        return rules

    def _settle(self, table: Floats, flow: Floats, near: Floats | None) -> EpisodeRows:
        """Fill both rows of `flow` with the invariant density, and return the transitions there."""
        rule, fixed = table[0], self.transitions.fixed

        def rows_at(density: Floats) -> Rows:
            return self.transitions.at(0, self.coupled(density.copy(), rule))

        if fixed is not None:
            flow[:] = chain_of(fixed.at(0), rule).limit(flow[0])
        else:
            if self._spot_checks.is_first:
                # A random function would otherwise look like a population that never settles.
                start = self.coupled(flow[:1], table)
                self._require_same_rows(
                    np.zeros(8, dtype=np.int64), start, EpisodeRows.stack([rows_at(flow[0])])
                )
            nearby = None if near is None else settle_near(rows_at, rule, near)
            flow[:] = settle(rows_at, rule, flow[0].copy()) if nearby is None else nearby
        rows = fixed or EpisodeRows.stack([rows_at(flow[0])])
        residual = invariance_residual(rows.at(0), rule, flow[0])
        if not residual <= (RESIDUAL if fixed else checks.SUM_TOLERANCE):
            raise FloatingPointError(f"the invariant density was found only to {residual:.2g}")
        return rows

    def _require_same_rows(self, nodes: Ints, densities: Floats, rows: EpisodeRows) -> None:
        probe = np.random.default_rng(0).random(self.n_states)
        for node in nodes.tolist():
            again = self.transitions.at(node, densities[node].copy())
            require_same("the transition", rows.at(node).expect(probe), again.expect(probe))

    def _per_state(self, name: str, values: ArrayLike | None, ndim: int) -> Ints | None:
        if values is None:
            return None
        array = checks.indices(name, values, checks.MAX_ENTRIES).copy()
        if array.ndim != ndim or len(array) != self.n_states:
            raise ValueError(f"{name} must have {ndim} axes and one entry per state, got shape {array.shape}")
        return checks.read_only(array)


def given_table(policy: PolicyLike, timeline: Timeline, n_states: int) -> Floats:
    """Any form of policy as a table, by step or by node. The caller checks its shape and its sums."""
    if isinstance(policy, TabularPolicy):
        table = policy.table
    elif isinstance(policy, MasterPolicy):
        raise TypeError(
            "a table is needed here, and a MasterPolicy has one only in a given crowd. "
            "model.table(policy) is what its own followers play."
        )
    elif not isinstance(policy, np.ndarray) and isinstance(policy, ActionDistribution):  # a slow test
        states = np.arange(n_states)
        table = checks.floats("a policy", [policy.probabilities(h, states) for h in range(timeline.n_steps)])
    elif callable(policy):
        raise TypeError(
            "a function is no policy yet: pass mf_envs.MasterPolicy(function) for one of (h, mu), "
            "or mf_envs.ContinuousPolicy(function) for one of (h, x)"
        )
    else:
        table = checks.floats("a policy", np.nan if policy is None else policy)
    return table[None] if timeline.stationary and table.ndim == 2 else table


def refuse_large_policy(
    n_steps: int, n_states: int, n_actions: int, device: "str | torch.device | None"
) -> None:
    """On a GPU the limit follows its memory."""
    limit, remedy = checks.MAX_ENTRIES, ""
    if str(device).startswith("cuda"):
        import torch

        from mf_envs.mean_field.models.tensors import checked_device

        memory = torch.cuda.get_device_properties(checked_device(str(device))).total_memory
        limit, remedy = memory // GPU_BYTES_PER_ENTRY, f"This GPU has {memory / 2**30:.0f} GiB of memory."
    sizes = n_steps, n_states, n_actions
    checks.refuse_oversize("a policy (horizon × states × actions)", *sizes, remedy=remedy, limit=limit)


def table_by_node(policy: PolicyLike, timeline: Timeline, n_states: int) -> Floats:
    """`given_table`, with a row for each node."""
    timeline.require_listed()
    table = given_table(policy, timeline, n_states)
    ignores_shocks = timeline.widest > 1 and table.ndim == 3 and len(table) == timeline.n_steps
    return table[timeline.steps] if ignores_shocks else table


def rules_in_table(table: Floats, steps: Ints | None, nodes: Ints, densities: Floats) -> Floats:
    """A table's `Rules`. Its rows are nodes, or else the nodes' `steps`."""
    return table.take(nodes if steps is None else steps[nodes], axis=0)


def legal_by_node(values: ArrayLike | None, timeline: Timeline, pairs: tuple[int, int]) -> Mask | None:
    """Booleans (S, A) or (H, S, A) as a read-only (nodes, S, A), or None if all actions are legal."""
    if values is None:
        return None
    legal, by_step = masks.booleans("legal", values), (timeline.n_steps, *pairs)
    if legal.shape not in (pairs, by_step):
        raise ValueError(f"legal must have shape {pairs} or {by_step}, got {legal.shape}")
    if not legal.any(axis=-1).all():
        *step, state = np.argwhere(~legal.any(axis=-1))[0]
        raise ValueError(f"state {state} has no legal action" + "".join(f" at step {h}" for h in step))
    by_node = legal if legal.shape == pairs else legal[timeline.steps]
    return None if legal.all() else np.broadcast_to(by_node, (timeline.n_nodes, *pairs))


def _names(name: str, values: Iterable[str] | None, size: int) -> tuple[str, ...] | None:
    if values is None:
        return None
    names = tuple(map(str, values))
    if isinstance(values, str) or len(names) != size:
        raise ValueError(f"{name} must be a list of {size} names, got {values!r:.200}")
    return names
