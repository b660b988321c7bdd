"""A random factored game on a ring, a grid or the user's graph."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mf_envs import checks
from mf_envs.markov_games.catalogue.random_tables import (
    REWARD_RANGE,
    action_counts,
    generator,
    random_transitions,
)
from mf_envs.markov_games.emissions import DEFAULT_NOISE, EmissionFunction
from mf_envs.markov_games.factored import FactoredGame, checked_neighbourhoods, local_shapes
from mf_envs.markov_games.game import checked_players

Neighbours = Iterable[Iterable[int]] | Mapping[int, Iterable[int]]


def factored_game(
    n_players: int | None = None,
    graph: str | Neighbours = "ring",
    horizon: int = 3,
    n_latent: int = 2,
    n_actions: int | Sequence[int] = 2,
    noise: float = DEFAULT_NOISE,
    instance: int = 0,
    reward_noise: str | None = None,
    distractors: int = 0,
    emission: str | EmissionFunction = "linear",
) -> FactoredGame:
    """A random general-sum game in which each player has a local state, and depends on its neighbours.

    Args:
        n_players: By default 4, or the size of `graph`.
        graph: "ring", "grid", or each player's neighbours, as a list of lists or a NetworkX graph's `adj`.
        horizon: The number of steps.
        n_latent: The number of each player's local states.
        n_actions: The number of actions, or one number for each player.
        noise: The standard deviation of the emission's noise.
        instance: Picks the random game.
        reward_noise: "bernoulli" pays ±1 with the same mean.
        distractors: The number of further, high-variance coordinates that mean nothing.
        emission: "linear", "nonlinear", or a function (h, latent states (n,), rng) -> (n, …).
    """
    horizon, n_latent = checks.whole_number("horizon", horizon), checks.whole_number("n_latent", n_latent)
    neighbours = None if isinstance(graph, str) else _adjacency(graph)
    counts = action_counts(n_actions, n_players, default_players=len(neighbours or range(4)))
    if neighbours is None:
        neighbours = _GRAPHS[checks.one_of("graph", graph, _GRAPHS)](len(counts))
    if len(neighbours) != len(counts):
        raise ValueError(
            f"graph lists the neighbours of {len(neighbours)} players, but there are {len(counts)}"
        )
    neighbourhoods = checked_neighbourhoods(sorted({i, *others}) for i, others in enumerate(neighbours))
    move_shapes, reward_shapes = local_shapes(neighbourhoods, horizon, n_latent, counts)
    rng = generator(instance)
    return FactoredGame(
        neighbourhoods,
        [random_transitions(shape, rng) for shape in move_shapes],
        [rng.uniform(*REWARD_RANGE, shape) for shape in reward_shapes],
        np.full((len(counts), n_latent), 1 / n_latent),
        noise,
        emission=emission,
        distractors=distractors,
        reward_noise=reward_noise,
        reward_range=REWARD_RANGE,
    )


def _adjacency(graph: Neighbours) -> list[list[int]]:
    if isinstance(graph, Mapping) and set(graph) == set(range(len(graph))):
        graph = [graph[player] for player in range(len(graph))]
    if not isinstance(graph, (list, tuple)) or not all(isinstance(others, Iterable) for others in graph):
        raise ValueError(
            'graph must be "ring", "grid", or a list or mapping that gives the neighbours of each of the '
            f"players 0, 1, …; got {graph!r}"
        )
    checked_players(len(graph))
    neighbours = [checks.indices("neighbour", list(others), len(graph)).tolist() for others in graph]
    if any(len(set(others)) < len(others) for others in neighbours):
        raise ValueError("graph names a neighbour twice: give lists of neighbours, not an adjacency matrix")
    return neighbours


def _ring(n: int) -> list[list[int]]:
    return [[(i - 1) % n, (i + 1) % n] for i in range(n)]


def _grid(n: int) -> list[list[int]]:
    """Rows of ⌈√n⌉ players; the last may be shorter."""
    places = [divmod(i, math.ceil(math.sqrt(n))) for i in range(n)]
    return [[j for j, other in enumerate(places) if math.dist(place, other) == 1] for place in places]


_GRAPHS = {"ring": _ring, "grid": _grid}
