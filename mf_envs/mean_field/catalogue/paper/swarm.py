"""A swarm on a ring, with a continuous position (Prop. 3.5 of Huang, Yardim and He)."""

import math
from functools import partial
from typing import Any

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue.paper import classes
from mf_envs.mean_field.classes.continuous import ParametricClass
from mf_envs.mean_field.continuous.gaussian import GaussianModel, Position, Shock
from mf_envs.mean_field.envs.problems import Problem
from mf_envs.numerics.compiling import compiled

# The bounds of (speed, wind, jam).
LOW, HIGH = (0.06, -0.05, 0.0), (0.16, 0.05, 0.5)
FOOD, MOVE_COST, CROWD_COST = 0.75, 0.1, 0.2
# The Taylor series of cos(πt) in t², highest power first. For |t| ≤ ½ its error is below float64's.
COSINE = tuple((-(math.pi**2)) ** k / math.factorial(2 * k) for k in reversed(range(11)))


@compiled
def _outcome(
    position: float, action: int, mu: Floats, speed: float, wind: float, jam: float
) -> tuple[float, float]:
    """One agent's mean next position and its reward."""
    # The density where the agent is, between the two nearest cells' centres. The uniform density is 1.
    bins = len(mu)
    shifted = position * bins + 0.5
    right = min(max(int(shifted), 0), bins)
    before, after = mu[right - 1], mu[right if right < bins else 0]
    crowding = bins * (before + (shifted - right) * (after - before))
    # The series takes a fifth of the time of `math.cos`.
    distance, cosine = position - FOOD - np.rint(position - FOOD), 0.0
    for coefficient in COSINE:
        cosine = cosine * distance * distance + coefficient
    mean = position + wind + speed * (action - 1) / (1 + jam * crowding)
    return mean, cosine * cosine - MOVE_COST * (action != 1) - CROWD_COST * crowding


@compiled
def _outcomes(
    positions: Floats, actions: Ints, mu: Floats, speed: float, wind: float, jam: float
) -> tuple[Floats, Floats]:
    means, rewards = np.empty((len(actions), 1)), np.empty(len(actions))
    for i in range(len(actions)):
        means[i, 0], rewards[i] = _outcome(positions[i, 0], actions[i], mu, speed, wind, jam)
    return means, rewards


class SwarmModel(GaussianModel):
    """Its drift and reward come from one compiled function, which its envs call without the usual checks."""

    def __init__(self, parameter: Floats, horizon: int, bins: int, sigma: float) -> None:
        self._parameter = values = tuple(map(float, parameter))

        def drift(h: int, positions: Floats, actions: Ints, mu: Floats) -> Floats:
            return _outcomes(positions, actions, mu, *values)[0]

        def reward(h: int, positions: Floats, actions: Ints, mu: Floats) -> Floats:
            # Learners hold this function, so it must not hold the parameter.
            return _outcomes(positions, actions, mu, 0.0, 0.0, 0.0)[1]

        start = np.exp(2 * np.cos(2 * np.pi * ((np.arange(bins) + 0.5) / bins - 0.3)))
        super().__init__(horizon, start / start.sum(), 3, drift, reward, sigma, 0.0, 1.0, bins, "wrap")

    def outcomes(self, *arguments: Any) -> tuple[Floats, Floats]:
        _, states, actions, density = arguments
        return _outcomes(states, actions, density, *self._parameter)

    def step_agent(
        self,
        h: int,
        state: Position,
        action: int,
        density: Floats,
        rng: np.random.Generator,
        shock: Shock = (),
    ) -> tuple[Position, float]:
        speed, wind, jam = self._parameter
        mean, reward = _outcome(state[0], action, density, speed, wind, jam)
        return ((mean + self._fixed_sigma[0] * rng.standard_normal()) % 1,), reward


def swarm(
    horizon: int = 10,
    bins: int = 32,
    sigma: float = 0.05,
    n_models: int | None = None,
    class_seed: int = 0,
    instance: int = 0,
) -> Problem:
    """Agents on a ring go left, stay or go right towards food, in a wind, and are slowed by crowds.

    Args:
        horizon: The number of steps.
        bins: The number of cells on which densities, policies and exact scores are defined.
        sigma: The standard deviation of a step's noise. The ring's length is 1.
        n_models: The size of a finite model class. By default the class is continuous.
        class_seed: Picks the members of a finite class.
        instance: Picks the speed, the wind and how much a crowd slows.
    """
    checks.refuse_oversize("the transitions on this grid", checks.whole_number("bins", bins), 3, bins)
    family = ParametricClass(partial(SwarmModel, horizon=horizon, bins=bins, sigma=sigma), LOW, HIGH)
    return classes.problem_of(family, class_seed, instance, n_models)
