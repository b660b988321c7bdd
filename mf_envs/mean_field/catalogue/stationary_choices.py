"""Bench-MFG's stationary games of two or three states."""

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.catalogue import parameters
from mf_envs.mean_field.catalogue.aversion import linear_congestion, linear_interaction
from mf_envs.mean_field.model import MeanFieldModel


def contraction(
    switch_cost: float = 2.0, aversion: float = 2.0, discount: float = 0.9, initial: ArrayLike | None = None
) -> MeanFieldModel:
    """Stay in one of two crowded places, or pay to switch.

    Args:
        switch_cost: The cost of switching.
        aversion: The cost of the density in one's own place.
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    table = np.tile([0, -checks.real_number("switch_cost", switch_cost)], (2, 1))
    return MeanFieldModel(
        None,
        parameters.start(initial, 2),
        2,
        np.eye(2)[[[0, 1], [1, 0]]],
        linear_congestion(table, checks.real_number("aversion", aversion)),
        discount=discount,
        action_names=["stay", "switch"],
    )


def rock_paper_scissors(discount: float = 0.9, initial: ArrayLike | None = None) -> MeanFieldModel:
    """Choose the next hand, and win or lose 1 against the whole population. Best responses cycle.

    Args:
        discount: The discount for each step.
        initial: The start distribution; uniform by default.
    """
    hands, beats = ["rock", "paper", "scissors"], np.roll(np.eye(3), 1, axis=0)
    return MeanFieldModel(
        None,
        parameters.start(initial, 3),
        3,
        np.tile(np.eye(3), (3, 1, 1)),
        linear_interaction(np.zeros((3, 3)), beats - beats.T),
        discount=discount,
        state_names=hands,
        action_names=hands,
    )


def stationary_sis(
    n_levels: int = 5,
    infection_rate: float = 0.8,
    recovery_rate: float = 0.1,
    sickness_cost: float = 10.0,
    discount: float = 0.9,
    initial: ArrayLike | None = None,
) -> MeanFieldModel:
    """An endemic disease, in which each agent chooses how active to be.

    Args:
        n_levels: The number of levels of activity u, evenly spaced from 0 to 1. The reward is u.
        infection_rate: A susceptible agent falls ill with this times u times the infected share.
        recovery_rate: The probability of recovering in one step.
        sickness_cost: The cost of a step spent infected.
        discount: The discount for each step.
        initial: The shares (susceptible, infected) at the start; half each by default.
    """
    parameters.refuse_large_game(1, 2, checks.whole_number("n_levels", n_levels, 2), 2)
    levels = np.linspace(0, 1, n_levels)
    recovery = checks.real_number("recovery_rate", recovery_rate, 0, 1)
    without_contact = np.array([[1, 0], [recovery, 1 - recovery]])[:, None].repeat(n_levels, axis=1)
    by_contact = np.zeros_like(without_contact)
    by_contact[0] = np.outer(checks.real_number("infection_rate", infection_rate, 0, 1) * levels, [-1, 1])

    def transition(h: int, density: Floats) -> Floats:
        return without_contact + min(density.item(1), 1.0) * by_contact

    return MeanFieldModel(
        None,
        parameters.start(initial, 2),
        n_levels,
        transition,
        levels - np.array([[0], [checks.real_number("sickness_cost", sickness_cost)]]),
        discount=discount,
        state_names=["susceptible", "infected"],
        action_names=[f"{level:.3g}" for level in levels],
    )
