"""A policy after one pass of the model, which is what every planner works from."""

import math
import weakref
from collections import deque

import numpy as np

from mf_agents.planning.mean_field import kernels
from mf_envs import masks
from mf_envs.checks import Floats
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.stationary.crowd import StationaryCrowd, starting_from
from mf_envs.mean_field.stationary.markov_chains import chain_of
from mf_envs.numerics import simplex

# Giving up forbidden actions moves the density, at which others may be forbidden in turn.
MOST_REPAIRS = 5
# A few such penalties add up to infinity, so they are given up like forbidden actions.
RUINOUS = -1e304
# Larger arrays of Q-values are computed again when asked for, to spare memory.
LARGEST_KEPT = 2**24
# The C library itself reuses arrays with fewer entries.
SMALLEST = 2**20


class Point:
    """A policy's crowd, its own Q-values (nodes, S, A) and its exploitability."""

    __slots__ = ("_optimal_q", "_q", "_value", "crowd", "gap", "policy")

    def __init__(self, crowd: Crowd, out: Floats | None = None) -> None:
        self.crowd, self.policy = crowd, crowd.policy
        self._q: Floats | None
        self._q, self.gap = crowd.backward(crowd.policy, crowd.flow, False, out)
        self._optimal_q: Floats | None = None
        self._value: float | None = None

    @classmethod
    def of(
        cls, model: MeanFieldModel, table: Floats, near: Floats | None = None, out: Floats | None = None
    ) -> "Point":
        """Evaluate `table`, less any actions that pay -inf at the density that it leads to.

        `near` is as in `crowd_of_table`, and the Q-values go into `out`.
        """
        if not math.isfinite(table.sum()):
            raise FloatingPointError("the method's own arithmetic overflowed")
        crowd = model.crowd_of_table(table, near)
        # A stationary game's values cost far more than a look at its actions does.
        if not model.timeline.stationary and math.isfinite((point := cls(crowd, out)).gap):
            return point
        for _ in range(MOST_REPAIRS):
            if crowd.allowed is None or not crowd.policy.any(where=~crowd.allowed):
                break
            crowd = model.crowd_of_table(masks.restricted(crowd.policy, crowd.allowed), near)
        point = cls(crowd, out)
        if not math.isfinite(point.gap) and crowd.policy.any(where=(ruinous := crowd.rewards < RUINOUS)):
            is_kept = ~ruinous | ruinous.all(axis=-1, keepdims=True)
            point = cls(crowd := model.crowd_of_table(masks.restricted(crowd.policy, is_kept), near), out)
        if math.isnan(point.gap) or (math.isinf(point.gap) and crowd.allowed is None):
            raise FloatingPointError(
                "the values overflowed; scale the rewards down, or forbid actions by -inf"
            )
        return point

    @property
    def q(self) -> Floats:
        return self.crowd.q_values(self.policy) if self._q is None else self._q

    def take_q(self) -> Floats:
        """The Q-values, for the caller to overwrite."""
        q, self._q = self.q, None
        return q

    def release(self) -> None:
        """Let go of the Q-values if they are large. The point may be kept, but they are seldom read again."""
        if self.policy.size > LARGEST_KEPT:
            self._q = None

    @property
    def optimal_q(self) -> Floats:
        q = self.crowd.q_values() if self._optimal_q is None else self._optimal_q
        self._optimal_q = q if q.size <= LARGEST_KEPT else None
        return q

    @property
    def value(self) -> float:
        if self._value is None:
            self._value = self.crowd.value()
        return self._value

    @property
    def optimal_values(self) -> Floats:
        """(nodes, S) the largest Q-values, or at a temperature their soft maximum."""
        best, temperature = self.optimal_q.max(axis=-1), self.crowd.temperature
        if not temperature:
            return best
        weights = np.exp((self.optimal_q - best[..., None]) / temperature)
        return best + temperature * np.log(weights.sum(axis=-1))

    @property
    def disadvantages(self) -> Floats:
        """(nodes, S, A) what each action loses against the optimal value. The gap is their mean."""
        temperature = self.crowd.temperature
        surprise = temperature and temperature * simplex.logarithm(self.policy)
        return self.optimal_values[..., None] - self.optimal_q + surprise

    def best_response(self) -> Floats:
        if self.crowd.temperature:
            return simplex.softmax(self.optimal_q / self.crowd.temperature)
        return kernels.greedy(self.optimal_q)

    def population_occupancy(self, policy: Floats) -> Floats:
        """(nodes, S, A) where a population that played `policy` would be, if it moved as this crowd does."""
        crowd = self.crowd
        if not isinstance(crowd, StationaryCrowd):
            return crowd.deviator_occupancy(policy)
        limit = chain_of(crowd.rows.at(0), policy[0]).limit(crowd.initial)
        # The score also counts the states that the population only passes through.
        on_the_way = starting_from(crowd, "initial").deviator_flow(policy)[0]
        return np.where(limit > 0, limit, on_the_way)[:, None] * policy


class Recycler:
    """Hands out arrays of one shape, and takes back the memory of those that nobody holds any more.

    Fresh memory costs a large part of a pass at its first touch.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._size = shape, math.prod(shape)
        self._spare: deque[Floats] = deque(maxlen=2)

    def empty(self) -> Floats:
        if self._size < SMALLEST:
            return np.empty(self._shape)
        memory = self._spare.pop() if self._spare else np.empty(self._size)
        # Every view of this array keeps it alive, and not just `memory`.
        array = np.frombuffer(memory.data)
        weakref.finalize(array, self._spare.append, memory)
        return array.reshape(self._shape)
