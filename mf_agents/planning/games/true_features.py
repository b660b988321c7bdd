"""The empirical model on a game's true features, which `latent-oracle` plans on.

An estimator knows only the game's structure. Its `sums` are arrays by step, whose size never changes.
"""

import math
from typing import Any, Protocol, cast

import numpy as np

from mf_agents.core.learner import Report, Status
from mf_agents.core.messages.requests import GameEpisodes
from mf_agents.core.messages.specs import GameSpec
from mf_agents.planning.games import penalties
from mf_agents.planning.games.counts import CELL_BITS, Arrivals, TransitionCounts, totals
from mf_agents.planning.games.empirical import cell_means, ridge_means, ridge_model, ridge_weights
from mf_agents.planning.games.estimated import EstimatedGame, PlanSettings
from mf_agents.planning.games.induction import QValues, solve_game
from mf_agents.planning.games.policies import DecodedPolicy
from mf_envs.checks import Floats, Ints
from mf_envs.markov_games.factored import FactoredGame
from mf_envs.markov_games.game import MarkovGame
from mf_envs.markov_games.tabular import LowRankGame, TabularGame
from mf_envs.numerics import simplex

Sums = dict[str, Floats]

# So small that it only fills in what no episode has reached.
COUNTS_RIDGE = 1e-12


class Estimator(Protocol):
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of the sums at one step."""

    def sums(self, h: int, episodes: GameEpisodes, states: Ints, joint: Ints, successors: Ints) -> Sums:
        """What step h of these episodes adds."""

    def report(self, sums: Sums, spec: GameSpec, concept: str) -> Report:
        """A plan for the estimated model, with each player's return there as "values"."""


def estimator_for(game: MarkovGame) -> Estimator:
    if isinstance(game, FactoredGame):
        return FactoredEstimator(game)
    assert isinstance(game, TabularGame)
    return LowRankEstimator(game) if isinstance(game, LowRankGame) else BlockEstimator(game)


def _exact_plan(game: MarkovGame, concept: str, q_values: QValues) -> Report:
    solution = solve_game(game, concept, q_values)
    return Report(solution.policy, details={"values": solution.values})


def _means(sums: Floats, visits: Floats, n_actions: int) -> Floats:
    """(C, A, K) from one step's flat sums and visits."""
    visits = visits.reshape(-1, n_actions)
    return ridge_means(sums.reshape(*visits.shape, -1), visits, COUNTS_RIDGE)


class BlockEstimator:
    """Counts by latent state, joint action and outcome. Many may be thin, so its plan is the cautious one."""

    def __init__(self, game: TabularGame) -> None:
        self.game = game

    def shapes(self) -> dict[str, tuple[int, ...]]:
        pairs = self.game.n_states * self.game.n_joint
        by_player = (pairs, self.game.n_players)
        return {"moves": (pairs, self.game.n_outcomes), "rewards": by_player, "squares": by_player}

    def sums(self, h: int, episodes: GameEpisodes, states: Ints, joint: Ints, successors: Ints) -> Sums:
        pairs, shape = states * self.game.n_joint + joint, self.shapes()["moves"]
        rewards, squares = (
            np.column_stack([totals(pairs, shape[:1], own) for own in paid.T])
            for paid in (episodes.rewards[:, h], episodes.rewards[:, h] ** 2)
        )
        moves = totals(pairs * shape[1] + self.game.outcomes(h, pairs, successors), shape)
        return {"moves": moves, "rewards": rewards, "squares": squares}

    def report(self, sums: Sums, spec: GameSpec, concept: str) -> Report:
        game, settings = self.game, PlanSettings(cast(Any, concept))
        tables = [self._counts(sums, table) for table in range(game.n_tables)]
        # The ratio is for each table, which may stand for all the steps.
        ratio = settings.penalty_ratio * game.horizon / game.n_tables
        ordinary = penalties.ordinary_range(tables, game.action_counts, ratio)
        *shared, last = (
            ridge_model(penalties.softened(counts, ordinary, game.horizon), None, settings.ridge, cell_means)
            for counts in (*tables, tables[-1].without_arrivals())
        )
        models = [*(shared[h % game.n_tables] for h in range(game.horizon - 1)), last]
        legal = None if game.legal is None else [game.legal] * game.horizon
        plan, notes, _ = EstimatedGame(spec, models, game.initial, legal).answer(settings)
        policy = DecodedPolicy(
            game.decoder(), np.reshape(plan.rules, (game.horizon, -1, *game.action_counts))
        )
        reason = " ".join([Status.BUDGET.message, *notes]) if notes else ""
        return Report(policy, details={"values": game.initial @ plan.values}, reason=reason)

    def _counts(self, sums: Sums, table: int) -> TransitionCounts:
        game, moves = self.game, sums["moves"][table]
        pairs, cells = np.nonzero(moves)
        amounts = moves[pairs, cells]
        if game.successors is not None:
            cells = game.successors.reshape(-1, *moves.shape)[table, pairs, cells]
        # Adding puts the keys in order.
        arrivals = Arrivals(game.n_states) + Arrivals(game.n_states, pairs << CELL_BITS | cells, amounts)
        visits = moves.sum(axis=1).reshape(game.n_states, game.n_joint)
        rewards, squares = (sums[name][table].reshape(*visits.shape, -1) for name in ("rewards", "squares"))
        return TransitionCounts(visits, visits, rewards, squares, [arrivals])


