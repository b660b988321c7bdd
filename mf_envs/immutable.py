"""The base of models and model classes, which are mathematics and never change."""

from typing import NoReturn, Self

import cloudpickle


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

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self.__dict__)

    def __setstate__(self, state: bytes) -> None:
        self.__dict__.update(cloudpickle.loads(state))

    def _refuse(self, name: str) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable; build a new one to change {name!r}")
