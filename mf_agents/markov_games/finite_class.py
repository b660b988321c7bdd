"""Maximum likelihood over a finite class of games (Algorithm 1, line 7), and a test of its fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_agents.core.specs import GameSpec
from mf_agents.markov_games.decoders import BlockDecoder, Decoder, Network
from mf_agents.markov_games.experience import Transitions
from mf_agents.markov_games.representation.fitting import soft_decoder
from mf_agents.markov_games.representation.linear_algebra import Array, one_hot
from mf_envs import checks, simplex
from mf_envs.checks import Floats
from mf_envs.markov_games.emissions import HadamardEmission
from mf_envs.markov_games.low_rank import LowRankGame
from mf_envs.markov_games.tabular import TabularGame
from mf_envs.storage import Storable

# By Ville's inequality the truth ever falls this far behind a given rival with probability e⁻²⁰ at most.
DECISIVE = 20.0
# Members and the rival of the test are brought up to date after this many samples.
CHUNK = 512
EMITTED = 2048
TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Member(Storable):
    """P(o′ | o, a) = Σ_z b_z(o) Σ_k transitions[h, z, a, k] w_k(o′), where w is the emission's density.

    b(o) is the state that emitted o or, if the member is `soft`, its posterior.
    """

    transitions: Floats
    emission: HadamardEmission
    soft: bool

    @classmethod
    def of(cls, game: Any) -> "Member":
        if isinstance(game, Member):
            return game
        if not isinstance(game, TabularGame):
            raise ValueError(f"model_class must hold block or low-rank games, not a {type(game).__name__}")
        emission = game.emission
        if not isinstance(emission, HadamardEmission) or emission.nonlinear or not emission.noise:
            raise ValueError("a game in model_class needs a density: the linear emission, with some noise")
        return cls(game.transitions, emission, isinstance(game, LowRankGame))

    @property
    def view(self) -> tuple[float, bool]:
        """Members of one size with equal views have the same b and w."""
        return self.emission.noise, self.soft

    def require_sizes(self, spec: GameSpec, n_latent: int) -> None:
        shape = (spec.horizon, n_latent, *spec.action_counts, n_latent)
        if (self.transitions.shape, self.emission.n_features) != (shape, spec.n_features):
            raise ValueError(
                f"a game in model_class has transitions {self.transitions.shape} and "
                f"{self.emission.n_features} features, where this env needs {shape} and {spec.n_features}"
            )

    def moves(self, h: int) -> Floats:
        """(A, Z, Z)."""
        size = self.transitions.shape[1]
        return self.transitions[h].reshape(size, -1, size).swapaxes(0, 1)

    def memberships(self, h: int, observations: Array) -> Floats:
        scores = self.emission.log_density(h, observations)
        return simplex.softmax(scores) if self.soft else one_hot(scores.argmax(axis=1), scores.shape[1])

    def emitted(self, h: int, rng: np.random.Generator) -> Array:
        """(EMITTED, Z, D) observations of each component."""
        size = self.transitions.shape[1]
        return self.emission(h, np.tile(np.arange(size), EMITTED), rng).reshape(EMITTED, size, -1)

    def decoder(self, h: int, net_size: int, rng: np.random.Generator) -> Decoder:
        # The log densities differ between states by an affine function, which D + 1 points determine.
        width = self.emission.n_features
        scores = self.emission.log_density(h, np.eye(width + 1, width))
        scores -= scores.mean(axis=1, keepdims=True)
        network = Network(np.zeros(width), ((scores[:-1] - scores[-1], scores[-1]),))
        if not self.soft:
            return BlockDecoder(network)
        features = simplex.softmax(network(self.emitted(h, rng).reshape(-1, width)))
        return soft_decoder(network, features, net_size, rng)

    def components(self, h: int, decoder: Decoder, rng: np.random.Generator) -> Floats:
        """(Z, C): w at step h, as distributions over the decoder's cells."""
        by_component = self.emitted(h, rng).swapaxes(0, 1)
        counts = [np.bincount(decoder.cells(part), minlength=decoder.n_cells) for part in by_component]
        return np.array(counts) / EMITTED


def members_of(games: Any) -> tuple[Member, ...]:
    if not isinstance(games, (list, tuple)) or not games:
        raise ValueError(f"model_class must be a list of at least one game, got {games!r}")
    checks.refuse_oversize("this class", len(games), Member.of(games[0]).transitions.size)
    return tuple(map(Member.of, games))


@dataclass(eq=False)
class Evidence(Storable):
    """The class's standing.

    Attributes:
        log_likelihoods: Each member's; -inf once it has fallen decisively behind.
        rival: The log-likelihood of free transitions, each fitted to earlier samples only.
        counts: (H, A, Z, Z) expected counts, from which the rival predicts.
        view: That of the member whose decoders are in use, and `components` its w at steps 1 … H.
    """

    log_likelihoods: Floats
    counts: Floats
    rival: float = 0.0
    view: tuple[float, bool] | None = None
    components: tuple[Floats, ...] = ()

    @property
    def leader(self) -> int:
        return int(self.log_likelihoods.argmax())

    @property
    def rejected(self) -> bool:
        return self.rival > self.log_likelihoods.max() + DECISIVE

    def weigh(self, members: Sequence[Member], steps: Sequence[Transitions]) -> None:
        for start in range(0, max(map(len, steps)), CHUNK):
            for h, step in enumerate(steps):
                if start < len(step):
                    self._weigh(members, h, step[start : start + CHUNK])
            behind = self.log_likelihoods.max() - self.log_likelihoods
            self.log_likelihoods[behind > DECISIVE + math.log(len(members))] = -np.inf

    def _weigh(self, members: Sequence[Member], h: int, step: Transitions) -> None:
        leader, by_view = members[self.leader], {}
        for number in np.flatnonzero(self.log_likelihoods > -np.inf).tolist():
            member = members[number]
            if member.view not in by_view:
                by_view[member.view] = _pair_densities(member, h, step)
            self.log_likelihoods[number] += _log_likelihood(
                *by_view[member.view], member.moves(h)[step.actions]
            )
        pairs, offset = by_view[leader.view]
        free = simplex.normalise(self.counts[h] + 4 * leader.moves(h) + 0.1)[step.actions]
        self.rival += _log_likelihood(pairs, offset, free)
        shares = pairs * free
        np.add.at(self.counts[h], step.actions, shares / shares.sum(axis=(1, 2), keepdims=True))


def _pair_densities(member: Member, h: int, step: Transitions) -> tuple[Floats, float]:
    """b_z(o) w_k(o′) as (n, Z, Z), scaled against underflow, and the log of the total scale."""
    scores = member.emission.log_density(h + 1, step.next_observations)
    peaks = scores.max(axis=1, keepdims=True)
    pairs = member.memberships(h, step.observations)[:, :, None] * np.exp(scores - peaks)[:, None]
    return pairs, float(peaks.sum())


def _log_likelihood(pairs: Floats, offset: float, moves: Floats) -> float:
    return float(np.log(np.einsum("nzk,nzk->n", pairs, moves) + TINY).sum()) + offset
