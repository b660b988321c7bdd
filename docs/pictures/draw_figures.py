"""Redraw the pictures of docs/index.md and docs/results.md: `python docs/pictures/draw_figures.py`."""

import tempfile
from pathlib import Path

import gymnasium as gym

import mf_agents
from mf_agents import experiments

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as folder:
    names = ("auto", "fictitious-play", "mirror-descent", "fixed-point")
    planners = [{"name": name, "settings": {"iterations": 300}} for name in names]
    results = experiments.compare("CrowdModelling", planners, folder, episodes=1, seeds=1, workers=1)
    experiments.plot_curves(results, "iterations", size=(4, 3.2)).savefig(HERE / "planners.png")

model = gym.make("mf/NoisyBeachBar-v0", bar=50).unwrapped.model
experiments.plot_flow(model, mf_agents.solve(model).policy, size=(7, 2.8)).savefig(
    HERE / "scenarios.png", dpi=110
)

model = gym.make("mf/CrowdModelling2D-v0", preset="four_rooms").unwrapped.model
experiments.plot_flow(model, mf_agents.solve(model).policy, size=(8, 2.3)).savefig(HERE / "front-page.png")
