"""The default representation update: closed-form starts, gradient descent, then rounding to blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mf_agents.markov_games.decoders import BlindDecoder, BlockDecoder, Decoder, Network, SoftDecoder
from mf_agents.markov_games.representation import regression
from mf_agents.markov_games.representation.linear_algebra import (
    MAX_AXES,
    Array,
    Axes,
    k_means,
    nearest,
    one_hot,
    principal_axes,
)
from mf_agents.markov_games.representation.partitions import Partition, discriminant, refinements
from mf_agents.markov_games.representation.regression import Misfit, Samples
from mf_agents.markov_games.representation.trainer import Trainer
from mf_agents.markov_games.representation.training import Layer, layers_on
from mf_envs import simplex
from mf_envs.checks import Floats, Ints
from mf_envs.storage import Storable

# Clustering needs only the most informative samples.
CLUSTERED = 2048
# In standard errors: a plainer decoder is given up when it is this much worse than the best …
WORSE = 2.0
# … and a wider search begins when the discriminator finds this much.
SUSPECT = 3.0


@dataclass(frozen=True, eq=False)
class Fit(Storable):
    """A step's decoder and what is known about it.

    Attributes:
        settled: Its states are clusters with gaps between them, and it misses nothing.
        misfit: What the discriminator finds; see `regression.Misfit`.
        gain: By how many standard errors it predicts better than the decoder before it.
        parts: In a factored game, the fits of the players' own decoders.
    """

    decoder: Decoder = field(default_factory=BlindDecoder)
    settled: bool = False
    misfit: tuple[float, float] = (0.0, 0.0)
    gain: float = 0.0
    parts: tuple["Fit", ...] = ()


class Candidate(NamedTuple):
    """A decoder's features (n, Z) and held-out errors. A soft one has only a network so far."""

    decoder: Decoder | Network
    features: Array
    errors: Floats
    clear: bool = False

    @property
    def soft(self) -> bool:
        return isinstance(self.decoder, (Network, SoftDecoder))

    @property
    def labels(self) -> Ints:
        return self.features.argmax(axis=1)

    @property
    def network(self) -> Network | None:
        return self.decoder if isinstance(self.decoder, Network) else getattr(self.decoder, "network", None)


def update(previous: Fit, samples: Samples, trainer: Trainer, rng: np.random.Generator) -> Fit:
    """Fit a decoder to one step's samples. The previous one stays if it is settled and nothing is new."""
    if trainer.n_latent == 1 or not samples.targets.shape[1] or not samples.splits:
        features = previous.decoder.features(samples.inputs)
        return Fit(previous.decoder, misfit=tuple(regression.misfit(samples, features, samples.inputs, rng)))
    return _Search(previous, samples, trainer, rng).run()


