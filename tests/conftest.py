import numpy as np
import pytest

from mf_envs import MeanFieldModel, masks


def build_random_model(
    seed, horizon=3, n_states=3, n_actions=2, coupling="state", scale=1.0, shift=0.0, order=None
):
    """A model whose dynamics and rewards both depend on the density. `order` relabels its states."""
    rng = np.random.default_rng(seed)
    size = n_states * (n_actions if coupling == "state_action" else 1)
    kernels = rng.dirichlet(np.full(n_states, 0.5), (horizon, size, n_states, n_actions))
    payoffs = rng.normal(size=(horizon, size, n_states, n_actions))
    initial = rng.dirichlet(np.ones(n_states))
    order = np.arange(n_states) if order is None else np.asarray(order)
    back = np.argsort(order)

    def transition(h, mu):
        return np.tensordot(mu[back].ravel(), kernels[h], 1)[order][:, :, order]

    def reward(h, mu):
        return scale * np.tensordot(mu[back].ravel(), payoffs[h], 1)[order] + shift

    return MeanFieldModel(horizon, initial[order], n_actions, transition, reward, coupling)


@pytest.fixture
def random_model():
    return build_random_model


@pytest.fixture
def random_policy():
    def build(model, seed=0):
        table = np.random.default_rng(seed).dirichlet(np.ones(model.n_actions), model.policy_shape[:2])
        return table if model.legal is None else masks.restricted(table, model.legal)

    return build


@pytest.fixture
def two_roads():
    """All start in state 0 and pick road 1 or 2; road 1 then costs its load, and road 2 costs 0.8.

    At equilibrium 0.8 take road 1 and all pay 0.8. At the optimum 0.4 do, and the mean cost is 0.64.
    """
    transition = np.zeros((3, 2, 3))
    transition[:, 0, 1] = transition[:, 1, 2] = 1

    def reward(h, mu):
        return -np.array([[0, 0], [mu[1], mu[1]], [0.8, 0.8]])

    return MeanFieldModel(2, [1, 0, 0], 2, transition, reward)
