"""`mfrl list NAME`: an env's or an agent's settings, with their defaults and meanings."""

import dataclasses
import inspect
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import docstring_parser

from mf_agents.core.learner import Learner
from mf_agents.core.registry import AGENTS, learner_class
from mf_agents.experiments.names import BUILDERS, current_folder_importable, full_id, resolve, short_name
from mf_agents.experiments.reproductions import REPRODUCTIONS
from mf_envs import checks
from mf_envs.registration import MEAN_FIELD

WIDTH = 100


class Setting(NamedTuple):
    name: str
    default: str  # empty if it must be given
    meaning: str


MEAN_FIELD_SETTINGS = [
    Setting(
        "mode",
        "'probe'",
        "'probe' is one agent in a crowd, 'generative' also answers queries, and 'control' steers the crowd.",
    ),
    Setting(
        "observation",
        "'state'",
        "What the agent sees beside the step: its 'state', that 'one-hot', or its 'coordinates' on a grid.",
    ),
    Setting("observe_population", "False", "Whether it also sees the density."),
    Setting(
        "reward_noise", "0", "The standard deviation of Gaussian noise on each reward. Scores stay exact."
    ),
]


def describe(name: str) -> str:
    """What `mfrl list NAME` prints for an env, an agent, a reproduction or a "module:name"."""
    if name in REPRODUCTIONS:
        return f"{name}: {REPRODUCTIONS[name]}\nRun it with: mfrl reproduce {name} [--quick]"
    if name in AGENTS:
        return "\n\n".join([f"{name}: {AGENTS[name].summary}", *_forms(name)])
    envs = [short_name(env) for env in BUILDERS]
    if ":" not in short_name(name) and short_name(name).lower() not in map(str.lower, envs):
        checks.one_of("name", name, [*envs, *AGENTS, *REPRODUCTIONS])
    name = full_id(name)
    with current_folder_importable():
        source = resolve(BUILDERS.get(name, name))
    sections = [f"{name}: {summary_of(source)}".removesuffix(": ")]
    if isinstance(source, type) and issubclass(source, Learner):
        return "\n\n".join([*sections, _section("Settings, for --set", _fields(source.Settings))])
    sections.append(_section("Settings, for --env", settings_of(source)))
    if name in MEAN_FIELD:
        sections.append(_section("Settings of every mean-field env", MEAN_FIELD_SETTINGS))
    return "\n\n".join(sections)


def _forms(name: str) -> Iterator[str]:
    """An agent's settings, and then those in which each of its other forms differs."""
    entry, usual = AGENTS[name], _fields(learner_class(name).Settings)
    if entry.literal and "literal" not in [setting.name for setting in usual]:
        usual.append(Setting("literal", "False", "Whether to run the algorithm as its paper prints it."))
    yield _section("Settings, for --set", usual)
    for form, when in ((entry.without_class, "no model class"), (entry.literal, "literal=True")):
        if form is not None:
            own = _fields(resolve(f"mf_agents.{form}").Settings)
            names = ["literal", *(setting.name for setting in own)]
            lacking = [setting.name for setting in usual if setting.name not in names]
            section = _section(f"With {when}, new or changed", [one for one in own if one not in usual])
            remark = ["  It does not take", *_wrapped(", ".join(lacking))] if lacking else []
            yield "\n".join([section, *remark])


def _fields(settings: type) -> list[Setting]:
    meanings = {
        name: text for base in reversed(settings.__mro__) for name, text in _meanings(base.__doc__).items()
    }

    def default(part: dataclasses.Field) -> str:
        if part.default_factory is not dataclasses.MISSING:
            return repr(part.default_factory())
        return "" if part.default is dataclasses.MISSING else repr(part.default)

    return [
        Setting(part.name, default(part), meanings.get(part.name, ""))
        for part in dataclasses.fields(settings)
    ]


def settings_of(source: object) -> list[Setting]:
    if not callable(source):
        return []
    meanings = _meanings(source.__doc__)
    return [
        Setting(name, "" if part.default is part.empty else repr(part.default), meanings.get(name, ""))
        for name, part in inspect.signature(source).parameters.items()
        if part.kind not in (part.VAR_KEYWORD, part.VAR_POSITIONAL)
    ]


def _meanings(docstring: str | None) -> dict[str, str]:
    """One entry may explain several names, as in "low, high: The bounds"."""
    entries = docstring_parser.parse(docstring or "").params
    return {name.strip(): entry.description or "" for entry in entries for name in entry.arg_name.split(",")}


def summary_of(source: object) -> str:
    if not callable(source):
        return repr(source)
    return (docstring_parser.parse(source.__doc__ or "").description or "").strip()


def _section(title: str, settings: list[Setting]) -> str:
    lines = [f"{title}:" if settings else f"{title}: none"]
    for name, default, meaning in settings:
        lines.append(f"  {name} = {textwrap.shorten(default, 70)}" if default else f"  {name} (required)")
        lines += _wrapped(meaning)
    return "\n".join(lines)


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(" ".join(text.split()), WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
