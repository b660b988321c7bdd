"""Returns and deviation gains from the true model (Ni et al., Defs. 2.1 to 2.3).

The dynamics are summed exactly. Only the mean over a state's observations is sampled, with a fixed seed.
A deviator sees the shared observation, so its maximum is taken inside that mean.

A maximum over sampled values is biased upwards. So the observations are drawn in two folds, and the
deviation that is best on each fold is valued on the other (cross-fitting).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.markov_games import kernels
from mf_envs.markov_games.game import MarkovGame
from mf_envs.markov_games.kernels import Observations
from mf_envs.markov_games.masking import masked_probabilities
from mf_envs.policies import Policy, ProductPolicy

FREEDOM = {"nash": kernels.COMMIT, "cce": kernels.COMMIT, "ce": kernels.SWAP}
CONCEPTS = tuple(FREEDOM)

SAMPLES_PER_STEP = 2**14
LEAST_SAMPLES_PER_STATE = 32
REPLICATES = 16
BATCH_ENTRIES = 2**20
# A joint distribution this close to the product of its marginals differs by float32 rounding alone.
PRODUCT_TOLERANCE = 1e-5
# The share of the largest return that rounding may account for.
ROUNDING = 1e-14

# A joint policy, or a one-agent policy for each player.
Policies = Policy | Sequence[Policy]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A joint policy's scores, with the standard errors that come from sampling observations.

    Attributes:
        gains: (M,) what each player gains by its best deviation, and `gain_errors` their errors.
        returns: (M,) each player's mean return, and `return_errors` their errors.
        exploitability: The gain of the player who gains most, and `standard_error` its error.
    """

    gains: Floats
    gain_errors: Floats
    returns: Floats
    return_errors: Floats
    exploitability: float
    standard_error: float


class _Scores(NamedTuple):
    gains: Floats
    returns: Floats
    exploitability: float


def deviation_gains(
    game: MarkovGame, policy: Policies, concept: str = "nash", *, samples: int | None = None, seed: int = 0
) -> Floats:
    """What each player of a Markov game gains by its best deviation from a joint policy.

    Args:
        game: The true model.
        policy: A joint policy, or a sequence with a policy for each player.
        concept: "nash", which refuses a correlated policy, "cce" or "ce".
        samples: Observations for each step and latent state. By default a step has 16,384 in all,
            and a state at least 32.
        seed: Picks those observations.

    Returns:
        The gains (M,). A CCE gain can be negative, and so can a gain within its sampling error of zero.

    Example:
        >>> game = gym.make("mf/BlockGame-v0").unwrapped.model
        >>> deviation_gains(game, mf_envs.UniformPolicy(game.action_counts)).shape
        (2,)
    """
    return _score(game, policy, concept, _samples(game, samples), _generator(seed)).gains


def exploitability(
    game: MarkovGame, policy: Policies, concept: str = "nash", *, samples: int | None = None, seed: int = 0
) -> float:
    """The largest of `deviation_gains`. Like its deviation, the player is chosen on separate samples."""
    return _score(game, policy, concept, _samples(game, samples), _generator(seed)).exploitability


def returns(game: MarkovGame, policy: Policies, *, samples: int | None = None, seed: int = 0) -> Floats:
    """Each player's mean return in a Markov game.

    Args:
        game: The true model.
        policy: A joint policy, or a sequence with a policy for each player.
        samples: Observations for each step and latent state, as for `deviation_gains`.
        seed: Picks those observations.

    Returns:
        The returns (M,).
    """
    samples, rng, joint = _samples(game, samples), _generator(seed), joint_policy(policy)
    start, values = game.start_distribution(), np.zeros((1, 2, game.n_states, game.n_players))
    for h in reversed(range(game.horizon)):
        for fold, q in enumerate(_q_values(game, h, values)[0]):
            batches = _batches(game, joint, h, samples, rng, independent=False)
            values[0, fold] = sum(batch.share(q, kernels.FOLLOW) for batch in batches)
    return (start @ values[0]).mean(axis=0)


