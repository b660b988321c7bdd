"""Pictures of a mean-field policy and of the flow that it causes."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator

import mf_envs
from mf_agents.experiments.figures import figure_file
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.model import MeanFieldModel

# Up to this many states are drawn as lines, and up to this many state-action pairs as rows.
FEW_STATES = 5
FEW_PAIRS = 18
ARROWS_A_SIDE = 25
# A policy says nothing where the density is below this share of the step's largest.
UNREACHED = 1e-6


def plot_policies(model: MeanFieldModel, policies: dict[str, Floats], stem: Path, title: str) -> None:
    """A row of panels for each named (H, S, A) table."""
    cells = _map_cells(model)
    columns = 2 if cells is None else 3
    with figure_file(stem, columns * len(policies), columns, title) as all_axes:
        for row, (name, table) in enumerate(policies.items()):
            axes, flow = all_axes[row * columns : (row + 1) * columns], mf_envs.flow(model, table)
            reached = flow > UNREACHED * flow.max(axis=1, keepdims=True)
            if cells is None:
                _flow_over_time(axes[0], flow, f"{name}: flow")
                _policy_over_time(axes[1], table, reached, f"{name}: policy")
                continue
            early, last = model.horizon // 4, model.horizon - 1
            for place, h in enumerate((early, last)):
                _densities(axes[place], _on_map(cells, flow[h]), f"{name}: flow at step {h}")
            _moves(axes[2], model, table, cells, early, f"{name}: mean move at step {early}")


def _map_cells(model: MeanFieldModel) -> Ints | None:
    """The (S, 2) cells of a model whose states each have a place of their own on a plane."""
    cells = model.coordinates
    if cells is None or cells.shape[1] != 2 or len(np.unique(cells, axis=0)) < len(cells):
        return None
    return cells


def _on_map(cells: Ints, values: Floats) -> Floats:
    picture = np.full(cells.max(axis=0) + 1, np.nan)
    picture[cells[:, 0], cells[:, 1]] = values
    return picture


def _moves(axes: Axes, model: MeanFieldModel, table: Floats, cells: Ints, h: int, title: str) -> None:
    """Arrows from each state to its mean next place. The mean is circular, since a map may wrap round."""
    crowd, period = model.crowd(table), cells.max(axis=0) + 1
    turns = np.exp(2j * np.pi * cells / period)
    moves = []
    for turn, length in zip(turns.T, period, strict=True):
        real, imaginary = (crowd.rows.at(h).expect(part.copy()) for part in (turn.real, turn.imag))
        ahead = (table[h] * (real + 1j * imaginary).reshape(table[h].shape)).sum(axis=1)
        moves.append(np.angle(ahead / turn) * length / (2 * np.pi))
    _image(axes, _on_map(cells, crowd.flow[h]), title, "Density", cmap="Blues", vmin=0)
    shown = (cells % (1 + period.max() // ARROWS_A_SIDE) == 0).all(axis=1) & (crowd.flow[h] > 0)
    down, right = np.array(moves)[:, shown]
    if down.any() or right.any():
        axes.quiver(cells[shown, 1], cells[shown, 0], right, down, angles="xy", color="tab:red")


def _flow_over_time(axes: Axes, flow: Floats, title: str) -> None:
    if flow.shape[1] > FEW_STATES:
        _densities(axes, flow.T, title)
        axes.set(xlabel="Step", ylabel="State")
        return
    for state, densities in enumerate(flow.T):
        axes.plot(densities, marker=".", label=f"state {state}")
    axes.set(title=title, xlabel="Step", ylabel="Density", ylim=(-0.02, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.legend()


def _policy_over_time(axes: Axes, table: Floats, reached: Any, title: str) -> None:
    horizon, n_states, n_actions = table.shape
    if n_states * n_actions > FEW_PAIRS:
        _actions(axes, np.where(reached, table.argmax(axis=2), np.nan).T, n_actions, title)
        axes.set(xlabel="Step", ylabel="State")
        return
    rows = np.where(reached[..., None], table, np.nan).reshape(horizon, -1).T
    _image(axes, rows, title, "Probability", cmap="Blues", vmin=0, vmax=1)
    axes.set_yticks(range(len(rows)), [f"{s}, {a}" for s in range(n_states) for a in range(n_actions)])
    axes.hlines(n_actions * np.arange(1, n_states) - 0.5, -0.5, horizon - 0.5, color="black", linewidth=0.8)
    axes.set(xlabel="Step", ylabel="State, action")


def _densities(axes: Axes, picture: Floats, title: str) -> None:
    # On a square-root scale, a crowd that starts in one state does not black out the later steps.
    _image(axes, picture, title, "Density", cmap="magma", norm=PowerNorm(0.5, vmin=0))


def _actions(axes: Axes, picture: Floats, n_actions: int, title: str) -> None:
    colours = matplotlib.colormaps["viridis"].resampled(n_actions)
    bar = _image(axes, picture, title, "Most likely action", cmap=colours, vmin=-0.5, vmax=n_actions - 0.5)
    bar.locator = MaxNLocator("auto", integer=True, min_n_ticks=1)


def _image(axes: Axes, picture: Floats, title: str, meaning: str, **colours: Any) -> Any:
    """Grey shows through where there is no state, or where nobody comes."""
    image = axes.imshow(picture, aspect="auto", interpolation="nearest", **colours)
    axes.set(title=title, facecolor="0.8")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return axes.figure.colorbar(image, ax=axes, label=meaning)
