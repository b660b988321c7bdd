"""Workers on a Dask cluster. Runs, records and the user's modules travel as messages, never as files."""

import logging
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mf_agents.experiments.runs import Run
from mf_agents.experiments.sources import Sources, library_digest
from mf_agents.experiments.worker import Worker, failure

CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Shipment:
    """What a Dask worker needs to know about the command that sent it a run."""

    command: str
    library: str
    files: dict[str, str]


class ClusterPool:
    size = 1  # the workers that are sure to be there

    def __init__(self, address: str, sources: Sources) -> None:
        try:
            import distributed
        except ImportError:
            raise ValueError('a scheduler needs Dask: pip install "mean-field-rl[dask]"') from None
        try:
            self._client: Any = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except OSError as error:
            raise ConnectionError(f"no Dask scheduler answers at {address}: {error}") from None
        self._shipment = Shipment(uuid.uuid4().hex, library_digest(), sources.files)
        if not self._client.nthreads():
            print(f"Waiting for workers to join {address}", file=sys.stderr)

    def map(
        self, task: str, runs: Sequence[Run], progress: object = None
    ) -> Iterator[tuple[Run, dict[str, Any]]]:
        """Each run with its answer, as they finish. The scheduler repeats those of a lost worker.

        A cluster tells no progress within a run.
        """
        from distributed import KilledWorker, as_completed

        futures = {self._client.submit(_Job(task, run, self._shipment), pure=False): run for run in runs}
        for future in as_completed(list(futures), loop=self._client.loop):
            try:
                answer = future.result()
            except KilledWorker as error:
                answer = failure(f"every Dask worker that took this run was lost: {error}")
            except CancelledError:
                raise ConnectionError("the Dask scheduler was lost; run the command again to go on") from None
            yield futures.pop(future), answer
            future.release()

    def close(self) -> None:
        from distributed.utils import silence_logging_cmgr

        # Dask cannot interrupt a task, but the task's child process can be stopped.
        with suppress(OSError, RuntimeError, TimeoutError):
            if self._client.status == "running":
                self._client.run(_stop, self._shipment.command, on_error="ignore", callback_timeout=3)
        # If the scheduler is lost, Dask logs a traceback for the reconnection that this ends.
        with silence_logging_cmgr(logging.CRITICAL):
            self._client.close()


# The rest runs on the Dask workers. Each of their threads keeps one child for the present command.


class _Child:
    def __init__(self, shipment: Shipment) -> None:
        self.command = shipment.command
        self._folder = tempfile.TemporaryDirectory(prefix="mfrl-")
        for name, text in shipment.files.items():
            file = Path(self._folder.name, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
        self.worker = Worker([self._folder.name])

    def stop(self) -> None:
        self.worker.stop()
        self._folder.cleanup()


_children: dict[int, _Child] = {}
_stopped: set[str] = set()
_lock = threading.Lock()


@dataclass(frozen=True)
class _Job:
    """A callable, since Dask would search plain arguments for keys of its own."""

    task: str
    run: Run
    shipment: Shipment

    def __call__(self) -> dict[str, Any]:
        if self.shipment.library != library_digest():
            refusal = "a Dask worker has another version of mean-field-rl; install the same one everywhere"
            return {"refusal": refusal} if self.task == "check" else failure(refusal)
        with _lock:
            if self.shipment.command in _stopped:
                return failure("the command has ended")
            child = _children.get(threading.get_ident())
            if child is None or child.command != self.shipment.command or not child.worker.alive:
                if child is not None:
                    child.stop()
                child = _children[threading.get_ident()] = _Child(self.shipment)
        return child.worker.call(self.task, self.run)


def _stop(command: str) -> None:
    with _lock:
        _stopped.add(command)
        for thread in [thread for thread, child in _children.items() if child.command == command]:
            _children.pop(thread).stop()
