"""How time and memory grow when one size of a model, written in plain NumPy, is ten times larger.

Name parts to run only those.
"""

import tempfile
import tracemalloc
from pathlib import Path

import gymnasium as gym
import networkx as nx
import numpy as np
import pettingzoo

import mf_envs
from benchmarks.harness import cpu_seconds, run_parts, show

ENV = "mf/MeanField-v0"
WEATHER = mf_envs.Shocks([1, 0], [[0.7, 0.3], [0.4, 0.6]])


def ring(states=200, actions=4, horizon=20, **options):
    """Agents jump along a ring, and a crowded place may send them far away."""
    aims = (np.arange(states)[:, None] + np.arange(actions)) % states
    tastes = np.random.default_rng(7).random((states, actions))

    def transition(h, mu, rain=0):
        blocked = np.minimum(states * mu / 10, 0.5)[aims]
        return np.stack([1 - blocked, blocked], axis=2)

    def reward(h, mu, rain=0):
        return (1 - 0.5 * rain) * tastes - states * mu[:, None]

    start, successors = np.arange(1, states + 1), np.stack([aims, 7 * aims % states], axis=2)
    return mf_envs.MeanFieldModel(
        horizon, start / start.sum(), actions, transition, reward, successors=successors, **options
    )


def stationary(states=100, actions=4):
    return ring(states, actions, None, discount=0.9)


def tree(states=20, horizon=7):
    return ring(states, 4, horizon, shocks=WEATHER)


def one_toss(horizon=100):
    """One shock that lasts, so that the tree has two nodes for each step."""
    return ring(20, 4, horizon, shocks=mf_envs.Shocks([0.5, 0.5], np.eye(2)))


def recurring(states=50, horizon=30):
    return ring(states, 4, horizon, shocks=WEATHER)


def gaussian(cells=50, levels=11, horizon=20):
    centres = (np.arange(cells) + 0.5) / cells

    def drift(h, x, a, mu):
        return x + 0.05 * (a + mu @ centres - x)

    def reward(h, x, a, mu):
        return -((x[:, 0] - 0.7) ** 2) - 0.1 * a[:, 0] ** 2

    start = np.full(cells, 1 / cells)
    return mf_envs.GaussianModel(horizon, start, levels, drift, reward, 0.03, bins=cells, actions=(-1, 1))


def graphon(classes=100, horizon=10):
    def reward(h, neighbourhood):
        return np.array([[0], [1 - 3 * neighbourhood[1]]]) - [0, 0.1]

    friends = nx.connected_watts_strogatz_graph(classes, 4, 0.1, seed=7)
    return mf_envs.GraphonModel(friends, horizon, [0.7, 0.3], 2, np.eye(2)[[[0, 1], [1, 0]]], reward)


def routing(roads=20, horizon=20):
    network = nx.DiGraph()
    for road in range(roads):
        nx.add_path(network, ["home", road, "work"], free_flow_time=1 + road / roads, capacity=10)
    return mf_envs.RoutingModel(network, [("home", "work", 0, 10)], horizon=horizon, time_step=1)


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth(small, large):
    """The small job's milliseconds, and the factors by which the large one's time and memory exceed its."""
    times = [cpu_seconds(work, 0.03) for work in (small, large)]
    return f"{1e3 * times[0]:.2g}, ×{times[1] / times[0]:.1f}, ×{peak_bytes(large) / peak_bytes(small):.1f}"


def table(title, axes, jobs):
    """Each of `jobs` takes a model's builder, and returns the work to be measured."""
    rows = []
    for kind, axis, size in axes:
        builders = [lambda kind=kind, sizes={axis: n}: kind(**sizes) for n in (size, 10 * size)]
        rows.append(
            [kind.__name__, f"{size} {axis}", *(growth(*map(job, builders)) for job in jobs.values())]
        )
    show(f"{title}: ms, and the growth of time and of memory", ["model", "size", *jobs], rows)


def on_model(work):
    def job(build):
        model = build()
        return lambda: work(model)

    return job


LISTED = [
    *((ring, axis, size) for axis, size in (("states", 200), ("actions", 4), ("horizon", 20))),
    (stationary, "states", 100),
    (tree, "states", 20),
    (one_toss, "horizon", 100),
    *((gaussian, axis, size) for axis, size in (("cells", 50), ("levels", 11), ("horizon", 20))),
    (graphon, "classes", 100),
    (routing, "roads", 20),
    (routing, "horizon", 20),
]
UNLISTED = [(recurring, "states", 50), (recurring, "horizon", 30)]


