"""How a user's mean-field simulator shows its states and takes its actions, and policies that do so too."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from mf_agents.core.messages.axes import MAX_FACTORED_STATES, UNBOUNDED, Axes, action_axes, state_axes
from mf_agents.core.messages.layouts import OWN_PARTS, AnySpace, Array, Observation
from mf_envs import checks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.masks import restricted
from mf_envs.policies import Policy, TabularPolicy, draw_actions
from mf_envs.storage import Storable


@dataclass(frozen=True)
class StateLayout(Storable, tag="state-layout"):
    """A mean-field simulator's observation and action.

    Attributes:
        n_states, n_actions: The sizes of a table. Where `states` or `actions` has no grid, that size is 1.
        key: Where a dict observation holds the agent's own part.
        first_step: The number of the first step, or None where the step is not shown.
        first_state, first_action: The `start` of their spaces, if these are `Discrete`.
        n_steps: How many steps the observation can show.
        action_dtype: That of the action space.
        states: A `Box` or a factored state. None is a `Discrete` one, alone or after the step.
        actions: A `Box` of actions. None is a `Discrete` space.
    """

    n_states: int
    n_actions: int
    key: str | None
    first_step: int | None
    first_state: int
    first_action: int
    n_steps: int
    shows_density: bool
    action_dtype: str
    states: Axes | None = None
    actions: Axes | None = None

    @classmethod
    def of(cls, observations: AnySpace, actions: AnySpace, env: object = None, paired: bool = True) -> Self:
        """Two whole numbers are (step, state) if `paired`. The `env` may name the sizes of its grids."""
        key, own, density = None, observations, None
        if isinstance(observations, spaces.Dict):
            key = next((name for name in OWN_PARTS if name in observations.spaces), None)
            if key is not None:
                own, density = observations[key], observations.spaces.get("population")
        states = state_axes(own, getattr(env, "state_bins", None))
        if states is None:
            raise ValueError(
                "a simulator's observation must be a Discrete, MultiDiscrete, MultiBinary or Box state, or a "
                'Tuple of Discrete ones, which a Dict may hold under "agent" or "observation"; '
                f"got {observations}"
            )
        first_step, n_steps, first_state, n_states = None, 0, 0, states.size
        # A lone whole number is an index into a table, and so is the second of a pair.
        index_shapes = [(), (1,), (2,)] if paired else [(), (1,)]
        if states.whole and not isinstance(own, spaces.Box) and states.shape in index_shapes:
            *step, (first_state, last_state) = states.bounds.T.astype(np.int64).tolist()
            first_step, n_steps = (step[0][0], step[0][1] - step[0][0] + 1) if step else (None, 0)
            n_states, states = last_state - first_state + 1, None
            if density is not None and density.shape != (n_states,):
                raise ValueError(f'"population" must be a density over the {n_states} states, got {density}')
        box = action_axes(actions, getattr(env, "action_levels", None))
        return cls(
            n_states=n_states,
            n_actions=int(actions.n) if box is None else box.size,  # type: ignore[attr-defined]
            key=key,
            first_step=first_step,
            first_state=first_state,
            first_action=int(actions.start) if box is None else 0,  # type: ignore[attr-defined]
            n_steps=n_steps,
            shows_density=density is not None and density.shape == (n_states,),
            action_dtype=np.dtype(actions.dtype).name,
            states=states,
            actions=box,
        )

    @property
    def plain(self) -> bool:
        """Whether a state and an action are each one index into a table."""
        return self.states is None and self.actions is None

    @cached_property
    def positions(self) -> Axes | None:
        """`states`, where a state is kept as its d numbers and not as an index."""
        states = self.states
        return None if states is None or (states.whole and states.counts) else states

    @cached_property
    def axes(self) -> Axes:
        """`states`, or a `Discrete` state as one axis that counts from 0."""
        return self.states or Axes((0,), (self.n_states - 1,), (self.n_states,), True, ())

    @cached_property
    def why_no_table(self) -> str | None:
        parts = ("states", self.states, "state_bins"), ("actions", self.actions, "action_levels")
        for name, axes, attribute in parts:
            if axes is None or axes.counts is not None:
                continue
            if axes.whole:
                return f"this simulator's factors make more than {MAX_FACTORED_STATES:,} states"
            if np.abs(axes.bounds).max() >= UNBOUNDED:
                return f"this simulator's Box of {name} is unbounded"
            return (
                f"this simulator's Box of {name} has {len(axes.low)} axes, and the env sets no `{attribute}`"
            )
        return None

    def decode(self, observations: Observation) -> tuple[Ints | None, Array]:
        """The steps, if they are shown, and the states in one or n observations: indices, or `positions`."""
        if isinstance(observations, dict):
            observations = observations[self.key]
        if self.states is not None:
            points = self.states.read(observations)
            return None, points if self.positions else self.states.cells(points)
        numbers = checks.floats("an observation", observations)
        whole = np.nan_to_num(numbers, posinf=0, neginf=0).astype(np.int64)
        paired = self.first_step is not None
        if not np.array_equal(whole, numbers) or (paired and whole.shape[-1:] != (2,)):
            wanted = "two whole numbers, the step and the state" if paired else "a whole number, the state"
            raise ValueError(f"an observation must be {wanted}; got {observations!r:.100}")
        states = (whole[..., 1] if paired else whole).reshape(-1) - self.first_state
        steps = None if self.first_step is None else whole[..., 0].reshape(-1) - self.first_step
        return steps, checks.indices("the observed state", states, self.n_states)

    def is_single(self, own: Observation) -> bool:
        """Whether this is the agent's own part of one observation, and not of a batch."""
        if self.states is None:
            return np.ndim(own) == (self.first_step is not None)
        return np.shape(own) == self.states.shape

    def cells(self, states: Array) -> Ints:
        """The row of a table for each of n states."""
        return self.positions.cells(states) if self.positions else states

    def points(self, states: Array) -> Floats:
        """n states as their numbers (n, d) along the `axes`."""
        return states if self.positions else self.axes.centres[states]

    def observations(self, points: Floats, h: int = 0) -> Array:
        """The agent's own part of the observations at step h, for n `points`."""
        if self.states is not None:
            return points.reshape(-1, *self.states.shape)
        states = points[:, 0].astype(np.int64) + self.first_state
        if self.first_step is None:
            return states
        return np.column_stack([np.full_like(states, self.first_step + h), states])

    def encode(self, actions: Array) -> Array:
        """n actions as the env takes them, from indices (n,) or real numbers (n, k)."""
        if self.actions is None:
            return (actions + self.first_action).astype(self.action_dtype)
        real = self.actions.levels[actions] if actions.ndim == 1 else np.clip(actions, *self.actions.bounds)
        return real.astype(self.action_dtype).reshape(-1, *self.actions.shape)


