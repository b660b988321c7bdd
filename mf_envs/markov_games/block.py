"""A tabular game seen through rich observations that determine its latent state (Ni et al., Def. 2.5)."""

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

    Example:
        Matching pennies, played once in a single state.

        >>> first = np.array([[1, -1], [-1, 1]]).reshape(1, 1, 2, 2, 1)
        >>> game = BlockGame(np.ones(first.shape), np.stack([first, -first], axis=-1), initial=[1])
    """
