"""Timing and reporting that all benchmarks share."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def cpu_seconds(work: Callable[[], Any], at_least: float = 0.2) -> float:
    """CPU time per call: the best of three timed rounds, after one call to warm up."""
    started = time.process_time()
    work()
    repeats = max(1, min(1000, int(at_least / 3 / max(time.process_time() - started, 1e-6))))
    best = float("inf")
    for _ in range(3):
        calls, started = 0, time.process_time()
        while (elapsed := time.process_time() - started) < at_least / 3:
            for _ in range(repeats):
                work()
            calls += repeats
        best = min(best, elapsed / calls)
    return best


def process_seconds(command: Sequence[str], repeats: int = 5, **options: Any) -> float:
    """The least CPU time that a command takes as a new process."""

    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    times = []
    for _ in range(repeats):
        before = spent()
        subprocess.run(command, check=True, capture_output=True, **options)
        times.append(spent() - before)
    return min(times)


def run_parts(*parts: Callable[[], None]) -> None:
    """Run the parts that the command line names, or else all."""
    by_name = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or by_name:
        by_name[name]()


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table."""
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(Text(f"{cell:.3g}" if isinstance(cell, float) else str(cell)) for cell in row))
    console = Console(width=200)
    console.print(Text(title))
    console.print(table)
