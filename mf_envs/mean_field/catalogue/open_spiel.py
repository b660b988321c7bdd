"""OpenSpiel's crowd games. Its Garnets have a module of their own."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import shared
from mf_envs.mean_field.catalogue.shared import crowd_aversion
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.rewards import Batched
from mf_envs.mean_field.models.timeline import Scheduled
from mf_envs.numerics import simplex

# OpenSpiel's crowd games, on a ring and on a torus with walls, after Perrin et al. (2020).

RING_MOVES = np.array([-1, 0, 1])
TORUS_MOVES = np.array([(0, -1), (-1, 0), (0, 0), (1, 0), (0, 1)])
STAY = 2
LOG_OFFSET = 1e-25
# Each preset's default horizon, size, and weight of the bar and of moves in the reward.
PRESETS = {"open": (10, 10, 1.0), "four_rooms": (40, 13, 0.0)}

Walls = NDArray[np.bool_]


def _places_and_moves(horizon: int, places: Floats, move_costs: Floats) -> Scheduled[ArrayLike]:
    """Rewards for places (S,) less costs of moves (A,).

    OpenSpiel charges a move at the next decision. Charging it at once, and not at the last
    step, gives the same returns without keeping the move in the state.
    """
    tables = places[:, None] - np.array([move_costs, 0 * move_costs])[:, None]
    return Scheduled(tables, (np.arange(horizon) == horizon - 1).astype(np.int64))


def crowd_modelling(
    horizon: int = 10, size: int = 10, aversion: float = 1.0, initial: ArrayLike | None = None
) -> MeanFieldModel:
    """On a ring, get near the bar in the middle with few moves, and keep away from the crowd.

    Args:
        horizon: The number of decisions.
        size: The number of places on the ring.
        aversion: The weight of the crowding cost -log μ(s).
        initial: The start distribution; uniform by default.
    """
    size = checks.whole_number("size", size)
    shared.refuse_large_game(horizon, size, len(RING_MOVES), len(RING_MOVES))
    places = 1 - np.abs(np.arange(size) - size // 2) / max(size // 2, 1)
    table = _places_and_moves(horizon, places, np.abs(RING_MOVES) / size)
    reward = crowd_aversion(table, checks.real_number("aversion", aversion), LOG_OFFSET)
    successors = shared.destinations((size,), np.add.outer(RING_MOVES, RING_MOVES)[..., None], "wrap")
    return MeanFieldModel(
        horizon,
        shared.start(initial, size),
        len(RING_MOVES),
        np.full(successors.shape, 1 / len(RING_MOVES)),
        reward,
        successors=successors,
        coordinates=shared.cells((size,)),
    )


def crowd_modelling_2d(
    horizon: int | None = None,
    size: int | None = None,
    preset: str = "open",
    walls: Sequence[str] | ArrayLike | None = None,
    noise: float = 1.0,
    aversion: float = 1.0,
    attraction: float | None = None,
    move_cost: float | None = None,
    initial: ArrayLike | None = None,
    device: str | None = None,
) -> MeanFieldModel:
    """The crowd game on a torus. The states are the cells without a wall, in row-major order.

    `walls` is a grid of booleans, or lines of text with "#" for a wall. With preset="four_rooms"
    everyone starts in one corner and cares about the crowd alone.

    Args:
        horizon: The number of decisions; by default 10, or 40 in four rooms.
        size: The side of the grid; by default 10, or 13 in four rooms.
        preset: "open", or "four_rooms".
        walls: A map of your own.
        noise: The probability that a random open move follows each move.
        aversion: The weight of the crowding cost -log μ(s).
        attraction: The weight of nearness to the middle; by default 1, or 0 in four rooms.
        move_cost: The weight of the cost of moving; by default 1, or 0 in four rooms.
        initial: The start distribution, over the free cells or the whole grid.
        device: "cpu" or "cuda", for the same game in torch.
    """
    usual_horizon, usual_size, weight = PRESETS[checks.one_of("preset", preset, PRESETS)]
    horizon = usual_horizon if horizon is None else horizon
    if walls is None:
        size = checks.whole_number("size", usual_size if size is None else size)
        shared.refuse_large_game(horizon, size * size, len(TORUS_MOVES), len(TORUS_MOVES), device)
        blocked = _four_rooms(size) if preset == "four_rooms" else np.zeros((size, size), dtype=bool)
    else:
        if size is not None or preset != "open":
            raise ValueError("walls= is the whole map, so it goes with neither size= nor preset=")
        blocked = _read_walls(walls)
        shared.refuse_large_game(horizon, blocked.size, len(TORUS_MOVES), len(TORUS_MOVES), device)

    cells = np.argwhere(~blocked)
    if initial is None and preset == "four_rooms":
        initial = np.arange(len(cells)) == 0
    shape = np.array(blocked.shape)
    attraction = checks.real_number("attraction", weight if attraction is None else attraction)
    move_cost = checks.real_number("move_cost", weight if move_cost is None else move_cost)
    table = _places_and_moves(
        horizon,
        attraction * (1 - 2 * np.abs(cells - shape // 2) / shape).sum(axis=1),
        move_cost * np.abs(TORUS_MOVES).sum(axis=1) / shape.max(),
    )
    reward = crowd_aversion(table, checks.real_number("aversion", aversion), LOG_OFFSET, device=device)
    successors, probabilities = _move_then_drift(blocked, checks.real_number("noise", noise, 0, 1))
    return MeanFieldModel(
        horizon,
        _start(initial, blocked),
        len(TORUS_MOVES),
        probabilities,
        reward,
        successors=successors,
        coordinates=cells,
        device=device,
    )


def _four_rooms(size: int) -> Walls:
    """A walled square, quartered by a cross with a door in the middle of each arm."""
    middle = checks.whole_number("the size of four rooms", size, 5) // 2
    blocked = np.zeros((size, size), dtype=bool)
    blocked[[0, middle, -1]] = True
    blocked[middle, [middle // 2, (middle + size - 1) // 2]] = False
    return blocked | blocked.T


def _read_walls(walls: Sequence[str] | ArrayLike) -> Walls:
    grid = np.asarray(walls.splitlines() if isinstance(walls, str) else walls)
    if grid.dtype.kind == "U" and grid.ndim == 1:
        lines = grid.tolist()
        if len({len(line) for line in lines}) > 1 or set("".join(lines)) - set("#. "):
            raise ValueError('walls must be lines of one length, with "#" for a wall and "." or " " for none')
        grid = np.array([list(line) for line in lines]) == "#"
    if grid.ndim != 2 or not np.isin(grid, (0, 1)).all():
        raise ValueError("walls must be a grid of booleans, or lines of text")
    if grid.all():
        raise ValueError("walls must leave at least one cell free")
    return grid.astype(bool)


def _start(initial: ArrayLike | None, blocked: Walls) -> Floats:
    """The start over free cells, given as that or over the whole grid."""
    if initial is None or checks.floats("initial", initial).ndim != 2:
        return shared.start(initial, int(np.count_nonzero(~blocked)))
    on_grid = shared.start(initial, *blocked.shape)
    if on_grid[blocked.ravel()].any():
        raise ValueError("initial puts agents inside a wall")
    return on_grid[~blocked.ravel()]


def _move_then_drift(blocked: Walls, noise: float) -> tuple[Ints, Floats]:
    """A move into a wall stays put. Noise then makes one of the moves that are open from there."""
    free = ~blocked.ravel()
    targets = shared.destinations(blocked.shape, TORUS_MOVES, "wrap")[free]
    is_open = free[targets]
    states = free.cumsum() - 1
    moved = states[np.where(is_open, targets, targets[:, STAY, None])]
    drift = noise * is_open / is_open.sum(axis=1, keepdims=True)
    drift[:, STAY] += 1 - noise
    return moved[moved], drift[moved]


# Crowd aversion on a circle, from Almulla, Ferreira and Gomes (2017), as OpenSpiel discretises it.

PERIODIC_LOG_OFFSET = 1e-15


def periodic_aversion(
    horizon: int = 20,
    size: int = 21,
    max_move: int = 10,
    dt: float = 0.01,
    volatility: float = 1.0,
    aversion: float = 1.0,
    move_cost: float = 1.0,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Climb a periodic landscape at a quadratic cost of speed, and keep away from the crowd.

    Args:
        horizon: The number of decisions.
        size: The number of grid points from 0 to 1.
        max_move: The most grid points that a move covers.
        dt: The length of a step.
        volatility: The size of the noise.
        aversion: The weight of the crowding cost.
        move_cost: The weight of the squared speed.
        initial: The start distribution; uniform by default.
    """
    size, max_move = checks.whole_number("size", size, 2), checks.whole_number("max_move", max_move, 0)
    shared.refuse_large_game(horizon, size, 2 * max_move + 1, 2 * max_move + 1)
    dt, volatility = checks.positive("dt", dt), checks.positive("volatility", volatility)
    aversion = checks.real_number("aversion", aversion)
    dx, moves = 1 / (size - 1), np.arange(-max_move, max_move + 1)
    angles = 2 * math.pi * dx * np.arange(size)
    landscape = 2 * math.pi**2 * (volatility * np.sin(angles) - np.cos(angles) ** 2)
    landscape += 2 / volatility**2 * np.sin(angles)
    # The aversion is to mass per length: log(μ/dx + ε) = log(μ + ε·dx) - log(dx).
    table = _places_and_moves(
        horizon,
        dt * (landscape + aversion * math.log(dx)),
        dt * checks.real_number("move_cost", move_cost) * (moves * dx / dt) ** 2 / 2,
    )
    reward = crowd_aversion(table, dt * aversion, PERIODIC_LOG_OFFSET * dx)
    successors = shared.destinations((size,), np.add.outer(moves, moves)[..., None], "wrap")
    noise = simplex.softmax(-((moves * dx / volatility) ** 2) / (2 * dt))
    return MeanFieldModel(
        horizon,
        shared.start(initial, size),
        len(moves),
        np.broadcast_to(noise, successors.shape),
        reward,
        successors=successors,
        coordinates=shared.cells((size,)),
    )


