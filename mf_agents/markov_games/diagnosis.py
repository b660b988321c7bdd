"""Tests of the paper's assumptions, and what to tell the user when the data contradict them."""

from collections.abc import Sequence

import numpy as np

from mf_agents.core.results import Report, Status
from mf_agents.markov_games.decoders import SoftDecoder, StepDecoder
from mf_agents.markov_games.experience import Transitions
from mf_agents.markov_games.representation import regression
from mf_agents.markov_games.representation.linear_algebra import Array, one_hot, whitened
from mf_agents.markov_games.representation.search import Fit
from mf_agents.markov_games.settings import GerlSettings
from mf_agents.markov_games.state import State
from mf_envs.policies import Policy

# A misfit is reported when it is both certain (in standard errors) and large (as a share).
CERTAIN, LARGE = 5.0, 0.05
FEWEST_EPISODES, MOST_EPISODES = 256, 4096
HISTORY_WIDTH = 128


def _fails(misfit: tuple[float, float]) -> bool:
    return misfit[0] > CERTAIN and misfit[1] > LARGE


def first_non_markov_step(
    steps: Sequence[Transitions], decoders: Sequence[StepDecoder], rng: np.random.Generator
) -> int | None:
    """The first step at which these episodes' past predicts what their present observation does not."""
    past = np.empty((min(len(steps[0]), MOST_EPISODES), 0), dtype=np.float32)
    for h, (whole, decoder) in enumerate(zip(steps, decoders, strict=True)):
        step = whole[:MOST_EPISODES]
        if past.shape[1] and _past_matters(past, step, decoder, rng):
            return h
        actions = one_hot(np.unique(step.actions, return_inverse=True)[1] % HISTORY_WIDTH, HISTORY_WIDTH)
        news = [whitened(block, rng, 16) for block in (step.observations, step.rewards, actions)]
        past = np.hstack([*news, past], dtype=np.float32)[:, :HISTORY_WIDTH]
    return None


def check_markov(state: State, steps: Sequence[Transitions], rng: np.random.Generator) -> None:
    """Test these episodes if they are many more than last time, or if the last test failed."""
    episodes, tested = len(steps[0]), state.tested_episodes
    growth = 1.5 if tested < MOST_EPISODES else 8
    if episodes >= max(FEWEST_EPISODES, growth * tested if state.non_markov_step is None else 0):
        state.tested_episodes = episodes
        state.non_markov_step = first_non_markov_step(steps, state.experience.decoders, rng)


def _past_matters(past: Array, step: Transitions, decoder: StepDecoder, rng: np.random.Generator) -> bool:
    none = np.zeros(len(past), dtype=bool)
    samples = regression.samples_of(past, step.actions, step.rewards, [step.next_observations], none, rng)
    features = decoder.features(step.observations)
    if not _fails(regression.misfit_of(samples, features, rng)):
        return False
    # The past also gives away a state that the observation shows and the decoder has yet to learn.
    room = int(np.clip(len(past) // (5 * samples.n_groups) - features.shape[1], 0, 16))
    shown = np.hstack([features, whitened(step.observations, rng, room)])
    return _fails(regression.misfit_of(samples, shown, rng))


def report(policy: Policy, details: dict[str, object], state: State, settings: GerlSettings) -> Report:
    """The policy with the status that the tests give it."""
    reason, details = _reason(state, settings), details | _summary(state.experience.fits[:-1])
    return Report(policy, Status.STALLED if reason else Status.BUDGET, details=details, reason=reason)


def _summary(fits: Sequence[Fit]) -> dict[str, object]:
    decoders = [fit.decoder for fit in fits]
    return {
        "latent_states": [d.centres.shape[1] if isinstance(d, SoftDecoder) else d.n_cells for d in decoders],
        "soft_steps": [h for h, decoder in enumerate(decoders) if isinstance(decoder, SoftDecoder)],
        "unexplained": [fit.misfit[1] if fit.misfit[0] > CERTAIN else 0.0 for fit in fits],
    }


def _reason(state: State, settings: GerlSettings) -> str:
    """Why the policy cannot be trusted, or nothing."""
    fits = state.experience.fits[:-1]
    failing = [h for h, fit in enumerate(fits) if _fails(fit.misfit)]
    if failing:
        h = max(failing, key=lambda step: fits[step].misfit[1])
        wider = 'decoder="mlp"' if settings.decoder == "linear" else "a wider decoder"
        return (
            f"At step {h} the decoder misses {fits[h].misfit[1]:.0%} or more of what the observation says "
            "about the rewards and the next observation, so the policy may be far from an equilibrium. Raise "
            f"n_latent; if that does not help, try {wider} or more gradient_steps."
        )
    if state.non_markov_step is not None:
        return (
            f"At step {state.non_markov_step} the episode's past predicts what the observation does not, "
            "so the observation is not a Markov state and the policy may be far from an equilibrium. Add the "
            "missing history to the observation."
        )
    return ""
