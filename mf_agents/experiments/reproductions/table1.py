"""Table 1 of Ni, Song, Zhang, Jin and Wang: exploitability in three zero-sum block games a horizon.

The paper states no budget and its three games are not published, so ours are other draws from the
same distribution. Its figures come from a trained exploiter, which can only underestimate a gap.
"""

import math
import statistics

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from mf_agents.core.samplers.wrappers import Env
from mf_agents.experiments.reports.canvas import panel_grid
from mf_agents.experiments.reports.summaries import Panel, Series
from mf_agents.experiments.reports.tables import Cell, Table
from mf_envs.policies import Policy

# By horizon and by the label of our counterpart: the paper's mean in each of its games.
PAPER = {
    3: {"gerl": (0.0013, 0.0032, 0.0004), "dqn-fp (literal=True)": (0.0851, 0.0877, 0.0090)},
    10: {"gerl": (0.0780, 0.0070, 0.0060), "dqn-fp (literal=True)": (0.2730, 0.0340, 0.0320)},
}
# Only the agents whose time grows slowly with the budget also run on these.
LARGE_BUDGETS = {3: 30_000_000, 10: 4_000_000}
# A run of the paper's own baseline takes minutes, and its seeds differ less than its games do.
PRINTED_SEEDS = 2


def sweep(quick: bool) -> dict[str, object]:
    fast = ["gerl", "latent-oracle"]
    printed = {
        "agents": [{"name": "dqn-fp", "settings": {"literal": True}}],
        "seeds": 1 if quick else PRINTED_SEEDS,
    }
    envs: list[dict[str, object]] = []
    for horizon, large in LARGE_BUDGETS.items():
        game = {"id": "BlockGame", "settings": {"horizon": horizon}, "episodes": 2_000 if quick else 100_000}
        envs += [game | {"agents": [*fast, "dqn-fp"]}, game | printed]
        envs.append(game | {"agents": fast, "episodes": 50_000 if quick else large})
    return {
        "envs": envs,
        "instances": 1 if quick else 3,
        "seeds": 1 if quick else 5,
        "points": 3,
        "measures": {"exploiter": f"{__name__}:{'brief_exploiter' if quick else 'exploiter'}"},
    }


def exploiter(env: Env, policy: Policy, seed: int, episodes: int = 10_000) -> float:
    from mf_agents.baselines.exploiter import trained_exploitability

    return trained_exploitability(env, policy, episodes, seed)


def brief_exploiter(env: Env, policy: Policy, seed: int) -> float:
    return exploiter(env, policy, seed, episodes=3_000)


def analyse(panels: list[Panel]) -> tuple[Table, Figure]:
    rows: list[list[Cell]] = []
    with panel_grid(len(panels)) as (figure, all_axes):
        for axes, panel in zip(all_axes, panels, strict=True):
            horizon = panel.series[0].run.env_settings["horizon"]
            names, figures = [], []
            for series in panel.series:
                name, budget = _name(series), series.run.budget
                exact = [float(part[-1]) for part in series.curve]
                trained = series.mean(lambda record: record.measures["exploiter"])
                games = PAPER[horizon].get(name, ())
                paper = statistics.fmean(games) if games else math.nan
                each = ", ".join(f"{gap:.4f}" for gap in games)
                rows.append([horizon, name, series.given, budget, *exact, trained, paper, each])
                names.append(f"{name}\n{budget:,} episodes")
                figures.append((exact[0], trained if trained > 0 else math.nan, paper))
            marks = (("o", "exact"), ("x", "trained exploiter, if positive"), ("|", "the paper's mean"))
            for column, (marker, label) in zip(zip(*figures, strict=True), marks, strict=True):
                axes.plot(column, names, marker, markersize=18 if marker == "|" else 6, label=label)
            axes.set(title=f"H = {horizon}", xscale="log", xlabel="Exploitability")
            axes.set_xlim(10 ** np.floor(np.log10(axes.get_xlim())) * [1, 10])  # whole decades
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.invert_yaxis()
            axes.grid(alpha=0.25)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    title = "Exploitability. The paper states no budget, and its figures are by trained exploiter."
    header = ["H", "Agent", "Given", "Episodes", "Exact", "95% low", "95% high", "Trained exploiter"]
    return Table([*header, "Paper's mean", "Paper's three games"], rows, title, digits=3), figure


def _name(series: Series) -> str:
    return series.run.agent + (" (literal=True)" if series.run.settings else "")
