"""A results folder: `folder.json`, and in `runs/` one record for each run, named by the run's key."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mf_agents.experiments.runs import Record, Run
from mf_agents.experiments.sweeps import Labels
from mf_envs.storage import PathLike, atomic_file

FORMAT = "mean-field-rl results"
VERSION = 1
MANIFEST = "folder.json"
REPORT_FILES = ("results.csv", "curves.csv", "table.csv", "table.md", "table.tex", "curves.png", "curves.pdf")


@dataclass(frozen=True)
class Results:
    """All that a folder holds.

    Attributes:
        records: Ordered by series, as the sweeps listed them, then by instance and seed.
        labels: The user's names for each series.
        latest: The series of the last sweep that was started.
    """

    path: Path
    records: list[Record]
    labels: dict[str, Labels]
    latest: list[str]

    @property
    def failures(self) -> list[Record]:
        return [record for record in self.records if record.failed]

    def labels_of(self, run: Run) -> Labels:
        # A record copied in from another folder has no labels here.
        return self.labels.get(run.series) or Labels(run.env, run.agent)

    def show(self) -> None:
        """Print a table for each env and goal."""
        from mf_agents.experiments.reports import show_report

        show_report(self)

    def only(self, records: list[Record]) -> "Results":
        return Results(self.path, records, self.labels, self.latest)


def read_results(folder: PathLike) -> Results:
    path = Path(folder)
    if not (path / MANIFEST).is_file():
        raise ValueError(f"{path} is not a results folder: it has no {MANIFEST}")
    labels, latest = _read_manifest(path)
    order = {series: place for place, series in enumerate(labels)}
    records = [_read_record(file) for file in path.glob("runs/*.json")]
    records.sort(
        key=lambda record: (
            order.get(record.run.series, len(order)),
            record.run.series,
            record.run.instance or 0,
            record.run.seed,
        )
    )
    return Results(path, records, labels, latest)


def check_destination(path: Path) -> None:
    """Refuse a folder in which a sweep would overwrite someone's files, before any work is done."""
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is a file; results need a folder")
    taken = [name for name in ("runs", *REPORT_FILES) if (path / name).exists()]
    if taken and not (path / MANIFEST).exists():
        raise ValueError(f"{path} is not a results folder, but has a {taken[0]}; choose another folder")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One sweep at a time. The system lifts the lock when its process ends, however it ends."""
    from filelock import FileLock, Timeout

    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another command that is writing to {path}", file=sys.stderr, flush=True)
        lock.acquire()
    try:
        for leftover in path.glob("runs/.*.partial"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def begin_sweep(path: Path, labels: dict[str, Labels]) -> None:
    earlier = _read_manifest(path)[0] if (path / MANIFEST).exists() else {}
    _write(path / MANIFEST, {"labels": earlier | labels, "latest": list(labels)})


def record_file(path: Path, run: Run) -> Path:
    return path / "runs" / f"{run.key}.json"


def write_record(path: Path, record: Record) -> None:
    _write(record_file(path, record.run), vars(record) | {"run": record.run.data()})


def write_text(file: Path, text: str) -> None:
    with atomic_file(file) as target:
        target.write(text.encode())


def _write(file: Path, content: dict[str, Any]) -> None:
    write_text(file, json.dumps({"format": FORMAT, "version": VERSION} | content, indent=1))


def _read_manifest(path: Path) -> tuple[dict[str, Labels], list[str]]:
    with _content(path / MANIFEST, "") as content:
        return {series: Labels(*pair) for series, pair in content["labels"].items()}, content["latest"]


def _read_record(file: Path) -> Record:
    with _content(file, " Delete it, and its sweep will do that run again.") as content:
        record = Record(Run(**content.pop("run")), **content)
    if record.run.key != file.stem:
        raise ValueError(f"{file} is an edited or a second copy of a record; remove it from {file.parent}")
    return record


@contextmanager
def _content(file: Path, remedy: str) -> Iterator[dict[str, Any]]:
    try:
        content = json.loads(file.read_bytes())
        if content.pop("format") != FORMAT:
            raise KeyError("format")
        if (version := content.pop("version")) > VERSION:
            raise ValueError(
                f"{file} has the newer format version {version}; this release reads up to {VERSION}. "
                "Upgrade mean-field-rl."
            )
        yield content
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{file} is damaged, or is not a {FORMAT} file.{remedy}") from None
