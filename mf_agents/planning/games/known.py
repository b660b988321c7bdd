"""Equilibria of a Markov game whose latent structure is known."""

from dataclasses import dataclass

import numpy as np

from mf_agents.planning.games.induction import Play, QValues, backward_induction, equilibrium_play
from mf_agents.planning.games.policies import DecodedPolicy, MixturePolicy
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.markov_games.evaluation import CONCEPTS
from mf_envs.markov_games.game import MarkovGame
from mf_envs.markov_games.low_rank import LowRankGame
from mf_envs.policies import Policy

# A low-rank game has a stage game at every observation. This many stand for each component's.
COMPONENT_SAMPLES = 2**13


@dataclass(frozen=True, eq=False)
class GameSolution:
    """A joint `policy` over observations, and each player's return `values` (M,) in the planned model."""

    policy: Policy
    values: Floats


def solve_game(game: MarkovGame, concept: str = "nash", q_values: QValues | None = None) -> GameSolution:
    """A Markov perfect equilibrium of a known game, by backward induction.

    Args:
        game: The true model, such as `env.unwrapped.model`.
        concept: "nash", "cce" (coarse correlated) or "ce" (correlated).
        q_values: Plans on other dynamics and rewards than `game.q_values`, with the same observations.

    Returns:
        The policy and the players' returns. In a zero-sum game, `values[0]` is the game's value.

    Example:
        >>> game = gym.make("mf/BlockGame-v0").unwrapped.model
        >>> mf_envs.exploitability(game, solve_game(game).policy) < 1e-7
        True
    """
    checks.one_of("concept", concept, CONCEPTS)
    start, shape = game.start_distribution(), (game.n_states, *game.action_counts)
    checks.refuse_oversize("this plan", game.horizon, *shape, game.n_players)
    play = equilibrium_play(game.action_counts, concept)
    if isinstance(game, LowRankGame):
        play = _at_observations(play, game)
    final_values = np.zeros((game.n_states, game.n_players))
    plan = backward_induction(q_values or game.q_values, play, game.horizon, final_values)
    if isinstance(game, LowRankGame):
        policy: Policy = MixturePolicy(game.features, np.reshape(plan.q, (game.horizon, *shape, -1)), concept)
    else:
        policy = DecodedPolicy(game.decoder(), np.reshape(plan.rules, (game.horizon, *shape)))
    return GameSolution(policy, start @ plan.values)


def _at_observations(play: Play, game: LowRankGame) -> Play:
    """Give each component the mean of `play` over a sample of its observations."""
    rng = np.random.default_rng(0)

    def mean_play(h: int, q: Floats) -> tuple[Floats, Floats]:
        rule, values = np.empty(q.shape[:2]), np.empty((game.n_states, game.n_players))
        for component in range(game.n_states):
            weights = game.features(h, game.observe(h, np.full(COMPONENT_SAMPLES, component), rng))
            sampled = play(h, np.tensordot(weights, q, 1))
            rule[component], values[component] = (array.mean(axis=0) for array in sampled)
        return rule, values

    return mean_play
