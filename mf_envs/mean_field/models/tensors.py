"""A model that is written in torch: its parts as the user gave them, and the same parts in NumPy.

The Numba pass, the envs and the learners see only the second form, so they need to know nothing of `device=`.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation.rows import Rows
from mf_envs.mean_field.models.rewards import Batched, Separable
from mf_envs.mean_field.models.timeline import Scheduled
from mf_envs.numerics import torch_globals

# A table, or a transition's (successors, probabilities).
Outputs = tuple[Tensor, ...]


def checked_device(device: str | torch.device) -> torch.device:
    """The device with its index, once a tensor has been there and back."""
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=torch.device(device))
        probe.cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        missing = "cuda" in str(device) and not torch.cuda.is_available()
        cause = 'torch finds no GPU on this machine. Use device="cpu"' if missing else error
        raise ValueError(f"device={device!r} cannot be used: {cause}") from None
    return probe.device


@dataclass(frozen=True, eq=False)
class TensorFunction:
    """One of a model's functions, called for n densities at once.

    Attributes:
        name: What errors call it.
        function: As the user wrote it: (h, mu), and z under common noise.
        shape: That of its result for one density. A transition's is checked by its reader.
        is_batched: Whether it takes all n at once, and so needs no `vmap`.
    """

    name: str
    function: Callable[..., Any]
    device: torch.device
    shape: tuple[int, ...] | None = None
    is_batched: bool = False

    def __call__(self, steps: Ints, densities: Tensor, *shocks: Ints) -> Outputs:
        # The function gets a copy, which it may change.
        arguments = [densities.clone(), *(torch.tensor(z, device=self.device) for z in shocks)]
        # With torch's own default, a constant that the function makes would have only seven digits.
        with torch_globals.default_dtype(torch.float64):
            if self.is_batched:
                given = self.function(torch.tensor(steps, device=self.device), *arguments)
                return self._checked(given, len(steps))
            # The step is a Python integer, so each run of equal steps takes a call of its own.
            cuts = np.flatnonzero(np.diff(steps)) + 1
            runs = zip(
                steps[np.append(0, cuts)].tolist(),
                *(argument.tensor_split(cuts.tolist()) for argument in arguments),
                strict=True,
            )
            parts = [self._mapped(*run) for run in runs]
        return parts[0] if len(parts) == 1 else tuple(map(torch.cat, zip(*parts, strict=True)))

    def in_numpy(self, steps: Ints, densities: Floats, *shocks: Ints) -> list[Any]:
        with torch.no_grad():
            outputs = self(steps, torch.tensor(densities, device=self.device), *shocks)
        return [output.numpy(force=True) for output in outputs]

    def _mapped(self, h: int, *arguments: Tensor) -> Outputs:
        def for_one(*own: Tensor) -> Outputs:
            return self._checked(self.function(h, *own))

        try:
            return torch.vmap(for_one)(*arguments)
        except RuntimeError as error:
            # A fault that has nothing to do with batching is raised here, as it is.
            for_one(*(argument[0] for argument in arguments))
            raise ValueError(
                f"vmap cannot batch {self.name}. With device=, a function must not branch on mu or z, call "
                ".item(), float() or NumPy on them, index a list or an array by z, select by a boolean mask, "
                "write into a tensor that it made, or draw random numbers. Use torch.where, and tensors "
                f"throughout. Torch said: {str(error).split('. ')[0]}"
            ) from error

    def _checked(self, given: object, *batch: int) -> Outputs:
        is_pair = self.shape is None and isinstance(given, tuple) and len(given) == 2
        *successors, table = given if is_pair and isinstance(given, tuple) else (given,)
        for part in (*successors, table):
            if not isinstance(part, Tensor) or part.layout != torch.strided or part.is_complex():
                kind = f"{part.layout} {part.dtype}" if isinstance(part, Tensor) else type(part).__name__
                raise TypeError(f"with device=, {self.name} must return a dense, real tensor, got {kind}")
            _require_on(self.device, f"the result of {self.name}", part)
        if self.shape is not None and table.shape != (*batch, *self.shape):
            raise ValueError(f"{self.name} must have shape {(*batch, *self.shape)}, got {tuple(table.shape)}")
        if is_pair and (table.ndim != 3 + len(batch) or successors[0].shape != table.shape):
            raise ValueError(
                f"the successors and the probabilities that {self.name} returns must both have shape "
                f"(S, A, K), got {tuple(successors[0].shape)} and {tuple(table.shape)}"
            )
        return *successors, table.double()


class TensorParts:
    """The arguments of a model with `device=`. Its tensors are the user's own, so gradients reach them.

    Attributes:
        initial, transition, terminal_reward: As given, with a `TensorFunction` for a function.
        reward_table: The reward's part that ignores the density, or None.
        reward_function: The reward's other part, which is by state if there is a table too, or None.
    """

    def __init__(
        self,
        device: str | torch.device,
        initial: Any,
        n_actions: int,
        transition: Any,
        reward: Any,
        terminal_reward: Any,
    ) -> None:
        self.device = checked_device(device)
        self.initial, self.transition, self.terminal_reward = initial, transition, terminal_reward
        states = np.shape(self.array("initial", initial))
        self._n_actions, self._given = n_actions, (transition, reward, terminal_reward)
        if callable(transition) and not isinstance(transition, TensorFunction):
            self.transition = TensorFunction("the transition", transition, self.device)
        if callable(terminal_reward):
            self.terminal_reward = TensorFunction(
                "the terminal reward", lambda h, *rest: terminal_reward(*rest), self.device, states
            )
        self.reward_table: Any = None
        self.reward_function: TensorFunction | None = None
        name, shape = "the reward", (*states, n_actions)
        if isinstance(reward, Separable):
            self.reward_table, reward, name, shape = reward.table, reward.term, "the reward's term", states
        elif not callable(reward) and not isinstance(reward, Batched):
            self.reward_table, reward = reward, None
        if isinstance(reward, Batched):
            self.reward_function = TensorFunction(name, reward.function, self.device, shape, is_batched=True)
        elif callable(reward):
            self.reward_function = TensorFunction(name, reward, self.device, shape)

    @property
    def is_trained(self) -> bool:
        """Whether an optimiser may change one of the tensor arguments."""
        return needs_gradient([self.initial, self.transition, self.reward_table, self.terminal_reward])

    def starting_at(self, initial: Any) -> "TensorParts":
        parts = copy.copy(self)
        parts.initial = initial
        return parts

    def in_numpy(self) -> tuple[Any, Any, Any, Any]:
        """The initial density, transition, reward and terminal reward, at the tensors' present values."""
        transition, reward, terminal_reward = self._given
        return (
            self.array("initial", self.initial),
            # `wraps` keeps the signature, by which a function that takes no shock is refused.
            functools.wraps(transition)(lambda *at: self._transition(*at))
            if callable(transition)
            else self.array("transition", transition),
            Separable(self.array("reward", reward.table), self._reward(reward.term))
            if isinstance(reward, Separable)
            else self._reward(reward),
            functools.wraps(terminal_reward)(lambda *at: _at_one(self.terminal_reward, 0, *at)[0])
            if callable(terminal_reward)
            else self.array("terminal_reward", terminal_reward),
        )

    def array(self, name: str, given: Any) -> Any:
        return as_arrays(self.device, name, given)

    def _reward(self, given: Any) -> Any:
        function = self.reward_function
        if function is None:
            return self.array("reward", given)
        batch = functools.wraps(function.function)(lambda *at: function.in_numpy(*at)[0])
        if not isinstance(given, Batched) or given.gradient is None:
            return Batched(batch)

        @functools.wraps(given.gradient)
        def gradient(h: int, *arrays: object) -> Floats:
            tensors = [torch.tensor(array, device=self.device) for array in arrays]
            return self.array("the reward's gradient", given.gradient(h, *tensors))  # type: ignore[misc]

        return Batched(batch, gradient)

    def _transition(self, h: int, density: Floats, *shock: int) -> Any:
        *successors, probabilities = _at_one(self.transition, h, density, *shock)
        if not successors:
            return probabilities
        pairs = len(density), self._n_actions
        if probabilities.shape[:2] != pairs:
            raise ValueError(
                f"the transition at step {h} must have shape ({pairs[0]}, {pairs[1]}, K), "
                f"got {probabilities.shape}"
            )
        return Rows.of(successors[0], probabilities)


