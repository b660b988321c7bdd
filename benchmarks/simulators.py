"""The cost of sampling users' envs, beside the loop that a user would write and the env's own time."""

from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import numpy as np
import pettingzoo
from mpe2 import simple_spread_v4

import mf_agents
import mf_envs
from benchmarks.harness import cpu_seconds, show

HORIZON = 10


class Ring(gym.Env):
    """A walk on a ring, where a cell costs its share of the crowd."""

    def __init__(self, n_states: int) -> None:
        self.n_states = n_states
        self.observation_space = gym.spaces.MultiDiscrete([HORIZON + 1, n_states])
        self.action_space = gym.spaces.Discrete(3)

    def set_population(self, policy: mf_envs.TabularPolicy) -> None:
        self.flow = [np.full(self.n_states, 1 / self.n_states)]
        for rule in policy.table:
            self.flow.append(sum(np.roll(self.flow[-1] * rule[:, a], a - 1) for a in range(3)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.h, self.cell = 0, self.np_random.integers(self.n_states)
        return np.array([0, self.cell]), {}

    def step(self, action):
        self.h, self.cell = self.h + 1, (self.cell + action - 1) % self.n_states
        return np.array([self.h, self.cell]), -self.flow[self.h][self.cell], self.h == HORIZON, False, {}


class ManyOnRing(pettingzoo.ParallelEnv):
    """The same walk with N agents."""

    def __init__(self, n_agents: int, n_states: int = 10) -> None:
        self.possible_agents, self.n_states = list(range(n_agents)), n_states
        self.spaces = Ring(n_states)

    def observation_space(self, agent):
        return self.spaces.observation_space

    def action_space(self, agent):
        return self.spaces.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.h = self.possible_agents, 0
        self.cells = np.random.default_rng(seed).integers(self.n_states, size=len(self.agents))
        return self.observe(), {}

    def observe(self):
        return dict(enumerate(np.column_stack([np.full(len(self.cells), self.h), self.cells])))

    def step(self, actions):
        self.h, self.cells = self.h + 1, (self.cells + np.array([*actions.values()]) - 1) % self.n_states
        costs = np.bincount(self.cells)[self.cells] / len(self.cells)
        flags = dict.fromkeys(actions, self.h == HORIZON), dict.fromkeys(actions, False)
        return self.observe(), dict(enumerate(-costs)), *flags, {}


def one_agent(env: gym.Env, policy: mf_envs.TabularPolicy, episodes: int, draws: bool) -> None:
    rng = np.random.default_rng(0)
    env.set_population(policy)
    for _ in range(episodes):
        observation, _ = env.reset()
        for h in range(HORIZON):
            observation, *_ = env.step(rng.choice(3, p=policy.table[h, observation[1]]) if draws else 0)


def all_agents(env: pettingzoo.ParallelEnv, games: int, draws: bool) -> None:
    rng, n_actions = np.random.default_rng(0), env.action_space(env.possible_agents[0]).n
    rule = np.full(n_actions, 1 / n_actions)
    for seed in range(games):
        env.reset(seed=seed)
        for _ in range(HORIZON):
            env.step({agent: rng.choice(n_actions, p=rule) if draws else 0 for agent in env.agents})


def cases() -> Iterator[tuple]:
    """Each case's label, its env, a request, the user's loop for the same episodes, and its agents' steps."""
    for n_states in (10, 1000):
        env, policy = Ring(n_states), mf_envs.TabularPolicy.uniform(HORIZON, n_states, 3)
        request = mf_agents.ProbeRequest(population=policy, policy=policy, episodes=1000, horizon=HORIZON)
        yield f"Gymnasium, {n_states:,} states", env, request, partial(one_agent, env, policy, 1000), 1000
    for n_agents in (100, 1000):
        env, policy = ManyOnRing(n_agents), mf_envs.TabularPolicy.uniform(HORIZON, 10, 3)
        request = mf_agents.ProbeRequest(population=policy, policy=policy, episodes=1000, horizon=HORIZON)
        yield f"{n_agents:,} like agents", env, request, partial(all_agents, env, 1000 // n_agents), 1000
    for label, env in (
        ("Rock-paper-scissors", pettingzoo.make("parallel", "classic/rps-v2", max_cycles=HORIZON)),
        ("Particle env simple_spread", simple_spread_v4.parallel_env(max_cycles=HORIZON)),
    ):
        counts = mf_agents.spec_of(env, HORIZON).action_counts
        request = mf_agents.GameRequest(
            policy=mf_envs.UniformPolicy(counts),
            action_counts=counts,
            episodes=60,
            horizon=HORIZON,
            private=True,
        )
        yield label, env, request, partial(all_agents, env, 60), 60 * len(counts)


def main() -> None:
    rows = []
    for label, env, request, loop, episodes in cases():
        works = partial(loop, draws=False), partial(loop, draws=True), partial(mf_agents.answer, env, request)
        rows.append([label, *(1e6 * cpu_seconds(work) / (episodes * HORIZON) for work in works)])
    show("Microseconds for one step of one agent", ["env", "env alone", "plain loop", "answer"], rows)


if __name__ == "__main__":
    main()
