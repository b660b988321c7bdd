"""Our planners beside MFGLib, OpenSpiel and Bench-MFG. Name parts to run only those."""

import math
import sys
import time

import numpy as np
import torch
from mfglib import alg
from mfglib.env import Environment

import mf_agents
import mf_envs
from benchmarks.harness import cpu_seconds, process_seconds, run_parts, show
from benchmarks.mfglib_games import GAMES, our_model, pair, torch_in

SHARES = (1e-3, 1e-6)
GIVE_UP = 30.0
# Every setting gets this long; the two that come closest then go on to GIVE_UP.
TRIAL = 1.0
SETTINGS = [
    *(alg.OnlineMirrorDescent(alpha=alpha) for alpha in (10.0, 1.0, 0.1)),
    *(alg.FictitiousPlay(alpha=alpha) for alpha in (1.0, 0.1, 0.0)),
    *(alg.PriorDescent(eta=eta, n_inner=inner) for eta, inner in ((0.1, 5), (1.0, 5), (1.0, 50))),
    *(alg.MFOMO(optimizer={"name": "Adam", "config": {"lr": rate}}) for rate in (1.0, 0.1, 0.01)),
    *(alg.OccupationMeasureInclusion(alpha=alpha) for alpha in (1.0, 0.1, 0.001)),
]


def peer_run(solver, env, seconds):
    """The least share of the uniform gap that a solver reaches in about this time, and its time to each."""
    iterations = 2
    for _ in range(2):  # the first, short run shows how many iterations fit
        started = time.process_time()
        _, gaps, clock = solver.solve(env, max_iter=iterations, atol=None, rtol=min(SHARES))
        spent = time.process_time() - started
        iterations = max(iterations, int(1.2 * seconds * len(gaps) / spent))
    shares = np.array(gaps) / gaps[0]
    # Its own clock is the wall's, which also runs while other processes do.
    times = np.array(clock) * min(1, spent / clock[-1])
    return np.nanmin(shares), [min([GIVE_UP, *times[shares <= share]]) for share in SHARES]


def best_peer_seconds(env):
    best, closeness = [GIVE_UP] * len(SHARES), []
    for solver in SETTINGS:
        try:
            share, arrivals = peer_run(solver, env, min(TRIAL, best[-1]))
        except RuntimeError as error:
            print(f"MFGLib's {solver} raised, with S={env.S} and A={env.A}: {error}")
            share, arrivals = math.inf, best
        best = np.minimum(best, arrivals)
        closeness.append(share)
    if best[-1] > TRIAL:
        for index in np.argsort(closeness)[:2]:
            best = np.minimum(best, peer_run(SETTINGS[index], env, best[-1])[1])
    return best


def our_seconds(model, share):
    tolerance = share * mf_envs.exploitability(model, model.table(None))
    if mf_agents.solve(model, tolerance=tolerance).status != "converged":
        return math.inf
    return cpu_seconds(lambda: mf_agents.solve(model, tolerance=tolerance))


def mfglib():
    rows = []
    for name in GAMES:
        model, env = pair(name)
        with torch_in(torch.float64):
            theirs = best_peer_seconds(env)
        ours = [our_seconds(model, share) for share in SHARES]
        rows.append([name, ours[0], theirs[0], theirs[0] / ours[0], ours[1], theirs[1], theirs[1] / ours[1]])
    means = np.exp(np.log([row[1:] for row in rows]).mean(axis=0))
    header = ["game", "ours to 1e-3", "MFGLib", "ratio", "ours to 1e-6", "MFGLib", "ratio"]
    show("Seconds (targets: ratio 2 on each, 50 in the mean)", header, [*rows, ["geometric mean", *means]])


def plain_numpy():
    """One user's model, with density-dependent dynamics, written the same way for both libraries."""
    rows = []
    for n_states, horizon in ((5, 10), (50, 20)):
        rng = np.random.default_rng(0)
        free = rng.dirichlet(np.ones(n_states), (n_states, 3))
        payoffs, initial = rng.random((n_states, 3)), np.full(n_states, 1 / n_states)
        model = mf_envs.MeanFieldModel(
            horizon,
            initial,
            3,
            lambda h, mu, free=free: 0.8 * free + 0.2 * mu,
            lambda h, mu, payoffs=payoffs: payoffs - np.log(mu + 1e-9)[:, None],
        )
        with torch_in(torch.float64):
            moves, rewards = torch.tensor(free).permute(2, 0, 1), torch.tensor(payoffs)
            env = Environment(
                T=horizon - 1,
                S=(n_states,),
                A=(3,),
                mu0=torch.tensor(initial),
                r_max=25,
                reward_fn=lambda env, t, joint, r=rewards: r - torch.log(joint.sum(1) + 1e-9)[:, None],
                transition_fn=lambda env, t, joint, p=moves: 0.8 * p + 0.2 * joint.sum(1)[:, None, None],
            )
            solver = alg.OnlineMirrorDescent(alpha=1.0)
            theirs = cpu_seconds(lambda s=solver, e=env: s.solve(e, max_iter=20, atol=None, rtol=None)) / 20
        ours = our_iteration(model)
        rows.append([f"S={n_states}, H={horizon}", ours, theirs, theirs / ours])
    show("A mirror-descent iteration on a plain model (target: 5)", ["size", "ours", "MFGLib", "ratio"], rows)


