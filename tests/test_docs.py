"""The manual's code runs, its links lead somewhere, and the reference explains every public name."""

import doctest
import inspect
import re
import shlex
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import networkx as nx
import numpy as np
import pytest
import typer

import mf_agents
import mf_envs
from docs import pages
from mf_agents import cli, experiments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PUBLIC = {
    f"{package.__name__}.{name}": (package, name)
    for package in (mf_envs, mf_agents, experiments)
    for name in package.__all__
}
USUAL_IMPORTS = {"gym": gym, "mf_agents": mf_agents, "mf_envs": mf_envs, "np": np, "nx": nx}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", None)
    for block, printed in pages.run(page):
        if block["output"] is not None:
            # The last digits depend on the machine, so only the words are compared.
            words = [re.findall(r"[A-Za-z]{2,}", text) for text in (printed, block["output"])]
            assert words[0] == words[1]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_commands_and_sweep_files_parse(page):
    """Many of them take hours, so they are not run."""
    commands = typer.main.get_command(cli.app)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = [word for word in shlex.split(line, comments=True) if word != "&"]
        if words[:1] == ["mfrl"] and "--help" not in words:
            command, rest = commands, words[1:]
            while hasattr(command, "commands"):
                command, rest = command.commands[rest[0]], rest[1:]
            known = {option for parameter in command.params for option in parameter.opts}
            assert {word.split("=")[0] for word in rest if word.startswith("--")} <= known, line
    for block in blocks(page, "toml"):
        assert tomllib.loads(block)
    for block in blocks(page, "py"):
        # Only a script that needs a real cluster may go unrun.
        assert "SLURMCluster" in block and compile(block, name_of(page), "exec")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:\s]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_explains_its_arguments_and_its_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thing = getattr(*PUBLIC[name])
    assert thing.__doc__
    text = " ".join(part.__doc__ or "" for part in getattr(thing, "__mro__", [thing]))
    if not (inspect.isclass(thing) and issubclass(thing, (Exception, str))):
        arguments = inspect.signature(thing).parameters
        assert [argument for argument in arguments if not re.search(rf"\b{argument}\b", text)] == []
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(
        thing, name, globs=vars(inspect.getmodule(thing)) | USUAL_IMPORTS
    ):
        assert runner.run(example).failed == 0
