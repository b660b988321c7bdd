"""The policies that the GERL_MG2 agents explore with and return."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_agents.markov_games.decoders import Decoder, SoftDecoder
from mf_agents.markov_games.planning import Plan, solve
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_agents.markov_games.threads import one_thread
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.policies import Policy


@dataclass(frozen=True, eq=False)
class CellPolicy(Policy):
    """Decodes the observation and plays its cell's joint rule: `rules[h]` is (C, joint actions)."""

    decoders: tuple[Decoder, ...]
    rules: tuple[Floats, ...]
    action_counts: tuple[int, ...]
    n_features: int

    def probabilities(self, h: int, observations: Any) -> Floats:
        h = checks.index("step", h, len(self.rules))
        flat = self._flat(observations)
        # BLAS gives a small batch one thread anyway.
        with one_thread() if flat.size > 1024 else nullcontext():
            return self._joint(h, flat).reshape(-1, *self.action_counts)

    def _joint(self, h: int, observations: Array) -> Floats:
        return self.rules[h].take(self.decoders[h].cells(observations), axis=0)

    def _flat(self, observations: Any) -> Array:
        array = np.asarray(observations, dtype=np.float32)
        if array.ndim < 2 or array.size != len(array) * self.n_features:
            raise ValueError(f"observations must have shape (n, {self.n_features}), got {array.shape}")
        if not np.isfinite(array).all():
            raise ValueError("observations must be finite, but have NaN or infinity")
        return array.reshape(len(array), self.n_features)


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

    def _joint(self, h: int, observations: Array) -> Floats:
        if (payoffs := self.payoffs[h]) is None or not len(observations):
            return super()._joint(h, observations)
        features = self.decoders[h].features(observations).astype(np.float64)
        features /= features.sum(axis=1, keepdims=True)
        return solve(np.tensordot(features, payoffs, 1), self.action_counts, self.concept)
