"""Tests of the paper's assumptions, and what to tell the user when the data contradict them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_agents.markov_games.decoders import Decoder, SoftDecoder
from mf_agents.markov_games.experience import Transitions
from mf_agents.markov_games.representation import regression
from mf_agents.markov_games.representation.fitting import Fit
from mf_agents.markov_games.representation.linear_algebra import Array, one_hot, whitened
from mf_agents.markov_games.settings import GerlSettings
from mf_envs.storage import Storable

# A misfit is reported when it is both certain (in standard errors) and large (as a share).
CERTAIN, LARGE = 5.0, 0.05
FEWEST_EPISODES, MOST_EPISODES = 256, 4096
HISTORY_WIDTH = 128


def _fails(misfit: tuple[float, float]) -> bool:
    return misfit[0] > CERTAIN and misfit[1] > LARGE


@dataclass(frozen=True)
class Hindsight(Storable):
    """The last test of whether an episode's past predicts what its present observation does not.

    Attributes:
        episodes: The size of the round that was tested.
        step: The first step at which the past does, if any.
    """

    episodes: int = 0
    step: int | None = None

    def after(
        self, steps: Sequence[Transitions], decoders: Sequence[Decoder], rng: np.random.Generator
    ) -> "Hindsight":
        """Test these episodes if they are many more than last time, or if the last test failed."""
        episodes, growth = len(steps[0]), 1.5 if self.episodes < MOST_EPISODES else 8
        if episodes < max(FEWEST_EPISODES, growth * self.episodes if self.step is None else 0):
            return self
        past = np.empty((min(episodes, MOST_EPISODES), 0), dtype=np.float32)
        for h, (whole, decoder) in enumerate(zip(steps, decoders, strict=False)):
            step = whole[:MOST_EPISODES]
            if past.shape[1] and _past_matters(past, step, decoder, rng):
                return Hindsight(episodes, h)
            actions = one_hot(np.unique(step.actions, return_inverse=True)[1] % HISTORY_WIDTH, HISTORY_WIDTH)
            news = [whitened(block, rng, 16) for block in (step.observations, step.rewards, actions)]
            past = np.hstack([*news, past], dtype=np.float32)[:, :HISTORY_WIDTH]
        return Hindsight(episodes)


def _past_matters(past: Array, step: Transitions, decoder: Decoder, rng: np.random.Generator) -> bool:
    none = np.zeros(len(past), dtype=bool)
    samples = regression.samples_of(past, step.actions, step.rewards, [step.next_observations], none, rng)
    features = decoder.features(step.observations)
    if not _fails(regression.misfit_of(samples, features, rng)):
        return False
    # The past also gives away a state that the observation shows and the decoder has yet to learn.
    room = int(np.clip(len(past) // (5 * samples.n_groups) - features.shape[1], 0, 16))
    shown = np.hstack([features, whitened(step.observations, rng, room)])
    return _fails(regression.misfit_of(samples, shown, rng))


def summary(fits: Sequence[Fit]) -> dict[str, Any]:
    decoders = [fit.decoder for fit in fits]
    return {
        "latent_states": [d.centres.shape[1] if isinstance(d, SoftDecoder) else d.n_cells for d in decoders],
        "soft_steps": [h for h, decoder in enumerate(decoders) if isinstance(decoder, SoftDecoder)],
        "unexplained": [fit.misfit[1] if fit.misfit[0] > CERTAIN else 0.0 for fit in fits],
    }


def reason(fits: Sequence[Fit], hindsight: Hindsight, settings: GerlSettings) -> str:
    """Why the policy cannot be trusted, or nothing."""
    failing = [h for h, fit in enumerate(fits) if _fails(fit.misfit)]
    if failing:
        h = max(failing, key=lambda step: fits[step].misfit[1])
        wider = 'decoder="mlp"' if settings.decoder == "linear" else "a wider decoder"
        return (
            f"At step {h} the decoder misses {fits[h].misfit[1]:.0%} or more of what the observation says "
            "about the rewards and the next observation, so the policy may be far from an equilibrium. Raise "
            f"n_latent; if that does not help, try {wider} or more gradient_steps."
        )
    if hindsight.step is not None:
        return (
            f"At step {hindsight.step} the episode's past predicts what the observation does not, so "
            "the observation is not a Markov state and the policy may be far from an equilibrium. Add the "
            "missing history to the observation."
        )
    return ""
