"""Transitions in every form that users give them, checked and brought to compressed rows."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.evaluation.rows import EpisodeRows, LargeMoves, Rows
from mf_envs.mean_field.models.timeline import Scheduled, Timeline
from mf_envs.numerics.compiling import Unroll, unroll
from mf_envs.numerics.sampling import DENSE, Successors

if TYPE_CHECKING:
    from scipy.sparse import csr_array, csr_matrix

SPARSE_REMEDY = "Give sparse transitions: a scipy.sparse matrix of shape (S*A, S), or successors=."
# A fixed array with fewer non-zeros than this share is kept sparse.
SPARSE_SHARE = 0.2
# From this many probabilities in all, the nodes of a tree try to share their matrices.
LARGE_TREE = 2**20
ALL_LEGAL: Mask = np.empty(0, dtype=bool)


@runtime_checkable
class SparseMatrix(Protocol):
    """What is used of a scipy.sparse matrix, so that dense models need not import SciPy."""

    def tocsr(self) -> "csr_array | csr_matrix": ...


Matrix = ArrayLike | SparseMatrix | Rows
TransitionSource = Matrix | Sequence[SparseMatrix] | Scheduled[Matrix] | Callable[..., Matrix]


class Dynamics:
    """A model's transitions. `fixed` holds them whole where they do not depend on the density."""

    # Whose passes can read the rows that `forward` returns.
    crowd_type = Crowd

    def __init__(
        self,
        source: TransitionSource,
        successors: ArrayLike | None,
        timeline: Timeline,
        shape: tuple[int, int],
        legal: Mask | None,
    ) -> None:
        n_states, n_actions = shape
        self._timeline, self._legal = timeline, legal
        self._shape: tuple[int, ...] = (n_states, n_actions, n_states)
        self._successors = DENSE
        if successors is not None:
            pattern = np.asanyarray(successors)
            if pattern.ndim != 3 or pattern.shape[:2] != shape or not pattern.size:
                raise ValueError(
                    f"successors must have shape ({n_states}, {n_actions}, K), got {pattern.shape}"
                )
            if legal is not None:
                pattern = np.where(
                    np.expand_dims(legal[timeline.first_nodes[:-1]].any(axis=0), -1), pattern, 0
                )
            self._shape = pattern.shape
            self._successors = checks.indices("a successor", pattern, n_states).astype(np.int32).ravel()
        self._starts = np.arange(n_states * n_actions + 1) * self._shape[2]
        self.most_entries = self._starts.item(-1)
        self._latest_pattern: tuple[Ints, Successors] = (self._starts[:0], DENSE)
        self._function = source if callable(source) else None
        if self._function is not None:
            timeline.require_takes_shock("the transition", self._function, "h", "mu")
        self.fixed = None if callable(source) else self._read_fixed(source)
        self.unrolled = self._unrolling()

    @property
    def pattern(self) -> Ints | None:
        """The `successors` (S, A, K), if they were given."""
        return self._successors.reshape(self._shape).astype(np.int64) if len(self._successors) else None

    def frozen(self, rows: EpisodeRows) -> "Dynamics":
        """A copy whose transitions are `rows` at every density."""
        frozen = copy.copy(self)
        if (rows.probabilities == rows.probabilities[0]).all() and len(rows.starts) == 1:
            rows = rows._replace(probabilities=rows.probabilities[:1], matrices=np.zeros_like(rows.matrices))
            if np.count_nonzero(rows.probabilities) < SPARSE_SHARE * rows.probabilities.size:
                rows = EpisodeRows.stack([rows.at(0).without_zeros()])._replace(matrices=rows.matrices)
        frozen._function, frozen.fixed = None, rows
        frozen.unrolled = frozen._unrolling()
        for cached in ("large", "joined"):
            vars(frozen).pop(cached, None)
        return frozen

    @cached_property
    def large(self) -> LargeMoves | None:
        """Quicker forms of fixed, sparse transitions, in a game that is large enough to repay them."""
        return None if self.fixed is None else LargeMoves.of(self.fixed, self._shape[0])

    @cached_property
    def joined(self) -> Rows:
        """Fixed transitions as one matrix, from which one call draws for agents at any nodes."""
        assert self.fixed is not None
        return self.fixed.end_to_end()

    def _unrolling(self) -> tuple[Unroll, Unroll]:
        width = self._shape[2] if len(self._successors) else 0
        if self.fixed is not None:
            width = self.fixed.common_width()
        entries = self._timeline.n_nodes * self._shape[0] * self._shape[1]
        return unroll(self._shape[1], entries), unroll(width, entries)

    def at(self, node: int, density: Floats) -> Rows:
        """The checked transitions at a node. The function may keep or change `density`."""
        if self.fixed is not None:
            return self.fixed.at(node)
        return self._read_at(node, self._call(node, density), 1)

    def at_each(self, nodes: Ints, densities: Floats) -> EpisodeRows:
        """`at` for n nodes and densities, where the transitions are not fixed."""
        written, others = self._room_for(len(nodes)), {}
        for i, (node, density) in enumerate(zip(nodes.tolist(), densities.copy(), strict=True)):
            matrix = self._call(node, density)
            if len(written) and self._fits(matrix):
                written[i] = matrix.ravel()
                if kernels.first_bad_row(self._starts, written[i], self._legal_rows(node)) < 0:
                    continue
            others[i] = self._read_at(node, matrix, len(nodes))
        return self._collected(written, others, len(nodes))

    def push_each(self, nodes: Ints, densities: Floats, occupancy: Floats) -> Floats:
        """The next densities (n, S) of n populations, given the shares (n, S, A) that take each action.

        The function may keep or change `densities`.
        """
        # Each population is a root of one tree, and its occupancy serves as its rule on a density of ones.
        flow = np.zeros((len(nodes) + 1, self._shape[0]))
        flow[0] = 1
        if self.fixed is not None:
            starts, successors, probabilities, matrices = self.fixed
            rows = (starts, successors, probabilities, matrices[nodes])
            kernels.forward(*rows, np.full(len(nodes), -1), occupancy, flow, (), ())
        else:
            for i, node in enumerate(nodes.tolist()):
                kernels.push(*self.at(node, densities[i]), occupancy[i], flow[0], flow[i + 1], (), ())
        return flow[1:]

    def forward(self, policy: Floats, flow: Floats, by_state: bool) -> EpisodeRows:
        """Fill the zeros flow[1:] with the density after each node, and return the transitions met.

        This is Eq. 1 of Huang, Yardim and He.
        """
        parents = self._timeline.parents
        if self.fixed is not None:
            if self.large is not None:
                self.large.forward(parents, policy, flow)
            else:
                kernels.forward(*self.fixed, parents, policy, flow, *self.unrolled)
            return self.fixed
        is_large_tree = self._timeline.widest > 1 and len(policy) * self._starts[-1] >= LARGE_TREE
        shared = self._forward_sharing(policy, flow, by_state) if is_large_tree else None
        return shared or self._forward_by_node(policy, flow, by_state)

    def _forward_sharing(self, policy: Floats, flow: Floats, by_state: bool) -> EpisodeRows | None:
        """`forward` with one matrix for each step and shock, or None if the function gives them several.

        Most functions ignore the density, and a copy for each node of a tree would take gigabytes.
        """
        timeline = self._timeline
        _, matrices = np.unique(timeline.steps * timeline.n_shocks + timeline.shocks, return_inverse=True)
        given: dict[int, Floats] = {}
        read: dict[int, Rows] = {}
        for node, (parent, number) in enumerate(
            zip(timeline.parents.tolist(), matrices.tolist(), strict=True)
        ):
            present = flow[parent + 1]
            matrix = self._call(node, present.copy() if by_state else present[:, None] * policy[node])
            if type(matrix) is not np.ndarray or (
                number in given and not np.array_equal(matrix, given[number])
            ):
                flow[1:] = 0
                return None
            if number not in given:
                h, copies = timeline.steps.item(node), matrices.item(-1) + 1
                given[number], read[number] = (
                    matrix.copy(),
                    self._read(matrix, h, copies, self._legal_rows(node)),
                )
                if not len(self._successors) and np.count_nonzero(matrix) < SPARSE_SHARE * matrix.size:
                    read[number] = read[number].without_zeros()
            kernels.push(*read[number], policy[node], present, flow[node + 1], *self.unrolled)
        return EpisodeRows.stack([read[number] for number in sorted(read)])._replace(matrices=matrices)

    def _forward_by_node(self, policy: Floats, flow: Floats, by_state: bool) -> EpisodeRows:
        # Arrays, which most functions return, are checked and used in one compiled call.
        parents, written = self._timeline.parents, self._room_for(len(policy))
        places, pattern = written.reshape(-1, *self._shape), (self._starts, self._successors)
        others: dict[int, Rows] = {}
        for node, parent in enumerate(parents.tolist()):
            present = flow[parent + 1]
            matrix = self._call(node, present.copy() if by_state else present[:, None] * policy[node])
            if len(written) and self._fits(matrix):
                places[node] = matrix
                legal = self._legal_rows(node)
                if kernels.push_if_valid(
                    *pattern, written, legal, policy, flow, node, parent, *self.unrolled
                ):
                    continue
            others[node] = self._read_at(node, matrix, len(policy))
            kernels.push(*others[node], policy[node], present, flow[node + 1], *self.unrolled)
        return self._collected(written, others, len(policy))

    def _fits(self, matrix: Matrix) -> TypeGuard[Floats]:
        return type(matrix) is np.ndarray and matrix.shape == self._shape and matrix.dtype.kind != "c"

    def _room_for(self, n: int) -> Floats:
        """Where n results are copied if they are arrays. There is none past the limit, or for sparse ones."""
        size, is_sparse = self._starts.item(-1), len(self._latest_pattern[0]) > 0
        return np.empty((0 if is_sparse or n * size > checks.MAX_ENTRIES else n, size))

    def _collected(self, written: Floats, others: dict[int, Rows], n: int) -> EpisodeRows:
        pattern = self._starts, self._successors
        if not others:
            return EpisodeRows(self._starts[None], self._successors[None], written, np.arange(n))
        return EpisodeRows.stack([others.get(i) or Rows(*pattern, written[i]) for i in range(n)])

    def _call(self, node: int, density: Floats) -> Matrix:
        assert self._function is not None
        timeline = self._timeline
        h = timeline.steps.item(node)
        try:
            if timeline.n_shocks:
                return self._function(h, density, timeline.shocks.item(node))
            return self._function(h, density)
        except MemoryError as error:
            raise ValueError(f"the transition at step {h} does not fit in memory. {SPARSE_REMEDY}") from error

    def _legal_rows(self, node: int) -> Mask:
        return ALL_LEGAL if self._legal is None else self._legal[node].flatten()

    def _read_at(self, node: int, matrix: Matrix, copies: int) -> Rows:
        return self._read(matrix, self._timeline.steps.item(node), copies, self._legal_rows(node))

    def _read_fixed(self, source: Matrix | Sequence[SparseMatrix] | Scheduled[Matrix]) -> EpisodeRows:
        timeline = self._timeline
        schedule = source if isinstance(source, Scheduled) else _schedule_of(source, timeline.n_steps)
        used, examples, matrices = np.unique(
            schedule.by_node(timeline), return_index=True, return_inverse=True
        )
        steps = []
        for i, (phase, h) in enumerate(zip(used.tolist(), timeline.steps[examples].tolist(), strict=True)):
            legal = ALL_LEGAL
            if self._legal is not None:
                nodes = timeline.distinct_nodes
                legal = self._legal[nodes[matrices[nodes] == i]].any(axis=0).flatten()
            steps.append(self._read(schedule.tables[phase], h if len(used) > 1 else None, len(used), legal))
        non_zeros = max(np.count_nonzero(step.probabilities) for step in steps)
        if non_zeros < SPARSE_SHARE * len(steps[0].probabilities):
            steps = [step.without_zeros() for step in steps]
        return EpisodeRows.stack(steps)._replace(matrices=matrices)

    def _read(self, matrix: Matrix, h: int | None, copies: int, legal: Mask) -> Rows:
        if isinstance(matrix, Rows) or _is_sparse(matrix):
            rows = self._read_sparse(matrix, h)
        else:
            array = matrix if isinstance(matrix, np.ndarray) else checks.floats(_name(h), matrix)
            if array.shape != self._shape:
                raise ValueError(f"{_name(h)} must have shape {self._shape}, got {array.shape}")
            if copies * array.size > checks.MAX_ENTRIES:
                remedy = "" if len(self._successors) else SPARSE_REMEDY
                checks.refuse_oversize("the transitions", copies, array.size, remedy=remedy)
            if type(array) is not np.ndarray or array.dtype != np.float64:
                array = checks.floats(_name(h), array)
            rows = Rows(self._starts, self._successors, array.flatten())
        bad_row = kernels.first_bad_row(rows.starts, rows.probabilities, legal)
        if bad_row >= 0:
            checks.zero_rounded_negatives(rows.probabilities)
            bad_row = kernels.first_bad_row(rows.starts, rows.probabilities, legal)
        if bad_row >= 0:
            state, action = divmod(bad_row, self._shape[1])
            entries = rows.probabilities[rows.starts[bad_row] : rows.starts[bad_row + 1]]
            raise ValueError(f"{_name(h)} from state {state} by action {action} {_fault(entries)}")
        return rows

    def _read_sparse(self, matrix: Rows | SparseMatrix, h: int | None) -> Rows:
        n_states, n_actions, _ = self._shape
        if len(self._successors):
            raise ValueError(f"with successors=, {_name(h)} must be an array of shape {self._shape}")
        pattern: Sequence[np.ndarray]
        if isinstance(matrix, Rows):
            pattern, probabilities = matrix[:2], matrix.probabilities
        else:
            given, shape = matrix.tocsr(), (n_states * n_actions, n_states)
            if given.shape != shape:
                raise ValueError(f"{_name(h)}, being sparse, must have shape {shape}, got {given.shape}")
            pattern, probabilities = [given.indptr, given.indices], checks.floats(_name(h), given.data).copy()
        # Most functions keep one pattern. Sharing its arrays spares the check, and a copy for each step.
        latest = self._latest_pattern
        if not (np.array_equal(pattern[1], latest[1]) and np.array_equal(pattern[0], latest[0])):
            successors = checks.indices("a successor", pattern[1], n_states).astype(np.int32)
            self._latest_pattern = latest = pattern[0].astype(np.int64), successors
        return Rows(*latest, probabilities)


