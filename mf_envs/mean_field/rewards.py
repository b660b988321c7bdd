"""A model's reward, as an object of its own so that a learner can hold it without the dynamics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.immutable import Immutable


@dataclass(frozen=True)
class Batched:
    """Marks a reward function that takes n steps (n,) and n densities at once and gives (n, S, A).

    `gradient(h, mu, weights)`, if given, is the derivative in one `mu` of the sum of `weights` (S, A)
    times the reward. It spares the social optimum its finite differences.
    """

    function: Callable[[Any, Floats], Any]
    gradient: Callable[[int, Floats, Floats], Floats] | None = None


class Reward(Immutable):
    """The checked reward r(h, density) -> (S, A). `fixed` is (H, S, A) if it ignores the density."""

    def __init__(self, source: Any, horizon: int, n_states: int, n_actions: int) -> None:
        self.shape = (n_states, n_actions)
        is_function = callable(source) or isinstance(source, Batched)
        self._function = source if is_function else None
        self.gradient = source.gradient if isinstance(source, Batched) else None
        self.fixed = None if is_function else self._read_fixed(source, horizon)

    def __call__(self, h: int, density: Floats) -> Floats:
        return self.batch(np.array([h]), np.asarray(density, dtype=np.float64)[None])[0]

    def batch(self, steps: np.ndarray, densities: Floats) -> Floats:
        """A new (n, S, A) array of the rewards at n steps and densities."""
        if self.fixed is not None:
            return self.fixed.take(steps, axis=0)
        function: Any = self._function
        # The function gets a copy, which it may keep or change.
        densities = densities.copy()
        if isinstance(function, Batched):
            rewards = np.array(function.function(steps, densities), dtype=np.float64, order="C")
            if rewards.shape != (len(steps), *self.shape):
                raise ValueError(
                    f"a batched reward must have shape {(len(steps), *self.shape)}, got {rewards.shape}"
                )
        else:
            rewards = np.empty((len(steps), *self.shape))
            for i, h in enumerate(steps.tolist()):
                table = function(h, densities[i])
                if not isinstance(table, np.ndarray):
                    table = checks.floats(f"the reward at step {h}", table)
                if table.shape != self.shape:
                    raise ValueError(
                        f"the reward at step {h} must have shape {self.shape}, got {table.shape}"
                    )
                rewards[i] = table
        if not np.isfinite(rewards).all():
            for h, table in zip(steps, rewards, strict=True):
                checks.finite(f"the reward at step {h}", table)
        return rewards

    def _read_fixed(self, source: Any, horizon: int) -> Floats:
        table = checks.finite("reward", source)
        by_step = (horizon, *self.shape)
        if table.shape not in (self.shape, by_step):
            raise ValueError(f"reward must have shape {self.shape} or {by_step}, got {table.shape}")
        return checks.read_only(np.broadcast_to(table, by_step).copy())
