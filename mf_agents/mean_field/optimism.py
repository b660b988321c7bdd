"""Optimism in the face of uncertainty, for a whole batch of probe episodes at once."""

from collections.abc import Callable, Sequence

import numpy as np

from mf_envs.checks import Floats


def optimistic_occupancy(
    respond: Callable[[Floats], Floats],
    bonus: Callable[[Floats], Floats],
    optimisms: Sequence[float],
    planned: Floats,
    episodes: Floats | float,
) -> Floats:
    """The mean (nodes, S, A) occupancy of several optimistic best responses, which share `episodes`.

    One best response would send the whole batch down one path. So each counts the visits that the
    earlier ones will make, and they range from nearly greedy to purely curious.

    Args:
        respond: Gives the occupancy of a best response, with a bonus added to the rewards.
        bonus: Gives the uncertainty of each row's value after so many further visits to each row.
        optimisms: For each best response, the multiple of that uncertainty which it adds.
        planned: The visits that the rest of the batch will make.
        episodes: Turns the responses' mean occupancy into visits.
    """
    total = np.zeros_like(planned)
    for optimism in optimisms:
        total += respond(optimism * bonus(planned + episodes * total)) / len(optimisms)
    return total
