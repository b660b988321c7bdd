"""The random block game of Ni et al., Appendix F.1."""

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
    """A random tabular game behind rich observations, each of which determines the latent state.

    Args:
        horizon: The number of steps.
        n_latent: The number of latent states.
        n_actions: The number of actions, or one number for each player.
        n_players: By default 2, or the length of `n_actions`.
        zero_sum: By default, whether there are two players. False draws each player's rewards apart.
        noise: The standard deviation of the emission's noise.
        instance: Picks the random game.
        reward_noise: "bernoulli" pays ±1 with the same mean.
        distractors: The number of further, high-variance coordinates that mean nothing.
        emission: "linear", "nonlinear", or a function (h, latent states (n,), rng) -> (n, …).
    """
    return BlockGame(
        *random_tables(horizon, n_latent, n_actions, n_players, zero_sum, instance),
        noise,
        emission=emission,
        distractors=distractors,
        reward_noise=reward_noise,
        reward_range=REWARD_RANGE,
    )
