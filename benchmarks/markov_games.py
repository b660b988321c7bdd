"""How fast Markov games are played and scored, and what the reference policies reach on them."""

import functools

import gymnasium as gym
import numpy as np

import mf_agents
import mf_envs
from benchmarks.harness import cpu_seconds, show

GAMES = {
    "block, H=3": ("mf/BlockGame-v0", {}),
    "block, H=10": ("mf/BlockGame-v0", {"horizon": 10}),
    "low-rank, H=3": ("mf/LowRankGame-v0", {}),
    "factored, 6 players": ("mf/FactoredGame-v0", {"n_players": 6}),
    "one-player lock, H=100": ("mf/LockGame-v0", {"horizon": 100, "n_players": 1}),
}
BUDGETS = (10**4, 10**5, 10**6)
INSTANCES = 20


def speeds():
    for name, (env_id, settings) in GAMES.items():
        env = gym.make(env_id, **settings)
        request = mf_agents.make("latent-oracle", env).ask()
        playing = cpu_seconds(functools.partial(mf_agents.answer, env, request))
        scoring = cpu_seconds(functools.partial(mf_envs.exploitability, env.model, request.policy))
        yield name, f"{request.episodes / playing:,.0f}", round(1e3 * scoring)


def reference_gaps():
    for name, (env_id, settings) in list(GAMES.items())[:3]:
        gaps = []
        for instance in range(INSTANCES):
            env = gym.make(env_id, instance=instance, **settings)
            policies = [mf_agents.make(agent, env).learn().policy for agent in ("uniform", "myopic")]
            oracle = mf_agents.make("latent-oracle", env, seed=instance)
            policies += [oracle.learn(budget - oracle.episodes).policy for budget in BUDGETS]
            gaps.append([mf_envs.exploitability(env.model, policy) for policy in policies])
        yield name, *np.mean(gaps, axis=0).tolist()


def main():
    show("Uniform play", ["game", "episodes a second", "ms for one exploitability"], speeds())
    header = ["game", "uniform", "myopic", *(f"oracle, {budget:,} episodes" for budget in BUDGETS)]
    show(f"Mean Nash exploitability over {INSTANCES} instances", header, reference_gaps())


if __name__ == "__main__":
    main()
