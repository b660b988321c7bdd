"""Running a sweep: skip what the folder already holds, check the rest, run it, and report."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from mf_agents.experiments import folder
from mf_agents.experiments.cluster_pool import ClusterPool
from mf_agents.experiments.folder import Results, read_results
from mf_agents.experiments.local_pool import LocalPool, usable_cores
from mf_agents.experiments.reports import write_records, write_report
from mf_agents.experiments.runs import Record, Run
from mf_agents.experiments.sweeps import Sweep, load_sweep
from mf_envs import checks
from mf_envs.storage import PathLike

Pool = LocalPool | ClusterPool


def run_sweep(
    sweep: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress_bar: bool = False,
) -> Results:
    """Do the runs that `out` does not hold yet, and write its report.

    Args:
        sweep: A TOML file, or a dict of the same shape.
        out: The results folder.
        workers: The number of local processes; by default one for each core.
        scheduler: The address of a Dask scheduler, to run on its workers instead.

    Returns:
        The records of this sweep. A run that fails raises nothing here: look at `failures`.
    """
    if workers is not None and scheduler is not None:
        raise ValueError("workers counts local processes, so it does not go with a scheduler")
    workers = usable_cores() if workers is None else checks.whole_number("workers", workers)
    plan, path = load_sweep(sweep), Path(out)
    folder.check_destination(path)
    pending = _unfinished(plan.runs, path)
    pool: Pool
    if scheduler is not None and pending:
        pool = ClusterPool(scheduler, plan.sources)
    else:
        pool = LocalPool(max(1, min(workers, len(pending))), plan.sources)
    with closing(pool):
        known = _check(pool, plan, pending)
        with folder.locked(path):
            folder.begin_sweep(path, plan.labels)
            # Another command may have done some of them while this one waited for the folder.
            pending = _unfinished(pending, path)
            try:
                with _progress(len(plan.runs), len(pending), progress_bar) as show:
                    for run, answer in pool.map("execute", pending, show):
                        folder.write_record(path, Record(run, **known[run.series] | answer))
                        show(run, None)
            finally:
                pool.close()
                results = read_results(path)
                write_records(results)
            write_report(results)
    keys = {run.key for run in plan.runs}
    return results.only([record for record in results.records if record.run.key in keys])


def compare(
    env: str | Mapping[str, Any],
    agents: Sequence[str | Mapping[str, Any]],
    out: PathLike,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress_bar: bool = False,
    **keys: Any,
) -> Results:
    """A sweep on one env. `keys` are a sweep's own: episodes, seeds, instances, points and so on."""
    sweep = {"envs": [env], "agents": agents} | keys
    return run_sweep(sweep, out, workers=workers, scheduler=scheduler, progress_bar=progress_bar)


def _unfinished(runs: list[Run], path: Path) -> list[Run]:
    """Seed by seed, so that a sweep that is cut short has some runs of every series."""
    held = read_results(path).records if runs and (path / folder.MANIFEST).exists() else []
    finished = {record.run.key for record in held if not record.failed}
    return sorted((run for run in runs if run.key not in finished), key=lambda run: run.seed)


def _check(pool: Pool, plan: Sweep, pending: list[Run]) -> dict[str, dict[str, Any]]:
    """Build one run of each series, and return what its record says even if the run then fails."""
    samples = list({run.series: run for run in pending}.values())
    # With a check for every worker, they all do their slow imports at the same time.
    jobs = list(itertools.islice(itertools.cycle(samples), max(len(samples), pool.size)))
    known, refusals = {}, {}
    for run, answer in pool.map("check", jobs):
        if "refusal" in answer:
            refusals[run.series] = answer["refusal"]
        known[run.series] = {"goal": answer.get("goal", run.goal or "nash"), "given": answer.get("given", "")}
    if refusals:
        # An env's fault shows in every series on it, but is told once.
        faults: dict[str, str] = {}
        for series, labels in plan.labels.items():
            if series in refusals:
                faults.setdefault(refusals[series], f"{labels.agent} on {labels.env}: {refusals[series]}")
        raise ValueError("\n".join(faults.values()))
    return known


@contextmanager
def _progress(total: int, pending: int, visible: bool) -> Iterator[Callable[[Run, float | None], None]]:
    """A function that is told the share of a run that is done, or None once its record is written."""
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    shares: dict[str, float] = {}
    done = total - pending
    bar = Progress(*columns, console=console, disable=not visible, redirect_stdout=False)
    task = bar.add_task(f"{done} of {total} runs", total=total, completed=done)

    def show(run: Run, share: float | None) -> None:
        nonlocal done
        if share is None:
            shares.pop(run.key, None)
            done += 1
        else:
            shares[run.key] = min(share, 0.99)
        bar.update(task, completed=done + sum(list(shares.values())), description=f"{done} of {total} runs")

    if visible and done:
        console.print(f"{done} of {total} runs are already in the folder.", highlight=False)
    with bar:
        yield show
