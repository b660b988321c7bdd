"""Games with real actions: the grid against exact answers, a large plane, and the env's step.

Run as `python -m benchmarks.continuous [PART]...`, with the parts that the last line names.
"""

import resource
import time

import gymnasium as gym
import numpy as np

import mf_agents
import mf_envs
from benchmarks.harness import run_parts, show

START_MEAN, START_VARIANCE = 0.3, 0.25


def banks(horizon, bins, levels, sigma=0.5):
    """Systemic risk over one unit of time, with a = q = c = 1 and ε = 2, in plain NumPy."""
    dt, x = 1 / horizon, -2.7 + (np.arange(bins) + 0.5) * 6 / bins
    start = np.exp(-((x - START_MEAN) ** 2) / (2 * START_VARIANCE))

    def drift(h, positions, u, mu):
        return positions + dt * (mu @ x - positions + u)

    def reward(h, positions, u, mu):
        short = mu @ x - positions[:, 0]
        return -dt * (u[:, 0] ** 2 / 2 - u[:, 0] * short + short**2)

    return mf_envs.GaussianModel(
        *(horizon, start / start.sum(), levels, drift, reward, sigma * dt**0.5, -2.7, 3.3, bins),
        actions=(-2.5, 2.5),
        terminal_reward=lambda mu: -((mu @ x - x) ** 2) / 2,
    )


def riccati(horizon, sigma=0.5):
    """The value of `banks` off the grid, and each step's gain K in the control u = K (m - x)."""
    dt, curvature, constant, gains = 1 / horizon, 1.0, 0.0, []
    for _ in range(horizon):
        gain = (1 + curvature * (1 - dt)) / (1 + curvature * dt)
        constant += curvature * sigma**2 * dt / 2
        curvature = dt * (gain**2 - 2 * gain + 2) + curvature * (1 - dt - dt * gain) ** 2
        gains.append(gain)
    return -(curvature * START_VARIANCE / 2 + constant), gains[::-1]


def mean_inventory(times, duration=5.0, permanent=0.4, temporary=0.2, aversion=0.1, terminal=2.5):
    """The solution of 2κ E'' + α E' = 2φ E with E(0) = 1 and κ E'(T) + A E(T) = 0."""
    rates = np.roots([2 * temporary, permanent, -2 * aversion])
    at_end = (temporary * rates + terminal) * np.exp(rates * duration)
    return np.exp(np.outer(times, rates)) @ np.linalg.solve([[1, 1], at_end], [1, 0])


def timed(model, **settings):
    started = time.process_time()
    result = mf_agents.solve(model, **settings)
    return result, time.process_time() - started


def systemic_risk():
    for sizes in ((20, 20, 9), (400, 100, 41)):
        mf_agents.solve(banks(*sizes))  # compiles the kernels
    limit, rows = riccati(100_000)[0], []
    for sizes in [(50, 25, 41), (50, 50, 81), *((steps, 100, 161) for steps in (50, 200, 800, 3200))]:
        result, seconds = timed(banks(*sizes))
        value, error = result.details["value"], result.details["discretization_error"]
        shares = abs(value / riccati(sizes[0])[0] - 1), error / abs(value), abs(value / limit - 1)
        rows.append([*sizes, *(100 * share for share in shares), seconds])
    header = ["steps", "cells", "levels", "% off Riccati", "% reported", "% off continuous time", "seconds"]
    show("Systemic risk: the equilibrium's value", header, rows)


def execution():
    rows = []
    for settings in (
        {},
        {"permanent_impact": 0.1, "risk_aversion": 0.3},
        {"risk_aversion": 0.02, "terminal_cost": 1},
    ):
        model = gym.make("mf/OptimalExecution-v0", **settings).unwrapped.model
        result, seconds = timed(model)
        inventories = model.crowd(result.policy).flow @ model.centres[:, 0]
        names = {"permanent_impact": "permanent", "risk_aversion": "aversion", "terminal_cost": "terminal"}
        known = mean_inventory(np.linspace(0, 5, 51), **{names[key]: x for key, x in settings.items()})
        rows.append([settings or "default", result.status, 100 * np.abs(inventories - known).max(), seconds])
    show(
        "Optimal execution", ["settings", "status", "largest error in the mean inventory, %", "seconds"], rows
    )


