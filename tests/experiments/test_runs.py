"""What a run measures, and how the command line reaches it."""

import json
import math
import subprocess
import sys

import gymnasium as gym
import numba
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import mf_agents
import mf_envs
from mf_agents import experiments
from mf_agents.experiments.sweeps import execution
from mf_agents.experiments.sweeps.clock import Clock
from mf_agents.experiments.sweeps.files import load_sweep
from mf_agents.experiments.sweeps.jobs import Progress
from mf_agents.experiments.sweeps.planning import PlannedSeries
from mf_agents.experiments.sweeps.runs import Labels, RunRecord
from mf_agents.experiments.sweeps.watching import Watcher
from mf_envs.mean_field.stationary.settling import UnsettledError

SIS = {"id": "SIS", "settings": {"horizon": 3}}


def test_compare_scores_exactly_what_a_direct_run_gives(project, monkeypatch):
    outcome = project.mfrl(
        *("compare", "sis-v0", "--agents", "scripted:Drifting,auto", "--seeds", 2, "--episodes", "1e2"),
        *("--env", "horizon=3", "--set", "scripted:Drifting.rate=0.5", "--label", "auto=[bold]exact"),
        *("--out", "out", "--workers", 1, "--tensorboard"),
    )
    assert outcome.exit_code == 0
    assert "[bold]exact" in outcome.stdout and "the true model" in outcome.stdout
    assert (project.path / "out/curves.png").read_bytes().startswith(b"\x89PNG")
    assert (project.path / "out/curves.pdf").read_bytes().startswith(b"%PDF")
    assert [row["episodes"] for row in project.rows()] == ["100", "100", "0", "0"]

    monkeypatch.syspath_prepend(project.path)
    env = gym.make("mf/SIS-v0", horizon=3)
    points = [row for row in project.rows(name="curves.csv") if "Drifting" in row["agent"]]
    assert len(points) == 2 * 7
    for row in points:
        agent = mf_agents.make("scripted:Drifting", env, int(row["seed"]), budget=100, rate=0.5)
        policy = agent.learn(int(row["budget"])).policy
        assert float(row["exploitability"]) == mf_envs.exploitability(env.unwrapped.model, policy)

    learner, _, planner, _ = experiments.read_results("out").records
    assert planner.trace[-1] == planner.curve[-1] and not learner.trace
    (log,) = project.path.glob("out/tensorboard/SIS-horizon=3/scripted-Drifting-rate=0.5/seed-0-*")
    logged = EventAccumulator(str(log), {"tensors": 0}).Reload().Tensors("score/exploitability")
    assert [event.step for event in logged] == learner.run.points
    assert make_ndarray(logged[-1].tensor_proto) == pytest.approx(learner.curve[-1]["exploitability"])


