"""What `gerl` and `gerl-mb` share: one trained decoder per step, of the whole observation."""

import math
from abc import abstractmethod

import numpy as np

from mf_agents.markov_games.decoders import Network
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
# A settled decoder is only checked, for which this many samples are enough.
CHECKED = 2**14


class JointLearner(GerlLearner):
    objective: ObjectiveType

    def _prepare(self) -> Fit:
        spec = self.spec
        declared = spec.n_latent and spec.n_latent ** (spec.n_players if spec.neighbourhoods else 1)
        n_latent = self.settings.n_latent or declared
        if n_latent is None:
            raise ValueError("this env does not declare its number of latent states: pass n_latent=")
        sizes = (spec.horizon, n_latent, self.n_actions, n_latent + 2 * spec.n_players)
        remedy = "Use fewer latent states or joint actions, or gerl-factored on a factored game."
        checks.refuse_oversize("the counts", *sizes, remedy=remedy, limit=MAX_COUNTS)
        affordable = math.isqrt(MAX_COUNTS // (8 * spec.horizon * self.n_actions))
        net_size = max(n_latent, min(LARGEST_NET, affordable))
        self.trainer = Trainer(
            self.settings, self.objective, n_latent, spec.observation_space.shape, net_size
        )
        return Fit()

    def _fit(self, h: int) -> Fit:
        experience, trainer, rng = self.state.experience, self.trainer, self.rng
        previous = experience.fits[h]
        limit = max(CHECKED, 16 * trainer.n_latent * self.n_actions) if previous.settled else None
        kept, held_out = experience.buffers[h].foremost(limit)
        following = [experience.fits[h + 1].decoder.features(kept.next_observations), kept.next_observations]
        if not self.settings.literal:
            samples = regression.samples_of(
                kept.observations, kept.actions, kept.rewards, following, held_out, rng
            )
            return fitting.update(previous, samples, trainer, rng)
        nothing = np.zeros(len(kept), dtype=bool)
        samples = regression.samples_of(
            kept.observations, kept.actions, kept.rewards, following[1:], nothing, rng
        )
        network = self._literal_update(kept, samples, getattr(previous.decoder, "network", None))
        features = simplex.softmax(network(kept.observations))
        decoder = fitting.soft_decoder(network, features, trainer.net_size, rng)
        return Fit(
            decoder, misfit=tuple(regression.misfit(samples, features, samples.inputs, rng)), gain=math.inf
        )

    @abstractmethod
    def _literal_update(self, kept: Transitions, samples: Samples, start: Network | None) -> Network: ...
