"""Which episodes to ask for: follow the optimistic policy up to some step, then play uniformly."""

from collections.abc import Sequence

import numpy as np

from mf_agents.core.requests import GameEpisodes
from mf_agents.markov_games.experience import Transitions
from mf_agents.planning.games.empirical import StepModel
from mf_envs import sampling, simplex
from mf_envs.checks import Floats, Ints

SMALLEST_ROUND = 256


def adaptive_switches(
    models: Sequence[StepModel],
    rules: Sequence[Floats],
    start: Floats,
    most: int,
    rng: np.random.Generator,
) -> Ints:
    """For each episode of the next round, the step from which it plays uniformly.

    Steps are drawn by how uncertain the policy's own visits to them are. The round is about as long
    as it takes to double the counts at the most uncertain step, so it is short while new states
    keep turning up and grows geometrically afterwards.
    """
    leverage, distribution = np.zeros(len(models)), start
    for h, (model, rule) in enumerate(zip(models, rules, strict=True)):
        occupancy = distribution[:, None] * rule
        leverage[h] = (occupancy * np.square(model.widths).mean(axis=-1)).sum() / model.dimension
        distribution = simplex.normalise(np.maximum(model.push(occupancy), 0))
    episodes = int(min(max(SMALLEST_ROUND, 1 / leverage.max()), most))
    return sampling.draw_many(leverage, episodes, rng)


def by_step(reply: GameEpisodes, action_counts: tuple[int, ...]) -> list[Transitions]:
    """Every transition of the episodes."""
    observations = np.asarray(reply.observations, dtype=np.float32)
    counted = np.ones(len(observations), dtype=bool)
    return [
        Transitions(
            observations[:, h],
            np.ravel_multi_index(tuple(reply.actions[:, h].T), action_counts),
            np.asarray(reply.rewards[:, h], dtype=np.float64),
            observations[:, h + 1],
            counted,
        )
        for h in range(reply.actions.shape[1])
    ]