def kuramoto():
    rows = []
    for strength in (0.5, 1.0, 1.4, 1.7, 2.0, 3.0):
        model = gym.make("mf/Kuramoto-v0", strength=strength).unwrapped.model
        result, seconds = timed(model)
        orders = np.abs(mf_envs.flow(model, result.policy) @ np.exp(1j * model.centres[:, 0]))
        rows.append([strength, result.status, orders[0], orders[70], seconds])
    show("Kuramoto", ["κ", "status", "order at the start", "order at time 7", "seconds"], rows)


def crowded_plane(bins, horizon, herding=0.0, speed=0.05, sigma=0.04):
    """A crowd crosses a square to a goal, pays for its density, and may be drawn to its own mean."""
    centres = (np.indices((bins, bins)).reshape(2, -1).T + 0.5) / bins
    start = np.exp(-((centres - 0.25) ** 2).sum(axis=1) / 0.02)

    def drift(h, x, a, mu):
        return x + speed * a + herding * (mu @ centres - x) if herding else x + speed * a

    def reward(h, x, a, mu):
        cells = np.minimum((x * bins).astype(int), bins - 1)
        crowding = np.log1p(bins**2 * mu)[cells[:, 0] * bins + cells[:, 1]]
        return -4 * ((x - 0.7) ** 2).sum(axis=1) - 0.2 * (a**2).sum(axis=1) - 0.1 * crowding

    return mf_envs.GaussianModel(
        horizon, start / start.sum(), 9, drift, reward, sigma, 0, 1, [bins, bins], actions=([-1, -1], [1, 1])
    )


def solve_plane(coarse_bins=None, **settings):
    """Run each in a process of its own, for its peak memory."""
    mf_agents.solve(crowded_plane(40, 12), iterations=25)  # compiles the kernels
    model = crowded_plane(100, 30, **settings)
    uniform = mf_envs.exploitability(model, None)
    start, seconds = None, 0.0
    for each in [crowded_plane(coarse_bins, 30, **settings), model] if coarse_bins else [model]:
        result, spent = timed(each, start=start, tolerance=1e-3 * uniform, iterations=60)
        start, seconds = result.policy, seconds + spent
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    row = settings, result.status, result.iterations, result.certificate / uniform, seconds, peak
    header = ["settings", "status", "iterations", "gap / uniform", "seconds", "peak GB"]
    show("100 × 100 cells, 9 × 9 levels, 30 steps", header, [row])


def plane():
    solve_plane()


def herding_plane():
    solve_plane(herding=0.02)


def herding_plane_from_coarse():
    solve_plane(coarse_bins=25, herding=0.02)


def step():
    from benchmarks.interfaces import single_rate

    names = "SystemicRisk", "OptimalExecution", "Kuramoto", "ContinuousLinearQuadratic", "ContinuousBeachBar"
    envs = {name: gym.make(f"mf/{name}-v0") for name in names}
    envs["`banks`, in plain NumPy"] = gym.make("mf/MeanField-v0", model=banks(50, 80, 41))
    pendulum, rows = gym.make("Pendulum-v1"), []
    for name, env in envs.items():
        ours, theirs = np.max([[single_rate(one, 0.1) for one in (env, pendulum)] for _ in range(3)], axis=0)
        rows.append([name, ours / 1000, ours / theirs])
    show("One env, with its resets", ["game", "thousand steps a second", "times Pendulum's"], rows)


if __name__ == "__main__":
    run_parts(systemic_risk, execution, kuramoto, step, plane, herding_plane, herding_plane_from_coarse)
