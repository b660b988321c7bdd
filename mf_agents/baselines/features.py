"""What a responder's network is shown: the step, beside a state or an observation."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from gymnasium import spaces

from mf_agents.core.networks import Reals
from mf_agents.core.specs import MeanFieldSpec
from mf_envs.checks import Floats, Ints
from mf_envs.storage import Storable

MAX_KNOTS = 16  # along each coordinate of a state


def _hats(positions: Floats, knots: int) -> Floats:
    """(n, knots) weights that interpolate linearly between evenly spaced knots on [0, 1]."""
    return np.maximum(1 - np.abs(positions[:, None] * (knots - 1) - np.arange(knots)), 0)


def _scales(positions: Floats, finest: int) -> Floats:
    """Positions in [0, 1] at a fine and at coarser resolutions, so that neighbours share what is learned."""
    resolutions = [finest]
    while resolutions[-1] > 8:
        resolutions.append(-(-resolutions[-1] // 4))
    return np.hstack([_hats(positions, knots) for knots in resolutions])


def step_features(horizon: int) -> Reals:
    """(H + 1, K). The row after the last step is never bootstrapped from, and is zero."""
    return np.pad(_scales(np.linspace(0, 1, horizon), horizon), ((0, 1), (0, 0))).astype(np.float32)


@dataclass(frozen=True, eq=False)
class StateFeatures(Storable, tag="state-features"):
    """For a mean-field agent's states: `places` (S, d) if they have coordinates, and otherwise one-hot."""

    steps: Reals
    n_states: int
    places: Reals | None

    @classmethod
    def of(cls, spec: MeanFieldSpec) -> Self:
        observer, places = spec.observer, None
        if isinstance(observer.space, spaces.Box) and spec.n_states > 1:
            observations = observer.encode(0, observer.representatives).astype(np.float64)
            # The step is the same in all of them, so its column drops out.
            axes = [(axis - axis.min()) / np.ptp(axis) for axis in observations.T if np.ptp(axis) > 0]
            blocks = [_scales(axis, min(len(np.unique(axis)), MAX_KNOTS)) for axis in axes]
            places = np.hstack(blocks).astype(np.float32)
        return cls(step_features(spec.horizon), spec.n_states, places)

    @property
    def width(self) -> int:
        return self.steps.shape[1] + (self.n_states if self.places is None else self.places.shape[1])

    def fitted(self, inputs: Ints) -> Self:
        return self

    def encode(self, steps: Ints, inputs: Ints) -> Reals:
        if self.places is not None:
            return np.concatenate([self.steps.take(steps, axis=0), self.places.take(inputs, axis=0)], axis=1)
        rows, offset = np.zeros((len(steps), self.width), dtype=np.float32), self.steps.shape[1]
        rows[:, :offset] = self.steps.take(steps, axis=0)
        rows[np.arange(len(steps)), offset + inputs] = 1
        return rows

    def fold(self, weights: Reals, bias: Reals) -> tuple[Reals, Reals]:
        """A first layer over these features, as an `ActionNetwork`'s `first` and `step_biases`."""
        of_step, of_state = np.split(weights, [self.steps.shape[1]])
        return of_state if self.places is None else self.places @ of_state, self.steps[:-1] @ of_step + bias


@dataclass(frozen=True, eq=False)
class ObservationFeatures(Storable, tag="observation-features"):
    """For observations of D numbers, standardised by the first episodes."""

    steps: Reals
    centre: Reals
    scale: Reals

    @classmethod
    def of(cls, horizon: int, n_features: int) -> Self:
        return cls(step_features(horizon), np.zeros(n_features, np.float32), np.ones(n_features, np.float32))

    @property
    def width(self) -> int:
        return self.steps.shape[1] + len(self.centre)

    def fitted(self, inputs: Reals) -> Self:
        rows = inputs.reshape(-1, len(self.centre)).astype(np.float64)
        spreads = rows.std(axis=0)
        # A coordinate that has hardly varied so far must not be blown up.
        varying = spreads[spreads > 1e-6 * np.abs(rows).max(axis=0)]
        scale = np.maximum(spreads, np.median(varying) if len(varying) else 1)
        return replace(self, centre=rows.mean(axis=0).astype(np.float32), scale=scale.astype(np.float32))

    def encode(self, steps: Ints, inputs: Reals) -> Reals:
        return np.concatenate([self.steps.take(steps, axis=0), (inputs - self.centre) / self.scale], axis=1)

    def fold(self, weights: Reals, bias: Reals) -> tuple[Reals, Reals]:
        """A first layer over these features, as an `ActionNetwork`'s `first` and `step_biases`."""
        of_step, of_observation = np.split(weights, [self.steps.shape[1]])
        first = of_observation / self.scale[:, None]
        return first, self.steps[:-1] @ of_step + bias - self.centre @ first


Features = StateFeatures | ObservationFeatures
