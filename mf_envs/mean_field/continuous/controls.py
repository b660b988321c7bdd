"""Real actions: the box that holds them, and the policies that choose them."""

import dataclasses
import inspect
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.continuous.grids import Grid
from mf_envs.mean_field.continuous.moves import Moves, Noise
from mf_envs.numerics import sampling
from mf_envs.policies import Observations, Policy, TabularPolicy

# The actions (n, M, k) that each of n agents may take, and their probabilities (n, M).
Atoms = tuple[Floats, Floats]


@dataclass(frozen=True)
class ActionBox:
    """A box of actions, with evenly spaced levels along each axis that include its ends."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, corners: Any, counts: ArrayLike) -> "ActionBox":
        """From a model's `actions` and `n_actions`."""
        try:
            low, high = (corners.low, corners.high) if isinstance(corners, spaces.Box) else corners
        except (TypeError, ValueError):
            raise ValueError(f"actions must be a pair (low, high), got {corners!r:.200}") from None
        corners = checks.finite("the actions' low", low), checks.finite("the actions' high", high)
        given = checks.by_axis("the actions' low and high, and n_actions,", *corners, counts)
        lows, highs, levels = (tuple(part.tolist()) for part in given)
        if not np.less(lows, highs).all():
            raise ValueError(f"the box of actions is empty: low must be below high, got {lows} and {highs}")
        return cls(lows, highs, tuple(checks.whole_number("n_actions", count, 2) for count in levels))

    @cached_property
    def values(self) -> Floats:
        """The levels (A, k), in C order."""
        axes = np.meshgrid(*map(np.linspace, self.low, self.high, self.counts), indexing="ij")
        return checks.read_only(np.column_stack([axis.ravel() for axis in axes]))

    @cached_property
    def grid(self) -> Grid:
        """The cells whose centres are the levels."""
        half = np.subtract(self.high, self.low) / np.subtract(self.counts, 1) / 2
        return Grid(tuple(self.low - half), tuple(self.high + half), self.counts, "clip")

    def space(self) -> spaces.Box:
        return spaces.Box(np.array(self.low, dtype=np.float32), np.array(self.high, dtype=np.float32))

    def clipped(self, name: str, actions: ArrayLike, *batch: int) -> Floats:
        """Checked actions (*batch, k), brought into the box."""
        return checks.finite(name, actions, (*batch, len(self.low))).clip(self.low, self.high)

    def clipped_one(self, name: str, action: Any) -> list[float]:
        """One checked action (k,), quickly: this runs on every step of an environment."""
        if type(action) is np.ndarray and action.ndim == 1 and len(action) == len(self.low):
            entries: list[float] = action.tolist()
            for entry, low, high in zip(entries, self.low, self.high):  # noqa: B905
                if type(entry) is not float or not low <= entry <= high:
                    break
            else:
                return entries
        return list(self.clipped(name, action).tolist())

    def nearest(self, actions: Floats) -> tuple[sampling.Successors, Floats]:
        """The levels (n, K) around actions (n, k), and the shares that keep each action's mean."""
        return between_cells(self.grid, actions)

    def on_levels(self, actions: Floats, weights: Floats) -> Floats:
        """The weights (n, M) of actions (n, M, k), split between the nearest levels, as (n, A)."""
        levels, shares = self.nearest(actions.reshape(weights.size, -1))
        places = levels + self.grid.n_cells * np.arange(len(weights)).repeat(weights.shape[1])[:, None]
        size = len(weights) * self.grid.n_cells
        split = np.bincount(places.ravel(), (shares * weights.reshape(-1, 1)).ravel(), size)
        return split.astype(np.float64, copy=False).reshape(len(weights), -1)


def between_cells(grid: Grid, positions: Floats) -> tuple[sampling.Successors, Floats]:
    """The cells (n, K) and weights of linear interpolation at positions (n, d)."""
    return Moves(positions, Noise(grid, np.zeros((1, len(grid.bins))))).listed()


class RealActionPolicy(Policy):
    """A policy that chooses real actions at any position. A subclass defines `atoms`."""

    @abstractmethod
    def atoms(self, h: int, positions: Floats, shock: int | None = None) -> Atoms:
        """The actions (n, M, k) that agents at positions (n, d) may take, and their probabilities (n, M)."""

    def draw(self, h: int, positions: Floats, rng: np.random.Generator, shock: int | None = None) -> Floats:
        """An action (n, k) for each of the positions (n, d)."""
        actions, weights = self.atoms(h, positions, shock)
        return actions[np.arange(len(actions)), sampling.draw(weights, rng)]

    def act(self, h: int, observations: Observations, rng: np.random.Generator) -> Any:
        """An action (n, k) for each of n observations (h / H, position) of an env without shocks."""
        return self.draw(h, _without_step(observations), rng)

    def probabilities(self, h: int, observations: Observations) -> Floats:
        raise TypeError(
            "this policy chooses real actions, so it needs a GaussianModel with actions=(low, high)"
        )


