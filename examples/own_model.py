"""A model of your own: commuters choose between a fast road that jams and a slow one that does not."""

import gymnasium as gym
import numpy as np

import mf_agents
import mf_envs

HOME, HIGHWAY, BACK_ROAD = range(3)

transition = np.zeros((3, 2, 3))  # state, action, next state
transition[HOME, 0, HIGHWAY] = transition[HOME, 1, BACK_ROAD] = 1
transition[[HIGHWAY, BACK_ROAD], :, HOME] = 1


def reward(h, mu):
    minutes = np.array([0, 10 + 40 * mu[HIGHWAY], 40])
    return -np.repeat(minutes[:, None], 2, axis=1)


model = mf_envs.MeanFieldModel(
    horizon=2, initial=[1, 0, 0], n_actions=2, transition=transition, reward=reward
)

for objective in ("nash", "social"):
    result = mf_agents.solve(model, objective=objective)
    share, minutes = result.policy.table[0, HOME, 0], -mf_envs.value(model, result.policy)
    print(f"{objective}: {share:.1%} take the highway, and the mean trip is {minutes:.1f} minutes")

# The same model as an environment: one commuter among the crowd.
env = gym.make("mf/MeanField-v0", model=model)
env.reset(seed=0, options={"population": result.policy})
env.step(0)
print(f"in the planned crowd, the highway takes {-env.step(0)[1]:.1f} minutes")