def _is_sparse(matrix: object) -> TypeGuard[SparseMatrix]:
    # Python caches this test, and not `isinstance` with a protocol.
    return type(matrix) is not np.ndarray and issubclass(type(matrix), SparseMatrix)


def _schedule_of(source: Matrix | Sequence[SparseMatrix], n_steps: int) -> Scheduled[Matrix]:
    """One matrix for all steps, or one for each."""
    by_step: Sequence[Matrix] | Floats
    if _is_sparse(source):
        return Scheduled([source], np.zeros(n_steps, dtype=np.int64))
    if isinstance(source, (list, tuple)) and any(map(_is_sparse, source)):
        by_step = source
    else:
        by_step = source if isinstance(source, np.ndarray) else checks.floats("transition", source)
        if by_step.ndim != 4:
            return Scheduled([by_step], np.zeros(n_steps, dtype=np.int64))
    if len(by_step) != n_steps:
        raise ValueError(
            f"a transition that varies by step must have length {n_steps} (the horizon), "
            f"got a wrong shape with length {len(by_step)}"
        )
    return Scheduled(by_step, np.arange(n_steps))


def _name(h: int | None) -> str:
    return "the transition" if h is None else f"the transition at step {h}"


def _fault(row: Floats) -> str:
    if not np.isfinite(row).all():
        return f"must be finite, but has {checks.NOT_FINITE}"
    if (row < 0).any():
        return f"has the negative probability {row.min():.6g}"
    return f"must sum to 1, but sums to {math.fsum(row):.9g}"
