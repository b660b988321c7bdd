"""Tables over the lattice with neural corrections that read the density: a policy's logits, and values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu
from torch.utils._pytree import tree_map_only

from mf_agents.core.tools.torch_settings import plain_torch
from mf_agents.planning.mean_field.master import soap
from mf_agents.planning.mean_field.master.paths import Paths, Walk
from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.policies import MasterPolicy

# An action whose logit lies this far below the best one's is never played.
NEVER = 30.0


def to_arrays(tree: Any) -> Any:
    """Lists and dicts with a private array in the place of each tensor, as files hold them."""
    return tree_map_only(Tensor, lambda tensor: tensor.numpy(force=True).copy(), tree)


def to_tensors(tree: Any, device: torch.device | str) -> Any:
    return tree_map_only(np.ndarray, lambda array: torch.tensor(array, device=device), tree)


def rules_of(logits: Tensor) -> Tensor:
    # An exponential that underflows is slow, so the smallest are cut before it too.
    logits = logits - logits.amax(dim=-1, keepdim=True)
    weights = (logits.clamp(min=-NEVER).exp() * (logits > -NEVER)).double()
    return weights / weights.sum(dim=-1, keepdim=True)


@dataclass(eq=False)
class Network:
    """f(h, z, μ) = table[h, z] + scale · perceptron(h, z, how μ differs from the lattice's density there).

    Attributes:
        table: (H, Z, …).
        layers: Each layer's weights, with the bias as their last row. With none, f is the table.
        encoding: The "centres" (H·Z, 2S) and the "spreads" (2S,) of the density's features, and the
            "context" (H·Z, ·) that stands for a step and a shock.
        averages: The layers, averaged over the latest updates.
        optimiser: Its state for each layer.
    """

    table: Tensor
    scale: float = 1.0
    layers: list[Tensor] = field(default_factory=list)
    encoding: dict[str, Tensor] = field(default_factory=dict)
    averages: list[Tensor] = field(default_factory=list)
    optimiser: list[dict[str, Any]] = field(default_factory=list)

    def grow(self, lattice: Walk, sampled: Walk, width: int, rng: np.random.Generator) -> None:
        """Add a correction that starts at zero."""
        horizon, n_shocks = self.table.shape[:2]
        steps, shocks, densities = lattice.flat()
        centres = densities.new_zeros(horizon, n_shocks, 2 * densities.shape[1])
        centres[steps, shocks] = _features(densities)
        steps, shocks, densities = sampled.flat()
        squares = (_features(densities) - centres[steps, shocks]).square().unflatten(1, (2, -1))
        spreads = squares.mean(dim=(0, 2)).sqrt().clamp(min=0.05).repeat_interleave(densities.shape[1])
        # Policies change quickly near the start and the end. In between, a coarser clock will do.
        steps, shocks = np.divmod(np.arange(horizon * n_shocks), n_shocks)
        lengths, periods = 2.0 ** np.arange(-1, math.log2(horizon) + 1), min(horizon, 16)
        ends = [np.exp(-distance[:, None] / lengths) for distance in (steps, horizon - 1 - steps)]
        context = np.hstack([*ends, np.eye(periods)[steps * periods // horizon], np.eye(n_shocks)[shocks]])
        sizes = len(spreads) + context.shape[1], width
        layers = [rng.normal(size=(size + 1, width)) / math.sqrt(size) for size in sizes]
        # Few entries of the context are far from zero, so each gets larger weights.
        layers[0][len(spreads) :] *= math.sqrt(sizes[0]) / 3
        layers.append(np.zeros((width + 1, self.table[0, 0].numel())))
        context, *self.layers = (part.float() for part in to_tensors([context, *layers], self.table.device))
        self.encoding = {
            "centres": centres.flatten(0, 1).float(),
            "spreads": spreads.float(),
            "context": context,
        }
        self.averages = [layer.clone() for layer in self.layers]
        self.optimiser = [soap.begin(layer) for layer in self.layers]

    def __call__(self, steps: Ints | int, shocks: Ints, densities: Tensor) -> Tensor:
        rows = self.rows(steps, shocks)
        base = self.table.flatten(0, 1).index_select(0, rows)
        if not self.layers:
            return base
        return base.add(
            _perceptron(self._inputs(rows, densities), self.layers).view_as(base), alpha=self.scale
        )

    def rows(self, steps: Ints | int, shocks: Ints) -> Tensor:
        return torch.as_tensor(steps * self.table.shape[1] + shocks, device=self.table.device)

    def rules(self, h: int, shocks: Ints, densities: Tensor) -> Tensor:
        return rules_of(self(h, shocks, densities))

    def averaged(self) -> "Network":
        """A network that only answers, by the averages of this one's layers."""
        return Network(self.table, self.scale, self.averages, self.encoding)

    def fit(
        self,
        paths: Paths,
        walk: Walk,
        error: Callable[[Tensor, Tensor, Tensor], Tensor],
        rng: np.random.Generator,
    ) -> None:
        """One sweep of updates over a walk's nodes, with each state weighted by what it counts in the gap.

        `error(nodes, corrections, weights)` is the derivative of the loss in the corrections at some nodes.
        """
        settings, (steps, shocks, densities) = paths.settings, walk.flat()
        inputs = self._inputs(self.rows(steps, shocks), densities)
        discounts = paths.engine.tensor(paths.model.discount**steps)[:, None]
        weights = (densities + settings.empty_weight / densities.shape[1]).float()
        sweeps = 1 + self.optimiser[0]["updates"] / settings.updates
        rate = (
            settings.learning_rate * min(1, sweeps / 10) / math.sqrt(1 + sweeps / settings.decay_iterations)
        )
        for nodes in paths.engine.tensor(rng.permutation(len(steps))).chunk(settings.updates):
            with torch.enable_grad():
                layers = [layer.detach().requires_grad_() for layer in self.layers]
                outputs = _perceptron(inputs[nodes], layers)
                errors = error(nodes, outputs.detach(), weights[nodes]).flatten(1) * discounts[nodes].float()
                loss = outputs.flatten() @ errors.flatten()
            gradients = torch.autograd.grad(loss, layers)
            for layer, gradient, state in zip(self.layers, gradients, self.optimiser, strict=True):
                soap.update(layer, gradient, state, rate)
        for average, layer in zip(self.averages, self.layers, strict=True):
            average.lerp_(layer, 1 / max(1, settings.averaged_share * sweeps))

    def _inputs(self, rows: Tensor, densities: Tensor) -> Tensor:
        centres, context = (self.encoding[name].index_select(0, rows) for name in ("centres", "context"))
        unusual = (_features(densities.to(self.layers[0].dtype)) - centres) / self.encoding["spreads"]
        # A density that is unlike any in training must not give huge inputs.
        return torch.cat([unusual.clamp(-10, 10), context], dim=1)


def _features(densities: Tensor) -> Tensor:
    """The density relative to the uniform one, and its logarithm."""
    relative = densities * densities.shape[1]
    return torch.cat([relative, (relative + 0.01).log()], dim=1)


def _perceptron(units: Tensor, layers: list[Tensor]) -> Tensor:
    for depth, layer in enumerate(layers):
        units = torch.addmm(layer[-1], silu(units) if depth else units, layer[:-1])
    return units


def forecasts(critic: Network, paths: Paths, walk: Walk) -> tuple[Tensor, Tensor]:
    """The fitted values (H-1, n, S) of steps 1 … H-1: in the mean over their shock, and at the one drawn.

    The mean is exact, since the crowd has moved before the shock is drawn.
    """
    steps, shocks, densities = walk.flat()
    n = len(walk.shocks[0])
    chances = paths.changes[steps[:-n], shocks[:-n]]
    mean, drawn = torch.zeros_like(densities[n:]), torch.zeros_like(densities[n:])
    for shock in np.flatnonzero(chances.any(axis=0)):
        nodes = np.flatnonzero(chances[:, shock])
        values = critic(steps[n + nodes], np.full(len(nodes), shock), densities[n + nodes])
        for total, weights in ((mean, chances[nodes, shock]), (drawn, shocks[n + nodes] == shock)):
            total.index_add_(0, paths.engine.tensor(nodes), paths.engine.tensor(weights)[:, None] * values)
    shape = paths.horizon - 1, n, densities.shape[1]
    return mean.view(shape), drawn.view(shape)


def fit_values(critic: Network, paths: Paths, walk: Walk, values: Tensor, rng: np.random.Generator) -> None:
    """Regress on the values (nodes, S) of a walk, whatever their units.

    They serve as control variates and penalties, so only their differences between states matter.
    """
    steps, shocks, densities = walk.flat()
    residuals = values - critic.table[steps, shocks]
    residuals -= (residuals * densities).sum(dim=1, keepdim=True)
    shares = densities + paths.settings.empty_weight / densities.shape[1]
    size = math.sqrt((shares * residuals.square()).sum(dim=1).mean())
    if size == 0:
        return
    # The scale follows the residuals' size, and the last layer makes up for its change.
    scale = 0.9 * critic.scale + 0.1 * size if critic.optimiser[0]["updates"] else size
    for layers in (critic.layers, critic.averages):
        layers[-1].mul_(critic.scale).div_(scale)
    critic.scale, targets = scale, (residuals / scale).float()

    def error(nodes: Tensor, corrections: Tensor, weights: Tensor) -> Tensor:
        misses = corrections - targets[nodes]
        return weights * (
            misses - (weights * misses).sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True)
        )

    critic.fit(paths, walk, error, rng)


