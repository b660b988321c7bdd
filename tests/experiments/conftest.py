import csv
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mf_agents.cli import app

MFRL = [sys.executable, "-P", "-c", "from mf_agents.cli import app; app()"]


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

    def rows(self, folder="out", name="results.csv"):
        with (self.path / folder / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def scores(self, folder="out"):
        columns = ("env", "agent", "instance", "seed", "budget", "exploitability", "value")
        return [[row[column] for column in columns] for row in self.rows(folder, "curves.csv")]

    def records(self, folder="out"):
        return {file.name: file.read_bytes() for file in (self.path / folder).glob("runs/*.json")}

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


@pytest.fixture
def project(tmp_path, monkeypatch):
    path = tmp_path / "mes expériences"
    path.mkdir()
    shutil.copy(Path(__file__).with_name("scripted.py"), path)
    monkeypatch.chdir(path)
    monkeypatch.setitem(os.environ, "SCRIPTED_FOLDER", str(path))
    project = Project(path)
    yield project
    for process in project.processes:
        process.kill()
        process.communicate()


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing is most of a tiny sweep's time."""
    monkeypatch.setattr("mf_agents.experiments.figures.plot_curves", lambda panels, stem: None)
