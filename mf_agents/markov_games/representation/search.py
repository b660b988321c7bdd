"""The default representation update: list candidate decoders, cheapest first, and choose by one rule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import InitVar, dataclass, field, replace
from functools import cache

import numpy as np

from mf_agents.core.tools.torch_modules import is_image
from mf_agents.markov_games.decoders import (
    BlindDecoder,
    BlockDecoder,
    SoftDecoder,
    StepDecoder,
    is_trained,
)
from mf_agents.markov_games.representation import closed_forms, gradient, regression
from mf_agents.markov_games.representation.decoder_class import DecoderClass
from mf_agents.markov_games.representation.linear_algebra import one_hot
from mf_agents.markov_games.representation.method import (
    Candidate,
    DecodingProblem,
    Effort,
    EncodedView,
    Method,
    least_error,
)
from mf_agents.markov_games.representation.partitions import are_separated
from mf_agents.markov_games.representation.regression import Samples
from mf_envs.storage import Storable


@dataclass(frozen=True, eq=False)
class Fit(Storable, tag="gerl-fit"):
    """A step's decoder and what is known about it.

    Attributes:
        settled: Its states are well separated, and it misses nothing.
        misfit: What it misses; see `regression.Misfit`.
        gain: By how many standard errors it predicts better than the decoder before it.
        predictive: It predicts significantly better than one state for everything does.
        separated: Its boundaries lie in gaps of the density.
    """

    decoder: StepDecoder = field(default_factory=BlindDecoder)
    settled: bool = False
    misfit: tuple[float, float] = (0.0, 0.0)
    gain: float = 0.0
    predictive: bool = False
    separated: bool = False
    complete: InitVar[bool] = False  # files of format versions 1 and 2 hold this, and it is not needed

    @classmethod
    def tested(cls, decoder: StepDecoder, samples: Samples, rng: np.random.Generator) -> "Fit":
        """A given decoder, with what it misses."""
        return cls(
            decoder, misfit=regression.misfit_of(samples, decoder.sparse_features(samples.inputs), rng)
        )

    def is_complete(self, decoders: DecoderClass) -> bool:
        """Whether it is settled and has all `n_latent` states, so that there is little left to find.

        Among many, a cluster of strays may stand in the place of a rare state.
        """
        return self.settled and min(self.decoder.sizes) >= decoders.n_latent and not decoders.has_many_states


def search(problem: DecodingProblem, previous: StepDecoder) -> Fit:
    """Fit a decoder to the samples. The search ends at the first choice that is settled."""
    samples, settings = problem.samples, problem.settings
    if problem.decoders.n_latent == 1 or samples.held_out.all() or not samples.n_varying_columns:
        return Fit.tested(previous, samples, problem.rng)
    incumbent = _inherited(problem, previous)
    probes = cache(lambda: regression.probes_of(samples, problem.rng))

    @cache
    def judged(candidate: Candidate) -> Fit:
        misfit = regression.Misfit(0.0, 0.0)
        if samples.has_targets:
            misfit = regression.misfit(samples, candidate.features, probes())
        gain = regression.excess(incumbent.errors, candidate.errors)
        predictive = problem.is_better(candidate, problem.blind)
        settled = misfit.score < settings.misfit_score and _shows_real_states(problem, candidate)
        return Fit(candidate.decoder, settled, misfit, gain, predictive, candidate.separated)

    def misses_something() -> bool:
        score, share = judged(choose(problem, candidates)).misfit
        # Among many states some rare one is always missed, and more samples will show it.
        is_large = share > settings.alarm_share or not problem.decoders.has_many_states
        return score >= settings.misfit_score and is_large

    if incumbent.separated and judged(incumbent).is_complete(problem.decoders):
        return judged(incumbent)
    candidates = [incumbent, problem.blind]
    for view, method in _attempts(problem, choose(problem, candidates), misses_something):
        candidates += method(problem, view, candidates)
        choice = choose(problem, candidates)
        # Clusters that are not compact must first be compared with what predicts.
        may_stop = choice.compact if method is closed_forms.clusters else choice.separated
        if may_stop and judged(choice).settled:
            break
    fit = judged(choose(problem, candidates))
    # What it misses for want of data is no fault of the settings.
    return replace(fit, misfit=(0.0, 0.0)) if problem.lacks_samples else fit


def suffices(problem: DecodingProblem, decoder: StepDecoder) -> bool:
    """Whether a decoder that several steps share predicts this one's outcomes and misses nothing there."""
    if problem.lacks_samples:
        return True
    shared = problem.candidate(decoder, decoder.sparse_features(problem.samples.inputs), None)
    misfit = regression.misfit_of(problem.samples, shared.features, problem.rng)
    return misfit.score < problem.settings.misfit_score and problem.is_better(shared, problem.blind)


