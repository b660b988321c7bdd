"""Draw the catalogue's pictures: each game's density at equilibrium. Name some to draw only those."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import mf_agents
import mf_envs
from mf_envs.mean_field.rendering import density_image

# Some horizons are longer than the default, so that the crowd has time to move.
PICTURES = {
    "left-right": ("LeftRight", {}),
    "rock-paper-scissors": ("RockPaperScissors", {}),
    "beach-bar": ("BeachBar", {"size": 12, "horizon": 12}),
    "treasure-hunting": ("TreasureHunting", {}),
    "equilibrium-price": ("EquilibriumPrice", {}),
    "linear-quadratic": ("LinearQuadratic", {}),
    "random-linear": ("RandomLinear", {}),
    "sis": ("SIS", {}),
    "crowd-motion": ("CrowdMotion", {"horizon": 16}),
    "building-evacuation": ("BuildingEvacuation", {"n_floors": 3, "length": 5, "width": 5, "horizon": 20}),
    "crowd-modelling": ("CrowdModelling", {}),
    "crowd-modelling-2d": ("CrowdModelling2D", {}),
    "four-rooms": ("CrowdModelling2D", {"preset": "four_rooms"}),
    "periodic-aversion": ("PeriodicAversion", {}),
    "garnet": ("Garnet", {}),
    "predator-prey": ("PredatorPrey", {}),
    "noisy-linear-quadratic": ("NoisyLinearQuadratic", {}),
    "noisy-beach-bar": ("NoisyBeachBar", {"bar": 50, "aversion": 1}),
    "aiyagari": ("Aiyagari", {}),
}


def over_time(flow):
    figure = Figure((4.4, 1.7), layout="constrained")
    axes = figure.subplots()
    shading = axes.imshow(flow.T, aspect="auto", origin="lower", vmin=0, interpolation="nearest")
    figure.colorbar(shading, label="density")
    axes.set(xlabel="step", ylabel="state")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def frames(model, flow):
    steps = np.rint(np.array([0, 0.15, 0.4, 1]) * (model.horizon - 1)).astype(int)
    has_panels = model.coordinates.shape[1] > 2
    figure = Figure((5.6, 2.4 if has_panels else 1.65), layout="constrained")
    for axes, h in zip(figure.subplots(*((2, 2) if has_panels else (1, 4))).flat, steps, strict=True):
        axes.imshow(density_image(model, flow[h]), interpolation="nearest")
        axes.set_title(f"step {h}", fontsize=10)
        axes.set_axis_off()
    return figure


def by_scenario(model, flow):
    """The flow along each whole history of shocks."""
    ends = [history for history in model.histories if len(history) == model.horizon]
    figure = Figure((6.6, 2.1), layout="constrained")
    for axes, end in zip(figure.subplots(1, len(ends), sharey=True), ends, strict=True):
        rows = [model.histories.index(end[: h + 1]) for h in range(model.horizon)]
        shading = axes.imshow(flow[rows].T, aspect="auto", origin="lower", vmin=0, vmax=flow.max())
        axes.set(xlabel="step", title=f"last shock {end[-1]}")
    figure.axes[0].set_ylabel("state")
    figure.colorbar(shading, label="density")
    return figure


def own_figure(model, policy):
    figure = Figure((8, 4), layout="constrained")
    model.draw(figure, policy.table)
    return figure


for name in sys.argv[1:] or PICTURES:
    game, settings = PICTURES[name]
    model = gym.make(f"mf/{game}-v0", **settings).unwrapped.model
    result = mf_agents.solve(model)
    print(name, result.status)
    flow = mf_envs.flow(model, result.policy)
    on_grid = model.coordinates is not None and model.coordinates.shape[1] > 1
    if model.horizon is None:
        figure = own_figure(model, result.policy)
    elif model.shocks is not None:
        figure = by_scenario(model, flow)
    else:
        figure = frames(model, flow) if on_grid else over_time(flow)
    figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=100)
