import numpy as np
import pytest

from mf_envs import MeanFieldModel, Shocks

TIMELINES = {
    "chain": {"horizon": 4, "discount": 0.9},
    "tree": {"horizon": 3, "discount": 0.9, "shocks": Shocks([0.3, 0.7], [[0.5, 0.5], [0.0, 1.0]])},
    "stationary": {"horizon": None, "discount": 0.8},
}


def build_game(timeline, coupling="state", fixed_moves=False, local=False, masked=True, seed=0, n_states=5):
    """A smooth game in which the rewards, the moves and the terminal reward all feel the density."""
    rng, n_actions = np.random.default_rng(seed), 3
    size = n_states * (1 if coupling == "state" else n_actions)
    moves = rng.dirichlet(np.ones(n_states), (n_states, n_actions))
    swayed = rng.dirichlet(np.ones(n_states), (size, n_states, n_actions))
    tastes = rng.random((2, n_states, n_actions))
    payoffs = rng.normal(size=(n_states, n_actions, size)) * (not local)
    legal = (rng.random((n_states, n_actions)) > 0.2) | (np.arange(n_actions) == 1)

    def reward(h, mu, z=0):
        crowding = mu.reshape(n_states, -1).sum(axis=1, keepdims=True)
        return tastes[z] * (1 + h / 4) - 4 * crowding - crowding**2 + payoffs @ mu.ravel() / 2

    def transition(h, mu, z=0):
        return 0.7 * moves + 0.3 * np.tensordot(mu.ravel(), swayed, 1)

    settings = dict(TIMELINES[timeline], legal=legal if masked else None)
    if timeline != "stationary":
        settings["terminal_reward"] = lambda mu, z=0: -3 * mu * (1 + z)
    return MeanFieldModel(
        initial=rng.dirichlet(np.full(n_states, 5.0)),
        n_actions=n_actions,
        transition=moves if fixed_moves else transition,
        reward=reward,
        coupling=coupling,
        **settings,
    )


@pytest.fixture
def game():
    return build_game


@pytest.fixture(params=TIMELINES)
def timeline(request):
    return request.param


@pytest.fixture
def finish():
    """Run a generator that reports its calls, and give its result."""

    def run(calls):
        try:
            while True:
                next(calls)
        except StopIteration as stop:
            return stop.value

    return run
