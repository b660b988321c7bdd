"""The mean-field MDP: Section 2.1 of Huang, Yardim and He."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks, simplex
from mf_envs.checks import Floats, Ints
from mf_envs.fingerprints import fingerprint
from mf_envs.immutable import Immutable
from mf_envs.mean_field import kernels
from mf_envs.mean_field.crowd import Crowd
from mf_envs.mean_field.observers import CoordinateObserver, Observer, StateObserver
from mf_envs.mean_field.rewards import Reward
from mf_envs.mean_field.transitions import EpisodeRows, Rows, Transitions
from mf_envs.policies import TabularPolicy

COUPLINGS = ("state", "state_action")


class MeanFieldModel(Immutable):
    """One agent's MDP whose transitions and rewards depend on the density of all the others.

    Args:
        horizon: The number of decisions H, at steps h = 0 … H-1.
        initial: The start distribution (S,).
        n_actions: The number of actions A.
        transition: An array, or a function (h, mu) that returns one: dense (S, A, S), or
            scipy.sparse (S*A, S) with row s*A + a. A fixed one may vary by step, as (H, S, A, S)
            or a list of sparse matrices.
        reward: An array (S, A) or (H, S, A), or a function (h, mu) that returns (S, A).
        coupling: "state" passes mu as (S,); "state_action" passes it as (S, A).
        successors: (S, A, K) next states. `transition` then gives only their (S, A, K) chances.
        coordinates: (S, d) integer grid positions, for pictures and coordinate observations.
        types: (S,) the population that each state belongs to, for games with several.
    """

    def __init__(
        self,
        horizon: int,
        initial: ArrayLike,
        n_actions: int,
        transition: Any,
        reward: Any,
        coupling: str = "state",
        *,
        successors: ArrayLike | None = None,
        coordinates: ArrayLike | None = None,
        types: ArrayLike | None = None,
    ) -> None:
        self.horizon = checks.whole_number("horizon", horizon)
        self.n_actions = checks.whole_number("n_actions", n_actions)
        self.coupling = checks.one_of("coupling", coupling, COUPLINGS)
        self.initial: Floats = checks.read_only(checks.distributions("initial", initial))
        if self.initial.ndim != 1:
            raise ValueError(f"initial must have shape (S,), got {self.initial.shape}")
        self.n_states = len(self.initial)
        self.policy_shape = (self.horizon, self.n_states, self.n_actions)
        checks.refuse_oversize("a policy (horizon × states × actions)", *self.policy_shape)
        self.density_shape = self.policy_shape[1 : 2 if coupling == "state" else 3]
        self.transitions = Transitions(transition, successors, *self.policy_shape)
        self.reward = Reward(reward, *self.policy_shape)
        self.coordinates = self._per_state("coordinates", coordinates, 2)
        self.types = self._per_state("types", types, 1)
        self._steps = np.arange(self.horizon)

    def __repr__(self) -> str:
        return (
            f"MeanFieldModel(horizon={self.horizon}, n_states={self.n_states}, "
            f"n_actions={self.n_actions}, coupling={self.coupling!r})"
        )

    def transition(self, h: int, density: ArrayLike) -> Floats:
        """The transition at any step and density, as a dense (S, A, S) array."""
        return self.rows(h, density).dense(self.n_states)

    def rows(self, h: int, density: ArrayLike) -> Rows:
        """The transition at any step and density, in the compressed form that the kernels take."""
        density = checks.floats("mu", density)
        if density.shape != self.density_shape:
            raise ValueError(f"mu must have shape {self.density_shape}, got {density.shape}")
        density = density.flatten()
        # The compiled test is quick; the other one explains.
        if kernels.first_bad_row(np.array([0, len(density)]), density) >= 0:
            checks.distributions("mu", density)
        return self.transitions.at(checks.index("step", h, self.horizon), density.reshape(self.density_shape))

    def next_states(self, h: int, state: int, action: int, density: ArrayLike) -> Floats:
        """The distribution (S,) of the next state."""
        state, action = (
            checks.index("state", state, self.n_states),
            checks.index("action", action, self.n_actions),
        )
        return self.rows(h, density).row(state * self.n_actions + action, self.n_states)

    def query(self, h: int, state: int, action: int, mu: ArrayLike, n: int, rng: np.random.Generator) -> Ints:
        """n draws of the next state."""
        return simplex.draw_many(self.next_states(h, state, action, mu), n, rng)

    def table(self, policy: Any) -> Floats:
        """A checked, writable (H, S, A) copy of a policy's table. None is the uniform policy."""
        if policy is None:
            return np.full(self.policy_shape, 1 / self.n_actions)
        if isinstance(policy, TabularPolicy) and policy.table.shape == self.policy_shape:
            return policy.table.copy()
        if hasattr(policy, "probabilities"):
            states = np.arange(self.n_states)
            rules = getattr(policy, "table", None)
            policy = (
                [policy.probabilities(h, states) for h in range(self.horizon)] if rules is None else rules
            )
        return checks.distributions("a policy", policy, self.policy_shape)

    def crowd(self, population: Any) -> Crowd:
        """The ordinary MDP that one agent faces while all the others follow `population`."""
        return self.crowd_of_table(self.table(population))

    def crowd_of_table(self, table: Floats) -> Crowd:
        """`crowd` for inner loops: `table` must be a valid, writable, C-ordered float64 table."""
        flow = np.zeros((self.horizon + 1, self.n_states))
        flow[0] = self.initial
        by_state = self.coupling == "state"
        rows, unrolled = self.transitions.fixed, self.transitions.unrolled
        if rows is not None:
            kernels.push_all(*rows, table, flow, *unrolled)
        else:
            steps = []
            for h in range(self.horizon):
                step = self.transitions.at(h, flow[h].copy() if by_state else flow[h, :, None] * table[h])
                kernels.push(h, *step, table, flow, *unrolled)
                steps.append(step)
            rows = EpisodeRows.stack(steps)
        densities = flow[:-1] if by_state else flow[:-1, :, None] * table
        return Crowd(table, flow, densities, rows, self.reward.batch(self._steps, densities), unrolled)

    def observer(self, observation: str) -> Observer:
        """What one agent sees: its "state" index, or its grid "coordinates", and the step."""
        if checks.one_of("observation", observation, ("state", "coordinates")) == "state":
            return StateObserver(self.horizon, self.n_states)
        if self.coordinates is None:
            raise ValueError('observation="coordinates" needs a model that was given coordinates=')
        return CoordinateObserver(self.horizon, self.coordinates)

    def discretize(self) -> "MeanFieldModel":
        """The model itself: its states are discrete already."""
        return self

    def fingerprint(self) -> str:
        """A digest of how the model behaves under one fixed, generic policy."""
        rng = np.random.default_rng(0)
        crowd = self.crowd(rng.dirichlet(np.ones(self.n_actions), self.policy_shape[:2]))
        probe = rng.random(self.n_states)
        means = [crowd.rows.at(h).expect(probe) for h in range(self.horizon)]
        return fingerprint(self.coupling, self.initial, crowd.rewards, means)

    def _per_state(self, name: str, values: ArrayLike | None, ndim: int) -> Ints | None:
        if values is None:
            return None
        array = checks.indices(name, values, checks.MAX_ENTRIES).copy()
        if array.ndim != ndim or len(array) != self.n_states:
            raise ValueError(f"{name} must have {ndim} axes and one entry per state, got shape {array.shape}")
        return checks.read_only(array)
