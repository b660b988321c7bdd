"""How a user watches a run: by a callback, a progress bar or TensorBoard logs."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np

from mf_agents.core.learner import Record
from mf_envs.markov_games.game import MarkovGame
from mf_envs.mean_field.evaluation.scores import value
from mf_envs.mean_field.models.timeline import TreeTooLargeError
from mf_envs.mean_field.protocols import MeanField
from mf_envs.mean_field.stationary.settling import UnsettledError
from mf_envs.policies import Policy
from mf_envs.scoring import exploitability
from mf_envs.storage import PathLike

# A record is scored unless scoring has already taken this many seconds more than the rest of the run.
SCORING_ALLOWANCE = 2.0


def says_stop(answer: Any) -> bool:
    """Whether a callback's answer is False, be it Python's, NumPy's or torch's. None and 0 do not stop."""
    return (answer.item() if getattr(answer, "shape", None) == () else answer) is False


@contextmanager
def progress_of(name: str, visible: bool) -> Iterator[Callable[..., None]]:
    """A function that takes a (done, total) pair for each limit and shows the nearest to its end."""
    if not visible:
        yield lambda *limits: None
        return
    from rich.markup import escape
    from rich.progress import Progress

    with Progress() as progress:
        task = progress.add_task(escape(name), total=None)

        def show(*limits: tuple[float, float]) -> None:
            shares = [done / total for done, total in limits if 0 < total < math.inf]
            if shares:
                progress.update(task, completed=max(shares), total=1)

        yield show


class TensorBoardLog:
    """Writes scalars to an event file in `folder`. Use it in a `with` block."""

    def __init__(self, folder: PathLike) -> None:
        try:
            from tensorboard.summary import Writer
        except ImportError:
            raise ImportError(
                'TensorBoard logs need an extra: pip install "mean-field-rl[tensorboard]"'
            ) from None
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._writer = Writer(str(Path(folder).resolve()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._writer.close()

    def write(self, record: Mapping[str, object], step: int) -> None:
        """Log a record's numbers. Those in a list are named `key`/0, `key`/1, …"""
        for name, entry in record.items():
            if isinstance(entry, Real | np.bool_):
                self._writer.add_scalar(name, float(entry), step)
            elif isinstance(entry, list | tuple | np.ndarray):
                parts = np.atleast_1d(np.array(entry, object))
                self.write({f"{name}/{i}": part for i, part in enumerate(parts)}, step)


class RunLog(TensorBoardLog):
    """The log of one call of `learn`: the records after the first `written`, and the policy's `scores`."""

    def __init__(self, folder: PathLike, written: int, scores: Callable[[], Record] | None) -> None:
        super().__init__(folder)
        self._written, self._scores = written, scores
        self._opened, self._scoring_seconds = time.monotonic(), 0.0

    def update(self, history: Sequence[Record], spent: Record, last: bool = False) -> float:
        """Log what is new, and return the seconds that this took."""
        started, new, self._written = time.monotonic(), history[self._written :], len(history)
        for record in new:
            self.write(record, _step(record))
        has_time = 2 * self._scoring_seconds < started - self._opened + SCORING_ALLOWANCE
        if self._scores is not None and (last or (has_time and (new or not history))):
            self.write(self._scores(), _step(spent))
            self._scoring_seconds += time.monotonic() - started
        return time.monotonic() - started


def _step(spent: Record) -> int:
    """The samples spent, or a planner's iterations."""
    return spent["episodes"] + spent["queries"] or spent["iterations"]


def exact_scores(model: MeanField | MarkovGame, policy: Policy, settings: object) -> dict[str, float]:
    """The policy's gap and value, or in a Markov game its gap for the `concept` of an agent's settings."""
    try:
        if isinstance(model, MarkovGame):
            concept = getattr(settings, "concept", "nash")
            return {"score/exploitability": exploitability(model, policy, concept)}
        return {"score/exploitability": exploitability(model, policy), "score/value": value(model, policy)}
    except (UnsettledError, TreeTooLargeError):
        return {}
