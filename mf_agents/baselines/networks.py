"""Trained networks as immutable arrays, and the policies that act by them. Only a decoder loads torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller

import numpy as np
from numpy.typing import ArrayLike

from mf_agents.core.messages.specs import GameSpec
from mf_agents.core.tools.networks import ACTIVATIONS, Reals, perceptron
from mf_agents.core.tools.process import one_thread
from mf_envs import checks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.markov_games.evaluation import joint_policy
from mf_envs.markov_games.masking import masked_probabilities
from mf_envs.numerics import sampling, simplex
from mf_envs.policies import Observations, Policy, ProductPolicy, UniformPolicy
from mf_envs.storage import Storable

CACHED_ROWS = 2048  # the hidden layers of this many observations stay in the processor's cache
FEW_ROWS = 16  # for up to this many observations, one pass through all of an average's networks is faster

Columns = tuple[int, int]


def cached_parts(n: int, rows_each: int = 1) -> list[slice]:
    """n inputs of so many rows each, in parts that stay in the processor's cache."""
    size = max(1, CACHED_ROWS // rows_each)
    return [slice(first, first + size) for first in range(0, n, size)]


@dataclass(frozen=True, eq=False)
class ActionNetwork(Storable, tag="action-network"):
    """A perceptron that scores actions. The step, or the history of shocks, is the first layer's bias.

    Attributes:
        first: (D, width) weights of an observation, or (S, width) with a row for each state.
        step_biases: (nodes, width).
        layers: The weights and the bias of each further layer.
        greedy: Whether the scores are Q-values, of which the best is played, or logits.
        standardisation: The centre and the scale that observations get first.
        decoder: A trained torch module, which they pass through next.
    """

    first: Reals
    step_biases: Reals
    layers: tuple[tuple[Reals, Reals], ...]
    activation: str
    greedy: bool
    standardisation: tuple[Reals, Reals] | None = None
    decoder: Callable[[Reals], Reals] | None = None

    def most_likely(self) -> "ActionNetwork":
        """The same network without its exploration: it always plays its best score."""
        return replace(self, greedy=True)

    @property
    def n_inputs(self) -> int:
        return len(self.first if self.standardisation is None else self.standardisation[0])

    def scores(self, h: int, observations: Reals) -> Reals:
        """(n, A) for observations (n, D)."""
        if self.standardisation is not None:
            observations = (observations - self.standardisation[0]) / self.standardisation[1]
        inputs = observations.astype(np.float32, copy=False)
        units = (inputs if self.decoder is None else self.decoder(inputs)) @ self.first
        units += self.step_biases[h]
        return self.after_first(units)

    def state_scores(self) -> Reals:
        """(nodes, S, A) for every node and state."""
        n_states, width = self.first.shape
        parts = [self.step_biases[nodes] for nodes in cached_parts(len(self.step_biases), n_states)]
        scores = [self.after_first((part[:, None] + self.first).reshape(-1, width)) for part in parts]
        return np.concatenate(scores).reshape(len(self.step_biases), n_states, -1)

    def choice(self, scores: Reals, allowed: Mask | None) -> Floats:
        """The probabilities (…, A) that it gives to the allowed actions."""
        scores = scores if allowed is None else np.where(allowed, scores, -np.inf)
        if self.greedy:
            return np.eye(scores.shape[-1])[scores.argmax(axis=-1)]
        return simplex.softmax(scores.astype(np.float64))

    def act(self, h: int, observations: Reals, rng: np.random.Generator) -> Ints:
        scores = self.scores(h, observations)
        return scores.argmax(axis=1) if self.greedy else sampling.draw(self.choice(scores, None), rng)

    def after_first(self, units: Reals) -> Reals:
        """The scores (n, A) from the first layer's sums (n, width), which it may overwrite."""
        if not self.layers:
            return units
        return perceptron(ACTIVATIONS[self.activation](units), self.layers, self.activation)


@dataclass(frozen=True, eq=False)
class NetworkPolicy(Policy, tag="network-policy"):
    """One player, who at every step follows a network drawn afresh by `weights`.

    Attributes:
        weights: One more than there are `networks`. The first is the weight of a uniform action.
        columns: Where its own observation lies among all players' private ones, if it has its own.
        mask_columns: Where its action mask lies, if the env gives one.
        width: The length of all players' observations and masks together, if it has `columns`.
    """

    n_actions: int
    networks: tuple[ActionNetwork, ...] = ()
    weights: tuple[float, ...] = (1.0,)
    columns: Columns | None = None
    mask_columns: Columns | None = None
    width: int | None = None

    def mixed(self, network: ActionNetwork, weight: float) -> "NetworkPolicy":
        """The policy that follows a new network with probability `weight`, and otherwise this one."""
        kept = tuple(old * (1 - weight) for old in self.weights)
        return replace(self, networks=(*self.networks, network), weights=(*kept, weight))

    def probabilities(self, h: int, observations: ArrayLike) -> Floats:
        return self._mixture(h, *self._read(h, observations))

    def masked_probabilities(self, h: int, observations: ArrayLike, allowed: Sequence[Mask]) -> Floats:
        """Each network chooses among the allowed actions, since it was never trained on the others."""
        return self._mixture(h, self._read(h, observations)[0], allowed[0])

    def rules(self, scores: Callable[[ActionNetwork], Reals], allowed: Mask) -> Floats:
        """Its probabilities among the `allowed` actions (…, A), given each network's `scores` (…, A)."""
        rules = self.weights[0] * allowed / allowed.sum(axis=-1, keepdims=True)
        masks = None if allowed.all() else allowed
        with one_thread():
            for network, weight in zip(self.networks, self.weights[1:], strict=True):
                rules += weight * network.choice(scores(network), masks)
        return rules

    def followers(self, n: int, rng: np.random.Generator) -> Iterator[tuple[ActionNetwork, Ints]]:
        """Draw a network for each of n agents, and yield each with its agents. The rest act uniformly."""
        drawn = sampling.draw_many(np.array(self.weights), n, rng)
        order, counts = np.argsort(drawn, kind="stable"), np.bincount(drawn)
        ends = counts.cumsum()
        for index in np.flatnonzero(counts[1:]):
            yield self.networks[index], order[ends[index] : ends[index + 1]]

    def _mixture(self, h: int, inputs: Reals, allowed: Mask | None) -> Floats:
        allowed = np.ones((len(inputs), self.n_actions), bool) if allowed is None else allowed
        if len(inputs) <= FEW_ROWS and (stack := self._stack):
            with one_thread():
                choices = np.einsum(
                    "k,kna->na", self.weights[1:], stack.choice(stack.scores(h, inputs), allowed)
                )
            return self.weights[0] * allowed / allowed.sum(axis=1, keepdims=True) + choices
        rules = np.empty(allowed.shape)
        for rows in cached_parts(len(inputs)):
            rules[rows] = self.rules(methodcaller("scores", h, inputs[rows]), allowed[rows])
        return rules

    def act(self, h: int, observations: ArrayLike, rng: np.random.Generator) -> Ints:
        """Each observation passes through one network only, however many there are."""
        inputs, allowed = self._read(h, observations)
        if allowed is not None:
            return super().act(h, observations, rng)
        actions = rng.integers(self.n_actions, size=len(inputs))
        with one_thread():
            for network, rows in self.followers(len(inputs), rng):
                actions[rows] = network.act(h, inputs[rows], rng)
        return actions

    @cached_property
    def _stack(self) -> ActionNetwork | None:
        """All the networks as one, whose scores are (networks, n, A), if they are plain and alike."""
        networks = self.networks
        if len(networks) < 2 or networks[0].decoder or networks[0].standardisation is None:
            return None
        if not np.array_equal(networks[0].standardisation, networks[-1].standardisation or ()):
            return None
        layers = zip(*(network.layers for network in networks), strict=True)
        return replace(
            networks[0],
            first=np.stack([network.first for network in networks]),
            step_biases=np.stack([network.step_biases for network in networks], axis=1)[:, :, None],
            layers=tuple(
                (np.stack([weights for weights, _ in layer]), np.stack([bias for _, bias in layer])[:, None])
                for layer in layers
            ),
        )

    def _read(self, h: int, observations: ArrayLike) -> tuple[Reals, Mask | None]:
        """The player's own flat observations and masks."""
        given = np.asarray(observations)
        rows = given.reshape(len(given), int(np.prod(given.shape[1:])))
        if self.columns is not None:
            require_views(rows, self.mask_columns or self.columns, self.width)
        inputs = rows if self.columns is None else rows[:, slice(*self.columns)]
        if self.networks:
            checks.index("step", h, len(self.networks[0].step_biases))
            if given.ndim < 2 or inputs.shape[1] != self.networks[0].n_inputs:
                raise ValueError(
                    f"observations must have shape (n, {self.networks[0].n_inputs}), got {given.shape}"
                )
        return inputs, None if self.mask_columns is None else read_masks(rows, self.mask_columns)


def require_views(rows: np.ndarray, columns: Columns, width: int | None) -> None:
    """Refuse rows that are not all players' views side by side. An older file does not know their `width`."""
    if rows.ndim != 2 or rows.shape[1] < columns[1] or width not in (None, rows.shape[1]):
        raise ValueError(
            f"observations must have shape (n, {width or 'D'}), got {rows.shape}. This policy reads each "
            "player's observation and then its action mask, side by side as agent.spec.views lays them "
            "out. agent.predict takes the env's own observations."
        )


def read_masks(observations: np.ndarray, columns: Columns) -> Mask:
    """The masks in these columns. One that is all zero, as after an episode's end, allows everything."""
    allowed = observations[..., slice(*columns)] > 0
    return allowed | ~allowed.any(axis=-1, keepdims=True)


@dataclass(frozen=True, eq=False)
class GaussianActor(Storable, tag="gaussian-actor"):
    """Acts in the control env: a network's output plus independent noise of scale `spread`."""

    network: ActionNetwork
    spread: Reals

    def act(self, h: int, observations: ArrayLike, rng: np.random.Generator) -> Floats:
        with one_thread():
            # A stationary game's network has one row for all steps.
            means = self.network.scores(h % len(self.network.step_biases), np.asarray(observations))
        means = means[:, : len(self.spread)]
        return means + self.spread * rng.standard_normal(means.shape)


# Joint policies in which one player of a Markov game departs from what the others play.


def deviation(joint: Policy, player: int, response: Policy) -> Policy:
    """`joint`, except that one player ignores it and plays `response`."""
    if isinstance(joint, ProductPolicy):
        return ProductPolicy((*joint.seats[:player], response, *joint.seats[player + 1 :]))
    return CorrelatedDeviation(joint, player, response)


def game_policy(spec: GameSpec, policy: Policy | Sequence[Policy] | None) -> Policy:
    """A user's policy as a joint one that reads the players' own observations, wherever it can."""
    joint = UniformPolicy(spec.action_counts) if policy is None else joint_policy(policy)
    if isinstance(joint, UniformPolicy):
        joint = ProductPolicy(tuple(UniformPolicy((count,)) for count in joint.action_counts))
    if isinstance(joint, ProductPolicy) and len(joint.seats) != spec.n_players:
        raise ValueError(f"the game has {spec.n_players} players, but the policy has {len(joint.seats)}")
    if spec.views is None:
        return joint
    if isinstance(joint, ProductPolicy) and (
        policy is None
        or isinstance(policy, (Sequence, UniformPolicy))
        or is_private(joint)
        or spec.shared is None
    ):
        seats = zip(joint.seats, spec.views, strict=True)
        return ProductPolicy(
            tuple(
                seat if is_private(seat) else OwnView(seat, view.columns, view.shape) for seat, view in seats
            )
        )
    if spec.shared == "observation" and not is_private(joint):
        return OwnView(joint, spec.views[0].columns, spec.views[0].shape)
    if spec.shared is None and not is_private(joint):
        raise ValueError("this env's players see different things, so give a list with a policy for each")
    return joint


def is_private(policy: Policy) -> bool:
    """Whether the policy reads all players' observations side by side, and not one that they share."""
    match policy:
        case ProductPolicy():
            return any(map(is_private, policy.seats))
        case NetworkPolicy():
            return policy.columns is not None
    return isinstance(policy, OwnView)


@dataclass(frozen=True, eq=False)
class OwnView(Policy, tag="own-view"):
    """A policy that is shown one player's observation, out of all players' side by side."""

    policy: Policy
    columns: Columns
    shape: tuple[int, ...]

    def probabilities(self, h: int, observations: Observations) -> Floats:
        require_views(observations, self.columns, None)
        return self.policy.probabilities(h, observations[:, slice(*self.columns)].reshape(-1, *self.shape))


@dataclass(frozen=True, eq=False)
class CorrelatedDeviation(Policy, tag="correlated-deviation"):
    """A deviation that leaves the other players as correlated as they were."""

    joint: Policy
    player: int
    response: Policy

    def probabilities(self, h: int, observations: Observations) -> Floats:
        return self._joined(*(part.probabilities(h, observations) for part in (self.joint, self.response)))

    def masked_probabilities(self, h: int, observations: Observations, allowed: Sequence[Mask]) -> Floats:
        response = masked_probabilities(self.response, h, observations, [allowed[self.player]])
        return self._joined(masked_probabilities(self.joint, h, observations, allowed), response)

    def _joined(self, joint: Floats, response: Floats) -> Floats:
        others = np.moveaxis(joint, 1 + self.player, 1).sum(axis=1)
        return np.moveaxis(np.einsum("n...,na->na...", others, response), 1, 1 + self.player)

    def act(self, h: int, observations: Observations, rng: np.random.Generator) -> Ints:
        actions = np.array(self.joint.act(h, observations, rng))
        actions.reshape(len(actions), -1)[:, self.player] = self.response.act(h, observations, rng)
        return actions