# Populations that chase each other round a cycle, from Perolat et al. (2021), as OpenSpiel sets them.

# Each move is (population, row, column): nobody changes population.
MOVES = np.array([(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, -1, 0), (0, 0, -1)])
CORNERS = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
PREY_LOG_OFFSET = 1e-25


def predator_prey(
    horizon: int = 10,
    size: int = 5,
    n_populations: int = 3,
    interactions: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    geometry: str = "square",
    noise: float = 0.8,
    aversion: float = 1.0,
) -> MeanFieldModel:
    """Equal populations on one grid. Each seeks its prey, flees its predator and avoids its own kind.

    A state is (population, row, column). interactions[i, j] is what a member of population i earns
    for the share of population j that is in its cell, and `starts` has one cell for each population.

    Args:
        horizon: The number of decisions.
        size: The side of the grid.
        n_populations: The number of populations.
        interactions: The payoffs between populations; by default a cycle of hunters.
        starts: Each population's first (row, column); by default the corners.
        geometry: "square" or "torus".
        noise: The probability that a random step follows each move.
        aversion: The weight of the cost of crowding by one's own kind.
    """
    size = checks.whole_number("size", size)
    n_populations = checks.whole_number("n_populations", n_populations)
    shape = (n_populations, size, size)
    shared.refuse_large_game(horizon, n_populations * size * size, len(MOVES), len(MOVES))
    checks.refuse_oversize("the interactions", n_populations, n_populations)
    torus = checks.one_of("geometry", geometry, ("square", "torus")) == "torus"
    noise, aversion = checks.real_number("noise", noise, 0, 1), checks.real_number("aversion", aversion)
    if interactions is None:
        interactions = _food_cycle(n_populations)
    payoffs = checks.finite("interactions", interactions, (n_populations, n_populations))
    if starts is None:
        starts = (size - 1) * CORNERS[np.arange(n_populations) % len(CORNERS)]
    rows, columns = shared.positions("starts", starts, n_populations, shape[1:]).T
    initial = np.zeros(shape)
    initial[np.arange(n_populations), rows, columns] = 1 / n_populations

    def reward(steps: Ints, densities: Floats) -> Floats:
        shares = n_populations * densities.reshape(len(steps), n_populations, -1)
        by_state = payoffs @ shares - aversion * np.log(shares + PREY_LOG_OFFSET)
        return by_state.reshape(len(steps), -1, 1).repeat(len(MOVES), axis=2)

    moved = shared.destinations(shape, MOVES, "wrap" if torus else "clip")
    successors, cells = moved[moved], shared.cells(shape)
    return MeanFieldModel(
        horizon,
        initial.ravel(),
        len(MOVES),
        np.broadcast_to([1 - noise] + [noise / 4] * 4, successors.shape),
        Batched(reward),
        successors=successors,
        coordinates=cells,
        types=cells[:, 0],
    )


def _food_cycle(n_populations: int) -> Floats:
    """Each population hunts the one before it, and with three or more the first hunts the last."""
    hunts = np.eye(n_populations, k=-1)
    hunts[0, -1] = n_populations > 2
    return hunts - hunts.T
