"""The default representation update: list candidate decoders, cheapest first, and choose by one rule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from mf_agents.core.torch_modules import is_image
from mf_agents.markov_games.decoders import BlindDecoder, BlockDecoder, SoftDecoder, StepDecoder
from mf_agents.markov_games.encoders import Encoder, is_trained
from mf_agents.markov_games.representation import clusters, gradient, neural, quadratic, regression, spectral
from mf_agents.markov_games.representation.method import (
    Candidate,
    DecodingProblem,
    Effort,
    EncodedView,
    Method,
    least_error,
)
from mf_agents.markov_games.representation.partitions import discriminant
from mf_agents.markov_games.representation.regression import Samples
from mf_envs.storage import Storable

# In standard errors: a decoder is in doubt when the test of misfit finds this much.
SUSPECT = 3.0
# As a share of the counts' relative error: the samples near a boundary that are not worth training for.
NEGLIGIBLE = 0.05
# With fewer samples, a network that nobody asked for is not worth its time.
NETWORK_SAMPLES = 1500
CLOSED_FORMS: tuple[Method, ...] = (clusters.propose, spectral.propose)
TRAINED: tuple[Method, ...] = (gradient.propose,)

# Gives a network that was trained on several steps at once, if there are several to train on.
SharedEncoder = Callable[[], Encoder | None]


@dataclass(frozen=True, eq=False)
class Fit(Storable, tag="gerl-fit"):
    """A step's decoder and what is known about it.

    Attributes:
        settled: Its states lie clear of each other, and it misses nothing.
        misfit: What it misses; see `regression.Misfit`.
        gain: By how many standard errors it predicts better than the decoder before it.
        complete: It is settled and has all `n_latent` states, so there is little left to find.
        predictive: It predicts significantly better than one state for everything does.
    """

    decoder: StepDecoder = field(default_factory=BlindDecoder)
    settled: bool = False
    misfit: tuple[float, float] = (0.0, 0.0)
    gain: float = 0.0
    complete: bool = False
    predictive: bool = False

    @property
    def in_doubt(self) -> bool:
        return self.misfit[0] >= SUSPECT

    @classmethod
    def tested(cls, decoder: StepDecoder, samples: Samples, rng: np.random.Generator) -> "Fit":
        """A given decoder, with what it misses."""
        return cls(decoder, misfit=regression.misfit_of(samples, decoder.features(samples.inputs), rng))


def choose(candidates: Sequence[Candidate]) -> Candidate:
    """The plainest candidate that does not predict significantly worse than the best.

    Clear blocks come first, the finest of them before the others, since telling apart two real
    clusters costs little and may reveal a state that is still rare. Then linear decoders come
    before the rest, and blocks before soft ones.
    """
    best = least_error(candidates)
    return min((candidate for candidate in candidates if not candidate.is_worse_than(best)), key=_plainness)


def _plainness(candidate: Candidate) -> tuple[float, ...]:
    if candidate.clear:
        return 0, -candidate.n_states, not candidate.linear
    return 1, not candidate.linear, candidate.soft, candidate.errors.sum()


def search(
    problem: DecodingProblem,
    previous: StepDecoder,
    neighbours: Sequence[StepDecoder] = (),
    shared: SharedEncoder | None = None,
) -> Fit:
    """Fit a decoder to one step's samples. The search ends at the first choice that is adequate.

    Other steps may show their states in the same way, so the `neighbours`' decoders are candidates too.
    """
    samples, n_latent = problem.samples, problem.decoders.n_latent
    if n_latent == 1 or samples.held_out.all() or not samples.standardised[1].shape[1]:
        return Fit.tested(previous, samples, problem.rng)
    incumbent, probes = _inherited(problem, previous), regression.probes_of(samples, problem.rng)

    def is_whole(candidate: Candidate) -> bool:
        """Whether it puts all the states to use in predicting."""
        full = candidate.n_states == n_latent
        return full and not candidate.lopsided and problem.blind.is_worse_than(candidate)

    @cache
    def judged(candidate: Candidate) -> Fit:
        misfit, full = regression.misfit(samples, candidate.features, probes), candidate.n_states == n_latent
        predictive = problem.blind.is_worse_than(candidate)
        # Any one sign can come about by chance, or from a nuisance that has a few values.
        convincing = (predictive or (full and candidate.linear)) if candidate.compact else is_whole(candidate)
        settled = misfit.score < SUSPECT and candidate.clear and convincing
        gain = regression.excess(incumbent.errors, candidate.errors)
        return Fit(candidate.decoder, settled, misfit, gain, settled and full, predictive)

    def is_adequate(candidate: Candidate) -> bool:
        """Whether a better decoder could gain little beside the sampling error of the counts."""
        negligible = NEGLIGIBLE * np.sqrt(n_latent * samples.n_groups / len(samples.inputs))
        if not (candidate.clear or candidate.ambiguous < negligible):
            return False
        fit = judged(candidate)
        return fit.settled or (is_whole(candidate) and not fit.in_doubt)

    if incumbent.clear and judged(incumbent).complete:
        return judged(incumbent)
    borrowed = [_inherited(problem, decoder) for decoder in neighbours if not decoder.is_linear]
    candidates = [incumbent, problem.blind, *borrowed]
    views = _views(problem, choose(candidates), shared, lambda: judged(choose(candidates)).in_doubt)
    methods = CLOSED_FORMS if problem.effort is Effort.QUICK else CLOSED_FORMS + TRAINED
    for view, method in ((view, method) for view in views if view.points.shape[1] for method in methods):
        candidates += method(problem, view, candidates)
        # Clusters that are not tight must first be compared with what predicts.
        best = choose(candidates)
        if (best.compact or method is not clusters.propose) and is_adequate(best):
            break
    fit = judged(choose(candidates))
    # What it misses for want of data is no fault of the settings.
    return replace(fit, misfit=(0.0, 0.0)) if problem.lacks_samples else fit


def _linear_views(problem: DecodingProblem) -> Iterator[EncodedView]:
    # One pixel says too little for screening to find all that matter.
    if not is_image(problem.decoders.shape) and len(columns := problem.samples.informative_columns):
        yield problem.view((problem.samples.standardised[0].only(columns),))
    yield problem.linear_view


def _views(
    problem: DecodingProblem, leader: Candidate, shared: SharedEncoder | None, in_doubt: Callable[[], bool]
) -> Iterator[EncodedView]:
    """Views from the cheapest to the dearest. Each is built only when its turn comes.

    `leader` is the best of the inherited decoders, and `in_doubt` tests the choice so far.
    """
    decoders, effort = problem.decoders, problem.effort
    is_neural = leader.view is not None and is_trained(leader.view.encoder)

    def may_widen() -> bool:
        return effort is Effort.EXHAUSTIVE or (effort is Effort.THOROUGH and in_doubt())

    if leader.view is not None and not leader.linear:
        yield leader.view
    if decoders.kind == "linear":
        yield from _linear_views(problem)
    elif decoders.kind != "auto":
        yield from _imitation(problem)
        if effort is not Effort.QUICK:
            yield from _neural_views(problem, shared, in_doubt)
    else:
        if leader.linear or (effort is Effort.EXHAUSTIVE if is_neural else may_widen()):
            yield from _linear_views(problem)
            if may_widen() or (leader is problem.blind and in_doubt()):
                yield from _quadratic_views(problem)
        retrain = is_neural and effort is Effort.THOROUGH
        if len(problem.samples.inputs) >= NETWORK_SAMPLES and (retrain or may_widen()):
            yield from _neural_views(problem, shared, in_doubt)


def _quadratic_views(problem: DecodingProblem) -> Iterator[EncodedView]:
    for view in _linear_views(problem):
        yield from map(problem.view, quadratic.encoders(view))


def _imitation(problem: DecodingProblem) -> Iterator[EncodedView]:
    """Where the states are tight clusters, the network that was asked for need only learn those."""
    teacher = choose([problem.blind, *clusters.propose(problem, problem.linear_view, [problem.blind])])
    if teacher.compact:
        yield problem.view(neural.imitate(problem.samples, teacher.features, problem.decoders, problem.rng))


def _neural_views(
    problem: DecodingProblem, shared: SharedEncoder | None, in_doubt: Callable[[], bool]
) -> Iterator[EncodedView]:
    """The network that the steps share, and then one of this step's own if that misses something."""
    if problem.lacks_samples:
        return
    encoder = shared() if shared else None
    if encoder is not None:
        yield problem.view(encoder)
    if encoder is None or (problem.effort is Effort.EXHAUSTIVE and in_doubt()):
        yield problem.view(neural.train(problem.samples, problem.decoders, problem.rng))


def _inherited(problem: DecodingProblem, decoder: StepDecoder) -> Candidate:
    """A decoder that was fitted to other samples, as a candidate for these."""
    if not isinstance(decoder, (BlockDecoder, SoftDecoder)):
        return problem.blind
    network, features = decoder.network, decoder.features(problem.samples.inputs)
    whole = network.is_linear and not problem.is_screening(network.encoder)
    view = problem.linear_view if whole else problem.view(network.encoder)
    if isinstance(decoder, SoftDecoder) or not view.points.shape[1]:
        return problem.candidate(decoder, features, view)
    # It stays clear only if recentring on these samples would move none of them.
    labels = features.argmax(axis=1)
    partition = discriminant(view.points, labels)
    clear, ambiguous = partition.clearance(view.points)
    moved = float(np.mean(partition.labels != labels))
    return problem.candidate(decoder, features, view, clear and not moved, ambiguous + moved)
