"""Train a Stable-Baselines3 DQN in a fixed crowd, and score it exactly against the best response."""

import gymnasium as gym
from stable_baselines3 import DQN

import mf_agents
import mf_envs

env = gym.make("mf/SIS-v0", horizon=5)
model = env.unwrapped.model
crowd = mf_envs.TabularPolicy.uniform(*model.policy_shape)
env.unwrapped.set_population(crowd)

dqn = DQN(
    "MlpPolicy",
    env,
    gamma=1,  # the scores are undiscounted
    learning_rate=lambda left: 0.01 * left,
    batch_size=128,
    train_freq=10,
    target_update_interval=100,
    exploration_fraction=1,
    exploration_final_eps=0.3,
    seed=0,
).learn(5000)

policies = {
    "uniform": crowd,
    "DQN": mf_agents.from_sb3(dqn, env),
    "best response": mf_envs.best_response(model, crowd),
}
for name, policy in policies.items():
    print(f"{name:>13}: {mf_envs.value(model, policy, population=crowd):.4f}")
