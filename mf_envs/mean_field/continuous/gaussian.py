"""Continuous states that move by a drift and Gaussian noise: Prop. 3.5 of Huang, Yardim and He."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks, masks
from mf_envs.checks import Floats, Immutable, Ints, Mask
from mf_envs.mean_field.continuous import grid_errors
from mf_envs.mean_field.continuous.controls import ActionBox, GridPolicy
from mf_envs.mean_field.continuous.grid_model import (
    Actions,
    Agents,
    Diffusion,
    GridModel,
    checked_sigma,
    rewards_of,
)
from mf_envs.mean_field.continuous.grids import Grid, PositionObserver
from mf_envs.mean_field.envs.observers import Observer, on_timeline
from mf_envs.mean_field.evaluation.crowd import Caveat, Crowd
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.rewards import Function
from mf_envs.mean_field.models.timeline import Shocks
from mf_envs.policies import PolicyLike, TabularPolicy
from mf_envs.storage.fingerprints import fingerprint

if TYPE_CHECKING:
    import torch

# One agent's, with a number for each axis.
Position = Sequence[float]
# The last arguments of a model's functions: the latest shock, or nothing.
Shock = tuple[int, ...]


class GaussianModel(Immutable):
    """An agent at x in a box moves to drift(h, x, a, μ) + σ·N(0, I), and the boundary rule applies.

    The density μ is a histogram (S,) over the box's cells. Sampled agents move continuously. Exact scores,
    and the crowd's flow, are those of `discretize()`: a chain on the cells with the same means and variances.

    Args:
        horizon: The number of decisions H, or None for a stationary game.
        initial: The first histogram: (S,), or shaped like `bins`. Agents start uniformly within cells.
        n_actions: The number of actions. With `actions`, the number of levels along each of their axes.
        drift: A function (h, positions (n, d), actions, mu) that returns the mean next positions.
        reward: A function of the same arguments that returns (n,).
        sigma: A step's standard deviation, which may be 0: a number, one for each axis, or a function
            of the same arguments that returns (n,) or (n, d).
        low, high, bins: The box's corners and its number of cells: numbers, or one for each axis.
        boundary: "reflect", "wrap" or "clip".
        actions: The corners (low, high) of a box of real actions: numbers, or one for each of k axes.
            The functions then get actions (n, k), and not integers (n,).
        coupling: "state" passes mu as (S,); "state_action" passes it as (S, A), by cell and level.
        legal: Booleans (S, A) or (H, S, A), by cell. The functions never get an illegal action.
        terminal_reward: (S,), by cell, or a function (mu) of the last histogram that returns it.
        discount: Step h's reward is weighted by discount**h, and the terminal one by discount**H.
        shocks: Common noise. The functions then take the latest shock as their last argument.
        action_names: A name for each action, for plots.
        device: "cpu" or "cuda", for a model that is written in torch.

    Attributes:
        centres: (S, d) the cells' centres.
        action_values: (A, k) the action at each level. Without `actions` it is the action's number.

    Example:
        Agents on [0, 1] choose their speed, and want to be near 0.8.

        >>> model = GaussianModel(
        ...     5, np.full(20, 0.05), 9,
        ...     drift=lambda h, x, a, mu: x + 0.2 * a,
        ...     reward=lambda h, x, a, mu: -abs(x[:, 0] - 0.8) - 0.1 * a[:, 0] ** 2,
        ...     sigma=0.05, bins=20, actions=(-1, 1),
        ... )
    """

    def __init__(
        self,
        horizon: int | None,
        initial: ArrayLike,
        n_actions: int | Sequence[int],
        drift: Function,
        reward: Function,
        sigma: ArrayLike | Function,
        low: ArrayLike = 0.0,
        high: ArrayLike = 1.0,
        bins: ArrayLike = 32,
        boundary: str = "reflect",
        *,
        actions: tuple[ArrayLike, ArrayLike] | None = None,
        coupling: str = "state",
        legal: ArrayLike | None = None,
        terminal_reward: ArrayLike | Function | None = None,
        discount: float = 1.0,
        shocks: Shocks | None = None,
        action_names: Iterable[str] | None = None,
        device: "str | torch.device | None" = None,
    ) -> None:
        if not callable(drift) or not callable(reward):
            raise ValueError("drift and reward must be functions of (h, positions, actions, mu)")
        if device is not None:
            from mf_envs.mean_field.continuous.tensor_diffusion import TensorDiffusion

            in_torch = TensorDiffusion(device, initial, drift, reward, sigma, terminal_reward)
            arguments = initial, drift, reward, sigma, terminal_reward, low, high, bins, actions, legal
            initial, drift, reward, sigma, terminal_reward, low, high, bins, actions, legal = map(
                in_torch.in_numpy, arguments
            )
        self.horizon = None if horizon is None else checks.whole_number("horizon", horizon)
        self.box = None if actions is None else ActionBox.of(actions, n_actions)
        self.n_actions = checks.whole_number(
            "n_actions", math.prod(self.box.counts) if self.box else n_actions
        )
        self.grid, sigma = _grid_and_sigma(low, high, bins, boundary, sigma)
        self.n_states = self.grid.n_cells
        shape = (self.horizon or 1, self.n_states, self.n_actions)
        checks.refuse_oversize(
            "this grid (horizon × cells × actions × axes)",
            *shape,
            len(self.grid.bins),
            remedy="Use fewer bins, actions or steps.",
        )
        if terminal_reward is not None and not callable(terminal_reward):
            terminal_reward = checks.finite("terminal_reward", terminal_reward)
        if device is not None:
            sigma, terminal_reward = in_torch.following_tensors(sigma, terminal_reward)
        self.sigma, self.initial = sigma, self._histogram("initial", initial)
        self._fixed_sigma: Position = [] if callable(sigma) else sigma.tolist()
        self._diffusion = Diffusion(drift, reward, sigma, terminal_reward, self.grid, self.box)
        self._discrete = GridModel(
            self._diffusion,
            Agents(self.grid, self.box, self.n_actions, None if legal is None else self._legal(legal, shape)),
            self.initial,
            horizon=horizon,
            coupling=coupling,
            discount=discount,
            shocks=shocks,
            action_names=action_names,
        )
        if device is not None:
            self._discrete.tensors = in_torch.parts(self._discrete)
        self.centres = checks.read_only(self.grid.centres())
        numbers = np.arange(self.n_actions, dtype=np.float64)[:, None]
        self.action_values = self.box.values if self.box else checks.read_only(numbers)

    def __repr__(self) -> str:
        return f"GaussianModel(horizon={self.horizon}, bins={self.grid.bins}, n_actions={self.n_actions})"

    @property
    def device(self) -> str | None:
        """Where its tensors are, or None for a model in NumPy."""
        return self._discrete.device

    @property
    def histories(self) -> Sequence[tuple[int, ...]]:
        """The shocks (z_0, …, z_h) behind each row of a policy's table and of `flow`."""
        return self._discrete.histories

    def discretize(self) -> GridModel:
        """The model in which each agent stands at the centre of its cell, and takes one of the levels."""
        return self._discrete

    def starting_at(self, initial: ArrayLike) -> Self:
        """The same model with another first histogram."""
        start = self._histogram("the start", initial)
        return self._with(initial=start, _discrete=self._discrete.starting_at(start))

    def discretization_error(
        self, policy: PolicyLike = None, factor: int = 4
    ) -> grid_errors.DiscretizationError:
        """The change in a policy's scores when each cell is split `factor` times along each axis.

        On the finer cells a deviator may also act more finely than a table does.
        """
        factor = checks.whole_number("factor", factor, 2)
        return grid_errors.on_finer_cells(self._discrete.refreshed(), policy, factor)

    def caveats(self, crowd: Crowd, gaps: tuple[float, float] | None = None) -> list[Caveat]:
        """What a planner must tell the user about a solution on the grid: its error, and any crowded wall.

        `gaps` are the crowd's exploitability and the uniform policy's, if the caller has them.
        """
        gaps = gaps or (crowd.exploitability(), self._discrete.crowd(None).exploitability())
        return [*crowd.caveats, *grid_errors.caveats(self._discrete.refreshed(), crowd, *gaps)]

    def as_policy(self, table: PolicyLike) -> TabularPolicy:
        """A table as a policy which, with real actions, gives them at any position by its `control`."""
        policy = TabularPolicy(self._discrete.table(table), self.horizon)
        return policy if self.box is None else GridPolicy.of(policy, self.grid, self.box)

    def observer(self, observation: str) -> Observer:
        return on_timeline(
            PositionObserver(self.horizon or 1, self.grid), self._discrete.timeline, observation
        )

    def crowd(self, population: PolicyLike) -> "GaussianCrowd":
        """What one agent faces while all the others follow `population`."""
        on_grid = self._discrete.crowd(population)
        grid, (table,) = self._discrete.with_actions_of(population)
        exact = on_grid if grid is self._discrete else grid.crowd(table)
        line, each = grid.timeline, enumerate(exact.densities)
        densities = [grid.agents.seen(line.steps.item(node), mu, *line.shock_at(node)) for node, mu in each]
        return GaussianCrowd(self, on_grid, exact.flow, densities, exact.terminal, grid.legal)

    # Agents at any positions. Their actions are levels (n,), or real ones (n, k) that lie in the box.

    def states_in(self, cells: Ints, rng: np.random.Generator) -> Floats:
        """Positions (n, d) that are uniform within these cells."""
        corners = self.grid.cell_corners.take(cells, axis=0)
        return self.grid.inside(corners, self.grid.widths, rng.random(corners.shape))

    def empirical_density(self, cells: Ints, actions: Actions) -> Floats:
        """The density that the model's functions see of n agents in these cells who take these actions."""
        if self._discrete.by_state:
            return np.bincount(cells, minlength=self.n_states) / len(cells)
        levels, shares = self.box.nearest(actions) if self.box else (actions[:, None], 1.0)
        density = np.zeros(self._discrete.rule_shape)
        np.add.at(density, (cells[:, None], levels), shares / len(cells))
        return density

    def step_agents(
        self, h: int, states: Floats, actions: Actions, density: Floats, rng: np.random.Generator, *shock: int
    ) -> tuple[Floats, Floats]:
        """The next positions (n, d) and the rewards (n,) of n agents at any density."""
        arguments: tuple[Any, ...] = h, states, self._as_given(actions), density, *shock
        means, rewards = self.outcomes(*arguments)
        return self._scattered(means, self._diffusion.deviations(*arguments), rng), rewards

    def step_agent(
        self,
        h: int,
        state: Position,
        action: Any,
        density: Floats,
        rng: np.random.Generator,
        shock: Shock = (),
    ) -> tuple[Position, float]:
        """`step_agents` for one agent, whose real action is a list. Python's floats are quickest for that."""
        means, reward, sigmas = self.outcome(h, state, action, density, shock)
        position, grid = [], self.grid
        for mean, sigma, low, high in zip(means, sigmas, grid.low, grid.high):  # noqa: B905
            x = mean + sigma * rng.standard_normal()
            if not low <= x <= high:
                if not math.isfinite(x):
                    checks.finite(f"the drift at step {h}", [means])
                x = grid.inside_one(x, low, high)
            position.append(x)
        if not math.isfinite(reward):
            checks.finite(f"the reward at step {h}", [reward])
        return position, reward

    def outcome(
        self, h: int, state: Position, action: Any, density: Floats, shock: Shock
    ) -> tuple[Position, float, Position]:
        """One agent's mean next position, reward and sigma. The caller checks that they are finite."""
        diffusion, positions, actions = self._diffusion, np.array([state]), self._as_given(np.array([action]))
        sigmas = self._fixed_sigma or diffusion.deviations(h, positions, actions, density, *shock)[0].tolist()
        means = diffusion.drift(h, positions.copy(), actions.copy(), density.copy(), *shock)
        means = checks.floats("the drift", means)
        rewards = checks.floats("the reward", diffusion.reward(h, positions, actions, density.copy(), *shock))
        if means.shape != positions.shape or rewards.shape != (1,):
            checks.finite(f"the drift at step {h}", means, positions.shape)
            checks.finite(f"the reward at step {h}", rewards, (1,))
        return means.tolist()[0], rewards.item(), sigmas

    def outcomes(self, *arguments: Any) -> tuple[Floats, Floats]:
        """The mean next positions (n, d) and the rewards (n,), from what the model's functions take."""
        return self._diffusion.means(*arguments), rewards_of(self._diffusion.reward, *arguments)

    def query(
        self,
        h: int,
        state: ArrayLike,
        action: ArrayLike,
        mu: ArrayLike,
        n: int,
        rng: np.random.Generator,
        shock: int | None = None,
    ) -> Floats:
        """n next positions (n, d) from one position and action at any density."""
        grid, (low, high) = self._discrete, self.grid.corners
        position = checks.finite("state", np.atleast_1d(state), low.shape)
        if (position < low).any() or (position > high).any():
            raise ValueError(f"state {position} is out of range: it must lie between {low} and {high}")
        if self.box is None:
            actions = np.array([checks.index("action", action, self.n_actions)])
        else:
            actions = self.box.clipped("action", np.atleast_1d(action))[None]
        density = checks.distributions("mu", checks.finite("mu", mu, grid.density_shape).ravel())
        last = grid.timeline.shock_at(grid.timeline.node(h, shock))
        arguments: tuple[Any, ...] = h, position[None], actions, density.reshape(grid.density_shape), *last
        means = self._diffusion.means(*arguments).repeat(n, axis=0)
        return self._scattered(means, self._diffusion.deviations(*arguments), rng)

    def arrival_probabilities(
        self, h: int, states: Floats, actions: Actions, density: Floats, cells: Ints, *shock: int
    ) -> Floats:
        """The exact probabilities (n,) that agents at these positions arrive in these cells."""
        arguments: tuple[Any, ...] = h, states, self._as_given(actions), density, *shock
        means, sigma = self._diffusion.means(*arguments), self._diffusion.deviations(*arguments)
        return self.grid.probabilities(means, sigma, cells)

    def fingerprint(self) -> str:
        sigma = None if callable(self.sigma) else self.sigma
        return fingerprint(self.grid, sigma, self.identified_by(), *([self.box] if self.box else []))

    def identified_by(self) -> MeanFieldModel:
        """The model from which checkpoints take their digests.

        Format versions 1 and 2 took them from the normal law's mass in each cell. So that still stands
        for all the models that they could hold.
        """
        grid, sigma = self._discrete, self.sigma
        is_plain = self.box is None and grid.by_state and grid.shocks is None and self.horizon is not None
        size = grid.timeline.n_steps * self.n_states**2 * self.n_actions
        if not is_plain or callable(sigma) or sigma.min() == 0 or size > checks.MAX_ENTRIES:
            return grid

        def transition(h: int, mu: Floats) -> Floats:
            means = grid.agents.for_all_rows(h, self._diffusion.means(*grid.agents.at(h, mu)))
            return self.grid.spread(means, sigma).reshape(*grid.rule_shape, -1)

        return grid.with_transition(transition)

    def _as_given(self, actions: Actions) -> Actions:
        """The actions as the model's functions take them."""
        return self.action_values.take(actions, axis=0) if self.box and actions.ndim == 1 else actions

    def _scattered(self, means: Floats, sigma: Floats, rng: np.random.Generator) -> Floats:
        draws = rng.standard_normal(means.shape)
        if len(sigma) == 1:
            return self.grid.inside(means, sigma[0], draws)
        return self.grid.inside(means, np.ones(means.shape[1]), sigma * draws)

    def _histogram(self, name: str, values: ArrayLike) -> Floats:
        histogram, sizes = checks.finite(name, values), self.grid.bins
        if histogram.shape not in (sizes, (self.n_states,)):
            raise ValueError(
                f"{name} must have one entry for each of the {sizes} cells, got {histogram.shape}"
            )
        return checks.read_only(checks.distributions(name, histogram.ravel()))

    def _legal(self, legal: ArrayLike, shape: tuple[int, ...]) -> Mask:
        if self.box is not None:
            raise ValueError(
                "legal= lists discrete actions. With actions=, clip or penalise in the functions"
            )
        if (allowed := masks.booleans("legal", legal)).shape not in (shape, shape[1:]):
            raise ValueError(f"legal must have shape {shape[1:]} or {shape}, got {allowed.shape}")
        return np.broadcast_to(allowed, shape)


