"""A game's dynamics and rewards, estimated from episodes whose latent states are known.

An estimator holds the game's structure only. Its `sums` are a dict of arrays whose size never changes.
A cell that no episode has reached gets the mean of its step.
"""

import itertools
from collections.abc import Callable
from typing import Protocol

import numpy as np

from mf_agents.core.requests import GameEpisodes
from mf_envs import simplex
from mf_envs.checks import Floats, Ints
from mf_envs.markov_games.factored import FactoredGame
from mf_envs.markov_games.game import MarkovGame
from mf_envs.markov_games.low_rank import LowRankGame

Sums = dict[str, Floats]
QValues = Callable[[int, Floats], Floats]


class Estimator(Protocol):
    def empty(self) -> Sums: ...

    def add(self, sums: Sums, episodes: GameEpisodes) -> None: ...

    def q_values(self, sums: Sums) -> QValues:
        """The estimated model, in the form that `solve_game` plans on."""


def estimator_for(game: MarkovGame) -> Estimator:
    if isinstance(game, FactoredGame):
        return LocalCounts(game)
    return Regression(game) if isinstance(game, LowRankGame) else Counts(game)


def _steps(game: MarkovGame, episodes: GameEpisodes) -> list[tuple[int, Ints, Ints, Ints]]:
    """For each step h: h, the latent states, the joint actions and the next latent states."""
    latents, n = episodes.latents, len(episodes.actions)
    assert latents is not None
    return [
        (h, latents[:, h].copy(), game.joint_index(episodes.actions[:, h], n), latents[:, h + 1].copy())
        for h in range(game.horizon)
    ]


def _tally(totals: Floats, cells: Ints, weights: Floats | None = None) -> None:
    flat = None if weights is None else weights.ravel()
    totals += np.bincount(cells.ravel(), flat, totals.size).reshape(totals.shape)


def _means(totals: Floats, visits: Floats) -> Floats:
    """(H, cells, k) totals over (H, cells, 1) visits."""
    pooled = totals.sum(axis=1, keepdims=True) / np.maximum(visits.sum(axis=1, keepdims=True), 1)
    return np.where(visits > 0, totals / np.maximum(visits, 1), pooled)


def _frequencies(counts: Floats) -> Floats:
    return simplex.normalise(_means(counts, counts.sum(axis=-1, keepdims=True)))


class Counts:
    """The empirical model of a block game."""

    def __init__(self, game: MarkovGame) -> None:
        self.game = game

    def empty(self) -> Sums:
        game = self.game
        cells = (game.horizon, game.n_states * game.n_joint)
        return {"moves": np.zeros((*cells, game.n_states)), "rewards": np.zeros((*cells, game.n_players))}

    def add(self, sums: Sums, episodes: GameEpisodes) -> None:
        for h, states, joint, successors in _steps(self.game, episodes):
            cells = states * self.game.n_joint + joint
            _tally(sums["moves"][h], cells * self.game.n_states + successors)
            for player in range(self.game.n_players):
                _tally(sums["rewards"][h, :, player], cells, episodes.rewards[:, h, player])

    def q_values(self, sums: Sums) -> QValues:
        moves = _frequencies(sums["moves"])
        rewards = _means(sums["rewards"], sums["moves"].sum(axis=-1, keepdims=True))
        return lambda h, values: rewards[h] + moves[h] @ values


class LocalCounts:
    """The empirical model of a factored game, counted for each neighbourhood."""

    def __init__(self, game: FactoredGame) -> None:
        self.game = game

    def empty(self) -> Sums:
        game = self.game
        moves, rewards = (
            sum(table[0].size for table in tables) for tables in (game.transitions, game.rewards)
        )
        sizes = {"moves": moves, "rewards": rewards, "visits": rewards}
        return {name: np.zeros((game.horizon, size)) for name, size in sizes.items()}

    def add(self, sums: Sums, episodes: GameEpisodes) -> None:
        game = self.game
        for h, states, joint, successors in _steps(game, episodes):
            rows, cells = game.cells(states, joint)
            _tally(sums["moves"][h], rows * game.n_latent + game.local_states(successors))
            _tally(sums["rewards"][h], cells, episodes.rewards[:, h])
            _tally(sums["visits"][h], cells)

    def q_values(self, sums: Sums) -> QValues:
        game = self.game
        moves = _by_player(sums["moves"], game.transitions, game.n_latent)
        rewards, visits = (_by_player(sums[name], game.rewards, 1) for name in ("rewards", "visits"))
        players = range(game.n_players)
        return FactoredGame(
            game.neighbourhoods,
            [_frequencies(moves[i]).reshape(game.transitions[i].shape) for i in players],
            [_means(rewards[i], visits[i]).reshape(game.rewards[i].shape) for i in players],
            game.initial,
        ).q_values


def _by_player(joined: Floats, tables: tuple[Floats, ...], width: int) -> list[Floats]:
    ends = list(itertools.accumulate(table[0].size for table in tables))
    return [part.reshape(len(joined), -1, width) for part in np.split(joined, ends[:-1], axis=1)]


class Regression:
    """For a low-rank game: ridge regression of the next component and the rewards on the true features."""

    def __init__(self, game: LowRankGame) -> None:
        self.game = game

    def empty(self) -> Sums:
        game = self.game
        rows = (game.horizon, game.n_joint, game.n_states)
        return {"gram": np.zeros((*rows, rows[-1])), "moments": np.zeros((*rows, rows[-1] + game.n_players))}

    def add(self, sums: Sums, episodes: GameEpisodes) -> None:
        for h, _, joint, successors in _steps(self.game, episodes):
            features = self.game.memberships(h, episodes.observations[:, h])
            targets = np.column_stack([np.eye(self.game.n_states)[successors], episodes.rewards[:, h]])
            for action in np.unique(joint):
                chosen = joint == action
                sums["gram"][h, action] += features[chosen].T @ features[chosen]
                sums["moments"][h, action] += features[chosen].T @ targets[chosen]

    def q_values(self, sums: Sums) -> QValues:
        rank = self.game.n_states
        # Memberships sum to 1, so the sum of a Gram matrix counts its episodes.
        pooled = sums["moments"].sum(axis=(1, 2)) / np.maximum(sums["gram"].sum(axis=(1, 2, 3)), 1)[:, None]
        fit = np.linalg.solve(sums["gram"] + np.eye(rank), sums["moments"] + pooled[:, None, None]).swapaxes(
            1, 2
        )
        return lambda h, values: fit[h, ..., rank:] + fit[h, ..., :rank] @ values
