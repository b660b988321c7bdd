"""Continuing from a checkpoint of format version 1.

Each family's module `version_1` has `restore(agent, state)`. It gets a new agent that has the saved
account and generator, and turns the old state into that of today's learner.
"""

import dataclasses
import importlib

from mf_agents.core import requests
from mf_agents.core.agent import Account, Agent
from mf_agents.core.learner import Learner
from mf_envs.version_1 import has_migration

CLASSES = {
    "Account": Account,
    "Request": requests.Request,
    "ProbeRequest": requests.ProbeRequest,
    "ControlRequest": requests.ControlRequest,
    "GameRequest": requests.GameRequest,
    "QueryRequest": requests.QueryRequest,
    "ProbeEpisodes": requests.ProbeEpisodes,
    "ControlEpisodes": requests.ControlEpisodes,
    "GameEpisodes": requests.GameEpisodes,
    "QueryCounts": requests.QueryCounts,
}
_AGENTS = {
    "mf_agents.mean_field": ("omle", "bridge"),
    "mf_agents.markov_games": ("gerl", "gerl-mb", "gerl-factored"),
    "mf_agents.baselines": ("dqn-fp", "ppo-fp", "dqn", "ppo"),
    "mf_agents.planning.games": ("uniform", "myopic", "latent-oracle"),
    "mf_agents.planning": (
        "auto",
        "fictitious-play",
        "fixed-point",
        "mirror-descent",
        "prior-descent",
        "proximal",
    ),
}


def settings_for(learner: type[Learner], saved: dict[str, object]) -> dict[str, object]:
    """The saved settings without those of the agent's other forms, which then shared one class."""
    names = {"literal"} | {field.name for field in dataclasses.fields(learner.Settings)}
    return {name: setting for name, setting in saved.items() if name in names}


def restore(agent: Agent, state: object) -> None:
    """Give the agent's learner its state. That of a user's learner is as it was saved."""
    package = next((package for package, names in _AGENTS.items() if agent.name in names), None)
    if package is None or not has_migration(package):
        agent.learner.state = state
    else:
        importlib.import_module(f"{package}.version_1").restore(agent, state)
