"""Validation shared by models, policies and environments. Errors name the cause."""

import difflib
import inspect
import io
import math
import pickle
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NoReturn, Self, TypeVar

import cloudpickle
import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# A sum this close to 1, or a probability this far below 0, differs by rounding alone, float32 included.
SUM_TOLERANCE = 2e-6
# Closer than this, a distribution is kept bit for bit.
EXACT_SUM = 1e-13
# No single array of a model may hold more numbers than this (2 GiB of float64).
MAX_ENTRIES = 2**28
# An imaginary part below this share of the largest real one is rounding, as a Fourier transform leaves.
IMAGINARY_TOLERANCE = 1e-9
NOT_FINITE = "NaN or infinity (or a masked entry)"
INTEGERS = (int, np.integer)
_Scalar = TypeVar("_Scalar", bound=np.generic)


def whole_number(name: str, number: object, minimum: int = 1) -> int:
    if isinstance(number, bool) or not isinstance(number, INTEGERS) or int(number) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {number!r}")
    return int(number)


def count(name: str, number: object) -> int:
    """A number of episodes or the like, which may be written as 1e5."""
    return whole_number(name, int(number) if isinstance(number, float) and number.is_integer() else number, 0)


def real_number(name: str, number: object, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite number in the closed range [low, high]."""
    if isinstance(number, bool) or not isinstance(number, Real) or not math.isfinite(number):
        raise ValueError(f"{name} must be a finite number, got {number!r}")
    if not low <= float(number) <= high:
        raise ValueError(f"{name} must lie between {low} and {high}, got {number!r}")
    return float(number)


def positive(name: str, number: float) -> float:
    if real_number(name, number) <= 0:
        raise ValueError(f"{name} must be positive, got {number!r}")
    return float(number)


def one_of(name: str, choice: object, options: Iterable[str]) -> str:
    options = list(options)
    if choice not in options:
        nearest = difflib.get_close_matches(str(choice), options, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(
            f"unknown {name} {choice!r}.{hint} Choose from: {', '.join(options) or '(there are none)'}"
        )
    return str(choice)


def refuse_oversize(what: str, *sizes: int, remedy: str = "", limit: int = MAX_ENTRIES) -> None:
    """Refuse an array of these sizes before anything is allocated."""
    entries = math.prod(int(size) for size in sizes)
    if entries > limit:
        raise ValueError(f"{what} would hold {entries:,} numbers; the limit is {limit:,}. {remedy}".strip())


def floats(name: str, values: object) -> Floats:
    """The values as float64, without a copy where they are that already.

    Masked entries become NaN, so they are refused wherever they are read.
    """
    if type(values) is np.ndarray and values.dtype == np.float64:
        return values
    try:
        if _has_mask(values):
            values = np.ma.filled(np.ma.array(values) * 1.0, np.nan)
        array = np.asarray(values)
        return (_real_part(array) if array.dtype.kind == "c" else array).astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None


def finite(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
    """A private, C-ordered float64 copy with no NaN or infinity."""
    array = np.array(floats(name, values), order="C")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but has {NOT_FINITE} at {_first(~np.isfinite(array))}")
    return array


def by_axis(names: str, *given: ArrayLike) -> tuple[NDArray[Any], ...]:
    """Arguments that are numbers or have an entry for each of d axes, all as (d,)."""
    if max(map(np.ndim, given)) > 1 or len(lengths := {*map(np.size, given)} - {1}) > 1 or 0 in lengths:
        raise ValueError(f"{names} must be numbers, or vectors of one length")
    return np.broadcast_arrays(*map(np.atleast_1d, given))


def distributions(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> Floats:
    """A private copy whose last axis holds probability distributions, with rounding divided out."""
    array = finite(name, values, shape)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(f"{name} must hold probabilities along its last axis, got shape {array.shape}")
    if array.size == 0:
        return array
    if array.min() < 0 and zero_rounded_negatives(array).min() < 0:
        where = _first(array < 0)
        raise ValueError(f"{name} has the negative probability {array[where]:.6g} at {where}")
    sums = array.sum(axis=-1)
    errors = np.abs(sums - 1)
    worst = errors.max()
    if worst > SUM_TOLERANCE:
        where = _first(errors > SUM_TOLERANCE)
        row = f"row {where}" if where else "it"
        raise ValueError(f"{name} must sum to 1, but {row} sums to {sums[where]:.9g}")
    if worst > EXACT_SUM:
        array /= sums[..., None]
    return array


def zero_rounded_negatives(probabilities: Floats) -> Floats:
    """Set to zero, in place, the probabilities that only rounding has made negative."""
    probabilities[(probabilities < 0) & (probabilities >= -SUM_TOLERANCE)] = 0
    return probabilities


def indices(name: str, values: ArrayLike, size: int) -> Ints:
    """Integers in 0 … size-1. NumPy alone would let -1 through."""
    array = np.asarray(values)
    if array is not values and np.ma.is_masked(values):
        raise ValueError(f"{name} must be an integer from 0 to {size - 1}, got a masked entry")
    if array.dtype.kind not in "iu" and array.size:
        raise ValueError(f"{name} must be an integer from 0 to {size - 1}, got dtype {array.dtype}")
    array = array.astype(np.int64, copy=False)
    # Viewed as unsigned, negative numbers are huge, so one pass checks both ends.
    if array.size and largest(array.view(np.uint64)) >= size:
        wrong = array[(array < 0) | (array >= size)].flat[0]
        raise ValueError(f"{name} {wrong} is out of range: it must be from 0 to {size - 1}")
    return array


def index(name: str, number: object, size: int) -> int:
    """One integer in 0 … size-1, quickly: this runs on every step of an environment."""
    if isinstance(number, INTEGERS) and 0 <= (whole := int(number)) < size:
        return whole
    array = indices(name, np.asarray(number), size)
    if array.size != 1:
        raise ValueError(f"{name} must be one integer, got shape {array.shape}")
    return int(array.item())


def largest(array: NDArray[_Scalar]) -> float:
    """`array.max()`, at a quarter of its cost for the small arrays of an env's step."""
    return float(array.item(array.argmax()))


def read_only(array: NDArray[_Scalar]) -> NDArray[_Scalar]:
    array.flags.writeable = False
    return array


def reset_options(options: Iterable[str] | None, *known: str) -> None:
    """Refuse an option of an env's `reset` that would have no effect."""
    for name in options or ():
        if name not in known:
            # Gymnasium's vector API and PettingZoo's checkers send these two. They are no use to a user.
            one_of("reset option", name, [each for each in known if each not in ("reset_mask", "options")])


def _has_mask(values: object) -> bool:
    parts = values if isinstance(values, list | tuple) else [values]
    return np.ma.MaskedArray in map(type, parts)


def _real_part(array: NDArray[np.complex128]) -> Floats:
    scale = np.abs(array.real).max(where=np.isfinite(array.real), initial=0)
    if (is_complex := np.abs(array.imag) > IMAGINARY_TOLERANCE * scale).any():
        where = _first(is_complex)
        raise ValueError(f"they must be real, but it has the complex number {array[where]:.6g} at {where}")
    return array.real


def _first(mask: Mask) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def require_takes_shock(name: str, function: Callable[..., object], *others: str) -> None:
    """Refuse a function that has no argument for the shock after these others."""
    expected = f"with shocks=, {name} must take the latest shock last: ({', '.join(others)}, z)"
    try:
        signature = inspect.signature(function)
    except ValueError:
        return  # A compiled function may have no signature.
    try:
        *_, receiver = signature.bind(*others, "z").arguments
    except TypeError:
        raise TypeError(expected) from None
    default = signature.parameters[receiver].default
    # A function that also serves a game without shocks gives the shock a default such as 0 or None.
    means_no_shock = default is None or (isinstance(default, int) and default == 0)
    if default is not inspect.Parameter.empty and not means_no_shock and receiver not in ("z", "shock"):
        raise TypeError(
            f"{expected}. The shock would replace the default of its argument {receiver!r}: put z "
            f"before it or, if {receiver!r} is the shock, remove its default"
        )


# The base of models and model classes, which are mathematics and never change.


class Immutable:
    """Attributes are set once. Copies are the object itself, and lambdas survive pickling."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            self._refuse(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse(name)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # Gymnasium deep-copies an env's keyword arguments whenever its spec is read.
        return self

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        _ModelPickler(file := io.BytesIO()).dump(self)
        return pickle.loads, (file.getvalue(),)

    def _with(self, **changes: object) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    __copy__ = _with

    def _refuse(self, name: str) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable; build a new one to change {name!r}")


class _ModelPickler(cloudpickle.Pickler):
    """Keeps all within a model in one stream, since its functions may be methods of what holds the model."""

    def reducer_override(self, thing: object) -> object:
        if isinstance(thing, Immutable):
            return object.__new__, (type(thing),), vars(thing)
        return super().reducer_override(thing)