def _grid_and_sigma(
    low: ArrayLike, high: ArrayLike, bins: ArrayLike, boundary: str, sigma: ArrayLike | Function
) -> tuple[Grid, Floats | Function]:
    fixed = checks.finite("sigma", 0.0 if callable(sigma) else sigma)
    corners = checks.finite("low", low), checks.finite("high", high)
    lows, highs, sigmas, counts = checks.by_axis("low, high, sigma and bins", *corners, fixed, bins)
    sizes = tuple(checks.whole_number("bins", count) for count in counts.tolist())
    grid = Grid(tuple(lows.tolist()), tuple(highs.tolist()), sizes, boundary)
    return grid, sigma if callable(sigma) else checks.read_only(checked_sigma("sigma", sigmas.copy(), grid))


@dataclass(frozen=True, eq=False)
class GaussianCrowd:
    """The sampling side of `Crowd`, for continuous states.

    A population's real actions are split between levels in `on_grid`, and are exact in the other fields.
    """

    model: GaussianModel
    on_grid: Crowd
    flow: Floats  # (nodes + 1, S)
    densities: list[Floats]  # at each node, as the model's functions see them
    terminal: Floats  # (leaves, S) or (1, S)
    allowed: Mask | None  # (nodes, S, A)

    def start(self, n: int, rng: np.random.Generator) -> Floats:
        return self.model.states_in(self.on_grid.start(n, rng), rng)

    def step(
        self, nodes: int | Ints, states: Floats, actions: Actions, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """As `Crowd.step`. Actions are levels (n,), or real ones (n, k), which are brought into the box."""
        model = self.model
        if not isinstance(nodes, int):
            moved, rewards, order = np.empty(states.shape), np.empty(len(states)), nodes.argsort()
            for group in np.split(order, np.flatnonzero(np.diff(nodes[order])) + 1):
                moved[group], rewards[group] = self.step(
                    nodes.item(group[0]), states[group], actions[group], rng
                )
            return moved, rewards
        if self.allowed is not None:
            actions = masks.played(actions, self.allowed[nodes, model.grid.cells(states)])
        if model.box is not None and actions.ndim == 2:
            actions = actions.clip(model.box.low, model.box.high, dtype=np.float64)
        h, shock = self._steps_and_shocks[nodes]
        moved, rewards = model.step_agents(h, states, actions, self.densities[nodes], rng, *shock)
        if h + 1 == self._paying_horizon:
            rewards = rewards + self._terminal_after(nodes)[model.grid.cells(moved)]
        return moved, rewards

    def start_one(self, rng: np.random.Generator) -> Position:
        corners, widths = self._cell_lists
        corner = corners[self.on_grid.start_one(rng)]
        return [low + width * rng.random() for low, width in zip(corner, widths, strict=True)]

    def step_one(
        self, node: int, state: Position, action: Any, rng: np.random.Generator
    ) -> tuple[Position, float]:
        model, (h, shock) = self.model, self._steps_and_shocks[node]
        if self.allowed is not None and not (allowed := self.allowed[node, model.grid.cell(state)])[action]:
            action = int(allowed.argmax())
        position, reward = model.step_agent(h, state, action, self.densities[node], rng, shock)
        if h + 1 == self._paying_horizon:
            reward += self._terminal_after(node).item(model.grid.cell(position))
        return position, reward

    def _terminal_after(self, leaf: int) -> Floats:
        timeline = self.on_grid.timeline
        return timeline.discount * self.terminal[(leaf - timeline.n_nodes) % len(self.terminal)]

    @cached_property
    def _paying_horizon(self) -> int | None:
        """The horizon, if a terminal reward is paid there."""
        return self.model.horizon if self.terminal.any() else None

    @cached_property
    def _steps_and_shocks(self) -> list[tuple[int, Shock]]:
        timeline = self.on_grid.timeline
        return [(h, timeline.shock_at(node)) for node, h in enumerate(timeline.steps.tolist())]

    # For one agent, Python's lists are several times quicker than arrays.
    @cached_property
    def _cell_lists(self) -> tuple[list[Position], list[float]]:
        return self.model.grid.cell_corners.tolist(), self.model.grid.widths.tolist()
