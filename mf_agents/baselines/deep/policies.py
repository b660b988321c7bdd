"""Mixtures of trained networks as mean-field policies, for games that have no table. They load no torch.

At every step an agent follows a network that it draws afresh, as in a `NetworkPolicy`.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mf_agents.baselines.deep.features import CrowdFeatures
from mf_agents.baselines.networks import ActionNetwork, NetworkPolicy, cached_parts
from mf_agents.core.messages.states import StateLayout
from mf_agents.core.tools.networks import Reals
from mf_agents.core.tools.process import one_thread
from mf_envs import checks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.continuous.controls import Atoms, RealActionPolicy
from mf_envs.numerics import sampling
from mf_envs.policies import MasterPolicy, Observations, Policy

MAX_LOG_SPREAD = 2  # as in SB3's SAC


@dataclass(frozen=True, eq=False, kw_only=True)
class CrowdNetworks(MasterPolicy, tag="crowd-networks"):
    """Networks that read the step, the state, the density and the shock.

    Attributes:
        allowed: (H, S, A) the actions that it chooses among.
    """

    mixture: NetworkPolicy
    features: CrowdFeatures
    allowed: Mask

    def decide(self, h: int, densities: Floats, shocks: Ints | None) -> Floats:
        allowed = self.allowed[checks.index("step", h, len(self.allowed))]
        n_shocks = len(self.features.shocks)
        if densities.shape[1] != len(allowed):
            raise ValueError(f"mu must have shape {allowed.shape[:1]}, got {densities.shape[1:]}")
        if (shocks is None) != (n_shocks == 0):
            raise ValueError(f"this policy was learned {'with' if n_shocks else 'without'} a shock z")
        latest = np.zeros(len(densities), int) if shocks is None else checks.indices("z", shocks, n_shocks)
        rules = np.empty((len(densities), *allowed.shape))
        for part in cached_parts(len(densities), len(allowed)):
            shared, local = self.features.of_crowds(densities[part], latest[part])
            scores = partial(self.features.scores, h=h, shared=shared, local=local)
            rules[part] = self.mixture.rules(scores, np.broadcast_to(allowed, rules[part].shape))
        return rules


def _scores(network: ActionNetwork, h: int, inputs: Reals) -> Reals:
    """For states that the networks' common decoder has encoded. A stationary game has one step."""
    biases = network.step_biases
    step = 0 if len(biases) == 1 else checks.index("step", h, len(biases))
    return network.after_first(inputs @ network.first + biases[step])


def _encoded(mixture: NetworkPolicy, points: Floats) -> Reals:
    decoder = mixture.networks[0].decoder if mixture.networks else None
    return points if decoder is None else decoder(points)


def _in_box(unit_actions: Reals, bounds: Floats) -> Floats:
    return np.clip(bounds[0] + (bounds[1] - bounds[0]) * (unit_actions + 1) / 2, *bounds)


def _draw_reals(
    mixture: NetworkPolicy, bounds: Floats, h: int, points: Floats, rng: np.random.Generator
) -> Floats:
    """Actions (n, k). A network gives the mean and the log spread of a Gaussian, which tanh squashes."""
    inputs, k = _encoded(mixture, points), bounds.shape[1]
    followers = list(mixture.followers(len(points), rng))
    actions = rng.uniform(-1, 1, (len(points), k))
    for network, rows in followers:
        means, log_spreads = np.hsplit(_scores(network, h, inputs[rows]), [k])
        if not network.greedy:
            means = means + np.exp(np.minimum(log_spreads, MAX_LOG_SPREAD)) * rng.standard_normal(means.shape)
        actions[rows] = np.tanh(means)
    return _in_box(actions, bounds)


def _atoms(mixture: NetworkPolicy, levels: Floats, h: int, points: Floats) -> Atoms:
    """Each network's action without its noise. The uniform action stands as all the `levels` (A, k)."""
    inputs, (uniform, *weights) = _encoded(mixture, points), mixture.weights
    with one_thread():
        means = [_scores(network, h, inputs)[:, : levels.shape[1]] for network in mixture.networks]
    actions = [_in_box(np.tanh(mean), levels[[0, -1]]) for mean in means]
    if uniform:
        actions += [np.broadcast_to(level, (len(points), len(level))) for level in levels]
        weights += [uniform / len(levels)] * len(levels)
    return np.stack(actions, axis=1), np.tile(weights, (len(points), 1))


