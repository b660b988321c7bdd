"""The passes over a large grid, which keeps only each move's mean.

Its rows would take from three to hundreds of times the memory. They are listed only if a method reads them.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.continuous.moves import Moves
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.evaluation.rows import EpisodeRows
from mf_envs.mean_field.models.transitions import Dynamics

# Up to this many probabilities over all nodes, the rows are listed for Newton's method.
MOST_ON_DEMAND = 2**25
# A crowd keeps this many of its moves' means, and calls the drift again for the rest.
MOST_MEANS = 2**23


@dataclass(frozen=True, eq=False)
class EpisodeMoves:
    """The moves of all nodes. It stands in for `EpisodeRows`."""

    distinct: list[Moves | Callable[[], Moves]]  # moves, or the call that makes them again
    matrices: Ints  # the number of each node's

    def at(self, node: int) -> Moves:
        return _made(self.distinct[self.matrices[node]])

    @cached_property
    def width(self) -> int:
        n, d = self.at(0).means.shape
        return int(n * 3**d)

    @property
    def are_at_hand(self) -> bool:
        return len(self.matrices) * self.at(0).size <= MOST_ON_DEMAND

    def equals(self, other: "EpisodeMoves") -> bool:
        return all(self.at(node).equals(other.at(node)) for node in range(len(self.matrices)))

    @cached_property
    def listed(self) -> EpisodeRows:
        sizes = len(self.distinct), self.at(0).size
        checks.refuse_oversize("the transitions that this method lists", *sizes, remedy="Use fewer bins.")
        rows = EpisodeRows.stack([_made(moves).rows() for moves in self.distinct])
        return rows._replace(matrices=self.matrices)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.listed)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(EpisodeRows, name) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.listed, name)


def _made(moves: Moves | Callable[[], Moves]) -> Moves:
    return moves if isinstance(moves, Moves) else moves()


class UnlistedCrowd(Crowd):
    """A crowd whose rows are `EpisodeMoves`."""

    def deviator_flow(self, policy: Floats) -> Floats:
        flow = self.flow.copy()
        for node, parent in enumerate(self.timeline.parents.tolist()):
            flow[node + 1] = self.rows.at(node).push(policy[node], flow[parent + 1])
        return flow

    def _backward(self, policy: Floats, flow: Floats, optimal: bool, q: Floats) -> float:
        """`kernels.backward`, in which each row leads to one entry: the mean value after its move."""
        line, (tables, phases, by_state) = self.timeline, self.reward_tables
        n_nodes, n_states, n_rows = len(policy), policy.shape[1], policy[0].size
        rows = np.arange(n_rows + 1), np.arange(n_rows, dtype=np.int32), np.ones(n_rows)
        values, ahead = np.empty((2 * line.widest, 3, n_states)), np.empty((2, n_states))
        states, regret = (0, n_states), 0.0
        for node in reversed(range(n_nodes)):
            first, stop = line.first_children[node : node + 2]
            last = self.terminal[(node - n_nodes) % len(self.terminal)]
            kernels.look_ahead(values, first, stop, line.branching, last, line.discount, ahead, *states)
            means = cast(Moves, self.rows.at(node)).expect_pair(ahead)
            given = *rows, tables[phases[node]], by_state[node % len(by_state)], policy[node], means
            here, own_q = values[node % len(values)], q[node % len(q)]
            kernels.back_up(*given, optimal, own_q, here, *states, (), (0,))
            if self.temperature:
                best_q = np.empty_like(own_q)
                kernels.back_up(*given, True, best_q, here, *states, (), (0,))
                kernels.soften(best_q, policy[node], self.temperature, here, *states)
            loss = kernels.mean_loss(flow[line.parents[node] + 1], here[2])
            regret += loss if loss == np.inf else line.weights[node] * loss
        return float(regret)


class UnlistedDynamics(Dynamics):
    """Dynamics whose rows are `Moves`."""

    large, crowd_type = None, UnlistedCrowd

    def __init__(self, listed: Dynamics, moves: Callable[..., Moves]) -> None:
        vars(self).update(vars(listed))
        self._moves = moves

    def frozen(self, rows: EpisodeRows) -> Dynamics:
        frozen = copy.copy(self)
        frozen.fixed = rows
        return frozen

    def at(self, node: int, density: Floats) -> Any:
        if self.fixed is not None:
            return self.fixed.at(node)
        return self._moves(self._timeline.steps.item(node), density, *self._timeline.shock_at(node))

    def push_each(self, nodes: Ints, densities: Floats, occupancy: Floats) -> Floats:
        ones, each = np.ones(self._shape[0]), zip(nodes.tolist(), densities, occupancy, strict=True)
        return np.array([self.at(node, density).push(shares, ones) for node, density, shares in each])

    def forward(self, policy: Floats, flow: Floats, by_state: bool) -> EpisodeRows:
        def moves_at(node: int) -> Any:
            present = flow[self._timeline.parents[node] + 1]
            return self.at(node, present if by_state else present[:, None] * policy[node])

        distinct: list[Moves | Callable[[], Moves]] = []
        numbers, room = np.empty(len(policy), dtype=np.int64), MOST_MEANS
        for node, parent in enumerate(self._timeline.parents.tolist()):
            moves = moves_at(node)
            flow[node + 1] = moves.push(policy[node], flow[parent + 1])
            if not (distinct and isinstance(distinct[-1], Moves) and moves.equals(distinct[-1])):
                distinct.append(moves if room > 0 else partial(moves_at, node))
                room -= moves.means.size
            numbers[node] = len(distinct) - 1
        return self.fixed or cast(EpisodeRows, EpisodeMoves(distinct, numbers))
