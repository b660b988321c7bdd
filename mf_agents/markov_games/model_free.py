"""`gerl`: model-free GERL_MG2 (Algorithms 2 and 3)."""

from dataclasses import replace

from mf_agents.markov_games.decoders import Network
from mf_agents.markov_games.experience import Transitions
from mf_agents.markov_games.joint import JointLearner
from mf_agents.markov_games.representation import literal
from mf_agents.markov_games.representation.objectives import LeastSquares
from mf_agents.markov_games.representation.regression import Samples
from mf_agents.markov_games.settings import ModelFreeSettings
from mf_agents.markov_games.step_models import StepModel, ridge_model


class Gerl(JointLearner):
    """Learns features on which the outcomes of a step are linear, and plans by least squares."""

    Settings = ModelFreeSettings
    objective = LeastSquares

    def _literal_update(self, kept: Transitions, samples: Samples, start: Network | None) -> Network:
        raw = replace(samples, successors=kept.next_observations)
        return literal.min_max_min(raw, start, self.trainer, self.rng)

    def _model(self, h: int) -> StepModel:
        experience = self.state.experience
        return ridge_model(
            experience.tallies[h], experience.fits[h].decoder, self.ridge, not self.settings.literal
        )
