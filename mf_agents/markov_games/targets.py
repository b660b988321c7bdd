"""The samples on which the default form fits a step's decoder."""

import numpy as np

from mf_agents.markov_games.decoders import StepDecoder
from mf_agents.markov_games.experience import Transitions
from mf_agents.markov_games.representation.columns import coarse, standardised
from mf_agents.markov_games.representation.linear_algebra import Array, whitened
from mf_agents.markov_games.representation.outcomes import controllable, standardised_rewards
from mf_agents.markov_games.representation.regression import Samples, samples_of

SAMPLES_PER_AXIS = 32


def with_targets(
    kept: Transitions,
    held_out: Array,
    decoders: tuple[StepDecoder, StepDecoder],
    shape: tuple[int, ...],
    most_axes: int,
    rng: np.random.Generator,
) -> Samples:
    """The transitions, with the outcomes that their decoder must predict.

    `decoders` are this step's and the next one's. The next observation, of this `shape`, is read through at
    most `most_axes` principal components.
    """
    (present, following), ends = decoders, (kept.observations, kept.next_observations)
    axes = int(np.clip(len(kept) // SAMPLES_PER_AXIS, 4, most_axes))
    now, then = (whitened(standardised(coarse(seen, shape)), rng, axes) for seen in ends)
    ahead = [controllable(now, then, kept.actions, held_out)]
    if following.n_cells > 1:
        ahead.append(following.features(kept.next_observations) * ~kept.ended[:, None])
    elif not present.is_linear:
        # No decoder follows, and a linear one would see nothing. The step's own may.
        now, then = (whitened(present.features(seen), rng) for seen in ends)
        ahead.append(controllable(now, then, kept.actions, held_out))
    rewards = standardised_rewards(kept.outcomes, kept.actions)
    return samples_of(kept.observations, kept.actions, rewards, ahead, held_out, rng)
