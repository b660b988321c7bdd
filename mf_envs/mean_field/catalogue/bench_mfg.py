"""Bench-MFG's nine stationary games."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.catalogue import shared
from mf_envs.mean_field.catalogue.shared import crowd_aversion
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.rewards import Batched, Separable


def linear_congestion(table: ArrayLike, strength: float) -> Separable:
    """r(s, a, μ) = table[s, a] - strength · μ(s)."""
    return Separable(table, Batched(lambda h, mu: -strength * mu, lambda h, mu, weights: -strength * weights))


def linear_interaction(table: ArrayLike, matrix: Floats) -> Separable:
    """r(s, a, μ) = table[s, a] + (matrix · μ)[s]."""
    return Separable(table, Batched(lambda h, mu: mu @ matrix.T, lambda h, mu, weights: weights @ matrix))


# Bench-MFG's stationary games of two or three states.


def contraction(
    switch_cost: float = 2.0, aversion: float = 2.0, discount: float = 0.9, initial: ArrayLike | None = None
) -> MeanFieldModel:
    """Stay in one of two crowded places, or pay to switch.

    Args:
        switch_cost: The cost of switching.
        aversion: The cost of the density in one's own place.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    table = np.tile([0, -checks.real_number("switch_cost", switch_cost)], (2, 1))
    return MeanFieldModel(
        None,
        shared.start(initial, 2),
        2,
        np.eye(2)[[[0, 1], [1, 0]]],
        linear_congestion(table, checks.real_number("aversion", aversion)),
        discount=discount,
        action_names=["stay", "switch"],
    )


def rock_paper_scissors(discount: float = 0.9, initial: ArrayLike | None = None) -> MeanFieldModel:
    """Choose the next hand, and win or lose 1 against the whole population. Best responses cycle.

    Args:
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    hands, beats = ["rock", "paper", "scissors"], np.roll(np.eye(3), 1, axis=0)
    return MeanFieldModel(
        None,
        shared.start(initial, 3),
        3,
        np.tile(np.eye(3), (3, 1, 1)),
        linear_interaction(np.zeros((3, 3)), beats - beats.T),
        discount=discount,
        state_names=hands,
        action_names=hands,
    )


def stationary_sis(
    n_levels: int = 5,
    infection_rate: float = 0.8,
    recovery_rate: float = 0.1,
    sickness_cost: float = 10.0,
    discount: float = 0.9,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """An endemic disease, in which each agent chooses how active to be.

    Args:
        n_levels: The number of levels of activity u, evenly spaced from 0 to 1. The reward is u.
        infection_rate: A susceptible agent falls ill with this times u times the infected share.
        recovery_rate: The probability of recovering in one step.
        sickness_cost: The cost of a step spent infected.
        discount: The discount for each step.
        initial: The shares (susceptible, infected) at the start; half each by default.
    """
    shared.refuse_large_game(1, 2, checks.whole_number("n_levels", n_levels, 2), 2)
    levels = np.linspace(0, 1, n_levels)
    recovery = checks.real_number("recovery_rate", recovery_rate, 0, 1)
    without_contact = np.array([[1, 0], [recovery, 1 - recovery]])[:, None].repeat(n_levels, axis=1)
    by_contact = np.zeros_like(without_contact)
    by_contact[0] = np.outer(checks.real_number("infection_rate", infection_rate, 0, 1) * levels, [-1, 1])

    def transition(h: int, density: Floats) -> Floats:
        return without_contact + min(density.item(1), 1.0) * by_contact

    return MeanFieldModel(
        None,
        shared.start(initial, 2),
        n_levels,
        transition,
        levels - np.array([[0], [checks.real_number("sickness_cost", sickness_cost)]]),
        discount=discount,
        state_names=["susceptible", "infected"],
        action_names=[f"{level:.3g}" for level in levels],
    )


# Bench-MFG's stationary games on a line of cells, along which agents step left or right.

LINE_MOVES = np.array([-1, 0, 1])
SLIPS = (0.025, 0.95, 0.025)


def no_interaction(
    size: int = 7, move_cost: float = 0.1, discount: float = 0.9, initial: ArrayLike | None = None
) -> MeanFieldModel:
    """Walk to the right end, which pays most. The crowd does not matter, so this is an ordinary MDP.

    Args:
        size: The number of cells.
        move_cost: The cost of a step.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    return _line(_cells(size), move_cost, 0.0, discount, initial)


