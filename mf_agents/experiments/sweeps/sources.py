"""A snapshot of the user's modules, taken as a sweep begins. Workers import from it, not from the disk.

So an edit cannot reach a sweep that is under way, and a cluster needs no shared file system. Pickling by
value would not do: cloudpickle leaves out a module that is imported inside a function, reads a function
under `functools.cache` from the disk again, and fails on a module that holds a lock.
"""

import ast
import functools
import importlib
import importlib.abc
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from mf_agents.experiments.sweeps.digests import (
    LIBRARY,
    ROOT,
    code_digest,
    digest,
    file_digest,
    package_digest,
)
from mf_agents.experiments.sweeps.runs import CHANGED, Inputs, Run


class Source(NamedTuple):
    file: str
    content: bytes
    folders: list[str] | None  # where its submodules lie, if it is a package


@dataclass(frozen=True)
class Snapshot:
    """The user's modules that a run can import, the folders to search for others, and their digest."""

    modules: dict[str, Source]
    folders: tuple[str, ...]
    digest: str


def take_snapshot(references: tuple[str, ...], folders: tuple[str, ...]) -> Snapshot:
    """Of the modules of these "module:name", and of what they import. Nothing is executed.

    Modules are looked for in `folders`, and then wherever Python would. Installed packages are left out,
    but one that a reference names counts in the digest.
    """
    importlib.invalidate_caches()
    modules: dict[str, Source] = {}
    digests: dict[str, str] = {}
    waiting = [reference.partition(":")[0] for reference in references]
    for name in waiting:
        package = _named_package(name, folders)
        if is_installed(package) and name.partition(".")[0] not in (*LIBRARY, *sys.stdlib_module_names):
            digests[name] = package_digest(package)
    seen = {""}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        spec = None if name.partition(".")[0] in LIBRARY else _find(name, folders)
        if spec is None or not (place := _place(spec)).exists() or is_installed(place):
            continue
        if spec.origin is not None and place.suffix != ".py":
            digests[name] = package_digest(place)  # a compiled extension
            continue
        content = b"" if spec.origin is None else place.read_bytes()
        inner = spec.submodule_search_locations
        modules[name] = Source(str(place), content, None if inner is None else list(inner))
        digests[name] = code_digest(content, place)
        waiting.extend(_imports(content, name.rpartition(".")[0] if inner is None else name))
    return Snapshot(modules, folders, digest(digests))


def is_installed(path: Path) -> bool:
    """Whether a file belongs to Python, to an installed package or to this library, not to the user."""
    return str(path.resolve() / "_").startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    # Cluster module systems put whole installations on PYTHONPATH.
    folders = [Path(entry) for entry in sys.path if entry and any(Path(entry).glob("*.dist-info"))]
    folders = [folder for folder in folders if not Path.cwd().is_relative_to(folder)]
    folders += map(Path, [*site.getsitepackages(), sysconfig.get_path("stdlib")])
    folders += [ROOT / package for package in LIBRARY]
    return tuple(str(folder.resolve() / "_")[:-1] for folder in folders)


def _named_package(name: str, folders: Sequence[str]) -> Path:
    """The folder or the file of the top-level package of a module that the sweep names."""
    if name == "__main__":
        raise ValueError("workers cannot import __main__: name the module by its file, as in my_file:Name")
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise ValueError(f"{name!r} is not a module name: for my_file.py, write my_file:Name")
    spec = _find(name.partition(".")[0], folders)
    if spec is None:
        raise ValueError(
            f"there is no module {name!r} in {', '.join(folders)} or among the installed packages"
        )
    return Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]))).resolve()


def _find(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    parent, _, last = name.rpartition(".")
    if parent:
        package = _find(parent, folders)
        inner = package and package.submodule_search_locations
        return PathFinder.find_spec(last, list(inner)) if inner else None
    spec = PathFinder.find_spec(name, [*folders, *sys.path])
    if spec is None or spec.origin is None:
        # Packages that are installed as editable have finders of their own.
        others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not PathFinder)
        return next((other for other in others if other is not None and other.has_location), spec)
    return spec


def _place(spec: ModuleSpec) -> Path:
    """A module's file, or the folder of a package that has no __init__.py."""
    return Path(spec.origin or next(iter(spec.submodule_search_locations or ())))


