"""Figure 2 of the Markov-game paper, for two and three players and for both correlated concepts."""

from pathlib import Path
from typing import Any

from mf_agents.experiments.figures import plot_curves
from mf_agents.experiments.reports import summary
from mf_agents.experiments.summaries import Panel
from mf_agents.experiments.tables import Table


def sweep(quick: bool) -> dict[str, Any]:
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


def analyse(panels: list[Panel], stem: Path) -> Table:
    plot_curves(panels, stem)
    return summary(panels, ())