def choose(problem: DecodingProblem, candidates: Sequence[Candidate]) -> Candidate:
    """The simplest candidate that does not predict significantly worse than the best, or that refines it.

    Well-separated blocks come first, the finest of them before the others, since telling apart two real
    clusters costs little and may reveal a state that is still rare. Then linear decoders come
    before the rest.
    """

    def complexity(candidate: Candidate) -> tuple[float, ...]:
        if candidate.separated:
            return 0, -candidate.n_states, not candidate.linear, candidate.errors.sum()
        return 1, not candidate.linear, candidate.errors.sum()

    best = least_error(candidates)
    return min((c for c in candidates if c.refines(best) or not problem.is_better(best, c)), key=complexity)


def _shows_real_states(problem: DecodingProblem, candidate: Candidate) -> bool:
    """It takes two of three signs: any one can come about by chance, or from a nuisance with few values."""
    predictive = problem.is_better(candidate, problem.blind)
    has_all_states = candidate.n_states >= problem.decoders.n_latent
    if candidate.compact:
        return predictive or (has_all_states and candidate.linear)
    return candidate.separated and predictive and has_all_states


def _attempts(
    problem: DecodingProblem,
    start: Candidate,
    misses_something: Callable[[], bool],
) -> Iterator[tuple[EncodedView, Method]]:
    has_many_states, is_quick = problem.decoders.has_many_states, problem.effort is Effort.QUICK
    # Many states that touch take long to find anew, so a quick search starts from those that predict.
    only_regroups = (
        has_many_states and is_quick and not start.separated and problem.is_better(start, problem.blind)
    )
    for view in _views(problem, start, misses_something):
        if not view.points.shape[1]:
            continue
        if not only_regroups:
            yield view, closed_forms.clusters
            if problem.samples.has_targets:
                yield view, closed_forms.spectral
        if has_many_states:
            yield view, closed_forms.regrouped
        if not is_quick and problem.decoders.n_latent <= problem.settings.trained_states:
            yield view, gradient.propose


def _views(
    problem: DecodingProblem,
    start: Candidate,
    misses_something: Callable[[], bool],
) -> Iterator[EncodedView]:
    """Views from the cheapest to the dearest. Each is built only when its turn comes.

    `start` is the choice before the search, and `misses_something` tests the choice so far.
    """
    # With nothing to predict, as beyond the reach of exploration, there is nothing to train on.
    kind, effort = problem.decoders.kind, problem.effort if problem.samples.has_targets else Effort.QUICK
    has_network = start.view is not None and is_trained(start.view.encoder)

    def tries_other_kinds() -> bool:
        if kind != "auto" or effort is Effort.QUICK:
            return False
        return effort is Effort.EXHAUSTIVE or misses_something()

    if start.view is not None and not start.linear:
        yield start.view
    if (kind in ("auto", "linear") and start.linear) or tries_other_kinds():
        yield from _linear_views(problem)
    if tries_other_kinds():
        for view in _linear_views(problem):
            yield from map(problem.view, closed_forms.encoders(view, problem.settings))

    if kind not in ("auto", "linear"):
        yield from _imitation(problem)
    if kind == "linear" or effort is Effort.QUICK or problem.lacks_samples:
        return
    has_samples = len(problem.samples.inputs) >= problem.settings.network_samples
    if kind != "auto" or (has_samples and (has_network or tries_other_kinds())):
        yield problem.view(gradient.train(problem.samples, problem.decoders, problem.settings, problem.rng))


def _linear_views(problem: DecodingProblem) -> Iterator[EncodedView]:
    # One pixel says too little for screening to find all that matter.
    if not is_image(problem.decoders.shape) and len(columns := problem.samples.informative_columns):
        yield problem.view((problem.samples.standardised[0].only(columns),))
    yield problem.linear_view


def _imitation(problem: DecodingProblem) -> Iterator[EncodedView]:
    """Where the states are separate clusters, the network that was asked for need only learn those."""
    blind = [problem.blind]
    teacher = choose(problem, blind + closed_forms.clusters(problem, problem.linear_view, blind))
    if teacher.separated and teacher.n_states > 1:
        # Its labels have no noise and depend on no action, so nothing need be held out.
        inputs, labels = problem.samples.inputs, one_hot(teacher.labels, teacher.n_states)
        one_group, none = np.zeros(len(inputs), dtype=np.int64), np.zeros(len(inputs), dtype=bool)
        lessons = Samples(inputs, one_group, labels, labels[:, :0], none)
        yield problem.view(gradient.train(lessons, problem.decoders, problem.settings, problem.rng))


def _inherited(problem: DecodingProblem, decoder: StepDecoder) -> Candidate:
    """A decoder that was fitted to other samples, as a candidate for these."""
    if not isinstance(decoder, (BlockDecoder, SoftDecoder)):
        return problem.blind
    encoder, inputs = decoder.network.encoder, problem.samples.inputs
    reads_all_columns = decoder.is_linear and not problem.is_screening(encoder)
    view = problem.linear_view if reads_all_columns else problem.view(encoder)
    if isinstance(decoder, SoftDecoder):
        return problem.candidate(decoder, decoder.features(inputs), view)
    scores = decoder.network(inputs)
    labels = scores.argmax(axis=1)
    return problem.candidate(decoder, labels, view, are_separated(scores, labels))
