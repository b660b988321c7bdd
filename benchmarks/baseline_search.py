"""The search that set the baselines' defaults: `python -m benchmarks.baseline_search [NAME …]`.

It changes one setting at a time, and keeps a change that lowers the score by more than a twentieth.
The score is the geometric mean, over problems that no other benchmark uses, of the exact gap as a
share of the uniform policy's. All of it takes about a quarter of an hour.
"""

import sys
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from torch import nn

import mf_agents
import mf_envs
from benchmarks.harness import show

MARGIN = 0.95
FLOOR = 0.01  # a smaller share counts as this, so that one solved problem cannot decide

MEAN_FIELD = [
    ("mf/SIS-v0", {"horizon": 40, "recovery_rate": 0.25}, 5000),
    ("mf/Garnet-v0", {"instance": 1000}, 5000),
    ("mf/LowRank-v0", {"class_seed": 1000}, 5000),
    ("mf/CrowdModelling-v0", {"horizon": 8, "size": 12}, 5000),
    ("mf/LinearQuadratic-v0", {"horizon": 5, "radius": 4}, 5000),
]
GAMES = [
    ("mf/BlockGame-v0", {"instance": 1000}, 30_000),
    ("mf/BlockGame-v0", {"instance": 1001, "horizon": 6}, 30_000),
    ("mf/BlockGame-v0", {"instance": 1002, "zero_sum": False}, 30_000),
]
MIXED = [*MEAN_FIELD[:2], ("mf/BlockGame-v0", {"instance": 1000}, 10_000)]
LONG_GAMES = [("mf/BlockGame-v0", {"instance": instance}, 100_000) for instance in (1000, 1003)]
CONTROL = [
    ("mf/Garnet-v0", {"instance": 1000, "mode": "control"}, 2000),
    ("mf/CrowdModelling-v0", {"horizon": 8, "size": 12, "mode": "control"}, 2000),
]


@dataclass(frozen=True)
class Search:
    """`candidates` lists each setting's values, the starting one first."""

    agent: str
    problems: list[tuple[str, dict[str, Any], int]]
    fixed: dict[str, Any]
    candidates: dict[str, list[Any]]


SHARED = {"growth": 1.25, "recency": 1}
DQN = {
    "hidden": [(64,), (64, 64)],
    "learning_rate": [0.01, 0.005, 0.02],
    "weight_decay": [0.5, 0.1, 1.5],
    "exploration": [(0.9, 0.5), (0.6, 0.2), (1.0, 0.8)],
    "memory": [2, 1, 4],
    "anticipation": [1.5, 0, 4],
    "round_episodes": [3, 1.5, 6],
    "target_interval": [4, 2],
}
DQN_FIXED = SHARED | {"round_requests": 1, "updates": 32, "batch_size": 256}
DQN_FIXED |= {"options": {"policy_kwargs": {"activation_fn": nn.ReLU}}}
PPO = {
    "entropy": [0.3, 0.1, 0.6],
    "anticipation": [3, 6],
    "options": [{"gae_lambda": 0.5}, {"gae_lambda": 0.1}],
}
PPO_FIXED = SHARED | {
    "hidden": (64,),
    "round_episodes": 4,
    "round_requests": 2,
    "updates": 8,
    "batch_size": 256,
}
PPO_FIXED |= {"learning_rate": 0.01, "weight_decay": 0.5}
A2C = {"entropy": [0.1, 0.3], "learning_rate": [0.003, 0.01]}
A2C_FIXED = SHARED | {"algorithm": "a2c", "hidden": (64,), "round_episodes": 8, "round_requests": 8}
A2C_FIXED |= {"anticipation": 3, "options": {"gae_lambda": 0.5}}
ALONE = {"entropy": [0.1, 0.3], "learning_rate": [0.003, 0.01]}
ALONE_FIXED = {name: value for name, value in PPO_FIXED.items() if name != "recency"}
ALONE_FIXED |= {"weight_decay": 0.1, "options": {"gae_lambda": 0.5}}
DQN_ALONE = {"exploration": [(0.9, 0.5), (0.9, 0.1)], "memory": [2, 20]}
DQN_ALONE_FIXED = {name: values[0] for name, values in DQN.items() if name != "anticipation"}
DQN_ALONE_FIXED |= {name: value for name, value in DQN_FIXED.items() if name != "recency"}
ON_CONTROL = {
    "learning_rate": [0.003, 0.01],
    "options": [{"gae_lambda": 0.9}, {"gae_lambda": 0.5}],
}
CONTROL_FIXED = ALONE_FIXED | {"hidden": (64, 64), "round_requests": 4, "entropy": 0, "weight_decay": 0}
CONTROL_FIXED |= {"round_episodes": 16}

