"""The separation of Huang, Yardim and He (Section 5), measured by running the learners.

On one family of models, `omle` certifies a social optimum and `bridge` an equilibrium. An episode
has one informative transition, like a query. The test of fit would add a constant, so it is off.
"""

from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure

from mf_agents.experiments.reports.curves import Curve, Plot, draw_plots
from mf_agents.experiments.reports.summaries import Panel
from mf_agents.experiments.reports.tables import Cell, Table
from mf_envs.checks import Floats

EPSILON = 0.05


def sweep(quick: bool) -> dict[str, object]:
    control = {"epsilon": EPSILON, "objective": "social", "fit_episodes": 0}
    sizes = {"d": [3, 4, 6] if quick else [3, 4, 5, 6, 7, 8]}
    return {
        "envs": [{"id": "Separation", "settings": {"epsilon": EPSILON}, "grid": sizes}],
        "agents": [
            {"name": "omle", "label": "Control (omle)", "settings": control},
            {"name": "bridge", "label": "Game (bridge)", "settings": {"epsilon": EPSILON, "fit_queries": 0}},
        ],
        # Both stop by themselves, long before this.
        "episodes": 10_000_000,
        "instances": 6 if quick else 20,
        "seeds": 1,
        "points": 1,
    }


def analyse(panels: list[Panel]) -> tuple[Table, Figure]:
    rows: list[list[Cell]] = []
    costs: dict[str, dict[int, Floats]] = defaultdict(dict)
    for series in (series for panel in panels for series in panel.series):
        d = series.run.env_settings["d"]
        band = series.band(
            lambda record: [record.curve[-1]["episodes"] + record.curve[-1]["queries"]], gaps=True
        )
        costs[series.label][d] = cost = np.ravel(band)
        rows.append([d, series.label, series.given, *cost.round().tolist(), series.outcomes])
    curves = [Curve(label, list(by_d), np.transpose(list(by_d.values()))) for label, by_d in costs.items()]
    ticks: dict[float, str] = {d: str(d) for by_d in costs.values() for d in by_d}
    plot = Plot("", "d", f"Samples to certify a gap of {EPSILON}", curves, log_x=False, ticks=ticks)
    return Table(["d", "Problem", "Given", "Mean samples", "95% low", "95% high", "Runs"], rows), draw_plots(
        [plot]
    )
