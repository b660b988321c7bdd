"""Stationary games whose moves are blocked by the crowd, so that it mixes slowly."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import sparse

import mf_agents
import mf_envs
from mf_envs.mean_field.stationary.settling import Population, settle_near

SIZE = 30
CELLS = np.arange(SIZE)
AIMS = (CELLS[:, None] + [-1, 0, 1]) % SIZE


def blocked(h, mu):
    passes = 0.9 / (1 + SIZE * mu[AIMS, None] / 4)
    return passes * np.eye(SIZE)[AIMS] + (1 - passes) * np.eye(SIZE)[:, None]


def rows_of(transition):
    model = mf_envs.MeanFieldModel(None, np.eye(SIZE)[0], 3, transition, np.zeros((SIZE, 3)), discount=0.9)
    return lambda density: model.transitions.at(0, density.copy())


def test_a_density_is_found_where_agents_hardly_ever_move():
    """Steps left and right are equally likely, so detailed balance gives the density."""
    rates = 10 ** np.random.default_rng(0).uniform(-9, -1, SIZE)
    rule = np.column_stack([rates, 1 - 2 * rates, rates])
    density = settle_near(rows_of(blocked), rule, np.full(SIZE, 1 / SIZE))
    leaving = rates * density * (1 + SIZE * density / 4)
    assert leaving / leaving.mean() == pytest.approx(np.ones(SIZE), rel=1e-5)


@pytest.mark.parametrize("form", [np.asarray, lambda moves: sparse.csr_array(moves.reshape(-1, SIZE))])
def test_the_jacobian_predicts_a_steps_change(form):
    rng = np.random.default_rng(0)
    rule, (density, other) = rng.dirichlet(np.ones(3), SIZE), rng.dirichlet(np.ones(SIZE), 2)
    _, slopes = Population(rows_of(lambda h, mu: form(blocked(h, mu))), rule).linearised(density)
    shift = 1e-5 * (other - density)
    after, before = (
        np.einsum("s,sa,sat->t", mu, rule, blocked(0, mu)) - mu for mu in (density + shift, density)
    )
    assert slopes @ shift == pytest.approx(after - before, abs=1e-10)


@pytest.mark.parametrize("name", ["q-fp", "dqn-fp"])
def test_fictitious_play_learns_among_cells_that_fill_up(name):
    env = gym.make("mf/KineticCongestion-v0")
    policy, model = mf_agents.make(name, env).learn(40).policy, env.unwrapped.model
    assert mf_envs.exploitability(model, policy) < mf_envs.exploitability(model, None)