# A second pass in games, at a larger budget, from the first pass's values.
LONG_DQN = {"hidden": [(64,), (64, 64)], "weight_decay": [0.5, 0.2]}
LONG_DQN_FIXED = DQN_FIXED | {name: values[0] for name, values in DQN.items()} | {"anticipation": 4}

# A last pass, from the values that were kept.
ACTIVATION = {
    "options": [{"policy_kwargs": {"activation_fn": each}} for each in (nn.ReLU, nn.LeakyReLU, nn.ELU)]
}

Q_MD = {
    "step_size": [0.3, 0.1, 1],
    "exploration": [0.3, 0.1, 0.6],
    "retention": [0.5, 0.2, 0.8],
    "round_episodes": [4, 2, 10],
    "growth": [0.5, 1],
}
Q_FP = {
    "exploration": [0.3, 0.6, 0.9],
    "retention": [0.5, 0.2, 0.8, 0.9],
    "recency": [1, 0, 2],
    "round_episodes": [4, 2, 10],
    "growth": [0.5, 1],
}
DQN_MD = {"temperature": [5, 2, 12], "alpha": [0.99, 1], "learning_rate": [0.01, 0.004]}
PSRO = {
    "round_episodes": [8, 3, 24],
    "evaluation": [1, 0.4, 2.5],
    "population": [16, 8, 32],
    "resamples": [32, 1],
    "memory": [2, 1, 4],
    "updates": [32, 64, 96],
}
SHORTER = [("mf/SIS-v0", {"horizon": 20, "recovery_rate": 0.25}, 5000), *MEAN_FIELD[1:]]

SEARCHES = {
    "q-md": Search("q-md", SHORTER, {}, Q_MD),
    "q-fp": Search("q-fp", SHORTER, {}, Q_FP),
    "dqn-md": Search("dqn-md", SHORTER, {}, DQN_MD),
    "dqn-mean-field": Search("dqn-fp", MEAN_FIELD, DQN_FIXED, DQN),
    "dqn-games": Search("dqn-fp", GAMES, DQN_FIXED, DQN),
    "ppo": Search("ppo-fp", MIXED, PPO_FIXED, PPO),
    "a2c": Search("ppo-fp", MIXED, A2C_FIXED, A2C),
    "dqn-long-games": Search("dqn-fp", LONG_GAMES, LONG_DQN_FIXED, LONG_DQN),
    "a2c-long-games": Search(
        "ppo-fp", LONG_GAMES, A2C_FIXED | {"learning_rate": 0.01}, {"entropy": [0.1, 0.3]}
    ),
    "activation-mean-field": Search("dqn-fp", MEAN_FIELD, {}, ACTIVATION),
    "activation-games": Search("dqn-fp", LONG_GAMES, {}, ACTIVATION),
    "psro": Search("psro", GAMES, {}, PSRO),
    "dqn-independent": Search("dqn", MIXED, DQN_ALONE_FIXED, DQN_ALONE),
    "ppo-independent": Search("ppo", MIXED, ALONE_FIXED, ALONE),
    "ppo-control": Search("ppo", CONTROL, CONTROL_FIXED, ON_CONTROL),
}


def relative_gap(env: Any, policy: Any) -> float:
    """The exact gap as a share of the uniform policy's. On control it is the gap to the social optimum."""
    model, policies = env.unwrapped.model, (policy, mf_agents.make("uniform", env).policy)
    if getattr(env.unwrapped, "mode", None) == "control":
        optimum = mf_envs.value(model, mf_agents.solve(model, objective="social").policy)
        own, uniform = (optimum - mf_envs.value(model, each) for each in policies)
    else:
        options = {"samples": 1000} if hasattr(model, "action_counts") else {}
        own, uniform = (mf_envs.exploitability(model, each, **options) for each in policies)
    return own / uniform


def score(search: Search, settings: dict[str, Any]) -> float:
    gaps = []
    for env_id, options, episodes in search.problems:
        env = gym.make(env_id, **options)
        agent = mf_agents.make(search.agent, env, seed=1000, budget=episodes, **search.fixed | settings)
        gaps.append(max(relative_gap(env, agent.learn().policy), FLOOR))
    return float(np.exp(np.log(gaps).mean()))


def run(name: str, search: Search) -> None:
    best = {setting: values[0] for setting, values in search.candidates.items()}
    least = score(search, best)
    rows = [("start", "", least, "")]
    for setting, values in search.candidates.items():
        for value in values[1:]:
            tried = score(search, best | {setting: value})
            kept = tried < MARGIN * least
            rows.append((setting, value, tried, "kept" if kept else ""))
            if kept:
                best[setting], least = value, tried
    show(f"{name}: {best}", ("setting", "value", "score", ""), rows)
    sys.stdout.flush()


if __name__ == "__main__":
    for chosen in sys.argv[1:] or SEARCHES:
        run(chosen, SEARCHES[chosen])
