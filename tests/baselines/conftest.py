import numpy as np
import pytest

import mf_envs


def build_ring(kind):
    """Four places on a ring, with moves left, nowhere and right. Crowds cost, and place 2 pays.

    "legal" bars staying at place 2, and "forbidden" any move into a place with over half of the crowd.
    With "shocks" the place that pays is 1 or 3, and "stationary" has no horizon.
    """
    places = (np.arange(4)[:, None] + [-1, 0, 1]) % 4
    transition = 0.85 * np.eye(4)[places] + 0.15 / 4

    def reward(h, mu, shock=None):
        prize = np.arange(4) == (2 if shock is None else 1 + 2 * shock)
        table = (prize - mu)[:, None] + [0, 0.1, 0]
        return np.where(mu[places] > 0.5, -np.inf, table) if kind == "forbidden" else table

    options = {
        "legal": {"legal": np.arange(12).reshape(4, 3) != 7},
        "shocks": {"shocks": mf_envs.Shocks([0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]])},
        "discounted": {"discount": 0.5, "terminal_reward": [8, 0, 0, 0]},
        "stationary": {"discount": 0.7},
    }.get(kind, {})
    horizon = None if kind == "stationary" else 3
    return mf_envs.MeanFieldModel(horizon, [0.7, 0.1, 0.1, 0.1], 3, transition, reward, **options)


@pytest.fixture
def ring():
    return build_ring
