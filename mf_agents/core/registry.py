"""Agents by name."""

import dataclasses
import pkgutil
import random
from typing import TYPE_CHECKING, Any, NamedTuple

from mf_envs import checks

if TYPE_CHECKING:
    from mf_agents.core.agent import Agent
    from mf_agents.core.learner import Learner


class Entry(NamedTuple):
    learner: str  # "module:Class" below mf_agents, imported only when it is used
    summary: str


AGENTS = {
    "omle": Entry("mean_field.omle:OptimisticMLE", "Optimistic maximum likelihood over a model class"),
    "bridge": Entry("mean_field.bridge:Bridge", "Model elimination with a generative model"),
    "gerl": Entry("markov_games.model_free:Gerl", "GERL_MG2, model-free"),
    "gerl-mb": Entry("markov_games.model_based:ModelBasedGerl", "GERL_MG2, model-based"),
    "gerl-factored": Entry("markov_games.factored:FactoredGerl", "GERL_MG2 for factored games"),
    "dqn-fp": Entry("baselines.fictitious_play:DQNFictitiousPlay", "Fictitious play with DQN best responses"),
    "ppo-fp": Entry("baselines.fictitious_play:PPOFictitiousPlay", "Fictitious play with PPO best responses"),
    "dqn": Entry("baselines.independent:IndependentDQN", "Independent DQN learners"),
    "ppo": Entry("baselines.independent:IndependentPPO", "Independent PPO learners, or PPO on control"),
    "uniform": Entry("baselines.reference:Uniform", "Reference: uniformly random play"),
    "myopic": Entry("baselines.reference:Myopic", "Reference: knows the model, ignores the future"),
    "latent-oracle": Entry("baselines.reference:LatentOracle", "Reference: sees the latent state"),
    "auto": Entry("planning.mean_field.agents:Auto", "Planner: the default, which needs no tuning"),
    "fictitious-play": Entry(
        "planning.mean_field.agents:FictitiousPlay", "Planner: average of exact best responses"
    ),
    "fixed-point": Entry("planning.mean_field.agents:FixedPoint", "Planner: damped best responses"),
    "mirror-descent": Entry("planning.mean_field.agents:MirrorDescent", "Planner: online mirror descent"),
    "prior-descent": Entry(
        "planning.mean_field.agents:PriorDescent", "Planner: softmax responses to a moving prior"
    ),
    "proximal": Entry("planning.mean_field.agents:Proximal", "Planner: the proximal map of Appendix E"),
}


def learner_class(name: str) -> "type[Learner]":
    """The class behind a built-in name, or behind the user's own "module:Class"."""
    from mf_agents.core.learner import Learner

    reference = name if ":" in name else "mf_agents." + AGENTS[checks.one_of("agent", name, AGENTS)].learner
    # Some libraries draw from Python's global generator while they are imported.
    generator_state = random.getstate()
    try:
        found = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load the agent {name!r}: {error}") from error
    finally:
        random.setstate(generator_state)
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise ValueError(f"{name} is not a subclass of mf_agents.Learner")
    return found


def make(
    agent: "str | type[Learner]",
    env: Any,
    seed: int = 0,
    budget: int | None = None,
    horizon: int | None = None,
    **settings: Any,
) -> "Agent":
    """Make an agent.

    Args:
        agent: A built-in name, "module:Class", or a subclass of `Learner`.
        env: An environment, or only its spec if you will answer the requests yourself.
        seed: Fixes every sample and every choice.
        budget: The episodes (for `bridge`, queries) after which `ask` ends.
        horizon: The episode length of a third party's PettingZoo env.
        settings: The fields of the learner's `Settings`.
    """
    from mf_agents.core.agent import LEARNER_STREAM, Agent
    from mf_agents.core.sampler import Sampler
    from mf_agents.core.specs import Spec, spec_of
    from mf_envs.seeding import stream

    name = agent if isinstance(agent, str) else f"{agent.__module__}:{agent.__qualname__}"
    kind = learner_class(agent) if isinstance(agent, str) else agent
    seed = checks.whole_number("seed", seed, 0)
    budget = None if budget is None else checks.count("budget", budget)
    for setting in settings:
        checks.one_of(
            f"setting of {name}", setting, [part.name for part in dataclasses.fields(kind.Settings)]
        )
    spec, sampler = (env, None) if isinstance(env, Spec) else (spec_of(env, horizon), Sampler(env))
    if kind.accepts and not isinstance(spec, kind.accepts):
        family = "Markov games" if hasattr(spec, "action_counts") else "mean-field environments"
        raise ValueError(f"{name} does not apply to {family}")
    learner = kind(spec, kind.Settings(**settings), stream(seed, LEARNER_STREAM), budget)
    if kind.privileged:
        if sampler is None or sampler.model is None:
            raise ValueError(f"{name} reads the true model, so it needs an mf_envs environment")
        learner.reveal(sampler.model)
    return Agent(name, learner, sampler, seed)
