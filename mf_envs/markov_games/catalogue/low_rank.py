"""A random game that is low-rank but not block."""

from collections.abc import Sequence

from mf_envs.markov_games.catalogue.random_tables import REWARD_RANGE, random_tables
from mf_envs.markov_games.low_rank import OVERLAPPING_NOISE, LowRankGame


def low_rank_game(
    horizon: int = 3,
    n_latent: int = 3,
    n_actions: int | Sequence[int] = 3,
    n_players: int | None = None,
    zero_sum: bool | None = None,
    noise: float = OVERLAPPING_NOISE,
    instance: int = 0,
    reward_noise: str | None = None,
    distractors: int = 0,
) -> LowRankGame:
    """A random game whose dynamics vary smoothly with the observation, on the block game's tables.

    Args:
        horizon: The number of steps.
        n_latent: The rank of the transitions.
        n_actions: The number of actions, or one number for each player.
        n_players: By default 2, or the length of `n_actions`.
        zero_sum: By default, whether there are two players. False draws each player's rewards apart.
        noise: The standard deviation of the emission's noise.
        instance: Picks the random game.
        reward_noise: "bernoulli" pays ±1 with the same mean.
        distractors: The number of further, high-variance coordinates that mean nothing.
    """
    return LowRankGame(
        *random_tables(horizon, n_latent, n_actions, n_players, zero_sum, instance),
        noise,
        distractors=distractors,
        reward_noise=reward_noise,
        reward_range=REWARD_RANGE,
    )
