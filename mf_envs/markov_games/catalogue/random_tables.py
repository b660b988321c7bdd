"""What the random games share: their sizes, their generator and the draws of Ni et al., Appendix F.1."""

from collections.abc import Sequence

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.markov_games.game import checked_players
from mf_envs.markov_games.tabular import refuse_large_tables

REWARD_RANGE = (-1.0, 1.0)


def generator(instance: int) -> np.random.Generator:
    """A stream that no `reset(seed=)` and no agent's seed can reproduce."""
    return np.random.default_rng(
        np.random.SeedSequence(checks.whole_number("instance", instance, 0), spawn_key=(2**31,))
    )


def action_counts(
    n_actions: int | Sequence[int], n_players: int | None, default_players: int
) -> tuple[int, ...]:
    """Each player's number of actions, from one number for all or from one for each."""
    n_players = None if n_players is None else checked_players(n_players)
    if not isinstance(n_actions, (list, tuple, np.ndarray)):
        return (checks.whole_number("n_actions", n_actions),) * (n_players or default_players)
    if not len(n_actions) or n_players not in (None, len(n_actions)):
        raise ValueError(f"n_actions must be one number or one for each player, got {n_actions!r}")
    return tuple(checks.whole_number("n_actions", count) for count in n_actions)


def random_transitions(shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    weights = 1 - rng.random(shape)
    return weights / weights.sum(axis=-1, keepdims=True)


def random_tables(
    horizon: int,
    n_latent: int,
    n_actions: int | Sequence[int],
    n_players: int | None,
    zero_sum: bool | None,
    instance: int,
) -> tuple[Floats, Floats, Floats]:
    """Transitions of normalised U(0, 1) draws, rewards of U(-1, 1) draws, and a uniform start."""
    horizon, n_latent = checks.whole_number("horizon", horizon), checks.whole_number("n_latent", n_latent)
    counts = action_counts(n_actions, n_players, default_players=2)
    if zero_sum not in (None, True, False):
        raise ValueError(f"zero_sum must be True or False, got {zero_sum!r}")
    if zero_sum and len(counts) != 2:
        raise ValueError(f"zero_sum=True needs two players, but this game has {len(counts)}")
    refuse_large_tables(horizon, n_latent, counts)
    rng = generator(instance)
    transitions = random_transitions((horizon, n_latent, *counts, n_latent), rng)
    rewards = rng.uniform(*REWARD_RANGE, (*transitions.shape, len(counts)))
    if zero_sum or (zero_sum is None and len(counts) == 2):
        rewards[..., 1] = -rewards[..., 0]
    return transitions, rewards, np.full(n_latent, 1 / n_latent)
