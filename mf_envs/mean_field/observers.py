"""How a step and a state become an observation, and back. Observers know nothing of the dynamics."""

from typing import Any, Protocol

import numpy as np
from gymnasium import Space, spaces

from mf_envs import checks
from mf_envs.checks import Ints


class Observer(Protocol):
    """The step runs to H, which the last observation of an episode shows."""

    @property
    def space(self) -> Space[Any]: ...

    @property
    def representatives(self) -> Any:
        """One state for each row of a policy's table: the state itself, or a grid cell's centre."""

    def cells(self, states: Any) -> Ints:
        """The row of a policy's table that applies in each of n states."""

    def encode(self, h: int, states: Any) -> Any:
        """The observations (n, …) of n states."""

    def encode_one(self, h: int, state: Any) -> Any: ...

    def decode(self, observations: Any) -> tuple[Ints, Any]:
        """The steps (n,) and states behind n observations."""


class _DiscreteStates:
    def __init__(self, n_states: int) -> None:
        self.representatives = np.arange(n_states)

    def cells(self, states: Ints) -> Ints:
        return states


class StateObserver(_DiscreteStates):
    """The pair (h, s)."""

    def __init__(self, horizon: int, n_states: int) -> None:
        super().__init__(n_states)
        self.space = spaces.MultiDiscrete([horizon + 1, n_states])

    def encode(self, h: int, states: Ints) -> Ints:
        observations = np.empty((len(states), 2), dtype=np.int64)
        observations[:, 0] = h
        observations[:, 1] = states
        return observations

    def encode_one(self, h: int, state: int) -> Ints:
        return np.array((h, state))

    def decode(self, observations: Ints) -> tuple[Ints, Ints]:
        # Frameworks often hold every observation as floats.
        whole = observations.astype(np.int64)
        if not np.array_equal(whole, observations):
            raise ValueError("an observation must be two whole numbers, the step and the state")
        return whole[:, 0], whole[:, 1]


class CoordinateObserver(_DiscreteStates):
    """The step and the state's grid position, each divided by its largest value."""

    def __init__(self, horizon: int, coordinates: Ints) -> None:
        super().__init__(len(coordinates))
        self._scale = np.maximum([horizon, *coordinates.max(axis=0)], 1)
        self._rows = (np.pad(coordinates, ((0, 0), (1, 0))) / self._scale).astype(np.float32)
        self._states = {tuple(cell): state for state, cell in enumerate(coordinates.tolist())}
        if len(self._states) < len(coordinates):
            raise ValueError("two states share their coordinates, so these cannot serve as observations")
        self.space = spaces.Box(0, 1, self._scale.shape, dtype=np.float32)

    def encode(self, h: int, states: Ints) -> Any:
        observations = self._rows.take(states, axis=0)
        observations[:, 0] = h / self._scale[0]
        return observations

    def encode_one(self, h: int, state: int) -> Any:
        observation = self._rows[state].copy()
        observation[0] = h / self._scale[0]
        return observation

    def decode(self, observations: Any) -> tuple[Ints, Ints]:
        cells = np.rint(checks.finite("observations", observations) * self._scale).astype(np.int64)
        try:
            return cells[:, 0], np.array([self._states[tuple(cell)] for cell in cells[:, 1:].tolist()])
        except KeyError as error:
            raise ValueError(f"no state has the coordinates {error}") from None
