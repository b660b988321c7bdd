"""A tabular game seen through rich observations that determine its latent state (Def. 2.5)."""

from numpy.typing import ArrayLike

from mf_envs.markov_games.emissions import DEFAULT_NOISE, EmissionFunction
from mf_envs.markov_games.tabular import TabularGame


class BlockGame(TabularGame):
    """A block Markov game for any number of players.

    Args:
        transitions: (H, Z, A1, …, AM, Z) probabilities of the next latent state.
        rewards: (H, Z, A1, …, AM, Z, M), each player's reward for that transition.
        initial: (Z,) probabilities of the first latent state.
        noise: The standard deviation of the noise in a built-in emission.
        emission: "linear", "nonlinear", or your own function (h, latent states (n,), rng) -> (n, …),
            which is called for h = 0 … H. Observations keep the shape that it gives them.
        distractors: The number of meaningless, high-variance coordinates added to a built-in emission.
        reward_noise: "bernoulli" pays ±1 with `rewards` as the mean.
        reward_range: The bounds on one step's reward that learners are told; by default the tightest.
    """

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
        super().__init__(
            transitions, rewards, initial, noise, emission, distractors, reward_noise, reward_range
        )
