"""A rerun repeats exactly the runs whose code or data has changed."""

import ast
import dataclasses
import py_compile
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from mf_agents import experiments
from mf_agents.experiments.sweeps import digests, execution
from mf_agents.experiments.sweeps.files import load_sweep
from mf_agents.experiments.sweeps.jobs import Replay
from mf_agents.experiments.sweeps.sources import take_snapshot

SIS = {"id": "SIS", "settings": {"horizon": 3}}
PAYING = "import mf_envs\ndef paying(prize): return mf_envs.MeanFieldModel(1, [1.], 1, [[[1.]]], [[prize]])\n"
# Each game pays what it reads in its own way. The sweep file and these lie in sweeps/.
GAMES = {
    "imported": "import prizes\nmodel = paying(prizes.PRIZE)",
    "on_path": "import sys\nsys.path.append('lib')\nimport hidden\nmodel = paying(hidden.PRIZE)",
    "by_file": (
        "from importlib import util\nspec = util.spec_from_file_location('loose', 'lib/hidden.py')\n"
        "spec.loader.exec_module(loose := util.module_from_spec(spec))\nmodel = paying(7)"
    ),
    "from_csv": "import numpy as np\nmodel = paying(float(np.loadtxt('prize.csv')))",
    "from_sqlite": (
        "import sqlite3\n"
        "def model(): return paying(sqlite3.connect('prize.db').execute('pragma user_version').fetchone()[0])"
    ),
    "untouched": "model = paying(7)",
}
# No model shows what these read, and they read it only as a run ends.
LATE = """
def from_file(env, policy, seed):
    return float(open('late.txt').read())
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def set_prize(prize):
    write(dict.fromkeys(("prizes.py", "lib/hidden.py"), f"PRIZE = {prize}\n"))
    write(dict.fromkeys(("prize.csv", "late.txt"), f"{prize}\n"))
    with closing(sqlite3.connect("prize.db")) as database:
        database.execute(f"pragma user_version = {prize}")


def test_edited_modules_and_data_rerun_their_own_series_beside_the_old(project, no_figures):
    write({f"sweeps/{name}.py": PAYING + text for name, text in GAMES.items()} | {"late.py": LATE})
    envs = "".join(f'"{name}:model", ' for name in GAMES)
    measured = '{id = "untouched:model", measures.prize = "late:from_file"}'
    write({"sweeps/s.toml": f'episodes = 1\nseeds = 1\nagents = ["uniform"]\nenvs = [{envs}{measured}]'})

    def prizes():
        records = experiments.run_sweep("sweeps/s.toml", "out", workers=1).records
        return [record.measures.get("prize", record.curve[-1]["value"]) for record in records]

    set_prize(1)
    py_compile.compile("lib/hidden.py")
    assert prizes() == [1, 1, 7, 1, 1, 7, 1]
    first = project.records()
    set_prize(2)
    assert prizes() == [2, 2, 7, 2, 2, 7, 2]
    second = project.records()
    assert first.items() < second.items() and len(second) == 13
    agents = [
        row["Agent"] for row in project.rows(name="table.csv") if row["Environment"] == "imported:model"
    ]
    assert agents == ["uniform", "uniform (outdated)"]
    assert len(experiments.score_table("out").rows) == 3  # uniform, and its two series on one env

    set_prize(1)
    for name in ("prizes.py", "lib/hidden.py", "sweeps/untouched.py"):
        write({name: '"""A docstring."""\n\n# and a comment\n' + Path(name).read_text()})
    assert prizes() == [1, 1, 7, 1, 1, 7, 1]
    assert project.records() == second


# These read the prize where no digest sees it: in a database, or a file that is absent or rewritten.
UNSEEN = """
import os, pathlib, sqlite3, numpy as np, scripted

def stored():
    return sqlite3.connect("prize.db").execute("pragma user_version").fetchone()[0]

