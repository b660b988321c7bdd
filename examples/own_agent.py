"""An agent of your own: check it, then compare it with a built-in one.

From this folder it also joins the command line:

    mfrl compare SIS --agents own_agent:SampledFictitiousPlay,dqn-fp --env horizon=10 --episodes 2000
"""

import tempfile
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

import mf_agents
import mf_envs
from mf_agents import experiments


class SampledFictitiousPlay(mf_agents.Learner):
    """Explores among the present crowd, plans on what it saw, and mixes that plan into the crowd."""

    @dataclass(frozen=True)
    class Settings:
        batch: int = 50

    accepts = (mf_agents.MeanFieldSpec,)
    given = "sizes only"

    def __init__(self, spec, settings, rng, budget):
        super().__init__(spec, settings, rng, budget)
        self.uniform = mf_envs.TabularPolicy.uniform(*spec.policy_shape)
        self.state = {"policy": self.uniform, "rounds": 1}

    def ask(self):
        crowd = self.state["policy"]
        return mf_agents.ProbeRequest(population=crowd, policy=self.uniform, episodes=self.settings.batch)

    def tell(self, request, reply):
        horizon, n_states, n_actions = self.spec.policy_shape
        plan, ahead = self.state["policy"].table.copy(), np.zeros(n_states)
        for h in reversed(range(horizon)):
            cells = reply.states[:, h], reply.actions[:, h]
            totals, visits = np.zeros((2, n_states, n_actions))
            np.add.at(totals, cells, reply.rewards[:, h] + ahead[reply.states[:, h + 1]])
            np.add.at(visits, cells, 1)
            q = np.where(visits > 0, totals / np.maximum(visits, 1), -np.inf)
            seen = visits.any(axis=1)
            plan[h, seen] = np.eye(n_actions)[q.argmax(axis=1)[seen]]
            ahead = np.where(seen, q.max(axis=1), 0)
        rounds, table = self.state["rounds"] + 1, self.state["policy"].table
        self.state = {"policy": mf_envs.TabularPolicy(table + (plan - table) / rounds), "rounds": rounds}

    def report(self):
        return mf_agents.Report(self.state["policy"])


if __name__ == "__main__":
    mf_agents.check_agent(SampledFictitiousPlay, gym.make("mf/SIS-v0", horizon=3), batch=10)
    with tempfile.TemporaryDirectory() as folder:
        sis = {"id": "SIS", "settings": {"horizon": 10}}
        agents = ["own_agent:SampledFictitiousPlay", "uniform"]
        experiments.compare(sis, agents, folder, episodes=2_000, seeds=3, workers=1).show()
