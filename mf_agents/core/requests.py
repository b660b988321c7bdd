"""What a learner may ask for, and the replies that it is told. All fields are public."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mf_agents.core.specs import GameSpec, MeanFieldSpec
from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.policies import Policy, TabularPolicy, UniformPolicy
from mf_envs.storage import Storable


@dataclass(frozen=True, eq=False)
class Reply(Storable):
    """Arrays with one entry per episode, or per query point, along their first axis."""

    def __getitem__(self, span: slice) -> Self:
        return type(self)(**{name: array[span] for name, array in vars(self).items() if array is not None})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        names = [name for name, array in vars(parts[0]).items() if array is not None]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})


@dataclass(frozen=True, eq=False)
class ProbeEpisodes(Reply, tag="probe-episodes"):
    """`states` (n, H + 1), or (n, H + 1, d) if continuous; `actions` (n, H); `rewards` (n, H)."""

    states: Any
    actions: Ints
    rewards: Floats


@dataclass(frozen=True, eq=False)
class ControlEpisodes(Reply, tag="control-episodes"):
    """The control env's `observations` (n, H + 1, 1 + S), `actions` (n, H, S*A) and `rewards` (n, H)."""

    observations: Any
    actions: Floats
    rewards: Floats


@dataclass(frozen=True, eq=False)
class GameEpisodes(Reply, tag="game-episodes"):
    """`observations` (n, H + 1, D); `actions` and `rewards` (n, H, M).

    `latents` (n, H + 1) is there only for a reference policy that is labelled as seeing them.
    """

    observations: Any
    actions: Ints
    rewards: Floats
    latents: Ints | None = None


@dataclass(frozen=True, eq=False)
class QueryCounts(Reply, tag="query-counts"):
    """`counts` (k, S): how often each next state was drawn at each of the k points."""

    counts: Ints


@dataclass(frozen=True, eq=False, kw_only=True)
class Request(Storable, tag="request"):
    """A bare request asks for no data: a planner uses it to take one iteration, and is told None.

    The agent fills in `seed` and `horizon`; a learner leaves them out.
    """

    seed: int = 0
    horizon: int = 0
    episodes: int = 0

    @property
    def queries(self) -> int:
        return 0

    def first(self, episodes: int) -> Self:
        """The same request for fewer episodes."""
        return dataclasses.replace(self, episodes=episodes)

    def checked(self, reply: Any, spec: Any) -> Any:
        """The reply with its arrays converted, or an error that says what is wrong with it."""
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class ProbeRequest(Request, tag="probe-request"):
    """Episodes of one agent who plays `policy` while the crowd plays `population`."""

    population: TabularPolicy
    policy: TabularPolicy

    def checked(self, reply: Any, spec: MeanFieldSpec) -> ProbeEpisodes:
        _expect(reply, ProbeEpisodes)
        steps = (self.episodes, spec.horizon)
        shape = (self.episodes, spec.horizon + 1, *spec.observer.representatives.shape[1:])
        if spec.continuous:
            states: Any = _numbers("states", reply.states, shape)
        else:
            states = _indices("state", reply.states, shape, spec.n_states)
        actions = _indices("action", reply.actions, steps, spec.n_actions)
        return ProbeEpisodes(states, actions, _numbers("rewards", reply.rewards, steps))


