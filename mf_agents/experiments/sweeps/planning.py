"""Which of a sweep's runs a folder already holds, and under which keys the others go.

A record lists digests of its inputs. A series in the folder is continued only if all of those are as they
were. Otherwise its runs start a new series beside it, so that old and new results are never averaged.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from mf_agents.experiments.sweeps.digests import digest
from mf_agents.experiments.sweeps.files import Sweep
from mf_agents.experiments.sweeps.jobs import Answer, Checked, Failure, Job, Refusal
from mf_agents.experiments.sweeps.runs import CHANGED, Inputs, Labels, Run, RunRecord

# Beyond its time limit, a check may take this long to import libraries and compile kernels.
CHECK_GRACE_SECONDS = 20


class Pool(Protocol):
    size: int

    def map(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Answer]]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class PlannedSeries:
    """One agent on one env, as this sweep runs it.

    Attributes:
        jobs: One for each instance and seed.
        inputs: The digest that each input had when this sweep first saw it.
        held: Its records in the folder, in any state of the code and data.
    """

    jobs: list[Job]
    labels: Labels
    goal: str
    given: str
    inputs: Inputs
    held: list[RunRecord]

    @property
    def key(self) -> str:
        return self.jobs[0].run.series

    def pending(self) -> list[Job]:
        finished = {record.run.key for record in self.held if not record.failed}
        return [job for job in self.jobs if job.run.key not in finished]

    def record(self, run: Run, answer: Answer) -> RunRecord:
        """The record of a run, which has failed if it saw other inputs than the rest of its series."""
        if isinstance(answer, RunRecord):
            seen = answer.inputs.items()
            changed = [name for name, it in seen if it == CHANGED or self.inputs.setdefault(name, it) != it]
            if not changed:
                return dataclasses.replace(answer, labels=self.labels)
            answer = Failure(
                f"{changed[0]} is not what it was when the sweep began: something was edited, or is built "
                "from unseeded random numbers"
            )
        assert isinstance(answer, Failure)
        message, traceback = answer
        return RunRecord(
            run, self.goal, "failed", message, self.given, labels=self.labels, traceback=traceback
        )


def plan(sweep: Sweep, held: list[RunRecord], pool: Pool) -> list[PlannedSeries]:
    """Build one run of each series on the workers, and see which of the `held` records still stand."""
    jobs: dict[str, list[Job]] = defaultdict(list)
    records: dict[str, list[RunRecord]] = defaultdict(list)
    for job in sweep.jobs:
        jobs[job.run.setup].append(job)
    for record in held:
        records[record.run.setup].append(record)
    checks = [_check(series[0], records[setup]) for setup, series in jobs.items()]
    # With a check for every worker, they all do their slow imports at the same time.
    checks = list(itertools.islice(itertools.cycle(checks), max(len(checks), pool.size)))
    answers = {job.run.setup: answer for job, answer in pool.map(checks)}
    # An env's fault shows in every series on it, but is told once.
    faults: dict[str, str] = {}
    for setup, labels in sweep.labels.items():
        if isinstance(answer := answers[setup], Refusal):
            faults.setdefault(answer.message, f"{labels.agent} on {labels.env}: {answer.message}")
    if faults:
        raise ValueError("\n".join(faults.values()))
    return [_series(jobs[setup], sweep.labels[setup], answers[setup], records[setup]) for setup in jobs]


def _check(job: Job, held: list[RunRecord]) -> Job:
    time_limit = None if job.time_limit is None else job.time_limit + CHECK_GRACE_SECONDS
    names = {name for record in held for name in record.inputs}
    return dataclasses.replace(job, time_limit=time_limit, check=tuple(sorted(names)))


def _series(jobs: list[Job], labels: Labels, answer: Answer, held: list[RunRecord]) -> PlannedSeries:
    if not isinstance(answer, Checked):
        # Building it raised an exception. Each run will then fail by itself, with the traceback.
        answer = Checked(jobs[0].run.goal or "nash", "", {}, {})
    present = answer.asked | answer.inputs
    finished = [record for record in held if not record.failed]
    stale = {
        record.run.code
        for record in finished
        if not record.inputs or not record.inputs.items() <= present.items()
    }
    standing = [record.run.code for record in finished if record.run.code not in stale]
    code = standing[0] if standing else digest([answer.inputs, sorted(stale)])[:8]
    jobs = [dataclasses.replace(job, run=dataclasses.replace(job.run, code=code)) for job in jobs]
    return PlannedSeries(jobs, labels, answer.goal, answer.given, present, held)