def scores():
    def stored(model):
        with tempfile.TemporaryDirectory() as folder:
            mf_envs.TabularPolicy(model.discretize().table(None)).save(path := Path(folder, "policy.npz"))
            mf_envs.load_policy(path)

    def mastered(build):
        model = build()
        rule = model.discretize().table(None)[0]
        policy = mf_envs.MasterPolicy(lambda h, mu, z=0: rule)
        return lambda: mf_envs.value(model, policy, None)

    jobs = {
        "building": lambda build: build,
        "exploitability": on_model(lambda model: mf_envs.exploitability(model, None)),
        "q_values": on_model(lambda model: mf_envs.q_values(model, None, temperature=0.1)),
        "value, MasterPolicy": mastered,
        "histories": on_model(lambda model: model.histories[-1]),
        "save and load": on_model(stored),
    }
    table("Known models", LISTED, jobs)


def episode(env):
    """Work that plays one episode of any Gymnasium env or batch, with one action throughout."""
    action = env.action_space.sample()

    def play():
        env.reset(seed=0)
        while not np.any(env.step(action)[2:4]):
            pass

    return play


def parallel_episode(env):
    actions = {agent: env.action_space(agent).sample() for agent in env.possible_agents}

    def play():
        env.reset(seed=0)
        while env.agents:
            env.step(actions)

    return play


def aec_episode(env):
    def play():
        env.reset(seed=0)
        for _ in env.agent_iter():
            env.step(None if any(env.last()[2:4]) else 0)

    return play


def envs():
    def frame(build):
        env = gym.make(ENV, model=build(), render_mode="rgb_array")
        env.reset(seed=0)
        return env.render

    jobs = {
        "gym.make": on_model(lambda model: gym.make(ENV, model=model)),
        "an episode": lambda build: episode(gym.make(ENV, model=build())),
        "one-hot": lambda build: episode(gym.make(ENV, model=build(), observation="one-hot")),
        "256 copies": lambda build: episode(gym.make_vec(ENV, 256, model=build())),
        "100 agents": lambda build: parallel_episode(pettingzoo.make("parallel", ENV, model=build())),
        "render": frame,
    }
    table("Envs", LISTED + UNLISTED, jobs)


def markov_games():
    def sparse_game(states=100, actions=3, horizon=10):
        rng, shape = np.random.default_rng(7), (states, actions, actions, 3)
        tables = rng.dirichlet(np.ones(3), shape[:-1]), rng.random((*shape, 2)), np.full(states, 1 / states)
        return mf_envs.BlockGame(*tables, horizon=horizon, successors=rng.integers(states, size=shape))

    def score(game):
        return mf_envs.exploitability(game, mf_envs.UniformPolicy(game.action_counts))

    game_id = "mf/MarkovGame-v0"
    jobs = {
        "building": lambda build: build,
        "exploitability": on_model(score),
        "an episode": lambda build: episode(gym.make(game_id, model=build())),
        "256 copies": lambda build: episode(gym.make_vec(game_id, 256, model=build())),
        "parallel": lambda build: parallel_episode(pettingzoo.make("parallel", game_id, model=build())),
    }
    axes = [(sparse_game, axis, size) for axis, size in (("states", 100), ("actions", 3), ("horizon", 10))]
    table("Markov games", axes, jobs)


def crowds():
    def tntp(links, folder):
        lines = [f"{i} {i + 1} 100 1 2.5 0.15 4 0 0 1 ;" for i in range(1, links + 1)]
        (path := Path(folder, f"{links}.tntp")).write_text("\n".join(["<END OF METADATA>", *lines]))
        return lambda: mf_envs.read_tntp_network(path)

    def agents(kind, model, n):
        return pettingzoo.make(kind, ENV, model=model, n_agents=n)

    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            ("make_vec, ring", 1000): lambda n: episode(gym.make_vec(ENV, n, model=ring())),
            ("make_vec, gaussian", 1000): lambda n: episode(gym.make_vec(ENV, n, model=gaussian())),
            ("make_vec, recurring", 100): lambda n: episode(gym.make_vec(ENV, n, model=recurring())),
            ("parallel, ring", 1000): lambda n: parallel_episode(agents("parallel", ring(), n)),
            ("parallel, gaussian", 300): lambda n: parallel_episode(agents("parallel", gaussian(), n)),
            ("AEC, ring", 2000): lambda n: aec_episode(agents("aec", ring(horizon=2), n)),
            ("finite_gaps, ring", 1000): lambda n: lambda: mf_envs.finite_gaps(ring(), None, n, 4),
            ("read_tntp_network", 1000): lambda n: tntp(n, folder),
        }
        rows = [[name, n, growth(job(n), job(10 * n))] for (name, n), job in jobs.items()]
    show("Copies, agents and links: ms, and the growth of time and of memory", ["job", "n", "figures"], rows)


if __name__ == "__main__":
    run_parts(scores, envs, markov_games, crowds)
