"""Pictures of a mean-field policy and of the flow that it causes."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure, FigureBase

from mf_agents.experiments.reports.canvas import (
    Size,
    Style,
    characters,
    checked_look,
    drawing,
    panel_grid,
    shown,
)
from mf_agents.experiments.reports.flow_panels import Painter, scenarios_of
from mf_envs.checks import Floats
from mf_envs.mean_field.continuous.gaussian import GaussianModel
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.policies import PolicyLike

Model = MeanFieldModel | GaussianModel
Histories = Sequence[Sequence[int]] | None

MOST_FRAMES = 200
MOST_COLUMNS = 4
COLUMN_INCHES = 1.6  # the least width of a panel with its title and colour bar


@runtime_checkable
class Illustrated(Protocol):
    """A model with a picture of its own, such as the loads on a road network."""

    def draw(self, figure: FigureBase, policy: Floats) -> None:
        """Add axes to `figure` that show what the (nodes, S, A) table `policy` leads to."""


def plot_flow(
    model: Model,
    policy: PolicyLike,
    *,
    steps: Sequence[int] | None = None,
    scenarios: Histories = None,
    size: Size = None,
    style: Style = None,
) -> Figure:
    """The density over time when everyone follows `policy`, labelled with the model's `state_names`.

    Args:
        model: A mean-field model, such as `env.unwrapped.model`.
        policy: A policy, its (nodes, S, A) table, or None for the uniform one.
        steps: The steps to show side by side. By default a map gets three, and others one panel for all.
        scenarios: With common noise, the sequences of H shocks to show; by default up to four likely ones.
        size: The figure's (width, height) in inches.
        style: A Matplotlib style's name or file, a dict of rcParams, or a list of these.

    Returns:
        The figure.

    Example:
        >>> plot_flow(model, mf_agents.solve(model).policy).savefig("flow.pdf")  # doctest: +SKIP
    """
    chosen = scenarios_of(model.discretize(), policy, scenarios, _columns(size))
    return _figure_of([one.flow_panels(steps) for one in chosen], steps, size, style)


def plot_policy(
    model: Model,
    policy: PolicyLike,
    *,
    steps: Sequence[int] | None = None,
    scenarios: Histories = None,
    size: Size = None,
    style: Style = None,
) -> Figure:
    """What `policy` does in each state, labelled with the model's `state_names` and `action_names`.

    Grey marks the states that nobody reaches, and a cross an action that is not allowed.

    Args:
        model: A mean-field model, such as `env.unwrapped.model`.
        policy: A policy, its (nodes, S, A) table, or None for the uniform one.
        steps: The steps to show side by side. By default a map gets three, and others one panel for all.
        scenarios: With common noise, the sequences of H shocks to show; by default up to four likely ones.
        size: The figure's (width, height) in inches.
        style: A Matplotlib style's name or file, a dict of rcParams, or a list of these.

    Returns:
        The figure.
    """
    chosen = scenarios_of(model.discretize(), policy, scenarios, _columns(size))
    return _figure_of([one.policy_panels(steps) for one in chosen], steps, size, style)


def plot_solution(
    model: Model, policy: PolicyLike | Mapping[str, PolicyLike], *, size: Size = None, style: Style = None
) -> Figure:
    """The picture that `mfrl solve` writes: the model's own if it has `draw`, or else flow and policy.

    Args:
        model: A mean-field model, such as `env.unwrapped.model`.
        policy: A policy or its (nodes, S, A) table, or several by title.
        size: The figure's (width, height) in inches.
        style: A Matplotlib style's name or file, a dict of rcParams, or a list of these.

    Returns:
        The figure, with a band for each policy.
    """
    model, policies = model.discretize(), policy if isinstance(policy, Mapping) else {"": policy}
    # A model's own picture takes a table.
    own = model if isinstance(model, Illustrated) and model.timeline.is_listed else None
    grids = [] if own else [_overview(model, one, size) for one in policies.values()]
    rows, columns = (len(grids[0]), len(grids[0][0])) if grids else (1, 2.3)
    with drawing(
        len(policies) * (rows if rows == 1 else 0.8 * rows), min(columns, 3.2), size, style
    ) as figure:
        bands = figure.subfigures(len(policies), squeeze=False)[:, 0]
        for place, (title, one) in enumerate(policies.items()):
            if own:
                own.draw(bands[place], model.table(one))
            else:
                _fill(bands[place], grids[place])
            if title:
                bands[place].suptitle(shown(title, characters(figure)), fontweight="bold")
    return figure


def animate_flow(
    model: Model,
    policy: PolicyLike,
    *,
    scenario: Sequence[int] | None = None,
    size: Size = None,
    style: Style = None,
) -> FuncAnimation:
    """The density step by step, on one scale, when everyone follows `policy`.

    Args:
        model: A mean-field model with a horizon.
        policy: A policy, its (nodes, S, A) table, or None for the uniform one.
        scenario: With common noise, the sequence of H shocks to follow; by default the likeliest.
        size: The figure's (width, height) in inches.
        style: A Matplotlib style's name or file, a dict of rcParams, or a list of these.

    Returns:
        An animation of at most 200 evenly spaced steps, with the methods `save` and `to_jshtml`.

    Example:
        >>> animate_flow(model, policy).save("flow.gif", writer="pillow")  # doctest: +SKIP
    """
    model = model.discretize()
    if model.timeline.stationary:
        raise ValueError("the density of a stationary game does not move: plot its flow instead")
    followed = scenarios_of(model, policy, None if scenario is None else [scenario], most=1)[0]
    frames = np.unique(np.linspace(0, len(followed.nodes) - 1, MOST_FRAMES).round().astype(int))
    with panel_grid(1, size, style) as (figure, (axes,)):
        show = followed.draw_density(0, axes, peak=followed.flow.max())
        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # the axes stay where they are
    return FuncAnimation(figure, show, frames.tolist(), interval=max(50, min(500, 8_000 // len(frames))))


def _columns(size: Size) -> int:
    """How many panels fit side by side, which limits the scenarios and steps that are shown by default."""
    size = checked_look(size, None)["size"]
    return MOST_COLUMNS if size is None else int(np.clip(size[0] // COLUMN_INCHES, 1, MOST_COLUMNS))


def _overview(model: MeanFieldModel, policy: PolicyLike, size: Size) -> list[list[Painter]]:
    """One row of flow and policy, or with common noise a column of both for each scenario."""
    columns = _columns(size)
    scenarios = scenarios_of(model, policy, None, columns if columns > 2 else 1)
    if len(scenarios) > 1:
        flows, policies = (
            [one.flow_panels()[-1] for one in scenarios],
            [one.policy_panels()[0] for one in scenarios],
        )
        return [flows, policies]
    return [[*scenarios[0].flow_panels()[-2 if columns > 2 else -1 :], scenarios[0].policy_panels()[0]]]


def _figure_of(grid: list[list[Painter]], steps: Sequence[int] | None, size: Size, style: Style) -> Figure:
    if steps is None:
        grid = [row[-_columns(size) :] for row in grid]
    if len(grid[0]) == 1 or len(grid) == 1:
        panels = [panel for row in grid for panel in row]
        with panel_grid(len(panels), size, style) as (figure, all_axes):
            for panel, axes in zip(panels, all_axes, strict=True):
                panel(axes)
        return figure
    with drawing(0.8 * len(grid), 0.8 * len(grid[0]), size, style) as figure:
        _fill(figure, grid)
    return figure


def _fill(figure: FigureBase, grid: list[list[Painter]]) -> None:
    for panels, row in zip(grid, figure.subplots(len(grid), len(grid[0]), squeeze=False), strict=True):
        for panel, axes in zip(panels, row, strict=True):
            panel(axes)
