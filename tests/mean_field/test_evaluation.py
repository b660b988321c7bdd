import itertools
import pickle

import numpy as np
import pytest
from scipy import sparse

import mf_envs
from mf_envs import MeanFieldModel, TabularPolicy
from mf_envs.numerics import sampling

COUPLINGS = ["state", "state_action"]
SIZES = [(3, 3, 2), (1, 3, 2), (3, 1, 2), (3, 3, 1), (1, 1, 1), (5, 4, 3)]


def return_by_paths(model, policy, population):
    """The mean return as a sum over every path, with a flow of its own."""
    state_density, seen = model.initial, []
    for h in range(model.horizon):
        joint = state_density[:, None] * population[h]
        seen.append(state_density if model.coupling == "state" else joint)
        state_density = np.einsum("sa,sat->t", joint, model.transition(h, seen[-1]))
    transitions = [model.transition(h, mu) for h, mu in enumerate(seen)]
    rewards = [model.reward(h, mu) for h, mu in enumerate(seen)]
    cells = list(itertools.product(range(model.n_states), range(model.n_actions)))
    total = 0.0
    for path in itertools.product(cells, repeat=model.horizon):
        chance = model.initial[path[0][0]] * np.prod([policy[h][cell] for h, cell in enumerate(path)])
        chance *= np.prod([transitions[h][path[h]][path[h + 1][0]] for h in range(model.horizon - 1)])
        total += chance * sum(rewards[h][cell] for h, cell in enumerate(path))
    return total


def test_hand_worked_values(two_roads):
    uniform = TabularPolicy.uniform(2, 3, 2)
    np.testing.assert_allclose(mf_envs.flow(two_roads, uniform), [[1, 0, 0], [0, 0.5, 0.5]])
    assert mf_envs.value(two_roads, uniform) == pytest.approx(-0.65)
    response = mf_envs.best_response(two_roads, uniform)
    assert response.table[0, 0].tolist() == [1, 0]
    assert mf_envs.value(two_roads, response, population=uniform) == pytest.approx(-0.5)
    assert mf_envs.exploitability(two_roads, uniform) == pytest.approx(0.15)


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_exploitability_matches_brute_force(random_model, random_policy, coupling):
    model = random_model(1, horizon=3, n_states=2, coupling=coupling)
    policy = random_policy(model)
    pure = [np.eye(2)[np.reshape(choice, (3, 2))] for choice in itertools.product(range(2), repeat=6)]
    best = max(return_by_paths(model, deviation, policy) for deviation in pure)
    own = return_by_paths(model, policy, policy)
    assert mf_envs.value(model, policy) == pytest.approx(own, abs=1e-12)
    assert mf_envs.exploitability(model, policy) == pytest.approx(best - own, abs=1e-12)
    assert mf_envs.value(model, mf_envs.best_response(model, policy), policy) == pytest.approx(
        best, abs=1e-12
    )


@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize(("seed", "sizes"), list(enumerate(SIZES)))
def test_invariances(random_model, random_policy, coupling, seed, sizes):
    model = random_model(seed, *sizes, coupling)
    policy = random_policy(model, seed)
    gap = mf_envs.exploitability(model, policy)
    assert gap > 0 if model.n_actions > 1 else gap == 0
    np.testing.assert_allclose(mf_envs.flow(model, policy).sum(axis=1), 1, atol=1e-13)

    order = np.random.default_rng(seed).permutation(model.n_states)
    relabelled = random_model(seed, *sizes, coupling, order=order)
    assert mf_envs.exploitability(relabelled, policy[:, order]) == pytest.approx(gap, abs=1e-12)
    shifted = random_model(seed, *sizes, coupling, shift=1e3)
    assert mf_envs.exploitability(shifted, policy) == pytest.approx(gap, abs=1e-9)
    for scale in (1e-8, 1e8):
        scaled = random_model(seed, *sizes, coupling, scale=scale)
        assert mf_envs.exploitability(scaled, policy) / scale == pytest.approx(gap, abs=1e-12)


def transition_forms(dense, successors, chances):
    """One by-step transition in every form that a model takes, as keyword arguments."""
    matrices = [sparse.csr_array(step.reshape(-1, step.shape[-1])) for step in dense]
    frozen = dense.copy()
    frozen.flags.writeable = False
    return [
        {"transition": dense.tolist()},
        {"transition": frozen},
        {"transition": np.asfortranarray(dense)},
        {"transition": np.repeat(dense, 2, axis=-1)[..., ::2]},
        {"transition": matrices},
        {"transition": [sparse.coo_matrix(matrix) for matrix in matrices]},
        {"transition": lambda h, mu: dense[h]},
        {"transition": lambda h, mu: dense[h].tolist()},
        {"transition": lambda h, mu: matrices[h]},
        {"transition": lambda h, mu: matrices[h] if h % 2 else dense[h]},
        {"transition": chances, "successors": successors},
        {"transition": lambda h, mu: chances[h], "successors": successors},
    ]


