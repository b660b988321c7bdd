"""`gerl-mb`: model-based GERL_MG2 (Algorithm 1)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mf_agents.core.results import Report, Status
from mf_agents.markov_games.decoders import Network
from mf_agents.markov_games.experience import Transitions
from mf_agents.markov_games.finite_class import Evidence, members_of
from mf_agents.markov_games.joint import JointLearner
from mf_agents.markov_games.representation import literal, regression
from mf_agents.markov_games.representation.fitting import Fit
from mf_agents.markov_games.representation.objectives import Likelihood
from mf_agents.markov_games.representation.regression import Samples
from mf_agents.markov_games.settings import GerlSettings
from mf_agents.markov_games.step_models import StepModel, likelihood_model, ridge_model


@dataclass(frozen=True)
class ModelBasedSettings(GerlSettings):
    """Adds a finite class.

    Attributes:
        model_class: A list of block or low-rank games, one of which has the env's transitions and
            emission. Their rewards are not read. Without it, a latent-variable model is trained.
    """

    model_class: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model_class is None:
            return
        object.__setattr__(self, "model_class", members_of(self.model_class))
        if self.decoder != "auto":
            raise ValueError("decoder= has no use with model_class=, whose games bring their own")
        if self.n_latent is None:
            object.__setattr__(self, "n_latent", self.model_class[0].transitions.shape[1])


class ModelBasedGerl(JointLearner):
    """Fits a normalised transition model by maximum likelihood, and plans over its components."""

    Settings = ModelBasedSettings
    objective = Likelihood
    settings: ModelBasedSettings

    def __init__(self, spec: Any, settings: Any, rng: np.random.Generator, budget: int | None) -> None:
        super().__init__(spec, settings, rng, budget)
        if (members := settings.model_class) is not None:
            for member in members:
                member.require_sizes(spec, settings.n_latent)
            counts = np.zeros((spec.horizon, *members[0].moves(0).shape))
            self.state.evidence = Evidence(np.zeros(len(members)), counts)
            self.given = f"a class of {len(members)} models"

    def report(self) -> Report:
        report, evidence = super().report(), self.state.evidence
        if evidence is None:
            return report
        standing = {"model": evidence.leader, "survivors": int(np.isfinite(evidence.log_likelihoods).sum())}
        report = replace(report, details=report.details | standing)
        fits = not evidence.rejected and report.status != Status.STALLED
        return report if fits else replace(report, status=Status.CLASS_REJECTED, reason="")

    def _represent(self, steps: list[Transitions]) -> None:
        if (evidence := self.state.evidence) is not None:
            evidence.weigh(self.settings.model_class, steps)
            leader, experience = self.settings.model_class[evidence.leader], self.state.experience
            if leader.view != evidence.view:
                experience.restart([leader.decoder(h, self.net_size, self.rng) for h in range(len(steps))])
                later = enumerate(experience.decoders[1:], start=1)
                evidence.components = tuple(leader.components(h, decoder, self.rng) for h, decoder in later)
                evidence.view = leader.view
        super()._represent(steps)

    def _fit(self, h: int) -> Fit:
        if self.state.evidence is None:
            return super()._fit(h)
        # The class supplies the decoder, so all that is left is to test it.
        decoder, samples = self.state.experience.fits[h].decoder, self._samples(h)[1]
        return Fit(decoder, misfit=regression.misfit_of(samples, decoder.features(samples.inputs), self.rng))

    def _literal_update(self, kept: Transitions, samples: Samples, start: Network | None) -> Network:
        return literal.maximum_likelihood(samples, start, self.trainer, self.rng)

    def _model(self, h: int) -> StepModel:
        experience, evidence = self.state.experience, self.state.evidence
        estimate = likelihood_model if evidence is None else ridge_model
        model = estimate(
            experience.tallies[h], experience.fits[h].decoder, self.ridge, not self.settings.literal
        )
        if evidence is None:
            return model
        return replace(
            model, arrivals=self.settings.model_class[evidence.leader].moves(h) @ evidence.components[h]
        )
