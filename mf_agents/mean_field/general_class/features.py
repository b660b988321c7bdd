"""The statistics of a density that rewards and transitions may depend on, and curves in them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.sparse import csr_array

from mf_envs.checks import Floats, Ints

# Congestion is often the logarithm of a mass, which would be infinite in an empty state.
LOG_OFFSET = 1e-12
N_STEPS = 5
Curve = Literal["linear", "square", "logarithm", "steep", "saturating", "steps", "own steps"]
# These curves are log(mass + offset), with the offset in units of the mean mass.
OFFSETS = {"logarithm": 0.0, "steep": 0.1, "saturating": 1.5}


@dataclass(frozen=True, eq=False)
class Statistic:
    """Numbers that each agent may feel, as a function of the crowd's density.

    Attributes:
        name: What the numbers are, in words.
        of: From occupancies (n, S, A) to (n, S or 1, A or 1, K). One that does not need the actions
            also takes state densities as (n, S, 1).
        needs_actions: Whether it depends on the crowd's actions, and not only on its states.
    """

    name: str
    of: Callable[[Floats], Floats]
    needs_actions: bool


def _by_state(occupancies: Floats) -> Floats:
    return np.einsum("nsa->ns", occupancies)


def _by_action(occupancies: Floats) -> Floats:
    return np.einsum("nsa->na", occupancies)


def _mean_index(shares: Floats) -> Floats:
    return (shares @ np.arange(shares.shape[1], dtype=np.float64))[:, None, None, None]


OWN_STATE = Statistic("the mass in the agent's state", lambda x: _by_state(x)[:, :, None, None], False)
OWN_PAIR = Statistic("the mass on the agent's state and action", lambda x: x[..., None], True)
OWN_ACTION = Statistic("the mass on the agent's action", lambda x: _by_action(x)[:, None, :, None], True)
MASSES = OWN_STATE, OWN_PAIR, OWN_ACTION
MEANS = (
    Statistic("the mean state", lambda x: _mean_index(_by_state(x)), False),
    Statistic("the mean action", lambda x: _mean_index(_by_action(x)), True),
)


def likeliest_successors(transitions: csr_array, bias: Floats | float = 1.0) -> Ints:
    """(rows,) where each row most often leads, with its entries' probabilities multiplied by `bias`."""
    rows = np.repeat(np.arange(transitions.shape[0]), np.diff(transitions.indptr))
    order = np.lexsort((-transitions.data * bias, rows))
    return transitions.indices[order[transitions.indptr[:-1]]].astype(np.int64)


def destinations(transitions: csr_array) -> tuple[Statistic, Statistic]:
    """The mass, before and after the step, where an agent is heading under the transitions (S*A, S)."""
    n_states, arrivals = transitions.shape[1], transitions.T.tocsr()

    def ahead(by_state: Floats) -> Floats:
        return (transitions @ by_state).T.reshape(by_state.shape[1], n_states, -1, 1)

    return (
        Statistic("the mass at the agent's destination", lambda x: ahead(_by_state(x).T), False),
        Statistic(
            "the mass that arrives with the agent", lambda x: ahead(arrivals @ x.reshape(len(x), -1).T), True
        ),
    )


def totals(occupancies: Floats, weights: Floats, rank: int) -> tuple[Statistic, Statistic, Statistic]:
    """Linear functions of the densities of states, of actions and of both: those that vary the most."""

    def statistic(name: str, shares: Callable[[Floats], Floats], needs_actions: bool) -> Statistic:
        axes = principal_axes(shares(occupancies), weights, rank)
        return Statistic(name, lambda x: (shares(x) @ axes)[:, None, None, :], needs_actions)

    return (
        statistic("totals of states", _by_state, False),
        statistic("totals of actions", _by_action, True),
        statistic("totals of states and actions", lambda x: x.reshape(len(x), -1), True),
    )


def principal_axes(points: Floats, weights: Floats, rank: int) -> Floats:
    """(D, at most `rank`) orthonormal axes near the principal ones of weighted `points` (n, D).

    A few steps of subspace iteration cost n·D, where a full decomposition would cost n·D².
    """
    if points.shape[1] <= rank:
        return np.eye(points.shape[1])
    centred = (points - weights @ points / weights.sum()) * np.sqrt(weights)[:, None]
    axes = np.cos(np.outer(np.arange(1, points.shape[1] + 1), np.arange(1, rank + 1)))
    for _ in range(3):
        axes = np.linalg.qr(centred.T @ (centred @ axes))[0]
    return axes


@dataclass(frozen=True, eq=False)
class Feature:
    """A curve in a statistic, which is zero at its mean or, for steps, halfway up each.

    Attributes:
        statistic, curve: What it is a function of, and its shape.
        centres: (S or 1, 1, K) the mean, or each step's place on a logarithmic scale.
        widths: (S or 1, 1, K) of the steps. For a square, the largest distance from the mean that was seen.
    """

    statistic: Statistic
    curve: Curve
    centres: Floats
    widths: Floats

    @classmethod
    def of(cls, statistic: Statistic, curve: Curve, values: Floats, states: Ints, n_states: int) -> Self:
        """Place it among the `values` (n, K) that were seen in these `states`."""
        if "steps" not in curve:
            mean = values.mean(axis=0)[None, None]
            return cls(statistic, curve, mean, np.abs(values - mean).max(axis=1, keepdims=True))
        # Steps lie between quantiles of the masses, in all states or in the agent's own.
        groups, n_groups = (states, n_states) if curve == "own steps" else (0 * states, 1)
        counts = np.bincount(groups, minlength=n_groups)[:, None, None]
        ranks = counts.cumsum(axis=0) - counts + counts * np.linspace(0.02, 0.98, N_STEPS + 1)
        ranked = values[np.lexsort((values[:, 0], groups)), 0]
        ends = np.log(ranked.take(ranks.astype(np.int64), mode="clip") + LOG_OFFSET)
        return cls(statistic, curve, (ends[..., 1:] + ends[..., :-1]) / 2, np.diff(ends).clip(0.005, 3))

    def __call__(self, values: Floats, states: Ints | None = None) -> Floats:
        """From values (n, S or 1, A or 1, K), or from (n, K) in these `states`."""
        centres, widths = self.centres, self.widths
        if states is not None:
            centres, widths = (one[:, 0] if len(one) == 1 else one[states, 0] for one in (centres, widths))
        if self.curve == "linear":
            return values - centres
        if self.curve == "square":
            # Beyond the values seen the square goes on as a line, which a wrong fit cannot blow up.
            within = np.minimum(values, centres + widths)
            return within * (2 * values - within) - centres**2
        if self.curve in OFFSETS:
            offset = OFFSETS[self.curve] * centres + LOG_OFFSET
            return np.log((values + offset) / (centres + offset))
        distances = (np.log(values + LOG_OFFSET) - centres) / widths
        return distances / np.sqrt(1 + distances * distances)
