"""The random block game of Appendix F.1."""

from collections.abc import Sequence

from mf_envs.markov_games.block import BlockGame
from mf_envs.markov_games.catalogue.random_tables import REWARD_RANGE, random_tables
from mf_envs.markov_games.emissions import DEFAULT_NOISE, EmissionFunction


def block_game(
    horizon: int = 3,
    n_latent: int = 3,
    n_actions: int | Sequence[int] = 3,
    n_players: int | None = None,
    zero_sum: bool | None = None,
    noise: float = DEFAULT_NOISE,
    instance: int = 0,
    reward_noise: str | None = None,
    distractors: int = 0,
    emission: str | EmissionFunction = "linear",
) -> BlockGame:
    """A random tabular game behind rich observations.

    There are two players unless `n_players` or `n_actions` says otherwise, and two players play a
    zero-sum game unless `zero_sum=False`.
    """
    return BlockGame(
        *random_tables(horizon, n_latent, n_actions, n_players, zero_sum, instance),
        noise,
        emission=emission,
        distractors=distractors,
        reward_noise=reward_noise,
        reward_range=REWARD_RANGE,
    )