@dataclass(frozen=True, eq=False, kw_only=True)
class ControlRequest(Request, tag="control-request"):
    """Episodes of the control env, with actions from `policy.act(h, observations, rng)`.

    The env is given those actions clipped to [-1, 1]; the reply holds them as they were drawn.
    """

    policy: Any

    def checked(self, reply: Any, spec: MeanFieldSpec) -> ControlEpisodes:
        _expect(reply, ControlEpisodes)
        n, horizon = self.episodes, spec.horizon
        return ControlEpisodes(
            _numbers("observations", reply.observations, (n, horizon + 1, 1 + spec.n_states)),
            _numbers("actions", reply.actions, (n, horizon, spec.n_states * spec.n_actions)),
            _numbers("rewards", reply.rewards, (n, horizon)),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class GameRequest(Request, tag="game-request"):
    """Episodes of a Markov game under a joint `policy`. `act` gives the actions to play.

    Episode i plays uniformly from step `uniform_from[i]` on, if that is given.
    """

    policy: Policy
    action_counts: tuple[int, ...]
    uniform_from: Ints | None = None
    with_latents: bool = False

    def act(self, h: int, observations: Any, rng: np.random.Generator, start: int = 0) -> Ints:
        """Joint actions (n, M) at step h for the n episodes that begin with number `start`."""
        n, n_players = len(observations), len(self.action_counts)
        if self.uniform_from is None:
            return self.policy.act(h, observations, rng).reshape(n, n_players)
        actions = UniformPolicy(self.action_counts).act(h, observations, rng).reshape(n, n_players)
        following = np.flatnonzero(h < self.uniform_from[start : start + n])
        if len(following):
            actions[following] = self.policy.act(h, observations[following], rng).reshape(-1, n_players)
        return actions

    def first(self, episodes: int) -> Self:
        switches = None if self.uniform_from is None else self.uniform_from[:episodes]
        return dataclasses.replace(self, episodes=episodes, uniform_from=switches)

    def checked(self, reply: Any, spec: GameSpec) -> GameEpisodes:
        _expect(reply, GameEpisodes)
        n, horizon = self.episodes, spec.horizon
        actions = _indices("action", reply.actions, (n, horizon, spec.n_players), max(spec.action_counts))
        for player, count in enumerate(spec.action_counts):
            if count < max(spec.action_counts):
                checks.indices(f"player {player}'s action", actions[..., player], count)
        return GameEpisodes(
            _numbers("observations", reply.observations, (n, horizon + 1, spec.n_features)),
            actions,
            _numbers("rewards", reply.rewards, actions.shape),
            _indices("latent", reply.latents, (n, horizon + 1), checks.MAX_ENTRIES)
            if self.with_latents
            else None,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class QueryRequest(Request, tag="query-request"):
    """`samples[i]` next states at the point (`steps[i]`, `states[i]`, `actions[i]`, `densities[i]`)."""

    steps: Ints
    states: Ints
    actions: Ints
    densities: Floats
    samples: Ints

    @property
    def queries(self) -> int:
        return int(self.samples.sum())

    def checked(self, reply: Any, spec: MeanFieldSpec) -> QueryCounts:
        _expect(reply, QueryCounts)
        counts = _indices("count", reply.counts, (len(self.samples), spec.n_states), self.queries + 1)
        if not np.array_equal(counts.sum(axis=1), self.samples):
            raise ValueError("each row of a reply's counts must sum to the samples that were asked for")
        return QueryCounts(counts)


def _expect(reply: Any, kind: type) -> None:
    if not isinstance(reply, kind):
        raise TypeError(f"this request needs a {kind.__name__} as its reply, got a {type(reply).__name__}")


def _shaped(name: str, values: Any, shape: tuple[int, ...]) -> Any:
    # A copy, since a user's simulator may fill the same buffer again.
    array = np.array(values)
    if array.shape != shape:
        raise ValueError(f"the reply's {name} must have shape {shape}, got {array.shape}")
    return array


def _numbers(name: str, values: Any, shape: tuple[int, ...]) -> Any:
    array = _shaped(name, values, shape)
    if array.dtype.kind != "f":
        array = checks.floats(f"the reply's {name}", array)
    if not np.isfinite(array).all():
        raise ValueError(f"the reply's {name} must be finite, but has NaN or infinity")
    return array


def _indices(name: str, values: Any, shape: tuple[int, ...], size: int) -> Ints:
    return checks.indices(f"the reply's {name}", _shaped(f"{name}s", values, shape), size)
