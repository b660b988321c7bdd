"""Short runs, scored exactly. The uniform policy's gap on the random games is about 0.2 a step."""

import numpy as np
import pytest

import mf_agents
import mf_envs
from mf_envs.markov_games.evaluation import returns

SHORT_LITERAL = {"literal": True, "triples": 400, "gradient_steps": 40}


@pytest.mark.parametrize("name", ["gerl", "gerl-mb"])
def test_a_zero_sum_block_game(name, game_env, learned):
    env = game_env()
    result, gap = learned(name, env, 20_000)
    details, earned = result.details, returns(env.unwrapped.model, result.policy)
    assert gap < 0.05
    assert (result.status, result.certificate, result.estimate) == ("budget", None, None)
    assert details["latent_states"] == [3, 3, 3]
    np.testing.assert_allclose(details["values"], earned, atol=0.05)
    spread = np.subtract(details["optimistic_values"], details["pessimistic_values"])
    assert 0 < spread.min() <= spread.max() < details["delta"] < result.history[0]["delta"]


@pytest.mark.parametrize("concept", ["nash", "cce", "ce"])
def test_three_players_with_unequal_action_counts(concept, game_env, learned):
    assert learned("gerl", game_env(horizon=2, n_actions=(2, 3, 2)), 10_000, concept=concept)[1] < 0.05


@pytest.mark.parametrize("name", ["gerl", "gerl-mb"])
def test_a_low_rank_game_gets_soft_features(name, game_env, learned):
    result, gap = learned(name, game_env("LowRankGame", horizon=1), 8000)
    assert gap < 0.03
    assert result.details["soft_steps"] == [0]


def test_a_lock_that_random_play_opens_once_in_a_million_episodes(game_env, learned):
    assert learned("gerl", game_env("LockGame", horizon=6, n_players=1), 2500)[1] < 0.05


def test_without_a_bonus_the_two_values_meet(game_env, learned):
    details = learned("gerl", game_env(horizon=1), 256, bonus=0)[0].details
    assert details["optimistic_values"] == pytest.approx(details["pessimistic_values"])


def test_counts_outlast_a_small_buffer(game_env):
    env = game_env(horizon=2)
    agent = mf_agents.make("gerl", env, buffer_size=512)
    policy, experience = agent.learn(200_000).policy, agent.learner.state.experience
    assert [len(buffer.keys) for buffer in experience.buffers] == [512, 512]
    assert min(tally.visits.sum() for tally in experience.counts) > 100_000
    assert mf_envs.exploitability(env.unwrapped.model, policy) < 0.015


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1000)])
def test_the_scale_of_rewards_does_not_matter(scale, shift, game_env, learned):
    game = game_env(horizon=2).unwrapped.model
    changed = mf_envs.BlockGame(game.transitions, scale * game.rewards + shift, game.initial)
    assert learned("gerl", game_env("MarkovGame", model=changed), 5000)[1] < 0.07 * scale


@pytest.mark.parametrize("options", [{"n_latent": 1}, {"n_actions": 1}, {"noise": 0}, {"n_players": 1}])
def test_degenerate_games(options, game_env, learned):
    result, gap = learned("gerl", game_env(horizon=2, **options), 3000)
    assert gap < 0.07
    assert result.status == "budget"


def test_spare_latent_states_stay_unused(game_env, learned):
    assert learned("gerl", game_env(horizon=1), 4000, n_latent=8)[0].details["latent_states"] == [3]


@pytest.mark.parametrize("name", ["BlockGame", "LowRankGame"])
def test_a_finite_class_is_searched_and_tested(name, game_env, learned):
    env = game_env(name, horizon=2, instance=3)
    games = [game_env(name, horizon=2, instance=i).unwrapped.model for i in range(6)]
    blurred = game_env(name, horizon=2, instance=3, noise=0.3).unwrapped.model
    result, gap = learned("gerl-mb", env, 8000, model_class=[blurred, *games])
    assert (result.status, result.details["model"], result.details["survivors"]) == ("budget", 4, 1)
    assert gap < 0.05
    assert learned("gerl-mb", env, 8000, model_class=games[:3])[0].status == "class_rejected"


def test_knowing_the_factors_saves_episodes(game_env, learned):
    env = game_env("FactoredGame", n_players=5, horizon=1)
    assert learned("gerl-factored", env, 700)[1] < 0.05 < 0.1 < learned("gerl", env, 700)[1]


@pytest.mark.parametrize(
    ("name", "game", "settings"),
    [
        ("gerl", "BlockGame", {"rounds": 1, "discriminator_width": 16}),
        ("gerl-mb", "BlockGame", {"concept": "ce"}),
        ("gerl-factored", "FactoredGame", {"concept": "cce"}),
    ],
)
def test_the_literal_forms_learn_and_return_the_least_delta(name, game, settings, game_env, learned):
    result, gap = learned(name, game_env(game, horizon=1, n_players=2), 3200, **SHORT_LITERAL, **settings)
    assert gap < 0.06
    assert result.iterations == 4
    assert result.details["delta"] == min(record["delta"] for record in result.history)
