"""Tests of the paper's assumptions, and what to tell the user when the data contradict them."""

from collections.abc import Sequence

import numpy as np

from mf_agents.core.learner import Report, Status
from mf_agents.markov_games.decoders import StepDecoder
from mf_agents.markov_games.experience import Experience
from mf_agents.markov_games.representation import regression
from mf_agents.markov_games.representation.columns import standardised
from mf_agents.markov_games.representation.decoder_class import DecoderClass
from mf_agents.markov_games.representation.linear_algebra import Array, numbered, one_hot, whitened
from mf_agents.markov_games.representation.search import Fit
from mf_agents.markov_games.representation.targets import standardised_rewards
from mf_agents.markov_games.settings import SharedSettings
from mf_agents.markov_games.state import State
from mf_agents.planning.games.counts import Transitions
from mf_agents.planning.games.estimated import EstimatedGame
from mf_envs.policies import Policy

# Limits on the cost of the tests: the episodes that one reads, and the columns that stand for their past.
FEWEST_EPISODES, MOST_EPISODES = 256, 4096
HISTORY_WIDTH = 128
# On fewer episodes the test of the Markov property misses even a large fault.
TELLING_EPISODES = 1024


def _fails(misfit: tuple[float, float], settings: SharedSettings) -> bool:
    """Whether it is both certain and large."""
    return misfit[0] > settings.alarm_score and misfit[1] > settings.alarm_share


def first_non_markov_step(
    steps: Sequence[Transitions],
    decoders: Sequence[StepDecoder],
    settings: SharedSettings,
    rng: np.random.Generator,
) -> int | None:
    """The first step at which these episodes' past predicts what their present observation does not."""
    past = np.empty((min(len(steps[0]), MOST_EPISODES), 0), dtype=np.float32)
    for h, (whole, decoder) in enumerate(zip(steps, decoders, strict=True)):
        if len(past) < FEWEST_EPISODES:
            break
        step = whole[: len(past)]
        if past.shape[1] and _past_matters(past, step, decoder, settings, rng):
            return h
        numbers = np.unique(step.actions, return_inverse=True)[1] % HISTORY_WIDTH
        actions = one_hot(numbers, numbers.max() + 1)
        news = [whitened(standardised(block), rng, 16) for block in (step.observations, step.rewards)]
        past = np.hstack([*news, whitened(actions, rng, 16), past], dtype=np.float32)[
            ~step.ended, :HISTORY_WIDTH
        ]
    return None


def check_markov(
    state: State, steps: Sequence[Transitions], settings: SharedSettings, rng: np.random.Generator
) -> None:
    """Test these episodes if they are many more than last time, or if they can overturn a failed test."""
    episodes, tested = len(steps[0]), state.tested_episodes
    needed = (1.5 if tested < MOST_EPISODES else 8) * tested
    if state.non_markov_step is not None:
        needed = tested
    if tested < TELLING_EPISODES or state.non_markov_step is not None:
        needed = min(needed, TELLING_EPISODES)
    if episodes >= max(FEWEST_EPISODES, needed):
        state.tested_episodes = episodes
        state.non_markov_step = first_non_markov_step(steps, state.experience.decoders, settings, rng)


