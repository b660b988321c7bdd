"""Workers on a Dask cluster. Runs, records and the user's modules travel as messages, never as files."""

import importlib.util
import logging
import multiprocessing
import pickle
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress

from mf_agents.experiments.sweeps.digests import library_bytes
from mf_agents.experiments.sweeps.jobs import Answer, Failure, Job
from mf_agents.experiments.sweeps.local_pool import LocalPool

CONNECT_SECONDS = 10
REMEDY = "install the same version of mean-field-rl on the scheduler and on every worker"


class ClusterPool:
    size = 1  # the workers that are sure to be there

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise ValueError('a scheduler needs Dask: pip install "mean-field-rl[dask]"') from None
        try:
            self._client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except OSError as error:
            raise ConnectionError(f"no Dask scheduler answers at {address}: {error}") from None
        self._command = uuid.uuid4().hex
        found = self._client.run(importlib.util.find_spec, "mf_agents")
        found[address] = self._client.run_on_scheduler(importlib.util.find_spec, "mf_agents")
        if lacking := [place for place, spec in found.items() if spec is None]:
            self._client.close()
            role = "scheduler" if lacking[0] == address else "worker"
            raise ValueError(f"the Dask {role} at {lacking[0]} does not have mean-field-rl: {REMEDY}")
        if not self._client.nthreads():
            print(f"Waiting for workers to join {address}", file=sys.stderr)

    def map(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Answer]]:
        """Each job with its answer, as they finish. The scheduler repeats those of a lost worker."""
        from distributed import KilledWorker, as_completed

        parcels = [pickle.dumps((_work, self._command, library_bytes(), job)) for job in jobs]
        futures = dict(zip(self._client.map(_opener(), parcels, pure=False), jobs, strict=True))
        for future in as_completed(list(futures), loop=self._client.loop):
            try:
                answer = pickle.loads(future.result())
            except KilledWorker as error:
                answer = Failure(f"every Dask worker that took this run was lost: {error}")
            except ImportError as error:
                raise ValueError(f"a Dask worker cannot take these runs ({error}): {REMEDY}") from None
            except CancelledError:
                raise ConnectionError("the Dask scheduler was lost; run the command again to go on") from None
            yield futures.pop(future), answer
            future.release()

    def close(self) -> None:
        from distributed.utils import silence_logging_cmgr

        # Dask cannot interrupt a task, but the task's child process can be stopped.
        with suppress(OSError, RuntimeError, TimeoutError):
            if self._client.status == "running":
                parcel = pickle.dumps((_stop, self._command))
                self._client.run(_opener(), parcel, on_error="ignore", callback_timeout=3)
        # If the scheduler is lost, Dask logs a traceback for the reconnection that this ends.
        with silence_logging_cmgr(logging.CRITICAL):
            self._client.close()


def _opener() -> Callable[[bytes], bytes]:
    """A function that cloudpickle sends by value, since it is local.

    A worker that joins without this library, or with another version, then raises in the task. It would die
    of a task that it could not unpickle.
    """

    def mfrl(parcel: bytes) -> bytes:
        try:
            function, *arguments = pickle.loads(parcel)
        except AttributeError as error:
            raise ImportError(error) from None
        return pickle.dumps(function(*arguments))

    return mfrl


# The rest runs on the Dask workers. Each of their threads keeps one child process for the present command.

_children: dict[int, tuple[str, LocalPool]] = {}
_stopped: set[str] = set()
_lock = threading.Lock()


def _work(command: str, library: str, job: Job) -> Answer:
    if library != library_bytes():
        raise ImportError("it has another version of mean-field-rl")
    multiprocessing.current_process().daemon = False  # or it may have no children; ours end when it does
    thread = threading.get_ident()
    with _lock:
        if command in _stopped:
            return Failure("the command has ended")
        if thread in _children and _children[thread][0] != command:
            _children.pop(thread)[1].close()
        if thread not in _children:
            _children[thread] = command, LocalPool(1)
        answers = _children[thread][1].map([job])
    return next(answers)[1]


def _stop(command: str) -> None:
    with _lock:
        _stopped.add(command)
        for thread in [thread for thread, (owner, _) in _children.items() if owner == command]:
            _children.pop(thread)[1].close()
