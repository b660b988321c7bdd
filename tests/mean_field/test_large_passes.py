"""Passes that are large enough to be shared between threads."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numba
import numpy as np
import pytest
import scipy.sparse

import mf_envs
from mf_envs.multicore import Threaded


@pytest.fixture(scope="module")
def game():
    model = gym.make("mf/CrowdModelling2D-v0", size=70, horizon=3).unwrapped.model
    return model, np.random.default_rng(0).dirichlet(np.ones(5), model.policy_shape[:2])


def test_a_large_pass_matches_sparse_products_on_any_number_of_threads(game):
    model, policy = game
    starts, successors, probabilities = model.rows(0, model.initial)
    moves = scipy.sparse.csr_array((probabilities, successors, starts))
    flow = [model.initial]
    for rule in policy[:-1]:
        flow.append((flow[-1][:, None] * rule).ravel() @ moves)
    best = own = np.zeros(model.n_states)
    for h in (2, 1, 0):
        best_q, own_q = (model.reward(h, flow[h]) + (moves @ values).reshape(-1, 5) for values in (best, own))
        best, own = best_q.max(axis=1), (policy[h] * own_q).sum(axis=1)
    most, gaps = numba.get_num_threads(), set()
    for threads in (1, most):
        numba.set_num_threads(threads)
        gaps |= {mf_envs.exploitability(model, policy) for _ in range(3)}
    assert list(gaps) == pytest.approx([model.initial @ (best - own)], abs=1e-12)
    assert np.allclose(mf_envs.flow(model, policy), flow, rtol=1e-12, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_score(game):
    gap = mf_envs.exploitability(*game)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(mf_envs.exploitability, game).get(60) == pytest.approx(gap)


def test_a_second_python_thread_takes_the_serial_kernel(monkeypatch):
    kernel, taken = Threaded(lambda: None), []

    def parallel():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(kernel.for_size(10**6)).result()
        taken.append("parallel")

    monkeypatch.setattr(kernel, "_parallel", parallel)
    monkeypatch.setattr(kernel, "_serial", lambda: taken.append("serial"))
    kernel.for_size(10**6)()
    assert taken == ["serial", "parallel"]
