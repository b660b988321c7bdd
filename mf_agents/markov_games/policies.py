"""The policies that the GERL_MG2 agents explore with and return."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mf_agents.core.torch_settings import plain_torch
from mf_agents.markov_games.decoders import Decoder, SoftDecoder
from mf_agents.markov_games.planning import Plan, solve
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.markov_games import kernels
from mf_envs.markov_games.decoders import observation_batch
from mf_envs.policies import Policy, draw_actions


@dataclass(frozen=True, eq=False)
class CellPolicy(Policy):
    """Decodes the observation and plays its cell's joint rule: `rules[h]` is (C, joint actions)."""

    decoders: tuple[Decoder, ...]
    rules: tuple[Floats, ...]
    action_counts: tuple[int, ...]
    n_features: int

    def probabilities(self, h: int, observations: Any) -> Floats:
        cells = self._cells(h, observations)
        return self.rules[h].take(cells, axis=0).reshape(-1, *self.action_counts)

    def act(self, h: int, observations: Any, rng: np.random.Generator) -> Ints:
        # The same draws as from `probabilities`, without a distribution for every observation.
        cells = self._cells(h, observations)
        joint = kernels.draw_rows(self._cumulative[h], cells, rng.random(len(cells)))
        return joint if len(self.action_counts) == 1 else kernels.digits(joint, np.array(self.action_counts))

    @cached_property
    def _cumulative(self) -> list[Floats]:
        return [rule.cumsum(axis=1) for rule in self.rules]

    def _cells(self, h: int, observations: Any) -> Ints:
        decoder, flat = self.decoders[checks.index("step", h, len(self.rules))], self._flat(observations)
        # BLAS gives a small batch one thread anyway.
        with plain_torch() if flat.size > 1024 else nullcontext():
            return decoder.cells(flat)

    def _flat(self, observations: Any) -> Array:
        array = np.asarray(observations)
        if array.ndim > 2:
            array = array.reshape(len(array), math.prod(array.shape[1:]))
        return observation_batch(array, self.n_features)


@dataclass(frozen=True, eq=False)
class EquilibriumPolicy(CellPolicy):
    """Where the decoder is soft, solves each observation's own stage game, ψ(o) @ `payoffs[h]` (Z, A, M)."""

    payoffs: tuple[Floats | None, ...]
    concept: str

    @classmethod
    def of(
        cls,
        plan: Plan,
        decoders: tuple[Decoder, ...],
        action_counts: tuple[int, ...],
        n_features: int,
        concept: str,
    ) -> "EquilibriumPolicy":
        payoffs = tuple(
            np.tensordot(np.linalg.pinv(decoder.centres), q_values, 1)
            if isinstance(decoder, SoftDecoder)
            else None
            for decoder, q_values in zip(decoders, plan.payoffs, strict=True)
        )
        return cls(decoders, tuple(plan.rules), action_counts, n_features, payoffs, concept)

    def probabilities(self, h: int, observations: Any) -> Floats:
        payoffs = self.payoffs[checks.index("step", h, len(self.rules))]
        if payoffs is None or not len(observations):
            return super().probabilities(h, observations)
        with plain_torch():
            features = self.decoders[h].features(self._flat(observations)).astype(np.float64)
            features /= features.sum(axis=1, keepdims=True)
            joint = solve(np.tensordot(features, payoffs, 1), self.action_counts, self.concept)
        return joint.reshape(-1, *self.action_counts)

    def act(self, h: int, observations: Any, rng: np.random.Generator) -> Ints:
        if self.payoffs[checks.index("step", h, len(self.rules))] is None:
            return super().act(h, observations, rng)
        return draw_actions(self.probabilities(h, observations), rng)
