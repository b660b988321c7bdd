"""The default representation update: list candidate decoders, cheapest first, and choose by one rule."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from mf_agents.markov_games.decoders import BlindDecoder, BlockDecoder, SoftDecoder, StepDecoder
from mf_agents.markov_games.representation import clusters, gradient, neural, regression, spectral
from mf_agents.markov_games.representation.method import Candidate, Method, Problem, View, least_error
from mf_agents.markov_games.representation.partitions import discriminant
from mf_agents.markov_games.representation.regression import Samples
from mf_envs.storage import Storable

# In standard errors: a decoder is in doubt when the test of misfit finds this much.
SUSPECT = 3.0
CLOSED_FORMS: tuple[Method, ...] = (clusters.propose, spectral.propose)
TRAINED: tuple[Method, ...] = (gradient.propose,)


@dataclass(frozen=True, eq=False)
class Fit(Storable, tag="gerl-fit"):
    """A step's decoder and what is known about it.

    Attributes:
        settled: Its states lie clear of each other, and it misses nothing.
        misfit: What it misses; see `regression.Misfit`.
        gain: By how many standard errors it predicts better than the decoder before it.
        complete: It is settled and has all `n_latent` states, so there is little left to find.
    """

    decoder: StepDecoder = field(default_factory=BlindDecoder)
    settled: bool = False
    misfit: tuple[float, float] = (0.0, 0.0)
    gain: float = 0.0
    complete: bool = False

    @classmethod
    def tested(cls, decoder: StepDecoder, samples: Samples, rng: np.random.Generator) -> "Fit":
        """A given decoder, with what it misses."""
        return cls(decoder, misfit=regression.misfit_of(samples, decoder.features(samples.inputs), rng))


def choose(candidates: Sequence[Candidate]) -> Candidate:
    """The plainest candidate that does not predict significantly worse than the best.

    Clear blocks come first, the finest of them before the others, since telling apart two real
    clusters costs little and may reveal a state that is still rare. Then blocks come before
    soft decoders, and linear ones before the rest.
    """
    best = least_error(candidates)
    return min(
        (candidate for candidate in candidates if not candidate.is_worse_than(best)),
        key=lambda c: (0, -c.n_states) if c.clear else (1 + c.soft + 2 * (not c.linear), c.errors.sum()),
    )


def search(problem: Problem, previous: StepDecoder) -> Fit:
    """Fit a decoder to one step's samples. The search ends at the first choice that is settled."""
    samples, n_latent = problem.samples, problem.decoders.n_latent
    if n_latent == 1 or samples.held_out.all() or not problem.linear_view.points.shape[1]:
        return Fit.tested(previous, samples, problem.rng)
    incumbent, probes = _inherited(problem, previous), regression.probes_of(samples.inputs, problem.rng)

    @cache
    def judged(candidate: Candidate) -> Fit:
        misfit, full = regression.misfit(samples, candidate.features, probes), candidate.n_states == n_latent
        convincing = full and candidate.clear and problem.blind.is_worse_than(candidate)
        settled = misfit.score < SUSPECT and (convincing or candidate.compact)
        gain = regression.excess(incumbent.errors, candidate.errors)
        return Fit(candidate.decoder, settled, misfit, gain, settled and full)

    if incumbent.clear and judged(incumbent).complete:
        return judged(incumbent)
    candidates = [incumbent, problem.blind]
    for view, methods in _trials(problem, incumbent):
        for method in methods if view.points.shape[1] else ():
            candidates += method(problem, view, candidates)
        if (best := choose(candidates)).clear and judged(best).settled:
            break
    fit = judged(choose(candidates))
    # What it misses for want of data is no fault of the settings.
    return replace(fit, misfit=(0.0, 0.0)) if problem.lacks_samples else fit


def _trials(problem: Problem, incumbent: Candidate) -> Iterator[tuple[View, Sequence[Method]]]:
    """Each view with the methods to try on it. A view is built only when its turn comes."""
    for view in _views(problem, incumbent):
        yield view, CLOSED_FORMS
        yield view, TRAINED


def _views(problem: Problem, incumbent: Candidate) -> Iterator[View]:
    samples, decoders, rng = problem.samples, problem.decoders, problem.rng
    if incumbent.view is not None and not incumbent.linear:
        yield incumbent.view
    if decoders.kind in ("auto", "linear"):
        yield problem.linear_view
    elif (
        teacher := choose([problem.blind, *clusters.propose(problem, problem.linear_view, [problem.blind])])
    ).compact:
        yield problem.view(neural.imitate(samples, teacher.features, decoders, rng))
    if decoders.kind != "linear" and not problem.lacks_samples:
        yield problem.view(neural.train(samples, decoders, rng))


def _inherited(problem: Problem, decoder: StepDecoder) -> Candidate:
    """A decoder that was fitted to other samples, as a candidate for these."""
    if not isinstance(decoder, (BlockDecoder, SoftDecoder)):
        return problem.blind
    network, features = decoder.network, decoder.features(problem.samples.inputs)
    view = problem.linear_view if network.is_linear else problem.view(network.encoder)
    clear = False
    if isinstance(decoder, BlockDecoder):
        # It stays clear only if recentring on these samples would move none of them.
        labels = features.argmax(axis=1)
        partition = discriminant(view.points, labels)
        clear = np.array_equal(partition.labels, labels) and partition.is_clear(view.points)
    return problem.candidate(decoder, features, view, clear)
