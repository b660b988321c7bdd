"""When the default form fits a decoder again, how hard it tries, and on how many samples."""

import math
from dataclasses import dataclass

import numpy as np

from mf_agents.core.messages.specs import GameSpec
from mf_agents.markov_games.experience import BUFFER_ENTRIES, LARGEST_BUFFER, SMALLEST_BUFFER, Experience
from mf_agents.markov_games.representation.decoder_class import DecoderClass
from mf_agents.markov_games.representation.method import Effort
from mf_agents.markov_games.settings import GerlSettings

CLUSTERED_ENTRIES = 2**22


@dataclass(frozen=True)
class Schedule:
    """Training comes as the episodes grow by a factor, so that all of it costs a few times the last."""

    spec: GameSpec
    settings: GerlSettings
    decoders: DecoderClass
    capacity: int

    @property
    def dimension(self) -> int:
        """The length of φ: the number of latent states times that of joint actions."""
        return self.decoders.n_latent * math.prod(self.spec.action_counts)

    @property
    def ample_episodes(self) -> int:
        """After these, more data are unlikely to give another decoder. An exhaustive search falls here."""
        return min(self.settings.ample_visits * self.dimension, self.capacity)

    @property
    def checked_rows(self) -> int:
        """The samples on which a settled decoder is checked."""
        return min(max(self.settings.checked_visits * self.dimension, SMALLEST_BUFFER), self.fitted_rows)

    @property
    def fitted_rows(self) -> int:
        """The most samples that a decoder is fitted to, from all the steps that share it."""
        if self.decoders.has_many_states:
            # The buffers put rare states first, and more samples of the common ones would only cost time.
            enough = max(
                3 * self.settings.samples_per_feature * self.dimension,
                CLUSTERED_ENTRIES // self.spec.n_features,
            )
            return min(enough, max(self.capacity, LARGEST_BUFFER))
        return max(self.capacity, min(LARGEST_BUFFER, BUFFER_ENTRIES // (2 * self.spec.n_features)))

    def room(self, experience: Experience) -> int:
        """The size to which the buffers may grow. Decoders that are complete need only be checked."""
        is_complete = all(fit.is_complete(self.decoders) for fit in experience.fits[:-1])
        return self.ample_episodes if is_complete else self.capacity

    def is_due(self, before: int, after: int, period: int = 1) -> bool:
        """Whether the round that took the episodes from `before` to `after` has a `period`-th training."""

        def number(episodes: int) -> int:
            return math.floor(math.log(max(episodes, 1) / self.ample_episodes, self.settings.growth) / period)

        return number(after) > number(before)

    def effort(self, experience: Experience, h: int, before: int, after: int) -> Effort:
        """What that round would spend on step h."""
        fit, settings = experience.fits[h], self.settings
        misses_something = fit.misfit[0] >= settings.misfit_score
        # A decoder that outlasted the search on ample data gives way only if it misses something.
        # Before that even a settled one is tested again, since a test on few samples sees little.
        has_outlasted = before >= self.ample_episodes and (fit.settled or fit.predictive)
        if self.is_due(before, after, settings.exhaustive_period) and (misses_something or not has_outlasted):
            return Effort.EXHAUSTIVE
        shows_something = fit.predictive or misses_something or self.decoders.kind != "auto"
        if self.is_due(before, after) and shows_something and not fit.settled:
            return Effort.THOROUGH
        visits = experience.counts[h].visits
        is_sure = fit.is_complete(self.decoders) and visits.sum(axis=1).min() >= settings.known_visits
        needed = settings.novelty_if_complete if is_sure else settings.novelty
        is_stale = experience.novelty[h] > needed * np.count_nonzero(visits)
        return Effort.QUICK if is_stale else Effort.NONE
