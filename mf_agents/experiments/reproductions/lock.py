"""Combination locks, where random play never finds the prize: `gerl` with its bonus and without."""

import numpy as np
from matplotlib.figure import Figure

from mf_agents.experiments.reports.curves import draw_plots
from mf_agents.experiments.reports.score_figures import cost_plot
from mf_agents.experiments.reports.summaries import Panel
from mf_agents.experiments.reports.tables import Cell, Table
from mf_agents.experiments.reproductions.crossings import episodes_to

# With one player the best return is 1, so this gap is a return of 0.95.
SOLVED = 0.05
# The episodes that BRIEE (Zhang et al., 2022) needs by horizon, read by eye from its authors' figure.
BRIEE = {25: 130_000, 50: 550_000, 100: 3_200_000}
AGENTS = ["gerl", {"name": "gerl", "label": "gerl without bonus", "settings": {"bonus": 0}}]


def sweep(quick: bool) -> dict[str, object]:
    def lock(n_players: int, horizon: int, episodes: int) -> dict[str, object]:
        return {
            "id": "LockGame",
            "settings": {"n_players": n_players, "horizon": horizon},
            "episodes": episodes,
        }

    if quick:
        envs = [lock(1, 8, 6_000), lock(2, 3, 10_000)]
    else:
        envs = [*(lock(1, horizon, 2_000 * horizon) for horizon in BRIEE), lock(2, 10, 100_000)]
    return {
        "envs": envs,
        "agents": AGENTS,
        "instances": 1 if quick else 5,
        "seeds": 1,
        "points": 7 if quick else 13,
    }


def analyse(panels: list[Panel]) -> tuple[Table, Figure]:
    rows: list[list[Cell]] = []
    for panel in panels:
        for series in panel.series:
            run, game = series.run, series.run.env_settings
            curves = np.array(
                [[point["exploitability"] for point in record.curve] for record in series.records]
            )
            needed = np.array([episodes_to(SOLVED, run.points, gaps) for gaps in curves])
            solved = needed[np.isfinite(needed)]
            rows.append(
                [
                    *(
                        game["n_players"],
                        game["horizon"],
                        series.label,
                        run.budget,
                        float(series.curve[0][-1]),
                    ),
                    f"{len(solved)} of {len(needed)}",
                    round(np.median(solved)) if len(solved) else None,
                    BRIEE.get(game["horizon"]) if game["n_players"] == 1 else None,
                ]
            )
    header = [
        "Players",
        "H",
        "Agent",
        "Budget",
        "Exploitability",
        "Solved",
        "Median episodes if solved",
        "BRIEE",
    ]
    table = Table(header, rows, f"A lock is solved at an exploitability of {SOLVED}")
    return table, draw_plots(list(map(cost_plot, panels)))