def test_records_hold_goals_budgets_clocks_and_versions(project, real_workers, no_figures, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    monkeypatch.setenv("NUMBA_NUM_THREADS", "4")
    sweep = {
        "episodes": 20,
        "seeds": 1,
        "points": [5, 10, 15],
        "measures": {"threads": "scripted:threads"},
        "envs": [
            {"id": "scripted:roads", "objective": "social", "agents": ["auto"]},
            {"id": "scripted:roads", "settings": {"toll": 0.4, "mode": "control"}, "agents": ["auto"]},
            SIS | {"agents": ["scripted:Drifting", "scripted:Querying", "scripted:SlowReport"]},
        ],
    }
    social, control, drifting, querying, slow = experiments.run_sweep(sweep, "out", workers=1).records
    assert (social.goal, social.settings["objective"], control.goal) == ("social",) * 3
    assert social.curve[-1]["value"] == pytest.approx(-0.64)
    assert control.curve[-1]["value"] == pytest.approx(-0.36)
    assert social.trace[0]["iterations"] == 1 and social.trace[0]["value"] < social.trace[-1]["value"]
    assert drifting.settings == {"rate": 0.1, "hook": None}
    assert drifting.measures == {"threads": 1}
    assert drifting.versions["gymnasium"] == gym.__version__
    assert [point["queries"] for point in querying.curve] == [15, 30, 45, 60]
    # Of four reports that each burn 0.1 s, only the last is the learner's.
    assert 0.1 <= slow.learner_seconds < 0.3 <= slow.scoring_seconds


def test_compiling_is_off_the_clock():
    clock = Clock()
    with clock.sparing_compilation():
        numba.njit(lambda x: x + 1)(1)
    assert clock.seconds < clock.paused_seconds


def test_only_the_last_policy_must_let_the_population_settle(monkeypatch):
    failures = iter([True, False, False, True])

    def scores(self, policy, last):
        if next(failures):
            raise UnsettledError("it cycles")
        return {"exploitability": 1.0, "value": 0.0}

    monkeypatch.setattr(execution.Scorer, "scores", scores)
    (job,) = load_sweep({"envs": [SIS], "agents": ["q-md"], "episodes": 9, "seeds": 1, "points": [3]}).jobs
    early, last = execution._execute(job, {}, print).curve
    assert math.isnan(early["exploitability"]) and (early["episodes"], last["exploitability"]) == (3, 1)
    with pytest.raises(UnsettledError):
        execution._execute(job, {}, print)


def test_markov_games_are_scored_on_the_right_concept(project, no_figures):
    general_sum = {"id": "BlockGame", "settings": {"zero_sum": False}}
    sweep = {"envs": ["BlockGame", general_sum, general_sum | {"concept": "ce"}], "agents": ["uniform"]}
    records = experiments.run_sweep(
        sweep | {"episodes": 1, "seeds": 1, "instances": [4]}, "out", workers=1
    ).records
    assert [record.goal for record in records] == ["nash", "cce", "ce"]
    for record in records:
        game = gym.make("mf/BlockGame-v0", instance=4, **record.run.env_settings).unwrapped.model
        gap = mf_envs.exploitability(game, mf_envs.UniformPolicy(game.action_counts), record.goal)
        assert record.curve[-1]["exploitability"] == gap


def test_earlier_points_of_a_markov_game_agree_with_full_scores_and_the_last_is_one():
    sweep = {"envs": ["BlockGame"], "agents": ["dqn"], "episodes": 600, "seeds": 1, "points": [300]}
    early, last = execution._execute(load_sweep(sweep).jobs[0], {}, lambda progress: None).curve
    env = gym.make("mf/BlockGame-v0")
    agent = mf_agents.make("dqn", env, 0, budget=600)
    full = [mf_envs.evaluate(env.unwrapped.model, agent.learn(300).policy) for _ in range(2)]
    assert full[0].standard_error < early["standard_error"] <= 0.02 * early["exploitability"]
    assert early["exploitability"] == pytest.approx(full[0].exploitability, abs=4 * early["standard_error"])
    assert last["exploitability"] == full[1].exploitability


def test_every_series_is_built_before_anything_runs(project):
    sweep = {
        "episodes": 10,
        "agents": ["scripted:Logged"],
        "envs": [
            SIS | {"agents": ["scripted:Logged", {"name": "auto", "settings": {"tolerence": 1}}]},
            {"id": "SIS", "settings": {"horizn": 3}},
            {"id": "SIS", "settings": {"mode": "probe"}, "agents": ["scripted:Querying", "scripted:Absent"]},
            {"id": "SIS", "concept": "ce"},
            {"id": "SIS", "instances": 2},
            "BlockGame",
        ],
    }
    with pytest.raises(ValueError) as refusal:
        experiments.run_sweep(sweep, "out", workers=1)
    for cause in (
        "Did you mean 'tolerance'?",
        "Did you mean 'horizon'?",
        'needs mode="generative"',
        "cannot load the agent 'scripted:Absent'",
        "objective for a mean-field game 'ce'",
        "unknown setting of SIS 'instance'",
        "does not apply to Markov games",
    ):
        assert cause in str(refusal.value)
    assert not project.starts() and not (project.path / "out").exists()


def test_a_failing_run_and_a_dying_worker_cost_only_themselves(project, no_figures):
    (project.path / "sweep.toml").write_text(
        """
        episodes = 10
        seeds = 1
        envs = [{id = "SIS", settings = {horizon = 3}}]
        agents = [
            {name = "scripted:Drifting", settings.hook.object = "scripted:fail_while_gated"},
            {name = "scripted:Drifting", settings.hook.object = "scripted:die_while_gated"},
            "scripted:Logged",
        ]
        """
    )
    (project.path / "gate").touch()
    outcome = project.mfrl("run", "sweep.toml", "--out", "out", "--workers", 1)
    assert outcome.exit_code == 1
    assert "2 of 3 runs failed" in outcome.stderr and "Traceback" not in outcome.output
    raised, died, _ = rows = project.rows()
    assert [row["status"] for row in rows] == ["failed", "failed", "budget"]
    assert "killed by signal 9" in died["error"]
    assert "in fail_while_gated" in json.loads(project.records()[raised["key"] + ".json"])["traceback"]

    (project.path / "gate").unlink()
    assert project.mfrl("run", "sweep.toml", "--out", "out", "--workers", 1).exit_code == 0
    assert [row["status"] for row in project.rows()] == ["budget"] * 3
    assert len(project.starts()) == 1


def test_tensorboard_logs_of_failed_and_outdated_runs_say_so(tmp_path):
    (job,) = load_sweep({"envs": [SIS], "agents": ["omle"], "episodes": 1, "seeds": 1}).jobs
    labels, held = Labels("SIS", "omle"), []

    def marks_after(code, status):
        series = PlannedSeries([job], labels, "nash", "", {}, list(held)).named(code)
        run, watcher = series.jobs[0].run, Watcher(False, tmp_path)
        held[:] = [RunRecord(run, "nash", status, "")]
        with watcher.watching([series]):
            watcher.progressed(Progress(run.key, 0.5, 1, {"score/value": 1}))
            watcher.finished(held[0])
        return sorted(log.name[len("seed-0-12345678") :] for log in tmp_path.glob("SIS/omle/*"))

    assert marks_after("first", "failed") == ["-failed"]
    assert marks_after("first", "budget") == [""]
    assert marks_after("edited", "budget") == ["", "-outdated"]


def test_a_run_that_hangs_is_stopped_at_the_time_limit(project, no_figures):
    hanging = {"name": "scripted:Drifting", "settings": {"hook": {"object": "scripted:hang"}}}
    (stopped,) = experiments.compare(
        SIS, [hanging], "out", episodes=10, seeds=1, time_limit=0.5, workers=1
    ).records
    assert stopped.failed and "time limit of 0.5 s" in stopped.message


def test_changed_settings_add_runs_and_a_new_label_adds_none(project, no_figures):
    def compare(agents, **keys):
        return experiments.compare(SIS, agents, "out", **{"episodes": 10, "seeds": 1, "workers": 1} | keys)

    compare([{"name": "scripted:Logged", "label": "mine"}])
    first = project.records()
    compare([{"name": "scripted:Logged", "label": "renamed"}])
    assert project.records() == first and project.rows()[0]["agent"] == "renamed"

    changed = compare([{"name": "scripted:Logged", "label": "renamed", "settings": {"rate": 1}}])
    assert len(changed.records) == 1 and len(project.starts()) == 2
    assert first.items() < project.records().items()
    assert [row["Agent"] for row in project.rows(name="table.csv")] == ["renamed", "renamed (rate=1)"]
    assert experiments.report("out", latest=True).records == changed.records
    assert len(project.rows()) == 2


@pytest.mark.parametrize(("shift", "ratio"), [(0, 0.8 / 0.64), (1, 0.36 / 0.2), (0.7, None)])
def test_price_of_anarchy_where_the_signs_allow(project, shift, ratio):
    solution = experiments.solve_env("scripted:roads", {"shift": shift}, tolerance=1e-10)
    assert solution.values == pytest.approx({"nash": shift - 0.8, "social": shift - 0.64})
    assert solution.difference == pytest.approx(0.16)
    assert solution.price_of_anarchy == pytest.approx(ratio)


def test_solve_writes_plots_and_owns_up_to_not_converging(project):
    env = "CrowdModelling2D"
    outcome = project.mfrl("solve", env, "--objective", "nash", "--set", "iterations=2", "--out", "out")
    assert outcome.exit_code == 0 and "Not converged" in outcome.stdout
    model = gym.make(f"mf/{env}-v0").unwrapped.model
    saved = mf_envs.load_policy(project.path / "out/nash.npz")
    assert float(project.rows(name="solution.csv")[0]["Value"]) == pytest.approx(mf_envs.value(model, saved))
    assert (project.path / "out/solution.png").stat().st_size > 10_000


def test_solve_prints_both_values(project, no_figures):
    text = project.mfrl("solve", "scripted:roads", "--tolerance", 1e-12).stdout
    for part in ("-0.8", "-0.64", "Difference in value: 0.16", "Price of anarchy: 1.25"):
        assert part in text


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("solve SIZ", "Did you mean 'SIS'?"),
        ("solve BlockGame", "is a Markov game"),
        ("solve SIS --env horizon", "expected NAME=VALUE"),
        ("solve SIS --env horizon=0", "horizon must be"),
        ("solve SIS --set stepsize=1", "Did you mean 'step_size'?"),
        ("compare SIS --agents olme", "Did you mean 'omle'?"),
        ("compare SIS --agents auto,auto", "listed twice"),
        ("compare SIS --agents auto --set omle.epsilon=1", "unknown agent in --set"),
        ("compare SIS --agents auto --episodes 2.5", "episodes must be an integer"),
        ("compare SIS --agents auto --workers 0", "workers must be"),
        ("compare SIS --agents scripted.py:Drifting", "write my_file:Name"),
        ("compare SIS --agents nowhere:Agent", "no module 'nowhere'"),
        ("compare SIS --agents auto --out scripted.py", "is a file"),
        ("run missing.toml", "missing.toml"),
        ("report .", "not a results folder"),
        ("reproduce tabel1", "Did you mean 'table1'?"),
    ],
)
def test_bad_input_gets_one_message(project, command, cause):
    outcome = project.mfrl(*command.split())
    assert outcome.exit_code == 1
    assert cause in outcome.stderr and outcome.stderr.count("\n") == 1


def test_a_false_typed_either_way_is_false():
    from mf_agents.cli import _settings

    typed = ["a=False", "b=false", "c=None", "d=four_rooms", "e=[2, 3]", "f=1e-3"]
    assert list(_settings(typed).values()) == [False, False, None, "four_rooms", [2, 3], 0.001]


def test_help_and_list_load_nothing_heavy():
    script = (
        "import sys; from mf_agents.cli import app\n"
        "for argument in ('--help', 'list'): app([argument], standalone_mode=False)\n"
        "assert not {'torch', 'numba', 'scipy', 'matplotlib'} & set(sys.modules)"
    )
    text = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    for name in ("compare", "mf/SIS-v0", "mf/BlockGame-v0", "latent-oracle", "table1"):
        assert name in text
