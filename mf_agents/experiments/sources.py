"""The source code behind a run, found without importing it.

Its digest is part of a run's key, so edited code never reuses old results, and its text lets a
cluster run the user's modules without a shared file system.
"""

import ast
import functools
import importlib.util
import site
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mf_agents
import mf_envs
from mf_agents.experiments.runs import digest

LIBRARY = (mf_agents, mf_envs)


@functools.cache
def library_digest() -> str:
    files = [file for package in LIBRARY for file in Path(package.__path__[0]).rglob("*.py")]
    return digest(sorted(_text(file) for file in files))


def references(data: Any) -> Iterator[str]:
    """Every "module:name" that some settings hold as {object = "module:name"}."""
    match data:
        case {"object": str(reference)} if len(data) == 1:
            yield reference
        case dict():
            yield from references(list(data.values()))
        case list():
            for value in data:
                yield from references(value)


class Sources:
    """Looks for the user's modules in `folders`, and then wherever Python would.

    `files` gathers, by relative path, the text of those that are not installed packages.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = [folder.resolve() for folder in folders]
        self.files: dict[str, str] = {}
        self._digests: dict[str, str] = {}

    def code(self, named: Iterable[str]) -> str:
        """A digest of the library, of the modules of these "module:name", and of their own imports."""
        modules = {name.partition(":")[0] for name in named if ":" in name}
        own = sorted(name for name in modules if not _in_library(name))
        for module in own:
            if module not in self._digests:
                self._digests[module] = digest(self._gather(module))
        return digest([library_digest(), *(self._digests[module] for module in own)])[:8]

    def _gather(self, module: str) -> dict[str, str]:
        root = self._root(module)
        installed = any(root == Path(folder).resolve() for folder in site.getsitepackages())
        texts: dict[str, str] = {}
        waiting = [module]
        while waiting:
            name = waiting.pop()
            # Beside an installed package lie all the others, which are not the user's.
            if not name or _in_library(name) or (installed and _top(name) != _top(module)):
                continue
            waiting.append(name.rpartition(".")[0])
            file = _file_of(root, name)
            if file is not None and (path := file.relative_to(root).as_posix()) not in texts:
                texts[path] = _text(file)
                package = name if file.name == "__init__.py" else name.rpartition(".")[0]
                waiting.extend(_imports(texts[path], file, package))
        if not installed:
            self.files |= texts
        return texts

    def _root(self, module: str) -> Path:
        if module == "__main__":
            raise ValueError(
                "workers cannot import __main__: name the module by its file, as in my_file:Name"
            )
        if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
            raise ValueError(f"{module!r} is not a module name: for my_file.py, write my_file:Name")
        for folder in self.folders:
            if _file_of(folder, module):
                return folder
        spec = importlib.util.find_spec(_top(module))
        places = [] if spec is None else list(spec.submodule_search_locations or [spec.origin or ""])
        if not places:
            searched = ", ".join(map(str, dict.fromkeys(self.folders)))
            raise ValueError(f"there is no module {module!r} in {searched} or among the installed packages")
        return Path(places[0]).parent.resolve()


def _top(module: str) -> str:
    return module.partition(".")[0]


def _in_library(module: str) -> bool:
    return any(_top(module) == package.__name__ for package in LIBRARY)


def _file_of(root: Path, module: str) -> Path | None:
    stem = root.joinpath(*module.split("."))
    return next((file for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.is_file()), None)


def _text(file: Path) -> str:
    return importlib.util.decode_source(file.read_bytes())


def _imports(text: str, file: Path, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(text, file)
    except SyntaxError as error:
        raise ValueError(f"{file}, line {error.lineno}: {error.msg}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")
            base = [*parents[: len(parents) + 1 - node.level]] if node.level else []
            # Each name may be a submodule; if it is not, its parent is visited all the same.
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