def evaluate(
    game: MarkovGame, policy: Policies, concept: str = "nash", *, samples: int | None = None, seed: int = 0
) -> Evaluation:
    """A Markov game's `deviation_gains`, `returns` and `exploitability`, with their standard errors.

    Args:
        game: The true model.
        policy: A joint policy, or a sequence with a policy for each player.
        concept: "nash", "cce" or "ce".
        samples: Observations for each step and latent state, as for `deviation_gains`.
        seed: Picks those observations.

    Returns:
        The scores. Their errors come from 16 further, smaller scorings.
    """
    samples, rng = _samples(game, samples), _generator(seed)
    gains, earned, largest = _score(game, policy, concept, samples, rng)
    if game.emission.exact:
        return Evaluation(gains, np.zeros_like(gains), earned, np.zeros_like(earned), largest, 0.0)
    # Together they take a quarter of the samples, since the error need not be as precise as the score.
    fewer = 2 * max(1, samples // 4 // REPLICATES // 2)
    replicates = zip(*(_score(game, policy, concept, fewer, rng) for _ in range(REPLICATES)), strict=True)
    errors = [np.std(figures, axis=0, ddof=1) * np.sqrt(fewer / samples) for figures in replicates]
    return Evaluation(gains, errors[0], earned, errors[1], largest, float(errors[2]))


def joint_policy(policy: Policies) -> Policy:
    """The policy itself, or the product of a sequence of them."""
    for part in policy if isinstance(policy, Sequence) else [policy]:
        if not isinstance(part, _HasProbabilities):
            raise TypeError(
                f"a policy in a Markov game needs probabilities(h, observations); got a {type(part).__name__}"
            )
    return ProductPolicy(tuple(policy)) if isinstance(policy, Sequence) else policy


@runtime_checkable
class _HasProbabilities(Protocol):
    def probabilities(self, h: int, observations: Observations) -> Floats: ...


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(checks.whole_number("seed", seed, 0))


def default_samples(game: MarkovGame, share: float = 1.0) -> int:
    """The observations of each state, if a step has this share of its usual number."""
    if game.emission.exact:
        return 1
    return max(LEAST_SAMPLES_PER_STATE, int(share * SAMPLES_PER_STEP / game.n_states))


def _samples(game: MarkovGame, samples: int | None) -> int:
    if not isinstance(game, MarkovGame):
        raise TypeError(f"expected a Markov game, such as env.unwrapped.model; got a {type(game).__name__}")
    if samples is None:
        return default_samples(game)
    samples = checks.whole_number("samples", checks.count("samples", samples))
    return 1 if game.emission.exact else samples


def _score(
    game: MarkovGame, policy: Policies, concept: str, samples: int, rng: np.random.Generator
) -> _Scores:
    """Backward induction on three values in each fold.

    `following` is the policy's own. `best` is that of the deviation which is best on this fold, and
    `deviating` this fold's value of the deviation which is best on the other.
    """
    freedom = FREEDOM[checks.one_of("concept", concept, CONCEPTS)]
    joint, start = joint_policy(policy), game.start_distribution()
    values = np.zeros((3, 2, game.n_states, game.n_players))
    for h in reversed(range(game.horizon)):
        q_following, q_best, q_deviating = _q_values(game, h, values)
        following, best, deviating = values = np.zeros_like(values)
        for fold in range(1 if game.emission.exact else 2):
            # Where nothing so far has depended on the samples, the two deviations are the same.
            alike = q_best[fold] is q_deviating[fold] is q_best[1 - fold]
            for batch in _batches(game, joint, h, samples, rng, independent=concept == "nash"):
                following[fold] += batch.share(q_following[fold], kernels.FOLLOW)
                best[fold] += (most := batch.share(q_best[fold], freedom))
                deviating[fold] += (
                    most if alike else batch.share(q_deviating[fold], freedom, q_best[1 - fold])
                )
        if game.emission.exact:
            values[:, 1] = values[:, 0]
    following, best, deviating = start @ values
    gains = deviating - following
    if concept != "cce":
        # A deviator can copy the policy, so a tiny loss that both folds show is rounding.
        rounding = ROUNDING * game.horizon * np.abs(game.reward_range).max()
        gains[:, (gains < 0).all(axis=0) & (gains > -rounding).all(axis=0)] = 0
    players = (best - following).argmax(axis=1)
    largest = (gains[0, players[1]] + gains[1, players[0]]) / 2
    return _Scores(gains.mean(axis=0), following.mean(axis=0), float(largest))


def _q_values(game: MarkovGame, h: int, values: Floats) -> list[list[Floats]]:
    """Step h's Q-values for each of the values in each fold. Equal values share one array."""
    distinct = {ahead.tobytes(): ahead for folds in values for ahead in folds}
    q = {key: game.q_values(h, ahead) for key, ahead in distinct.items()}
    return [[q[ahead.tobytes()] for ahead in folds] for folds in values]


class _Batch(NamedTuple):
    """Some observations of one step, in order of their latent `states`.

    The policy plays `joint` (n, J) at them, and each has a weight in its state's mean. In a low-rank game
    they have `memberships` too.
    """

    counts: Ints
    states: Ints
    joint: Floats
    weights: Floats
    memberships: Floats | None

    def share(self, q: Floats, freedom: int, guide: Floats | None = None) -> Floats:
        """(n_states, M): their part of each state's mean of `kernels.stage_values`."""
        means, rows = np.zeros((len(q), len(self.counts))), self.states
        if self.memberships is not None:
            rows, q = np.arange(len(rows)), np.tensordot(self.memberships, q, 1)
            guide = None if guide is None else np.tensordot(self.memberships, guide, 1)
        earned = kernels.stage_values(self.joint, q, rows, self.counts, freedom, guide)
        kernels.add_rows(means, self.states, self.weights, earned)
        return means


def _batches(
    game: MarkovGame, policy: Policy, h: int, samples: int, rng: np.random.Generator, independent: bool
) -> Iterator[_Batch]:
    """One fold: half of `samples` observations of each state. `independent` refuses a correlated policy."""
    samples = (samples + 1) // 2
    total, size = game.n_states * samples, 1 + BATCH_ENTRIES // (game.n_joint + game.n_features)
    counts = np.array(game.action_counts)
    for first in range(0, total, size):
        latents = np.arange(first, min(first + size, total)) // samples
        observations = game.observe(h, latents, rng)
        memberships = game.memberships(h, observations)
        joint = _probabilities(game, policy, h, latents, observations)
        # Most policies act alike on nearly all of a state's observations. Each such run is scored once.
        runs = np.arange(len(joint)) if memberships is not None else kernels.runs(joint, latents)
        weights = (np.append(runs[1:], len(latents)) - runs) / samples
        yield _Batch(
            counts, latents[runs], _checked(joint[runs], counts, h, independent), weights, memberships
        )


def _probabilities(
    game: MarkovGame, policy: Policy, h: int, latents: Ints, observations: Observations
) -> Floats:
    if game.legal is None:
        joint = checks.floats(f"the policy at step {h}", policy.probabilities(h, observations))
    else:
        joint = masked_probabilities(policy, h, observations, [mask[latents] for mask in game.legal])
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
