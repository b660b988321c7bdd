import pettingzoo
import pytest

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
