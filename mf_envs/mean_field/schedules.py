"""Fixed transitions or rewards that change with the step or the shock, but not with the density."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.timeline import Timeline

Table = TypeVar("Table", covariant=True)


@dataclass(frozen=True, eq=False)
class Scheduled(Generic[Table]):
    """A few fixed tables, and which of them applies when. It stands for a `transition` or a `reward`.

    Args:
        tables: K transitions, dense or sparse, or K rewards of shape (S, A).
        phases: The number of the table at each step, as (H,). Under common noise it may be (H, Z),
            by step and shock, or (1, Z) if only the shock matters.

    Example:
        >>> sunny, rainy = np.ones((3, 2)), np.zeros((3, 2))
        >>> reward = Scheduled([sunny, rainy], phases=[[0, 1]])
    """

    tables: Sequence[Table] | Floats
    phases: ArrayLike

    def by_node(self, timeline: Timeline) -> Ints:
        """The number of each node's table."""
        phases = checks.indices("a phase", self.phases, len(self.tables))
        steps, shocks = timeline.n_steps, timeline.n_shocks
        shapes = [(steps,), (steps, shocks), (1, shocks)] if shocks else [(steps,)]
        if phases.shape not in shapes:
            raise ValueError(f"phases must have shape {' or '.join(map(str, shapes))}, got {phases.shape}")
        by_step_and_shock = np.broadcast_to(phases.reshape(len(phases), -1), (steps, max(shocks, 1)))
        return by_step_and_shock[timeline.steps, timeline.shocks]
