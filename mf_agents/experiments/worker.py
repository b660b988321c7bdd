"""A child process that does runs, one at a time on one thread, locally or under a Dask worker.

Jobs and answers are lines of JSON on its standard streams. It is a process of its own so that a
crash costs one run, Ctrl-C need not wait for a run, and no two runs share a global generator.
"""

import json
import os
import queue
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from mf_agents.experiments.runs import Run

THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
PROGRESS_INTERVAL = 0.2

# Ctrl-C is the parent's to handle. The user's folders join the path once our own imports are done.
_START = f"""
import json, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = json.loads(sys.argv[1])
from {__name__} import serve
serve(sys.argv[2:])
"""


class Worker:
    """The parent's handle on one such process. The user's modules are looked for in `folders`."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps(sys.path), *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | dict.fromkeys(THREAD_LIMITS, "1") | {"PYTHONHASHSEED": "0"},
            text=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(
        self, task: str, run: Run, progress: Callable[[Run, float], None] | None = None
    ) -> dict[str, Any]:
        """What `execution.check` or `execution.execute` returns for the run, or how it failed."""
        jobs, answers = self._process.stdin, self._process.stdout
        assert jobs is not None and answers is not None
        # Both errors mean that the process has gone: its pipe is broken, or `stop` has closed it.
        with suppress(OSError, ValueError):
            print(json.dumps([task, run.data()]), file=jobs, flush=True)
            for line in answers:
                message = json.loads(line)
                if isinstance(message, dict):
                    return message
                if progress is not None:
                    progress(run, message)
        self.stop()
        code = self._process.returncode
        ending = f"was killed by signal {-code}" if code < 0 else f"ended with the exit status {code}"
        return failure(f"the worker process {ending}")

    def stop(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:
            pass


def failure(message: str, trace: str = "") -> dict[str, Any]:
    return {"status": "failed", "message": message, "traceback": trace}


def serve(folders: list[str]) -> None:
    """The child's main loop."""
    # The standard streams are moved aside, so that whatever an agent prints goes to the terminal.
    incoming, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in incoming:
            jobs.put(line)
        os._exit(0)  # the parent has gone, perhaps by kill -9

    threading.Thread(target=listen, daemon=True).start()
    from mf_agents.experiments import execution

    sys.path[:0] = folders
    last_told = 0.0

    def progress(share: float) -> None:
        nonlocal last_told
        if time.monotonic() - last_told > PROGRESS_INTERVAL:
            last_told = time.monotonic()
            print(share, file=answers)

    while True:
        task, data = json.loads(jobs.get())
        try:
            answer = json.dumps(getattr(execution, task)(Run(**data), progress))
        except (Exception, SystemExit) as error:
            answer = json.dumps(failure(f"{type(error).__name__}: {error}", traceback.format_exc()))
        sys.stdout.flush()
        print(answer, file=answers)
