"""Acting on observations with Stable-Baselines3's `predict` signature."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from mf_agents.core.learner import AnyPolicy
from mf_agents.core.messages import acting
from mf_agents.core.messages.layouts import MASK, OWN_PARTS, Array, Observation, Player, mask_in
from mf_agents.core.messages.requests import draw_reals, in_groups
from mf_agents.core.messages.specs import GameSpec, MeanFieldSpec, Spec
from mf_agents.core.messages.states import StateLayout
from mf_envs import checks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.masks import booleans, restricted
from mf_envs.mean_field.continuous.controls import RealActionPolicy
from mf_envs.mean_field.models.timeline import Timeline
from mf_envs.numerics import sampling
from mf_envs.policies import MasterPolicy, TabularPolicy

# What one call hands the next: each episode's step, or its node, where observations do not show it.
Carried: TypeAlias = tuple[Ints] | None
# One action, an array of them or a dict of them by agent; and what to carry.
Prediction: TypeAlias = tuple[Observation, Carried]


class Clock(NamedTuple):
    """What `predict` is told of the time, beside the observations."""

    state: Carried
    episode_start: Observation

    def steps(self, n: int, horizon: int, whose: str) -> Ints:
        """The steps of n episodes whose observations do not show them."""
        starts = np.broadcast_to(np.asarray(self.episode_start, bool), n)
        if self.state is None and not starts.all():
            raise ValueError(
                f"{whose} observation does not show the step: pass episode_start=True on an episode's "
                "first call, and after that the state that the previous call returned"
            )
        steps = np.where(starts, 0, 0 if self.state is None else np.reshape(self.state[0], n))
        if steps.max() > horizon:
            raise ValueError("state has run past the horizon: pass episode_start=True when an episode begins")
        return steps


@dataclass(frozen=True)
class Predictor:
    """A policy that reads an env's observations and gives its actions. `private` is the learner's."""

    spec: Spec
    policy: AnyPolicy
    private: bool
    rng: np.random.Generator

    def predict(self, observation: Observation, clock: Clock, masks: Observation) -> Prediction:
        spec = self.spec
        if isinstance(spec, GameSpec):
            return self._in_game(spec, observation, clock, masks)
        if spec.mode == "control":
            return self._in_control(spec, observation, clock.state)
        if not isinstance(observation, dict) or any(part in observation for part in OWN_PARTS):
            return self._in_crowd(spec, observation, clock, masks)
        # An N-agent env gives a dict by agent, and takes one.
        seen = list(observation.values())
        batch: Observation = np.array(seen)
        if isinstance(seen[0], dict):
            batch = {part: np.array([one[part] for one in seen]) for part in seen[0]}
        stacked = None if masks is None else np.array([masks[agent] for agent in observation])
        if clock.state is not None:
            clock = clock._replace(state=(np.full(len(seen), clock.state[0][0]),))
        actions, state = self._in_crowd(spec, batch, clock, stacked)
        actions = actions.tolist() if spec.action_bounds is None else actions
        return dict(zip(observation, actions, strict=True)), state

    def _in_crowd(
        self, spec: MeanFieldSpec, observation: Observation, clock: Clock, masks: Observation
    ) -> Prediction:
        layout, timeline, policy = spec.layout, spec.timeline, self.policy
        densities = None
        if isinstance(observation, dict):
            masks, densities = observation.get(MASK, masks), observation.get("population")
            observation = observation[next(part for part in OWN_PARTS if part in observation)]
        if layout is not None:
            return self._in_simulator(spec, layout, observation, clock, masks)
        own, shape = np.asarray(observation), spec.observer.space.shape or ()
        if spec.n_agents is not None and own.shape[-1:] == (shape[0] + 1,):
            own = own[..., :-1]  # the steps left
        batch, single = _as_batch(own, shape)
        rows, states = spec.observer.decode(batch)
        if not timeline.n_shocks:
            rows = _deciding(rows, timeline.n_nodes)
        cells = spec.observer.cells(states)
        by_node = isinstance(policy, TabularPolicy) and len(policy.table) == timeline.n_nodes
        actions: Array
        if isinstance(policy, MasterPolicy):
            if densities is None:
                raise ValueError("this policy reads the density: make the env with observe_population=True")
            shown = _as_batch(densities, (spec.n_states,))[0]
            rules = self._master_rules(timeline, rows, np.broadcast_to(shown, (len(rows), spec.n_states)))
            actions = self._drawn(
                rules[np.arange(len(rows)), checks.indices("state", cells, spec.n_states)], masks
            )
        elif isinstance(policy, RealActionPolicy):
            actions = draw_reals(policy, timeline, rows, states, self.rng)
        else:
            actions = self._choose(spec, rows if by_node else timeline.steps[rows], cells, masks)
        if (values := spec.action_values) is not None:
            reals = values[actions.astype(np.int64)] if actions.ndim == 1 else actions
            actions = np.clip(reals, *values[[0, -1]]).astype(np.float32)
        return actions[0] if single else actions, None

    def _in_simulator(
        self, spec: MeanFieldSpec, layout: StateLayout, own: Observation, clock: Clock, masks: Observation
    ) -> Prediction:
        steps, states = layout.decode(own)
        if spec.stationary:
            steps = np.zeros(len(states), dtype=np.int64)
        shown, single = steps is not None, layout.is_single(own)
        if steps is None:
            steps = clock.steps(len(states), spec.horizon, "this simulator's")
        rows = _deciding(steps, spec.timeline.n_nodes)
        if layout.plain or isinstance(self.policy, TabularPolicy):
            actions = layout.encode(self._choose(spec, rows, layout.cells(states), masks))
        else:
            batch, allowed = np.asarray([own] if single else own), _as_masks(masks, len(rows), spec.n_actions)

            def act(h: int, here: Mask) -> Array:
                own_masks = [] if allowed is None else [allowed[here]]
                return self.policy.act(h, batch[here], self.rng, *own_masks)

            actions = in_groups(rows, act)
        return actions[0] if single else actions, None if shown else (steps + 1,)

    def _choose(self, spec: MeanFieldSpec, rows: Ints, cells: Ints, masks: Observation) -> Ints:
        """A column of the policy's table for each row and cell."""
        if isinstance(self.policy, TabularPolicy):
            return self._drawn(self.policy.table[rows, checks.indices("state", cells, spec.n_states)], masks)
        return self._act(rows, cells, (spec.n_actions,), _as_masks(masks, len(cells), spec.n_actions))[:, 0]

    def _drawn(self, rules: Floats, masks: Observation) -> Ints:
        allowed = _as_masks(masks, *rules.shape)
        return sampling.draw(rules if allowed is None else restricted(rules, allowed), self.rng)

    def _master_rules(self, timeline: Timeline, nodes: Ints, densities: Array) -> Floats:
        """(n, S, A). Agents who see the same share one call, as do all N of one game."""
        seen = np.column_stack([nodes, checks.distributions("the observed population", densities)])
        seen, groups = np.unique(seen, axis=0, return_inverse=True)
        nodes = seen[:, 0].astype(np.int64)

        def decide(h: int, here: Mask) -> Floats:
            shocks = timeline.shocks[nodes[here]] if timeline.n_shocks else None
            return self.policy.rules(h, seen[here, 1:], shocks)

        return in_groups(timeline.steps[nodes], decide)[groups.ravel()]

    def _in_control(self, spec: MeanFieldSpec, observation: Observation, state: Carried) -> Prediction:
        timeline = spec.timeline
        batch, single = _as_batch(observation, (1 + spec.n_states + timeline.n_shocks,))
        rows = _deciding(np.rint(batch[:, 0] * spec.horizon).astype(int), timeline.n_steps)
        shocks = batch[:, 1 + spec.n_states :].argmax(axis=1) if timeline.n_shocks else 0
        if isinstance(self.policy, MasterPolicy):
            nodes = checks.indices(
                "the node of this shock", timeline.pair_nodes[rows, shocks], timeline.n_nodes
            )
            rules = self._master_rules(timeline, nodes, batch[:, 1 : 1 + spec.n_states])
            actions = rules.reshape(len(batch), -1).astype(np.float32)
            return actions[0] if single else actions, None
        table = self.policy.table
        if timeline.n_shocks and len(table) == timeline.n_nodes:
            if state is None and rows.any():
                raise ValueError(
                    "the control env shows only the latest shock: pass the state that the last call returned"
                )
            before = np.where(rows == 0, -1, 0 if state is None else state[0])
            # Nodes are in the order of their parents, and then of their shocks.
            order = timeline.parents * timeline.n_shocks + timeline.shocks
            rows = np.minimum(order.searchsorted(before * timeline.n_shocks + shocks), timeline.n_nodes - 1)
        actions = table[rows].reshape(len(batch), -1).astype(np.float32)
        return actions[0] if single else actions, (rows,) if timeline.n_shocks else None

    def _in_game(
        self, spec: GameSpec, observation: Observation, clock: Clock, masks: Observation
    ) -> Prediction:
        private = self.private and spec.views is not None
        if spec.state_space is not None and not private and not _is_by_agent(spec, observation):
            observation = acting.state_features(spec.state_space, observation)
        if spec.players is not None and isinstance(masks, dict | None):
            masks = _joined_masks(spec, observation if isinstance(observation, dict) else {}, masks or {})
        elif isinstance(masks, dict) or (masks is None and spec.masked):
            masks = _own_games_masks(spec, masks or {})
        if spec.seat is not None and np.shape(masks)[-1:] == (spec.action_counts[spec.seat],):
            # A one-seat env shows no masks of the others, whose actions are dropped.
            others = sum(spec.action_counts[: spec.seat]), sum(spec.action_counts[spec.seat + 1 :])
            masks = np.pad(masks, [(0, 0)] * (np.ndim(masks) - 1) + [others], constant_values=1)
        if isinstance(observation, dict):
            observation = _one_array(spec, observation, masks, private)
        batch, single = _as_batch(
            observation, (spec.n_private_features,) if private else spec.observation_space.shape
        )
        steps = clock.steps(len(batch), spec.horizon, "a rich")
        allowed = _as_masks(masks, len(batch), sum(spec.action_counts))
        actions = self._act(_deciding(steps, spec.horizon), batch, spec.action_counts, allowed)
        seats = slice(None) if spec.seat is None else slice(spec.seat, spec.seat + 1)
        chosen = actions[:, seats]
        if spec.players is not None:
            chosen = _env_actions(spec.players[seats], chosen)
        actions = chosen if spec.seat is None else chosen[:, 0]
        return actions[0] if single else actions, (steps + 1,)

    def _act(self, rows: Ints, inputs: Array, counts: tuple[int, ...], masks: Mask | None) -> Ints:
        """Actions (n, M), each by the policy's rule for its own row."""
        if (rows == rows[0]).all():
            return acting.act(self.policy, int(rows[0]), inputs, counts, masks, self.rng)

        def act(row: int, here: Mask) -> Ints:
            allowed = None if masks is None else masks[here]
            return acting.act(self.policy, row, inputs[here], counts, allowed, self.rng)

        return in_groups(rows, act)


