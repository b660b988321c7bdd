"""The lopsided rock-paper-scissors of Cui and Koeppl (2021), as MFGLib sets it."""

from numpy.typing import ArrayLike

from mf_envs.mean_field.catalogue.choices import choice_game
from mf_envs.mean_field.model import MeanFieldModel


def rock_paper_scissors(horizon: int = 2, initial: ArrayLike = (1, 0, 0, 0)) -> MeanFieldModel:
    """Rock, paper or scissors against the whole population, with stakes of 1, 2 and 3.

    Args:
        horizon: The number of decisions.
        initial: The shares that are undecided, and that hold rock, paper and scissors.
    """
    return choice_game(horizon, [[0, -1, 2], [4, 0, -2], [-3, 6, 0]], initial)
