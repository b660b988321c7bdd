"""Families of games as users write them: plain NumPy functions, with none of the library's helpers.

`auto` was tuned on instances from 1000 up of the first seven. It was never tuned on `HELD_OUT`.
"""

import numpy as np

from mf_envs import MeanFieldModel, Shocks

N_ACTIONS = 3


def ring(n_states):
    """Step left, stay or step right."""
    return np.eye(n_states)[np.add.outer(np.arange(n_states), [-1, 0, 1]) % n_states]


def scattered(rng, n_states):
    """Each action leads to a few random states."""
    return rng.dirichlet(np.full(n_states, 0.1), (n_states, N_ACTIONS))


def build(family, n_states, horizon, instance):
    rng = np.random.default_rng(instance)
    parts = {
        "initial": rng.dirichlet(np.ones(n_states)),
        "n_actions": N_ACTIONS,
        "transition": ring(n_states),
    }
    return MeanFieldModel(horizon, **parts | family(rng, n_states, rng.random((n_states, N_ACTIONS))))


def congestion(rng, n, tastes):
    return {"reward": lambda h, mu: tastes - n * mu[:, None]}


def log_congestion(rng, n, tastes):
    return {"initial": np.eye(n)[0], "reward": lambda h, mu: tastes - np.log(mu + 1e-20)[:, None]}


def cyclic(rng, n, tastes):
    """Each state preys on one neighbour and is prey to the other."""
    return {"reward": lambda h, mu: tastes / 10 + n * (np.roll(mu, 1) - np.roll(mu, -1))[:, None]}


def mixed_scales(rng, n, tastes):
    sizes = 10 ** rng.uniform(-4, 4, (n, 1))
    return {"reward": lambda h, mu: sizes * (tastes - n * mu[:, None])}


def non_monotone(rng, n, tastes):
    payoffs = 3 * np.sqrt(n) * rng.normal(size=(n, N_ACTIONS, n))
    return {"transition": scattered(rng, n), "reward": lambda h, mu: tastes + payoffs @ mu}


def state_action(rng, n, tastes):
    payoffs = 3 * np.sqrt(n) * rng.normal(size=(n, N_ACTIONS, n * N_ACTIONS))
    return {
        "transition": scattered(rng, n),
        "reward": lambda h, mu: tastes + payoffs @ mu.ravel(),
        "coupling": "state_action",
    }


def sharp_dynamics(rng, n, tastes):
    """Fixed rewards, and softmax transitions that swing widely with the density."""
    habits, sensitivities = rng.normal(size=(2, n, N_ACTIONS, n))
    signals = 3 * np.sqrt(n) * rng.normal(size=(n, n))

    def transition(h, mu):
        weights = np.exp(2 * habits + sensitivities * (signals @ mu))
        return weights / weights.sum(axis=-1, keepdims=True)

    return {"transition": transition, "reward": tastes}


def storage_market(rng, n, tastes):
    """Sell, hold or buy one unit, at a price that rises with net demand and follows the season."""
    stock, trades = np.arange(n)[:, None], np.array([-1, 0, 1])
    after = np.clip(stock + trades, 0, n - 1)

    def reward(h, mu):
        price = 2 + np.sin(h / 2) + 4 * (mu @ trades).sum()
        return tastes / 10 - price * trades - 0.02 * stock

    return {
        "transition": np.eye(n)[after],
        "reward": reward,
        "coupling": "state_action",
        "legal": after == stock + trades,
        "terminal_reward": lambda mu: stock[:, 0] * (2 - mu @ stock[:, 0] / n),
    }


def traffic_jam(rng, n, tastes):
    """A move fails more often the fuller its target is."""
    moves, stay = ring(n), np.eye(n)[:, None]
    goal = np.cos(2 * np.pi * np.arange(n) / n)[:, None]

    def transition(h, mu):
        success = 1 / (1 + n * (moves @ mu)[..., None] / 2)
        return success * moves + (1 - success) * stay

    return {"transition": transition, "reward": lambda h, mu: goal + tastes / 5 - n * mu[:, None] / 4}


def flocking(rng, n, tastes):
    """Attraction at a distance, and repulsion close up, in units of a thousand."""
    distances = np.abs(np.subtract.outer(np.arange(n), np.arange(n))) / n
    kernel = np.exp(-3 * distances) - 3 * np.exp(-20 * distances)
    return {"reward": lambda h, mu: 1e3 * (tastes / 10 + 3 * (kernel @ mu)[:, None])}


HELD_OUT = (storage_market, traffic_jam, flocking)


def weather_tree(n_states, horizon):
    """Congestion on a ring, with tastes that a shock changes at every step: 2^horizon - 1 nodes."""
    rng = np.random.default_rng(0)
    tastes, weather = rng.random((2, n_states, N_ACTIONS)), Shocks([1, 0], [[0.7, 0.3], [0.4, 0.6]])

    def reward(h, mu, z):
        return tastes[z] - n_states * mu[:, None]

    return MeanFieldModel(
        horizon, rng.dirichlet(np.ones(n_states)), N_ACTIONS, ring(n_states), reward, shocks=weather
    )