@dataclass(frozen=True)
class SeatPredictor:
    """One player of an agent that plays them all, for a one-seat env."""

    predictor: Callable[[], Predictor]
    player: int

    def predict(
        self,
        observation: Observation,
        state: Carried = None,
        episode_start: Observation = None,
        deterministic: bool = False,
        action_masks: Observation = None,
    ) -> Prediction:
        """As `Agent.predict`, with this player's actions alone."""
        joint = self.predictor()
        assert isinstance(joint.spec, GameSpec)
        own = dataclasses.replace(joint, spec=dataclasses.replace(joint.spec, seat=self.player))
        return own.predict(observation, Clock(state, episode_start), action_masks)


def _env_actions(players: tuple[Player, ...], numbers: Ints) -> Array:
    """(n, M) actions as the env takes them. If any player's is an array, the entries are objects."""
    discrete = [player.actions for player in players if isinstance(player.actions, spaces.Discrete)]
    if len(discrete) == len(players):
        return (numbers + [int(space.start) for space in discrete]).astype(_action_dtype(discrete))
    actions = np.empty(numbers.shape, dtype=object)
    for (i, k), number in np.ndenumerate(numbers):
        actions[i, k] = players[k].action(int(number))
    return actions


def _action_dtype(discrete: list[spaces.Discrete]) -> np.dtype:
    """A `Discrete` contains only numbers that cast safely to its dtype. So take the narrowest."""
    lowest = min(int(space.start) for space in discrete)
    highest = max(int(space.start) + int(space.n) - 1 for space in discrete)
    dtypes = [np.dtype(space.dtype) for space in discrete]
    wide_enough = [
        dtype for dtype in dtypes if np.iinfo(dtype).min <= lowest <= highest <= np.iinfo(dtype).max
    ]
    return min(wide_enough, key=lambda dtype: dtype.itemsize, default=np.dtype(np.int64))


