"""Files of arrays plus JSON, with no pickle. Agents and policies are both stored this way.

A file is a NumPy .npz archive. Its member `manifest` is UTF-8 JSON with the keys `format`,
`version`, `kind` and `content`; the other members are the arrays that `content` refers to.
"""

import dataclasses
import importlib
import json
import os
import pkgutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np

from mf_envs import version_1
from mf_envs.fingerprints import fingerprint

FORMAT = "mean-field-rl"
VERSION = 2
# Searched in this order for a tag that no imported class has. The last two load torch.
_PACKAGES = (
    "mf_envs",
    "mf_agents.core",
    "mf_agents.planning",
    "mf_agents.mean_field",
    "mf_agents.markov_games",
    "mf_agents.baselines",
)

PathLike = str | os.PathLike[str]


class CheckpointError(ValueError):
    """A file cannot be loaded; the message says why."""


class Storable:
    """Marks a dataclass that files may hold. It is rebuilt by calling it with its init fields.

    Files name the class by its tag, as in `class Counts(Storable, tag="counts")`, so it may be moved
    and renamed. Its tag and its fields are part of the format. A class with no tag is named by its
    module and its own name.
    """

    _tag: ClassVar[str]
    _by_tag: ClassVar[dict[str, "type[Storable]"]] = {}

    def __init_subclass__(cls, tag: str | None = None) -> None:
        super().__init_subclass__()
        # `dataclass(slots=True)` builds the class a second time, with its attributes but no keywords.
        cls._tag = tag or vars(cls).get("_tag") or f"{cls.__module__}:{cls.__qualname__}"
        holder = Storable._by_tag.get(cls._tag, cls)
        if holder.__name__ != cls.__name__:
            raise TypeError(f"the tag {cls._tag!r} belongs to {holder.__module__}.{holder.__name__}")
        Storable._by_tag[cls._tag] = cls


class Stored(NamedTuple):
    """What a file holds, and the version of the format that it was written in."""

    content: Any
    version: int


@contextmanager
def atomic_file(path: PathLike) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` only once it is whole."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: PathLike, kind: str, content: Any) -> None:
    """Store a tree of scalars, arrays, generators, lists, tuples, dicts and Storable dataclasses.

    Any other value, such as a user's function, is stored as a fingerprint under the name of its
    field or key, and must be passed to `read` by that name.
    """
    arrays: dict[str, Any] = {}
    manifest = {"format": FORMAT, "version": VERSION, "kind": kind, "content": _encode(content, kind, arrays)}
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), dtype=np.uint8)
    with atomic_file(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read(path: PathLike, kind: str, objects: Mapping[str, Any]) -> Any:
    """What `write` stored. `objects` are the values that it holds only as fingerprints."""
    return read_versioned(path, kind, objects).content


def read_versioned(path: PathLike, kind: str, objects: Mapping[str, Any]) -> Stored:
    with Path(path).open("rb") as file:
        if file.read(2) != b"PK":
            raise CheckpointError(f"{path} is not a {FORMAT} file, or is truncated to nothing")
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                manifest = _manifest(archive, path, kind)
                return Stored(_decode(manifest["content"], archive, objects), manifest["version"])
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
            raise CheckpointError(f"{path} is truncated or damaged: {error}") from None


def _manifest(archive: Any, path: PathLike, kind: str) -> dict[str, Any]:
    try:
        manifest = json.loads(archive["manifest"].tobytes())
    except (KeyError, ValueError, AttributeError):
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not a {FORMAT} file")
    if manifest["version"] > VERSION:
        raise CheckpointError(
            f"{path} has the newer format version {manifest['version']}; this release reads up to "
            f"{VERSION}. Upgrade {FORMAT}."
        )
    if manifest["kind"] != kind:
        raise CheckpointError(f"{path} holds a saved {manifest['kind']}, not a saved {kind}")
    return manifest


def _encode(value: Any, name: str, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, list):
        return [_encode(item, name, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), name, arrays)}
    if isinstance(value, dict):
        pairs = value.items()
        return {
            "dict": [[_encode(key, name, arrays), _encode(item, str(key), arrays)] for key, item in pairs]
        }
    if isinstance(value, np.ndarray):
        # Keyed by identity, so that an array held in many places is written once.
        key = f"array_{id(value)}"
        arrays[key] = value
        return {"array": key}
    if isinstance(value, np.random.Generator):
        return {"generator": _encode(dict(value.bit_generator.state), name, arrays)}
    if isinstance(value, Storable) and dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return {
            "tag": value._tag,
            "fields": {field: _encode(getattr(value, field), field, arrays) for field in names},
        }
    return {"object": name, "type": type(value).__name__, "fingerprint": fingerprint(value)}


def _decode(node: Any, archive: Any, objects: Mapping[str, Any]) -> Any:
    match node:
        case list():
            return [_decode(item, archive, objects) for item in node]
        case {"tuple": items}:
            return tuple(_decode(items, archive, objects))
        case {"dict": pairs}:
            return dict(_decode(pairs, archive, objects))
        case {"array": key}:
            return archive[key]
        case {"generator": state}:
            generator = np.random.default_rng(0)
            generator.bit_generator.state = _decode(state, archive, objects)
            return generator
        case {"tag": tag, "fields": fields}:
            return _tagged(tag)(**{key: _decode(item, archive, objects) for key, item in fields.items()})
        case {"class": path, "fields": fields}:
            fields = {key: _decode(item, archive, objects) for key, item in fields.items()}
            return version_1.rebuild(path, fields) if version_1.is_ours(path) else _tagged(path)(**fields)
        case {"object": name, "type": type_name, "fingerprint": expected}:
            if name not in objects:
                raise CheckpointError(f"this file was saved with your own {type_name}; pass it as {name}=")
            if fingerprint(objects[name]) != expected:
                raise CheckpointError(f"{name}= is not the {type_name} that this file was saved with")
            return objects[name]
    return node


def _tagged(tag: str) -> "type[Storable]":
    """The class with this tag. A file never makes us import code other than our own."""
    if ":" not in tag:
        modules = _own_modules()
        while tag not in Storable._by_tag and (module := next(modules, None)):
            importlib.import_module(module)
    elif tag.startswith(("mf_envs.", "mf_agents.")):
        importlib.import_module(tag.partition(":")[0])
    if tag not in Storable._by_tag:
        module = tag.partition(":")[0] if ":" in tag else "the module that defines it"
        raise CheckpointError(f"this file holds a {tag}; import {module} before loading it")
    return Storable._by_tag[tag]


def _own_modules() -> Iterator[str]:
    for package in _PACKAGES:
        folders = importlib.import_module(package).__path__
        yield from (module.name for module in pkgutil.walk_packages(folders, f"{package}."))
