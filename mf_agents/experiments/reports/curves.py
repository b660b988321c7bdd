"""Drawing scores as curves with their intervals, a panel for each game."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter
from numpy.typing import ArrayLike

from mf_agents.experiments.reports.canvas import Size, Style, characters, legend_below, panel_grid, shown
from mf_envs.checks import Floats

MAX_PANELS = 12
MAX_CURVES = 10
MAX_FAILURE_LINES = 3
# A log axis spans at most this many decades, and ends where no curve has a point for EMPTY_DECADES.
DECADES, EMPTY_DECADES = 8, 3
MARKERS = "osD^vP<X>*"
MOST_MARKERS = 12
SPARE_COLOURS = ("Dark2", "tab20b")


@dataclass(frozen=True)
class Curve:
    """A score against x (P,). `band` (3, P) is the mean and the ends of its interval; NaN leaves a hole.

    Without x, it is a level that holds everywhere, as a planner's score does against episodes.
    Curves with one `label` have one colour. The legend shows it with the `remark`.
    """

    label: str
    x: ArrayLike | None
    band: ArrayLike
    remark: str = ""

    @property
    def entry(self) -> str:
        return f"{self.label} [{self.remark}]" if self.remark else self.label

    @property
    def means(self) -> Floats:
        return np.asarray(self.band, dtype=float)[0]


@dataclass(frozen=True)
class Plot:
    """One panel. Lower scores are better if they are `gaps`, which get a log axis."""

    title: str
    x_label: str
    y_label: str
    curves: list[Curve]
    gaps: bool = True
    log_x: bool = True
    ticks: dict[float, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # a line for each series that has some


def draw_plots(plots: Sequence[Plot], size: Size = None, style: Style = None) -> Figure:
    """A grid of the plots, in which a label keeps its colour. It says what it leaves out."""
    kept = plots[:MAX_PANELS]
    curves = [_best_curves(plot) for plot in kept]
    with panel_grid(max(1, len(kept)), size, style) as (figure, all_axes):
        width = characters(figure, min(3, len(all_axes)))
        pens = _pens(list(dict.fromkeys(curve.label for panel in curves for curve in panel)))
        lines: dict[str, Line2D] = {}
        for axes, plot, panel in zip(all_axes, kept, curves, strict=False):
            axes.set(title=_title(plot, width), xlabel=shown(plot.x_label), ylabel=shown(plot.y_label))
            lines |= _draw(axes, plot, panel, pens)
        legend_below(figure, lines, may_grow=size is None)
        if len(plots) != len(kept) or not plots:
            figure.suptitle(f"The first {MAX_PANELS} of {len(plots):,} panels" if plots else "No runs yet")
    return figure


def _title(plot: Plot, width: int) -> str:
    lines = [plot.title, *plot.failures[:MAX_FAILURE_LINES]]
    if more := plot.failures[MAX_FAILURE_LINES:]:
        lines.append(f"and failures in {len(more):,} more")
    if len(plot.curves) > MAX_CURVES:
        lines.append(f"the best {MAX_CURVES} of {len(plot.curves):,} curves")
    return "\n".join(shown(line, width) for line in lines)


def _pens(labels: list[str]) -> dict[str, tuple[Any, str]]:
    """A colour and a marker for each label of a figure. A style has too few colours for a crowded one."""
    colours = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", ["black"])
    if len(labels) > MAX_CURVES:
        colours = [
            *colours,
            *(colour for name in SPARE_COLOURS for colour in matplotlib.color_sequences[name]),
        ]
    return dict(zip(labels, zip(itertools.cycle(colours), itertools.cycle(MARKERS)), strict=False))


def _best_curves(plot: Plot) -> list[Curve]:
    if len(plot.curves) <= MAX_CURVES:
        return plot.curves
    return sorted(plot.curves, key=lambda curve: curve.means[-1], reverse=not plot.gaps)[:MAX_CURVES]


def _draw(axes: Axes, plot: Plot, curves: list[Curve], pens: dict[str, tuple[Any, str]]) -> dict[str, Line2D]:
    """Each curve's line, by its entry in the legend."""
    floor, ceiling = _log_limits(curves) if plot.gaps else (-math.inf, math.inf)
    if floor > 0:
        axes.set(yscale="log", ylim=(floor, ceiling))
    lines, off_axis = {}, []
    for curve in curves:
        colour, marker = pens[curve.label]
        band = np.asarray(curve.band, dtype=float)
        mean, low, high = np.ma.masked_invalid(np.clip(band, floor, ceiling)).filled(np.nan)
        if curve.x is None:
            lines[curve.entry] = axes.axhline(mean[-1], color=colour, linestyle="--", clip_on=False, zorder=3)
        else:
            x = np.asarray(curve.x, dtype=float)
            (lines[curve.entry],) = axes.plot(x, mean, color=colour, clip_on=False, zorder=3)
            lines[curve.entry].set(marker=marker, markersize=4, markevery=1 + len(x) // MOST_MARKERS)
            # Scores that are all infinite would leave the axis without a range.
            axes.update_datalim(np.column_stack([x, x]), updatey=False)
            if len(x) == 1:
                axes.vlines(x, low, high, color=colour)
            else:
                axes.fill_between(x, low, high, color=colour, alpha=0.16, linewidth=0)
        if not floor <= (last := curve.means[-1]) < math.inf and not math.isnan(last):
            off_axis.append((f"{'below' if last < floor else 'above'} the axis: {last:.2g}", colour))
    for row, (text, colour) in enumerate(off_axis):
        place_in_points = (4, 4 + row * matplotlib.rcParams["font.size"])
        axes.annotate(
            text, (0, 0), place_in_points, "axes fraction", "offset points", color=colour, size="small"
        )
    if plot.log_x:
        first, final = axes.dataLim.intervalx
        if math.isclose(first, final):  # Matplotlib warns as it widens a single point's axis
            axes.set_xlim(first / 2, 2 * final)
        axes.set_xscale("log")
        if math.prod(axes.get_xlim()) and axes.get_xlim()[1] > 10 * axes.get_xlim()[0]:
            axes.xaxis.set_minor_formatter(NullFormatter())
    if plot.ticks:
        axes.set_xticks(list(plot.ticks), [shown(text, 14) for text in plot.ticks.values()])
        axes.set_xticks([], minor=True)
    axes.grid(True, alpha=0.25)
    return lines


def _log_limits(curves: list[Curve]) -> tuple[float, float]:
    """The ends of a log axis on which the worst curve's course can be read. Other scores go on an edge.

    So a solver that is exact, or far better than the others, does not flatten them.
    """
    means = np.concatenate([[], *(curve.means for curve in curves)])
    positive = np.sort(means[np.isfinite(means) & (means > 0)])
    if not len(positive):
        return -math.inf, math.inf
    moving = [curve.means[np.isin(curve.means, positive)] for curve in curves if curve.x is not None]
    moving = [values for values in moving if len(values)]
    lowest = max((values.min() for values in moving), default=positive[0])
    for value in sorted(itertools.chain(*moving), reverse=True):
        if lowest > value >= lowest / 10**EMPTY_DECADES:
            lowest = value
    # A level joins the axis only if it is near.
    lowest = max(positive[positive >= lowest / 10].min(), positive[-1] / 10**DECADES)
    # An edge that holds scores from beyond it stands further off.
    return lowest / (4 if (means < lowest).any() else 2), positive[-1] * (4 if np.isinf(means).any() else 2)
