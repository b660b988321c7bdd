"""The speed of the N-agent game through each interface, beside OpenSpiel's one-agent crowd env."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pettingzoo
import pyspiel
from open_spiel.python import rl_environment
from open_spiel.python.mfg.algorithms.distribution import DistributionPolicy
from open_spiel.python.policy import UniformRandomPolicy

import mf_envs
from benchmarks.harness import cpu_seconds, show

GAMES = ("mf/CrowdModelling-v0", "mf/RandomLinear-v0", "mf/SIS-v0")


def open_spiel_steps() -> float:
    game = pyspiel.load_game("mfg_crowd_modelling")
    crowd = DistributionPolicy(game, UniformRandomPolicy(game))
    env = rl_environment.Environment(game, mfg_distribution=crowd, mfg_population=0)

    def episode() -> None:
        step = env.reset()
        while not step.last():
            step = env.step([0])

    return game.max_game_length() / cpu_seconds(episode)


def parallel(env_id: str, n_agents: int) -> Callable[[], Any]:
    env = pettingzoo.make("parallel", env_id, n_agents=n_agents)
    actions = dict(zip(env.possible_agents, itertools.cycle((0, 1))))

    def episode() -> None:
        env.reset()
        while env.agents:
            env.step(actions)

    return episode


def aec(env_id: str, n_agents: int) -> Callable[[], Any]:
    env = pettingzoo.make("aec", env_id, n_agents=n_agents)

    def episode() -> None:
        env.reset()
        for turn, _ in enumerate(env.agent_iter()):
            env.step(None if env.last()[2] else turn % 2)

    return episode


def arrays(env_id: str, n_agents: int) -> Callable[[], Any]:
    model, rng = pettingzoo.make("parallel", env_id).model, np.random.default_rng(0)
    population, actions = mf_envs.FinitePopulation(model, n_agents), rng.integers(2, size=(1, n_agents))

    def episode() -> None:
        population.reset(rng)
        for _ in range(model.horizon):
            population.step(actions, rng)

    return episode


def gaps(env_id: str, n_agents: int, episodes: int) -> Callable[[], Any]:
    return partial(mf_envs.finite_gaps, pettingzoo.make("parallel", env_id).model, None, n_agents, episodes)


def rows() -> Iterator[list[Any]]:
    # Each case has its label, its set-up, N, and the episodes that one call plays.
    cases: list[tuple[str, Any, int, int]] = [
        *(("parallel env", parallel, n, 1) for n in (2, 100, 10_000)),
        *(("AEC env", aec, n, 1) for n in (2, 100, 1000)),
        *(("FinitePopulation", arrays, n, 1) for n in (100_000, 1_000_000)),
        ("finite_gaps, 200 episodes", partial(gaps, episodes=200), 10, 400),
        ("finite_gaps, 2 episodes", partial(gaps, episodes=2), 100_000, 4),
    ]
    horizons = [pettingzoo.make("parallel", env_id).horizon for env_id in GAMES]
    for label, set_up, n_agents, episodes in cases:
        seconds = [cpu_seconds(set_up(env_id, n_agents)) for env_id in GAMES]
        rates = n_agents * episodes * np.array(horizons) / seconds
        yield [label, f"{n_agents:,}", *(rates / 1e6).tolist()]


def main() -> None:
    peer = ["OpenSpiel's env", 1, open_spiel_steps() / 1e6, "", ""]
    show("Millions of agent steps per second", ["interface", "N", *GAMES], [peer, *rows()])


if __name__ == "__main__":
    main()