def _past_matters(
    past: Array, step: Transitions, decoder: StepDecoder, settings: SharedSettings, rng: np.random.Generator
) -> bool:
    none = np.zeros(len(past), dtype=bool)
    rewards = standardised_rewards(step.rewards, step.actions)
    samples = regression.samples_of(
        past, step.actions, rewards, [standardised(step.next_observations)], none, rng
    )
    if decoder.cell_features is None:
        cells = numbered(decoder.cells(step.observations))
        features = one_hot(cells, cells.max() + 1)
    else:
        features = decoder.features(step.observations)
    if not _fails(regression.misfit_of(samples, features, rng), settings):
        return False
    # The past also gives away a state that the observation shows and the decoder has yet to learn.
    room = int(np.clip(len(past) // (5 * samples.n_groups) - features.shape[1], 0, 16))
    shown = np.hstack([features, whitened(standardised(step.observations), rng, room)])
    return _fails(regression.misfit_of(samples, shown, rng), settings)


def check_returns(
    state: State,
    steps: Sequence[Transitions],
    game: EstimatedGame,
    settings: SharedSettings,
) -> None:
    """Note a player whose mean return in these new episodes is not the model's, if there is one.

    The difference is the sum of the temporal-difference errors, over the cells and actions that the model
    has seen often and that are not penalised.
    """
    assert state.latest is not None
    rules, experience, (low, high) = state.latest.rules, state.experience, state.reward_range(game.spec)
    n, n_players = min(len(steps[0]), 2 * MOST_EPISODES), steps[0].rewards.shape[1]
    sizes, values = [n], np.zeros((1, n_players))
    for step in steps:
        sizes.append(int((~step.ended[: sizes[-1]]).sum()))
    measured, error, variance = np.zeros((3, n_players))
    for h in reversed(range(len(steps))):
        q = game.q_values(h, values)
        if len(step := steps[h][: sizes[h]]):
            cells = experience.fits[h].decoder.cells(step.observations)
            ahead = (
                values[experience.fits[h + 1].decoder.cells(step.next_observations)] * ~step.ended[:, None]
            )
            pairs, means = cells * q.shape[1] + step.actions, game.models[h].rewards[cells, step.actions]
            earlier = experience.counts[h].visits.take(pairs)
            known = (earlier >= settings.known_visits) & ((low <= means) & (means <= high)).all(axis=1)
            errors = (step.rewards + game.spec.discount * ahead - q[cells, step.actions])[known]
            # The model's own sampling error is the same in all the new visits of a cell and action.
            variance += (1 + np.bincount(pairs)[pairs][known] / earlier[known]) @ errors**2 / n**2
            measured += step.rewards[known].sum(axis=0) / n
            error += errors.sum(axis=0) / n
        values = np.einsum("cj,cjm->cm", rules[h], q)
    tolerance = np.maximum(settings.alarm_score * np.sqrt(variance), settings.alarm_share * (high - low))
    apart = np.flatnonzero(np.abs(error) > tolerance)
    findings = ((int(i), float(measured[i]), float(measured[i] - error[i])) for i in apart)
    state.surprising_return = next(findings, None)


def report(
    policy: Policy,
    details: dict[str, object],
    notes: Sequence[str],
    state: State,
    decoders: DecoderClass,
    searched: bool | None,
) -> Report:
    """The policy with the status that the tests give it, and a message that ends with the `notes`.

    `searched` tells whether the search for decoders has had ample data. It is None where there is no search.
    """
    reason = (
        _missed(state, decoders, searched)
        or (_unfound(state, decoders) if searched else "")
        or _hidden(state, decoders, searched)
        or _changed(state)
    )
    status = Status.STALLED if reason else Status.BUDGET
    if notes:
        reason = " ".join([reason or status.message, *notes])
    return Report(
        policy, status, details=details | _summary(state.experience, decoders.settings), reason=reason
    )


def _summary(experience: Experience, settings: SharedSettings) -> dict[str, object]:
    fits, features = experience.fits[:-1], [decoder.cell_features for decoder in experience.decoders]
    visited = experience.visited_cells
    return {
        "latent_states": [
            n if soft is None else soft.shape[1] for n, soft in zip(visited, features, strict=True)
        ],
        "soft_steps": [h for h, soft in enumerate(features) if soft is not None],
        "unexplained": [fit.misfit[1] if fit.misfit[0] > settings.alarm_score else 0.0 for fit in fits],
    }


def _is_full(fit: Fit, decoders: DecoderClass) -> bool:
    return max(fit.decoder.sizes) >= decoders.n_latent


def _observations_vary(state: State, h: int) -> bool:
    kept = state.experience.buffers[h].transitions
    return kept is not None and bool(np.ptp(kept.observations, axis=0).any())


def _remedy(decoders: DecoderClass) -> str:
    if decoders.kind == "auto":
        return "Try a wider `hidden`, more gradient_steps, or your own module as decoder=."
    return 'Try decoder="auto"' + ("." if decoders.kind == "linear" else ", or more gradient_steps.")


def _may_find_more(fit: Fit, decoders: DecoderClass, searched: bool | None) -> bool:
    """Whether more episodes may well give a better decoder, since nothing but the data limits the search."""
    capped = decoders.settings.n_latent is not None and _is_full(fit, decoders)
    return decoders.kind == "auto" and searched is False and not (capped or fit.settled)


def _missed(state: State, decoders: DecoderClass, searched: bool | None) -> str:
    fits = state.experience.fits[:-1]
    failing = [
        h
        for h, fit in enumerate(fits)
        if _fails(fit.misfit, decoders.settings) and not _may_find_more(fit, decoders, searched)
    ]
    if not failing:
        return ""
    h = max(failing, key=lambda step: fits[step].misfit[1])
    if _is_full(fits[h], decoders):
        cause = f"It uses all of its {decoders.n_latent} states. Raise n_latent, unless the game has no more."
    else:
        cause = "It has states to spare, so it is too simple for these observations."
    return (
        f"At step {h} the decoder misses {fits[h].misfit[1]:.0%} or more of what the observation says "
        "about the rewards and the next observation, so the policy may be far from an equilibrium. "
        f"{cause} {_remedy(decoders)}"
    )


def _unfound(state: State, decoders: DecoderClass) -> str:
    """No test can show that a function which no decoder finds exists, so finding nothing is reported too."""
    experience = state.experience
    if decoders.n_latent == 1:
        return ""
    blind, reached = [], experience.reached_steps
    for h in reached:
        fit, visits = experience.fits[h], experience.counts[h].visits
        if fit.predictive and visits[visits > 0].min() < decoders.settings.known_visits:
            return ""  # exploration may yet reach new states
        if not (fit.predictive or fit.settled) and _observations_vary(state, h):
            blind.append(h)
    if 2 * len(blind) <= len(reached):
        return ""
    return (
        f"At {len(blind)} of {len(reached)} steps no decoder that was tried tells any states apart, so "
        "there the policy ignores the observation. Either the decoder is too simple for these observations, "
        f"or they do not show the state. {_remedy(decoders)} "
        "If the game has only one state, pass n_latent=1."
    )


def _hidden(state: State, decoders: DecoderClass, searched: bool | None) -> str:
    if (h := state.non_markov_step) is None:
        return ""
    fit = state.experience.fits[h]
    misses_something = fit.misfit[0] >= decoders.settings.misfit_score
    found = (
        f"At step {h} the episode's past predicts what the decoded observation does not, so the policy "
        "may be far from an equilibrium."
    )
    remedy = "Add the missing history to the observation."
    if fit.settled or (_is_full(fit, decoders) and not misses_something) or not _observations_vary(state, h):
        return f"{found} The observation is not a Markov state. {remedy}"
    if misses_something and _may_find_more(fit, decoders, searched):
        return ""
    either = "Either the decoder misses a state, or the observation is not a Markov state."
    return f"{found} {either} {_remedy(decoders)} Failing that, {remedy.lower()}"


def _changed(state: State) -> str:
    if state.surprising_return is None:
        return ""
    player, measured, predicted = state.surprising_return
    return (
        f"In the latest episodes player {player} earned {measured:.3g} where the estimated game predicts "
        f"{predicted:.3g}, so the policy may be far from an equilibrium. The env changes between episodes, "
        "or depends on something that the decoder does not see."
    )
