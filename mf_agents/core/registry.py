"""Agents by name."""

import dataclasses
import pkgutil
import random
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from mf_envs import checks

if TYPE_CHECKING:
    from mf_agents.core.agent import Agent
    from mf_agents.core.learner import Learner
    from mf_agents.core.specs import Spec


class Entry(NamedTuple):
    """An agent's forms, each a "module:Class" below mf_agents that is imported only when it is used."""

    learner: str
    summary: str
    literal: str | None = None  # the form that `literal=True` picks
    without_class: str | None = None  # the form for when neither the user nor the env gives a model class

    def form(self, settings: Mapping[str, object], spec: "Spec | None") -> str:
        from mf_agents.core.specs import MeanFieldSpec

        literal = settings.get("literal", False)
        if not isinstance(literal, bool):
            raise ValueError(f"literal must be True or False, got {literal!r}")
        if self.literal and literal:
            return self.literal
        env_has_none = isinstance(spec, MeanFieldSpec) and spec.model_class is None
        if self.without_class and env_has_none and settings.get("model_class") is None:
            return self.without_class
        return self.learner


AGENTS = {
    "omle": Entry(
        "mean_field.omle.practical:Omle",
        "Optimistic maximum likelihood over a model class",
        literal="mean_field.omle.paper:PaperOmle",
    ),
    "bridge": Entry(
        "mean_field.bridge.practical:Bridge",
        "Model elimination with a generative model",
        literal="mean_field.bridge.paper:PaperBridge",
    ),
    "gerl": Entry("markov_games.practical:Gerl", "GERL_MG2, model-free", "markov_games.paper:PaperGerl"),
    "gerl-mb": Entry(
        "markov_games.model_based:ModelBasedGerl",
        "GERL_MG2, model-based",
        "markov_games.paper:PaperModelBased",
    ),
    "gerl-factored": Entry(
        "markov_games.factored:FactoredGerl",
        "GERL_MG2 for factored games",
        "markov_games.paper:PaperFactored",
    ),
    "dqn-fp": Entry("baselines.fictitious_play:DQNFictitiousPlay", "Fictitious play with DQN best responses"),
    "ppo-fp": Entry("baselines.fictitious_play:PPOFictitiousPlay", "Fictitious play with PPO best responses"),
    "dqn": Entry("baselines.independent:IndependentDQN", "Independent DQN learners"),
    "ppo": Entry("baselines.independent:IndependentPPO", "Independent PPO learners, or PPO on control"),
    "q-md": Entry("baselines.tabular:TabularMirrorDescent", "Mirror descent with tabular Q-learning"),
    "q-fp": Entry("baselines.tabular:TabularFictitiousPlay", "Fictitious play with tabular Q-learning"),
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


def learner_class(
    name: str, settings: Mapping[str, object] | None = None, spec: "Spec | None" = None
) -> "type[Learner]":
    """The class behind the user's own "module:Class", or a built-in name's for these settings and spec."""
    from mf_agents.core.learner import Learner

    reference = name
    if ":" not in name:
        reference = "mf_agents." + AGENTS[checks.one_of("agent", name, AGENTS)].form(settings or {}, spec)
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
    seed = checks.whole_number("seed", seed, 0)
    budget = None if budget is None else checks.count("budget", budget)
    spec, sampler = (env, None) if isinstance(env, Spec) else (spec_of(env, horizon), Sampler(env))
    kind = learner_class(agent, settings, spec) if isinstance(agent, str) else agent
    choices = {}
    if name in AGENTS and AGENTS[name].literal and "literal" not in _names(kind):
        choices["literal"] = settings.pop("literal", False)
    _refuse_unknown(name, kind, settings)
    if kind.accepts and not isinstance(spec, kind.accepts):
        family = "Markov games" if hasattr(spec, "action_counts") else "mean-field environments"
        raise ValueError(f"{name} does not apply to {family}")
    learner = kind(spec, kind.Settings(**settings), stream(seed, LEARNER_STREAM), budget)
    if kind.privileged:
        if sampler is None or sampler.model is None:
            raise ValueError(f"{name} reads the true model, so it needs an mf_envs environment")
        learner.reveal(sampler.model)
    return Agent(name, learner, sampler, seed, choices)


def _names(kind: "type[Learner]") -> list[str]:
    return [part.name for part in dataclasses.fields(kind.Settings)]


def _refuse_unknown(name: str, kind: "type[Learner]", settings: Mapping[str, object]) -> None:
    names = _names(kind)
    for setting in settings:
        if setting not in names and name in AGENTS and AGENTS[name].literal:
            literal = learner_class(name, {"literal": True})
            if setting in _names(literal):
                raise ValueError(f"{setting}= applies only with literal=True")
            if kind is literal and setting in _names(learner_class(name)):
                raise ValueError(f"{setting}= does not apply with literal=True")
        checks.one_of(f"setting of {name}", setting, names)
