"""What a responder's network is shown: the step and any shocks, beside a state or an observation."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from gymnasium import spaces

from mf_agents.baselines.networks import ActionNetwork
from mf_agents.core.messages.axes import finite_bounds
from mf_agents.core.messages.specs import MeanFieldSpec
from mf_agents.core.tools.networks import Reals
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.models.timeline import Timeline
from mf_envs.storage import Storable

MAX_KNOTS = 16  # along each coordinate of a state
MAX_REAL_KNOTS, MAX_ONE_HOT = 64, 2**13  # over all the coordinates of a simulator's state
RANGE_SPREADS = 5  # a coordinate's knots reach this many standard deviations from its first mean


def _hats(positions: Floats, knots: int) -> Floats:
    """(n, knots) weights that interpolate linearly between evenly spaced knots on [0, 1]."""
    return np.maximum(1 - np.abs(positions[:, None] * (knots - 1) - np.arange(knots)), 0)


def _resolutions(finest: int) -> list[int]:
    """A fine and coarser numbers of knots, so that neighbours share what is learned."""
    return [finest] if finest <= 8 else [finest, *_resolutions(-(-finest // 4))]


def _scales(positions: Floats, finest: int) -> Floats:
    """Positions in [0, 1] at all those resolutions."""
    return np.hstack([_hats(positions, knots) for knots in _resolutions(finest)])


def step_features(n_steps: int) -> Reals:
    """(steps, K)."""
    return _scales(np.linspace(0, 1, n_steps), n_steps).astype(np.float32)


def node_features(timeline: Timeline) -> Reals:
    """(nodes, K): the step and, one-hot, the latest shock and each earlier one that could have differed."""
    of_step = step_features(timeline.n_steps)[timeline.steps]
    if timeline.widest == 1:
        return of_step
    latest, blocks = np.eye(timeline.n_shocks, dtype=np.float32)[timeline.shocks], []
    ancestors = timeline.nodes
    for h in reversed(range(timeline.n_steps)):
        ancestors = np.where(timeline.steps[ancestors] > h, timeline.parents[ancestors], ancestors)
        if timeline.branching[slice(*timeline.first_nodes[h : h + 2])].min() < 1:
            blocks.append(latest[ancestors] * (timeline.steps > h)[:, None])
    return np.hstack([of_step, latest, *blocks])


@dataclass(frozen=True, eq=False)
class StateFeatures(Storable, tag="state-features"):
    """For a mean-field agent's states: `places` (S, d) if they have coordinates, and otherwise one-hot."""

    nodes: Reals
    n_states: int
    places: Reals | None

    @classmethod
    def of(cls, spec: MeanFieldSpec) -> Self:
        observer, places = spec.observer, None
        if isinstance(observer.space, spaces.Box) and spec.n_states > 1:
            observations = observer.encode(0, observer.representatives).astype(np.float64)
            # The step and the shock are the same in all of them, so their columns drop out.
            axes = [(axis - axis.min()) / np.ptp(axis) for axis in observations.T if np.ptp(axis) > 0]
            blocks = [_scales(axis, min(len(np.unique(axis)), MAX_KNOTS)) for axis in axes]
            places = np.hstack(blocks).astype(np.float32)
        return cls(node_features(spec.timeline), spec.n_states, places)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one input, once encoded."""
        return (self.n_states if self.places is None else self.places.shape[1],)

    def fitted(self, inputs: Ints, by_column: bool) -> Self:
        return self

    def encode(self, inputs: Ints, out: Reals) -> None:
        """Write n states into the zeros `out`."""
        if self.places is None:
            out[np.arange(len(inputs)), inputs] = 1
        else:
            out[:] = self.places.take(inputs, axis=0)

    def reading(self, network: ActionNetwork) -> ActionNetwork:
        """A network over the encoded inputs, as one over the inputs themselves."""
        return network if self.places is None else replace(network, first=self.places @ network.first)


@dataclass(frozen=True, eq=False)
class ObservationFeatures(Storable, tag="observation-features"):
    """For observations of any `shape`, flattened and standardised by the first episodes."""

    nodes: Reals
    centre: Reals
    scale: Reals
    shape: tuple[int, ...]

    @classmethod
    def of(cls, n_steps: int, shape: tuple[int, ...]) -> Self:
        size = math.prod(shape)
        return cls(step_features(n_steps), np.zeros(size, np.float32), np.ones(size, np.float32), shape)

    def fitted(self, inputs: Reals, by_column: bool) -> Self:
        """A convolution needs all pixels in the same units, and so no standardisation `by_column`."""
        rows = inputs.reshape(-1, len(self.centre) if by_column else 1).astype(np.float64)
        spreads = rows.std(axis=0)
        # A coordinate that has hardly varied so far must not be blown up.
        varying = spreads[spreads > 1e-6 * np.abs(rows).max(axis=0)]
        scale = np.maximum(spreads, np.median(varying) if len(varying) else 1)
        centre, scale = (
            np.resize(each, len(self.centre)).astype(inputs.dtype) for each in (rows.mean(axis=0), scale)
        )
        return replace(self, centre=centre, scale=scale)

    def encode(self, inputs: Reals, out: Reals) -> None:
        """Write n observations into `out`."""
        out[:] = (inputs - self.centre) / self.scale

    def reading(self, network: ActionNetwork) -> ActionNetwork:
        """A network over the encoded inputs, as one over the inputs themselves."""
        return replace(network, standardisation=(self.centre, self.scale))


@dataclass(frozen=True, eq=False)
class CrowdFeatures(Storable, tag="crowd-features"):
    """For rows (state, shock, density): the state, the shock, the density, and that in the agent's own state.

    Attributes:
        shocks: (Z, K) features by which neighbouring shocks share what is learned.
    """

    states: StateFeatures
    shocks: Reals

    @classmethod
    def of(cls, spec: MeanFieldSpec) -> Self:
        n_shocks = spec.timeline.n_shocks
        shocks = step_features(n_shocks) if n_shocks else np.zeros((0, 0), np.float32)
        return cls(StateFeatures.of(spec.without_shocks()), shocks)

    @property
    def nodes(self) -> Reals:
        return self.states.nodes

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.states.shape[0] + self.shocks.shape[1] + self.states.n_states + 1,)

    def fitted(self, inputs: Reals, by_column: bool) -> Self:
        return self

    def of_crowds(self, densities: Reals, shocks: Ints) -> tuple[Reals, Reals]:
        """What all agents of a crowd see (n, K + S), and what those in each state see (n, S)."""
        # The roots of a density have length 1, however many states there are.
        roots = np.sqrt(densities, dtype=np.float32)
        shared = np.hstack([self.shocks[shocks], roots]) if len(self.shocks) else roots
        return shared, np.log1p(densities * densities.shape[1], dtype=np.float32)

    def encode(self, inputs: Reals, out: Reals) -> None:
        """Write n rows into the zeros `out`."""
        (states, shocks), width = inputs[:, :2].astype(np.int64).T, self.states.shape[0]
        self.states.encode(states, out[:, :width])
        out[:, width:-1], local = self.of_crowds(inputs[:, 2:], shocks)
        out[:, -1] = local[np.arange(len(inputs)), states]

    def reading(self, network: ActionNetwork) -> ActionNetwork:
        """The network with a row of first weights for each state, as `scores` takes it."""
        own, others = np.split(network.first, self.states.shape)
        return replace(
            network, first=np.vstack([self.states.reading(replace(network, first=own)).first, others])
        )

    def scores(self, network: ActionNetwork, h: int, shared: Reals, local: Reals) -> Reals:
        """(n, S, A) in every state of n crowds, given `of_crowds`."""
        own, of_crowd, of_local = np.split(network.first, [self.states.n_states, -1])
        units = local[..., None] * of_local
        units += own
        units += (shared @ of_crowd + network.step_biases[h])[:, None]
        return network.after_first(units.reshape(local.size, -1)).reshape(*local.shape, -1)


@dataclass(frozen=True, eq=False)
class PointFeatures(Storable, tag="point-features"):
    """For states of d numbers: each scaled to its range, and interpolated between knots along that range.

    Under common noise, the latest shock is one more number.

    Attributes:
        bounds: (2, d) those of the space, which may be infinite.
        ranges: (2, d) those of whole numbers, or else the part of them where the first episodes were.
        knots: How many there are on each axis. With one for each whole number, these are one-hot.
    """

    nodes: Reals
    bounds: Floats
    ranges: Floats
    knots: tuple[int, ...]
    whole: bool

    @classmethod
    def of(cls, spec: MeanFieldSpec) -> Self:
        if spec.layout is None:
            assert spec.grid is not None
            bounds, whole = np.array(spec.grid.corners), False
            if spec.shocks is not None:
                bounds = np.column_stack([bounds, [0, spec.timeline.n_shocks - 1]])
        else:
            bounds, whole = spec.layout.axes.bounds, spec.layout.axes.whole
        sizes = np.ptp(bounds, axis=0) + 1 if whole else np.full(bounds.shape[1], MAX_KNOTS)
        # Many axes get few knots each, or none.
        most = sizes.max() if whole and sizes.sum() <= MAX_ONE_HOT else MAX_REAL_KNOTS // len(sizes)
        knots = tuple(int(n) if n > 2 else 0 for n in np.minimum(sizes, most))
        return cls(step_features(spec.timeline.n_steps), bounds, finite_bounds(bounds), knots, whole)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self(self.ranges).shape[1:]

    def fitted(self, inputs: Floats, by_column: bool) -> Self:
        if self.whole:
            return self
        centres, spreads = inputs.mean(axis=0), inputs.std(axis=0)
        seen = np.clip(centres + RANGE_SPREADS * spreads * np.array([[-1], [1]]), *self.bounds)
        return replace(
            self, ranges=np.where(np.ptp(seen, axis=0) > 1e-9 * np.abs(centres), seen, self.ranges)
        )

    def __call__(self, points: Reals) -> Reals:
        """The features (n, D) of states (n, d)."""
        if points.shape[1:] != (len(self.knots),):
            raise ValueError(f"positions must have shape (n, {len(self.knots)}), got {points.shape}")
        low, high = self.ranges
        shares = (points - low) / np.where(high > low, high - low, 1)
        axes, places, widths = self._hats
        hats = np.maximum(1 - np.abs(np.clip(shares, 0, 1)[:, axes] * widths - places), 0)
        # Far outside its range a number grows only by its logarithm.
        return np.concatenate([np.arcsinh(2 * shares - 1), hats], axis=1, dtype=np.float32)

    @cached_property
    def _hats(self) -> tuple[Ints, Ints, Ints]:
        """Each knot's axis, its place, and the last place at its resolution."""
        rows = [
            (axis, place, n - 1)
            for axis, finest in enumerate(self.knots)
            for n in _resolutions(finest)
            for place in range(n)
        ]
        axes, places, widths = np.array(rows, dtype=np.int64).reshape(-1, 3).T
        return axes, places, widths

    def encode(self, inputs: Floats, out: Reals) -> None:
        """Write n states into `out`."""
        out[:] = self(inputs)

    def reading(self, network: ActionNetwork) -> ActionNetwork:
        """A network over the encoded inputs, as one over the inputs themselves."""
        return replace(network, decoder=self)


Features = StateFeatures | ObservationFeatures | CrowdFeatures | PointFeatures