def our_iteration(model, iterations=50):
    """Seconds per mirror-descent iteration, which includes scoring it."""
    settings = {"method": "mirror-descent", "tolerance": 0, "iterations": iterations, "step_size": 0.01}
    assert mf_agents.solve(model, **settings).iterations == iterations
    return cpu_seconds(lambda: mf_agents.solve(model, **settings)) / iterations


def open_spiel():
    import pyspiel
    from open_spiel.python.mfg.algorithms.mirror_descent import MirrorDescent
    from open_spiel.python.mfg.games import factory

    games = {
        "crowd 1D": (our_model("CrowdModelling"), pyspiel.load_game("mfg_crowd_modelling")),
        "crowd 2D": (our_model("CrowdModelling2D"), pyspiel.load_game("mfg_crowd_modelling_2d")),
        "four rooms": (
            our_model("CrowdModelling2D", preset="four_rooms"),
            factory.create_game_with_setting("mfg_crowd_modelling_2d", "crowd_modelling_2d_four_rooms"),
        ),
        "periodic aversion": (
            our_model("PeriodicAversion"),
            pyspiel.load_game("python_mfg_periodic_aversion"),
        ),
    }
    rows = []
    for name, (model, game) in games.items():
        theirs, ours = cpu_seconds(MirrorDescent(game, lr=0.01).iteration), our_iteration(model)
        rows.append([name, ours, theirs, theirs / ours])
    show("A mirror-descent iteration (target: 100)", ["game", "ours", "OpenSpiel", "ratio"], rows)


BENCH_MFG = """
import benchmfg
def solver(states, iterations):
    return benchmfg.make_solver([
        "algorithm=omd", "device=cpu", "environment=lasry_lions_chain",
        f"environment.num_states={states}", f"algorithm.omd.num_iterations={iterations}",
    ])
"""
OUR_CHAIN = """
import numpy as np, mf_agents, mf_envs
def chain(states, horizon):
    cells = np.arange(states)
    successors = np.clip(cells[:, None, None] + np.arange(-1, 2)[:, None] + np.arange(-1, 2), 0, states - 1)
    chances = np.broadcast_to([0.025, 0.95, 0.025], successors.shape)
    payoffs = np.array([-2.0, 0, -2]) - 3 * (cells[:, None] - states // 2) ** 2
    @mf_envs.Batched
    def reward(steps, mu):
        rewards, crowding = np.empty((len(steps), states, 3)), 40 * mu
        for action in range(3):
            np.subtract(payoffs[:, action], crowding, out=rewards[:, :, action])
        return rewards
    initial = np.full(states, 1 / states)
    return mf_envs.MeanFieldModel(horizon, initial, 3, chances, reward, successors=successors)
"""


def new_process_seconds(program):
    return process_seconds([sys.executable, "-c", program], repeats=3)


def bench_mfg():
    # The programs are text because they also run in new processes.
    names = {}
    exec(BENCH_MFG + OUR_CHAIN, names)
    theirs = cpu_seconds(names["solver"](1000, 100).eval) / 100
    # Its iteration is about 370 sweeps over the transitions. Ours is three for each step.
    ours = our_iteration(names["chain"](1000, 124))
    first_theirs = new_process_seconds(BENCH_MFG + "solver(7, 1).eval()")
    first_ours = new_process_seconds(
        OUR_CHAIN + "mf_agents.solve(chain(7, 124), 'mirror-descent', iterations=1)"
    )
    rows = [
        ["iteration, 1,000 states", ours, theirs, theirs / ours, 2],
        ["first answer, new process", first_ours, first_theirs, first_theirs / first_ours, 3],
    ]
    show("Seconds on the Lasry-Lions chain", ["work", "ours", "Bench-MFG", "ratio", "target"], rows)


if __name__ == "__main__":
    run_parts(mfglib, plain_numpy, open_spiel, bench_mfg)
