"""Returns and deviation gains from the true model (Defs. 2.1 to 2.3).

The dynamics are summed exactly. Only the mean over a state's observations is sampled, with a fixed seed.
A deviator sees the shared observation, so its maximum is taken inside that mean.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.markov_games import kernels
from mf_envs.markov_games.game import MarkovGame
from mf_envs.markov_games.kernels import Observations
from mf_envs.policies import Policy, ProductPolicy

FREEDOM = {"nash": kernels.COMMIT, "cce": kernels.COMMIT, "ce": kernels.SWAP}
CONCEPTS = tuple(FREEDOM)

SAMPLES_PER_STEP = 2**14
LEAST_SAMPLES_PER_STATE = 32
REPLICATES = 16
BATCH_ENTRIES = 2**20
# A joint distribution this close to the product of its marginals differs by float32 rounding alone.
PRODUCT_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Each player's deviation gain and return (M,), with the standard errors from sampling observations."""

    gains: Floats
    gain_errors: Floats
    returns: Floats
    return_errors: Floats

    @property
    def exploitability(self) -> float:
        return float(self.gains.max())

    @property
    def standard_error(self) -> float:
        """That of the largest gain."""
        return float(self.gain_errors[self.gains.argmax()])


def deviation_gains(
    game: MarkovGame, policy: Any, concept: str = "nash", *, samples: int | None = None, seed: int = 0
) -> Floats:
    """(M,): what each player gains by its best deviation. A CCE gain can be negative.

    Args:
        game: The true model.
        policy: A joint policy, or a sequence with a policy for each player.
        concept: "nash", which refuses a correlated policy, "cce" or "ce".
        samples: Observations for each step and latent state. By default a step has 16,384 in all,
            and a state at least 32.
        seed: Picks those observations.
    """
    checks.one_of("concept", concept, CONCEPTS)
    return _score(game, policy, concept, _samples(game, samples), _generator(seed))[0]


def returns(game: MarkovGame, policy: Any, *, samples: int | None = None, seed: int = 0) -> Floats:
    """(M,): each player's mean return. The arguments are those of `deviation_gains`."""
    return _score(game, policy, None, _samples(game, samples), _generator(seed))[1]


def evaluate(
    game: MarkovGame, policy: Any, concept: str = "nash", *, samples: int | None = None, seed: int = 0
) -> Evaluation:
    """`deviation_gains` and `returns`, with standard errors from 16 further, smaller scorings."""
    checks.one_of("concept", concept, CONCEPTS)
    samples, rng = _samples(game, samples), _generator(seed)
    gains, earned = _score(game, policy, concept, samples, rng)
    fewer = max(1, samples // REPLICATES)
    replicates = np.array([_score(game, policy, concept, fewer, rng) for _ in range(REPLICATES)])
    errors = replicates.std(axis=0, ddof=1) * np.sqrt(fewer / samples)
    return Evaluation(gains, errors[0], earned, errors[1])


def joint_policy(policy: Any) -> Policy:
    """The policy itself, or the product of a sequence of them."""
    seats = policy if isinstance(policy, Sequence) else [policy]
    for seat in seats:
        if not hasattr(seat, "probabilities"):
            raise TypeError(
                f"a policy in a Markov game needs probabilities(h, observations); got a {type(seat).__name__}"
            )
    return ProductPolicy(tuple(seats)) if seats is policy else policy


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(checks.whole_number("seed", seed, 0))


def _samples(game: MarkovGame, samples: int | None) -> int:
    if not isinstance(game, MarkovGame):
        raise TypeError(f"expected a Markov game, such as env.unwrapped.model; got a {type(game).__name__}")
    if samples is None:
        return max(LEAST_SAMPLES_PER_STATE, SAMPLES_PER_STEP // game.n_states)
    return checks.whole_number("samples", checks.count("samples", samples))


def _score(
    game: MarkovGame, policy: Any, concept: str | None, samples: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Gains and returns, by backward induction on the policy's values and on the deviators' own."""
    policy, start, counts = joint_policy(policy), game.start_distribution(), np.array(game.action_counts)
    freedoms = [kernels.FOLLOW] if concept is None else [kernels.FOLLOW, FREEDOM[concept]]
    values = np.zeros((len(freedoms), game.n_states, game.n_players))
    total, batch = game.n_states * samples, 1 + BATCH_ENTRIES // (game.n_joint + game.n_features)
    for h in reversed(range(game.horizon)):
        q_values = [game.q_values(h, ahead) for ahead in values]
        values = np.zeros_like(values)
        for first in range(0, total, batch):
            latents = np.arange(first, min(first + batch, total)) // samples
            observations = game.observe(h, latents, rng)
            weights = game.memberships(h, observations)
            joint = _probabilities(game, policy, h, observations)
            # Most policies act alike on nearly all of a state's observations. Each such run is scored once.
            runs = np.arange(len(joint)) if weights is not None else kernels.runs(joint, latents)
            joint, states = _checked(joint[runs], counts, h, concept == "nash"), latents[runs]
            lengths = np.diff(runs, append=len(latents))
            new_state = np.flatnonzero(np.diff(states, prepend=-1))
            for sums, q, freedom in zip(values, q_values, freedoms, strict=True):
                payoffs, rows = (q, states) if weights is None else (np.tensordot(weights, q, 1), runs)
                earned = kernels.stage_values(joint, payoffs, rows, counts, freedom) * lengths[:, None]
                sums[states[new_state]] += np.add.reduceat(earned, new_state)
        values /= samples
    gains = start @ (values[-1] - values[0])
    # Under the other concepts a deviator can copy the policy, so a negative gain is rounding.
    return gains if concept == "cce" else np.maximum(gains, 0), start @ values[0]


def _probabilities(game: MarkovGame, policy: Policy, h: int, observations: Observations) -> Floats:
    joint = checks.floats(f"the policy at step {h}", policy.probabilities(h, observations))
    if joint.shape != (shape := (len(observations), *game.action_counts)):
        raise ValueError(f"the policy at step {h} must have shape {shape}, got {joint.shape}")
    return np.require(joint.reshape(len(joint), -1), requirements=["C", "W"])


def _checked(joint: Floats, counts: Ints, h: int, independent: bool) -> Floats:
    joint = checks.distributions(f"the policy at step {h}", joint)
    if independent and (distance := _correlation(joint, counts)) > PRODUCT_TOLERANCE:
        raise ValueError(
            f"the policy is correlated at step {h} ({distance:.2g} from the product of its marginals). "
            'Score it with concept="cce" or "ce", or score the marginals [policy.seat(0), policy.seat(1), …].'
        )
    return joint


def _correlation(joint: Floats, counts: Ints) -> float:
    """The largest ℓ1 distance between a row of (n, J) and the product of its marginals."""
    # With the long axis last, NumPy's reductions run along contiguous memory.
    columns = np.ascontiguousarray(joint.T)
    rest, product = columns, np.ones((1, len(joint)))
    for count in counts:
        by_action = rest.reshape(count, -1, len(joint))
        rest = by_action.sum(axis=0)
        product = (product[:, None] * by_action.sum(axis=1)).reshape(-1, len(joint))
    return float(np.abs(product - columns).sum(axis=0).max())
