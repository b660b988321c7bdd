"""What a decoder must predict, and the samples on which it is fitted."""

from collections.abc import Sequence

import numpy as np

from mf_agents.markov_games.decoders import StepDecoder
from mf_agents.markov_games.experience import Buffer, by_priority
from mf_agents.markov_games.representation.columns import coarse, standardised
from mf_agents.markov_games.representation.linear_algebra import Array, class_means, numbered, whitened
from mf_agents.markov_games.representation.partitions import discriminating_axes, overlapping
from mf_agents.markov_games.representation.regression import Samples, related, samples_of
from mf_agents.markov_games.settings import GerlSettings
from mf_agents.planning.games.counts import Transitions
from mf_envs.checks import Floats, Ints, Mask


def standardised_rewards(rewards: Floats, groups: Ints) -> Floats:
    """Rewards (n, R) with mean 0 and variance 1 in each group, so that no action's penalty sets the scale."""
    sizes, columns = np.maximum(np.bincount(groups), 1), []
    for paid in rewards.T:
        # Measured from one of a group's own rewards, a constant one is exactly zero.
        origins = np.zeros(len(sizes))
        origins[groups] = paid
        centred = paid - origins[groups]
        centred -= (np.bincount(groups, centred) / sizes)[groups]
        deviations = np.sqrt(np.bincount(groups, centred**2) / sizes)
        columns.append(centred / np.where(deviations > 0, deviations, 1)[groups])
    return np.column_stack(columns)


def controllable(now: Array, then: Array, groups: Ints, held_out: Array) -> Array:
    """The directions of `then` (n, K) whose regression on `now` (n, L) differs between the groups.

    Both are whitened. What moves on its own, like a clock or drifting clutter, is predictable but says
    nothing about the state. If it matters to the players, the rewards and the next states show that.
    """
    # Among the few directions that predict anything, a weak effect of the actions stands out.
    now = now @ related(now, then, groups, held_out)[0]
    residuals = then - now @ (now.T @ then / len(now))
    inputs = np.column_stack([now, np.ones(len(now), dtype=now.dtype)])
    return then @ related(residuals, inputs, groups, held_out)[0]


def with_targets(
    kept: Transitions,
    held_out: Array,
    following: StepDecoder,
    shape: tuple[int, ...],
    most_axes: int,
    settings: GerlSettings,
    rng: np.random.Generator,
) -> Samples:
    """The transitions, with the outcomes that their decoder must predict.

    `following` is the next step's decoder. Observations, of this `shape`, are read through at most
    `most_axes` principal components.
    """
    n_axes = min(max(len(kept) // settings.samples_per_axis, 4), most_axes)

    def components(observations: Array) -> Array:
        return whitened(standardised(coarse(observations, shape, settings.target_axes)), rng, n_axes)

    now, then = components(kept.observations), components(kept.next_observations)
    ahead = [controllable(now, then, kept.actions, held_out)]
    if following.n_cells > settings.few_states and following.cell_features is None:
        # Each of many states is too rare to predict. Its mean observation shows what it shares with others.
        cells = numbered((following.cells(kept.next_observations) + 1) * ~kept.ended)
        ahead.append(class_means(then @ discriminating_axes(then, cells), cells)[0].astype(np.float32)[cells])
    elif following.n_cells > 1:
        ahead.append(following.features(kept.next_observations) * ~kept.ended[:, None])
    rewards = standardised_rewards(kept.outcomes, kept.actions)
    return samples_of(kept.observations, kept.actions, rewards, ahead, held_out, rng)


def clock(buffers: Sequence[Buffer]) -> Mask:
    """(D,) marks the columns that are constant within each step, and so show the time at most."""
    steps = [buffer.transitions.observations for buffer in buffers if buffer.transitions is not None]
    return ~np.any([(seen != seen[:1]).any(axis=0) for seen in steps], axis=0)


def alike_steps(
    buffers: Sequence[Buffer], shape: tuple[int, ...], settings: GerlSettings, rng: np.random.Generator
) -> list[list[int]]:
    """The steps that have been reached, grouped where their observations overlap."""
    steps = [by_priority([one], settings.compared_samples)[0].observations for one in buffers if one.offered]
    observations = coarse(np.vstack(steps) * ~clock(buffers), shape, settings.target_axes)
    numbers = np.repeat(np.arange(len(steps)), list(map(len, steps)))
    points = whitened(standardised(observations), rng, max(len(numbers) // 4, 1))
    groups = overlapping(points, numbers, settings.separation)
    return [np.flatnonzero(groups == group).tolist() for group in range(groups.max() + 1)]
