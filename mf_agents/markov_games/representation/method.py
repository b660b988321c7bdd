"""What a method of representation learning is given, and what it proposes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cached_property
from typing import Protocol

import numpy as np

from mf_agents.core.tools.torch_modules import is_image
from mf_agents.markov_games.decoders import (
    AGREEMENT,
    BlindDecoder,
    BlockDecoder,
    Encoder,
    Network,
    Scaler,
    SoftDecoder,
    StepDecoder,
    encode,
)
from mf_agents.markov_games.representation import regression
from mf_agents.markov_games.representation.decoder_class import DecoderClass
from mf_agents.markov_games.representation.linear_algebra import (
    MAX_AXES,
    Array,
    Axes,
    principal_axes,
)
from mf_agents.markov_games.representation.objectives import ObjectiveType
from mf_agents.markov_games.representation.partitions import Partition, is_compact
from mf_agents.markov_games.representation.regression import Samples
from mf_agents.markov_games.settings import GerlSettings
from mf_agents.planning.games.counts import totals
from mf_envs.checks import Floats, Ints


class Effort(IntEnum):
    """How far a search may go."""

    NONE = auto()
    QUICK = auto()  # closed forms only
    THOROUGH = auto()  # also train the present kind of decoder again, and others if it misses something
    EXHAUSTIVE = auto()  # try every kind, since the test of misfit cannot see everything


@dataclass(frozen=True, eq=False)
class EncodedView:
    """The samples' observations as an encoder sees them: `features`, which `axes` whiten to `points`.

    It is `screened` if the encoder reads only a few of the columns.
    """

    encoder: Encoder
    features: Array
    axes: Axes
    points: Array
    screened: bool

    def network(self, weights: Array, bias: Array) -> Network:
        """The network on observations that gives `points @ weights + bias`."""
        weights = self.axes.matrix @ weights
        return Network(self.encoder, weights, bias - self.axes.mean @ weights)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A decoder and how it does on the samples.

    Attributes:
        features: Its ψ, (n, Z), or just the states (n,) where they are one-hot.
        errors: The squared error of each held-out sample's predicted outcome.
        view: That of its encoder, if it has one.
        separated: Its boundaries lie in gaps of the density.
        compactness: The distance, in deviations, that makes its states compact.
    """

    decoder: StepDecoder
    features: Array
    errors: Floats
    view: EncodedView | None = None
    separated: bool = False
    compactness: float = math.inf

    @property
    def soft(self) -> bool:
        return isinstance(self.decoder, SoftDecoder)

    @property
    def linear(self) -> bool:
        return self.decoder.is_linear

    @property
    def n_states(self) -> int:
        return self.features.shape[1] if self.soft else self.decoder.n_cells

    @cached_property
    def labels(self) -> Ints:
        return self.features.argmax(axis=1) if self.soft else self.features

    def refines(self, other: "Candidate") -> bool:
        """Whether it cuts the other's states along gaps. Then only thin counts can make it do worse."""
        if not self.separated or other.soft or self.n_states <= other.n_states:
            return False
        together = totals(self.labels * other.n_states + other.labels, (self.n_states, other.n_states))
        return bool(together.max(axis=1).sum() >= AGREEMENT * len(self.labels))

    @cached_property
    def compact(self) -> bool:
        """Whether each state is one tight cluster, which can hide no others."""
        if not self.separated or (view := self.view) is None or view.screened:
            return False
        return is_compact(view.features, view.points, view.axes.deviations, self.labels, self.compactness)


@dataclass(frozen=True, eq=False)
class DecodingProblem:
    """The samples of one step or several, the decoders to choose from, and the loss that trains them."""

    samples: Samples
    decoders: DecoderClass
    settings: GerlSettings
    objective: ObjectiveType
    rng: np.random.Generator
    effort: Effort = Effort.EXHAUSTIVE
    _views: dict[int, EncodedView] = field(default_factory=dict)

    @property
    def fewest_samples(self) -> int:
        """What it takes to train or to test a decoder. With fewer, the inner regression fits any."""
        return self.settings.samples_per_feature * self.decoders.n_latent * self.samples.n_groups

    @property
    def lacks_samples(self) -> bool:
        return len(self.samples.inputs) < self.fewest_samples

    @cached_property
    def linear_view(self) -> EncodedView:
        return self.view((self.samples.standardised[0],))

    @cached_property
    def blind(self) -> Candidate:
        features = np.zeros(len(self.samples.inputs), dtype=np.int64)
        return self.candidate(BlindDecoder(), features, None, separated=True)

    def view(self, encoder: Encoder) -> EncodedView:
        """Each encoder is applied only once."""
        if (key := id(encoder[-1] if encoder else None)) not in self._views:
            encoded = encode(encoder, self.samples.inputs)
            # With few samples per axis, a discriminant separates any labels at all.
            most = 2 * self.settings.target_axes if is_image(self.decoders.shape) else MAX_AXES
            axes = principal_axes(encoded, self.rng, int(np.clip(len(encoded) // 12, 4, most)))
            self._views[key] = EncodedView(
                encoder, encoded, axes, axes.whiten(encoded), self.is_screening(encoder)
            )
        return self._views[key]

    def is_screening(self, encoder: Encoder) -> bool:
        varying = self.samples.n_varying_columns
        return any(isinstance(stage, Scaler) and 2 * len(stage.columns) < varying for stage in encoder)

    def candidate(
        self, decoder: StepDecoder, features: Array, view: EncodedView | None, separated: bool = False
    ) -> Candidate:
        errors = regression.held_out_errors(self.samples, features)
        return Candidate(decoder, features, errors, view, separated, self.settings.compactness)

    def is_better(self, one: Candidate, other: Candidate) -> bool:
        """Whether the first predicts the held-out samples significantly better."""
        return regression.excess(other.errors, one.errors) > self.settings.significance

    def blocks(self, view: EncodedView, partition: Partition) -> Candidate:
        """The block decoder that makes this partition of the view."""
        decoder = BlockDecoder(view.network(partition.weights, partition.bias))
        return self.candidate(decoder, partition.labels, view, partition.is_separated(view.points))


class Method(Protocol):
    def __call__(
        self, problem: DecodingProblem, view: EncodedView, rivals: Sequence[Candidate]
    ) -> list[Candidate]:
        """Decoders that are affine in the view. `rivals` are the candidates so far."""


def least_error(candidates: Sequence[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.errors.sum())
