"""Probe episodes, reduced to counts and reward moments. Only what was visited takes memory."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mf_agents.core.requests import ProbeEpisodes
from mf_agents.core.specs import MeanFieldSpec
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.storage import Storable


class FlatEpisodes:
    """The steps that were really played in a reply, as flat arrays.

    Continuous states become their grid cells. Where an episode ends early, its successor is S.
    """

    def __init__(self, spec: MeanFieldSpec, episodes: ProbeEpisodes) -> None:
        n_episodes, horizon = episodes.actions.shape
        points = episodes.states.reshape(n_episodes * (horizon + 1), *episodes.states.shape[2:])
        states = spec.observer.cells(points).reshape(n_episodes, horizon + 1)
        steps = np.broadcast_to(np.arange(horizon), (n_episodes, horizon))
        lengths = horizon if episodes.lengths is None else episodes.lengths[:, None]
        self.played = played = steps < lengths
        self.first_states: Floats = np.bincount(states[:, 0], minlength=spec.n_states).astype(np.float64)
        self.nodes: Ints = (steps if episodes.nodes is None else episodes.nodes)[played]
        self.states: Ints = states[:, :-1][played]
        self.actions: Ints = episodes.actions[played]
        self.rewards: Floats = episodes.rewards[played].astype(np.float64)
        ends_early = (steps == lengths - 1) & (lengths < horizon)
        self.successors: Ints = np.where(ends_early, spec.n_states, states[:, 1:])[played]
        self.masks: Mask | None = None if episodes.masks is None else episodes.masks[played]
        self.rows: Ints = (self.nodes * spec.n_states + self.states) * spec.n_actions + self.actions


@dataclass(frozen=True, eq=False)
class Visits(Storable, tag="visits"):
    """One entry for each distinct transition, sorted by row. A row is a flat index into (nodes, S, A).

    Attributes:
        rows: The row that was played.
        successors: The state that followed, or S if the episode ended early.
        counts: How often.
        means: The mean reward of those samples.
        scatters: The sum of their rewards' squared distances from that mean.
    """

    rows: Ints
    successors: Ints
    counts: Floats
    means: Floats
    scatters: Floats

    @classmethod
    def none(cls) -> Self:
        indices, numbers = np.zeros(0, dtype=np.int64), np.zeros(0)
        return cls(indices, indices, numbers, numbers, numbers)

    @classmethod
    def of(cls, steps: FlatEpisodes) -> Self:
        ones = np.ones(len(steps.rows))
        return cls(steps.rows, steps.successors, ones, steps.rewards, 0 * ones).merged()

    def __add__(self, other: Self) -> Self:
        columns = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(np.concatenate, columns)).merged()

    def merged(self) -> Self:
        """The same samples, sorted, with the entries of one transition made one."""
        keys = self.rows * (int(self.successors.max(initial=0)) + 1) + self.successors
        distinct, entries = np.unique(keys, return_inverse=True)
        examples = np.empty(len(distinct), dtype=np.int64)
        examples[entries] = np.arange(len(keys))
        moments = pooled_moments(entries, examples, self.counts, self.means, self.scatters)
        return type(self)(self.rows[examples], self.successors[examples], *moments)


def group_sums(groups: Ints, values: Floats) -> Floats:
    return np.bincount(groups, values).astype(np.float64, copy=False)


def pooled_moments(
    groups: Ints, examples: Ints, counts: Floats, means: Floats, scatters: Floats
) -> tuple[Floats, Floats, Floats]:
    """Each group's count, mean and scatter, from those of its parts. `examples` names one part of each."""
    totals = group_sums(groups, counts)
    # Sums are taken around one of the means, so that equal rewards of any size have no scatter.
    offsets = means - means[examples][groups]
    shifts = np.bincount(groups, counts * offsets) / totals
    squares = scatters + counts * (offsets - shifts[groups]) ** 2
    return totals, means[examples] + shifts, group_sums(groups, squares)


@dataclass(frozen=True, eq=False)
class SeenMasks(Storable, tag="seen-masks"):
    """The actions that the env allowed on the latest visit to each node and state.

    Attributes:
        allowed: (nodes, S, A). Where there was no visit, all that the spec declares legal.
        visited: (nodes, S).
    """

    allowed: Mask
    visited: Mask

    @classmethod
    def declared(cls, spec: MeanFieldSpec) -> Self:
        return cls(spec.uniform() > 0, np.zeros(spec.policy_shape[:2], dtype=bool))

    def after(self, steps: FlatEpisodes) -> Self:
        allowed, visited = self.allowed.copy(), self.visited.copy()
        allowed[steps.nodes, steps.states] = True if steps.masks is None else steps.masks
        visited[steps.nodes, steps.states] = True
        return type(self)(allowed, visited)

    def likely(self) -> Mask:
        """`allowed`, with an unvisited node taken to forbid all that its state forbade at other nodes."""
        guess = self.allowed & self.allowed.all(axis=0, where=self.visited[..., None])
        return np.where((self.visited | ~guess.any(axis=-1))[..., None], self.allowed, guess)


def policy_of(occupancy: Floats, elsewhere: Floats) -> Floats:
    """The policy that has this (nodes, S, A) occupancy. In states without mass it is `elsewhere`."""
    mass = occupancy.sum(axis=-1, keepdims=True)
    return np.divide(occupancy, mass, out=elsewhere.copy(), where=mass > 1e-250)
