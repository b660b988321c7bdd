"""Figure 1 of the Markov-game paper: the first player's return in self-play, beside the Nash value.

A return at the Nash value does not make a policy an equilibrium, so the table also has its gap.
"""

from pathlib import Path
from typing import Any

from mf_agents.experiments.environments import make_env
from mf_agents.experiments.figures import draw_bands, figure_file
from mf_agents.experiments.summaries import Panel
from mf_agents.experiments.tables import Cell, Table
from mf_agents.planning.games.known import solve_game


def sweep(quick: bool) -> dict[str, Any]:
    grid = {"horizon": [3], "instance": [0]} if quick else {"horizon": [3, 10], "instance": [0, 1, 2]}
    return {
        "envs": [{"id": "BlockGame", "grid": grid}],
        "agents": ["gerl", "dqn-fp"],
        "episodes": 5_000 if quick else 100_000,
        "seeds": 3 if quick else 5,
        "points": 5 if quick else 10,
    }


def analyse(panels: list[Panel], stem: Path) -> Table:
    rows: list[list[Cell]] = []
    with figure_file(stem, len(panels)) as all_axes:
        for axes, panel in zip(all_axes, panels, strict=True):
            run = panel.series[0].run
            value = float(solve_game(make_env(run.env, run.env_settings).unwrapped.model, "nash").values[0])
            curves = []
            for series in panel.series:
                returns = series.band(lambda record: [point["value"] for point in record.curve])
                curves.append((series.label, run.points, returns))
                last = [float(part[-1]) for part in (*returns, series.curve[0])]
                rows.append([panel.label, series.label, series.given, run.budget, value, *last])
            axes.set(title=panel.label, xlabel="Episodes", ylabel="Return (dashed: Nash value)", xscale="log")
            draw_bands(axes, curves, log=False)
            axes.axhline(value, color="black", linestyle="--", linewidth=1)
    header = [
        "Game",
        "Agent",
        "Given",
        "Episodes",
        "Nash value",
        "Return",
        "95% low",
        "95% high",
        "Exploitability",
    ]
    return Table(header, rows)
