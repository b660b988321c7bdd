import numpy as np
import pytest

from mf_agents.planning.games.policies import DecodedPolicy
from mf_envs import BlockGame


@pytest.fixture
def random_tables():
    def build(seed, horizon=2, n_latent=2, counts=(2, 2)):
        rng = np.random.default_rng(seed)
        transitions = rng.dirichlet(np.full(n_latent, 0.5), (horizon, n_latent, *counts))
        rewards = rng.uniform(-1, 1, (*transitions.shape, len(counts)))
        return transitions, rewards, rng.dirichlet(np.ones(n_latent))

    return build


@pytest.fixture
def random_game(random_tables):
    return lambda *args, **sizes: BlockGame(*random_tables(*args, **sizes))


@pytest.fixture
def latent_policy():
    """A random policy of the decoded latent state, correlated unless told otherwise."""

    def build(game, seed=0, independent=False):
        rng, cells = np.random.default_rng(seed), (game.horizon, game.n_states)
        if not independent:
            table = rng.dirichlet(np.full(game.n_joint, 0.5), cells).reshape(*cells, *game.action_counts)
            return DecodedPolicy(game.decoder(), table)
        table = np.ones(cells)
        for count in game.action_counts:
            table = np.einsum("hz...,hza->hz...a", table, rng.dirichlet(np.ones(count), cells))
        return DecodedPolicy(game.decoder(), table)

    return build
