"""What the probe agent should play. It does not move the crowd, so each choice is an ordinary MDP."""

import numpy as np

from mf_agents.mean_field.distances import squared_hellinger
from mf_agents.mean_field.goodness_of_fit import evidence_by_row
from mf_agents.planning.averaging import OccupancyAverage
from mf_envs.checks import Floats
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.classes.samples import Batch
from mf_envs.mean_field.crowd import Crowd

# Rivals are compared row by row: up to this many of them, and within this many numbers.
MOST_RIVALS, COMPARED_ENTRIES = 8, 2**22
DISCRIMINATING_SHARE = 0.9
# Fewer visits than this show little, so a row that cannot get them draws no special effort.
USEFUL_VISITS = 50
COVERING_STEPS, MOST_EVIDENCE = 16, 6.0


def discriminating_probe(members: FiniteClass, worst: Crowd, gaps: Floats, epsilon: float) -> Floats:
    """A policy that tells the likeliest member from those in which its plan has a gap above epsilon.

    `worst` is the crowd in the worst of them. A share of the probe's visits always go to the paper's two
    modes, the plan and the deviation from it there, on which the guarantee rests.
    """
    own = OccupancyAverage(worst.deviator_occupancy(worst.policy))
    modes = own.mixed(worst.deviator_occupancy(worst.best_response()), 0.5)
    room = COMPARED_ENTRIES // (worst.policy.size * members.known.n_states) - 1
    rivals = np.flatnonzero(gaps[1:] > epsilon)[: max(0, min(MOST_RIVALS, room))] + 1
    if not len(rivals):
        return modes.table()
    rows = members.take([0, *rivals]).rows_along(worst.policy)
    distances = squared_hellinger(rows[1:], rows[0]).reshape(len(rivals), *worst.policy.shape)
    # The rivals that are hardest to tell apart last longest, so they count most.
    bonus = (distances / np.maximum(distances.sum(axis=(1, 2, 3), keepdims=True), 1e-300)).sum(axis=0)
    return modes.mixed(worst.deviator_occupancy(_seeking(worst, bonus)), DISCRIMINATING_SHARE).table()


def covering_probe(members: FiniteClass, seen: Batch, episodes: int) -> Floats:
    """A policy that evens out the visits to all rows, but favours those that fit badly so far.

    It is Frank-Wolfe on Σ weight / visits in the likeliest member.
    """
    crowd = members.discrete(0).crowd(seen.population)
    horizon = len(crowd.policy)
    pooled, by_step = (
        np.exp(np.minimum(evidence_by_row(members, seen, apart), MOST_EVIDENCE)) for apart in (False, True)
    )
    before = np.zeros(by_step.shape)
    np.add.at(before, (seen.transitions.nodes, seen.transitions.rows), seen.transitions.counts)
    average = OccupancyAverage(crowd.deviator_occupancy(members.known.table(None)))
    for step in range(COVERING_STEPS):
        visits = before + episodes * average.occupancy.reshape(horizon, -1)
        bonus = (1 + pooled) / (USEFUL_VISITS + visits.sum(axis=0)) ** 2
        # A row may be wrong at one step alone, and each step has its share of the prior for that.
        bonus = (bonus + by_step / horizon / (USEFUL_VISITS + visits) ** 2).reshape(crowd.policy.shape)
        # The uniform policy keeps a share, for the rows that the model wrongly takes to be out of reach.
        average = average.mixed(crowd.deviator_occupancy(_seeking(crowd, bonus)), 1 / (step + 4))
    return average.table()


def _seeking(crowd: Crowd, bonus: Floats) -> Floats:
    return crowd.with_rewards(bonus).best_response()
