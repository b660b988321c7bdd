"""The test of fit, which a model class must pass before anything is certified.

A confidence set never empties by itself, so a class without the truth would certify its least bad
member. The test has two stages, each with samples of its own. The screening visits all rows, and finds
gross errors. The aimed stage visits the rows that decide the final policy's gap, until the data exclude
every error in one row that would put that gap above its target.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mf_agents.mean_field import evidence, row_errors
from mf_agents.mean_field.plans import BoundedPolicy
from mf_agents.mean_field.settings import ClassSettings
from mf_envs.checks import Floats
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.classes.samples import Batch
from mf_envs.storage import Storable

# The screening begins once learning ends, or has used this share of the screening's samples.
DUE_AFTER = 0.2
# Its samples come in a few parts, so that a class that is far off falls early.
LOOKS = 5
# A part of the aimed stage lies between these shares of the test's samples so far.
LEAST_GROWTH, MOST_GROWTH = 0.05, 0.5
# A deciding row may be all but out of reach, so the test gives up after this many transitions.
MAX_TRANSITIONS = 2**24


@dataclass
class FitTest(Storable, tag="test-of-fit"):
    """The test's samples, and how its level is shared among the batches.

    Half of `level` goes to its own samples, which are tested together however they arrive, and
    1 / (2 b (b + 1)) to the b-th batch of the learner's.
    """

    size: int  # the screening's episodes or queries; 0 turns the test off
    level: float
    aimed: bool  # whether the aimed stage follows
    spent: int = 0
    own: list[Batch] = field(default_factory=list)
    batches: int = 0
    table: Floats | None = None  # the policy that the aimed stage is for,
    tilts: Floats | None = None  # the errors that would harm it and are not excluded,
    missing: Floats | None = None  # and the visits (G, S*A) that excluding them still takes, if any

    @property
    def screening(self) -> bool:
        return self.spent < self.size

    @property
    def gave_up(self) -> bool:
        transitions = sum(batch.transitions.counts.sum() for batch in self.own)
        return self.missing is not None and transitions >= MAX_TRANSITIONS

    @property
    def finished(self) -> bool:
        return not self.screening and (self.missing is None or self.gave_up)

    def due(self, settled: bool, learning_samples: int) -> bool:
        return not self.finished and (settled or self.spent > 0 or learning_samples >= DUE_AFTER * self.size)

    def next_size(self, wanted: float = 0.0) -> int:
        """The samples of the next part. In the aimed stage, `wanted` would be enough to end it."""
        if self.screening:
            return min(math.ceil(self.size / LOOKS), self.size - self.spent)
        return math.ceil(min(max(wanted, LEAST_GROWTH * self.spent), MOST_GROWTH * self.spent))

    def densities(self, present: Floats) -> Floats:
        """Where to query. The screening keeps to the densities that it began with."""
        first = self.own[0].densities if self.screening and self.own else None
        return present if first is None else first

    def add_own(self, batch: Batch, samples: int) -> Callable[[FiniteClass], bool]:
        """Take the test's own samples. The result says whether they refute every one of some members."""
        self.spent += samples
        self.own = batch.appended_to(self.own)
        return partial(evidence.refuted, batches=self.own, level=self.level / 2)

    def add_learners(self, batch: Batch) -> Callable[[FiniteClass], bool]:
        """The same for one of the learner's batches, which is not kept."""
        self.batches += 1
        if not self.size:
            return lambda members: not len(members)
        return partial(
            evidence.refuted, batches=[batch], level=self.level / (2 * self.batches * (self.batches + 1))
        )

    def aim(self, members: FiniteClass, answer: BoundedPolicy, settings: ClassSettings) -> None:
        """Find what still stands between an answer and its certificate, in the member that fits best."""
        self.missing = None
        if self.screening or not self.aimed or not answer.exact or answer.bound > answer.epsilon:
            return
        if len(members) > 1:
            members = members.take([int(np.argmax(sum(map(members.log_likelihood_of, self.own))))])
        if self.tilts is None or not np.all(self.table == answer.table):
            gap = (
                answer.bound
                if settings.objective == "social"
                else members.exploitability(answer.table).item()
            )
            self.tilts = row_errors.harmful_tilts(
                members, answer.table, answer.epsilon - gap, settings.objective
            )
            self.table = answer.table
        missing = row_errors.missing_visits(members, self.own, self.tilts, settings.delta / 2)
        # The test holds at all times, so an error that it has once excluded stays so.
        self.tilts = np.where(missing > 0, self.tilts, np.inf)
        self.missing = missing.max(axis=2) if missing.any() else None
