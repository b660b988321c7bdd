"""What `gerl` and `gerl-mb` share: one trained decoder per step, of the whole observation."""

import math
from abc import abstractmethod

from mf_agents.markov_games.decoders import Network, SoftDecoder
from mf_agents.markov_games.experience import Transitions
from mf_agents.markov_games.learner import GerlLearner
from mf_agents.markov_games.representation import fitting, regression
from mf_agents.markov_games.representation.fitting import Fit
from mf_agents.markov_games.representation.objectives import ObjectiveType
from mf_agents.markov_games.representation.regression import Samples
from mf_agents.markov_games.representation.trainer import Trainer
from mf_envs import checks, simplex

# The most entries in all steps' counts: H · cells · joint actions · next cells.
MAX_COUNTS = 2**25
LARGEST_NET = 128


class JointLearner(GerlLearner):
    objective: ObjectiveType

    def _prepare(self) -> Fit:
        spec = self.spec
        n_latent = self._n_latent(
            spec.n_latent and spec.n_latent ** (spec.n_players if spec.neighbourhoods else 1)
        )
        sizes = (spec.horizon, n_latent, self.n_actions, n_latent + 2 * spec.n_players)
        remedy = "Use fewer latent states or joint actions, or gerl-factored on a factored game."
        checks.refuse_oversize("the counts", *sizes, remedy=remedy, limit=MAX_COUNTS)
        affordable = math.isqrt(MAX_COUNTS // (8 * spec.horizon * self.n_actions))
        self.net_size = max(n_latent, min(LARGEST_NET, affordable))
        self.trainer = Trainer(
            self.settings, self.objective, n_latent, spec.observation_space.shape, self.net_size
        )
        return Fit()

    def _samples(self, h: int) -> tuple[Transitions, Samples]:
        kept, held_out = self._foremost(h, self.trainer.n_latent * self.n_actions)
        following = [kept.next_observations]
        if not self.settings.literal:
            following.append(self.state.experience.fits[h + 1].decoder.features(kept.next_observations))
        return kept, regression.samples_of(
            kept.observations, kept.actions, kept.rewards, following, held_out, self.rng
        )

    def _fit(self, h: int) -> Fit:
        previous, (kept, samples) = self.state.experience.fits[h].decoder, self._samples(h)
        if not self.settings.literal:
            return fitting.update(previous, samples, self.trainer, self.rng)
        network = self._literal_update(
            kept, samples, previous.network if isinstance(previous, SoftDecoder) else None
        )
        features = simplex.softmax(network(kept.observations))
        decoder = fitting.soft_decoder(network, features, self.net_size, self.rng)
        return Fit(decoder, misfit=regression.misfit_of(samples, features, self.rng), gain=math.inf)

    @abstractmethod
    def _literal_update(self, kept: Transitions, samples: Samples, start: Network | None) -> Network: ...