def _imports(content: bytes, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(content)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")
            base = parents[: len(parents) + 1 - node.level] if node.level else []
            # Each name may be a submodule; if it is not, its parent is visited all the same.
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


# Inside a worker: give a run its snapshot of the user's modules, and note every other file that it reads.
#
# Runs that name the same code share its imported modules, which others never see. So what a module read as it
# was imported counts for all of its runs, and for no others.

FILE = "the file "
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/usr/share/", "/usr/lib/")
# Numba's kernels and Matplotlib's fonts. They differ between machines, and no result depends on them.
_CACHES = ("*.nbi", "*.nbc", "fontlist-v*.json")


@dataclass(eq=False)
class _Scope(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Imports modules from a snapshot, and keeps the account of the files that their runs open."""

    snapshot: Snapshot
    modules: dict[str, ModuleType] = field(default_factory=dict)
    inputs: Inputs = field(default_factory=dict)
    written: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._sources = {source.file: source.content for source in self.snapshot.modules.values()}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if (source := self.snapshot.modules.get(name)) is None:
            return None
        return importlib.util.spec_from_file_location(
            name, source.file, loader=self, submodule_search_locations=source.folders
        )

    def get_filename(self, name: str) -> str:
        return self.snapshot.modules[name].file

    def get_data(self, path: str) -> bytes:
        return self._sources[path]

    def opened(self, path: Path, writing: bool) -> None:
        name = FILE + str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
        if writing:
            # A log or a cache of the run's own is no input.
            self.written.add(name)
            self.inputs.pop(name, None)
        elif name not in self.written and str(path) not in self._sources and path.is_file():
            present = file_input(name)
            if self.inputs.setdefault(name, present) != present:
                self.inputs[name] = CHANGED


_scopes: dict[tuple[str, ...], _Scope] = {}
_active: _Scope | None = None


@contextmanager
def isolated(run: Run, snapshot: Snapshot) -> Iterator[Inputs]:
    """Gives the digests of the files that are read, which fill up while the block runs."""
    global _active
    if not _scopes:
        sys.addaudithook(_audit)
        sys.path[:0] = snapshot.folders
    scope = _scopes.setdefault((run.env, *run.references), _Scope(snapshot))
    before = set(sys.modules)
    sys.modules.update(scope.modules)
    sys.meta_path.insert(0, scope)
    _active = scope
    try:
        yield scope.inputs
    finally:
        _active = None
        sys.meta_path.remove(scope)
        added = [name for name in sys.modules.keys() - before if _is_users(name, scope)]
        scope.modules = {name: sys.modules.pop(name) for name in added}


def file_input(name: str) -> str:
    """The present digest of an input that is a file."""
    file = Path(name.removeprefix(FILE))
    try:
        return code_digest(file.read_bytes(), file) if file.suffix == ".py" else file_digest(file.absolute())
    except (OSError, ValueError):
        return "unreadable"


def _is_users(name: str, scope: _Scope) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None)
    file = Path(spec.origin or "") if isinstance(spec, ModuleSpec) else Path()
    return name in scope.snapshot.modules or (file.suffix == ".py" and not is_installed(file))


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    """Python calls this on every `open`, whichever library asks for it."""
    global _active
    if event != "open" or _active is None:
        return
    file, _, flags = arguments
    if not isinstance(file, (str, bytes, os.PathLike)) or not isinstance(flags, int):
        return
    path = Path(os.fsdecode(file)).absolute()
    if str(path).startswith(_SYSTEM_FOLDERS) or is_installed(path) or any(map(path.match, _CACHES)):
        return
    writing = bool(flags & (os.O_WRONLY | os.O_CREAT))
    if path.parent.name == "__pycache__" and path.suffix == ".pyc" and not writing:
        # Python then reads the source, however the module is loaded, so that it counts as an input.
        # With cached bytecode it would also miss an edit made within a second of the last one.
        raise FileNotFoundError(path)
    if path.parent.suffix != ".egg-info":
        scope, _active = _active, None  # taking a digest opens the file too
        try:
            scope.opened(path, writing)
        finally:
            _active = scope
