"""What is kept of the samples: counts over cells of them all, and a bounded buffer of the rarest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mf_agents.core.messages.specs import GameSpec
from mf_agents.markov_games.decoders import StepDecoder, TableDecoder
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_agents.markov_games.representation.search import Fit
from mf_agents.planning.games.counts import GameCounts, TransitionCounts, Transitions
from mf_agents.planning.games.observations import ObservationTable
from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.storage import Storable

BUFFER_ENTRIES = 2**25
SMALLEST_BUFFER, LARGEST_BUFFER = 2**11, 2**17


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

    def offer(
        self,
        new: Transitions,
        weights: Floats,
        capacity: int,
        rng: np.random.Generator,
        held_out: float = 0.0,
    ) -> float:
        """Take in what has priority, hold out a share of it, and return its total weight."""
        self.offered += len(new)
        size, keys = len(self.keys), rng.random(len(new)) / weights
        capacity = max(capacity, size)  # it never shrinks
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
        self.held_out = merged(self.held_out, rng.random(len(rows)) < held_out)
        return float(weights[rows].sum())


def by_priority(
    buffers: Sequence[Buffer], limit: int | None = None, stride: int = 0
) -> tuple[Transitions, Array]:
    """Their transitions in order of priority, at most `limit` from each, and which of these are held out.

    The actions of each buffer are numbered `stride` higher than those of the one before.
    """
    parts = []
    for number, buffer in enumerate(buffers):
        if buffer.transitions is not None:
            rows = (
                buffer.keys.argpartition(limit)[:limit] if limit and limit < len(buffer.keys) else slice(None)
            )
            kept = buffer.transitions[rows]
            kept.actions = kept.actions + number * stride
            parts.append((buffer.keys[rows], buffer.held_out[rows], *vars(kept).values()))
    keys, held_out, *columns = map(np.concatenate, zip(*parts, strict=True))
    order = keys.argsort()
    return Transitions(*columns)[order], held_out[order]


@dataclass(eq=False)
class Experience(GameCounts, tag="gerl-experience"):
    """Each step's counts, with its buffer and its decoder.

    Attributes:
        fits: It has a further, blind entry for the end.
        novelty: How much each buffer has gained since its decoder was fitted.
        labels: Steps with equal labels have one decoder.
    """

    buffers: list[Buffer]
    fits: list[Fit]
    novelty: Floats
    labels: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.labels = self.labels or list(range(len(self.counts)))

    @classmethod
    def empty(cls, spec: GameSpec, blind: StepDecoder) -> "Experience":
        blank = GameCounts.blank(spec.horizon, spec.action_counts, blind.sizes)
        buffers, fits = [Buffer() for _ in blank.counts], [Fit(blind)] * (spec.horizon + 1)
        return cls(blank.counts, blank.illegal, buffers, fits, np.zeros(spec.horizon))

    @property
    def decoders(self) -> tuple[StepDecoder, ...]:
        return tuple(fit.decoder for fit in self.fits[:-1])

    @property
    def reached_steps(self) -> list[int]:
        return [h for h, buffer in enumerate(self.buffers) if buffer.offered]

    @property
    def is_whole(self) -> bool:
        """Whether no buffer has dropped anything."""
        return all(buffer.is_whole for buffer in self.buffers)

    @property
    def groups(self) -> list[list[int]]:
        """The steps that have been reached, by the decoder that they share."""
        groups: dict[int, list[int]] = {}
        for h in self.reached_steps:
            groups.setdefault(self.labels[h], []).append(h)
        return list(groups.values())

    @property
    def is_shared(self) -> bool:
        """Whether most steps have one decoder, so that a state found at one is known at the others."""
        largest = max(map(len, self.groups), default=0)
        return self.table is not None or largest > max(len(self.reached_steps) / 2, 1)

    @property
    def table(self) -> ObservationTable | None:
        """The numbering of the observations, while each distinct one is a state."""
        first = self.fits[0].decoder
        return first.table if isinstance(first, TableDecoder) else None

    def count(self, h: int, new: Transitions, cells: Ints | None = None) -> tuple[Floats, Ints]:
        """Count transitions of step h. Returns how rare each one's cell and action is, and its next cell."""
        cells = self.fits[h].decoder.cells(new.observations) if cells is None else cells
        next_cells = self.fits[h + 1].decoder.cells(new.next_observations)
        return self.add(h, new, cells, next_cells), next_cells

    def add_episodes(
        self, steps: list[Transitions], capacity: int, held_out: float, rng: np.random.Generator
    ) -> None:
        """Add each step's transitions, which are those of the same episodes in the same order."""
        cells, earlier = None, np.zeros(len(steps[0]))
        for h, new in enumerate(steps):
            if not len(new):
                break
            rarity, cells = self.count(h, new, cells)
            # What follows a rare step may be a state that the decoder has yet to tell apart.
            weights = np.maximum(rarity, earlier)
            self.novelty[h] += self.buffers[h].offer(new, weights, capacity, rng, held_out)
            earlier, cells = (rarity[~new.ended], cells[~new.ended]) if new.ended.any() else (rarity, cells)

    def install(self, steps: Sequence[int], fit: Fit, least_gain: float) -> None:
        """Give these steps one decoder, which they share with no others.

        Counts of samples that the buffers dropped survive if it is the old decoder in all but name. They
        are given up only for a decoder that has `least_gain`.
        """
        old, touched = self.fits[steps[0]], {k for h in steps for k in (max(0, h - 1), h)}
        shared = len({self.labels[h] for h in steps}) == 1
        changes = fit.decoder is not old.decoder or not shared
        if changes and shared and not all(self.buffers[k].is_whole for k in touched):
            observations = by_priority([self.buffers[h] for h in steps])[0].observations
            if (renamed := fit.decoder.renamed_as(old.decoder, observations)) is not None:
                fit, changes = replace(fit, decoder=renamed), False
            elif fit.gain < least_gain:
                fit, changes = old, False
        label = max(self.labels) + 1
        for h in steps:
            self.fits[h], self.labels[h], self.novelty[h] = fit, label, 0
        for k in touched if changes else ():
            self._recount(k)

    def use_table(self, table: ObservationTable) -> None:
        """Decode by a table that extends the present one, so that all counts hold."""
        steps = range(len(self.counts))
        self.fits[:-1] = [Fit(TableDecoder(table, h), settled=True, predictive=True) for h in steps]
        self.labels = [0 for _ in steps]
        self.grow(table.n_cells)

    def restart(self, decoders: Sequence[StepDecoder]) -> None:
        """Replace every step's decoder, and count again what the buffers hold."""
        self.fits[:-1], self.labels = map(Fit, decoders), list(range(len(decoders)))
        for h in range(len(decoders)):
            self._recount(h)

    def _recount(self, h: int) -> None:
        decoder, following = self.fits[h].decoder, self.fits[h + 1].decoder
        _, n_actions, n_players = self.counts[h].rewards.shape
        self.counts[h] = TransitionCounts.empty(decoder.n_cells, n_actions, n_players, following.sizes)
        self.illegal[h] = np.zeros((decoder.n_cells, self.illegal[h].shape[1]))
        if (kept := self.buffers[h].transitions) is not None:
            self.count(h, kept)


def buffer_capacity(spec: GameSpec, n_latent: int, buffer_size: int | None) -> int:
    """The transitions that each step's buffer may hold."""
    width = 2 * (spec.n_features + spec.n_players + 3)
    roomy = np.clip(BUFFER_ENTRIES // (spec.horizon * width), SMALLEST_BUFFER, LARGEST_BUFFER)
    # Counts are rebuilt from the buffer when a decoder changes, so a large game may take more room.
    needed = max(32 * n_latent * math.prod(spec.action_counts), 12 * spec.n_features)
    capacity = buffer_size or int(
        max(roomy, min(needed, LARGEST_BUFFER, 4 * BUFFER_ENTRIES // (spec.horizon * width)))
    )
    checks.refuse_oversize("the buffers", spec.horizon, capacity, width, remedy="Lower buffer_size.")
    return capacity
