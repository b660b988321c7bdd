import pytest

from mf_agents.experiments.sweeps import load_sweep

BASE = {"envs": ["SIS"], "agents": ["omle"], "episodes": 100, "seeds": 1}


def key(**changes):
    (run,) = load_sweep(BASE | changes).runs
    return run.key


def test_a_sweep_is_the_product_of_its_parts():
    sweep = load_sweep(
        {
            "episodes": 1e3,
            "seeds": [3, 8],
            "agents": ["uniform", {"name": "gerl", "label": "G", "grid": {"a": [1, 2], "b": [3, 4]}}],
            "envs": [
                {"id": "BlockGame", "instances": 3, "grid": {"horizon": [3, 10]}},
                {"id": "SIS", "agents": ["omle"], "episodes": 50, "points": [10]},
            ],
        }
    )
    assert len({run.key for run in sweep.runs}) == len(sweep.runs) == 2 * 3 * 5 * 2 + 2
    assert sweep.runs[0].points == [10, 22, 46, 100, 215, 464, 1000]
    assert (sweep.runs[-1].points, sweep.runs[-1].seed) == ([10, 50], 8)
    assert ("BlockGame (horizon=10)", "G (a=2, b=3)") in sweep.labels.values()


def test_spelling_and_labels_leave_the_key_alone():
    envs = ["mf/SIS-v0", "mf/SIS", "SIS-v0", "sis", "mf_envs:mf/SIS-v0", {"id": "SIS", "label": "Epidemic"}]
    assert {key(envs=[env]) for env in envs} == {key(episodes=1e2, seeds=[0])}


def test_everything_that_determines_a_run_changes_its_key():
    changes = [
        {},
        {"episodes": 101},
        {"seeds": [1]},
        {"instances": [0]},
        {"instances": [1]},
        {"points": 3},
        {"objective": "social"},
        {"envs": [{"id": "SIS", "settings": {"horizon": 5}}]},
        {"agents": ["bridge"]},
        {"agents": [{"name": "omle", "mode": "generative"}]},
        {"agents": [{"name": "omle", "settings": {"epsilon": 0.1}}]},
        {"agents": [{"name": "omle", "settings": {"epsilon": 0.1 + 1e-12}}]},
    ]
    assert len({key(**change) for change in changes}) == len(changes)


def test_the_key_follows_the_users_code_through_its_imports(project):
    files = {
        "lab/__init__.py": "",
        "lab/agent.py": "import numpy\nfrom . import parts\n",
        "lab/parts.py": "def late():\n    from constants import RATE\n",
        "constants.py": "RATE = 1\n",
    }
    (project.path / "lab").mkdir()
    for name, text in files.items():
        (project.path / name).write_text(text)
    mine = {"agents": ["lab.agent:Mine"]}
    assert load_sweep(BASE | mine).sources.files == files
    before, built_in = key(**mine), key()
    (project.path / "constants.py").write_text("RATE = 1\n", newline="\r\n")
    assert key(**mine) == before
    (project.path / "constants.py").write_text("RATE = 2\n")
    assert key(**mine) != before and key() == built_in


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "Did you mean 'seeds'"),
        ({"envs": [{"id": "SIS", "setings": {}}]}, "entry 1 of envs: unknown key 'setings'. Did you mean"),
        ({"envs": ["BlokGame"]}, "Did you mean 'BlockGame'"),
        ({"envs": "SIS"}, "envs must list"),
        ({"agents": []}, "agents must list"),
        ({"agents": [{"label": "x"}]}, "name must be text"),
        ({"agents": [{"name": "omle", "grid": {"epsilon": 1}}]}, "must be a list"),
        ({"agents": [{"name": "omle", "grid": {"a": [1]}, "settings": {"a": 1}}]}, "both settings and grid"),
        ({"agents": [{"name": "omle", "settings": {"model_class": object()}}]}, "module:name"),
        ({"envs": [{"id": "SIS", "instances": 2, "settings": {"instance": 1}}]}, "keep one"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"seeds": True}, "seeds must be an integer"),
        ({"seeds": [-1]}, "at least 0"),
        ({"episodes": 0}, "episodes must be"),
        ({"points": [101]}, "beyond the budget"),
        ({"points": 10**9}, "1,000 points"),
        ({"concept": "nash", "objective": "nash"}, "not both"),
        ({"concept": "nsah"}, "Did you mean 'nash'"),
        ({"seeds": 10**30}, "the limit is 100,000"),
        ({"seeds": 1_000, "instances": 1_000}, "the limit is 100,000"),
        ({"agents": [{"name": "omle", "grid": dict.fromkeys("abcdefghij", range(99))}]}, "limit is 100,000"),
    ],
)
def test_faults_are_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        load_sweep(BASE | changes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"a = 1\nseeds = ", r"sweep\.toml: Invalid value"), ("é".encode("utf-16"), "UTF-8")],
)
def test_unreadable_files(tmp_path, content, cause):
    (tmp_path / "sweep.toml").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        load_sweep(tmp_path / "sweep.toml")
