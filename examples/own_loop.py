"""Your own training loop: the agent asks for episodes, and you play them however you like."""

import gymnasium as gym
import numpy as np

import mf_agents
import mf_envs

env = gym.make("mf/LowRank-v0", instance=3)


def play(request):
    """What `mf_agents.answer(env, request)` does, through `reset` and `step` alone."""
    rng = np.random.default_rng(request.seed)
    states = np.zeros((request.episodes, request.horizon + 1), dtype=int)
    actions = np.zeros((request.episodes, request.horizon), dtype=int)
    rewards = np.zeros((request.episodes, request.horizon))
    env.reset(seed=request.seed, options={"population": request.population})
    for episode in range(request.episodes):
        observation, _ = env.reset()
        states[episode, 0] = observation[1]
        for h in range(request.horizon):
            actions[episode, h] = request.policy.act(h, observation[None], rng)[0]
            observation, rewards[episode, h], *_ = env.step(actions[episode, h])
            states[episode, h + 1] = observation[1]
    return mf_agents.ProbeEpisodes(states, actions, rewards)


# Made from the spec, the agent never touches the env.
agent = mf_agents.make("omle", mf_agents.spec_of(env), seed=0, budget=5000, epsilon=0.02)
while (request := agent.ask()) is not None:
    agent.tell(play(request))

result = agent.result()
print(f"{result.status} after {result.episodes} episodes, with the certificate {result.certificate}")
print(f"exact exploitability: {mf_envs.exploitability(env.unwrapped.model, result.policy):.2g}")
