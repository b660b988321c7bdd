"""Keeping a learner and its account whole when Ctrl-C or an error cuts a call short.

A learner changes its state in place, so a call that ends early leaves it half changed. It is then rebuilt
from a backup by repeating the calls since, as a database replays its log. That gives the same learner,
since all its chance comes from its own generator.
"""

import copy
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from mf_agents.core.learner import Learner, Record
from mf_agents.core.messages.replies import Reply
from mf_agents.core.messages.requests import Request
from mf_envs.checks import Mask
from mf_envs.storage import Storable

# Backups take about this share of the CPU time. A recovery takes about one backup's time divided by it.
BACKUP_SHARE = 0.01
# The calls since a backup keep their samples alive, so the next one comes early if these pass this size.
LOGGED_BYTES = 2**25

Outcome = TypeVar("Outcome")


@dataclass
class Account(Storable, tag="account"):
    """All that the handle itself remembers."""

    predict_rng: np.random.Generator
    episodes: int = 0
    queries: int = 0
    requests: int = 0
    credit: int = 0  # steps that `learn` allowed, but that were too few for the next request
    pending: Request | None = None
    parts: list[Reply | None] = field(default_factory=list)  # what has been sampled of `pending`
    sampled: int = 0  # the episodes in `parts`
    history: list[Record] = field(default_factory=list)
    allowed: Mask | None = None  # (nodes, S, A) the actions that replies have shown to be allowed
    source: str | None = None  # the identity of the env whose replies `tell` was given


class _Commit(NamedTuple):
    """Where things stood after the last call that ended well."""

    account: Account
    # Successive accounts share one history. That call's record enters it only from here, and so just once.
    record: Record | None = None
    record_number: int = 0
    backup: Learner | None = None
    calls: tuple[Callable[[Learner], object], ...] = ()  # those since the backup
    backup_due: float = -math.inf
    logged_bytes: int = 0


class Journal:
    """A learner and its account, which change together or not at all."""

    def __init__(self, learner: Learner, account: Account) -> None:
        self._learner, self._whole = learner, True
        self._last = _Commit(account)
        self.logger: object = None

    def __reduce__(self) -> tuple[type, tuple[Learner, Account]]:
        # A copy or a pickle needs no backup.
        return Journal, (self.learner, self.account)

    @property
    def account(self) -> Account:
        last = self._last
        if last.record is not None and len(last.account.history) == last.record_number:
            last.account.history[last.record_number :] = [last.record]
        return last.account

    @account.setter
    def account(self, account: Account) -> None:
        self._last = self._last._replace(account=account, record=None)

    @property
    def learner(self) -> Learner:
        """The learner as the last complete call left it. Whoever may change it calls `drop_backup`."""
        if not self._whole:
            self._learner = self._recovered()
            self._whole = True
        return self._learner

    def drop_backup(self) -> None:
        """Have a new backup made before the next call. The learner must be whole."""
        self._last = _Commit(self.account)

    def run(
        self,
        call: Callable[[Learner], Outcome],
        enter: Callable[[Outcome], tuple[Account, Record | None]],
        n_bytes: int = 0,
    ) -> None:
        """Call the learner. `enter` makes of the outcome the new account, and a record for its history.

        `n_bytes` is the size of the samples that `call` holds.
        """
        learner = self.learner
        is_due = time.process_time() > self._last.backup_due or self._last.logged_bytes > LOGGED_BYTES
        if is_due and not learner.restartable:
            self._back_up(learner)
        before, n_records = self._last, len(self.account.history)
        self._whole = False
        account, record = enter(call(learner))
        calls, size = (
            ((), 0) if before.backup is None else ((*before.calls, call), before.logged_bytes + n_bytes)
        )
        self._last = _Commit(account, record, n_records, before.backup, calls, before.backup_due, size)
        # A signal's handler may have saved the agent meanwhile, and so put a rebuilt learner here.
        self._learner, self._whole = learner, True

    def _back_up(self, learner: Learner) -> None:
        self.drop_backup()  # first, so that there are never three copies in memory
        started = time.process_time()
        try:
            backup = _copy(learner)
        except (TypeError, RuntimeError, ValueError, NotImplementedError, copy.Error):
            backup = None  # It holds something like an open file, which need not keep it from learning.
        due = started + (time.process_time() - started) / BACKUP_SHARE
        self._last = self._last._replace(backup=backup, backup_due=due)

    def _recovered(self) -> Learner:
        if self._last.backup is None:
            if not self._learner.restartable:
                warnings.warn(
                    f"{type(self._learner).__name__} was interrupted and goes on as that left it, since "
                    "copy.deepcopy fails on it and so there is no backup",
                    stacklevel=2,
                )
            return self._learner
        learner = _copy(self._last.backup)
        for call in self._last.calls:
            call(learner)
        if self.logger is not None:
            learner.set_logger(self.logger)  # only now, since those calls have been logged
        return learner


@contextmanager
def plain_interrupts() -> Iterator[None]:
    """Numba reports Ctrl-C in a kernel as a SystemError, which `except KeyboardInterrupt` would miss."""
    try:
        yield
    except SystemError as error:
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise


def _copy(learner: Learner) -> Learner:
    """A copy that shares the spec, and goes on calling the user's own functions and callable objects."""
    settings = [getattr(learner.settings, one.name, None) for one in dataclasses.fields(learner.settings)]
    # A torch module is callable too, but the learner may be training it.
    functions = [setting for setting in settings if callable(setting) and not hasattr(setting, "state_dict")]
    return copy.deepcopy(learner, {id(shared): shared for shared in (learner.spec, *functions)})