class _Search:
    def __init__(self, previous: Fit, samples: Samples, trainer: Trainer, rng: np.random.Generator) -> None:
        self.samples, self.trainer, self.rng = samples, trainer, rng
        # With few samples per axis, a discriminant separates any labels at all.
        self.max_axes = int(np.clip(len(samples.inputs) // 16, 4, MAX_AXES))
        self.axes = principal_axes(samples.inputs, rng, self.max_axes)
        self.points = self.axes.whiten(samples.inputs)
        self.blind = self._candidate(BlindDecoder())._replace(clear=True)
        self.incumbent = self._candidate(previous.decoder)
        if isinstance(previous.decoder, BlockDecoder):
            # It stays clear only if recentring on today's samples would move none of them.
            labels, points = self.incumbent.labels, self._embedding(previous.decoder.network)[1]
            partition = discriminant(points, labels)
            clear = np.array_equal(partition.labels, labels) and partition.is_clear(points)
            self.incumbent = self.incumbent._replace(clear=clear)
        elif isinstance(previous.decoder, BlindDecoder):
            self.incumbent = self.blind = self.incumbent._replace(clear=True)

    def run(self) -> Fit:
        incumbent, kind = self.incumbent, self.trainer.kind
        linear = list(self._linear_starts())
        start = self._best([incumbent, *linear])
        if incumbent.clear and start.decoder is incumbent.decoder:
            fit = self._fit(incumbent)
            if fit.settled:
                return fit
        if not linear:
            return self._fit(start)
        guide = min(linear, key=lambda candidate: candidate.errors.sum())
        if kind in ("auto", "linear"):
            best = self._best([*self._train(self._softened(guide)), incumbent, *linear])
            fit = self._fit(best)
            nonlinear = best.network is not None and not best.network.is_linear
            if kind == "linear" or (fit.misfit[0] < SUSPECT and not nonlinear):
                return fit
            return self._fit(self._best([best, *self._train_network(None)]))
        # A linear start that is clear and misses nothing is a short cut to a network's first weights.
        teacher = guide.labels if guide.clear and self._misfit(guide).score < SUSPECT else None
        return self._fit(self._best([*self._train_network(teacher), incumbent]))

    def _linear_starts(self) -> Iterator[Candidate]:
        """Clusters along the directions that predict best, and clusters of the observations as they are."""
        samples, n_latent, axes, points = self.samples, self.trainer.n_latent, self.axes, self.points
        if not points.shape[1]:
            return
        moments = regression.cross_moments(samples, points, samples.targets)
        predictive = points @ regression.leading_directions(moments, n_latent - 1)
        loudest = (points * (axes.deviations / axes.deviations[0]))[:, : n_latent + 4]
        bare = Network(axes.mean, ((axes.matrix, np.zeros(points.shape[1], dtype=np.float32)),))
        for view in (predictive, loudest):
            labels = nearest(view, k_means(view[:CLUSTERED], n_latent, self.rng))
            for partition in refinements(points, labels):
                network = bare.with_head(axes.matrix @ partition.weights, partition.bias)
                yield self._blocks(network, partition, points)
            if view is predictive:
                # Recentring follows the density, which may lead away from what predicts.
                partition = discriminant(points, labels)
                network = bare.with_head(axes.matrix @ partition.weights, partition.bias)
                yield self._blocks(network, partition, points)

    def _softened(self, guide: Candidate) -> list[Layer]:
        """The guide's layer with logits small enough to pass gradients, and all `n_latent` outputs."""
        assert guide.network is not None
        ((weights, bias),) = layers_on(self.axes, guide.network)
        scale = 2 / max(float(np.linalg.norm(weights, axis=0).max()), 1e-9)
        spare = self.trainer.n_latent - len(bias)
        extra = 0.1 * self.rng.standard_normal((len(weights), spare))
        return [
            (np.hstack([scale * weights, extra]), np.append(scale * (bias - bias.mean()), np.zeros(spare)))
        ]

    def _train(self, layers: list[Layer]) -> list[Candidate]:
        return self._roundings(self.trainer.train_linear(self.samples, self.axes, layers, self.rng))

    def _train_network(self, teacher: Ints | None) -> list[Candidate]:
        start = self.incumbent.network
        return self._roundings(self.trainer.train_network(self.samples, self.axes, start, teacher, self.rng))

    def _roundings(self, network: Network) -> list[Candidate]:
        """A trained network as block decoders, with its last layer recentred, and as it is."""
        features = simplex.softmax(np.asfortranarray(network(self.samples.inputs)))
        soft = Candidate(network, features, regression.held_out_errors(self.samples, features))
        axes, points = self._embedding(network)
        if not points.shape[1]:
            return [soft]
        labels = nearest(features, k_means(features[:CLUSTERED], self.trainer.n_latent, self.rng))
        candidates = []
        for partition in (*refinements(points, labels), discriminant(points, labels)):
            head = axes.matrix @ partition.weights
            offset = 0 if network.is_linear else axes.mean @ head
            candidates.append(
                self._blocks(network.with_head(head, partition.bias - offset), partition, points)
            )
        return [*candidates, soft]

    def _embedding(self, network: Network) -> tuple[Axes, Array]:
        """The input of the network's last layer, whitened."""
        if network.is_linear:
            return self.axes, self.points
        embedded = network.embed(self.samples.inputs)
        axes = principal_axes(embedded, self.rng, self.max_axes)
        return axes, axes.whiten(embedded)

    def _blocks(self, network: Network, partition: Partition, points: Array) -> Candidate:
        features = one_hot(partition.labels, len(partition.bias))
        errors = regression.held_out_errors(self.samples, features)
        return Candidate(BlockDecoder(network), features, errors, partition.is_clear(points))

    def _candidate(self, decoder: Decoder) -> Candidate:
        features = decoder.features(self.samples.inputs)
        return Candidate(decoder, features, regression.held_out_errors(self.samples, features))

    def _best(self, candidates: list[Candidate]) -> Candidate:
        """The plainest candidate that is not significantly worse than the best.

        Clear blocks come first, the finest of them before the others, since telling apart two real
        clusters costs little and may reveal a state that is still rare. Soft decoders come last.
        """
        candidates = [*candidates, self.blind]
        least = min(candidates, key=lambda candidate: candidate.errors.sum()).errors
        return min(
            (candidate for candidate in candidates if regression.excess(candidate.errors, least) < WORSE),
            key=lambda c: (0, -c.features.shape[1]) if c.clear else (1 + c.soft, c.errors.sum()),
        )

    def _misfit(self, candidate: Candidate) -> Misfit:
        return regression.misfit(self.samples, candidate.features, self.samples.inputs, self.rng)

    def _fit(self, best: Candidate) -> Fit:
        decoder, misfit = best.decoder, self._misfit(best)
        if isinstance(decoder, Network):
            decoder = soft_decoder(decoder, best.features, self.trainer.net_size, self.rng)
        gain = regression.excess(self.incumbent.errors, best.errors)
        return Fit(decoder, best.clear and misfit.score < SUSPECT, tuple(misfit), gain)


def soft_decoder(network: Network, features: Array, net_size: int, rng: np.random.Generator) -> SoftDecoder:
    """The network with a net of at most `net_size` points over the features that it gives."""
    centres = k_means(np.ascontiguousarray(features[: 4 * CLUSTERED]), net_size, rng, restarts=1)
    return SoftDecoder(
        network, centres.astype(np.float64) / centres.sum(axis=1, keepdims=True, dtype=np.float64)
    )