def lasry_lions(
    size: int = 7,
    move_cost: float = 2.0,
    attraction: float = 3.0,
    aversion: float = 40.0,
    discount: float = 0.9,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Stay near the centre and away from the crowd. The game is monotone, so its equilibrium is unique.

    Args:
        size: The number of cells.
        move_cost: The cost of a step.
        attraction: The cost of the squared distance to the centre.
        aversion: The cost of the density in one's own cell.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    places = -checks.real_number("attraction", attraction) * (_cells(size) - size // 2) ** 2
    return _line(places, move_cost, checks.real_number("aversion", aversion), discount, initial)


def two_bars(
    size: int = 7,
    bars: ArrayLike = (2, 4),
    move_cost: float = 4.0,
    attraction: float = 20.0,
    company: float = 5.0,
    discount: float = 0.9,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Get to either of two bars, and enjoy company. There are several equilibria.

    Args:
        size: The number of cells.
        bars: The bars' cells.
        move_cost: The cost of a step.
        attraction: The cost of the distance to the nearest bar.
        company: The reward for the density in one's own cell.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    distances = np.abs(_cells(size)[:, None] - checks.indices("a bar", bars, size).ravel()).min(axis=1)
    places = -checks.real_number("attraction", attraction) * distances
    return _line(places, move_cost, -checks.real_number("company", company), discount, initial)


def _cells(size: int) -> Floats:
    shared.refuse_large_game(1, checks.whole_number("size", size), len(LINE_MOVES), len(SLIPS))
    return np.arange(size, dtype=np.float64)


def _line(
    places: Floats, move_cost: float, aversion: float, discount: float, initial: ArrayLike | None
) -> MeanFieldModel:
    size = len(places)
    table = places[:, None] - checks.real_number("move_cost", move_cost) * np.abs(LINE_MOVES)
    successors = shared.destinations((size,), np.add.outer(LINE_MOVES, LINE_MOVES)[..., None], "clip")
    return MeanFieldModel(
        None,
        shared.start(initial, size),
        len(LINE_MOVES),
        np.broadcast_to(SLIPS, successors.shape),
        linear_congestion(table, aversion) if aversion else table,
        discount=discount,
        action_names=["left", "stay", "right"],
        successors=successors,
        coordinates=shared.cells((size,)),
    )


# Bench-MFG's stationary games on a square grid.

GRID_MOVES = np.array([(1, 0), (0, 1), (-1, 0), (0, -1), (0, 0)])
MOVE_NAMES = ("next row", "next column", "previous row", "previous column", "stay")
LOG_FLOOR = 1e-12


def stationary_four_rooms(
    size: int = 11, aversion: float = 1.0, discount: float = 0.9, initial: ArrayLike | None = None
) -> MeanFieldModel:
    """Spread out over four rooms. A random move is added to each move, and a blocked sum stays put.

    Args:
        size: The side of the grid. Its middle row and column are walls, with a door in each half.
        aversion: The weight of the crowding cost -log μ(s).
        discount: The discount for each step.
        initial: The start distribution; uniform by default. Those who start in a wall soon leave it.
    """
    size = checks.whole_number("size", size, 5)
    shared.refuse_large_game(1, size * size, len(GRID_MOVES), len(GRID_MOVES))
    middle, cells = size // 2, shared.cells((size, size))
    walls = np.zeros((size, size), dtype=bool)
    walls[middle] = True
    walls[middle, [middle // 2, (middle + size) // 2]] = False
    walls |= walls.T
    aims = cells[:, None, None] + GRID_MOVES[:, None] + GRID_MOVES
    blocked = np.pad(walls, 2, constant_values=True)[aims[..., 0] + 2, aims[..., 1] + 2]
    successors = np.where(blocked, np.arange(size * size)[:, None, None], aims @ [size, 1])
    table = np.zeros(successors.shape[:2])
    return MeanFieldModel(
        None,
        shared.start(initial, size, size),
        len(GRID_MOVES),
        np.full(successors.shape, 1 / len(GRID_MOVES)),
        crowd_aversion(table, checks.real_number("aversion", aversion), offset=0.0, floor=LOG_FLOOR),
        discount=discount,
        action_names=MOVE_NAMES,
        successors=successors,
        coordinates=cells,
    )


def kinetic_congestion(
    size: int = 5,
    capacity: float = 0.18,
    move_cost: float = 0.1,
    discount: float = 0.9,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """Reach the last corner through a crowd that blocks the way. Each step elsewhere costs 1.

    Args:
        size: The side of the grid.
        capacity: A move into a cell fails with probability its density over this, or always if fuller.
        move_cost: The cost of any action but staying.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    size, capacity = checks.whole_number("size", size), checks.positive("capacity", capacity)
    shared.refuse_large_game(1, size * size, len(GRID_MOVES), 2)
    states, aims = np.arange(size * size)[:, None], shared.destinations((size, size), GRID_MOVES, "clip")

    def transition(h: int, density: Floats) -> Floats:
        outcomes = np.empty((len(density), 2))
        outcomes[:, 0] = np.minimum(density / capacity, 1)
        outcomes[:, 1] = 1 - outcomes[:, 0]
        return outcomes.take(aims, axis=0)

    return MeanFieldModel(
        None,
        shared.start(initial, size, size),
        len(GRID_MOVES),
        transition,
        -1.0 * (states < len(states) - 1)
        - checks.real_number("move_cost", move_cost) * GRID_MOVES.any(axis=1),
        discount=discount,
        action_names=MOVE_NAMES,
        successors=np.stack(np.broadcast_arrays(states, aims), axis=-1),
        coordinates=shared.cells((size, size)),
    )


# Bench-MFG's random stationary games, in which the density shifts both transitions and rewards.

# This much of the base kernel always remains, so that no row is empty.
REMNANT = 1e-12


def stationary_garnet(
    size: int = 100,
    n_actions: int = 6,
    branching: int = 6,
    interaction: str = "potential",
    instance: int = 0,
    discount: float = 0.9,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """P is proportional to max(0, c·P₀ + ρ·Cμ), and r = c′·R₀ + ρ′·(Mμ)(s), with all of these random.

    Args:
        size: The number of states.
        n_actions: The number of actions.
        branching: The number of successors that are drawn for each row of P₀.
        interaction: "potential" makes M symmetric, and "cyclic" antisymmetric.
        instance: The seed. It draws the same game as Bench-MFG's seed does.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    size, n_actions = checks.whole_number("size", size), checks.whole_number("n_actions", n_actions)
    branching = checks.whole_number("branching", branching)
    checks.refuse_oversize(
        "the density's effect on the transitions", size, n_actions, size, max(size, branching)
    )
    sign = 1 if checks.one_of("interaction", interaction, ("potential", "cyclic")) == "potential" else -1
    rng = np.random.default_rng(checks.whole_number("instance", instance, 0))
    base_weight, crowd_weight, table_weight, interaction_weight = rng.random(4)
    base = np.zeros((size, n_actions, size))
    for row in base.reshape(-1, size):
        successors = rng.integers(size, size=branching)
        row[successors] = rng.dirichlet(np.ones(branching))
    effects = crowd_weight * rng.normal(size=(base.size, size))
    table, matrix = rng.normal(size=(size, n_actions)), rng.normal(size=(size, size))
    unmoved, remnant = base_weight * base, REMNANT * base

    def transition(h: int, density: Floats) -> Floats:
        weights = np.maximum(unmoved + (effects @ density).reshape(base.shape), remnant)
        return weights / weights.sum(axis=-1, keepdims=True)

    reward = linear_interaction(table_weight * table, interaction_weight * (matrix + sign * matrix.T) / 2)
    return MeanFieldModel(None, shared.start(initial, size), n_actions, transition, reward, discount=discount)