@pytest.mark.parametrize("n_states", [3, 20])
def test_every_form_of_transition_agrees(random_policy, n_states):
    rng = np.random.default_rng(n_states)
    successors = rng.integers(n_states, size=(n_states, 2, 3))
    chances = rng.dirichlet(np.ones(3), (4, n_states, 2))
    chances[1] = [0, 1, 0]
    dense = np.einsum("hsak,sakt->hsat", chances, np.eye(n_states)[successors])
    initial, rewards = np.eye(n_states)[0], rng.normal(size=(4, n_states, 2))
    reference = MeanFieldModel(4, initial, 2, dense, rewards)
    policy = random_policy(reference)
    expected = [initial]
    for h in range(3):
        expected.append(np.einsum("s,sa,sat->t", expected[-1], policy[h], dense[h]))
    for form in transition_forms(dense, successors, chances):
        model = MeanFieldModel(4, initial, 2, reward=rewards, **form)
        np.testing.assert_allclose(mf_envs.flow(model, policy), expected, atol=1e-14)
        np.testing.assert_allclose(model.transition(1, initial), dense[1], atol=1e-14)
        np.testing.assert_allclose(model.next_states(2, 1, 1, initial), dense[2, 1, 1], atol=1e-14)
        assert mf_envs.exploitability(model, policy) == pytest.approx(
            mf_envs.exploitability(reference, policy)
        )


def test_float32_conserves_mass():
    rng = np.random.default_rng(0)
    transition = rng.dirichlet(np.ones(50), (50, 3)).astype(np.float32)
    policy = rng.dirichlet(np.ones(3), (200, 50)).astype(np.float32)
    for source in (transition, lambda h, mu: transition):
        model = MeanFieldModel(200, transition[0, 0], 3, source, np.ones((50, 3), np.float32))
        np.testing.assert_allclose(mf_envs.flow(model, policy).sum(axis=1), 1, atol=1e-12)


def test_functions_may_reuse_buffers_and_spoil_their_argument(random_model, random_policy):
    clean = random_model(0)
    chances, rewards = np.empty((3, 2, 3)), np.empty((3, 2))

    def careless(function, buffer):
        def call(h, mu):
            buffer[:] = function(h, mu)
            mu[:] = 7
            return buffer

        return call

    model = MeanFieldModel(
        3, clean.initial, 2, careless(clean.transition, chances), careless(clean.reward, rewards)
    )
    policy = random_policy(clean)
    assert mf_envs.exploitability(model, policy) == pytest.approx(mf_envs.exploitability(clean, policy))


def test_a_batched_reward_equals_the_plain_one(two_roads, random_policy):
    def rewards(steps, densities):
        return np.array([two_roads.reward(h, mu) for h, mu in zip(steps, densities, strict=True)])

    batched = MeanFieldModel(2, [1, 0, 0], 2, two_roads.transition, mf_envs.Batched(rewards))
    policy = random_policy(two_roads)
    assert mf_envs.value(batched, policy) == mf_envs.value(two_roads, policy)


def test_exploitability_by_type():
    stay = np.eye(2)[:, None].repeat(2, axis=1)
    model = MeanFieldModel(1, [0.25, 0.75], 2, stay, [[0, 2], [0, 6]], types=[0, 1])
    np.testing.assert_allclose(mf_envs.exploitability_by_type(model, np.full((1, 2, 2), 0.5)), [1, 3])
    mixing = MeanFieldModel(2, [0.25, 0.75], 2, stay[::-1], [[0, 2], [0, 6]], types=[0, 1])
    with pytest.raises(ValueError, match="enter or leave"):
        mf_envs.exploitability_by_type(mixing, np.full((2, 2, 2), 0.5))


def test_a_model_is_immutable_and_picklable(random_model, random_policy):
    transition = np.full((2, 1, 2), 0.5)
    model = MeanFieldModel(2, [1, 0], 1, transition, [[0], [1]])
    transition[:] = [1, 0]
    assert mf_envs.value(model, np.ones((2, 2, 1))) == 0.5
    with pytest.raises(AttributeError, match="immutable"):
        model.horizon = 3
    closures = random_model(0)
    assert pickle.loads(pickle.dumps(closures)).fingerprint() == closures.fingerprint()
    assert closures.fingerprint() != random_model(1).fingerprint()


def test_every_way_to_draw_inverts_the_distribution_function():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(70), 5) * (rng.random((5, 70)) < 0.5)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    sums, rows, uniforms = probabilities.cumsum(axis=1), rng.integers(5, size=3000), rng.random(3000)
    expected = [
        np.searchsorted(sums[row], uniform, side="right") for row, uniform in zip(rows, uniforms, strict=True)
    ]
    scanned = sampling.draw_successors(
        np.arange(6) * 70, sampling.DENSE, probabilities.ravel(), rows, uniforms
    )
    guided = sampling.draw_guided(sums, sampling.guides_of(sums), rows, uniforms)
    assert (
        scanned.tolist() == guided.tolist() == sampling.draw_rows(sums, rows, uniforms).tolist() == expected
    )