def _is_by_agent(spec: GameSpec, observation: Observation) -> bool:
    names = {player.name for player in spec.players or ()}
    return isinstance(observation, dict) and observation.keys() <= names


def _joined_masks(
    spec: GameSpec, seen: dict[Hashable, Observation], given: dict[Hashable, Observation]
) -> Mask | None:
    assert spec.players is not None
    parts = []
    for k, player in enumerate(spec.players):
        mask = mask_in(seen.get(player.name), {MASK: given.get(player.name)})
        playing = player.name in seen or not (seen or given)
        if mask is None and playing and spec.views is not None and spec.views[k].mask_columns:
            raise ValueError(
                f"this env masks {player.name}'s actions: pass action_masks=, a dict of masks by agent"
            )
        parts.append(
            np.ones(player.n_actions, bool) if mask is None else player.allowed(mask, f"of {player.name}")
        )
    masks = np.concatenate(parts)
    return None if masks.all() else masks


def _own_games_masks(spec: GameSpec, given: dict[Hashable, Observation]) -> Array:
    """In one of our games, the masks of all the players for whom `predict` acts, side by side."""
    names = [f"player_{k}" for k in range(spec.n_players) if spec.seat in (None, k)]
    if missing := [name for name in names if given.get(name) is None]:
        raise ValueError(
            f"predict needs {missing[0]}'s legal actions: pass action_masks=, which is one seat's "
            'info["action_mask"] or a dict of them by agent'
        )
    return np.concatenate([given[name] for name in names], axis=-1)


