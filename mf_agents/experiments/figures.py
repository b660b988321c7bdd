"""Figures, drawn without pyplot so that no window opens and no global state changes."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from mf_agents.experiments.escaping import visible
from mf_agents.experiments.runs import GOALS
from mf_agents.experiments.summaries import Panel, Series
from mf_envs.storage import atomic_file

MAX_PANELS = 12
MAX_CURVES = 10
# A log axis shows this many decades; anything lower, zero included, is drawn on its lower edge.
DECADES = 6
MARKERS = "osD^vP<X>*"
_STYLE: Any = {
    "text.usetex": False,
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextmanager
def figure_file(stem: Path, panels: int, columns: int = 3, title: str = "") -> Iterator[list[Axes]]:
    """A grid of axes, which is then written as .png and .pdf."""
    columns = 2 if panels == 4 else min(columns, panels)
    rows = math.ceil(panels / columns)
    with matplotlib.rc_context(_STYLE):
        figure = Figure((max(6, 4.6 * columns), 3.8 * rows), layout="constrained")
        yield [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]
        if title:
            figure.suptitle(wrapped(title, 60 * columns), parse_math=False)
        for suffix in ("png", "pdf"):
            with atomic_file(stem.with_suffix(f".{suffix}")) as file:
                figure.savefig(file, format=suffix, dpi=150)
            # The layout is the slow part, and both files can share it.
            figure.set_layout_engine("none")


def wrapped(label: str, width: int = 48) -> str:
    return textwrap.fill(visible(label), width, max_lines=3, placeholder=" …")


def plot_curves(panels: Sequence[Panel], stem: Path) -> None:
    """The learning curves of a report."""
    left_out = f"The first {MAX_PANELS} of {len(panels):,} panels" if len(panels) > MAX_PANELS else ""
    shown = panels[:MAX_PANELS]
    with figure_file(stem, max(1, len(shown)), title=left_out if shown else "No runs yet") as all_axes:
        for axes, panel in zip(all_axes, shown, strict=False):
            draw_panel(axes, panel)


def draw_panel(axes: Axes, panel: Panel) -> None:
    gaps, title = panel.goal != "social", wrapped(panel.label)
    series = [one for one in panel.series if one.finished]
    if len(series) > MAX_CURVES:
        title += f"\nthe best {MAX_CURVES} of {len(series):,} curves"
        series = sorted(series, key=lambda one: one.curve[0][-1], reverse=not gaps)[:MAX_CURVES]
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="Episodes allowed", ylabel=GOALS[panel.goal], xscale="log")
    points = [point for one in panel.series for point in one.run.points]
    axes.set_xlim(min(points) / 1.3, max(points) * 1.3)
    draw_bands(axes, [(legend_label(one), one.run.points, one.curve) for one in series], log=gaps)


def legend_label(series: Series) -> str:
    return f"{series.label} [given: {series.given}]"


def draw_bands(axes: Axes, curves: Sequence[tuple[str, Sequence[float], ArrayLike]], log: bool) -> None:
    """Labelled curves, each with x (P,) and a band (3, P): the mean and the ends of its interval.

    The means set a log scale, so a wide band may run off it. NaN leaves a hole.
    """
    means = np.array([mean for _, _, band in curves for mean in np.asarray(band)[0] if not np.isnan(mean)])
    if not len(means):
        return
    floor = -math.inf
    if log and means.max() > 0:
        lowest = max(means[means > 0].min(), means.max() / 10**DECADES)
        floor = lowest / (3 if means.min() == lowest else 100)
        axes.set(yscale="log", ylim=(floor, 3 * means.max()))
        if means.min() < floor:
            axes.set_ylabel(f"{axes.get_ylabel()} (lower edge: 0 to {floor:.1g})")
    lines = []
    for place, (_, x, band) in enumerate(curves):
        mean, low, high = np.maximum(band, floor)
        style: Any = {"color": f"C{place}", "marker": MARKERS[place % len(MARKERS)], "markersize": 4}
        lines += axes.plot(x, mean, clip_on=False, **style)
        if len(x) == 1:
            axes.vlines(x, low, high, color=style["color"])
        else:
            axes.fill_between(x, low, high, color=style["color"], alpha=0.16, linewidth=0)
    axes.grid(alpha=0.25)
    # Labels are set afterwards: a legend would drop those that start with an underscore.
    legend = axes.legend(lines, ["-"] * len(lines), fontsize=7.5, framealpha=0.7)
    legend.set_in_layout(False)
    for text, (label, _, _) in zip(legend.get_texts(), curves, strict=True):
        text.set(text=wrapped(label, 60), parse_math=False)