class Early(scripted.Drifting):
    read = staticmethod(stored)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.state[..., 0] += self.read()

class Optional(Early):
    read = staticmethod(lambda: int(os.path.exists("tuned")))

class Rewriting(Early):
    def read(self):
        file = pathlib.Path("prize.csv")
        file.write_text(text := file.read_text())
        return float(text)

class Late(scripted.Drifting):
    def tell(self, request, reply):
        self.state[..., 0] += stored()

class Unseeded(Early):
    read = staticmethod(lambda: np.random.default_rng().random())
"""


def test_importing_matplotlib_adds_no_input(project, real_workers, no_figures):
    write({"drawing.py": "import matplotlib.figure\ndef one(env, policy, seed): return 1"})
    sweep = {
        "envs": [SIS],
        "agents": ["uniform"],
        "episodes": 1,
        "seeds": 1,
        "measures": {"one": "drawing:one"},
    }
    (record,) = experiments.run_sweep(sweep, "out", workers=1).records
    assert record.inputs.keys() == {"the library", "your code"}


def test_a_replay_keeps_apart_what_no_digest_sees(project, no_figures, capsys):
    write({"unseen.py": UNSEEN})
    changing = [f"unseen:{name}" for name in ("Early", "Optional", "Rewriting", "Late")]

    def series(prize, seeds):
        set_prize(prize)
        Path("tuned").touch() if prize == 2 else Path("tuned").unlink(missing_ok=True)
        agents = [*changing, "scripted:Careless", "unseen:Unseeded"]
        results = experiments.compare(SIS, agents, "out", episodes=20, seeds=seeds, points=[1], workers=1)
        assert not results.failures
        return {record.run.agent: record.run.series for record in results.records}

    first, second = series(1, seeds=1), series(2, seeds=2)
    assert [agent for agent in first if first[agent] != second[agent]] == changing
    news = capsys.readouterr().err
    assert news.count("start a new series") == 4 and "Unseeded on SIS (horizon=3): the same seed" in news
    held = project.records()
    assert series(1, seeds=1) == first and series(2, seeds=2) == second and project.records() == held


@pytest.mark.parametrize(("agent", "changed"), [("q-md", "curve"), ("fictitious-play", "trace")])
def test_a_long_run_is_replayed_only_as_far_as_its_first_point(agent, changed, monkeypatch):
    entry = {"name": agent, "settings": {"iterations": 9} if changed == "trace" else {}}
    (job,) = load_sweep({"envs": [SIS], "agents": [entry], "episodes": 50, "seeds": 1, "points": [20]}).jobs
    record = execution._execute(job, {}, lambda progress: None)

    def replayed(place):
        points = [dict(point) for point in getattr(record, changed)]
        points[place]["value"] += 1e-6
        return execution._replay(job, dataclasses.replace(record, **{changed: points}))

    assert (replayed(0), replayed(-1)) == (Replay.CHANGED, Replay.CHANGED)
    monkeypatch.setattr(execution, "REPLAY_SECONDS", 0)
    assert (replayed(0), replayed(-1)) == (Replay.CHANGED, Replay.SAME)


def test_the_digest_of_code_is_the_same_in_every_python(monkeypatch):
    def digest(text):
        return digests.code_digest(text.encode(), Path("mine.py"))

    code = "class A:\n    def f(self, n=None):\n        return f'{n!r:>{n}} é', {**n, 0: [n][1:]}, ...\n"
    assert digest(code) == "97fddffe9d39974314cb"  # by Python 3.11 and 3.13
    monkeypatch.setattr(ast.ClassDef, "_fields", (*ast.ClassDef._fields, "later"))
    monkeypatch.setattr(ast.ClassDef, "later", [], raising=False)
    assert digest(code) == "97fddffe9d39974314cb"
    unlike = ["x = 0", "x = 0.0", "x = None", "x = ''", "x = '0'", "x = y[0:]", "x = y[:0]", "x = f'{y}'"]
    unlike += ["if a:\n  b\nc", "if a:\n  b\n  c", "if a:\n  b\nelse:\n  c", "x = " + "1 + " * 1500 + "1"]
    assert len(set(map(digest, unlike))) == len(unlike)


def test_an_edit_during_a_sweep_never_reaches_a_record(project, no_figures):
    editor = """