@dataclass(frozen=True, eq=False)
class ControlNetworks(RealActionPolicy, tag="control-networks"):
    """Networks that choose real actions by the step, the position and the latest of any `n_shocks`.

    `action_values` are the model's levels.
    """

    mixture: NetworkPolicy
    action_values: Floats
    n_shocks: int = 0

    def __call__(self, h: int, positions: ArrayLike, shock: int | None = None) -> Floats:
        """The mean actions (n, k) at positions (n, d)."""
        return np.einsum("nmk,nm->nk", *self.atoms(h, checks.finite("positions", positions), shock))

    def atoms(self, h: int, positions: Floats, shock: int | None = None) -> Atoms:
        return _atoms(self.mixture, self.action_values, h, self._points(positions, shock))

    def draw(self, h: int, positions: Floats, rng: np.random.Generator, shock: int | None = None) -> Floats:
        return _draw_reals(self.mixture, self.action_values[[0, -1]], h, self._points(positions, shock), rng)

    def _points(self, positions: Floats, shock: int | None) -> Floats:
        if not self.n_shocks:
            return positions
        if shock is None:
            raise ValueError("this policy was learned under common noise, so the shock must be given")
        latest = checks.index("shock", shock, self.n_shocks)
        return np.column_stack([positions, np.full(len(positions), latest)])


@dataclass(frozen=True, eq=False)
class SimulatorNetworks(Policy, tag="simulator-networks"):
    """Networks that read a simulator's observations as they are, and give its actions.

    Attributes:
        real: Whether they choose any action in a `Box`, and not one of finitely many.
        n_steps: The rows of `table`.
    """

    mixture: NetworkPolicy
    layout: StateLayout
    real: bool
    n_steps: int

    def probabilities(self, h: int, observations: Observations, masks: Mask | None = None) -> Floats:
        """(n, A) for n of the env's observations. A real action counts for the nearest of `action_values`."""
        return self._probabilities(h, self._points(observations), masks)

    def act(
        self, h: int, observations: Observations, rng: np.random.Generator, masks: Mask | None = None
    ) -> Any:
        """n actions as the env takes them, given its action masks (n, A) if it has any."""
        mixture, points = self.mixture, self._points(observations)
        if self.real:
            assert self.layout.actions is not None
            return self.layout.encode(_draw_reals(mixture, self.layout.actions.bounds, h, points, rng))
        # Each observation passes through one network only, however many there are.
        inputs, allowed = _encoded(mixture, points), self._allowed(len(points), masks)
        rules = allowed.astype(np.float64)
        for network, rows in mixture.followers(len(points), rng):
            rules[rows] = network.choice(_scores(network, h, inputs[rows]), allowed[rows])
        return self.layout.encode(sampling.draw(rules / rules.sum(axis=1, keepdims=True), rng))

    @property
    def action_values(self) -> Floats | None:
        """(A, k) the action in each column of `table`, if the actions are a `Box`."""
        return None if self.layout.actions is None else self.layout.actions.levels.copy()

    @cached_property
    def table(self) -> Floats:
        """(H, S, A) what it plays at the centres of the simulator's grid."""
        if self.layout.why_no_table:
            raise ValueError(f"{self.layout.why_no_table}, so this policy has no table: call policy.act")
        centres = self.layout.axes.centres
        steps = [self._probabilities(h, centres, None) for h in range(self.n_steps)]
        return checks.read_only(np.array(steps))

    def _points(self, observations: Observations) -> Floats:
        return self.layout.points(self.layout.decode(observations)[1])

    def _allowed(self, n: int, masks: Mask | None) -> Mask:
        return np.broadcast_to(True if masks is None else np.asarray(masks, bool), (n, self.layout.n_actions))

    def _probabilities(self, h: int, points: Floats, masks: Mask | None) -> Floats:
        box = self.layout.actions
        if self.real:
            assert box is not None
            if box.counts is None:
                raise ValueError("these actions have no grid, and so no probabilities: call policy.act")
            return box.on_nearest_levels(*_atoms(self.mixture, box.levels, h, points))
        scores = partial(_scores, h=h, inputs=_encoded(self.mixture, points))
        return self.mixture.rules(scores, self._allowed(len(points), masks))
