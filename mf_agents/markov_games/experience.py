"""What is kept of the samples: counts over cells of them all, and a bounded buffer of the rarest."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from mf_agents.core.specs import GameSpec
from mf_agents.markov_games.decoders import StepDecoder
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_agents.markov_games.representation.search import SUSPECT, Fit
from mf_agents.planning.games.empirical import TransitionCounts
from mf_envs import checks, simplex
from mf_envs.checks import Floats, Ints
from mf_envs.storage import Storable

HELD_OUT = 0.25
BUFFER_ENTRIES = 2**25
SMALLEST_BUFFER, LARGEST_BUFFER = 2**11, 2**17
# A decoder is fitted again when the buffer has gained this much of each visited cell's count.
NOVELTY, NOVELTY_IF_COMPLETE = 0.25, 1.0


@dataclass(eq=False)
class Transitions(Storable, tag="gerl-transitions"):
    """n transitions of one step. `counted` marks those that lower the bonus: the paper's buffer D."""

    observations: Array
    actions: Ints
    rewards: Floats
    next_observations: Array
    counted: Array

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, rows: Ints | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})


@dataclass(eq=False)
class Buffer(Storable, tag="gerl-buffer"):
    """A weighted sample of all transitions so far: those with the least `keys`."""

    transitions: Transitions | None = None
    keys: Floats = field(default_factory=lambda: np.empty(0))
    held_out: Array = field(default_factory=lambda: np.empty(0, dtype=bool))
    offered: int = 0

    @property
    def is_whole(self) -> bool:
        return self.offered == len(self.keys)

    def offer(self, new: Transitions, weights: Floats, capacity: int, rng: np.random.Generator) -> float:
        """Take in what has priority, and return its total weight."""
        self.offered += len(new)
        size, keys = len(self.keys), rng.random(len(new)) / weights
        rows = np.flatnonzero(keys < (self.keys.max() if size == capacity else np.inf))
        freed = np.empty(0, dtype=np.int64)
        if size + len(rows) > capacity:
            losers = np.argpartition(np.concatenate([self.keys, keys[rows]]), capacity)[capacity:]
            freed, rows = np.sort(losers[losers < size]), np.delete(rows, losers[losers >= size] - size)
        if self.transitions is None:
            self.transitions = new[rows[:0]]

        def merged(old: Array, added: Array) -> Array:
            old[freed] = added[: len(freed)]
            return np.concatenate([old, added[len(freed) :]]) if len(added) > len(freed) else old

        columns = zip(vars(self.transitions).values(), vars(new[rows]).values(), strict=True)
        self.transitions = Transitions(*(merged(old, added) for old, added in columns))
        self.keys = merged(self.keys, keys[rows])
        self.held_out = merged(self.held_out, rng.random(len(rows)) < HELD_OUT)
        return float(weights[rows].sum())

    def by_priority(self, limit: int | None = None) -> tuple[Transitions, Array]:
        """Transitions in order of priority, and which of them are held out."""
        assert self.transitions is not None
        rows = np.argsort(self.keys)[:limit]
        return self.transitions[rows], self.held_out[rows]


@dataclass(eq=False)
class Experience(Storable, tag="gerl-experience"):
    """Each step's buffer, decoder and counts. `fits` has a further, blind entry for the end."""

    buffers: list[Buffer]
    fits: list[Fit]
    counts: list[TransitionCounts]
    novelty: Floats

    @classmethod
    def empty(cls, spec: GameSpec, blind: StepDecoder) -> "Experience":
        steps, sizes = range(spec.horizon), (1, math.prod(spec.action_counts), spec.n_players, blind.sizes)
        counts = [TransitionCounts.empty(*sizes) for _ in steps]
        return cls([Buffer() for _ in steps], [Fit(blind)] * (spec.horizon + 1), counts, np.zeros(len(steps)))

    @property
    def decoders(self) -> tuple[StepDecoder, ...]:
        return tuple(fit.decoder for fit in self.fits[:-1])

    @property
    def start(self) -> Floats:
        """The frequencies of the first step's cells."""
        return simplex.normalise(self.counts[0].visits.sum(axis=1))

    def count(self, h: int, new: Transitions, cells: Ints | None = None) -> tuple[Floats, Ints]:
        """Count transitions of step h. Returns how rare each one's cell and action is, and its next cell."""
        cells = self.fits[h].decoder.cells(new.observations) if cells is None else cells
        next_cells = self.fits[h + 1].decoder.cells(new.next_observations)
        pairs = self.counts[h].add(cells, new.actions, new.rewards, next_cells, new.counted)
        return (1 / np.maximum(self.counts[h].visits, 1)).take(pairs), next_cells

    def add_episodes(self, steps: list[Transitions], capacity: int, rng: np.random.Generator) -> None:
        """Add each step's transitions, where row i of every step is one episode."""
        cells, earlier = None, np.zeros(len(steps[0]))
        for h, new in enumerate(steps):
            rarity, cells = self.count(h, new, cells)
            # What follows a rare step may be a state that the decoder has yet to tell apart.
            self.novelty[h] += self.buffers[h].offer(new, np.maximum(rarity, earlier), capacity, rng)
            earlier = rarity

    def is_stale(self, h: int) -> bool:
        share = NOVELTY_IF_COMPLETE if self.fits[h].complete else NOVELTY
        return bool(self.novelty[h] > share * np.count_nonzero(self.counts[h].visits))

    def install(self, h: int, fit: Fit) -> None:
        """Make `fit` the step's decoder. Counts of samples that the buffers dropped survive if it is the
        old decoder in all but name; they are given up only for a decoder that is surely better."""
        old, self.novelty[h] = self.fits[h], 0
        touched = range(max(0, h - 1), h + 1)
        if fit.decoder is not old.decoder and not all(self.buffers[k].is_whole for k in touched):
            kept = self.buffers[h].transitions
            assert kept is not None
            if (renamed := fit.decoder.renamed_as(old.decoder, kept.observations)) is not None:
                self.fits[h] = replace(fit, decoder=renamed)
                return
            if not fit.settled and fit.gain < SUSPECT:
                return
        self.fits[h] = fit
        if fit.decoder is not old.decoder:
            for k in touched:
                self._recount(k)

    def restart(self, decoders: list[StepDecoder]) -> None:
        """Replace every step's decoder, and count again what the buffers hold."""
        self.fits[:-1] = map(Fit, decoders)
        for h in range(len(decoders)):
            self._recount(h)

    def _recount(self, h: int) -> None:
        decoder, following = self.fits[h].decoder, self.fits[h + 1].decoder
        _, n_actions, n_players = self.counts[h].rewards.shape
        self.counts[h] = TransitionCounts.empty(decoder.n_cells, n_actions, n_players, following.sizes)
        if (kept := self.buffers[h].transitions) is not None:
            self.count(h, kept)


def buffer_capacity(spec: GameSpec, buffer_size: int | None) -> int:
    """The transitions that each step's buffer may hold."""
    width = 2 * (spec.n_features + spec.n_players + 3)
    roomy = np.clip(BUFFER_ENTRIES // (spec.horizon * width), SMALLEST_BUFFER, LARGEST_BUFFER)
    capacity = buffer_size or int(roomy)
    checks.refuse_oversize("the buffers", spec.horizon, capacity, width, remedy="Lower buffer_size.")
    return capacity
