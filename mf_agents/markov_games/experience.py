"""What is kept of the samples: counts over cells of them all, and a bounded buffer of the rarest."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from mf_agents.markov_games.decoders import Decoder
from mf_agents.markov_games.representation.fitting import SUSPECT, Fit
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_envs.checks import Floats, Ints
from mf_envs.storage import Storable

HELD_OUT = 0.25
# A decoder is fitted again when the buffer has gained this much of each visited cell's count.
NOVELTY, NOVELTY_IF_COMPLETE = 0.25, 1.0


@dataclass(eq=False)
class Transitions(Storable):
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
class Buffer(Storable):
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

    def foremost(self, limit: int | None = None) -> tuple[Transitions, Array]:
        """Transitions in order of priority, and which of them are held out."""
        assert self.transitions is not None
        rows = np.argsort(self.keys)[:limit]
        return self.transitions[rows], self.held_out[rows]


@dataclass(eq=False)
class Tally(Storable):
    """Sufficient statistics of one step, by cell and joint action.

    Attributes:
        visits: (C, A), and `counted` those of them that lower the bonus.
        rewards: (C, A, M) sums, and `squares` the sums of their squares.
        arrivals: For each factor of the next state, the counts (C, A, C′) of its cells.
    """

    visits: Floats
    counted: Floats
    rewards: Floats
    squares: Floats
    arrivals: list[Floats]

    @classmethod
    def empty(cls, decoder: Decoder, following: Decoder, n_actions: int, n_players: int) -> "Tally":
        shape = (decoder.n_cells, n_actions)
        arrivals = [np.zeros((*shape, size)) for size in following.sizes]
        rewards, squares = np.zeros((*shape, n_players)), np.zeros((*shape, n_players))
        return cls(np.zeros(shape), np.zeros(shape), rewards, squares, arrivals)

    def add(self, cells: Ints, transitions: Transitions, next_cells: Ints) -> Ints:
        """Count the transitions, and return the flat index of each one's cell and action."""
        pairs = cells * self.visits.shape[1] + transitions.actions

        def total(weights: Array | None = None) -> Array:
            return np.bincount(pairs, weights, self.visits.size).reshape(self.visits.shape)

        visits = total()
        self.visits += visits
        self.counted += visits if transitions.counted.all() else total(transitions.counted)
        for player, rewards in enumerate(np.ascontiguousarray(transitions.rewards.T)):
            self.rewards[..., player] += total(rewards)
            self.squares[..., player] += total(rewards * rewards)
        sizes = [counts.shape[-1] for counts in self.arrivals]
        factors = np.unravel_index(next_cells, sizes) if len(sizes) > 1 else [next_cells]
        for counts, local in zip(self.arrivals, factors, strict=True):
            counts += np.bincount(pairs * counts.shape[-1] + local, minlength=counts.size).reshape(
                counts.shape
            )
        return pairs


@dataclass(eq=False)
class Experience(Storable):
    """Each step's buffer, decoder and tally. `fits` has a further, blind entry for the end."""

    buffers: list[Buffer]
    fits: list[Fit]
    tallies: list[Tally]
    novelty: Floats

    @classmethod
    def empty(cls, horizon: int, blind: Fit, n_actions: int, n_players: int) -> "Experience":
        tallies = [Tally.empty(blind.decoder, blind.decoder, n_actions, n_players) for _ in range(horizon)]
        return cls([Buffer() for _ in range(horizon)], [blind] * (horizon + 1), tallies, np.zeros(horizon))

    @property
    def decoders(self) -> tuple[Decoder, ...]:
        return tuple(fit.decoder for fit in self.fits)

    def absorb(
        self, steps: list[Transitions], chained: bool, capacity: int, rng: np.random.Generator
    ) -> None:
        """Add each step's transitions. They are `chained` if row i of every step is one episode."""
        decoders, next_cells, earlier = self.decoders, None, None
        for h, (new, tally) in enumerate(zip(steps, self.tallies, strict=True)):
            if not len(new):
                continue
            cells = next_cells if chained and next_cells is not None else decoders[h].cells(new.observations)
            next_cells = decoders[h + 1].cells(new.next_observations)
            pairs = tally.add(cells, new, next_cells)
            rarity = (1 / np.maximum(tally.visits, 1)).take(pairs)
            # What follows a rare step may be a state that the decoder has yet to tell apart.
            weights = rarity if earlier is None or not chained else np.maximum(rarity, earlier)
            self.novelty[h] += self.buffers[h].offer(new, weights, capacity, rng)
            earlier = rarity

    def is_stale(self, h: int) -> bool:
        share = NOVELTY_IF_COMPLETE if self.fits[h].complete else NOVELTY
        return bool(self.novelty[h] > share * np.count_nonzero(self.tallies[h].visits))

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

    def restart(self, decoders: list[Decoder]) -> None:
        """Replace every step's decoder, and count again what the buffers hold."""
        self.fits[:-1] = map(Fit, decoders)
        for h in range(len(decoders)):
            self._recount(h)

    def _recount(self, h: int) -> None:
        decoder, following = self.fits[h].decoder, self.fits[h + 1].decoder
        self.tallies[h] = Tally.empty(decoder, following, *self.tallies[h].rewards.shape[1:])
        if (kept := self.buffers[h].transitions) is not None:
            self.tallies[h].add(
                decoder.cells(kept.observations), kept, following.cells(kept.next_observations)
            )
