"""Trained networks as immutable NumPy arrays, and the policies that act by them. Loads no torch."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from mf_agents.core.networks import ACTIVATIONS, Reals, perceptron
from mf_agents.core.threads import one_thread
from mf_envs import checks, sampling, simplex
from mf_envs.checks import Floats, Ints
from mf_envs.policies import Policy
from mf_envs.storage import Storable

CACHED_ROWS = 2048  # the hidden layers of this many observations stay in the processor's cache


@dataclass(frozen=True, eq=False)
class ActionNetwork(Storable, tag="action-network"):
    """A perceptron that scores actions. The step enters as the first layer's bias.

    Attributes:
        first: (D, width) weights of an observation, or (S, width) with a row for each state.
        step_biases: (H, width).
        layers: The weights and the bias of each further layer.
        greedy: Whether the scores are Q-values, of which the best is played, or logits.
    """

    first: Reals
    step_biases: Reals
    layers: tuple[tuple[Reals, Reals], ...]
    activation: str
    greedy: bool

    def most_likely(self) -> "ActionNetwork":
        """The same network without its exploration: it always plays its best score."""
        return replace(self, greedy=True)

    def scores(self, h: int, inputs: np.ndarray) -> Reals:
        """(n, A) for states (n,) or float32 observations (n, D)."""
        units = self.first[inputs] if inputs.ndim == 1 else inputs @ self.first
        units += self.step_biases[h]
        if not self.layers:
            return units
        return perceptron(ACTIVATIONS[self.activation](units), self.layers, self.activation)

    def probabilities(self, h: int, inputs: np.ndarray) -> Floats:
        scores = self.scores(h, inputs)
        if self.greedy:
            return np.eye(scores.shape[1])[scores.argmax(axis=1)]
        return simplex.softmax(scores.astype(np.float64))

    def act(self, h: int, inputs: np.ndarray, rng: np.random.Generator) -> Ints:
        if self.greedy:
            return self.scores(h, inputs).argmax(axis=1)
        return sampling.draw(self.probabilities(h, inputs), rng)


@dataclass(frozen=True, eq=False)
class NetworkPolicy(Policy, tag="network-policy"):
    """One player, who at every step follows a network drawn afresh by `weights`.

    `weights` has one more entry than `networks`: the first is the weight of a uniform action.
    """

    n_actions: int
    networks: tuple[ActionNetwork, ...] = ()
    weights: tuple[float, ...] = (1.0,)

    def mixed(self, network: ActionNetwork, weight: float) -> "NetworkPolicy":
        """The policy that follows a new network with probability `weight`, and otherwise this one."""
        kept = tuple(old * (1 - weight) for old in self.weights)
        return NetworkPolicy(self.n_actions, (*self.networks, network), (*kept, weight))

    def probabilities(self, h: int, observations: ArrayLike) -> Floats:
        inputs = self._inputs(h, observations)
        mixture = np.full((len(inputs), self.n_actions), self.weights[0] / self.n_actions)
        with one_thread():
            for start in range(0, len(inputs), CACHED_ROWS):
                rows = slice(start, start + CACHED_ROWS)
                for network, weight in zip(self.networks, self.weights[1:], strict=True):
                    mixture[rows] += weight * network.probabilities(h, inputs[rows])
        return mixture

    def act(self, h: int, observations: ArrayLike, rng: np.random.Generator) -> Ints:
        """Each observation passes through one network only, however many there are."""
        inputs = self._inputs(h, observations)
        actions = rng.integers(self.n_actions, size=len(inputs))
        drawn = sampling.draw_many(np.array(self.weights), len(inputs), rng)
        order, counts = np.argsort(drawn, kind="stable"), np.bincount(drawn)
        ends = counts.cumsum()
        with one_thread():
            for index in np.flatnonzero(counts[1:]):
                rows = order[ends[index] : ends[index + 1]]
                actions[rows] = self.networks[index].act(h, inputs[rows], rng)
        return actions

    def _inputs(self, h: int, observations: ArrayLike) -> Reals:
        inputs = np.asarray(observations, dtype=np.float32)
        if self.networks:
            checks.index("step", h, len(self.networks[0].step_biases))
            width = len(self.networks[0].first)
            if inputs.ndim < 2 or inputs.size != len(inputs) * width:
                raise ValueError(f"observations must have shape (n, {width}), got {inputs.shape}")
            inputs = inputs.reshape(len(inputs), width)
        return inputs


@dataclass(frozen=True, eq=False)
class GaussianActor(Storable, tag="gaussian-actor"):
    """Acts in the control env: a network's output plus independent noise of scale `spread`."""

    network: ActionNetwork
    spread: Reals

    def act(self, h: int, observations: ArrayLike, rng: np.random.Generator) -> Floats:
        with one_thread():
            means = self.network.scores(h, np.asarray(observations, dtype=np.float32))
        return means + self.spread * rng.standard_normal(means.shape)
