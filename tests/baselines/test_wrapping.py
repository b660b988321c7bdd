"""A wrapped model's exact score must match what SB3's own `evaluate_policy` measures for the model."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import mf_envs
from mf_agents import to_sb3
from mf_agents.baselines.isolation import isolated
from mf_agents.baselines.wrapping import from_sb3
from mf_envs.markov_games.evaluation import returns

COPIES = 2000


def opinionated(algorithm, env, policy="MlpPolicy"):
    """A model whose large random weights make its actions depend on what it sees."""
    options = {"buffer_size": COPIES} if algorithm in (DQN, SAC) else {"n_steps": 64}
    with isolated(0):
        model = algorithm(policy, env, policy_kwargs={"net_arch": [16]}, **options)
        for weights in model.policy.parameters():
            torch.nn.init.normal_(weights, std=0.7)
    return model


def check_return(model, copies, exact, deterministic):
    copies.seed(0)
    with isolated(0):
        mean, spread = evaluate_policy(model, copies, 3 * COPIES, deterministic, warn=False)
    assert mean == pytest.approx(exact, abs=4 * spread / (3 * COPIES) ** 0.5 + 1e-5)


@pytest.mark.parametrize(
    ("algorithm", "deterministic", "options"),
    [
        (DQN, True, {}),
        (PPO, False, {}),
        (A2C, True, {}),
        (PPO, False, {"observe_population": True}),
        (PPO, True, {"mode": "control"}),
        (SAC, True, {"mode": "control"}),
    ],
)
def test_a_mean_field_model_scores_as_it_plays(algorithm, deterministic, options):
    env = gym.make_vec("mf/SIS-v0", num_envs=COPIES, horizon=4, **options)
    copies = to_sb3(env)
    model = opinionated(
        algorithm, copies, "MultiInputPolicy" if "observe_population" in options else "MlpPolicy"
    )
    policy = from_sb3(model, env, deterministic)
    if "mode" not in options:
        copies.env_method("set_population", policy)
    check_return(model, copies, mf_envs.value(env.unwrapped.model, policy), deterministic)


def test_a_model_that_sees_the_density_is_traced_along_its_own_flow():
    env = gym.make("mf/SIS-v0", horizon=4, observe_population=True)
    model = opinionated(PPO, env, "MultiInputPolicy")
    policy = from_sb3(model, env)
    seen = {"agent": np.array([3, 0]), "population": mf_envs.flow(env.unwrapped.model, policy)[3]}
    expected = model.policy.get_distribution(model.policy.obs_to_tensor(seen)[0]).distribution.probs
    np.testing.assert_allclose(policy.table[3, 0], expected.detach()[0], atol=1e-6)


@pytest.mark.parametrize(("algorithm", "normalised"), [(DQN, False), (PPO, False), (PPO, True)])
def test_one_seat_of_a_game_scores_as_it_plays(algorithm, normalised):
    env = gym.make_vec("mf/BlockGame-v0", num_envs=COPIES, player=1, n_actions=(2, 4))
    copies = to_sb3(env)
    if normalised:
        copies = VecNormalize(copies, training=False, norm_reward=False)
        copies.obs_rms.mean += 2
        copies.obs_rms.var *= 0.1
    model = opinionated(algorithm, copies)
    seats = [mf_envs.UniformPolicy((2,)), from_sb3(model, env)]
    check_return(model, copies, returns(env.unwrapped.model, seats, samples=1000)[1], algorithm is DQN)


def test_the_wrapped_policy_never_explores_or_changes_and_can_be_saved(tmp_path):
    env = gym.make("mf/BlockGame-v0")
    model = opinionated(DQN, env)
    model.exploration_rate = 1.0
    policy, observations = from_sb3(model, env), np.random.default_rng(0).normal(size=(50, 8))
    expected = np.eye(3)[model.predict(observations, deterministic=True)[0]]
    policy.save(tmp_path / "policy")
    for weights in model.policy.parameters():
        torch.nn.init.zeros_(weights)
    for each in (policy, mf_envs.load_policy(tmp_path / "policy", network=model.policy)):
        np.testing.assert_array_equal(each.probabilities(0, observations), expected)


def test_a_model_of_another_env_is_refused():
    model = opinionated(DQN, gym.make("mf/SIS-v0", horizon=4))
    with pytest.raises(ValueError, match="this env needs"):
        from_sb3(model, gym.make("mf/SIS-v0", horizon=5))
    with pytest.raises(TypeError, match="Stable-Baselines3 model"):
        from_sb3(model.policy, gym.make("mf/SIS-v0", horizon=4))
