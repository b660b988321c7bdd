"""An agent's CPU time, without that of scoring it or of compiling kernels."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event


class Clock(event.Listener):
    """Runs from its creation. Whichever run first needs a kernel would otherwise pay for all the others."""

    def __init__(self) -> None:
        self.paused_seconds = 0.0
        self._started = self._paused_at = time.process_time()
        self._pauses = 0  # they nest

    @property
    def seconds(self) -> float:
        return time.process_time() - self._started - self.paused_seconds

    @contextmanager
    def sparing_compilation(self) -> Iterator[None]:
        with event.install_listener("numba:compiler_lock", self):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.on_start(None)
        try:
            yield
        finally:
            self.on_end(None)

    def on_start(self, cause: object) -> None:
        if not self._pauses:
            self._paused_at = time.process_time()
        self._pauses += 1

    def on_end(self, cause: object) -> None:
        self._pauses -= 1
        if not self._pauses:
            self.paused_seconds += time.process_time() - self._paused_at
