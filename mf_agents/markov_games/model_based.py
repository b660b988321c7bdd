"""`gerl-mb`: the default form of model-based GERL_MG2 (Algorithm 1 of Ni et al.)."""

import numpy as np

from mf_agents.core.results import Report
from mf_agents.core.specs import GameSpec
from mf_agents.markov_games.experience import Transitions
from mf_agents.markov_games.finite_class import Evidence, ModelClassSettings
from mf_agents.markov_games.practical import Gerl
from mf_agents.markov_games.representation.method import Effort
from mf_agents.markov_games.representation.objectives import Likelihood
from mf_agents.markov_games.representation.search import Fit, SharedEncoder
from mf_agents.planning.games.empirical import StepModel, likelihood_model, ridge_model, step_mean


class ModelBasedGerl(Gerl):
    """Fits a normalised transition model by maximum likelihood, and plans over its components."""

    Settings = ModelClassSettings
    objective = Likelihood
    settings: ModelClassSettings

    def __init__(
        self, spec: GameSpec, settings: ModelClassSettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        super().__init__(spec, settings, rng, budget)
        if settings.members:
            self.state.evidence = Evidence.empty(settings.members, spec, self.decoder_class.n_latent)
            self.given = f"a class of {len(settings.members)} models"

    def _learn_representation(self, steps: list[Transitions]) -> None:
        if (evidence := self.state.evidence) is not None:
            members, net_size = self.settings.members, self.decoder_class.net_size
            evidence.weigh(members, steps)
            evidence.follow_leader(members, self.state.experience, net_size, self.rng)
        super()._learn_representation(steps)

    def _fit(self, h: int, effort: Effort, shared: SharedEncoder) -> Fit:
        if self.state.evidence is None:
            return super()._fit(h, effort, shared)
        # The class supplies the decoder, so all that is left is to test it.
        return Fit.tested(self.state.experience.fits[h].decoder, self._samples(h, effort), self.rng)

    def _estimate(self, h: int) -> StepModel:
        experience, evidence = self.state.experience, self.state.evidence
        data = self.state.counts(h), experience.fits[h].decoder.cell_features, self.settings.ridge
        if evidence is None:
            return likelihood_model(*data, step_mean)
        return evidence.with_transitions(self.settings.members, h, ridge_model(*data, step_mean))

    def report(self) -> Report:
        evidence = self.state.evidence
        return super().report() if evidence is None else evidence.judge(super().report())
