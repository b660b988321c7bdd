"""Whole episodes in batches, which is how learners' requests are answered."""

from collections.abc import Callable

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.markov_games.game import MarkovGame
from mf_envs.markov_games.kernels import Observations

Act = Callable[[int, Observations, np.random.Generator], Ints]


def play(
    game: MarkovGame, act: Act, n: int, rng: np.random.Generator
) -> tuple[Observations, Ints, Floats, Ints]:
    """n episodes in which `act(h, observations, rng)` gives the actions (n, M).

    `act` sees observations in their own shape.
    Returns them flat (n, H + 1, D), actions and rewards (n, H, M), and latent states (n, H + 1).
    Each step's slice, such as `observations[:, h]`, is contiguous.
    """
    horizon, n = game.horizon, checks.count("n", n)
    remedy = "Play fewer episodes at a time."
    checks.refuse_oversize("these episodes", n, horizon + 1, game.n_features + game.n_players, remedy=remedy)
    observations = np.empty((horizon + 1, n, *game.observation_shape), dtype=game.emission.dtype)
    actions = np.empty((horizon, n, game.n_players), dtype=np.int64)
    rewards = np.empty(actions.shape)
    latents = np.empty((horizon + 1, n), dtype=np.int64)
    latents[0] = game.start(n, rng)
    for h in range(horizon):
        observations[h] = game.observe(h, latents[h], rng)
        states = game.acting_states(h, latents[h], observations[h], rng)
        chosen = act(h, observations[h], rng)
        latents[h + 1], rewards[h] = game.step(h, states, game.joint_index(chosen, n), rng)
        actions[h] = chosen
    observations[horizon] = game.observe(horizon, latents[horizon], rng)
    flat = observations.reshape(horizon + 1, n, game.n_features)
    return flat.swapaxes(0, 1), actions.swapaxes(0, 1), rewards.swapaxes(0, 1), latents.T
