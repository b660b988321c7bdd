"""Checking an agent's settings against their annotations, in one place.

A `Settings` field states its range by its type, as in `delta: Probability = 0.05`. A
`__post_init__` is then needed only for rules that join two fields.
"""

import dataclasses
import math
import typing
from collections.abc import Mapping
from types import UnionType
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from mf_envs import checks

Count = Annotated[int, Meta(ge=0)]
PositiveCount = Annotated[int, Meta(ge=1)]
NonNegative = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Probability = Annotated[float, Meta(gt=0, lt=1)]

Settings = TypeVar("Settings")


def names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


def build(kind: type[Settings], values: Mapping[str, object], owner: str) -> Settings:
    """The dataclass `kind` with these values, or an error that names the setting and what is wrong with it.

    Types are enforced for the library's own settings alone, since a user's annotations may be loose.
    Where such a type has no None, None stands for the default.
    """
    for name in values:
        checks.one_of(f"setting of {owner}", name, names(kind))
    types = _checkable_types(kind) if kind.__module__.startswith("mf_agents.") else {}
    own = {name: value for name, value in values.items() if name not in types}
    for name in values.keys() & types.keys():
        if values[name] is not None or type(None) in typing.get_args(types[name]):
            own[name] = _checked(name, values[name], types[name])
    return kind(**own)


def _checkable_types(kind: type) -> dict[str, object]:
    """The fields that hold plain data. Those that may hold a user's object are left to `__post_init__`."""
    types = {}
    for base in reversed(kind.__mro__):
        for name, hint in vars(base).get("__annotations__", {}).items():
            types[name] = None if isinstance(hint, str) else hint
    return {name: hint for name, hint in types.items() if hint is not None and _is_plain(hint)}


def _is_plain(hint: object) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is None:
        return hint in (bool, int, float, str, type(None), ...)
    if origin in (typing.Union, UnionType, tuple):
        return all(map(_is_plain, parts))
    return origin is typing.Literal or (origin is Annotated and _is_plain(parts[0]))


def _checked(name: str, value: object, hint: object) -> object:
    plain = _plain(value)
    if isinstance(plain, float) and not math.isfinite(plain):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    if typing.get_origin(hint) is typing.Literal:
        return checks.one_of(name, value, typing.get_args(hint))
    try:
        return msgspec.convert(plain, hint)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}={value!r} is not valid: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
