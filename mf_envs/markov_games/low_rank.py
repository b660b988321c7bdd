"""A game whose transitions have low rank although no latent state can be decoded (Ni et al., Def. 2.4)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks, sampling, simplex
from mf_envs.checks import Floats, Ints
from mf_envs.markov_games.emissions import HadamardEmission
from mf_envs.markov_games.kernels import Observations
from mf_envs.markov_games.tabular import TabularGame
from mf_envs.storage import Storable

OVERLAPPING_NOISE = 0.5


@dataclass(frozen=True, eq=False)
class Memberships(Storable, tag="memberships"):
    """b(o): how far an observation belongs to each component, by Bayes' rule for normal noise."""

    emission: HadamardEmission

    def __call__(self, h: int, observations: ArrayLike) -> Floats:
        codes = self.emission.state_codes(observations)
        # With the long axis contiguous, NumPy's reductions over components are many times faster.
        logits = np.array(codes, dtype=np.float64, order="F") / self.emission.noise**2
        return simplex.softmax(logits)


class LowRankGame(TabularGame):
    """A game whose state is the observation itself, drawn from one of Z overlapping components.

    With the memberships b(o), the next observation comes from component k with probability
    φ_k(o, a) = Σ_j b_j(o) transitions[h, j, a, k], so P(o' | o, a) = φ(o, a)·w(o') has rank Z. A step
    draws j from b(o) and then k, and pays rewards[h, j, a, k]. The component that emitted o plays no
    further part.

    Args:
        transitions: (H, Z, A1, …, AM, Z) probabilities of the next component.
        rewards: (H, Z, A1, …, AM, Z, M), each player's reward for that transition.
        initial: (Z,) probabilities of the first component.
        noise: The standard deviation of the linear emission's noise, which makes the components overlap.
        distractors: The number of meaningless, high-variance coordinates added to an observation.
        reward_noise: "bernoulli" pays ±1 with `rewards` as the mean.
        reward_range: The bounds on one step's reward that learners are told; by default the tightest.
    """

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: ArrayLike,
        initial: ArrayLike,
        noise: float = OVERLAPPING_NOISE,
        *,
        distractors: int = 0,
        reward_noise: str | None = None,
        reward_range: tuple[float, float] | None = None,
    ) -> None:
        checks.real_number("a low-rank game's noise", noise, 1e-3)
        super().__init__(
            transitions,
            rewards,
            initial,
            noise,
            distractors=distractors,
            reward_noise=reward_noise,
            reward_range=reward_range,
        )
        assert isinstance(self.emission, HadamardEmission)
        self.features = Memberships(self.emission)

    def memberships(self, h: int, observations: Observations) -> Floats:
        return self.features(h, observations)

    def acting_states(
        self, h: int, latents: Ints, observations: Observations, rng: np.random.Generator
    ) -> Ints:
        return sampling.draw(self.features(h, observations), rng)
