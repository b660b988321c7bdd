"""What `mfrl report` makes of a results folder."""

import json
from collections.abc import Sequence

from mf_agents.experiments.folder import Results, read_results, write_text
from mf_agents.experiments.runs import GOALS
from mf_agents.experiments.summaries import Panel, Series, summarise
from mf_agents.experiments.tables import Cell, Table
from mf_envs import checks
from mf_envs.storage import PathLike

MAX_TERMINAL_ROWS = 100
POINT_COLUMNS = ("exploitability", "standard_error", "value", "episodes", "queries")
RECORD_COLUMNS = ("status", "given", "certificate", "estimate", "learner_seconds", "scoring_seconds")
_RUN_COLUMNS = ("env", "agent", "instance", "seed", "goal", "budget")


def report(
    folder: PathLike, *, latest: bool = False, envs: Sequence[str] = (), agents: Sequence[str] = ()
) -> Results:
    """Write a folder's CSV files, tables and figures from its records, and return those that they show.

    `results.csv` and `curves.csv` always hold every run. The tables and figures can be limited to
    the series of the `latest` sweep, and to `envs` and `agents` with the given labels.
    """
    results = read_results(folder)
    for name, wanted in (("env", envs), ("agent", agents)):
        known = dict.fromkeys(getattr(labels, name) for labels in results.labels.values())
        for label in wanted:
            checks.one_of(f"{name} label", label, known)
    series = set(results.latest)
    chosen = [
        record
        for record in results.records
        if (not latest or record.run.series in series)
        and (not envs or results.labels_of(record.run).env in envs)
        and (not agents or results.labels_of(record.run).agent in agents)
    ]
    write_records(results)
    write_report(results.only(chosen))
    return results.only(chosen)


def write_records(results: Results) -> None:
    """`results.csv` has a row for each run, and `curves.csv` one for each point of each run."""
    measures = _measures(results)
    finals: list[list[Cell]] = []
    points: list[list[Cell]] = []
    for record in results.records:
        run = record.run
        names: list[Cell] = [*results.labels_of(run), run.instance, run.seed, record.goal]
        figures = [[point[name] for name in POINT_COLUMNS] for point in record.curve]
        points += [[*names, n, *row, run.key] for n, row in zip(run.points, figures, strict=False)]
        finals.append(
            [
                *names,
                run.budget,
                *(figures[-1] if figures else [None] * len(POINT_COLUMNS)),
                *(getattr(record, name) for name in RECORD_COLUMNS),
                *(record.measures.get(name) for name in measures),
                *(run.env, json.dumps(run.env_settings), run.agent, json.dumps(run.settings)),
                *(record.message if record.failed else "", run.series, run.key),
            ]
        )
    header = [*_RUN_COLUMNS, *POINT_COLUMNS, *RECORD_COLUMNS, *(f"measure_{name}" for name in measures)]
    header += ["env_id", "env_settings", "agent_name", "agent_settings", "error", "series", "key"]
    write_text(results.path / "results.csv", Table(header, finals).csv())
    write_text(results.path / "curves.csv", Table([*_RUN_COLUMNS, *POINT_COLUMNS, "key"], points).csv())


def write_report(results: Results) -> None:
    from mf_agents.experiments.figures import plot_curves

    panels = summarise(results)
    summary(panels, _measures(results)).write(results.path / "table")
    plot_curves(panels, results.path / "curves")


def show_report(results: Results) -> None:
    """Print a table for each env and goal."""
    panels, room = summarise(results), MAX_TERMINAL_ROWS
    for panel in panels:
        if room > 0:
            shown = Panel(panel.label, panel.goal, panel.series[:room])
            records = [record for series in shown.series for record in series.records]
            _narrow(summary([shown], _measures(results.only(records))), shown).show()
        room -= len(panel.series)
    if room < 0:
        print(f"{-room:,} more rows are in table.md.")


def summary(panels: Sequence[Panel], measures: Sequence[str]) -> Table:
    """A row for each series. Columns that would say nothing are left out."""
    goals = {panel.goal for panel in panels}
    score = GOALS[panels[0].goal] if len(goals) == 1 else "Mean"
    header = ["Environment", "Agent", "Given", "Score", score, "95% low", "95% high", *measures]
    header += ["Budget", "Episodes used", "Queries used", "CPU s", "Runs"]
    rows = [
        [
            *(panel.label, series.label, series.given, GOALS[panel.goal] if len(goals) > 1 else None),
            *_figures(series, measures),
            series.statuses,
        ]
        for panel in panels
        for series in panel.series
    ]
    kept = [place for place in range(len(header)) if not rows or any(row[place] is not None for row in rows)]
    return Table([header[place] for place in kept], [[row[place] for place in kept] for row in rows])


def _narrow(table: Table, panel: Panel) -> Table:
    """One panel's summary for 80 columns: what all its rows share moves into the title."""
    columns = dict(zip(table.header, zip(*table.rows, strict=True), strict=True))
    score, budgets = GOALS[panel.goal], columns["Budget"]
    title, shared = f"{score} on {panel.label}", {"Environment"}
    if len(set(budgets)) == 1:
        title += f", with a budget of {budgets[0]:,} episodes"
        shared.add("Budget")
    if columns.get("Episodes used") == budgets:
        shared.add("Episodes used")
    kept = [name for name in columns if name not in shared]
    rows = list(zip(*(columns[name] for name in kept), strict=True))
    return Table(["Mean" if name == score else name for name in kept], rows, title, digits=3)


def _figures(series: Series, measures: Sequence[str]) -> list[Cell]:
    if not series.finished:
        return [*[None] * (3 + len(measures)), series.run.budget, None, None, None]
    return [
        *(float(figures[-1]) for figures in series.curve),
        *(_measure(series, name) for name in measures),
        series.run.budget,
        round(series.mean(lambda record: record.curve[-1]["episodes"])),
        round(series.mean(lambda record: record.curve[-1]["queries"])) or None,
        round(series.mean(lambda record: record.learner_seconds), 2),
    ]


def _measure(series: Series, name: str) -> float | None:
    if name not in series.run.measures:
        return None
    return float(series.band(lambda record: [record.measures[name]])[0][0])


def _measures(results: Results) -> list[str]:
    return list(dict.fromkeys(name for record in results.records for name in record.run.measures))
