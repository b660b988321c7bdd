"""Short digests that tell whether two objects are the same problem, function or network."""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np


@runtime_checkable
class _Fingerprinted(Protocol):
    def fingerprint(self) -> str: ...


@runtime_checkable
class _TorchModule(Protocol):
    def state_dict(self) -> dict[str, Any]: ...


def fingerprint(*things: object) -> str:
    """A digest that is equal across processes and machines.

    An object may define `fingerprint()`. Arrays count to float32 precision, so that the last bits
    of another machine's arithmetic do not matter. A function counts by its name, the names and
    constants that it uses, and what it closes over. A torch module counts by its architecture.
    """
    digest = hashlib.sha256()
    for part in _parts(things, ()):
        digest.update(part if isinstance(part, bytes) else part.encode())
        digest.update(b"\0")
    return digest.hexdigest()[:32]


def _parts(thing: object, parents: tuple[int, ...]) -> Iterator[str | bytes]:
    if id(thing) in parents:
        return
    if isinstance(thing, np.generic):
        thing = thing.item()
    if thing is None or isinstance(thing, (bool, int, float, complex, str, bytes)):
        yield repr(thing)
    elif isinstance(thing, np.ndarray):
        yield str(thing.shape)
        mantissas, exponents = np.frexp(thing.astype(np.float64) + 0.0)
        yield np.ldexp(mantissas.astype(np.float32).astype(np.float64), exponents).tobytes()
    elif isinstance(thing, (type, types.ModuleType, types.BuiltinFunctionType, np.ufunc)):
        yield thing.__name__
    elif isinstance(thing, _Fingerprinted):
        yield thing.fingerprint()
    else:
        for member in _members(thing):
            yield from _parts(member, (*parents, id(thing)))


def _members(thing: object) -> list[object]:
    if isinstance(thing, (list, tuple)):
        return [len(thing), *thing]
    if isinstance(thing, (set, frozenset)):
        return sorted(thing, key=repr)
    if isinstance(thing, Mapping):
        return [(key, thing[key]) for key in sorted(thing, key=repr)]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, types.FunctionType):
        closure = [cell.cell_contents for cell in thing.__closure__ or ()]
        return [thing.__name__, thing.__code__, thing.__defaults__, closure]
    if isinstance(thing, types.CodeType):
        return [sorted(thing.co_names), thing.co_consts]
    if isinstance(thing, _TorchModule):
        return [repr(thing), {name: tuple(tensor.shape) for name, tensor in thing.state_dict().items()}]
    if dataclasses.is_dataclass(thing):
        return [type(thing), *(getattr(thing, field.name) for field in dataclasses.fields(thing))]
    return [type(thing), getattr(thing, "__dict__", None)]
