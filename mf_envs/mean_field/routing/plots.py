"""Pictures of the load on each link."""

import textwrap
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import networkx as nx
import numpy as np

from mf_envs.checks import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import FigureBase

Links = Sequence[tuple[Hashable, Hashable]]

MOST_NAMED_LINKS, MOST_NAMED_NODES = 8, 40
# A node's name is broken into lines of this many letters.
NAME_WIDTH = 12


def draw_loads(
    figure: "FigureBase", graph: nx.MultiDiGraph, links: Links, loads: Floats, time_step: float
) -> None:
    """`loads` (H, links) as a map of their peaks, and as curves of which the highest are named."""
    on_map, over_time = figure.subplots(1, 2)
    peaks = loads.max(axis=0)
    _draw_map(figure, on_map, graph, links, peaks)
    times, busiest = time_step * np.arange(len(loads) + 1), np.argsort(-peaks, kind="stable")
    for link in busiest[MOST_NAMED_LINKS:]:
        over_time.stairs(loads[:, link], times, color="0.85")
    named = np.sort(busiest[:MOST_NAMED_LINKS])
    # Loads often coincide, so the curves differ in their dashes too.
    curves = [
        over_time.stairs(loads[:, link], times, linewidth=2, linestyle=("-", "--", ":")[i % 3])
        for i, link in enumerate(named)
    ]
    labels = ["{}→{}".format(*links[link]) for link in named]
    # An entry's line and gaps take about five times the font's size, and each letter ⅔ of it.
    points = over_time.xaxis.label.get_size() * (5 + 2 / 3 * max(map(len, labels)))
    columns = max(1, int(72 * figure.bbox.width / figure.dpi / points))  # type: ignore[attr-defined]
    legend = figure.legend(curves, labels, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    over_time.set(xlabel="time", ylabel="vehicles on the link")


def _draw_map(
    figure: "FigureBase", axes: "Axes", graph: nx.MultiDiGraph, links: Links, peaks: Floats
) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.patches import FancyArrowPatch

    positions = nx.get_node_attributes(graph, "pos")
    if len(positions) < len(graph):
        positions = nx.kamada_kawai_layout(nx.Graph(graph), weight=None)
    highest = peaks.max() or 1
    colours, named = ScalarMappable(Normalize(0, highest), "viridis"), len(graph) <= MOST_NAMED_NODES
    drawn: Counter[tuple[Hashable, Hashable]] = Counter()
    for (tail, head), peak in zip(links, peaks, strict=True):
        # Links that share their ends bend apart.
        bend = 0.12 * graph.has_edge(head, tail) + 0.2 * drawn[tail, head]
        drawn[tail, head] += 1
        arrow = FancyArrowPatch(positions[tail], positions[head], connectionstyle=f"arc3,rad={bend}")
        arrow.set(arrowstyle="-|>", mutation_scale=9, color=colours.to_rgba(peak))
        arrow.set_linewidth(0.5 + 3 * peak / highest)
        arrow.shrinkA = arrow.shrinkB = 9 if named else 1
        axes.add_patch(arrow)
    xs, ys = np.transpose(list(positions.values()))
    axes.scatter(xs, ys, s=220 if named else 2, color="0.9")
    for node, (x, y) in positions.items() if named else ():
        name = textwrap.fill(str(node), NAME_WIDTH)
        axes.text(x, y, name, ha="center", va="center", fontsize="small", parse_math=False)
    axes.margins(0.12)
    axes.autoscale_view()  # now, or the layout would measure the names at the old limits
    axes.set_axis_off()
    figure.colorbar(colours, ax=axes, location="bottom", pad=0.02, aspect=35, label="peak load, in vehicles")
