"""The left-right game of Cui and Koeppl (2021), as MFGLib sets it."""

from numpy.typing import ArrayLike

from mf_envs.mean_field.catalogue.choices import choice_game
from mf_envs.mean_field.model import MeanFieldModel


def left_right(horizon: int = 2, initial: ArrayLike = (1, 0, 0)) -> MeanFieldModel:
    """Go left or right, and pay for the share that went the same way, twice over on the right.

    Args:
        horizon: The number of decisions.
        initial: The shares in the centre, on the left and on the right.
    """
    return choice_game(horizon, [[-1, 0], [0, -2]], initial)
