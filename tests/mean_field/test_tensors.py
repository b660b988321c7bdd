"""Models with `device=`, and the torch pass against the Numba one."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import sparse

import mf_envs
from mf_envs import Batched, MeanFieldModel, Scheduled, Separable, Shocks
from mf_envs.mean_field.evaluation.tensors import TensorPass

H, S, A, K = 3, 7, 3, 2
TRANSITIONS = ["dense", "by step", "ragged", "scheduled", "successors", "function", "narrow", "pairs"]
REWARDS = ["table", "function", "batched", "separable"]


def game(device, transition, reward, coupling="state", masked=False, shocked=True, scale=1.0):
    """One random game, in NumPy or in torch. `scale` multiplies a table and enters the functions."""
    rng = np.random.default_rng(0)
    own = np.asarray if device is None else torch.as_tensor
    dense, narrow = rng.dirichlet(np.ones(S), (H, S, A)), rng.dirichlet(np.ones(K), (H, S, A))
    successors, costs = rng.integers(S, size=(H, S, A, K)), own(rng.normal(size=(H, S, A)))
    ragged = np.where(dense == dense.max(-1, keepdims=True), 1.0, 0)
    ragged[:, 0, 0], ragged[1, 2, 1] = dense[:, 0, 0], dense[1, 2, 1]
    legal = (rng.random((H, S, A)) < 0.7) | (np.arange(A) == 1)

    def by_state(mu):
        return mu if coupling == "state" else mu[..., 0] + 2 * mu[..., 1]

    def mixed(tables):
        return lambda h, mu, z=0: tables[h] + by_state(mu)[0] / 3 * scale * (tables[z] - tables[h])

    def pairs(h, mu, z=0):
        columns, shares = own(successors)[z], mixed(own(narrow))(h, mu, z)
        starts = np.arange(S * A + 1) * K
        return (
            (columns, shares)
            if device
            else sparse.csr_array((shares.ravel(), columns.ravel(), starts), (S * A, S))
        )

    transitions = {
        "dense": own(dense[0]),
        "by step": own(dense),
        "ragged": [sparse.csr_array(table.reshape(-1, S)) for table in ragged],
        "scheduled": Scheduled(list(own(dense)), [[0, 2]] if shocked else [1, 0, 1]),
        "successors": own(narrow[0]),
        "function": mixed(own(dense)),
        "narrow": mixed(own(narrow)),
        "pairs": pairs,
    }
    rewards = {
        "table": scale * costs,
        "function": lambda h, mu, z=0: costs[z] - scale * (h + 1) * by_state(mu)[:, None],
        "batched": Batched(lambda h, mu, z=0: costs[h] * costs[z] - scale * by_state(mu)[..., None]),
        "separable": Separable(
            Scheduled(scale * costs, [[1, 2]] if shocked else [2, 0, 0]), lambda h, mu, z=0: -by_state(mu)
        ),
    }
    return MeanFieldModel(
        H,
        own(rng.dirichlet(np.ones(S))),
        A,
        transitions[transition],
        rewards[reward],
        coupling,
        own(legal) if masked else None,
        (lambda mu, z=0: -(1 + z) * mu) if masked else scale * costs[0, :, 0],
        0.9,
        Shocks([0.4, 0.6], [[0.7, 0.3], [0.2, 0.8]]) if shocked else None,
        successors=own(successors[0]) if transition in ("successors", "narrow") else None,
        device=device,
    )


def random_table(model):
    weights = np.random.default_rng(1).random(model.policy_shape) * model.table(None)
    return weights / weights.sum(axis=-1, keepdims=True)


def optimal_q(model, table):
    engine = TensorPass(model)
    sweep = engine.forward(torch.as_tensor(table))
    return sweep, engine.backward(sweep, lambda nodes, q: q.amax(dim=2))


@pytest.mark.parametrize("transition", TRANSITIONS)
@pytest.mark.parametrize("reward", REWARDS)
def test_both_passes_agree_on_both_forms_of_a_model(transition, reward):
    rng = np.random.default_rng([TRANSITIONS.index(transition), REWARDS.index(reward)])
    form = transition, reward, rng.choice(["state", "state_action"]), rng.random() < 0.5, rng.random() < 0.7
    plain, tensors = game(None, *form), game("cpu", *form)
    table = random_table(plain)
    crowd = plain.crowd(table)
    assert mf_envs.exploitability(tensors, table) == pytest.approx(crowd.exploitability(), rel=1e-12)
    for model in (plain, tensors):
        sweep, q = optimal_q(model, table)
        np.testing.assert_allclose(sweep.flow, crowd.flow, atol=1e-14)
        np.testing.assert_allclose(q, crowd.q_values(), atol=1e-13)


@pytest.mark.parametrize("reward", REWARDS)
def test_gradients_reach_tensor_arguments_and_what_functions_read(reward):
    def total(scale):
        model = game("cpu", "function", reward, scale=scale)
        return optimal_q(model, random_table(model))[1].sum()

    scale = torch.tensor(0.8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(total, scale)
    assert torch.autograd.gradgradcheck(total, scale)


def test_a_tensor_model_is_sampled_and_pickled_like_any_other():
    plain, tensors = (game(device, "pairs", "function", masked=True) for device in (None, "cpu"))
    returns = []
    for model in (plain, pickle.loads(pickle.dumps(tensors))):
        env = gym.make("mf/MeanField-v0", model=model)
        env.reset(seed=0)
        returns.append([env.step(1)[1] for _ in range(H)])
    np.testing.assert_allclose(*returns)


def paying(reward, **options):
    return MeanFieldModel(2, [0.5, 0.5], 2, np.full((2, 2, 2), 0.5), reward, **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("reward", "error", "words"),
    [
        (
            lambda h, mu: torch.ones(2, 2) * (1 if mu[0] > 0.3 else 2),
            ValueError,
            "vmap cannot batch the reward",
        ),
        (lambda h, mu: torch.ones(2, 2) * mu[0].item(), ValueError, "vmap cannot batch the reward"),
        (lambda h, mu: torch.ones(3) @ mu, RuntimeError, "size"),
        (lambda h, mu: np.ones((2, 2)), TypeError, "must return a dense, real tensor, got ndarray"),
        (lambda h, mu: mu, ValueError, r"must have shape \(2, 2\), got \(2,\)"),
        (lambda h, mu: torch.ones(2, 2) * (-mu).log(), ValueError, "must be finite"),
        (lambda h, mu: torch.ones(2, 2, device="meta"), ValueError, "is on the device meta"),
        (torch.ones(2, 2, device="meta"), ValueError, "reward is on the device meta"),
    ],
)
def test_a_fault_in_a_tensor_model_is_named(reward, error, words):
    with pytest.raises(error, match=words):
        mf_envs.exploitability(paying(reward), None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(ValueError, match="no GPU"):
        paying(np.ones((2, 2)), device="cuda")


def test_scores_follow_a_trained_table_inside_a_schedule():
    table = torch.zeros(1, 1, dtype=torch.float64, requires_grad=True)
    reward = mf_envs.Scheduled([table], [0, 0])
    model = mf_envs.MeanFieldModel(2, [1], 1, np.ones((1, 1, 1)), reward, device="cpu")
    with torch.no_grad():
        table += 3
    assert mf_envs.value(model, None) == 6
