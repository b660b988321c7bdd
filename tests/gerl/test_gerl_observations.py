"""Observations whose states are not round, well-separated clusters, and columns and rewards in any units."""

import numpy as np
import pytest

import mf_agents
import mf_envs


def accuracy(env, policy, h=0):
    """The share of fresh observations whose cell is mostly that of their own state."""
    game = env.unwrapped.model
    states = np.arange(3000) % game.n_latent
    cells = policy.decoder.decode(h, game.emit(h, states, np.random.default_rng(0)))
    confusion = np.zeros((cells.max() + 1, game.n_latent))
    np.add.at(confusion, (cells, states), 1)
    return confusion.max(axis=1).sum() / len(states)


def shells(h, states, rng):
    directions = rng.normal(size=(len(states), 3))
    points = directions / np.linalg.norm(directions, axis=1, keepdims=True) * (1.0 + states[:, None])
    return np.hstack([points + 0.05 * rng.normal(size=points.shape), rng.normal(size=(len(states), 3))])


def uneven_slabs(h, states, rng):
    edges = np.array([0, 0.1, 0.75, 1])
    across, along = rng.uniform(edges[states], edges[states + 1]), rng.random(len(states))
    return np.column_stack([across + along, across - along, rng.random(len(states))])


def speck(h, states, rng):
    """Bytes with the channels last: one red pixel, anywhere in the state's third of the image."""
    n = len(states)
    images = rng.integers(40, size=(n, 4, 9, 3), dtype=np.uint8)
    images[np.arange(n), rng.integers(4, size=n), 3 * states + rng.integers(3, size=n), 0] = 255
    return images


def pinwheel(h, states, rng):
    """Six blades, of which opposite ones are one state, and which curl with the radius."""
    radii = rng.uniform(0.7, 2, len(states))
    angles = np.pi * (states / 3 + rng.integers(2, size=len(states))) + radii
    return radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])


@pytest.mark.parametrize(
    ("options", "episodes"),
    [
        ({"emission": shells}, 4000),
        ({"emission": uneven_slabs}, 4000),
        ({"emission": pinwheel}, 4000),
        ({"emission": "nonlinear", "distractors": 8}, 4000),
        ({"emission": speck}, 4000),
        ({"distractors": 600}, 2000),
    ],
    ids=["shells", "slabs", "pinwheel", "signs", "speck", "wide"],
)
def test_observations_are_grouped_by_what_they_predict(options, episodes, game_env, learned):
    env = game_env(horizon=1, **options)
    result, gap = learned("gerl", env, episodes)
    assert accuracy(env, result.policy) > 0.97
    assert gap < 0.04
    assert result.status == "budget"


@pytest.mark.parametrize("decoder", ["auto", "conv"])
def test_a_sprite_that_jitters_in_changing_light(decoder, game_env):
    env = game_env("PursuitGame", horizon=2, rows=1, columns=2, jitter=2, light=1.0)
    policy = mf_agents.make("gerl", env, decoder=decoder).learn(1500).policy
    assert min(accuracy(env, policy, h) for h in range(2)) > 0.99


def test_steps_share_one_network(game_env):
    env = game_env(horizon=3, emission=pinwheel)
    policy = mf_agents.make("gerl", env, decoder="mlp").learn(1000).policy
    assert min(accuracy(env, policy, h) for h in range(3)) > 0.95
    assert len({id(step.network.encoder[-1]) for step in policy.decoder.steps}) < 3


def codes(h, states, rng):
    return np.eye(3)[states] + 0.1 * rng.normal(size=(len(states), 3))


def test_the_units_of_a_column_change_nothing(game_env, learned):
    def converted(h, states, rng):
        return np.column_stack(
            [codes(h, states, rng) * [1e-9, 1, 1e6] + [0, 1e9, 0], np.full(len(states), 1e7)]
        )

    plain, other = (learned("gerl", game_env(horizon=2, emission=e), 3000)[0] for e in (codes, converted))
    assert other.details["latent_states"] == [3, 3]
    assert other.details["values"] == pytest.approx(plain.details["values"])


def test_a_clock_and_a_heavy_tailed_sensor_are_ignored(game_env, learned):
    now = [1.7e9]

    def logged(h, states, rng):
        now[0] += len(states)
        extra = [now[0] + np.arange(len(states)), rng.standard_cauchy(len(states)) ** 3]
        return np.column_stack([codes(h, states, rng), *extra])

    env = game_env(horizon=2, emission=logged)
    result, gap = learned("gerl", env, 5000)
    assert min(accuracy(env, result.policy, h) for h in range(2)) > 0.999
    assert (gap < 0.06, result.status) == (True, "budget")


@pytest.mark.parametrize("states", [slice(None), 0], ids=["everywhere", "in one state"])
@pytest.mark.parametrize("penalty", [1e3, 1e13])
def test_a_dominated_actions_penalty_changes_nothing(penalty, states, game_env, learned):
    game = game_env(horizon=2).unwrapped.model
    rewards = game.rewards.copy()
    rewards[:, states, 0] += [-penalty, penalty]
    env = game_env("MarkovGame", model=mf_envs.BlockGame(game.transitions, rewards, game.initial))
    result, gap = learned("gerl", env, 5000)
    assert gap < 0.06
    assert result.details["delta"] < 1
    assert result.status == "budget"


def test_a_penalty_does_not_stop_exploration(game_env, learned):
    lock = game_env("LockGame", horizon=5, n_players=1).unwrapped.model
    transitions, rewards = (
        np.concatenate([t, t[:, :, :1]], axis=2) for t in (lock.transitions, lock.rewards)
    )
    rewards[:, :, -1] = -1e9
    env = game_env("MarkovGame", model=mf_envs.BlockGame(transitions, rewards, lock.initial))
    assert learned("gerl", env, 3000)[1] < 0.05
