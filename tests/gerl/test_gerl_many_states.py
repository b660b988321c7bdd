"""Finding dozens of states of very unequal frequency, behind jitter and changing light."""

import numpy as np
import pytest

import mf_agents
import mf_envs
from mf_agents.markov_games.representation import regression
from mf_agents.markov_games.representation.agglomeration import agglomerations
from mf_agents.markov_games.representation.columns import standardised
from mf_agents.markov_games.representation.linear_algebra import one_hot, whitened
from mf_agents.markov_games.settings import GerlSettings
from mf_envs.markov_games.catalogue.soccer import SoccerImages


def purity(cells, states):
    """The share of the samples whose cell is mostly that of their own state."""
    confusion = np.zeros((cells.max() + 1, states.max() + 1))
    np.add.at(confusion, (cells, states), 1)
    return confusion.max(axis=1).sum() / len(states)


@pytest.mark.parametrize("gains", [(1, 1), (0.4, 1.6)])
def test_clusters_of_2_to_300_points_are_all_found(gains):
    rng = np.random.default_rng(0)
    states = rng.permutation(np.repeat(np.arange(30), np.geomspace(2, 300, 30).astype(int)))
    points = rng.normal(size=(30, 12))[states] * rng.uniform(*gains, (len(states), 1))
    points = (points + 0.08 * rng.normal(size=points.shape)).astype(np.float32)
    found = agglomerations(points, np.eye(12, dtype=np.float32), 30, GerlSettings(), rng)
    assert any(purity(one.labels, states) == 1 and purity(states, one.labels) > 0.98 for one in found)


def test_soccer_in_shifted_photographs(game_env):
    draw = SoccerImages(2, 2, 3, 0)

    def photograph(h, states, rng):
        images = draw(h, states, rng)
        for axis in (2, 3):
            shifted = rng.random(len(states)) < 0.5
            images[shifted] = np.roll(images[shifted], 1, axis)
        return images * rng.uniform(0.5, 1.5, (len(states), 1, 1, 1)) + 0.2 * rng.normal(size=images.shape)

    env = game_env("Soccer", rows=2, columns=2, horizon=4, emission=photograph)
    result = mf_agents.make("gerl", env, decoder="linear").learn(1600)
    states = np.arange(2500) % 25
    cells = result.policy.decoder.decode(2, photograph(2, states, np.random.default_rng(0)))
    assert purity(cells, states) > 0.98
    assert purity(states, cells) > 0.9


def test_labels_are_judged_as_their_one_hot_features_are():
    rng = np.random.default_rng(1)
    states, actions = rng.integers(4, size=(2, 800))
    inputs = (np.eye(4)[states] + 0.1 * rng.normal(size=(800, 4))).astype(np.float32)
    rewards = (states * actions + rng.normal(size=800))[:, None]
    samples = regression.samples_of(inputs, actions, rewards, [inputs], rng.random(800) < 0.3, rng)
    labels, probes = states // 2, regression.probes_of(samples, rng)
    errors, misfits = (
        [judge(samples, features, *more) for features in (labels, one_hot(labels, 2))]
        for judge, more in ((regression.held_out_errors, ()), (regression.misfit, (probes,)))
    )
    np.testing.assert_allclose(*errors, rtol=1e-4)
    np.testing.assert_allclose(*misfits, rtol=1e-4)


def test_a_rare_state_gives_the_data_no_further_dimension():
    rng = np.random.default_rng(2)
    codes = rng.normal(size=(2000, 3))
    codes[:5] += 6
    assert whitened(standardised(codes @ rng.normal(size=(3, 20))), rng).shape == (2000, 3)


def test_a_clock_beside_noisy_columns_keeps_no_steps_apart(game_env):
    def emit(h, states, rng):
        noisy = np.eye(3)[states] + 0.1 * rng.normal(size=(len(states), 3))
        return np.column_stack([noisy, np.full(len(states), 60.0 * h)])

    tables = game_env(horizon=1).unwrapped.model
    game = mf_envs.BlockGame(
        tables.transitions[0], tables.rewards[0], tables.initial, horizon=3, emission=emit
    )
    result = mf_agents.make("gerl", game_env("MarkovGame", model=game)).learn(1000)
    assert result.details["pooled_steps"] == [[0, 1, 2]]
    assert result.details["latent_states"] == [3, 3, 3]
