"""`gerl-factored`: the default form of GERL_MG2 with a model for each player (Eqs. 5 and 6 of Ni et al.)."""

import numpy as np

from mf_agents.markov_games import factors
from mf_agents.markov_games.decoders import ProductDecoder, StepDecoder
from mf_agents.markov_games.practical import Gerl
from mf_agents.markov_games.representation.columns import standardised
from mf_agents.markov_games.representation.decoder_class import DecoderClass
from mf_agents.markov_games.representation.method import DecodingProblem, Effort
from mf_agents.markov_games.representation.objectives import Likelihood
from mf_agents.markov_games.representation.outcomes import standardised_rewards
from mf_agents.markov_games.representation.regression import samples_of
from mf_agents.markov_games.representation.search import Fit, SharedEncoder, search
from mf_agents.planning.games.empirical import StepModel, step_mean
from mf_agents.planning.games.factored import factored_model


class FactoredGerl(Gerl):
    """Its samples grow with the size of a neighbourhood. Its plans still range over all joint states."""

    objective = Likelihood
    given = "sizes and the graph"

    def _decoders(self) -> tuple[DecoderClass, StepDecoder]:
        return factors.local_class(self.spec, self.settings), factors.blind(self.spec)

    def _fit(self, h: int, effort: Effort, shared: SharedEncoder) -> Fit:
        before, after = (fit.decoder for fit in self.state.experience.fits[h : h + 2])
        kept, held_out = self._transitions(h, effort)
        parts, following, fits, gains = factors.parts_of(before), factors.parts_of(after), [], []
        then = np.hsplit(kept.next_observations, len(parts))
        for player, previous in enumerate(parts):
            local = factors.local_transitions(self.spec, player, kept, parts)
            ahead = [
                following[other].features(then[other]) for other in factors.dependants(self.spec, player)
            ]
            outcomes = (
                standardised_rewards(local.rewards, local.actions),
                [*ahead, standardised(then[player])],
            )
            samples = samples_of(local.observations, local.actions, *outcomes, held_out, self.rng)
            fit = search(
                DecodingProblem(samples, self.decoder_class, self.objective, self.rng, effort), previous
            )
            parts[player] = fit.decoder
            fits.append(fit)
            if fit.decoder is not previous:
                gains.append(fit.gain)
        return Fit(
            ProductDecoder(tuple(parts)) if gains else before,
            settled=all(fit.settled for fit in fits),
            misfit=max(fit.misfit for fit in fits),
            gain=max(gains, default=0.0),
            complete=all(fit.complete for fit in fits),
            predictive=any(fit.predictive for fit in fits),
        )

    def _estimate(self, h: int) -> StepModel:
        spec, experience = self.spec, self.state.experience
        graph = experience.fits[h].decoder.sizes, spec.action_counts, factors.neighbourhoods(spec)
        return factored_model(self.state.counts(h), *graph, self.settings.ridge, step_mean)

    def _slack(self, zeta: float) -> float:
        return factors.slack(self.spec, zeta)
