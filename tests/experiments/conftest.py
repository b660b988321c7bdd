import csv
import dataclasses
import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mf_agents.cli import app
from mf_agents.experiments.sweeps import folder, local_pool
from mf_agents.experiments.sweeps.files import load_sweep
from mf_agents.experiments.sweeps.runs import RunRecord

MFRL = [sys.executable, "-P", "-c", "from mf_agents.cli import app; app()"]
LAUNCHER = local_pool._Launcher


class Project:
    """A user's working directory, with the agents of `scripted.py` in it."""

    def __init__(self, path):
        self.path, self.processes = path, []

    def mfrl(self, *arguments):
        return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)

    def start(self, *arguments):
        process = subprocess.Popen(
            [*MFRL, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def rows(self, out="out", name="results.csv"):
        with (self.path / out / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def scores(self, out="out"):
        columns = ("env", "agent", "instance", "seed", "budget", "exploitability", "value")
        return [[row[column] for column in columns] for row in self.rows(out, "curves.csv")]

    def records(self, out="out"):
        return {file.name: file.read_bytes() for file in (self.path / out).glob("runs/*.json")}

    def fill(self, score, name="out", change=(), fields=lambda run: {}, **keys):
        """A folder of made-up records, whose gap halves from their first point to their second."""
        sweep = load_sweep({"envs": ["BlockGame"], "agents": ["gerl"], "episodes": 100, "points": 2} | keys)
        labels = {}
        for listed in sweep.runs:
            run = dataclasses.replace(listed, **dict(change))
            labels[run.series] = sweep.labels[listed.setup]
            spent = {"episodes": 100, "queries": 0, "standard_error": 0, "value": -1}
            curve = [spent | {"exploitability": score(run) * 2 / n, "seconds": n} for n in (1, 2)]
            own = {"goal": run.goal or "nash", "status": "budget", "message": "", "given": "sizes only"}
            own |= {"curve": curve, "learner_seconds": 1.0, "labels": labels[run.series]} | fields(run)
            folder.write_record(self.path / name, RunRecord(run, **own))
        folder.write_index(self.path / name, folder.Index(labels, list(labels)))

    def starts(self):
        """The process of each `Logged` run that has begun to learn."""
        log = self.path / "log"
        return [int(line) for line in log.read_text().split()] if log.exists() else []

    @staticmethod
    def wait_for(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture(scope="session")
def fork_server():
    """Each worker is still a process of its own, but a copy of one that has imported the library."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "warm_worker"])
    here = Path(__file__).parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{here}{os.pathsep}{here.parents[1]}")
        for name, value in local_pool.ENVIRONMENT.items():
            patch.setenv(name, value)
        multiprocessing.forkserver.ensure_running()
    return context


@pytest.fixture
def real_workers(project, monkeypatch):
    """Workers that start as a user's do, which takes seconds."""
    monkeypatch.setattr(local_pool, "_Launcher", LAUNCHER)


@pytest.fixture
def project(tmp_path, monkeypatch, fork_server):
    monkeypatch.setattr(local_pool, "_Launcher", lambda: fork_server)
    path = tmp_path / "mes expériences"
    path.mkdir()
    shutil.copy(Path(__file__).with_name("scripted.py"), path)
    monkeypatch.chdir(path)
    project = Project(path)
    yield project
    for process in project.processes:
        process.kill()
        process.communicate()


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing is most of a tiny sweep's time."""
    # Imported first, or it would keep the stand-in after the test.
    importlib.import_module("mf_agents.experiments.reports.score_figures")
    monkeypatch.setattr("mf_agents.experiments.reports.curves.draw_plots", lambda *arguments: None)
    monkeypatch.setattr("mf_agents.experiments.reports.canvas.save_figure", lambda figure, path: None)
