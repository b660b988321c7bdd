"""Reports, from folders of made-up records."""

import json
import re

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from mf_agents import experiments
from mf_agents.experiments import escaping, figures, folder
from mf_agents.experiments.intervals import mean_interval
from mf_agents.experiments.runs import Record
from mf_agents.experiments.summaries import summarise
from mf_agents.experiments.sweeps import load_sweep

LABELS = [
    "[/red] :smile: [link=x]y",
    r"$\frac{$ 50% & #1 ~^",
    "_hidden *a* `b` | <img src=x> &amp;",
    '=HYPERLINK("x")',
    "../../résumé, \\",
]


def fill(path, score, **keys):
    sweep = load_sweep({"envs": ["BlockGame"], "agents": ["gerl"], "episodes": 100, "points": 2} | keys)
    folder.begin_sweep(path, sweep.labels)
    for run in sweep.runs:
        point = {
            "episodes": 100,
            "queries": 0,
            "exploitability": score(run),
            "standard_error": 0,
            "value": -1,
        }
        record = Record(run, "nash", "budget", "", "sizes only", curve=[point] * 2, learner_seconds=1.0)
        folder.write_record(path, record)


def test_labels_stay_text_everywhere(project):
    agents = [{"name": "gerl", "label": label, "settings": {"n": n}} for n, label in enumerate(LABELS)]
    envs = [{"id": "BlockGame", "label": LABELS[1]}]
    fill(project.path / "out", lambda run: run.seed * run.settings["n"], agents=agents, envs=envs, seeds=2)
    outcome = project.mfrl("report", "out")
    assert outcome.exit_code == 0
    assert all(label in outcome.stdout for label in LABELS)
    assert {file.name for file in (project.path / "out").iterdir()} == {
        "runs",
        "folder.json",
        *folder.REPORT_FILES,
    }

    tokens = (
        MarkdownIt("commonmark").enable("table").parse((project.path / "out/table.md").read_text("utf-8"))
    )
    parts = [part for token in tokens if token.type == "inline" for part in token.children]
    assert {part.type for part in parts} == {"text"} and set(LABELS) <= {part.content for part in parts}

    assert [row["agent"] for row in project.rows()[::2]] == [*LABELS[:3], "'" + LABELS[3], LABELS[4]]
    assert project.rows()[0]["value"] == "-1"

    rows = [
        line for line in (project.path / "out/table.tex").read_text("utf-8").splitlines() if " & " in line
    ]
    assert len(rows) == 6 and len({len(re.findall(r"(?<!\\)&", row)) for row in rows}) == 1

    axes = Figure().add_subplot()
    figures.draw_panel(axes, summarise(experiments.read_results("out"))[0])
    legend = axes.get_legend().get_texts()
    assert [text.get_text() for text in legend] == [f"{label} [given: sizes only]" for label in LABELS]
    assert not any(text.get_parse_math() for text in [axes.title, *legend])


def test_escapes_by_hand():
    assert escaping.latex(r"[a_b] 5% \x--y-z") == r"{[}a\_b{]} 5\% \textbackslash{}x{-}{-}y-z"
    assert escaping.visible("a\x1b[2J\nb") == r"a\x1b[2J\nb"
    assert [escaping.spreadsheet(text) for text in ("-1+2", " @a", "a=b")] == ["'-1+2", "' @a", "a=b"]


def test_many_seeds_on_few_instances_do_not_narrow_the_interval(project, no_figures):
    for name, seeds in (("one", 1), ("many", 20)):
        fill(project.path / name, lambda run: 1.0 + run.instance, instances=3, seeds=seeds)
        experiments.report(name)
    one, many = (project.rows(name, "table.csv")[0] for name in ("one", "many"))
    assert float(one["Exploitability"]) == 2 and float(one["95% low"]) < 1
    assert (one["95% low"], one["95% high"]) == (many["95% low"], many["95% high"])


@pytest.mark.parametrize("n", [3, 5, 30, 700])
@pytest.mark.parametrize("gaps", [False, True])
def test_intervals_cover_the_mean(n, gaps):
    rng = np.random.default_rng(n)
    samples = rng.gamma(3, 1 / 3, (n, 600)) if gaps else rng.normal(1, 1, (n, 600))
    _, low, high = mean_interval(samples, gaps)
    assert 0.89 < np.mean((low <= 1) & (high >= 1)) < 0.98


def test_intervals_of_one_run_and_of_equal_runs():
    assert np.isnan(mean_interval(np.ones((1, 1)), True)[1:]).all()
    assert np.array_equal(mean_interval(np.tile([0, 0.1], (3, 1)), True), [[0, 0.1]] * 3)


def test_a_crowded_report_says_what_it_leaves_out(project, no_figures):
    agents = [{"name": "gerl", "grid": {"n": range(103)}}]
    fill(project.path / "out", lambda run: 200.0 - run.settings["n"], agents=agents, seeds=1)
    assert "3 more rows" in project.mfrl("report", "out").stdout
    assert len(project.rows(name="table.csv")) == 103
    axes = Figure().add_subplot()
    figures.draw_panel(axes, summarise(experiments.read_results("out"))[0])
    assert "best 10 of 103" in axes.get_title() and "n=102" in axes.get_legend().get_texts()[0].get_text()
    assert len(experiments.report("out", agents=["gerl (n=5)"]).records) == 1


def test_damaged_newer_and_foreign_folders_are_refused(project):
    fill(project.path / "out", lambda run: 1.0, seeds=1)
    (file,) = project.path.glob("out/runs/*.json")
    whole = file.read_text()
    for text, cause in (
        (whole[:50], "damaged"),
        (json.dumps(json.loads(whole) | {"version": 2}), "newer format"),
    ):
        file.write_text(text)
        with pytest.raises(ValueError, match=cause):
            experiments.report("out")
    file.write_text(whole)
    file.with_stem("copy").write_text(whole)
    with pytest.raises(ValueError, match="second copy"):
        experiments.report("out")

    (project.path / "results.csv").write_text("mine")
    with pytest.raises(ValueError, match="choose another folder"):
        experiments.compare("SIS", ["auto"], ".", episodes=1)
    assert (project.path / "results.csv").read_text() == "mine"
