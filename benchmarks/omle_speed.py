"""The CPU time of scoring a class and of running `omle`.

Run as `python -m benchmarks.omle_speed [scoring] [iterations] [large] [runs]`.
"""

import resource
import sys
import time

import gymnasium as gym
import numpy as np

import mf_agents
import mf_envs
from benchmarks.harness import cpu_seconds, show
from mf_envs.mean_field.catalogue.sis import SISClass

N_MODELS, PEER_MODELS = 1000, 100


def mfglib_copies(members):
    """The members as MFGLib environments, in torch. Both classes' rows are linear in the density."""
    import torch
    from mfglib.env import Environment

    known = members.known
    corners = np.eye(known.n_states)
    transitions = np.array([members.transition(0, mu) for mu in corners]).transpose(1, 4, 2, 3, 0)
    rewards = torch.tensor(np.array([known.reward(0, mu) for mu in corners]).transpose(1, 2, 0))

    def copy(table):
        return Environment(
            T=known.horizon - 1,
            S=(known.n_states,),
            A=(known.n_actions,),
            mu0=torch.tensor(known.initial),
            r_max=2.0,
            reward_fn=lambda env, t, joint: rewards @ joint.sum(dim=1),
            transition_fn=lambda env, t, joint: table @ joint.sum(dim=1),
        )

    return [copy(torch.tensor(table).contiguous()) for table in transitions]


def scoring():
    import mfglib.alg  # noqa: F401 (it must come before mfglib.scoring)
    import torch
    from mfglib.scoring import exploitability_score

    torch.set_default_dtype(torch.float64)
    classes = {"SIS": SISClass().sample(N_MODELS)}
    for name in ("LowRank", "LinearMixture"):
        classes[name] = gym.make(f"mf/{name}-v0", n_models=N_MODELS).unwrapped.problem.model_class()
    classes["LowRank, as a list of models"] = mf_envs.FiniteClass(list(classes["LowRank"]))
    rows = []
    for name, members in classes.items():
        shape = members.known.policy_shape
        policy = np.random.default_rng(0).dirichlet(np.ones(shape[2]), shape[:2])
        copies, tensor = mfglib_copies(members.take(slice(PEER_MODELS))), torch.tensor(policy)
        exploitability_score(copies[0], tensor)
        started = time.process_time()
        theirs = [exploitability_score(copy, tensor) for copy in copies]
        peer = (time.process_time() - started) * N_MODELS / PEER_MODELS
        ours = cpu_seconds(lambda members=members, policy=policy: members.exploitability(policy))
        error = float(np.abs(members.exploitability(policy)[:PEER_MODELS] - theirs).max())
        rows.append((name, 1000 * ours, peer, round(peer / ours), error))
    header = ("class", "ours, ms", "MFGLib, s", "ratio (>= 100 if built in)", "largest difference")
    show(f"Scoring one policy on {N_MODELS:,} models", header, rows)


def iterations():
    # No sample that this run takes can tell these members apart, so it never ends.
    members = SISClass(horizon=10).members([[0.81 + 1e-7 * k, 0.3] for k in range(200)])
    env = gym.make("mf/MeanField-v0", model=members[0], model_class=members)
    agent, rows = mf_agents.make("omle", env, epsilon=1e-8, fit_episodes=0), []
    for episodes in (10_000, 100_000, 1_000_000):
        agent.learn(episodes - agent.episodes)
        before, started = agent.iterations, time.process_time()
        result = agent.learn(iterations=40)
        each = (time.process_time() - started) / (agent.iterations - before)
        rows.append((f"{episodes:,}", result.details["survivors"], 1000 * each))
    show("One iteration of omle", ("episodes so far", "survivors", "ms (should not grow)"), rows)


def large(seeds=range(5)):
    rows = []
    for seed in seeds:
        started = time.process_time()
        sizes = {"n_states": 100, "n_actions": 50, "horizon": 3, "rank": 5, "n_models": 200}
        env = gym.make("mf/LowRank-v0", **sizes, class_seed=seed, instance=seed)
        uniform = mf_envs.exploitability(env.unwrapped.model, None)
        result = mf_agents.make("omle", env, seed, epsilon=uniform / 10).learn()
        seconds = time.process_time() - started
        gap = mf_envs.exploitability(env.unwrapped.model, result.policy)
        rows.append((seed, result.status, result.episodes, gap / uniform, seconds))
    header = ("seed", "status", "episodes", "gap / uniform (<= 0.1)", "seconds (<= 300)")
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    show(f"omle on 200 low-rank models with S=100, A=50, H=3; peak memory {megabytes} MB", header, rows)


def runs():
    names = [
        "SIS",
        "LowRank",
        "LinearMixture",
        "Kernel",
        "GeneralizedLinear",
        "Swarm",
        "BeachBar",
        "RandomLinear",
    ]
    mf_agents.make("omle", gym.make("mf/Swarm-v0")).learn(10)
    rows = []
    for name in names:
        env, started = gym.make(f"mf/{name}-v0"), time.process_time()
        agent = mf_agents.make("omle", env)
        result = agent.learn(10_000)
        seconds, model = time.process_time() - started, env.unwrapped.model
        share = mf_envs.exploitability(model, result.policy) / mf_envs.exploitability(model, None)
        rows.append((name, agent.learner.given, result.status, result.episodes, share, seconds))
    show(
        "Default omle, up to 10,000 episodes",
        ("env", "given", "status", "episodes", "gap / uniform", "s"),
        rows,
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, iterations, runs, scoring)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
