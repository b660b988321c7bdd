"""The nodes over which a mean-field model runs: a chain of steps, a tree of shocks, or one node for ever."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.numerics import sampling
from mf_envs.numerics.compiling import compiled

MAX_TREE_NODES = 2**20
COUNTED_NODES = 10**40
# A stationary game's episodes are truncated once a reward counts for less than this.
TRUNCATED_WEIGHT = 1e-3

# What the backward sweep takes of a timeline.
Links = tuple[Ints, Ints, Floats, Floats, float, int]


class TreeTooLargeError(ValueError):
    """A table with a row for each history of shocks was needed, and there are too many."""


@dataclass(frozen=True, eq=False, init=False)
class Shocks:
    """Common noise: a Markov chain z_0, z_1, … on the values 0 … Z-1, which all agents see.

    Args:
        initial: The distribution (Z,) of z_0.
        transition: The probabilities (Z, Z) of the next shock, with a row for each present one.
            They may vary by step, as (H-1, Z, Z).

    Example:
        >>> weather = Shocks(initial=[1, 0], transition=[[0.8, 0.2], [0.5, 0.5]])
    """

    initial: Floats
    transition: Floats

    def __init__(self, initial: ArrayLike, transition: ArrayLike) -> None:
        first = checks.distributions("the shocks' initial", initial)
        following = checks.distributions("the shocks' transition", transition)
        if first.ndim != 1:
            raise ValueError(f"the shocks' initial must have shape (Z,), got {first.shape}")
        if following.ndim not in (2, 3) or following.shape[-2:] != (len(first), len(first)):
            raise ValueError(
                f"with {len(first)} shocks, their transition must have shape (Z, Z) or (H-1, Z, Z) "
                f"for Z = {len(first)}, got {following.shape}"
            )
        object.__setattr__(self, "initial", checks.read_only(first))
        object.__setattr__(self, "transition", checks.read_only(following))

    @classmethod
    def ar1(cls, rho: float, sigma: float, n: int = 7) -> "Shocks":
        """Rouwenhorst's chain for x' = rho·x + sigma·ε, with ε standard normal. Shock z means `values[z]`.

        Its n evenly spaced values have the process's variance and autocorrelation exactly. It starts
        at the middle value, 0, or for an even n at either of the two middle ones.

        Example:
            >>> Shocks.ar1(0.6, 0.4, n=5).values
            array([-1. , -0.5,  0. ,  0.5,  1. ])
        """
        if abs(checks.real_number("rho", rho)) >= 1:
            raise ValueError(f"rho must lie strictly between -1 and 1, got {rho!r}")
        sigma, n = checks.real_number("sigma", sigma, 0), checks.whole_number("n", n, 2)
        checks.refuse_oversize("the shocks' transition", n, n, limit=MAX_TREE_NODES)
        # The shock counts the heads among n - 1 coins, each of which keeps its side with one probability.
        keep, kept = (1 + rho) / 2, [np.ones(1)]
        for _ in range(n - 1):
            kept.append(np.convolve(kept[-1], [1 - keep, keep]))
        transition = [np.convolve(kept[heads], kept[n - 1 - heads][::-1]) for heads in range(n)]
        shocks = cls(np.bincount([(n - 1) // 2, n // 2], minlength=n) / 2, transition)
        spacing = 2 * sigma / math.sqrt((n - 1) * (1 - rho**2))
        vars(shocks)["values"] = checks.read_only(spacing * (np.arange(n) - (n - 1) / 2))
        return shocks

    @cached_property
    def values(self) -> Floats:
        """(Z,) the number that each shock stands for: that of `ar1`, or else the shock itself."""
        return checks.read_only(np.arange(len(self.initial), dtype=np.float64))

    def by_step(self, horizon: int) -> Floats:
        """The transitions (H-1, Z, Z)."""
        if self.transition.ndim == 3 and len(self.transition) != horizon - 1:
            raise ValueError(
                f"shocks that vary by step need H-1 = {horizon - 1} transitions, got {len(self.transition)}"
            )
        return np.broadcast_to(self.transition, (horizon - 1, *self.transition.shape[-2:]))


class Timeline:
    """Each node is one row of a policy's table. Nodes are ordered by step, and then by their histories.

    A tree of shocks that is too large for such a table is not listed. Its histories then merge into one
    node for each pair of a step and a shock, which are all that a model's functions see. That serves for
    calling these and for drawing paths, and whatever needs the tree raises `TreeTooLargeError`.

    Args:
        row_size: The numbers in one row of a table, S·A.

    Attributes:
        horizon: The number of steps, or None in a stationary game.
        episode_length: The horizon, or the step at which a stationary game's episodes are truncated.
        n_shocks: The number of values that the shock takes, or 0 without common noise.
        is_listed: Whether each history has a node of its own. Without common noise it has.
        steps, shocks: Each node's step and its latest shock.
        first_nodes: The nodes of step h are first_nodes[h] … first_nodes[h + 1] - 1.
    """

    steps: Ints
    shocks: Ints

    def __init__(
        self, horizon: int | None, discount: float = 1.0, shocks: Shocks | None = None, row_size: int = 1
    ) -> None:
        self.horizon = None if horizon is None else checks.whole_number("horizon", horizon)
        self.discount = checks.real_number("discount", discount, 0, 1)
        self.stationary = horizon is None
        self._n_histories = count_nodes(self.horizon, self.discount, shocks)
        self._most_nodes = min(MAX_TREE_NODES, checks.MAX_ENTRIES // row_size)
        self.is_listed = shocks is None or self._n_histories <= self._most_nodes
        self.n_steps = self.horizon or 1
        self.episode_length = self.horizon or _truncation(self.discount)
        self.n_shocks, self._chain = 0 if shocks is None else len(shocks.initial), shocks
        self._tree: tuple[Ints, Floats, Floats] | None = None
        if shocks is None:
            self.steps = np.arange(self._n_histories)
            self.shocks = np.zeros_like(self.steps)
            self._tree = self.steps - 1, np.ones(self.n_steps), np.ones(self.n_steps)
        elif self.is_listed:
            self._grow(shocks)
        else:
            self.steps, self.shocks = np.nonzero(_occurring(shocks, self.n_steps))
        self.n_nodes = len(self.steps)
        self.first_nodes = np.searchsorted(self.steps, np.arange(self.n_steps + 1))
        self.nodes: Ints = np.arange(self.n_nodes)
        self.leaves = self.nodes[self.first_nodes[-2] :]
        self.widest = int(np.diff(self.first_nodes).max())
        self.total_weight = float(
            (self.weights if self.is_listed else self.discount ** np.arange(self.n_steps)).sum()
        )

    def require_listed(self) -> None:
        if not self.is_listed:
            self._refuse()

    @cached_property
    def parents(self) -> Ints:
        """Each node's parent, or -1 at step 0."""
        return (self._tree or self._refuse())[0]

    @cached_property
    def branching(self) -> Floats:
        """Each node's probability, given its parent."""
        return (self._tree or self._refuse())[1]

    @cached_property
    def probabilities(self) -> Floats:
        """The probability of reaching each node."""
        return (self._tree or self._refuse())[2]

    @cached_property
    def weights(self) -> Floats:
        """What each node's reward counts for in the return."""
        weights = self.probabilities * self.discount**self.steps
        return weights / (1 - self.discount) if self.stationary else weights

    @cached_property
    def first_children(self) -> Ints:
        """Node n's children are first_children[n] … first_children[n + 1] - 1."""
        return np.searchsorted(self.parents, np.arange(self.n_nodes + 1))

    @property
    def links(self) -> Links:
        return self.parents, self.first_children, self.branching, self.weights, self.discount, self.widest

    @cached_property
    def histories(self) -> "Histories":
        return Histories(self)

    @cached_property
    def pair_nodes(self) -> Ints:
        """(H, Z) the first node with each step and latest shock, or -1. Without common noise Z is 1."""
        nodes = np.full((self.n_steps, max(self.n_shocks, 1)), self.n_nodes)
        np.minimum.at(nodes.ravel(), self.steps * nodes.shape[1] + self.shocks, self.nodes)
        return np.where(nodes < self.n_nodes, nodes, -1)

    @cached_property
    def distinct_nodes(self) -> Ints:
        """One node for each pair of a step and a shock that occurs."""
        return self.pair_nodes[self.pair_nodes >= 0]

    def values_ahead(self, values: Floats, terminal: Floats | float = 0.0) -> Floats:
        """What each state is worth (nodes, S) on arrival after each node, discounted to that node."""
        if self.stationary:
            return self.discount * values
        ahead, first_leaf = np.empty_like(values), self.leaves[0]
        ahead[first_leaf:] = terminal
        if self.widest == 1:
            ahead[:-1] = self.branching[1:, None] * values[1:]
        elif first_leaf:
            weighted = self.branching[:, None] * values
            ahead[:first_leaf] = np.add.reduceat(weighted, self.first_children[:first_leaf])
        return self.discount * ahead

    def node(self, h: int, shock: int | None = None) -> int:
        """The first node with this step and latest shock, which are all that a model's functions see."""
        h = checks.index("step", h, self.n_steps)
        if not self.n_shocks:
            if shock is not None:
                raise ValueError("this model has no common noise, so it takes no shock")
            return h
        if shock is None:
            raise ValueError("this model has common noise, so the shock must be given")
        node = self.pair_nodes.item(h, checks.index("shock", shock, self.n_shocks))
        if node < 0:
            raise ValueError(f"the shock {shock} never occurs at step {h}")
        return node

    def shock_at(self, node: int) -> tuple[int, ...]:
        """The last arguments of a model's functions at this node: its shock, if there is common noise."""
        return (self.shocks.item(node),) if self.n_shocks else ()

    def path(self, history: ArrayLike) -> Ints:
        """The nodes that the shocks (z_0, …, z_h) pass through."""
        shocks = checks.indices("a shock", history, max(self.n_shocks, 1))
        if shocks.ndim != 1 or not 0 < len(shocks) <= self.n_steps:
            raise ValueError(f"a history must list from 1 to {self.n_steps} shocks, got shape {shocks.shape}")
        starts, children, _ = self._children
        nodes = [-1]
        for h, shock in enumerate(shocks.tolist()):
            options = children[starts[nodes[-1] + 1] : starts[nodes[-1] + 2]]
            if not len(matches := options[self.shocks[options] == shock]):
                raise ValueError(f"this history never occurs: its shock {shock} at step {h} is impossible")
            nodes.append(matches.item())
        return np.array(nodes[1:])

    def require_takes_shock(self, name: str, function: Callable[..., object], *others: str) -> None:
        """Under common noise, refuse a model's function that has no argument for the shock."""
        if self.n_shocks:
            checks.require_takes_shock(name, function, *others)

    def draw_paths(self, n: int, rng: np.random.Generator) -> Ints:
        """The nodes (episode_length, n) of n independent episodes. Only common noise draws from `rng`."""
        if not self.n_shocks:
            return self._only_path if n == 1 else np.broadcast_to(self._only_path, (self.episode_length, n))
        return _walk(*self._children, rng.random((self.episode_length, n)))

    @cached_property
    def _only_path(self) -> Ints:
        return np.broadcast_to(self.nodes[:, None], (self.episode_length, 1))

    @cached_property
    def _children(self) -> tuple[Ints, sampling.Successors, Floats]:
        """With their probabilities, in compressed rows: the roots, and in row n + 1 those of node n."""
        if self._chain is None or self.is_listed:
            return np.append(0, self.first_children), self.nodes.astype(np.int32), self.branching
        inner = self.nodes[: self.leaves[0]]
        checks.refuse_oversize("the shocks' transitions", len(inner), self.n_shocks)
        following = self._chain.by_step(self.n_steps)[self.steps[inner], self.shocks[inner]]
        rows = np.vstack([self._chain.initial, following])
        origins, shocks = np.nonzero(rows)
        children = self.pair_nodes[np.append(0, self.steps[inner] + 1)[origins], shocks]
        return (
            origins.searchsorted(np.arange(len(rows) + 1)),
            children.astype(np.int32),
            rows[origins, shocks],
        )

    def _refuse(self) -> NoReturn:
        at_least = "at least " if self._n_histories > COUNTED_NODES else ""
        raise TreeTooLargeError(
            f"this needs a table over the tree of shocks, which would have {at_least}{self._n_histories:,} "
            f"nodes; the limit is {self._most_nodes:,}. A policy that reads the crowd needs no table: write "
            'an mf_envs.MasterPolicy or learn one with mf_agents.solve(model, "master"), and score it with '
            "mf_agents.bound_exploitability. Or shorten the horizon, or let the shock change at fewer steps."
        )

    def _grow(self, shocks: Shocks) -> None:
        latest = np.flatnonzero(shocks.initial)
        branching = reach = shocks.initial[latest]
        levels, first = [(np.full(len(latest), -1), latest, branching, reach)], 0
        for transition in shocks.by_step(self.n_steps):
            rows = transition[latest]
            parents, latest = np.nonzero(rows)
            branching = rows[parents, latest]
            reach = reach[parents] * branching
            levels.append((first + parents, latest, branching, reach))
            first += len(rows)
        self.steps = np.repeat(np.arange(self.n_steps), [len(level[0]) for level in levels])
        all_parents, self.shocks, *chances = map(np.concatenate, zip(*levels, strict=True))
        self._tree = all_parents, chances[0], chances[1]


