"""Noticing that a parameter of a model's functions has changed, without the cost of calling them."""

import dis
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mf_envs.storage.fingerprints import code_objects

# The nearest objects are watched, up to this many.
MOST_OBJECTS = 128
# An array is watched whole if it is small, or while the total stays below the limit. Else a sample of it is.
SMALL, MOST_ENTRIES, SAMPLED_ENTRIES = 512, 8192, 32
# An item of a list or a dict costs as much to compare as this many entries of an array.
ITEM_COST = 32
# Their code reads no parameter of a model.
LIBRARIES = sys.stdlib_module_names | {"gymnasium", "numba", "numpy", "scipy", "torch"}


class Watch:
    """The variables that a model's functions can read: globals, closures, attributes, items and arrays.

    It is only a hint. A variable may change to no effect, and a function may read a file.
    """

    def __init__(self, model: object = None) -> None:
        self._readers: list[Callable[[], object]] = []
        self._room = MOST_ENTRIES
        # Each thing comes with the names in the code that reaches it, by which a module is read.
        queue: deque[tuple[object, set[str]]] = deque([(model, set())])
        seen: dict[int, object] = {}
        while queue and len(self._readers) < MOST_OBJECTS:
            thing, names = queue.popleft()
            if id(thing) not in seen:
                seen[id(thing)] = thing
                if isinstance(thing, types.FunctionType):
                    names = {name for code in code_objects(thing.__code__) for name in code.co_names}
                queue.extend((part, names) for part in self._parts(thing, names))
        # A copy of an env has other variables, so it begins with a watch that reports a change.
        self._values = None if model is None else [read() for read in self._readers]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Watch, ()

    def sees_change(self) -> bool:
        try:
            # Containers compare their items by identity first, so `==` meets only those that were replaced.
            return list(map(operator.call, self._readers)) != self._values
        except Exception:
            return True  # A variable was deleted, or replaced by such a thing as an array.

    def _parts(self, thing: Any, names: set[str]) -> Iterable[object]:
        """Watch what `thing` holds, and return that."""
        has_code = isinstance(thing, types.FunctionType | type)
        module = getattr(thing, "__name__", "") if isinstance(thing, types.ModuleType) else None
        package = str(module or (thing if has_code else type(thing)).__module__).partition(".")[0]
        torch = sys.modules.get("torch")
        if isinstance(thing, np.ndarray):
            step = 1 if self._takes(thing.size) else thing.size // SAMPLED_ENTRIES | 1
            # Flattening an array with gaps would give a copy, which never changes.
            in_one_piece = thing.flags.forc
            self._readers.append(
                thing.ravel("K")[::step].tobytes if in_one_piece else lambda: thing.flat[::step].tobytes()
            )
        elif torch and isinstance(thing, torch.Tensor) and thing.layout == torch.strided:
            step = 1 if self._takes(ITEM_COST * thing.numel()) else thing.numel() // SAMPLED_ENTRIES | 1
            self._readers.append(thing.detach().reshape(-1)[::step].tolist)
        elif isinstance(thing, list | dict):
            return self._items(thing)
        elif isinstance(thing, tuple):
            return thing[:MOST_OBJECTS]
        elif isinstance(thing, partial):
            return thing.func, thing.args, thing.keywords
        elif isinstance(thing, types.MethodType):
            return thing.__func__, thing.__self__
        elif package == "mf_envs":
            # Our own objects never change. They only lead to the user's functions.
            held = (
                _closure(thing) if isinstance(thing, types.FunctionType) else getattr(thing, "__dict__", {})
            )
            return [part for part in held.values() if not _is_private_copy(part)]
        elif package in LIBRARIES and (has_code or module):
            return ()
        elif isinstance(thing, types.FunctionType):
            held = _closure(thing)
            self._readers += [partial(getattr, thing.__closure__[i], "cell_contents") for i in held]  # type: ignore[index]
            named = self._named(thing.__globals__, _global_names(thing.__code__))
            return *held.values(), *named, thing.__defaults__, thing.__kwdefaults__
        elif module:
            return self._named(vars(thing), names)
        elif has_code:
            own = {name for name in vars(thing) if name == "__call__" or not name.startswith("__")}
            return *self._named(vars(thing), own), *thing.__bases__
        elif hasattr(thing, "__dict__"):
            return *self._items(vars(thing)), type(thing)
        elif slots := [name for name in getattr(thing, "__slots__", ()) if hasattr(thing, name)]:
            self._readers.append(partial(operator.attrgetter(*slots), thing))
            return *(getattr(thing, name) for name in slots), type(thing)
        return ()

    def _takes(self, entries: int) -> bool:
        if fits := entries <= max(self._room, SMALL):
            self._room -= entries
        return fits

    def _items(self, container: list[object] | dict[Any, object]) -> Iterable[object]:
        if not self._takes(ITEM_COST * len(container)):
            self._readers.append(container.__len__)
            return ()
        self._readers.append(partial(list if isinstance(container, list) else dict, container))
        return container if isinstance(container, list) else container.values()

    def _named(self, namespace: Mapping[str, object], names: set[str]) -> list[object]:
        if present := sorted(names & namespace.keys()):
            self._readers.append(partial(operator.itemgetter(*present), namespace))
        return [namespace[name] for name in present]


def _is_private_copy(part: object) -> bool:
    """Our own objects hold arrays, containers and graphs only as copies."""
    return isinstance(part, np.ndarray | list | dict | tuple) or type(part).__module__.startswith("networkx")


@lru_cache
def _global_names(code: types.CodeType) -> set[str]:
    steps = [step for inner in code_objects(code) for step in dis.get_instructions(inner)]
    return {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}


def _closure(function: types.FunctionType) -> dict[int, object]:
    """What it closes over, by position. A cell may be empty."""
    filled = {}
    for i, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):
            filled[i] = cell.cell_contents
    return filled
