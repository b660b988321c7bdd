"""Theorem 4.3 of the Markov-game paper, measured: using the factors keeps the episodes polynomial."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from mf_agents.experiments.figures import draw_bands, figure_file, legend_label
from mf_agents.experiments.reproductions.crossings import episodes_to
from mf_agents.experiments.summaries import Panel
from mf_agents.experiments.tables import Cell, Table

GAP = 0.05


def sweep(quick: bool) -> dict[str, Any]:
    points = [32 * 2**k for k in range(9 if quick else 14)]
    return {
        "envs": [{"id": "FactoredGame", "grid": {"n_players": [2, 3, 4] if quick else [2, 3, 4, 5, 6]}}],
        "agents": ["gerl-factored", "gerl", "latent-oracle"],
        # These games have CCEs with so much slack that a rough model finds one.
        "concept": "nash",
        "episodes": points[-1],
        "instances": 1 if quick else 5,
        "seeds": 1,
        "points": points,
    }


def analyse(panels: list[Panel], stem: Path) -> Table:
    rows: list[list[Cell]] = []
    players = [panel.series[0].run.env_settings["n_players"] for panel in panels]
    needs = defaultdict(list)
    for count, panel in zip(players, panels, strict=True):
        for series in panel.series:
            # Where the mean gap, and each end of its interval, falls to the target.
            crossings = [episodes_to(GAP, series.run.points, gaps) for gaps in series.curve]
            needs[legend_label(series)].append(crossings)
            rows.append([count, series.label, series.given, series.run.budget, *np.round(crossings).tolist()])
    with figure_file(stem, 1) as (axes,):
        axes.set(xlabel="Players", ylabel=f"Episodes to an exploitability of {GAP}", xticks=players)
        draw_bands(axes, [(label, players, np.transpose(need)) for label, need in needs.items()], log=True)
    first = panels[0].series[0].run.points[0]
    title = f"Episodes to a mean exploitability of {GAP}: {first} means at most that, and none means too many"
    return Table(["Players", "Agent", "Given", "Budget", "Episodes", "95% low", "95% high"], rows, title)