import os, pathlib
def edit(env, policy, seed):
    if os.path.exists("armed"):
        pathlib.Path("code.txt").write_text("")
        pathlib.Path("coded.py").write_text(pathlib.Path("edited.txt").read_text())
        pathlib.Path("prize.csv").write_text("100")
        os._exit(3)  # so the next worker must import everything anew
    return 0
"""
    coded = PAYING + "def model():\n    import lazy\n    return paying(lazy.ONE * {})"
    files = {"editor.py": editor, "coded.py": coded.format(1), "edited.txt": coded.format(100), "armed": ""}
    write(files | {"lazy.py": "ONE = 1", "prize.csv": "1", "loaded.py": PAYING + GAMES["from_csv"]})
    envs = [{"id": "scripted:roads", "measures": {"m": "editor:edit"}}, "coded:model", "loaded:model"]
    sweep = {"envs": envs, "agents": ["uniform"], "episodes": 1, "seeds": 1}
    died, from_code, from_data = experiments.run_sweep(sweep, "out", workers=1).records
    assert "exit status 3" in died.message
    assert from_code.curve[-1]["value"] == 1
    assert from_data.failed and "is not what it was when the sweep began" in from_data.message


def test_the_snapshot_follows_imports_through_packages_and_functions(project):
    files = {
        "lab/__init__.py": "",
        "lab/agent.py": "import numpy, mf_envs\nfrom . import parts\n",
        "lab/parts.py": "def late():\n    from loose.inner.constants import RATE\n",
        "loose/unused.py": "",
        "loose/inner/constants.py": "RATE = 1\n",
    }
    write(files)

    def snapshot(agent="lab.agent:Mine"):
        return load_sweep({"envs": ["SIS"], "agents": [agent], "episodes": 1}).jobs[0].snapshot

    before, built_in = snapshot(), snapshot("omle")
    assert set(before.modules) == {
        "lab",
        "lab.agent",
        "lab.parts",
        "loose",
        "loose.inner",
        "loose.inner.constants",
    }
    Path("loose/inner/constants.py").write_text("RATE=(1)  # per step\n", "utf-8-sig", newline="\r\n")
    assert snapshot().digest == before.digest
    write({"loose/inner/constants.py": "RATE = 2\n"})
    assert snapshot().digest != before.digest and snapshot("omle") == built_in


def test_an_installed_package_is_not_sent_but_counts():
    first, second = (take_snapshot((name,), ()) for name in ("tabulate:tabulate", "pebble:ProcessPool"))
    assert not first.modules and first.digest != second.digest


def test_the_librarys_digest_follows_the_code_that_a_run_uses(tmp_path, monkeypatch):
    def digest_with(files):
        digests._part_digest.cache_clear()
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return digests.library_digest.__wrapped__("mean_field")

    monkeypatch.setattr(digests, "ROOT", tmp_path)
    monkeypatch.setattr(digests, "_COMMON", ("mf_envs",))
    omle = "mf_agents/mean_field/omle.py"
    before = digest_with({omle: "def radius(n):\n    return 2 / n\n", "mf_envs/model.py": ""})
    assert digest_with({omle: 'def radius(n):\n    """Doc."""\n    # why\n    return (2/n)\n'}) == before
    assert digest_with({"mf_agents/markov_games/gerl.py": "x = 1", "mf_agents/cli.py": "y = 2"}) == before
    changed = digest_with({omle: "def radius(n):\n    return 3 / n\n"})
    assert len({before, changed, digest_with({"mf_envs/model.py": "z = 3"})}) == 3
    digests._part_digest.cache_clear()
