"""`gerl-factored`: the default form of GERL_MG2 with a model for each player (Eqs. 5 and 6 of Ni et al.)."""

from mf_agents.markov_games import factors
from mf_agents.markov_games.decoders import ProductDecoder, StepDecoder
from mf_agents.markov_games.practical import Gerl
from mf_agents.markov_games.representation.decoder_class import DecoderClass
from mf_agents.markov_games.representation.method import Problem
from mf_agents.markov_games.representation.objectives import Likelihood
from mf_agents.markov_games.representation.search import Fit, search
from mf_agents.planning.games.empirical import StepModel, step_mean
from mf_agents.planning.games.factored import factored_model


class FactoredGerl(Gerl):
    """Its samples grow with the size of a neighbourhood. Its plans still range over all joint states."""

    objective = Likelihood
    given = "sizes and the graph"

    def _decoders(self) -> tuple[DecoderClass, StepDecoder]:
        return factors.local_class(self.spec, self.settings), factors.blind(self.spec)

    def _fit(self, h: int) -> Fit:
        before, after = (fit.decoder for fit in self.state.experience.fits[h : h + 2])
        kept, held_out = self._transitions(h)
        parts, following, fits, gains = factors.parts_of(before), factors.parts_of(after), [], []
        for player, previous in enumerate(parts):
            samples = factors.local_samples(self.spec, player, kept, held_out, parts, following, self.rng)
            fit = search(Problem(samples, self.decoder_class, self.objective, self.rng), previous)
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
        )

    def _estimate(self, h: int) -> StepModel:
        spec, experience = self.spec, self.state.experience
        graph = experience.fits[h].decoder.sizes, spec.action_counts, factors.neighbourhoods(spec)
        return factored_model(experience.counts[h], *graph, self.settings.ridge, step_mean)

    def _slack(self, zeta: float) -> float:
        return factors.slack(self.spec, zeta)
