"""The user's own modules and envs, checkpoints, and what is refused or reported."""

import copy

import numpy as np
import pytest
import torch

import mf_agents
import mf_envs
from mf_envs.policies import draw_actions

TINY_LITERAL = {"literal": True, "gradient_steps": 2}


def decodes_every_state(env, policy):
    states = np.arange(3000) % 3
    cells = policy.decoder.decode(0, env.unwrapped.model.emit(0, states, np.random.default_rng(0)))
    return len(set(cells)) == len(set(zip(cells, states, strict=True))) == 3


def test_the_users_module_is_trained_as_a_copy_and_saved_as_arrays(game_env, users_module, tmp_path):
    env, module = game_env(horizon=1), users_module
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    agent = mf_agents.make("gerl", env, decoder=module)
    policy = agent.learn(3000).policy
    assert decodes_every_state(env, policy)
    assert not np.array_equal(
        policy.decoder.steps[0].network.encoder[-1].weights["0.weight"], before["0.weight"]
    )
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert torch.equal(generator, torch.get_rng_state())
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match="pass it as decoder="):
        mf_agents.load(tmp_path / "agent", env)
    again = mf_agents.load(tmp_path / "agent", env, decoder=module)
    assert again.learn(2000).details == agent.learn(2000).details


def test_the_mlp_is_used_when_asked_for(game_env):
    env = game_env(horizon=1)
    policy = mf_agents.make("gerl", env, decoder="mlp", hidden=[16, 8]).learn(1000).policy
    assert [len(bias) for _, bias in policy.decoder.steps[0].network.encoder[-1].layers] == [16, 8]
    assert decodes_every_state(env, policy)


@pytest.mark.parametrize("payoffs", [np.zeros((2, 2)), np.array([[2.0, -1], [-1, 1]])])
@pytest.mark.parametrize("name", ["gerl", "gerl-mb"])
def test_a_matrix_game_with_a_constant_observation(name, payoffs, game_env):
    rewards = np.stack([payoffs, -payoffs], axis=-1).reshape(1, 1, 2, 2, 1, 2).repeat(2, axis=0)
    game = mf_envs.BlockGame(np.ones((2, 1, 2, 2, 1)), rewards, [1], noise=0)
    result = mf_agents.make(name, game_env("MarkovGame", model=game), n_latent=2).learn(1100)
    assert result.status == "budget"
    assert mf_envs.exploitability(game, result.policy) < 0.01


@pytest.mark.parametrize(
    ("name", "game", "episodes", "settings"),
    [
        ("gerl", "BlockGame", 601, {"gradient_steps": 3}),
        ("gerl-mb", "LowRankGame", 301, {"gradient_steps": 3}),
        ("gerl-factored", "FactoredGame", 301, {"gradient_steps": 3}),
        ("gerl", "BlockGame", 7, {**TINY_LITERAL, "rounds": 0}),
        ("gerl-mb", "BlockGame", 7, TINY_LITERAL),
        ("gerl-factored", "FactoredGame", 5, TINY_LITERAL),
    ],
)
def test_the_contract(name, game, episodes, settings, game_env):
    mf_agents.check_agent(name, game_env(game, horizon=2, n_players=2), episodes, **settings)


def test_a_finite_class_is_saved_with_its_agent(game_env):
    games = [game_env(horizon=2, instance=i).unwrapped.model for i in range(3)]
    mf_agents.check_agent("gerl-mb", game_env(horizon=2), 301, model_class=games)


@pytest.mark.parametrize("name", ["gerl", "gerl-mb", "gerl-factored"])
def test_a_policy_exists_after_any_number_of_episodes(name, game_env):
    env = game_env("FactoredGame", n_players=2, horizon=2)
    agent = mf_agents.make(name, env, gradient_steps=2)
    for more in (0, 1, 1, 1, 5, 50):
        assert np.isfinite(mf_envs.exploitability(env.unwrapped.model, agent.learn(more).policy, samples=8))


def test_results_do_not_depend_on_the_thread_count(game_env):
    threads, details = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            details.append(mf_agents.make("gerl", game_env("LowRankGame", horizon=1)).learn(3000).details)
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    assert details[0] == details[1]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gerl", {"concept": "nahs"}, "Did you mean 'nash'"),
        ("gerl", {"n_latent": 0}, "n_latent"),
        ("gerl", {"n_latent": 10**6}, "the limit is"),
        ("gerl", {"bonus": -1}, "bonus"),
        ("gerl", {"buffer_size": 10**9}, "Lower buffer_size"),
        ("gerl", {"device": "abacus"}, "device='abacus'"),
        ("gerl", {"decoder": "cnn"}, "decoder"),
        ("gerl", {"decoder": "conv"}, "needs images"),
        ("gerl", {"decoder": torch.nn.Identity()}, "must give n_latent = 3 logits"),
        ("gerl", {"decoder": torch.nn.Unflatten(1, (5, 5))}, "fails on a batch"),
        ("gerl", {"rounds": 3}, "only with literal=True"),
        ("gerl-mb", {"model_class": []}, "at least one game"),
        ("gerl-mb", {"model_class": ["game"]}, "block or low-rank games"),
        ("gerl-factored", {}, "declares neighbourhoods"),
    ],
)
def test_bad_settings_are_refused(name, settings, message, game_env):
    with pytest.raises(ValueError, match=message):
        mf_agents.make(name, game_env(), **settings)


def test_envs_that_do_not_fit_are_refused(game_env):
    with pytest.raises(ValueError, match="Values do not factor"):
        mf_agents.make("gerl-factored", game_env("FactoredGame", n_players=20))
    with pytest.raises(ValueError, match="where this env needs"):
        mf_agents.make("gerl-mb", game_env(), model_class=[game_env(horizon=2).unwrapped.model])


@pytest.mark.parametrize("observations", [np.zeros((4, 7)), np.zeros(8), np.full((1, 8), np.nan)])
def test_a_policy_refuses_bad_observations(observations, game_env):
    policy = mf_agents.make("gerl", game_env()).learn(20).policy
    with pytest.raises(ValueError, match="observations must"):
        policy.probabilities(0, observations)


@pytest.mark.parametrize("name", ["BlockGame", "LowRankGame"])
def test_actions_are_drawn_from_the_probabilities(name, game_env):
    env = game_env(name, horizon=1, n_actions=(2, 3))
    policy = mf_agents.make("gerl-mb", env, model_class=[env.unwrapped.model]).learn(500).policy
    seen = env.unwrapped.model.emit(0, np.arange(300) % 3, np.random.default_rng(0))
    expected = draw_actions(policy.probabilities(0, seen), np.random.default_rng(1))
    np.testing.assert_array_equal(policy.act(0, seen, np.random.default_rng(1)), expected)


@pytest.mark.parametrize("name", ["gerl", "gerl-mb", "gerl-factored"])
def test_the_printed_forms_default_to_table_2(name, game_env):
    settings = mf_agents.make(name, game_env("FactoredGame", n_players=2), literal=True).learner.settings
    assert (settings.bonus, settings.ridge, settings.gradient_steps, settings.batch_size) == (
        0.1,
        1,
        256,
        512,
    )
