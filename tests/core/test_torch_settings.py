import gymnasium as gym
import numpy as np
import pytest
import torch

import mf_agents


@pytest.mark.parametrize(
    ("name", "env_id"),
    [
        ("gerl", "mf/BlockGame-v0"),
        ("gerl-mb", "mf/BlockGame-v0"),
        ("gerl-factored", "mf/FactoredGame-v0"),
        ("dqn-fp", "mf/BlockGame-v0"),
        ("ppo-fp", "mf/BlockGame-v0"),
    ],
)
def test_torchs_default_dtype_changes_no_result(name, env_id, tmp_path):
    env = gym.make(env_id, horizon=2, reward_noise="bernoulli")
    observations = gym.make_vec(env_id, 20, horizon=2).reset(seed=0)[0]

    def learned():
        agent = mf_agents.make(name, env)
        agent.learn(1000)
        agent.save(tmp_path / "agent")
        return mf_agents.load(tmp_path / "agent", env).learn(1500).policy.probabilities(0, observations)

    expected = learned()
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_array_equal(learned(), expected)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
