"""Figure 2 of the Markov-game paper, for two and three players and for both correlated concepts."""

from matplotlib.figure import Figure

from mf_agents.experiments.reports.curves import draw_plots
from mf_agents.experiments.reports.score_figures import cost_plot
from mf_agents.experiments.reports.score_tables import series_table
from mf_agents.experiments.reports.summaries import Panel
from mf_agents.experiments.reports.tables import Table


def sweep(quick: bool) -> dict[str, object]:
    games = {
        "id": "BlockGame",
        "settings": {"zero_sum": False},
        "grid": {"n_players": [2] if quick else [2, 3]},
    }
    return {
        "envs": [games | {"concept": "cce"}, games | {"concept": "ce"}],
        "agents": ["gerl", "latent-oracle", "uniform"],
        "episodes": 10_000 if quick else 100_000,
        "instances": 3 if quick else 10,
        "seeds": 1,
        "points": 5 if quick else 7,
    }


def analyse(panels: list[Panel]) -> tuple[Table, Figure]:
    return series_table(panels), draw_plots(list(map(cost_plot, panels)))
