import pettingzoo
import pytest
import torch

import mf_agents
import mf_envs


@pytest.fixture
def game_env():
    def build(name="BlockGame", **options):
        return pettingzoo.make("parallel", f"mf/{name}-v0", **options)

    return build


@pytest.fixture
def learned():
    """The result of a run, and its exact gap."""

    def run(name, env, episodes, **settings):
        result = mf_agents.make(name, env, **settings).learn(episodes)
        concept = settings.get("concept", "nash")
        return result, mf_envs.exploitability(env.unwrapped.model, result.policy, concept, samples=300)

    return run


@pytest.fixture
def users_module():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Tanh(), torch.nn.Dropout(0.1)]
        return torch.nn.Sequential(*layers, torch.nn.Linear(16, 3))
