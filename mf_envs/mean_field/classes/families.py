"""A family maps parameters to models. A model class is a family with a set of parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.fingerprints import fingerprint
from mf_envs.immutable import Immutable
from mf_envs.mean_field import kernels
from mf_envs.mean_field.classes import steps
from mf_envs.mean_field.classes.steps import Step
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.rewards import Batched, Reward
from mf_envs.mean_field.transitions import ALL_LEGAL


class Family(Immutable, ABC):
    """Models that share their sizes, start and reward, and differ in their transitions.

    `known` is a model with those shared parts, and `step_entries` is about how many numbers one
    member's `step` holds.
    """

    step_entries: int
    shares_reward = True

    def __init__(self, horizon: int, initial: ArrayLike, n_actions: int, reward: Any, coupling: str) -> None:
        if isinstance(reward, Reward):
            reward = Batched(reward.batch) if reward.fixed is None else reward.fixed
        self._reward = reward
        self.known = known_parts(horizon, initial, n_actions, reward, coupling)

    @abstractmethod
    def step(self, parameters: Any, h: int, densities: Floats) -> Step:
        """The transitions of n members, each at its own density."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    def model(self, parameter: Any) -> Any:
        """One member as an ordinary model."""
        parameters = np.array([parameter])
        shape = (*self.known.policy_shape[1:], self.known.n_states)
        return self.with_transition(lambda h, mu: self.step(parameters, h, mu[None]).dense().reshape(shape))

    def with_transition(self, transition: Callable[[int, Floats], Any]) -> MeanFieldModel:
        """The model that has the shared parts and these transitions."""
        known = self.known
        return MeanFieldModel(
            known.horizon, known.initial, known.n_actions, transition, self._reward, known.coupling
        )

    def rewards(self, parameters: Any, densities: Floats) -> Floats:
        """The rewards (n, H, S, A) of n members along their `densities` (n, H, …)."""
        known = self.known
        every_step = np.tile(np.arange(known.horizon), len(densities))
        rewards = known.reward.batch(every_step, densities.reshape(-1, *known.density_shape))
        return rewards.reshape(-1, *known.policy_shape)

    def social_optima(self, parameters: Any) -> tuple[Floats, Floats] | None:
        """Policies (n, H, S, A) that provably maximise n members' returns, and those returns, if known."""
        return None


class Listed(Family):
    """Any models of the user's. A parameter is a position in the list."""

    shares_reward = False

    def __init__(self, models: Sequence[Any]) -> None:
        for number, model in enumerate(models):
            if not hasattr(model, "crowd"):
                raise ValueError(f"member {number} is a {type(model).__name__}, not a mean-field model")
        self._models = tuple(models)
        self._grids = tuple(model.discretize() for model in models)
        first = self._grids[0]
        for number, model in enumerate(models):
            require_same_problem(first, self._grids[number], f"member {number}", "member 0")
            if getattr(model, "grid", None) != getattr(models[0], "grid", None):
                raise ValueError(f"member {number} and member 0 have different state spaces")
        super().__init__(first.horizon, first.initial, first.n_actions, first.reward, first.coupling)
        start = first.initial if first.coupling == "state" else first.table(None)[0] * first.initial[:, None]
        self.step_entries = len(first.rows(0, start).probabilities)

    def model(self, parameter: Any) -> Any:
        return self._models[parameter]

    def step(self, parameters: Any, h: int, densities: Floats) -> Step:
        pairs = zip(parameters.tolist(), densities.copy(), strict=True)
        return steps.stack([self._grids[i].transitions.at(h, mu) for i, mu in pairs], self.known.n_states)

    def rewards(self, parameters: Any, densities: Floats) -> Floats:
        every_step = np.arange(self.known.horizon)
        pairs = zip(parameters.tolist(), densities, strict=True)
        return np.array([self._grids[i].reward.batch(every_step, along) for i, along in pairs])

    def fingerprint(self) -> str:
        return fingerprint(self._models)


def known_parts(
    horizon: int, initial: ArrayLike, n_actions: int, reward: Any, coupling: str
) -> MeanFieldModel:
    """A model with everything but transitions."""
    return MeanFieldModel(horizon, initial, n_actions, _unknown, reward, coupling)


def require_same_problem(ours: Any, theirs: Any, their_name: str, our_name: str) -> None:
    """Raise unless two models, or a model and a spec, agree in their sizes, coupling and start."""
    for part in ("horizon", "n_states", "n_actions", "coupling"):
        if getattr(ours, part) != getattr(theirs, part):
            raise ValueError(
                f"{their_name} has {part}={getattr(theirs, part)!r}, "
                f"but {our_name} has {part}={getattr(ours, part)!r}"
            )
    if np.abs(ours.initial - theirs.initial).max() > checks.SUM_TOLERANCE:
        raise ValueError(f"{their_name} and {our_name} have different initial distributions")


class Trusted(Batched):
    """A batched function of this package's own: it leaves its input alone and returns new, valid arrays."""


class KnownPart(Immutable):
    """Features or base kernels: an array, a function (h, mu), or a `Batched` function.

    In `shape`, -1 stands for any length. With `stochastic`, the last axis must hold distributions.
    """

    def __init__(
        self, name: str, source: Any, known: MeanFieldModel, shape: tuple[int, ...], stochastic: bool
    ) -> None:
        self._name, self._stochastic = name, stochastic
        self._function = source if callable(source) or isinstance(source, Batched) else None
        even = np.full((1, *known.density_shape), 1 / np.prod(known.density_shape))
        first = checks.finite(name, source)[None] if self._function is None else self._evaluate(0, even)
        self.shape: tuple[int, ...] = first.shape[1:]
        fits = len(shape) == len(self.shape) and 0 not in self.shape
        if not fits or any(wanted not in (-1, size) for wanted, size in zip(shape, self.shape, strict=True)):
            wanted = ", ".join("any" if size < 0 else str(size) for size in shape)
            raise ValueError(f"{name} must have shape ({wanted}), got {self.shape}")
        self._first = checks.read_only(self._checked(first, 0))

    def __call__(self, h: int, densities: Floats) -> Floats:
        """The checked values (n, …) at n densities."""
        if self._function is None:
            return np.broadcast_to(self._first, (len(densities), *self.shape))
        if isinstance(self._function, Trusted):
            return self._function.function(np.full(len(densities), h), densities)
        values = self._evaluate(h, densities)
        if values.shape != (len(densities), *self.shape):
            raise ValueError(f"{self._name} at step {h} must have shape {self.shape}, got {values.shape[1:]}")
        return self._checked(values, h)

    def _evaluate(self, h: int, densities: Floats) -> Floats:
        function: Any = self._function
        if isinstance(function, Batched):
            values = function.function(np.full(len(densities), h), densities.copy())
        else:
            values = [np.array(function(h, mu)) for mu in densities.copy()]
        return np.array(checks.floats(self._name, values), order="C")

    def _checked(self, values: Floats, h: int) -> Floats:
        # The quick tests come first, and the slow ones only name the fault.
        if not self._stochastic:
            if not np.isfinite(values).all():
                checks.finite(f"{self._name} at step {h}", values)
        elif (
            kernels.first_bad_row(np.arange(0, values.size + 1, self.shape[-1]), values.ravel(), ALL_LEGAL)
            >= 0
        ):
            checks.distributions(f"{self._name} at step {h}", values)
        return values


def _unknown(h: int, density: Floats) -> NoReturn:
    raise RuntimeError("the shared part of a model class has no transitions")
