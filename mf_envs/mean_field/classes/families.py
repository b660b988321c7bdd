"""A family maps parameters to models. A model class is a family with a set of parameters."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mf_envs import checks
from mf_envs.checks import Floats, Immutable, Ints
from mf_envs.mean_field.classes import steps
from mf_envs.mean_field.classes.steps import Step
from mf_envs.mean_field.continuous.gaussian import GaussianModel
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.rewards import Batched, Function, RewardSource
from mf_envs.mean_field.models.timeline import Shocks, Timeline
from mf_envs.mean_field.models.transitions import ALL_LEGAL
from mf_envs.storage.fingerprints import fingerprint

Member = MeanFieldModel | GaussianModel
# One entry for each member: numbers, or positions in a list.
Parameters = NDArray[Any]
KnownSource = ArrayLike | Function | Batched


class SharedParts(TypedDict, total=False):
    """The keywords of `MeanFieldModel` that a structured class passes on to all its members."""

    legal: ArrayLike | None
    terminal_reward: ArrayLike | Function | None
    discount: float
    shocks: Shocks | None
    state_names: Iterable[str] | None
    action_names: Iterable[str] | None


class Family(Immutable, ABC):
    """Models that differ in their transitions alone.

    `known` is a model with all that they share, and `step_entries` is about how many numbers one
    member's `step` holds.
    """

    step_entries: int
    shares_reward = True

    def __init__(
        self,
        horizon: int,
        initial: ArrayLike,
        n_actions: int,
        reward: RewardSource,
        coupling: str,
        **shared: Unpack[SharedParts],
    ) -> None:
        self._share(MeanFieldModel(horizon, initial, n_actions, _unknown, reward, coupling, **shared))

    @abstractmethod
    def step(self, parameters: Parameters, node: int, densities: Floats, /) -> Step:
        """The transitions of n members at a node of the timeline, each at its own density."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    def model(self, parameter: Parameters, /) -> Member:
        """One member as an ordinary model."""
        parameters = np.array([parameter])
        return self.with_transition(lambda node, mu: self.step(parameters, node, mu[None]).dense()[0])

    def with_transition(self, transition: Callable[[int, Floats], Floats]) -> MeanFieldModel:
        """The model with the shared parts whose dense rows are `transition(node, mu)`."""
        timeline, shape = self.known.timeline, (self.known.n_states, -1, self.known.n_states)
        if timeline.n_shocks:
            return self.known.with_transition(
                lambda h, mu, z: transition(timeline.node(h, z), mu).reshape(shape)
            )
        return self.known.with_transition(lambda h, mu: transition(h, mu).reshape(shape))

    def rewards(self, parameters: Parameters, densities: Floats, final: Floats) -> tuple[Floats, Floats]:
        """The rewards (n, nodes, S, A) of n members along their `densities` (n, nodes, …), and their
        terminal rewards (n, leaves, S) at the `final` state densities of that shape."""
        known, n = self.known, len(densities)
        nodes, leaves = np.tile(known.timeline.nodes, n), np.tile(known.timeline.leaves, n)
        rewards = known.reward.batch(nodes, densities.reshape(-1, *known.density_shape))
        terminal = known.reward.terminal(leaves, final.reshape(-1, known.n_states))
        by_member = np.broadcast_to(terminal, (len(leaves), known.n_states)).reshape(final.shape)
        return rewards.reshape(n, *known.policy_shape), by_member

    def social_optima(self, parameters: Parameters, /) -> tuple[Floats, Floats] | None:
        """Policies (n, H, S, A) that provably maximise n members' returns, and those returns, if known."""
        return None

    def _share(self, model: MeanFieldModel) -> None:
        if model.horizon is None:
            raise ValueError("a model class needs a horizon, but this is a stationary game (horizon=None)")
        self.known = model.with_transition(_unknown)


class Listed(Family):
    """Any models of the user's. A parameter is a position in the list."""

    shares_reward = False

    def __init__(self, models: Sequence[Member]) -> None:
        for number, model in enumerate(models):
            if not isinstance(model, Member):
                raise ValueError(f"member {number} is a {type(model).__name__}, not a mean-field model")
        self._models = tuple(models)
        self._grids = tuple(model.discretize() for model in models)
        first = self._grids[0]
        self._share(first)
        spaces = [model.grid if isinstance(model, GaussianModel) else None for model in models]
        for number, model in enumerate(self._grids):
            if difference := first_difference(model, first):
                raise ValueError(f"member {number} has {difference[0]}, but member 0 has {difference[1]}")
            if spaces[number] != spaces[0]:
                raise ValueError(f"member {number} and member 0 have different state spaces")
        start = first.coupled(first.initial.copy(), first.table(None)[0])
        self.step_entries = len(first.transitions.at(0, start).probabilities)

    def model(self, parameter: Parameters) -> Member:
        return self._models[int(parameter)]

    def step(self, parameters: Parameters, node: int, densities: Floats) -> Step:
        pairs = zip(parameters.tolist(), densities.copy(), strict=True)
        return steps.stack([self._grids[i].transitions.at(node, mu) for i, mu in pairs], self.known.n_states)

    def rewards(self, parameters: Parameters, densities: Floats, final: Floats) -> tuple[Floats, Floats]:
        nodes, leaves = self.known.timeline.nodes, self.known.timeline.leaves
        rewards, terminal = np.empty((len(parameters), *self.known.policy_shape)), np.empty(final.shape)
        for i, number in enumerate(parameters.tolist()):
            reward = self._grids[number].reward
            rewards[i], terminal[i] = reward.batch(nodes, densities[i]), reward.terminal(leaves, final[i])
        return rewards, terminal

    def fingerprint(self) -> str:
        return fingerprint(self._models)


