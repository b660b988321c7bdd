"""`omle` given only the sizes, beside the baselines.

Run as `python -m benchmarks.no_class [gaps] [noisy] [stationary] [falling] [estimates] [cost]`.
The defaults were tuned on other sizes of these games, and on instances from 1000 up.
"""

import dataclasses
import itertools
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np

import mf_agents
import mf_envs
from benchmarks.harness import run_parts, show
from benchmarks.noisy_games import HELD_OUT, STATIONARY, STATIONARY_HELD_OUT, TUNED
from benchmarks.user_games import Charging, Commute, Fishing, Simulator
from mf_agents.planning.mean_field.scale import scale_of


def built_in(name, **options):
    return partial(gym.make, f"mf/{name}-v0", **options)


GAMES = {
    "LeftRight, H=4": built_in("LeftRight", horizon=4),
    "RockPaperScissors, H=3": built_in("RockPaperScissors", horizon=3),
    "BeachBar, size 12, H=12": built_in("BeachBar", size=12, horizon=12),
    "four rooms": built_in("CrowdModelling2D", preset="four_rooms"),
    **{
        name: built_in(name)
        for name in (
            *("TreasureHunting", "EquilibriumPrice", "LinearQuadratic", "RandomLinear", "SIS", "CrowdMotion"),
            *("BuildingEvacuation", "CrowdModelling", "CrowdModelling2D", "PeriodicAversion", "Garnet"),
            *("PredatorPrey", "LowRank", "LinearMixture", "Kernel", "GeneralizedLinear", "Swarm"),
        )
    },
    "NoisyBeachBar, with crowding": built_in("NoisyBeachBar", size=20, horizon=10, bar=10, aversion=1.0),
    "Charging simulator": Charging,
    "Commute simulator": Commute,
    "Fishing simulator": Fishing,
}
# Many games are solved to the floor early. These leave room for a gap to fall.
UNSOLVED = ["CrowdMotion", "CrowdModelling2D", "Garnet", "PredatorPrey", "Fishing simulator", "LowRank"]
BASELINES = ("dqn-fp", "ppo-fp", "dqn-md", "q-md", "q-fp")
# A smaller share counts as this, so that the games which are solved exactly do not decide a mean.
FLOOR = 1e-4


def model_of(env):
    return env.exact_model() if isinstance(env, Simulator) else env.unwrapped.model.discretize()


def uniform_gap(env):
    """Fishing's fines would be all of the uniform policy's gap, so that policy leaves them out."""
    return (
        scale_of(model_of(env)).gap
        if isinstance(env, Fishing)
        else mf_envs.exploitability(model_of(env), None)
    )


def agent_for(name, env, seed, budget=None):
    return mf_agents.make(name, env, seed, budget, model_of(env).horizon, given="sizes")


def share(name, game, episodes, seed=0):
    """The exact gap after a run with this budget, as a share of the uniform policy's."""
    env = GAMES[game]()
    policy = agent_for(name, env, seed, episodes).learn().policy
    return mf_envs.exploitability(model_of(env), policy) / uniform_gap(env)


def geometric_mean(shares, axis=0):
    return np.exp(np.log(np.maximum(shares, FLOOR)).mean(axis=axis))


def mean_share(name, game, episodes):
    """Over five seeds for `omle`. The baselines are slow, and get one."""
    return geometric_mean([share(name, game, episodes, seed) for seed in range(5 if name == "omle" else 1)])


def gaps(measure=mean_share):
    for episodes in (1000, 10_000):
        shares = np.array(
            [[measure(name, game, episodes) for name in ("omle", *BASELINES)] for game in GAMES]
        )
        means = geometric_mean(shares)
        rows = [(game, *row) for game, row in zip(GAMES, np.maximum(shares, FLOOR).tolist(), strict=True)]
        rows += [("geometric mean", *means.tolist()), ("times omle's", *(means / means[0]).tolist())]
        show(f"Gap over the uniform policy's, {episodes:,} episodes", ("game", "omle", *BASELINES), rows)


def noisy_share(name, game, seed, episodes=10_000):
    """As `share`, for a model and the function that adds the noise to its rewards."""
    model, pay = game[0](), game[1]
    env, rng = gym.make("mf/MeanField-v0", model=model), np.random.default_rng(seed)
    agent = mf_agents.make(name, mf_agents.spec_of(env), seed, episodes, given="sizes")
    while (request := agent.ask()) is not None:
        reply = mf_agents.answer(env, request)
        agent.tell(dataclasses.replace(reply, rewards=1.0 * pay(reply.rewards, reply.states[:, :-1], rng)))
    return mf_envs.exploitability(model, agent.result().policy) / mf_envs.exploitability(model, None)


def compare(title, games, names):
    shares = [
        [[noisy_share(name, game, seed) for name in names] for seed in range(5)] for game in games.values()
    ]
    means = geometric_mean(shares, axis=1)
    means = np.column_stack([means, means[:, 1:].min(axis=1) / means[:, 0]])
    rows = [(game, *row) for game, row in zip(games, means.tolist(), strict=True)]
    header = ("game", *names, "the better baseline's over omle's")
    show(title, header, [*rows, ("geometric mean", *geometric_mean(means).tolist())])


def noisy():
    compare("Noisy rewards, tuned on", TUNED, ("omle", "dqn-fp", "q-md"))
    compare("Noisy rewards, held out", HELD_OUT, ("omle", "dqn-fp", "q-md"))


def stationary():
    compare("Stationary games, tuned on", STATIONARY, ("omle", "q-md"))
    compare("Stationary games, held out", STATIONARY_HELD_OUT, ("omle", "q-md"))


def falling(budgets=(10_000, 100_000)):
    rows = [(game, *(mean_share("omle", game, budget) for budget in budgets)) for game in UNSOLVED]
    rows.append(("geometric mean", *geometric_mean([row[1:] for row in rows]).tolist()))
    show("omle's gap over the uniform policy's", ("game", *(f"{budget:,}" for budget in budgets)), rows)


def estimates():
    """How often a run that ends `estimated` has a gap over three times its target, or its estimate."""
    runs = []
    for game, episodes, seed in itertools.product(GAMES.values(), (1000, 10_000), range(5)):
        result = agent_for("omle", env := game(), seed, episodes).learn()
        if result.status == "estimated":
            gap = mf_envs.exploitability(model_of(env), result.policy)
            claims = result.details["epsilon"], max(result.estimate, FLOOR * uniform_gap(env))
            runs.append([gap > 3 * claim for claim in claims])
    show("Runs that end estimated", ("runs", "target", "estimate"), [(len(runs), *np.sum(runs, 0).tolist())])


_COST = """
import resource, sys, time
import gymnasium as gym, mf_agents, mf_envs
agent = mf_agents.make("omle", gym.make("mf/{}-v0", **{}), given="sizes")
agent.learn(10_000)
print(agent.spec.n_states, time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def cost():
    """Each run is a new process, imports included. The larger buildings show how the cost grows with S."""
    runs = [("CrowdModelling2D", {"preset": "four_rooms"})]
    runs += [("BuildingEvacuation", {"length": side, "width": side}) for side in (10, 20, 40)]
    rows = []
    for name, options in runs:
        started = [sys.executable, "-c", _COST.format(name, options)]
        states, seconds, megabytes = subprocess.run(started, check=True, capture_output=True).stdout.split()
        rows.append((options.get("preset", name), int(states), float(seconds), round(float(megabytes))))
    show("10,000 episodes", ("game", "states", "seconds", "MB"), rows)


if __name__ == "__main__":
    run_parts(gaps, noisy, stationary, falling, estimates, cost)