def _one_array(spec: GameSpec, seen: dict[Hashable, Observation], masks: Observation, private: bool) -> Array:
    """What the policy takes, from a PettingZoo env's observations."""
    if spec.players is None:
        return next(iter(seen.values()))  # all players have the same one
    if private:
        views = np.zeros(spec.n_private_features)
        acting.fill_views(
            spec, seen, np.ones(sum(spec.action_counts), bool) if masks is None else masks, views
        )
        return views
    if spec.shared == "state":
        raise ValueError("this agent learned from the env's state: pass env.state() as the observation")
    player = next(player for player in spec.players if player.name in seen)
    return player.features(seen[player.name]).reshape(spec.observation_space.shape)


def _deciding(steps: Ints, horizon: int) -> Ints:
    """The step whose rule applies. A vector env wants an action after the last step too, to ignore."""
    return np.minimum(checks.indices("step", steps, horizon + 1), horizon - 1)


def _as_batch(observation: Observation, shape: tuple[int, ...]) -> tuple[Array, bool]:
    array = np.asarray(observation)
    if shape not in (array.shape, array.shape[1:]):
        raise ValueError(f"an observation must have shape {shape}, or be a batch of those; got {array.shape}")
    return (array[None], True) if array.shape == shape else (array, False)


def _as_masks(masks: Observation, n: int, width: int) -> Mask | None:
    if masks is None:
        return None
    allowed = booleans("action_masks", masks)
    if allowed.shape not in ((width,), (n, width)):
        raise ValueError(f"action_masks must have shape {(width,)} or {(n, width)}, got {allowed.shape}")
    # After an episode's last step an env may allow nothing, and the action is ignored.
    return np.broadcast_to(allowed | ~allowed.any(axis=-1, keepdims=True), (n, width))
