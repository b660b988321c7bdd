"""The default representation update: closed-form starts, gradient descent, then rounding to blocks."""

from dataclasses import dataclass, field, replace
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
    whitened,
)
from mf_agents.markov_games.representation.partitions import (
    Partition,
    discriminant,
    distinct,
    is_compact,
    refinements,
    with_outliers,
)
from mf_agents.markov_games.representation.regression import Misfit, Samples
from mf_agents.markov_games.representation.trainer import Trainer
from mf_agents.markov_games.representation.training import Layer, layers_on
from mf_envs import simplex
from mf_envs.checks import Floats, Ints
from mf_envs.storage import Storable

# Clustering needs only the most informative samples.
CLUSTERED = 2048
FEW_STATES = 6
# In standard errors: a plainer decoder is given up when it is this much worse than the best …
WORSE = 2.0
# … and a wider search begins when the discriminator finds this much.
SUSPECT = 3.0


@dataclass(frozen=True, eq=False)
class Fit(Storable):
    """A step's decoder and what is known about it.

    Attributes:
        settled: Each of its states is one tight cluster, and it misses nothing.
        misfit: What the discriminator finds; see `regression.Misfit`.
        gain: By how many standard errors it predicts better than the decoder before it.
        complete: It is settled and has all `n_latent` states, so there is little left to find.
    """

    decoder: Decoder = field(default_factory=BlindDecoder)
    settled: bool = False
    misfit: tuple[float, float] = (0.0, 0.0)
    gain: float = 0.0
    complete: bool = False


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
    def linear(self) -> bool:
        return self.network is None or self.network.is_linear

    @property
    def n_states(self) -> int:
        return self.features.shape[1]

    @property
    def labels(self) -> Ints:
        return self.features.argmax(axis=1)

    @property
    def network(self) -> Network | None:
        return self.decoder if isinstance(self.decoder, Network) else getattr(self.decoder, "network", None)


def update(previous: Decoder, samples: Samples, trainer: Trainer, rng: np.random.Generator) -> Fit:
    """Fit a decoder to one step's samples. The previous one stays if it is settled and nothing is new."""
    if trainer.n_latent == 1 or not samples.targets.shape[1] or samples.held_out.all():
        features = previous.features(samples.inputs)
        return Fit(previous, misfit=regression.misfit_of(samples, features, rng))
    return _Search(previous, samples, trainer, rng).run()


