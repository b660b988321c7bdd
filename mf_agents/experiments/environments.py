"""From the name that a user types to an env."""

import inspect
import pkgutil
from typing import Any

import gymnasium
import pettingzoo

from mf_envs import checks
from mf_envs.registration import MARKOV_GAMES, MEAN_FIELD

BUILDERS = MEAN_FIELD | MARKOV_GAMES
# These belong to a mean-field env itself; all other settings go to the function that builds its model.
ENV_SETTINGS = ("mode", "observation", "observe_population")


def short_name(env: str) -> str:
    return env.removeprefix("mf_envs:mf/").removeprefix("mf/").removesuffix("-v0")


def full_id(env: str) -> str:
    """The registered id for "SIS", "SIS-v0", "mf/SIS" or "mf/SIS-v0". A "module:name" stays as it is."""
    name = short_name(env)
    if ":" in name:
        return env
    names = [short_name(known) for known in BUILDERS]
    name = next((known for known in names if known.lower() == name.lower()), name)
    return f"mf/{checks.one_of('environment', name, names)}-v0"


def resolve(reference: str) -> Any:
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(f"cannot load {reference!r}: {error}") from error


def with_objects(settings: Any) -> Any:
    """The settings with each {object = "module:name"} replaced by what it names."""
    match settings:
        case {"object": str(reference)} if len(settings) == 1:
            return resolve(reference)
        case dict():
            return {name: with_objects(value) for name, value in settings.items()}
        case list():
            return [with_objects(value) for value in settings]
    return settings


def make_env(env: str, settings: dict[str, Any]) -> Any:
    """A Gymnasium env of a mean-field model, or a PettingZoo parallel env of a Markov game."""
    source = resolve(BUILDERS.get(env, env))
    settings = with_objects(settings)
    _check_names(env, source, settings)
    if env not in BUILDERS:
        arguments = {name: value for name, value in settings.items() if name not in ENV_SETTINGS}
        model = source(**arguments) if callable(source) else source
        if not hasattr(model, "horizon"):
            raise ValueError(f"{env} must be a model or a game, or return one; got a {type(model).__name__}")
        settings = {name: settings[name] for name in ENV_SETTINGS if name in settings} | {"model": model}
        env = "mf/MarkovGame-v0" if is_game(model) else "mf/MeanField-v0"
    if env in MARKOV_GAMES:
        return pettingzoo.make("parallel", env, **settings)
    return gymnasium.make(env, **settings)


def is_game(model: Any) -> bool:
    return hasattr(model, "action_counts")


def default_goal(env: Any) -> str:
    model = env.unwrapped.model
    if is_game(model):
        return "nash" if model.zero_sum or len(model.action_counts) == 1 else "cce"
    return "social" if env.unwrapped.mode == "control" else "nash"


def _check_names(env: str, source: Any, settings: dict[str, Any]) -> None:
    parameters = inspect.signature(source).parameters.values() if callable(source) else ()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [*(parameter.name for parameter in parameters), *(() if env in MARKOV_GAMES else ENV_SETTINGS)]
    for name in settings:
        checks.one_of(f"setting of {short_name(env)}", name, known)
