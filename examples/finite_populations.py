"""Play a mean-field equilibrium with 10 to 100,000 agents, and plot how the errors fall with N."""

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

import mf_agents
import mf_envs

model = gym.make("mf/BeachBar-v0", size=8, horizon=6).unwrapped.model
policy = mf_agents.solve(model).policy

# Errors shrink with N, so larger populations need fewer episodes.
episodes = {10: 50_000, 30: 20_000, 100: 6000, 1000: 600, 10_000: 60, 100_000: 12}
results = [mf_envs.finite_gaps(model, policy, n_agents, count) for n_agents, count in episodes.items()]
for gaps in results:
    print(f"N = {gaps.n_agents:>7,}: return {gaps.value} (limit {gaps.limit_value:.4g}), gain {gaps.gain}")

sizes = np.array(list(episodes))
figure, panels = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
titles = {
    "density_distance": "Density: distance from the limit",
    "return_distance": "Return: distance from the limit",
    "gain": "Gain by the best response",
}
for axes, (field, title) in zip(panels, titles.items(), strict=True):
    means, errors = np.array([getattr(gaps, field) for gaps in results]).T
    axes.errorbar(sizes, means, 2 * errors, marker="o", capsize=3, label="± 2 standard errors")
    axes.set(title=title, xlabel="agents N", xscale="log")
    if field == "gain":
        axes.axhline(results[0].limit_gain, color="grey", linestyle="--", label="limit")
    else:
        axes.loglog(sizes, means[-1] * np.sqrt(sizes[-1] / sizes), "--", color="grey", label="1 / √N")
    axes.legend()
figure.savefig("finite-populations.png", dpi=90)