@dataclass(frozen=True, eq=False)
class ContinuousPolicy(RealActionPolicy, tag="continuous-policy"):
    """A control: real actions as a function of the step and the position. It is scored at those very actions.

    Args:
        function: Takes (h, positions (n, d)), and returns actions (n, k). Under common noise it may take
            the latest shock too. For a random control it returns a pair: M actions for each agent, as
            (n, M, k), and their probabilities (n, M).

    Example:
        >>> homing = ContinuousPolicy(lambda h, x: -0.5 * x)
        >>> homing(0, [[2.0]])
        array([[-1.]])
    """

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                f"a ContinuousPolicy takes a function (h, x), got a {type(self.function).__name__}"
            )

    def __call__(self, h: int, positions: ArrayLike, shock: int | None = None) -> Floats:
        """The mean actions (n, k) at positions (n, d)."""
        return np.einsum("nmk,nm->nk", *self.atoms(h, checks.floats("positions", positions), shock))

    def atoms(self, h: int, positions: Floats, shock: int | None = None) -> Atoms:
        n, shocks = len(positions), (shock,) if shock is not None and self._takes_shock else ()
        given, name = self.function(h, positions.copy(), *shocks), f"the policy's actions at step {h}"
        is_random = isinstance(given, tuple) and len(given) == 2
        actions = checks.finite(name, given[0] if is_random else given)
        if actions.ndim != 2 + is_random or len(actions) != n:
            raise ValueError(f"{name} must have shape ({n}, {'M, ' * is_random}k), got {actions.shape}")
        if is_random:
            return actions, checks.distributions("the policy's probabilities", given[1], actions.shape[:2])
        return actions[:, None], np.ones((n, 1))

    def act(self, h: int, observations: Observations, rng: np.random.Generator) -> Any:
        if self._takes_shock:
            raise ValueError(
                "this control takes a shock, which it cannot tell from the position in an observation. "
                'Call policy.draw(h, positions, rng, info["shock"]), or model.as_policy(policy).act'
            )
        return super().act(h, observations, rng)

    @cached_property
    def _takes_shock(self) -> bool:
        parameters = inspect.signature(self.function).parameters.values()
        third = [one for one in parameters if one.kind < one.KEYWORD_ONLY][2:3]
        # An argument with a default, as in `lambda h, x, gain=gain`, is not meant for the shock.
        return any(one.default is one.empty or one.name in ("z", "shock") for one in third)


@dataclass(frozen=True, eq=False)
class GridPolicy(TabularPolicy, tag="grid-policy"):
    """A table over the cells and the action levels of a `GaussianModel`, which gives real actions too.

    Attributes:
        cells: The fields of the model's grid.
        action_values: (A, k) the action at each level.
    """

    cells: dict[str, Any] = field(kw_only=True)
    action_values: Floats = field(kw_only=True)

    @classmethod
    def of(cls, policy: TabularPolicy, grid: Grid, box: ActionBox) -> "GridPolicy":
        return cls(policy.table, policy.horizon, cells=dataclasses.asdict(grid), action_values=box.values)

    def moved_to(self, grid: Grid, box: ActionBox) -> TabularPolicy:
        """The policy on any cells and levels. Each action is split between the nearest of those levels."""
        if self._grid == grid and np.array_equal(self.action_values, box.values):
            return self
        own, other = (len(self._grid.bins), self.action_values.shape[1]), (len(grid.bins), len(box.low))
        if own != other:
            raise ValueError(f"the policy's positions and actions have {own} axes, but the model's {other}")
        actions = self.action_values.clip(box.low, box.high)[:, None]
        shares = box.on_levels(actions, np.ones(actions.shape[:2]))
        return TabularPolicy((self.table @ shares)[:, self._grid.cells(grid.centres())], self.horizon)

    def control(self, node: int, positions: ArrayLike) -> Floats:
        """The mean actions (n, k) at any positions (n, d), linear between the cells' centres.

        The node is the step, or under common noise the number of the history.
        """
        grid = (
            self._grid if self._grid.boundary == "wrap" else dataclasses.replace(self._grid, boundary="clip")
        )
        positions = checks.finite("positions", positions)
        if positions.shape[1:] != (len(grid.bins),):
            raise ValueError(f"positions must have shape (n, {len(grid.bins)}), got {positions.shape}")
        cells, weights = between_cells(grid, positions)
        return np.einsum("nc,nck->nk", weights, (self.table[self._row(node)] @ self.action_values)[cells])

    def probabilities(self, h: int, observations: ArrayLike) -> Floats:
        """The levels' probabilities (n, A) for n observations of an env, or for cells (n,)."""
        if np.ndim(observations) == 1:
            return super().probabilities(h, observations)
        seen, d = _without_step(observations), len(self._grid.bins)
        nodes: int | Ints = self._row(h)
        if self.horizon is not None and self.horizon < len(self.table):
            # Common noise shows the node last but one, divided by its largest value.
            nodes = np.rint(seen[:, -2] * (len(self.table) - 1)).astype(np.int64)
        return self.table[nodes, self._grid.cells(seen[:, :d])]

    def act(self, h: int, observations: Observations, rng: np.random.Generator) -> Any:
        """A real action (n, k) for each of n observations, or a level (n,) for each of n cells."""
        levels = super().act(h, observations, rng)
        return levels if np.ndim(observations) == 1 else self.action_values[levels]

    def _row(self, node: int) -> int:
        return 0 if self.horizon is None else checks.index("step", node, len(self.table))

    @cached_property
    def _grid(self) -> Grid:
        return Grid(**self.cells)


def _without_step(observations: ArrayLike) -> Floats:
    """What n observations show after the step: the position first."""
    seen = np.asarray(observations)
    # An env shows positions in float64, and one-hot vectors in float32.
    is_one_hot = seen.dtype == np.float32 and seen.shape[-1] > 4 and np.isin(seen[..., :4], (0, 1)).all()
    if seen.ndim != 2 or is_one_hot:
        raise ValueError(
            "this policy reads a batch of observations (n, 1 + d), which show the step and the position. "
            "For one-hot vectors, or a dict with the density, call an agent's predict."
        )
    return checks.finite("observations", seen)[:, 1:]
