"""Latent dynamics stored as whole tables, which block and low-rank games have in common."""

import math

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks, sampling
from mf_envs.checks import Floats, Ints
from mf_envs.fingerprints import fingerprint
from mf_envs.markov_games import kernels
from mf_envs.markov_games.emissions import DEFAULT_NOISE, EmissionFunction, make_emission
from mf_envs.markov_games.game import MarkovGame, checked_players, refuse_large_game


def refuse_large_tables(horizon: int, n_latent: int, action_counts: tuple[int, ...]) -> None:
    entries = horizon * n_latent**2 * math.prod(action_counts) * checked_players(len(action_counts))
    refuse_large_game(
        horizon, n_latent, entries, "Use fewer joint actions or latent states, or a FactoredGame."
    )


class TabularGame(MarkovGame):
    """See `BlockGame` for the arguments. `mean_rewards` (H, Z, A1, …, AM, M) averages over the next state."""

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: ArrayLike,
        initial: ArrayLike,
        noise: float = DEFAULT_NOISE,
        *,
        emission: str | EmissionFunction = "linear",
        distractors: int = 0,
        reward_noise: str | None = None,
        reward_range: tuple[float, float] | None = None,
    ) -> None:
        if not isinstance(transitions, np.ndarray):
            transitions = checks.floats("transitions", transitions)
        shape = transitions.shape
        if len(shape) < 4 or shape[1] != shape[-1] or 0 in shape:
            raise ValueError(f"transitions must have shape (H, Z, A1, …, AM, Z), got {shape}")
        horizon, n_latent, counts = shape[0], shape[1], shape[2:-1]
        refuse_large_tables(horizon, n_latent, counts)
        self.transitions = checks.read_only(checks.distributions("transitions", transitions))
        self.rewards = checks.read_only(checks.finite("rewards", rewards, (*shape, len(counts))))
        self.initial = checks.read_only(checks.distributions("initial", initial, (n_latent,)))
        self.mean_rewards = checks.read_only((self.transitions[..., None, :] @ self.rewards)[..., 0, :])
        super().__init__(
            horizon,
            counts,
            n_latent,
            make_emission(emission, horizon, n_latent, noise, distractors),
            len(counts) == 2 and np.array_equal(self.rewards[..., 0], -self.rewards[..., 1]),
            (float(self.rewards.min()), float(self.rewards.max())),
            reward_noise,
            reward_range,
        )
        self._cumulative = self.transitions.reshape(horizon, -1, n_latent).cumsum(axis=-1)

    def start(self, n: int, rng: np.random.Generator) -> Ints:
        return sampling.draw_many(self.initial, n, rng)

    def start_distribution(self) -> Floats:
        return self.initial

    def q_values(self, h: int, values: Floats) -> Floats:
        ahead = self.transitions[h].reshape(-1, self.n_states) @ values
        return (self.mean_rewards[h].reshape(ahead.shape) + ahead).reshape(self.n_states, self.n_joint, -1)

    def fingerprint(self) -> str:
        tables = (self.transitions, self.rewards, self.initial)
        return fingerprint(type(self), tables, self.emission, self.reward_noise)

    def _move(self, h: int, states: Ints, joint: Ints, rng: np.random.Generator) -> tuple[Ints, Floats]:
        rows = states * self.n_joint + joint
        rewards = self.rewards[h].reshape(-1, self.n_states, self.n_players)
        return kernels.move(self._cumulative[h], rewards, rows, rng.random(len(rows)))
