"""Continuing from what `Agent.save` wrote."""

import sys
from typing import Any

from mf_agents.core import version_1
from mf_agents.core.agent import Agent
from mf_agents.core.registry import learner_class, make
from mf_agents.core.specs import Spec, own_env, spec_of
from mf_envs import storage


def load(path: storage.PathLike, env: Any, **objects: Any) -> Agent:
    """The saved agent, on the env (or spec) that it was saved with.

    `objects` are the user's own functions, classes or modules among its settings, by the same
    names. The file holds only their fingerprints.
    """
    saved, version = storage.read_versioned(path, "agent", objects)
    name, settings = saved["name"], saved["settings"]
    module = name.partition(":")[0]
    if ":" in name and module not in sys.modules:
        raise storage.CheckpointError(f"{path} holds a {name}; import {module} before loading it")
    horizon = None if isinstance(env, Spec) or own_env(env) else saved["horizon"]
    another_env = f"{path} was saved for another environment"
    try:
        if version == 1 and ":" not in name:
            spec = env if isinstance(env, Spec) else spec_of(env, horizon)
            settings = version_1.settings_for(learner_class(name, settings, spec), settings)
        agent = make(name, env, saved["seed"], saved["budget"], horizon, **settings)
    except ValueError as error:
        raise storage.CheckpointError(f"{another_env}: {error}") from error
    for part, digest in agent.fingerprints().items():
        if saved["fingerprints"].get(part, digest) != digest:
            difference = (
                "its sizes or its start differ" if part == "spec" else "its dynamics or rewards differ"
            )
            raise storage.CheckpointError(f"{another_env}: {difference}")
    agent.account = saved["account"]
    agent.learner.rng.bit_generator.state = saved["rng"].bit_generator.state
    if version == 1:
        version_1.restore(agent, saved["state"])
    else:
        agent.learner.state = saved["state"]
    return agent
