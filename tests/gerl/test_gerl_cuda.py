"""`device="cuda"`. These run only on a machine with a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import mf_agents
import mf_envs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PURSUIT = {"horizon": 2, "rows": 1, "columns": 2, "jitter": 2, "light": 1.0}
LITERAL = {"literal": True, "gradient_steps": 2}


def weights(policy):
    modules = [step.network.encoder[-1] for step in policy.decoder.steps]
    return np.concatenate([array.ravel() for module in modules for array in module.weights.values()])


@pytest.mark.parametrize("decoder", ["auto", "linear", "mlp", "own", "own on the GPU"])
def test_each_decoder_learns_as_on_the_cpu(decoder, game_env, learned, users_module):
    if decoder.startswith("own"):
        decoder = users_module.to("cpu" if decoder == "own" else "cuda")
    generators = torch.get_rng_state(), torch.cuda.get_rng_state()
    _, gap = learned("gerl", game_env(horizon=1), 4000, decoder=decoder, device="cuda")
    assert gap == pytest.approx(learned("gerl", game_env(horizon=1), 4000)[1], abs=0.01)
    assert all(map(torch.equal, generators, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def test_one_seed_gives_one_convolutional_network(game_env):
    env = game_env("PursuitGame", **PURSUIT)
    first, second = (
        mf_agents.make("gerl", env, decoder="conv", device="cuda").learn(1500).policy for _ in range(2)
    )
    assert np.array_equal(weights(first), weights(second))


@pytest.mark.parametrize(
    ("name", "game", "episodes", "settings"),
    [
        ("gerl", "BlockGame", 601, {"gradient_steps": 3, "decoder": "mlp"}),
        ("gerl-mb", "LowRankGame", 301, {"gradient_steps": 3}),
        ("gerl-factored", "FactoredGame", 301, {"gradient_steps": 3}),
        ("gerl", "BlockGame", 7, {**LITERAL, "rounds": 1}),
        ("gerl-mb", "BlockGame", 7, LITERAL),
        ("gerl-factored", "FactoredGame", 5, LITERAL),
    ],
)
def test_the_contract(name, game, episodes, settings, game_env):
    mf_agents.check_agent(name, game_env(game, horizon=2, n_players=2), episodes, device="cuda", **settings)


def test_what_was_trained_on_a_gpu_opens_without_one(game_env, tmp_path):
    env = game_env("PursuitGame", **PURSUIT)
    agent = mf_agents.make("gerl", env, decoder="conv", device="cuda")
    policy = agent.learn(1500).policy
    agent.save(tmp_path / "agent.npz")
    policy.save(tmp_path / "policy.npz")
    program = f"""
import pettingzoo, torch, mf_agents, mf_envs
assert not torch.cuda.is_available()
env = pettingzoo.make("parallel", "mf/PursuitGame-v0", **{PURSUIT})
assert mf_agents.load("agent.npz", env).learn(1500).episodes == 3000
print(mf_envs.exploitability(env.unwrapped.model, mf_envs.load_policy("policy.npz"), samples=300))
"""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=hidden, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    gap = mf_envs.exploitability(env.unwrapped.model, policy, samples=300)
    assert float(run.stdout) == pytest.approx(gap, abs=0.01)
