"""The susceptible-infected-susceptible epidemic of Cui and Koeppl (2021), as MFGLib sets it."""

from collections.abc import Sequence

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.model import MeanFieldModel

SUSCEPTIBLE, INFECTED = 0, 1
GO_OUT, KEEP_DISTANCE = 0, 1


def sis(
    horizon: int = 51,
    infection_rate: float = 0.81,
    recovery_rate: float = 0.3,
    initial: Sequence[float] = (0.4, 0.6),
) -> MeanFieldModel:
    """An epidemic in which each agent goes out or pays to keep its distance."""
    checks.real_number("infection_rate", infection_rate, 0, 1)
    checks.real_number("recovery_rate", recovery_rate, 0, 1)
    without_contact = np.array([[[1, 0]] * 2, [[recovery_rate, 1 - recovery_rate]] * 2], dtype=np.float64)

    def transition(h: int, density: Floats) -> Floats:
        chances = without_contact.copy()
        risk = min(infection_rate * density.item(INFECTED), 1.0)
        chances[SUSCEPTIBLE, GO_OUT, SUSCEPTIBLE] = 1 - risk
        chances[SUSCEPTIBLE, GO_OUT, INFECTED] = risk
        return chances

    return MeanFieldModel(horizon, initial, 2, transition, reward=[[0, -0.5], [-1, -1.5]])
