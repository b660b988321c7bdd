"""A model's function, linearised from the calls that the search makes anyway.

The function has n rows, one for each node or leaf. Its *features* at a row are the masses of the states and
then, under state-action coupling, those of the pairs. Several forms are fitted side by side, and the one
that best foresaw the latest results is used. Each reads either the states or the pairs, in one of three ways:

- DENSE: every output has a slope in every mass. These follow Broyden's (1965) update with the gain of a
  Kalman filter, so that a surprise is put down to the directions that are least known.
- LOCAL and LOGARITHMIC: each output reads its own mass alone, or the logarithm of that. Most crowds are felt
  in this way, and one secant then gives all the slopes.
"""

from typing import NamedTuple

import numpy as np

from mf_envs.checks import Floats
from mf_envs.compiling import borrowing, compiled

# A form's number is its way, plus WAYS if it reads the pairs. Ties go to the lowest.
DENSE, LOCAL, LOGARITHMIC, WAYS = 0, 1, 2, 3
# The most masses that dense slopes are fitted in, since each takes a pass to learn; and the most such slopes.
MOST_DENSE, MOST_SLOPES = 64, 2**20
# The variance that a dense slope gains over a move of length 1, since the function may bend. It starts at 1.
DRIFT = 0.1
EMPTY = 1e-20
# A mass that changes by less than this share gives no slope, and nor does a result that changes by rounding.
RESOLUTION, ROUNDING = 1e-11, 1e-14


class Secants(NamedTuple):
    """Its arrays change in place."""

    features: Floats  # (n, F) of the latest calls
    results: Floats  # (n, outputs)
    local_slopes: Floats  # (forms, n, outputs); the dense forms' are not used
    dense_slopes: Floats  # (n, D, outputs), in the first D features
    variances: Floats  # (n, D, D) of the dense slopes
    errors: Floats  # (forms,) how far each was off at the latest calls; infinite for one that is not fitted
    n_states: int


def flat_at(features: Floats, results: Floats, n_states: int, is_local: bool) -> Secants:
    """The function as a constant, which is all that one call for each row shows.

    `is_local` says that there is an output for each state, or for each pair.
    """
    (n, n_outputs), n_features = results.shape, features.shape[1]
    errors, n_dense = np.full(WAYS if n_features == n_states else 2 * WAYS, np.inf), 0
    for form, first, stop in zip(
        range(0, len(errors), WAYS), (0, n_states), (n_states, n_features), strict=False
    ):
        if stop - first <= MOST_DENSE and stop * results.size <= MOST_SLOPES:
            errors[form], n_dense = 0, stop
        if is_local and stop - first <= n_outputs:
            errors[form + LOCAL : form + WAYS] = 0
    variances = np.zeros((n, n_dense, n_dense))
    variances.reshape(n, n_dense**2)[:, :: n_dense + 1] = 1
    local, dense = np.zeros((len(errors) * is_local, n, n_outputs)), np.zeros((n, n_dense, n_outputs))
    return Secants(features.copy(), results.copy(), local, dense, variances, errors, n_states)


@borrowing
def best_form(secants: Secants) -> int:
    form = 0
    for other in range(len(secants.errors)):
        if secants.errors[other] < secants.errors[form]:
            form = other
    return form


@borrowing
def predict(secants: Secants, form: int, row: int, features: Floats, results: Floats) -> None:
    """Fill `results` (outputs,) with those that one form expects at these `features` (F,)."""
    anchors, known, local_slopes, dense_slopes, _, _, _ = secants
    first, stop = _masses(secants, form)
    if form % WAYS == DENSE:
        for k in range(len(results)):
            results[k] = known[row, k]
        for j in range(first, stop):
            move = features[j] - anchors[row, j]
            for k in range(len(results)):
                results[k] += move * dense_slopes[row, j, k]
        return
    readers = len(results) // (stop - first)
    for j in range(first, stop):
        move = _local_move(form, features[j], anchors[row, j])
        for k in range(np.uint64((j - first) * readers), np.uint64((j - first + 1) * readers)):
            results[k] = known[row, k] + move * local_slopes[form, row, k]


@compiled
def correct(secants: Secants, features: Floats, results: Floats) -> None:
    """Take in the `results` (n, outputs) of new calls at `features` (n, F)."""
    errors, surprise, gain = secants.errors, np.empty(results.shape[1]), np.empty(features.shape[1])
    for form in range(len(errors)):
        if errors[form] == np.inf:
            continue
        error = 0.0
        for row in range(len(results)):
            predict(secants, form, row, features[row], surprise)
            for k in range(len(surprise)):
                # A forbidden action's -inf has no slope.
                difference = results[row, k] - surprise[k]
                is_change = ROUNDING * abs(results[row, k]) < abs(difference) < np.inf
                surprise[k] = difference if is_change else 0.0
                error += abs(surprise[k])
            if form % WAYS == DENSE:
                _correct_dense(secants, form, row, features[row], surprise, gain)
            else:
                _correct_local(secants, form, row, features[row], surprise)
        errors[form] = min(error, 1e300)
    for row in range(len(results)):
        for j in range(features.shape[1]):
            secants.features[row, j] = features[row, j]
        for k in range(len(surprise)):
            secants.results[row, k] = results[row, k]


@borrowing
def _correct_dense(
    secants: Secants, form: int, row: int, features: Floats, surprise: Floats, gain: Floats
) -> None:
    anchors, slopes, variances = secants.features[row], secants.dense_slopes[row], secants.variances[row]
    first, stop = _masses(secants, form)
    length = spread = 0.0
    for j in range(first, stop):
        length += (features[j] - anchors[j]) ** 2
    if length < RESOLUTION**2:
        return
    for j in range(first, stop):
        variances[j, j] += DRIFT * length + ROUNDING
        gain[j] = 0.0
        for i in range(first, stop):
            gain[j] += variances[j, i] * (features[i] - anchors[i])
        spread += gain[j] * (features[j] - anchors[j])
    for j in range(first, stop):
        share = gain[j] / spread
        for i in range(first, stop):
            variances[j, i] -= share * gain[i]
        for k in range(len(surprise)):
            slopes[j, k] += share * surprise[k]


@borrowing
def _correct_local(secants: Secants, form: int, row: int, features: Floats, surprise: Floats) -> None:
    anchors, slopes = secants.features[row], secants.local_slopes[form, row]
    first, stop = _masses(secants, form)
    readers = len(surprise) // (stop - first)
    for j in range(first, stop):
        if abs(features[j] - anchors[j]) > RESOLUTION * (features[j] + EMPTY):
            move = _local_move(form, features[j], anchors[j])
            for k in range((j - first) * readers, (j - first + 1) * readers):
                slopes[k] += surprise[k] / move


@borrowing
def _masses(secants: Secants, form: int) -> tuple[int, int]:
    """The range of the features that a form reads."""
    return (0, secants.n_states) if form < WAYS else (secants.n_states, secants.features.shape[1])


@compiled
def _local_move(form: int, mass: float, before: float) -> float:
    return np.log((mass + EMPTY) / (before + EMPTY)) if form % WAYS == LOGARITHMIC else mass - before
