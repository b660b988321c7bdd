"""Files of each released format must keep opening. Run this file to write those of the present one."""

import csv
import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest

import mf_agents
import mf_envs
from mf_agents import experiments
from mf_envs import storage

HERE = Path(__file__).parent
FIELD = ("mf/LowRank-v0", {"horizon": 2, "n_models": 8, "mode": "generative"})
GAME = ("mf/BlockGame-v0", {"horizon": 2, "n_latent": 2, "n_actions": 2})
CASES = {
    "omle": ("omle", FIELD),
    "omle-continuous": ("omle", ("mf/SIS-v0", {"horizon": 3, "continuous_class": True})),
    "bridge": ("bridge", FIELD),
    "auto": ("auto", FIELD),
    "dqn-fp-field": ("dqn-fp", FIELD),
    "gerl": ("gerl", GAME),
    "gerl-mb": ("gerl-mb", GAME),
    "gerl-factored": ("gerl-factored", ("mf/FactoredGame-v0", {"horizon": 2, "n_players": 2})),
    "ppo-fp": ("ppo-fp", GAME),
    "latent-oracle": ("latent-oracle", GAME),
}
EPISODES = 150
FOLDERS = sorted(HERE.glob("version-*"))


def env_of(case):
    env_id, settings = CASES[case][1]
    return gym.make(env_id, **settings)


def score(env, policy):
    concept = "cce" if hasattr(env.model, "action_counts") else "nash"
    return mf_envs.exploitability(env.model, policy, concept)


def final_scores(results):
    with (results / "results.csv").open(encoding="utf-8-sig") as file:
        return sorted(row["exploitability"] for row in csv.DictReader(file))


def test_the_present_format_has_its_files():
    assert HERE / f"version-{storage.VERSION}" in FOLDERS


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("case", CASES)
def test_an_agent_and_its_policy_open(folder, case):
    env, expected = env_of(case), json.loads((folder / "expected.json").read_text())[case]
    policy = mf_envs.load_policy(folder / f"{case}.policy.npz")
    assert score(env, policy) == pytest.approx(expected["score"], abs=1e-4)
    agent = mf_agents.load(folder / f"{case}.npz", env)
    assert [agent.episodes, agent.queries, agent.iterations] == expected["spent"]
    assert agent.learn(50).iterations >= expected["spent"][2]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_results_folder_opens(folder, tmp_path):
    results = shutil.copytree(folder / "sweep", tmp_path / "sweep")
    (results / "results.csv").unlink()
    experiments.report(results)
    assert final_scores(results) == final_scores(folder / "sweep")


def write(folder):
    expected = {}
    for case, (name, _) in CASES.items():
        env = env_of(case)
        agent = mf_agents.make(name, env)
        policy = agent.learn(EPISODES).policy
        agent.save(folder / f"{case}.npz")
        policy.save(folder / f"{case}.policy.npz")
        expected[case] = {
            "score": score(env, policy),
            "spent": [agent.episodes, agent.queries, agent.iterations],
        }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    experiments.compare("LowRank", ["uniform", "omle"], folder / "sweep", episodes=20, seeds=2, points=2)
    for derived in (folder / "sweep").iterdir():
        if derived.name not in ("runs", "folder.json", "results.csv"):
            derived.unlink()


if __name__ == "__main__":
    write(HERE / f"version-{storage.VERSION}")