class _Search:
    def __init__(
        self, previous: Decoder, samples: Samples, trainer: Trainer, rng: np.random.Generator
    ) -> None:
        self.samples, self.trainer, self.rng = samples, trainer, rng
        # With few samples per axis, a discriminant separates any labels at all.
        self.max_axes = int(np.clip(len(samples.inputs) // 16, 4, MAX_AXES))
        self.axes = principal_axes(samples.inputs, rng, self.max_axes)
        self.points = self.axes.whiten(samples.inputs)
        self.probes = regression.probes_of(samples.inputs, rng)
        self.blind = self._candidate(BlindDecoder())._replace(clear=True)
        self.incumbent = self._candidate(previous)
        if isinstance(previous, BlockDecoder):
            # It stays clear only if recentring on today's samples would move none of them.
            labels, points = self.incumbent.labels, self._embedding(previous.network)[1]
            partition = discriminant(points, labels)
            clear = np.array_equal(partition.labels, labels) and partition.is_clear(points)
            self.incumbent = self.incumbent._replace(clear=clear)
        elif isinstance(previous, BlindDecoder):
            self.incumbent = self.blind = self.incumbent._replace(clear=True)

    def run(self) -> Fit:
        incumbent, kind = self.incumbent, self.trainer.kind
        kept = self._fit(incumbent) if incumbent.clear else None
        if kept and kept.complete:
            return kept
        if not self.points.shape[1]:
            return self._fit(incumbent)
        # A soft decoder has beaten the partitions before, and training goes on from it.
        linear = [incumbent] if incumbent.soft and incumbent.linear else self._linear_starts()
        start = self._best([incumbent, *linear])
        if kind in ("auto", "linear") and self.trainer.lacks_samples(self.samples):
            # What it misses so far is for want of data, and no fault of the settings.
            return replace(self._fit(start), misfit=(0.0, 0.0))
        teacher = None if kind == "linear" or self._is_compact(start) else self._better_grouping(start)
        if kept and kept.misfit[0] < SUSPECT and start is incumbent and teacher is None:
            return kept
        if kind in ("mlp", "module"):
            plain = self._best(linear)
            if teacher is None and plain.clear and plain.n_states > 1 and self._misfit(plain).score < SUSPECT:
                teacher = plain.labels
            return self._fit(self._best([*self._train_network(teacher), incumbent]))
        if teacher is None:
            rivals = [*self._train(self._softened(_least_error(linear))), incumbent, *linear]
            fit = self._fit(start := self._best(rivals))
            if fit.misfit[0] >= SUSPECT and (least := _least_error(rivals)) is not start:
                fit = self._fit(start := least)
            if kind == "linear" or (fit.misfit[0] < SUSPECT and start.linear):
                return fit
        return self._fit(self._best([*self._train_network(teacher), start]))

    def _linear_starts(self) -> list[Candidate]:
        """Clusters along the directions that predict best, and clusters of the observations as they are."""
        n_latent, points = self.trainer.n_latent, self.points
        predictive, loud = self._predictive_clusters(points), self._loud_clusters(n_latent)
        partitions = [*refinements(points, predictive), *refinements(points, loud)]
        if n_latent > FEW_STATES:
            # Among many clusters k-means joins some and cuts others, so cut them all and join the pieces.
            pieces = refinements(points, self._loud_clusters(3 * n_latent))
            partitions += [partition for partition in pieces if len(partition.bias) <= n_latent]
        # Recentring follows the density, which may lead away from what predicts.
        partitions.append(discriminant(points, predictive))
        starts = [self._linear(partition) for partition in distinct(partitions)]
        finest = max((c for c in (self.incumbent, *starts, self.blind) if c.clear), key=lambda c: c.n_states)
        labels, split = finest.labels, None
        for size in range(finest.n_states + 1, n_latent + 1):
            partition = with_outliers(points, labels)
            if len(partition.bias) != size or not partition.is_clear(points):
                break
            labels, split = partition.labels, partition
        return starts if split is None else [*starts, self._linear(split)]

    def _better_grouping(self, rival: Candidate) -> Ints | None:
        """Labels that beat the rival by joining many small clusters by their outcomes, if there are any.

        They are found where one state is several clusters, which no linear decoder can join.
        """
        fine = self._loud_clusters(4 * self.trainer.n_latent)
        labels = self._predictive_clusters(whitened(one_hot(fine, fine.max() + 1), self.rng))
        errors = regression.held_out_errors(self.samples, one_hot(labels, labels.max() + 1))
        return labels if regression.excess(rival.errors, errors) > WORSE else None

    def _predictive_clusters(self, points: Array) -> Ints:
        samples, n_latent = self.samples, self.trainer.n_latent
        view = points @ regression.predictive_directions(samples, points, samples.targets, n_latent - 1)
        return nearest(view, k_means(view[:CLUSTERED], n_latent, self.rng))

    def _loud_clusters(self, count: int) -> Ints:
        deviations = self.axes.deviations[: count + 4]
        view = self.points[:, : len(deviations)] * (deviations / deviations[0])
        return nearest(view, k_means(view[:CLUSTERED], count, self.rng))

    def _is_compact(self, candidate: Candidate) -> bool:
        return candidate.clear and is_compact(self.points, self.axes.deviations, candidate.labels)

    def _linear(self, partition: Partition) -> Candidate:
        network = Network(self.axes.mean, ((self.axes.matrix @ partition.weights, partition.bias),))
        return self._blocks(network, partition, self.points)

    def _softened(self, guide: Candidate) -> list[Layer]:
        """The guide's layer with logits small enough to pass gradients, and all `n_latent` outputs."""
        assert guide.network is not None
        ((weights, bias),) = layers_on(self.axes, guide.network)
        if guide.soft:
            return [(weights, bias)]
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
        soft = []
        if self.trainer.net_size is not None:
            soft.append(Candidate(network, features, regression.held_out_errors(self.samples, features)))
        axes, points = self._embedding(network)
        if not points.shape[1]:
            return soft
        labels = nearest(features, k_means(features[:CLUSTERED], self.trainer.n_latent, self.rng))
        candidates = []
        for partition in distinct([*refinements(points, labels), discriminant(points, labels)]):
            head = axes.matrix @ partition.weights
            offset = 0 if network.is_linear else axes.mean @ head
            candidates.append(
                self._blocks(network.with_head(head, partition.bias - offset), partition, points)
            )
        return candidates + soft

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
        clusters costs little and may reveal a state that is still rare. Then blocks come before
        soft decoders, and linear ones before networks.
        """
        candidates = [*candidates, self.blind]
        least = _least_error(candidates).errors
        return min(
            (candidate for candidate in candidates if regression.excess(candidate.errors, least) < WORSE),
            key=lambda c: (0, -c.n_states) if c.clear else (1 + c.soft + 2 * (not c.linear), c.errors.sum()),
        )

    def _misfit(self, candidate: Candidate) -> Misfit:
        return regression.misfit(self.samples, candidate.features, self.probes)

    def _fit(self, best: Candidate) -> Fit:
        decoder, misfit = best.decoder, self._misfit(best)
        if isinstance(decoder, Network):
            assert self.trainer.net_size is not None
            decoder = soft_decoder(decoder, best.features, self.trainer.net_size, self.rng)
        gain = regression.excess(self.incumbent.errors, best.errors)
        settled = misfit.score < SUSPECT and self._is_compact(best)
        return Fit(decoder, settled, misfit, gain, settled and best.n_states == self.trainer.n_latent)


def _least_error(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.errors.sum())


def soft_decoder(network: Network, features: Array, net_size: int, rng: np.random.Generator) -> SoftDecoder:
    """The network with a net of at most `net_size` points over the features that it gives."""
    centres = k_means(np.ascontiguousarray(features[: 4 * CLUSTERED]), net_size, rng)
    return SoftDecoder(
        network, centres.astype(np.float64) / centres.sum(axis=1, keepdims=True, dtype=np.float64)
    )
