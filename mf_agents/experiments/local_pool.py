"""Workers on this machine."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from mf_agents.experiments.runs import Run
from mf_agents.experiments.sources import Sources
from mf_agents.experiments.worker import Worker


def usable_cores() -> int:
    """The cores that this process may run on, which under a batch system are not all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalPool:
    """Each of `size` threads waits on a worker process, and replaces it if it dies."""

    def __init__(self, size: int, sources: Sources) -> None:
        self.size = size
        self._folders = [str(folder) for folder in sources.folders]
        self._threads = ThreadPoolExecutor(size)
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._workers: set[Worker] = set()
        self._lock = threading.Lock()
        self._closed = False

    def map(
        self, task: str, runs: Sequence[Run], progress: Callable[[Run, float], None] | None = None
    ) -> Iterator[tuple[Run, dict[str, Any]]]:
        """Each run with its answer, as they finish."""
        futures = {self._threads.submit(self._call, task, run, progress): run for run in runs}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers):
            worker.stop()

    def _call(self, task: str, run: Run, progress: Callable[[Run, float], None] | None) -> dict[str, Any]:
        with self._lock:
            if self._closed:
                raise RuntimeError("the pool is closed")
            worker = None if self._idle.empty() else self._idle.get()
            if worker is None or not worker.alive:
                worker = Worker(self._folders)
                self._workers.add(worker)
        answer = worker.call(task, run, progress)
        self._idle.put(worker)
        return answer