def as_arrays(device: torch.device, name: str, given: Any) -> Any:
    """An argument, with an array in the place of each tensor."""
    if isinstance(given, Scheduled):
        return Scheduled(as_arrays(device, name, given.tables), as_arrays(device, name, given.phases))
    if isinstance(given, list | tuple):
        return [as_arrays(device, name, part) for part in given]
    if not isinstance(given, Tensor):
        return given
    _require_on(device, name, given)
    if given.layout != torch.strided:
        raise TypeError(f"{name} is a sparse tensor. Give a scipy.sparse matrix, or successors=")
    return given.numpy(force=True)


def needs_gradient(given: object) -> bool:
    if isinstance(given, Scheduled):
        return needs_gradient(given.tables)
    if isinstance(given, list | tuple):
        return any(map(needs_gradient, given))
    return isinstance(given, Tensor) and given.requires_grad


def once(tensor: Tensor) -> Tensor:
    """One entry, if `vmap` found the result to be the same for all."""
    return tensor[:1] if tensor.stride(0) == 0 else tensor


def _at_one(function: TensorFunction, h: int, density: Floats, *shock: int) -> list[Any]:
    outputs = function.in_numpy(np.array([h]), density[None], *(np.array([z]) for z in shock))
    return [output[0] for output in outputs]


def _require_on(device: torch.device, name: str, tensor: Tensor) -> None:
    if tensor.device != device:
        raise ValueError(
            f"{name} is on the device {tensor.device}, but the model has device={str(device)!r}. "
            f"Move it there with .to({str(device)!r})"
        )