class AxesObserver:
    """The `Observer` of a `Box` or a factored state: the step over H, and then the state's numbers."""

    def __init__(self, horizon: int, layout: StateLayout) -> None:
        assert layout.states is not None
        self._horizon, self._layout, self._axes = horizon, layout, layout.states
        self.representatives = self._axes.centres if layout.positions else np.arange(layout.n_states)
        low, high = np.column_stack([[0, 1], self._axes.bounds])
        self.space = spaces.Box(low, high, dtype=np.float64)

    def cells(self, states: Array) -> Ints:
        return self._layout.cells(states)

    def encode(self, h: int, states: Array) -> Floats:
        return np.column_stack([np.full(len(states), h / self._horizon), self._layout.points(states)])

    def encode_one(self, h: int, state: ArrayLike) -> Floats:
        return self.encode(h, np.array([state]))[0]

    def decode(self, observations: Floats) -> tuple[Ints, Array]:
        steps = np.rint(observations[:, 0] * self._horizon).astype(np.int64)
        return steps, self._layout.decode(observations[:, 1:].reshape(-1, *self._axes.shape))[1]


@dataclass(frozen=True, eq=False, kw_only=True)
class SimulatorTable(TabularPolicy, tag="simulator-table"):
    """A table over a simulator's grid, which reads that env's observations and gives its actions."""

    layout: StateLayout

    @property
    def action_values(self) -> Floats | None:
        """(A, k) the action in each column of the table, if the actions are a `Box`."""
        return None if self.layout.actions is None else self.layout.actions.levels.copy()

    def probabilities(self, h: int, observations: Observation, masks: Mask | None = None) -> Floats:
        """(n, A) for n of the env's observations, and their action masks (n, A) if it has any."""
        cells = self.layout.cells(self.layout.decode(observations)[1])
        rules = self.table[0 if len(self.table) == 1 else checks.index("step", h, len(self.table)), cells]
        return rules if masks is None else restricted(rules, np.asarray(masks, bool))

    def act(
        self, h: int, observations: Observation, rng: np.random.Generator, masks: Mask | None = None
    ) -> Array:
        """n actions as the env takes them."""
        return self.layout.encode(draw_actions(self.probabilities(h, observations, masks), rng))


@dataclass(frozen=True, eq=False)
class UniformActions(Policy, tag="uniform-actions"):
    """Uniform play in a simulator that has no table."""

    layout: StateLayout

    def probabilities(self, h: int, observations: Observation, masks: Mask | None = None) -> Floats:
        n_actions = self.layout.n_actions
        rules = np.full((len(self.layout.decode(observations)[1]), n_actions), 1 / n_actions)
        return rules if masks is None else restricted(rules, np.asarray(masks, bool))

    def act(
        self, h: int, observations: Observation, rng: np.random.Generator, masks: Mask | None = None
    ) -> Array:
        rules, box = self.probabilities(h, observations, masks), self.layout.actions
        if box is None:
            return self.layout.encode(draw_actions(rules, rng))
        return self.layout.encode(rng.uniform(box.low, box.high, (len(rules), len(box.low))))