class FactoredEstimator:
    """Counts by neighbourhood, with all players' tables end to end."""

    def __init__(self, game: FactoredGame) -> None:
        self.game = game
        self._move_ends = np.cumsum([table[0].size for table in game.transitions])
        self._reward_ends = np.cumsum([table[0].size for table in game.rewards])

    def shapes(self) -> dict[str, tuple[int, ...]]:
        moves, rewards = int(self._move_ends[-1]), int(self._reward_ends[-1])
        return {"moves": (moves,), "rewards": (rewards,), "visits": (rewards,)}

    def sums(self, h: int, episodes: GameEpisodes, states: Ints, joint: Ints, successors: Ints) -> Sums:
        (rows, cells), shapes = self.game.cells(states, joint), self.shapes()
        moves = rows * self.game.n_latent + self.game.local_states(successors)
        return {
            "moves": totals(moves.ravel(), shapes["moves"]),
            "rewards": totals(cells.ravel(), shapes["rewards"], episodes.rewards[:, h].ravel()),
            "visits": totals(cells.ravel(), shapes["visits"]),
        }

    def report(self, sums: Sums, spec: GameSpec, concept: str) -> Report:
        game, transitions, rewards = self.game, [], []
        moves = np.hsplit(sums["moves"], self._move_ends[:-1])
        paid, visits = (np.hsplit(sums[key], self._reward_ends[:-1]) for key in ("rewards", "visits"))
        for i, group in enumerate(game.neighbourhoods):
            arrivals = moves[i].reshape(game.horizon, -1, game.n_latent)
            laws = [simplex.normalise(_means(n, n.sum(axis=-1), game.action_counts[i])) for n in arrivals]
            n_actions = math.prod(game.action_counts[member] for member in group)
            means = [_means(paid[i][h], visits[i][h], n_actions) for h in range(game.horizon)]
            transitions.append(np.reshape(laws, game.transitions[i].shape))
            rewards.append(np.reshape(means, game.rewards[i].shape))
        estimate = FactoredGame(game.neighbourhoods, transitions, rewards, game.initial)
        return _exact_plan(game, concept, estimate.q_values)


class LowRankEstimator:
    """Regresses the next component and the rewards on the true memberships."""

    def __init__(self, game: LowRankGame) -> None:
        self.game = game

    def shapes(self) -> dict[str, tuple[int, ...]]:
        n_joint, rank = self.game.n_joint, self.game.n_states
        return {"gram": (n_joint, rank, rank), "moments": (n_joint, rank, rank + self.game.n_players)}

    def sums(self, h: int, episodes: GameEpisodes, states: Ints, joint: Ints, successors: Ints) -> Sums:
        features = self.game.features(h, episodes.observations[:, h])
        targets = np.column_stack([np.eye(self.game.n_states)[successors], episodes.rewards[:, h]])
        gram, moments = map(np.zeros, self.shapes().values())
        for action in np.unique(joint):
            chosen = joint == action
            gram[action] = features[chosen].T @ features[chosen]
            moments[action] = features[chosen].T @ targets[chosen]
        return {"gram": gram, "moments": moments}

    def report(self, sums: Sums, spec: GameSpec, concept: str) -> Report:
        def q(h: int, values: Floats) -> Floats:
            weights = ridge_weights(sums["moments"][h], sums["gram"][h], 1.0).swapaxes(0, 1)
            return weights[..., len(values) :] + weights[..., : len(values)] @ values

        return _exact_plan(self.game, concept, q)
