"""Equilibria of Markov games whose latent model is known or estimated, by backward induction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_agents.planning.stage_games import solve_stage_games
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.markov_games.decoders import Decoder
from mf_envs.markov_games.evaluation import CONCEPTS
from mf_envs.markov_games.game import MarkovGame
from mf_envs.markov_games.low_rank import LowRankGame, Memberships
from mf_envs.policies import Policy

# A low-rank game has a stage game at every observation. This many stand for each component's.
COMPONENT_SAMPLES = 2**13


@dataclass(frozen=True, eq=False)
class LatentSolution:
    """`policy` (H, Z, A1, …, AM), each player's `values` (H + 1, Z, M), and `q` (H, Z, A1, …, AM, M)."""

    policy: Floats
    values: Floats
    q: Floats


def backward_induction(
    q_values: Callable[[int, Floats], Floats],
    horizon: int,
    n_states: int,
    action_counts: tuple[int, ...],
    concept: str = "nash",
) -> LatentSolution:
    """A Markov perfect equilibrium, with one stage game for each step and state.

    `q_values(h, values)` turns the next step's values (Z, M) into step h's payoffs (Z, A1, …, AM, M) or
    (Z, J, M). That is the place to add a bonus or to clip.
    """
    n_players = len(action_counts)
    checks.refuse_oversize("this plan", horizon, n_states, *action_counts, n_players)
    policy = np.empty((horizon, n_states, *action_counts))
    q, values = np.empty((*policy.shape, n_players)), np.zeros((horizon + 1, n_states, n_players))
    for h in reversed(range(horizon)):
        q[h] = q_values(h, values[h + 1]).reshape(q.shape[1:])
        policy[h], values[h] = _equilibria(q[h], concept)
    return LatentSolution(policy, values, q)


@dataclass(frozen=True, eq=False)
class DecodedPolicy(Policy):
    """Plays `table[h, z]`, a joint distribution, at the latent state z that `decoder` finds."""

    decoder: Decoder
    table: Floats

    def probabilities(self, h: int, observations: Any) -> Floats:
        h = checks.index("step", h, len(self.table))
        return self.table[h].take(self.decoder.decode(h, observations), axis=0)


@dataclass(frozen=True, eq=False)
class MixturePolicy(Policy):
    """In a low-rank game: at each observation o, an equilibrium of the payoffs Σ_j b_j(o) q[h, j]."""

    memberships: Memberships
    q: Floats
    concept: str

    def probabilities(self, h: int, observations: Any) -> Floats:
        h = checks.index("step", h, len(self.q))
        return solve_stage_games(np.tensordot(self.memberships(h, observations), self.q[h], 1), self.concept)


@dataclass(frozen=True, eq=False)
class GameSolution:
    """A `policy` over observations, and each player's return (M,) in the model that was planned on."""

    policy: Policy
    values: Floats


def solve_game(
    game: MarkovGame, concept: str = "nash", q_values: Callable[[int, Floats], Floats] | None = None
) -> GameSolution:
    """An equilibrium of a known game. In a zero-sum game, `values[0]` is the game's value.

    `q_values` plans on other dynamics and rewards than `game.q_values`, with the same observations.
    """
    checks.one_of("concept", concept, CONCEPTS)
    start, q_values = game.start_distribution(), q_values or game.q_values
    if not isinstance(game, LowRankGame):
        plan = backward_induction(q_values, game.horizon, game.n_states, game.action_counts, concept)
        return GameSolution(DecodedPolicy(game.decoder(), plan.policy), start @ plan.values[0])
    rng = np.random.default_rng(0)
    q = np.empty((game.horizon, game.n_states, *game.action_counts, game.n_players))
    values = np.zeros((game.n_states, game.n_players))
    for h in reversed(range(game.horizon)):
        q[h] = q_values(h, values).reshape(q.shape[1:])
        for component in range(game.n_states):
            weights = game.memberships(h, game.observe(h, np.full(COMPONENT_SAMPLES, component), rng))
            values[component] = _equilibria(np.tensordot(weights, q[h], 1), concept)[1].mean(axis=0)
    return GameSolution(MixturePolicy(game.features, q, concept), start @ values)


def _equilibria(payoffs: Floats, concept: str) -> tuple[Floats, Floats]:
    """The joint distributions of a batch of stage games, and the players' values (n, M)."""
    joint, n = solve_stage_games(payoffs, concept), len(payoffs)
    return joint, (joint.reshape(n, 1, -1) @ payoffs.reshape(n, -1, payoffs.shape[-1]))[:, 0]
