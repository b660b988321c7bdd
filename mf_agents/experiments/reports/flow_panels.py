"""The panels that pictures of flows and policies are made of."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import CenteredNorm, Colormap, Normalize, PowerNorm
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator, MaxNLocator

from mf_agents.experiments.reports.canvas import shown
from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.continuous.grid_model import GridModel
from mf_envs.mean_field.models.model import MeanFieldModel, Rules
from mf_envs.policies import PolicyLike

# Where a model's states lie in a picture: on one plane, or on one for each floor or type of agent.


@dataclass(frozen=True)
class Map:
    """Each state's `positions` (S, 2) on its own plane, and its `cells` (S, 2) with the planes side by side.

    `corners` has the first cell of each plane, by its name.
    """

    positions: Ints
    cells: Ints
    corners: dict[str, Ints]

    def picture(self, values: Floats) -> Floats:
        """The values (S,) in their cells, and NaN where there is no state."""
        picture = np.full(self.cells.max(axis=0) + 1, np.nan)
        picture[tuple(self.cells.T)] = values
        return picture

    def mark(self, axes: Axes) -> None:
        axes.set_aspect("equal")
        if len(self.corners) > 1:
            axes.set(xticks=[], yticks=[], ylim=(self.cells[:, 0].max() + 0.5, -0.5))
            for name, (row, column) in self.corners.items():
                axes.text(column - 0.5, row - 0.6, name, va="bottom", size="x-small")


def map_of(model: MeanFieldModel) -> Map | None:
    """None unless each state has its own place: its last two coordinates, on the plane of any others."""
    if model.coordinates is None or model.coordinates.shape[1] < 2:
        return None
    positions, leading, kind = model.coordinates[:, -2:], model.coordinates[:, :-2], "layer"
    if model.types is not None and (not leading.size or np.array_equal(leading, model.types[:, None])):
        leading, kind = model.types[:, None], "type"
    names, planes = np.unique(leading, axis=0, return_inverse=True)
    size = positions.max(axis=0) + 1
    margin = 0 if len(names) == 1 else 1 + size.max() // 6
    columns = math.ceil(math.sqrt(len(names)))
    corners = np.column_stack(np.divmod(np.arange(len(names)), columns)) * (size + margin) + [margin, 0]
    cells = corners[planes.ravel()] + positions
    if len(np.unique(cells, axis=0)) < len(cells):
        return None
    titles = [f"{kind} {', '.join(map(str, name))}" for name in names]
    return Map(positions, cells, dict(zip(titles, corners, strict=True)))


# The panels that pictures of flows and policies are made of.

Painter = Callable[[Axes], object]

# Up to this many states are drawn as lines, and up to this many state-action pairs as rows.
FEW_STATES = 6
FEW_PAIRS = 18
MOST_NAMES = 16
DRAWN_SCENARIOS = 64  # among which some are chosen, where the tree of shocks is not listed
MOST_SHOCKS = 12  # that a title lists one by one
MOST_CHANGES = 4  # of the shock, that a title lists as stretches
ARROWS_A_SIDE = 25
# A policy says nothing where the density is below this share of the step's largest.
UNREACHED = 1e-6


def scenarios_of(
    model: MeanFieldModel, policy: PolicyLike, histories: Sequence[Sequence[int]] | None, most: int
) -> list["Scenario"]:
    """The scenarios with these shocks, or else likely ones that differ. Without common noise there is one."""
    timeline = model.timeline
    is_box = isinstance(model, GridModel) and len(model.cells.bins) <= 2
    kind: type[Scenario] = BoxScenario if is_box else Scenario
    if not timeline.n_shocks:
        if histories is not None:
            raise ValueError("this model has no common noise, so it has no scenarios")
        crowd = model.crowd(policy)
        return [kind(model, timeline.nodes, crowd.present, crowd.policy)]
    paths = _varied_paths(model, most) if histories is None else [_path(model, one) for one in histories]
    rules = model.rules(policy)
    return [kind.along(model, rules, path) for path in paths]


@dataclass(frozen=True)
class Scenario:
    """What a population does along one sequence of shocks: its node, density and rule at each step."""

    model: MeanFieldModel
    nodes: Ints
    flow: Floats
    rules: Floats

    @classmethod
    def along(cls, model: MeanFieldModel, policy: Rules, nodes: Ints) -> "Scenario":
        flow, rules = [model.initial[None].copy()], []
        for node in nodes[:, None]:
            rules.append(policy(node, flow[-1]))
            flow.append(model.push(node, flow[-1], rules[-1]))
        return cls(model, nodes, np.concatenate(flow[:-1]), np.concatenate(rules))

    @functools.cached_property
    def map(self) -> Map | None:
        return map_of(self.model)

    def flow_panels(self, steps: Sequence[int] | None = None) -> list[Painter]:
        last = len(self.nodes) - 1
        if steps is None and last and self.map is None:
            return [self.draw_flow]
        return [functools.partial(self.draw_density, h) for h in self._steps(steps, [0, last // 4, last])]

    def policy_panels(self, steps: Sequence[int] | None = None) -> list[Painter]:
        last = len(self.nodes) - 1
        if steps is None and last and self.map is None:
            return [self.draw_policy]
        draw = self.draw_rule if self.map is None else self.draw_moves
        return [functools.partial(draw, h) for h in self._steps(steps, [last // 4, last // 2, 3 * last // 4])]

    def draw_flow(self, axes: Axes) -> None:
        self._label_steps(axes, "Flow")
        if self.model.n_states > FEW_STATES:
            _densities(axes, self.flow.T, self.flow.max())
            _name_ticks(axes.yaxis, "State", self.model.state_names)
            return
        lines = axes.plot(self.flow, marker="." if len(self.flow) <= 60 else "")
        names = self.model.state_names or [f"state {state}" for state in range(self.model.n_states)]
        _legend(axes, lines, names)
        axes.set(ylabel="Density", ylim=(-0.02 * self.flow.max(), 1.1 * self.flow.max()))
        _name_ticks(axes.xaxis, "Step", None)

    def draw_density(self, h: int, axes: Axes, peak: float | None = None) -> Callable[[int], None]:
        """The density at one step, on a scale up to `peak`. Returns a function that shows another step."""
        peak = peak or self.flow[h].max()
        if self.map is not None:
            image = _densities(axes, self.map.picture(self.flow[h]), peak)
            self.map.mark(axes)
        else:
            bars = axes.stairs(self.flow[h], np.arange(self.model.n_states + 1) - 0.5, fill=True)
            axes.set(ylabel="Density", ylim=(0, 1.05 * peak), xmargin=0)
            _name_ticks(axes.xaxis, "State", self.model.state_names)

        def show(h: int) -> None:
            axes.title.set_text(self._title("Density", h))
            if self.map is not None:
                image.set_data(self.map.picture(self.flow[h]))
            else:
                bars.set_data(self.flow[h])

        show(h)
        return show

    def draw_policy(self, axes: Axes) -> None:
        model, table = self.model, self._table
        self._label_steps(axes, "Policy")
        states, actions = np.nonzero(self._allowed.any(axis=0))
        if len(states) <= FEW_PAIRS:
            _probabilities(axes, table[:, states, actions].T, self._allowed[:, states, actions].T)
            state_names = model.state_names or range(model.n_states)
            action_names = model.action_names or range(model.n_actions)
            names = [
                f"{shown(str(state_names[s]))}, {shown(str(action_names[a]))}"
                for s, a in zip(states, actions, strict=True)
            ]
            axes.set_yticks(range(len(names)), names)
            axes.hlines(
                np.flatnonzero(np.diff(states)) + 0.5, -0.5, len(table) - 0.5, color="black", linewidth=0.8
            )
            axes.set_ylabel("State, action")
            return
        if model.n_actions == 2:
            name = shown(model.action_names[1]) if model.action_names else "action 1"
            _probabilities(axes, table[..., 1].T, self._allowed[..., 1].T, f"Probability of {name}")
        else:
            likeliest = np.where(np.isnan(table[..., 0]), np.nan, table.argmax(axis=2))
            colours = matplotlib.colormaps["viridis"].resampled(model.n_actions)
            image = _image(axes, likeliest.T, "", colours, Normalize(-0.5, model.n_actions - 0.5))
            assert image.colorbar is not None
            _name_ticks(image.colorbar.ax.yaxis, "Most likely action", model.action_names)
        _name_ticks(axes.yaxis, "State", model.state_names)

    def draw_rule(self, h: int, axes: Axes) -> None:
        """The probability of each action in each state, at one step."""
        _probabilities(axes, self._table[h].T, self._allowed[h].T)
        axes.set_title(self._title("Policy", h))
        _name_ticks(axes.xaxis, "State", self.model.state_names)
        _name_ticks(axes.yaxis, "Action", self.model.action_names)

    def draw_moves(self, h: int, axes: Axes) -> None:
        """Arrows from each state to its mean next place."""
        plane, density = self.map, self.flow[h]
        assert plane is not None
        # The scale's dark end would hide the arrows.
        _image(axes, plane.picture(density), "Density", "Blues", Normalize(0, 1.5 * density.max()))
        axes.set_title(self._title("Mean move", h))
        plane.mark(axes)
        stride = 1 + plane.cells.max() // ARROWS_A_SIDE
        arrows = (plane.positions % stride == 0).all(axis=1) & (density > 0)
        down, right = self._mean_moves(h, plane)[:, arrows]
        if (longest := np.hypot(down, right).max(initial=0)) > 1e-9:
            units = {"angles": "xy", "scale_units": "xy", "scale": longest / (0.9 * stride)}
            axes.quiver(*plane.cells[arrows].T[::-1], right, down, color="tab:red", **units)

    def _mean_moves(self, h: int, plane: Map) -> Floats:
        """(2, S) in cells. The mean is circular, since a map may wrap round."""
        rule, period = self.rules[h], plane.positions.max(axis=0) + 1
        rows = self.model.transitions.at(self.nodes[h], self.model.coupled(self.flow[h].copy(), rule))
        moves = []
        for turn, length in zip(np.exp(2j * np.pi * plane.positions / period).T, period, strict=True):
            expected = rows.expect(turn.real.copy()) + 1j * rows.expect(turn.imag.copy())
            ahead = (rule * expected.reshape(rule.shape)).sum(axis=1)
            moves.append(np.angle(ahead / turn) * length / (2 * np.pi))
        return np.array(moves)

    @functools.cached_property
    def _table(self) -> Floats:
        """The policy (steps, S, A), with NaN where nobody comes."""
        reached = self.flow > UNREACHED * self.flow.max(axis=1, keepdims=True)
        return np.where(reached[..., None], self.rules, np.nan)

    @functools.cached_property
    def _allowed(self) -> np.ndarray:
        """Illegal actions pay minus infinity too."""
        return np.isfinite(self.model.reward.batch(self.nodes, self.model.coupled(self.flow, self.rules)))

    def _steps(self, chosen: Sequence[int] | None, default: list[int]) -> list[int]:
        return [checks.index("step", h, len(self.nodes)) for h in chosen or dict.fromkeys(default)]

    @property
    def _shocks_fit_title(self) -> bool:
        shocks = self.model.timeline.shocks[self.nodes]
        return len(shocks) <= MOST_SHOCKS or len(np.flatnonzero(np.diff(shocks))) <= MOST_CHANGES

    def _label_steps(self, axes: Axes, subject: str) -> None:
        """Label a panel of all steps. Shocks that are too many for its title get a strip above it."""
        axes.set_xlabel("Step")
        if self._shocks_fit_title:
            axes.set_title(self._title(subject))
            return
        timeline, strip = self.model.timeline, axes.inset_axes((0, 1.03, 1, 0.17), sharex=axes)
        strip.stairs(timeline.shocks[self.nodes], np.arange(len(self.nodes) + 1) - 0.5, baseline=None)
        strip.set(title=subject, yticks=[], ylim=(-0.5, timeline.n_shocks - 0.5))
        strip.set_ylabel("Shock", rotation=0, ha="right", va="center", size="small")
        strip.tick_params(bottom=False, labelbottom=False)

    def _title(self, subject: str, h: int | None = None) -> str:
        timeline = self.model.timeline
        if timeline.stationary:
            return f"Stationary {subject.lower()}"
        title = subject if h is None else f"{subject} at step {h}"
        if not timeline.n_shocks:
            return title
        known = self.nodes[: None if h is None else h + 1]
        if not self._shocks_fit_title:
            return f"{title}, shock {timeline.shocks[known[-1]]}"
        shocks = " ".join(map(str, timeline.shocks[known]))
        if len(known) > MOST_SHOCKS:
            stretches = [(z, len(list(steps))) for z, steps in itertools.groupby(timeline.shocks[known])]
            shocks = ", ".join(f"{z} ({n} steps)" if n > 1 else str(z) for z, n in stretches)
        if timeline.is_listed:
            title += f", probability {timeline.probabilities[known[-1]]:.2g}"
        return f"{title}\n{shown(f'shocks {shocks}', 40)}"


@dataclass(frozen=True)
class BoxScenario(Scenario):
    """A scenario on a line or a plane. Its axes show positions, and its densities are per length or area."""

    model: GridModel

    def draw_flow(self, axes: Axes) -> None:
        self._label_steps(axes, "Flow")
        self._by_step(_densities(axes, self._heights.T, self._heights.max()))

    def draw_density(self, h: int, axes: Axes, peak: float | None = None) -> Callable[[int], None]:
        grid, heights = self.model.cells, self._heights
        peak = (peak or self.flow[h].max()) / grid.widths.prod()
        if self.map is not None:
            image = self._on_plane(_densities(axes, heights[h].T, peak))
        else:
            bars = axes.stairs(
                heights[h], np.linspace(grid.low[0], grid.high[0], grid.bins[0] + 1), fill=True
            )
            axes.set(xlabel="Position", ylabel="Density", ylim=(0, 1.05 * peak), xmargin=0)

        def show(h: int) -> None:
            axes.title.set_text(self._title("Density", h))
            (bars if self.map is None else image).set_data(heights[h].T)

        show(h)
        return show

    def draw_policy(self, axes: Axes) -> None:
        if self.model.diffusion.box is None:
            super().draw_policy(axes)
            if self._allowed.any(axis=0).sum() > FEW_PAIRS:
                self._by_step(axes.images[0])
                for crosses in axes.lines:
                    crosses.set_ydata(
                        self.model.cells.centres()[np.asarray(crosses.get_ydata(), dtype=int), 0]
                    )
            return
        controls = self._controls[..., 0].T
        self._label_steps(axes, "Policy")
        meaning = "Mean action" if self._controls.shape[2] == 1 else "Mean of action 0"
        is_signed = np.nanmin(controls) < 0 < np.nanmax(controls)
        colours, scale = ("RdBu_r", CenteredNorm()) if is_signed else ("viridis", Normalize())
        self._by_step(_image(axes, controls, meaning, colours, scale))

    def draw_rule(self, h: int, axes: Axes) -> None:
        is_real = self.model.diffusion.box is not None
        lines = axes.plot(self.model.cells.centres()[:, 0], (self._controls if is_real else self._table)[h])
        axes.set(
            title=self._title("Policy", h),
            xlabel="Position",
            ylabel="Mean action" if is_real else "Probability",
        )
        if len(lines) > 1:
            names = (not is_real and self.model.action_names) or [f"action {i}" for i in range(len(lines))]
            _legend(axes, lines[:MOST_NAMES], names[:MOST_NAMES])

    def draw_moves(self, h: int, axes: Axes) -> None:
        grid, heights = self.model.cells, self._heights[h]
        assert self.map is not None
        self._on_plane(_image(axes, heights.T, "Density", "Blues", Normalize(0, 1.5 * heights.max())))
        axes.set_title(self._title("Mean move", h))
        strides = 1 + np.array(grid.bins) // ARROWS_A_SIDE
        arrows = (grid.coordinates() % strides == 0).all(axis=1) & ~np.isnan(self._table[h, :, 0])
        moves = self._mean_moves(h, self.map)[:, arrows]
        if (longest := np.hypot(*moves / strides[:, None]).max(initial=0)) > 1e-9:
            units = {"angles": "xy", "scale_units": "xy", "scale": longest / 0.9}
            axes.quiver(*grid.centres()[arrows].T, *moves * grid.widths[:, None], color="tab:red", **units)

    @functools.cached_property
    def _heights(self) -> Floats:
        grid = self.model.cells
        return np.asarray(self.flow.reshape(-1, *grid.bins) / grid.widths.prod())

    @functools.cached_property
    def _controls(self) -> Floats:
        """The mean actions (steps, S, k), with NaN where nobody comes."""
        box = self.model.diffusion.box
        assert box is not None
        return self._table @ box.values

    def _by_step(self, image: AxesImage) -> None:
        grid = self.model.cells
        image.origin = "lower"
        image.set_extent((-0.5, len(self.nodes) - 0.5, grid.low[0], grid.high[0]))
        image.axes.yaxis.set(major_locator=AutoLocator(), label_text="Position")

    def _on_plane(self, image: AxesImage) -> AxesImage:
        grid = self.model.cells
        image.origin = "lower"
        image.set_extent((grid.low[0], grid.high[0], grid.low[1], grid.high[1]))
        image.axes.autoscale(False)
        for number, axis in enumerate((image.axes.xaxis, image.axes.yaxis)):
            axis.set(major_locator=AutoLocator(), label_text=f"x[{number}]")
        return image


def _path(model: MeanFieldModel, history: Sequence[int]) -> Ints:
    with suppress(ValueError):
        if len(history) == model.timeline.n_steps:
            return model.timeline.path(history)
    raise ValueError(f"{history} is not a sequence of {model.timeline.n_steps} shocks that can occur")


def _varied_paths(model: MeanFieldModel, most: int) -> list[Ints]:
    """The likeliest scenario, and then each time the one that best combines being likely with being new.

    Where the tree is not listed, they come from some drawn ones, which count as equally likely.
    """
    timeline = model.timeline
    if timeline.is_listed:
        nodes = [timeline.leaves]
        for _ in range(timeline.n_steps - 1):
            nodes.append(timeline.parents[nodes[-1]])
        paths, weights = np.column_stack(nodes[::-1]), timeline.probabilities[timeline.leaves]
    else:
        paths = timeline.draw_paths(DRAWN_SCENARIOS, np.random.default_rng(0)).T
        weights = np.ones(len(paths))
    shocks = timeline.shocks[paths]
    chosen: list[int] = []
    novelty = np.full(len(paths), timeline.n_steps)  # the steps that set each apart from the nearest chosen
    while len(chosen) < most and novelty.any():
        chosen.append(int(np.argmax(novelty * weights ** (1 / timeline.n_steps))))
        novelty = np.minimum(novelty, (shocks != shocks[chosen[-1]]).sum(axis=1))
    return list(paths[chosen])


def _name_ticks(axis: Axis, meaning: str, names: Sequence[str] | None) -> None:
    """Whole numbers, or the names of as many as can be read."""
    axis.set_label_text(meaning)
    if names is None:
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        return
    places = range(0, len(names), -(-len(names) // MOST_NAMES))
    texts = [shown(names[place], 24) for place in places]
    if isinstance(axis, XAxis) and sum(map(len, texts)) > 30:
        axis.set_ticks(places, texts, rotation=45, ha="right", rotation_mode="anchor")
    else:
        axis.set_ticks(places, texts)


def _densities(axes: Axes, picture: Floats, peak: float) -> AxesImage:
    # On a square-root scale, a crowd that starts in one state does not black out the later steps.
    return _image(axes, picture, "Density", "magma", PowerNorm(0.5, 0, peak))


def _probabilities(axes: Axes, picture: Floats, allowed: np.ndarray, meaning: str = "Probability") -> None:
    _image(axes, picture, meaning, "Blues", Normalize(0, 1))
    rows, columns = np.nonzero(~allowed)
    size = min(5, 150 / max(allowed.shape))
    axes.plot(
        columns,
        rows,
        "x",
        color="tab:red",
        markersize=size,
        markeredgewidth=size / 6,
        rasterized=len(rows) > 2_000,
        scalex=False,
        scaley=False,
    )


def _image(axes: Axes, picture: Floats, meaning: str, colours: str | Colormap, scale: Normalize) -> AxesImage:
    """Grey shows through where there is no state, or where nobody comes."""
    image = axes.imshow(picture, colours, scale, aspect="auto", interpolation="nearest")
    axes.set_facecolor("0.8")
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    # An inset is as tall as the picture, also where a map leaves part of its panel empty.
    axes.figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)), label=meaning)
    return image


def _legend(axes: Axes, lines: Sequence[Line2D], names: Sequence[str]) -> None:
    """Beside the panel, since any place inside may hold data."""
    texts = [shown(name, 14) for name in names]
    axes.legend(
        lines, texts, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small", handlelength=1
    )
