"""A `GaussianModel` that is written in torch: its arguments in NumPy, and its chain for the torch pass."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_envs.mean_field.continuous.grid_model import GridModel
from mf_envs.mean_field.continuous.moves import HOP_VARIANCE, noise_reach, noise_weights
from mf_envs.mean_field.models.tensors import TensorFunction, TensorParts, as_arrays, checked_device, once
from mf_envs.numerics import torch_globals


class TensorDiffusion:
    """The arguments as the user gave them, so that gradients reach whatever they read."""

    def __init__(self, device: str | torch.device, *arguments: Any) -> None:
        self.device = checked_device(device)
        self._initial, self._drift, self._reward, self._sigma, self._terminal = arguments

    def in_numpy(self, given: Any) -> Any:
        """An array for a tensor, and for a function of tensors one of arrays."""
        if not callable(given):
            return as_arrays(self.device, "a tensor", given)
        # All but the terminal reward take the step first, which stays an integer.
        first = int(given is not self._terminal)

        @functools.wraps(given)
        def function(*arguments: Any) -> Any:
            with torch.no_grad(), torch_globals.default_dtype(torch.float64):
                return self.in_numpy(given(*arguments[:first], *map(self._tensor, arguments[first:])))

        return function

    def following_tensors(self, sigma: Any, terminal_reward: Any) -> tuple[Any, Any]:
        """The two, but as functions if they were given as tensors, which an optimiser changes in place."""

        def present_sigma(h: int, positions: Any, *others: Any) -> Any:
            return np.broadcast_to(self.in_numpy(self._sigma), positions.shape)

        def present_terminal_reward(*at: Any) -> Any:
            return self.in_numpy(self._terminal)

        return (
            present_sigma if any(map(torch.is_tensor, _listed(self._sigma))) else sigma,
            present_terminal_reward if torch.is_tensor(self._terminal) else terminal_reward,
        )

    def parts(self, model: GridModel) -> TensorParts:
        moves = functools.partial(self._moves, model)
        initial, terminal = (
            (lambda *at: self._terminal(*at).reshape(-1)) if callable(given) else _flat(given)
            for given in (self._initial, self._terminal)
        )
        return TensorParts(
            self.device,
            initial,
            model.n_actions,
            TensorFunction("the transition", moves, self.device, is_batched=True),
            lambda *at: self._ask(model, self._reward, *at).reshape(model.rule_shape),
            terminal,
        )

    def _tensor(self, array: Any) -> Tensor:
        return array if isinstance(array, Tensor) else torch.tensor(array, device=self.device)

    def _ask(self, model: GridModel, function: Any, h: int, mu: Tensor, *shock: Tensor) -> Tensor:
        """A function's results (rows or 1, any). An illegal row gets those of a legal one."""
        agents = model.agents
        rows = slice(None) if agents.legal is None else agents.legal[h].ravel()
        results = function(h, *(self._tensor(part[rows]) for part in agents.everyone), mu, *shock)
        if not isinstance(results, Tensor):
            results = self._tensor(np.asarray(results, dtype=np.float64))
        if not isinstance(rows, slice) and results.ndim:
            results = results[self._tensor(np.maximum(rows.cumsum() - 1, 0))]
        return results.reshape(-1, 1) if results.ndim < 2 else results

    def _moves(self, model: GridModel, steps: Tensor, mu: Tensor, *shocks: Tensor) -> tuple[Tensor, ...]:
        """The successors and their probabilities (n, S, A, K) of `moves`, at n steps and densities.

        Only the user's functions run under `vmap`, since the largest noise sets a row's length.
        """

        def for_all(name: str, function: Any) -> Tensor:
            mapped = TensorFunction(name, functools.partial(self._ask, model, function), self.device)
            return once(mapped(steps.numpy(force=True), mu, *(z.numpy(force=True) for z in shocks))[0])

        grid, means = model.cells, for_all("the drift", self._drift)
        if callable(self._sigma):
            sigma = for_all("sigma", self._sigma)
        else:
            sigma = torch.cat([self._tensor(part).double().reshape(-1) for part in _listed(self._sigma)])
        widths = self._tensor(grid.widths)
        in_cells, variances = (means - self._tensor(grid.corners[0])) / widths - 0.5, (sigma / widths) ** 2
        cells, probabilities = self._tensor([0]), self._tensor([1.0])
        for axis, bins in enumerate(grid.bins):
            reach = noise_reach(variances[..., axis].max().item()) + 1
            offsets = torch.arange(-reach, reach + 1, device=self.device)
            weights, nearest = _weights(in_cells[..., axis, None], variances[..., axis, None], offsets)
            along = _folded(nearest + offsets, bins, grid.boundary)
            cells = (cells[..., None] * bins + along[..., None, :]).flatten(-2)
            probabilities = (probabilities[..., None] * weights[..., None, :]).flatten(-2)
        parts = cells, probabilities
        return tuple(part.unflatten(1, model.rule_shape).expand(len(steps), -1, -1, -1) for part in parts)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _flat(given: Any) -> Any:
    return given.reshape(-1) if isinstance(given, Tensor) else None if given is None else np.ravel(given)


def _weights(means: Tensor, variances: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities (…, W) of the offsets from the nearest cells, and those cells (…, 1)."""
    nearest, hops = means.detach().round(), variances.clamp(max=HOP_VARIANCE)
    distance, noise = means - nearest, noise_weights(variances - hops, offsets.double(), torch)
    leaving = torch.maximum(hops + distance**2, distance.abs())
    down, up = (leaving - distance) / 2 * noise.roll(-1, -1), (leaving + distance) / 2 * noise.roll(1, -1)
    return down + (1 - leaving) * noise + up, nearest.long()


def _folded(cells: Tensor, bins: int, boundary: str) -> Tensor:
    if boundary == "clip":
        return cells.clamp(0, bins - 1)
    phases = cells % (bins if boundary == "wrap" else 2 * bins)
    return torch.minimum(phases, 2 * bins - 1 - phases)
