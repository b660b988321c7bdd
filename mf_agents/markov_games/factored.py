"""`gerl-factored`: GERL_MG2 with a model for each player's local state (Eqs. 5 and 6)."""

import math

import numpy as np

from mf_agents.markov_games.decoders import BlindDecoder, BlockDecoder, Decoder, ProductDecoder
from mf_agents.markov_games.experience import Transitions
from mf_agents.markov_games.factored_model import factored_model
from mf_agents.markov_games.learner import GerlLearner
from mf_agents.markov_games.representation import fitting, literal, regression
from mf_agents.markov_games.representation.fitting import Fit
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_agents.markov_games.representation.objectives import Likelihood
from mf_agents.markov_games.representation.regression import Samples
from mf_agents.markov_games.representation.trainer import Trainer
from mf_agents.markov_games.step_models import StepModel
from mf_envs import checks

# The most entries in a plan, H · joint states · joint actions · players: eight binary players at H = 8.
MAX_PLAN = 2**22


class FactoredGerl(GerlLearner):
    """Its samples grow with the size of a neighbourhood. Its plans still range over all joint states."""

    given = "sizes and the graph"

    def _prepare(self) -> Fit:
        spec, players = self.spec, self.spec.n_players
        if spec.neighbourhoods is None:
            raise ValueError(
                "gerl-factored needs a game that declares neighbourhoods, such as mf/FactoredGame-v0"
            )
        self.neighbourhoods = spec.neighbourhoods
        if len(spec.neighbourhoods) != players or spec.n_features % players:
            raise ValueError("each player needs a neighbourhood, and an equally long part of the observation")
        for player, group in enumerate(spec.neighbourhoods):
            if player not in checks.indices(f"player {player}'s neighbour", group, players):
                raise ValueError(f"player {player}'s neighbourhood must hold that player")
        n_latent = self._n_latent(spec.n_latent)
        sizes = (spec.horizon, n_latent**players, self.n_actions, players)
        remedy = "Values do not factor, so exact planning needs fewer players, local states or steps."
        checks.refuse_oversize("gerl-factored's plan", *sizes, remedy=remedy, limit=MAX_PLAN)
        self.trainer = Trainer(self.settings, Likelihood, n_latent, (spec.n_features // players,), None)
        return Fit(ProductDecoder((BlindDecoder(),) * players))

    def _fit(self, h: int) -> Fit:
        before, after = (fit.decoder for fit in self.state.experience.fits[h : h + 2])
        assert isinstance(before, ProductDecoder) and isinstance(after, ProductDecoder)
        kept, held_out = self._foremost(h, self.trainer.n_latent * self.n_actions)
        parts, fits = list(before.parts), []
        for player in range(len(parts)):
            fits.append(self._local_fit(self._samples(player, kept, held_out, parts, after), parts[player]))
            parts[player] = fits[-1].decoder
        changed = [fit.gain for fit, old in zip(fits, before.parts, strict=True) if fit.decoder is not old]
        decoder = ProductDecoder(tuple(parts)) if changed else before
        settled, complete = all(fit.settled for fit in fits), all(fit.complete for fit in fits)
        return Fit(decoder, settled, max(fit.misfit for fit in fits), max(changed, default=0.0), complete)

    def _samples(
        self, player: int, kept: Transitions, held_out: Array, parts: list[Decoder], after: ProductDecoder
    ) -> Samples:
        """A local state is read from the outcomes of all who depend on it, given its neighbours."""
        players, counts = self.spec.n_players, self.spec.action_counts
        now, then = (np.hsplit(array, players) for array in (kept.observations, kept.next_observations))
        actions, groups = np.unravel_index(kept.actions, counts), np.zeros(len(kept), dtype=np.int64)
        for other in self.neighbourhoods[player]:
            groups = groups * counts[other] + actions[other]
            if other != player:
                groups = groups * parts[other].n_cells + parts[other].cells(now[other])
        dependants = [other for other, group in enumerate(self.neighbourhoods) if player in group]
        decoded = np.hstack([after.parts[other].features(then[other]) for other in dependants])
        following = [then[player]] if self.settings.literal else [decoded, then[player]]
        return regression.samples_of(
            now[player], groups, kept.rewards[:, dependants], following, held_out, self.rng
        )

    def _local_fit(self, samples: Samples, previous: Decoder) -> Fit:
        if not self.settings.literal:
            return fitting.update(previous, samples, self.trainer, self.rng)
        start = previous.network if isinstance(previous, BlockDecoder) else None
        decoder = BlockDecoder(literal.maximum_likelihood(samples, start, self.trainer, self.rng))
        misfit = regression.misfit_of(samples, decoder.features(samples.inputs), self.rng)
        return Fit(decoder, misfit=misfit, gain=math.inf)

    def _model(self, h: int) -> StepModel:
        tally, sizes = self.state.experience.tallies[h], self.state.experience.fits[h].decoder.sizes
        centred = not self.settings.literal
        return factored_model(tally, sizes, self.spec.action_counts, self.neighbourhoods, self.ridge, centred)

    def _slack(self, zeta: float) -> float:
        return 2 * self.spec.horizon * self.spec.n_players * math.sqrt(max(self.spec.action_counts) * zeta)
