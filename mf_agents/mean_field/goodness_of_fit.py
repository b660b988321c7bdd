"""The test of fit: is every model left in the class refuted by the data?

A confidence set never empties by itself, so a class without the truth would certify its least bad
member. Here rival predictors bet against each model. Against the true one their mean likelihood
ratio is a martingale, which by Ville's inequality ever reaches 1/δ with probability at most δ.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.classes.samples import Batch, CountedTransitions
from mf_envs.storage import Storable

# The shares of a row that a rival moves to one next state.
TILTS = np.array([0.04, 0.1, 0.22, 0.42])
# The test's own samples are taken once learning ends, or has used this share of their number.
DUE_AFTER = 0.2
LEAST_PROBABILITY = 1e-300
MEMBERS_AT_ONCE = 16
LOOKS = 5


def log_evidence(
    seen: CountedTransitions, probabilities: Floats, policy_shape: tuple[int, int, int]
) -> Floats:
    """The log e-values (n,) against n models that gave the transitions `probabilities` (n, k).

    A rival replaces some of a model's rows, either by a Dirichlet predictor or by the model's own row
    tilted towards one next state. The tilt follows rows that change with the density.
    """
    horizon, n_states, n_actions = policy_shape
    n_rows = n_states * n_actions
    probabilities = np.maximum(probabilities, LEAST_PROBABILITY)
    rivals = [
        (_dirichlet_gains(seen.nodes * n_rows + seen.rows, seen, probabilities, n_states), horizon * n_rows),
        (_dirichlet_gains(seen.rows, seen, probabilities, n_states), n_rows),
        (_tilt_gains(seen.nodes * n_rows + seen.rows, seen, probabilities, n_states), horizon * n_rows),
        (_tilt_gains(seen.rows, seen, probabilities, n_states), n_rows),
        (_tilt_gains(seen.rows // n_actions, seen, probabilities, n_states), n_states),
    ]
    evidence = [
        # Each group of rows is replaced independently: about one of them, or half.
        np.logaddexp(math.log1p(-share), math.log(share) + gains).sum(axis=1)
        for gains, n_groups in rivals
        for share in (1 / (n_groups + 1), 0.5)
    ]
    return np.logaddexp.reduce(evidence) - math.log(len(evidence))


def _sums(keys: Ints, values: Floats | Ints, add: np.ufunc = np.add) -> tuple[Ints, Floats]:
    """The distinct keys, and the values (…, k) summed over each."""
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return keys[order[firsts]], add.reduceat(values[..., order], firsts, axis=-1)


def _dirichlet_gains(groups: Ints, seen: CountedTransitions, probabilities: Floats, n_states: int) -> Floats:
    """The log-likelihood ratios (n, groups seen) of one Dirichlet predictor per group of rows."""
    prior = min(0.5, 2 / n_states)
    pairs, counts = _sums(groups * n_states + seen.next_states, seen.counts)
    _, visits = _sums(groups, seen.counts)
    _, hits = _sums(pairs // n_states, gammaln(counts + prior) - gammaln(prior))
    predicted = hits + gammaln(n_states * prior) - gammaln(visits + n_states * prior)
    return predicted - _sums(groups, seen.counts * np.log(probabilities))[1]


def _tilt_gains(groups: Ints, seen: CountedTransitions, probabilities: Floats, n_states: int) -> Floats:
    """The log of the mean likelihood ratio (n, groups seen) over all tilts and next states."""
    tilts = TILTS[:, None, None]
    wins = seen.counts * np.log1p(tilts / (1 - tilts) / probabilities)
    pairs, won = _sums(groups * n_states + seen.next_states, wins)
    # Next states that never occurred are left out, which only lowers the evidence.
    _, gains = _sums(pairs // n_states, won, np.logaddexp)
    gains += _sums(groups, seen.counts)[1] * np.log1p(-tilts)
    return np.logaddexp.reduce(gains) - math.log(len(TILTS) * n_states)


def refuted(members: FiniteClass, batch: Batch, level: float) -> bool:
    """Whether the evidence against every member is at least 1 / level. Put the likeliest first."""
    spans = [slice(1), *(slice(i, i + MEMBERS_AT_ONCE) for i in range(1, len(members), MEMBERS_AT_ONCE))]
    shape = members.known.policy_shape
    return not len(members) or all(
        log_evidence(batch.transitions, members.take(span).probabilities(batch), shape).min()
        >= -math.log(level)
        for span in spans
    )


def evidence_by_row(model: FiniteClass, batch: Batch, by_step: bool) -> Floats:
    """The log evidence against each row of a class's first member; 0 where there is no data.

    It is (H, S*A) by step, or else (1, S*A).
    """
    horizon, n_states, n_actions = model.known.policy_shape
    seen, gains = batch.transitions, np.zeros((horizon if by_step else 1, n_states * n_actions))
    groups = seen.rows + by_step * seen.nodes * gains.shape[1]
    probabilities = np.maximum(model.take(slice(1)).probabilities(batch), LEAST_PROBABILITY)
    gains.flat[np.unique(groups)] = _tilt_gains(groups, seen, probabilities, n_states)[0]
    return gains


@dataclass
class FitTest(Storable, tag="test-of-fit"):
    """When the test takes its own samples, and how its level is shared among the batches.

    Half of `level` goes to those samples, which are tested together however they arrive, and
    1 / (2 b (b + 1)) to the b-th batch of the learner's.
    """

    size: int  # episodes or queries; 0 turns the test off
    level: float
    spent: int = 0
    own: Batch | None = None
    batches: int = 0

    @property
    def passed(self) -> bool:
        return self.spent >= self.size

    def due(self, settled: bool, learning_samples: int) -> bool:
        return not self.passed and (settled or self.spent > 0 or learning_samples >= DUE_AFTER * self.size)

    def next_size(self) -> int:
        """The samples come in a few parts, so that a class that is far off falls early."""
        return min(math.ceil(self.size / LOOKS), self.size - self.spent)

    def densities(self, present: Floats) -> Floats:
        """Where to query: at the densities that the test began with, or else at the `present` ones."""
        return present if self.own is None or self.own.densities is None else self.own.densities

    def rejects_own(self, members: FiniteClass, batch: Batch, samples: int) -> bool:
        self.spent += samples
        self.own = batch if self.own is None else batch.appended_to([self.own])[-1]
        return refuted(members, self.own, self.level / 2)

    def rejects(self, members: FiniteClass, batch: Batch) -> bool:
        self.batches += 1
        level = self.level / (2 * self.batches * (self.batches + 1))
        return refuted(members, batch, level) if self.size else not len(members)