@dataclass(frozen=True, eq=False, kw_only=True)
class LearnedMasterPolicy(MasterPolicy, tag="learned-master-policy"):
    """What the master planner returns.

    Attributes:
        actor: The arrays of the `Network` of its logits.
        critic: Those of its fitted values, which make `bound_exploitability` quicker and tighter.
    """

    actor: dict[str, Any] = field(repr=False)
    critic: dict[str, Any] = field(repr=False)

    @cached_property
    def _network(self) -> Network:
        # In double precision, a rule does not depend on the batch that it is part of.
        network = Network(**to_tensors(self.actor, "cpu"))
        return replace(network, layers=[layer.double() for layer in network.layers])

    def decide(self, h: int, densities: Floats, shocks: Ints | None) -> Floats:
        horizon, n_shocks, n_states, _ = self.actor["table"].shape
        if densities.shape[1] != n_states:
            raise ValueError(
                f"this policy was learned for {n_states} states, but mu has {densities.shape[1]}"
            )
        if shocks is None and n_shocks > 1:
            raise ValueError("this policy was learned under common noise, so the shock z must be given")
        shocks = np.zeros(len(densities), dtype=np.int64) if shocks is None else shocks
        at = checks.index("step", h, horizon), checks.indices("the shock", shocks, n_shocks)
        with plain_torch():
            return self._network.rules(*at, torch.from_numpy(densities)).numpy()