class Histories(Sequence[tuple[int, ...]]):
    """Each node's shocks (z_0, …, z_h), as a list whose items are made on demand. Without noise all are 0."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._parents = timeline, timeline.parents

    def __len__(self) -> int:
        return len(self._parents)

    def __getitem__(self, node: Any) -> Any:
        if isinstance(node, slice):
            return [self[each] for each in range(len(self))[node]]
        node, backwards = range(len(self))[node], []
        while node >= 0:
            backwards.append(self._timeline.shocks.item(node))
            node = self._parents.item(node)
        return tuple(reversed(backwards))

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        shocks, parents = self._timeline.shocks.tolist(), self._parents.tolist()
        level: dict[int, tuple[int, ...]] = {-1: ()}
        for nodes in itertools.starmap(range, itertools.pairwise(self._timeline.first_nodes.tolist())):
            level = {node: (*level[parents[node]], shocks[node]) for node in nodes}
            yield from level.values()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Histories) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def index(self, history: Any, start: int = 0, stop: int | None = None) -> int:
        if (node := self._timeline.path(history).item(-1)) not in range(len(self))[start:stop]:
            raise ValueError(f"{history} is not among these histories")
        return node


def count_nodes(horizon: int | None, discount: float, shocks: Shocks | None) -> int:
    """The number of histories, found without listing them. The count stops soon after `COUNTED_NODES`."""
    if shocks is not None and not isinstance(shocks, Shocks):
        raise TypeError(
            f"shocks must be an mf_envs.Shocks(initial, transition), got a {type(shocks).__name__}"
        )
    if horizon is None:
        if checks.real_number("discount", discount, 0, 1) == 1:
            raise ValueError("a stationary game (horizon=None) needs a discount below 1")
        if shocks is not None:
            raise ValueError("under common noise the population never settles, so shocks= needs a horizon")
        return 1
    horizon = checks.whole_number("horizon", horizon)
    if shocks is None:
        return horizon
    checks.refuse_oversize("the shocks of all steps", horizon, len(shocks.initial), limit=MAX_TREE_NODES)
    # Python's integers keep the count exact.
    ending_in = (shocks.initial > 0).astype(object)
    nodes = ending_in.sum()
    for transition in shocks.by_step(horizon):
        if nodes > COUNTED_NODES:
            break
        ending_in = ending_in @ (transition > 0)
        nodes += ending_in.sum()
    return int(nodes)


def _occurring(shocks: Shocks, horizon: int) -> Mask:
    """(H, Z) whether each shock can occur at each step."""
    occurs = [shocks.initial > 0]
    for transition in shocks.by_step(horizon):
        occurs.append(occurs[-1] @ transition > 0)
    return np.array(occurs)


@compiled
def _walk(starts: Ints, children: sampling.Successors, branching: Floats, uniforms: Floats) -> Ints:
    paths = np.empty(uniforms.shape, dtype=np.int64)
    for h in range(len(paths)):
        for i in range(len(paths[h])):
            row = paths[h - 1, i] + 1 if h else 0
            paths[h, i] = sampling.draw_successor(starts, children, branching, row, uniforms[h, i])
    return paths


def _truncation(discount: float) -> int:
    return math.ceil(math.log(TRUNCATED_WEIGHT) / math.log(max(discount, TRUNCATED_WEIGHT)))


# Fixed transitions or rewards that change with the step or the shock, but not with the density.

Table = TypeVar("Table", covariant=True)


@dataclass(frozen=True, eq=False)
class Scheduled(Generic[Table]):
    """A few fixed tables, and which of them applies when. It stands for a `transition` or a `reward`.

    Args:
        tables: K transitions, dense or sparse, or K rewards of shape (S, A).
        phases: The number of the table at each step, as (H,). Under common noise it may be (H, Z),
            by step and shock, or (1, Z) if only the shock matters.

    Example:
        >>> sunny, rainy = np.ones((3, 2)), np.zeros((3, 2))
        >>> reward = Scheduled([sunny, rainy], phases=[[0, 1]])
    """

    tables: Sequence[Table] | Floats
    phases: ArrayLike

    def by_node(self, timeline: Timeline) -> Ints:
        """The number of each node's table."""
        phases = checks.indices("a phase", self.phases, len(self.tables))
        steps, shocks = timeline.n_steps, timeline.n_shocks
        shapes = [(steps,), (steps, shocks), (1, shocks)] if shocks else [(steps,)]
        if phases.shape not in shapes:
            raise ValueError(f"phases must have shape {' or '.join(map(str, shapes))}, got {phases.shape}")
        by_step_and_shock = np.broadcast_to(phases.reshape(len(phases), -1), (steps, max(shocks, 1)))
        return by_step_and_shock[timeline.steps, timeline.shocks]