def first_difference(one: MeanFieldModel, other: MeanFieldModel) -> tuple[str, str] | None:
    """What each of two models has where they first differ, their rewards and transitions apart."""
    for part in ("horizon", "n_states", "n_actions", "coupling", "discount"):
        if getattr(one, part) != getattr(other, part):
            return f"{part}={getattr(one, part)!r}", f"{part}={getattr(other, part)!r}"
    if not same_shocks(one.timeline, other.timeline):
        return "one chain of shocks", "another or none"
    if np.abs(one.initial - other.initial).max() > checks.SUM_TOLERANCE:
        return "one of two initial distributions", "the other"
    if not np.all(one.legal == other.legal):
        return "one set of legal actions", "another"
    return None


def same_shocks(one: Timeline, other: Timeline) -> bool:
    """Whether two timelines have the same tree of common noise, or both have none."""
    if one.n_shocks != other.n_shocks or one.n_nodes != other.n_nodes:
        return False
    return not one.n_shocks or (
        np.array_equal(one.shocks, other.shocks) and np.allclose(one.probabilities, other.probabilities)
    )


class Trusted(Batched):
    """A batched function of this package's own: it leaves its input alone and returns new, valid arrays."""


class KnownPart(Immutable):
    """Features or base kernels (…, S, A, any): an array, a function (h, mu), or a `Batched` function.

    In `shape`, -1 stands for any length. With `stochastic`, the last axis must hold distributions.
    An illegal action's entries are never read.
    """

    def __init__(
        self, name: str, source: KnownSource, known: MeanFieldModel, shape: tuple[int, ...], stochastic: bool
    ) -> None:
        self._name, self._stochastic, self._known = name, stochastic, known
        self._function = source if callable(source) or isinstance(source, Batched) else None
        if self._function is not None:
            function = self._function.function if isinstance(self._function, Batched) else self._function
            known.timeline.require_takes_shock(name, function, "h", "mu")
        even = np.full((1, *known.density_shape), 1 / np.prod(known.density_shape))
        first = np.array(checks.floats(name, source))[None] if self._function is None else self._call(0, even)
        self.shape: tuple[int, ...] = first.shape[1:]
        fits = len(shape) == len(self.shape) and 0 not in self.shape
        if not fits or any(wanted not in (-1, size) for wanted, size in zip(shape, self.shape, strict=True)):
            wanted = ", ".join("any" if size < 0 else str(size) for size in shape)
            raise ValueError(f"{name} must have shape ({wanted}), got {self.shape}")
        users = known.timeline.nodes if self._function is None else known.timeline.nodes[:1]
        self._first = checks.read_only(self._checked(np.ascontiguousarray(first), users))

    def __call__(self, node: int, densities: Floats) -> Floats:
        """The checked values (n, …) at n densities."""
        if self._function is None:
            return np.broadcast_to(self._first, (len(densities), *self.shape))
        if isinstance(self._function, Trusted):
            return np.asarray(self._function.function(np.full(len(densities), node), densities))
        values = self._call(node, densities)
        if values.shape != (len(densities), *self.shape):
            raise ValueError(f"{self._name_at(node)} must have shape {self.shape}, got {values.shape[1:]}")
        return self._checked(values, np.array([node]))

    def _call(self, node: int, densities: Floats) -> Floats:
        function, timeline, n = self._function, self._known.timeline, len(densities)
        assert function is not None
        h, shock = timeline.steps.item(node), timeline.shock_at(node)
        if isinstance(function, Batched):
            values = function.function(np.full(n, h), densities.copy(), *(np.full(n, z) for z in shock))
        else:
            values = [checks.floats(self._name, function(h, mu, *shock)).copy() for mu in densities.copy()]
        return np.array(checks.floats(self._name, values), order="C")

    def _checked(self, values: Floats, nodes: Ints) -> Floats:
        if (legal := self._known.legal) is not None:
            np.copyto(values, 1 / self.shape[-1], where=~legal[nodes, ..., None].any(axis=0))
        # The quick tests come first, and the slow ones only name the fault.
        if self._stochastic:
            starts = np.arange(0, values.size + 1, self.shape[-1])
            if kernels.first_bad_row(starts, values.ravel(), ALL_LEGAL) >= 0:
                checks.distributions(self._name_at(nodes[0]), values)
        elif not np.isfinite(values).all():
            checks.finite(self._name_at(nodes[0]), values)
        return values

    def _name_at(self, node: int) -> str:
        return f"{self._name} at step {self._known.timeline.steps[node]}"


def _unknown(h: int, density: Floats, shock: int = 0) -> NoReturn:
    raise RuntimeError("the shared part of a model class has no transitions")


# The grid of densities on which the paper builds its hard family and its bridge model.


def density_grid(size: int, resolution: int) -> Floats:
    """Eq. 24: all C(resolution + size - 1, size - 1) distributions with entries k / resolution."""
    slots = resolution + size - 1
    dividers = np.array(list(itertools.combinations(range(slots), size - 1)), dtype=np.int64)
    return (np.diff(dividers, prepend=-1, append=slots) - 1) / resolution
