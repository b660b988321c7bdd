"""Continuing from what `Agent.save` wrote."""

import sys
from typing import Any

from mf_agents.core.agent import Agent
from mf_agents.core.registry import make
from mf_agents.core.specs import Spec, own_env
from mf_envs import storage


def load(path: storage.PathLike, env: Any, **objects: Any) -> Agent:
    """The saved agent, on the env (or spec) that it was saved with.

    `objects` are the user's own functions, classes or modules among its settings, by the same
    names. The file holds only their fingerprints.
    """
    saved = storage.read(path, "agent", objects)
    name = saved["name"]
    module = name.partition(":")[0]
    if ":" in name and module not in sys.modules:
        raise storage.CheckpointError(f"{path} holds a {name}; import {module} before loading it")
    horizon = None if isinstance(env, Spec) or own_env(env) else saved["horizon"]
    another_env = f"{path} was saved for another environment"
    try:
        agent = make(name, env, saved["seed"], saved["budget"], horizon, **saved["settings"])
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
    agent.learner.state = saved["state"]
    return agent
