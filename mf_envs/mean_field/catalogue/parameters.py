"""Parameters and tables that many games have in common."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def one_each(name: str, values: ArrayLike, n: int) -> Floats:
    """n finite numbers, given as such or as one number for all."""
    array = checks.finite(name, values)
    if array.shape not in ((), (n,)):
        raise ValueError(f"{name} must be one number or {n} of them, got shape {array.shape}")
    return np.full(n, array)


def refuse_large_game(horizon: int, n_states: int, n_actions: int, n_successors: int) -> None:
    """Check the horizon, and refuse sizes past the limit before any table is built."""
    checks.whole_number("horizon", horizon)
    checks.refuse_oversize("a policy (horizon × states × actions)", horizon, n_states, n_actions)
    checks.refuse_oversize(
        "the transitions (states × actions × successors)", n_states, n_actions, n_successors
    )


def start(initial: ArrayLike | None, *shape: int) -> Floats:
    """The start distribution (S,), given flat or in the grid's shape. None is uniform."""
    n_states = math.prod(shape)
    if initial is None:
        return np.full(n_states, 1 / n_states)
    array = checks.finite("initial", initial)
    if array.shape not in (shape, (n_states,)):
        raise ValueError(f"initial must have shape {shape}, got {array.shape}")
    return checks.distributions("initial", array.ravel())


def sparse_moves(successors: Ints, probabilities: Floats) -> "csr_array":
    """The transition (S*A, S) to `successors` (S, A, K), whose K probabilities are the same in each row."""
    from scipy.sparse import csr_array

    n_states, n_actions, width = successors.shape
    n_rows = n_states * n_actions
    entries = np.tile(probabilities, n_rows), successors.ravel(), np.arange(n_rows + 1) * width
    return csr_array(entries, shape=(n_rows, n_states))
