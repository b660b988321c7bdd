import pytest

from mf_agents.experiments.sweeps.files import load_sweep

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


def test_a_time_limit_is_the_commands_or_else_the_envs_or_else_the_files():
    sweep = BASE | {"time_limit": 5, "envs": ["SIS", {"id": "BeachBar", "time_limit": 7}]}
    assert [job.time_limit for job in load_sweep(sweep).jobs] == [5, 7]
    assert [job.time_limit for job in load_sweep(sweep, 2).jobs] == [2, 2]


def test_spelling_and_labels_leave_the_key_alone():
    envs = ["mf/SIS-v0", "mf/SIS", "SIS-v0", "sis", "mf_envs:mf/SIS-v0", {"id": "SIS", "label": "Epidemic"}]
    assert {key(envs=[env]) for env in envs} == {key(episodes=1e2, seeds=[0], time_limit=5)}


def test_everything_that_determines_a_run_changes_its_key():
    changes = [
        {},
        {"episodes": 101},
        {"seeds": [1]},
        {"instances": [0]},
        {"instances": [1]},
        {"points": 3},
        {"horizon": 3},
        {"given": "sizes"},
        {"score_episodes": 10},
        {"objective": "social"},
        {"envs": [{"id": "SIS", "settings": {"horizon": 5}}]},
        {"agents": ["bridge"]},
        {"agents": [{"name": "omle", "mode": "generative"}]},
        {"agents": [{"name": "omle", "settings": {"epsilon": 0.1}}]},
        {"agents": [{"name": "omle", "settings": {"epsilon": 0.1 + 1e-12}}]},
    ]
    assert len({key(**change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seed": 1}, "Did you mean 'seeds'"),
        (
            {"envs": ["SIS", {"id": "SIS", "setings": {}}]},
            "entry 2 of envs: unknown key 'setings'. Did you mean",
        ),
        ({"envs": ["BlokGame"]}, "Did you mean 'BlockGame'"),
        ({"envs": "SIS"}, "envs must list"),
        ({"agents": []}, "agents: Expected `array` of length >= 1"),
        ({"agents": [{"label": "x"}]}, "missing required field `name`"),
        ({"agents": [{"name": "omle", "grid": {"epsilon": 1}}]}, r"grid\[...\]: Expected `array`"),
        ({"agents": [{"name": "omle", "grid": {"a": [1]}, "settings": {"a": 1}}]}, "both settings and grid"),
        ({"agents": [{"name": "omle", "settings": {"model_class": object()}}]}, "module:name"),
        ({"envs": [{"id": "SIS", "instances": 2, "settings": {"instance": 1}}]}, "keep one"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"seeds": True}, "seeds: Expected `int . array`, got `bool`"),
        ({"seeds": [-1]}, ">= 0"),
        ({"agents": [{"name": "omle", "lable": "x"}]}, "Did you mean 'label'"),
        ({"agents": [{"name": "omle", "label": r"math:$\frac{$"}]}, "cannot typeset"),
        ({"time_limit": 0}, "time_limit: Expected `float` > 0"),
        ({"episodes": 1e30}, r"at most 1e\+12"),
        ({"episodes": 10**400}, "at most 1e"),
        ({"episodes": float("nan")}, "episodes must be"),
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
    [
        (b"a = 1\nseeds = ", r"sweep\.toml: Invalid value"),
        ("a =\xa01".encode(), r"'a =\\xa01'"),
        ("é".encode("utf-16"), "UTF-8"),
    ],
)
def test_unreadable_files(tmp_path, content, cause):
    (tmp_path / "sweep.toml").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        load_sweep(tmp_path / "sweep.toml")
