"""One step of the estimated game, over a decoder's cells. A counts the joint actions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from mf_agents.markov_games.decoders import Decoder, SoftDecoder
from mf_agents.markov_games.experience import Tally
from mf_envs import simplex
from mf_envs.checks import Floats

EM_STEPS = 10


@dataclass(frozen=True)
class StepModel(ABC):
    """Estimates by cell and joint action.

    Attributes:
        rewards: (C, A, M) means, and `variances` of the same shape.
        widths: (C, A, F): ‖φ‖ in the norm of Σ⁻¹ (Eq. 4), for each of the bonus's F terms.
        dimension: The length d of φ.
    """

    rewards: Floats
    variances: Floats
    widths: Floats
    dimension: int

    @abstractmethod
    def expect(self, values: Floats) -> Floats:
        """(C, A, K): the means of the next step's `values` (C′, K)."""

    @abstractmethod
    def push(self, occupancy: Floats) -> Floats:
        """(C′,): where the mass `occupancy` (C, A) arrives."""


@dataclass(frozen=True)
class LinearModel(StepModel):
    """P(c′ | c, a) = `features[c] @ arrivals[a]`, with shapes (C, Z) and (A, Z, C′)."""

    features: Floats
    arrivals: Floats

    def expect(self, values: Floats) -> Floats:
        return (self.features @ (self.arrivals @ values)).swapaxes(0, 1)

    def push(self, occupancy: Floats) -> Floats:
        return np.tensordot(occupancy.T @ self.features, self.arrivals, 2)


def ridge_model(tally: Tally, decoder: Decoder, ridge: float, centred: bool) -> LinearModel:
    """Algorithm 2, lines 10 and 11, with φ = ψ ⊗ e_a, so that Λ has one block for each joint action.

    The paper's ridge pulls estimates towards zero. `centred` pulls them towards the step's mean, so
    that shifting the rewards changes nothing.
    """
    features = decoder.centres if isinstance(decoder, SoftDecoder) else np.eye(decoder.n_cells)

    def inverse(visits: Floats) -> Floats:
        gram = features.T * visits.T[:, None] @ features
        return np.linalg.inv(gram + ridge * np.eye(features.shape[1])).astype(np.float64, copy=False)

    projection = inverse(tally.visits)

    def coefficients(sums: Floats) -> Floats:
        prior = sums.sum(axis=(0, 1)) / max(tally.visits.sum(), 1) if centred else 0
        return projection @ (features.T @ sums.swapaxes(0, 1) + ridge * prior)

    rewards, squares = (
        (features @ coefficients(sums)).swapaxes(0, 1) for sums in (tally.rewards, tally.squares)
    )
    widths = np.sqrt((features @ inverse(tally.counted) * features).sum(axis=-1)).T[..., None]
    variances = np.maximum(squares - rewards**2, 0)
    dimension = features.shape[1] * tally.visits.shape[1]
    return LinearModel(rewards, variances, widths, dimension, features, coefficients(tally.arrivals[0]))


def likelihood_model(tally: Tally, decoder: Decoder, ridge: float, centred: bool) -> LinearModel:
    """Algorithm 1: the components w(· | z, a) are distributions, fitted to the counts by EM."""
    model = ridge_model(tally, decoder, ridge, centred)
    counts, features = tally.arrivals[0].swapaxes(0, 1), model.features
    marginal = simplex.normalise(counts.sum(axis=(0, 1)))
    components = simplex.normalise(np.maximum(model.arrivals, 1e-2 * marginal))
    # With one-hot features the first step gives the frequencies, which are the maximum.
    for _ in range(EM_STEPS if isinstance(decoder, SoftDecoder) else 1):
        shares = components * (features.T @ (counts / np.maximum(features @ components, 1e-300)))
        components = simplex.normalise(shares + 1e-9 * marginal)
    return replace(model, arrivals=components)
