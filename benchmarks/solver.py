"""How reliably `auto` converges, and how it scales. Name parts to run only those."""

import resource
import time

import gymnasium as gym
import numpy as np

import mf_agents
import mf_envs
from benchmarks.harness import cpu_seconds, run_parts, show
from mf_envs.registration import MEAN_FIELD

SMALL = [
    "LeftRight",
    "RockPaperScissors",
    "BeachBar",
    "TreasureHunting",
    "EquilibriumPrice",
    "LinearQuadratic",
    "RandomLinear",
    "SIS",
]


def model_of(name, **settings):
    return gym.make(f"mf/{name}-v0", **settings).unwrapped.model.discretize()


def solved(model, share):
    """Passes, CPU seconds and the final gap as a share of the uniform policy's."""
    uniform = mf_envs.exploitability(model, mf_envs.TabularPolicy.uniform(*model.policy_shape))
    started = time.process_time()
    result = mf_agents.solve(model, tolerance=max(share * uniform, 1e-15))
    seconds = time.process_time() - started
    return result.iterations, seconds, mf_envs.exploitability(model, result.policy) / max(uniform, 1e-9)


def catalogue():
    models = {name[3:-3]: model_of(name[3:-3]) for name in MEAN_FIELD if name != "mf/MeanField-v0"}
    models["four rooms"] = model_of("CrowdModelling2D", preset="four_rooms")
    rows = []
    for name, model in models.items():
        solved(model, 1e-3)
        rows.append([name, *solved(model, 1e-6), solved(model, 1e-9)[2] if name in SMALL else ""])
    show("Every game, asked for 1e-6", ["game", "passes", "seconds", "gap / uniform", "asked for 1e-9"], rows)


def unseen():
    rows = []
    for name, target in (("RandomLinear", "98%"), ("Garnet", "95%")):
        passes, _, shares = np.transpose([solved(model_of(name, instance=k), 1e-6) for k in range(1, 201)])
        rows.append(
            [name, f"{np.mean(shares <= 1e-6):.1%}", target, int(np.median(passes)), int(passes.max())]
        )
    show("Instances 1 to 200, to 1e-6", ["game", "solved", "target", "median passes", "most"], rows)


def scaling():
    rows = []
    for size in (12, 25, 50, 100):
        model = model_of("CrowdModelling2D", size=size, horizon=100)
        uniform = mf_envs.TabularPolicy.uniform(*model.policy_shape)
        non_zeros = model.horizon * model.transitions.fixed.chances.size
        seconds = cpu_seconds(lambda model=model, uniform=uniform: mf_envs.exploitability(model, uniform))
        rows.append([f"{size}×{size}", f"{non_zeros:,}", seconds, 1e9 * seconds / non_zeros])
    show("One pass, H=100", ["grid", "non-zeros", "seconds", "ns per non-zero"], rows)
    figures = solved(model, 1e-3)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    header = ["passes", "seconds", "gap / uniform", "peak GB"]
    show("100×100, H=100, to 1e-3 (target: a few minutes, under 2 GB)", header, [[*figures, gigabytes]])


if __name__ == "__main__":
    run_parts(catalogue, unseen, scaling)
