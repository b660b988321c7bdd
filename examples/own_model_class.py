"""Learn an equilibrium with a model class of your own, and see a class without the truth rejected."""

import gymnasium as gym
import numpy as np

import mf_agents
import mf_envs


def commute(jam):
    """State 1 is work. Action 0 gets there by road, less surely the more stay behind; action 1 by bus."""

    def transition(h, mu):
        by_road = 0.95 - jam * mu[0]
        return np.tile([[1 - by_road, by_road], [0.4, 0.6]], (2, 1, 1))

    return mf_envs.MeanFieldModel(4, [1, 0], 2, transition, reward=[[0, 0], [1, 1]])


truth = commute(0.5)
env = gym.make("mf/MeanField-v0", model=truth)
classes = {
    "nine candidates": mf_envs.FiniteClass([commute(k / 10) for k in range(1, 10)]),
    "any jam up to 0.9": mf_envs.ParametricClass(lambda theta: commute(theta[0]), [0], [0.9]),
    "no class at all": None,
    "two wrong candidates": mf_envs.FiniteClass([commute(0.1), commute(0.2)]),
}
for label, model_class in classes.items():
    result = mf_agents.make("omle", env, model_class=model_class, epsilon=0.02).learn(episodes=10_000)
    gap = mf_envs.exploitability(truth, result.policy)
    print(f"{label}: {result.status} after {result.episodes} episodes, with a true gap of {gap:.3f}")
