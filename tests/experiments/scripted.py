"""A user's module of tiny agents and models, which the tests copy into a working directory."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import mf_agents
import mf_envs


class Drifting(mf_agents.Learner):
    """Its policy depends on its seed and on every sample."""

    @dataclass(frozen=True)
    class Settings:
        rate: float = 0.1
        hook: object = None

    accepts = (mf_agents.MeanFieldSpec,)

    def __init__(self, spec, settings, rng, budget):
        super().__init__(spec, settings, rng, budget)
        self.state = rng.random(spec.policy_shape)

    def ask(self):
        policy = self.report().policy
        return mf_agents.ProbeRequest(population=policy, policy=policy, episodes=7)

    def tell(self, request, reply):
        for h in range(self.spec.horizon):
            np.add.at(self.state[h], (reply.states[:, h], reply.actions[:, h]), self.settings.rate)
        if self.settings.hook is not None:
            self.settings.hook()

    def report(self):
        return mf_agents.Report(mf_envs.TabularPolicy(self.state / self.state.sum(axis=2, keepdims=True)))


class Logged(Drifting):
    """Logs its start. While the file `gate` exists, every run after the second waits."""

    def __init__(self, spec, settings, rng, budget):
        super().__init__(spec, settings, rng, budget)
        self.logged = False

    def ask(self):
        folder = Path(os.environ["SCRIPTED_FOLDER"])
        if not self.logged:
            self.logged = True
            with (folder / "log").open("a") as log:
                print(os.getpid(), file=log)
            while len((folder / "log").read_text().split()) > 2 and (folder / "gate").exists():
                time.sleep(0.05)
        return super().ask()


class Careless(Drifting):
    """Prints, and draws from the global generator."""

    def tell(self, request, reply):
        print('{"status": "printed"}')
        self.state += np.random.random(self.state.shape)  # noqa: NPY002


class SlowReport(Drifting):
    def ask(self):
        policy = mf_envs.TabularPolicy.uniform(*self.spec.policy_shape)
        return mf_agents.ProbeRequest(population=policy, policy=policy, episodes=7)

    def report(self):
        started = time.process_time()
        while time.process_time() - started < 0.1:
            pass
        return super().report()


class Querying(Drifting):
    unit = "queries"

    def ask(self):
        zero = np.zeros(1, dtype=int)
        return mf_agents.QueryRequest(
            steps=zero, states=zero, actions=zero, densities=self.spec.initial[None], samples=zero + 1
        )

    def tell(self, request, reply):
        pass


def fail_while_gated():
    if Path(os.environ["SCRIPTED_FOLDER"], "gate").exists():
        raise ZeroDivisionError("a bug of the user's")


def die_while_gated():
    if Path(os.environ["SCRIPTED_FOLDER"], "gate").exists():
        os.kill(os.getpid(), signal.SIGKILL)


def threads(env, policy, seed):
    return int(os.environ["OMP_NUM_THREADS"])


def roads(toll=0.8, shift=0.0):
    """Road 1 costs its load and road 2 the toll: all pay the toll at equilibrium, toll²/4 less at best."""
    transition = np.zeros((3, 2, 3))
    transition[:, 0, 1] = transition[:, 1, 2] = 1

    def reward(h, mu):
        return -np.array([[-shift, -shift], [mu[1], mu[1]], [toll, toll]])

    return mf_envs.MeanFieldModel(2, [1, 0, 0], 2, transition, reward)
