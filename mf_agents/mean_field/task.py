"""What `omle` and `bridge` are given: a model class that matches the env, a target and a confidence."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mf_agents.core.specs import MeanFieldSpec
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.classes.continuous import ContinuousClass
from mf_envs.mean_field.classes.families import require_same_problem
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.classes.tally import Tally
from mf_envs.storage import Storable

RELATIVE_TARGET = 0.01
# The shares of delta. The set's bound is nearly tight and a lost truth costs a run, so it gets little.
SET_SHARE, FIT_SHARE = 0.2, 0.8
# Rewards that differ by less than this share of their range count as equal; float32 rounding does too.
REWARD_TOLERANCE = 1e-6
_OTHER_REWARD = (
    "of the model class differs from the env's. This agent learns from transitions only, so every member "
    "must have the env's reward."
)


@dataclass(frozen=True)
class ClassSettings:
    """The settings that both learners share.

    Attributes:
        model_class: The candidate models. None is the env's own class.
        objective: "nash" for the game, or "social" for the population's best return.
        epsilon: The gap to stop at, in the reward's units. None is 1% of the uniform policy's gap
            in the best-fitting model.
        delta: The most that a false certificate or a false rejection may be probable.
        literal: Whether to run the paper's algorithm as printed.
        planner_iterations: The most iterations that one call of the planner may take.
    """

    model_class: Any = None
    objective: str = "nash"
    epsilon: float | None = None
    delta: float = 0.05
    literal: bool = False
    planner_iterations: int = 5000

    def __post_init__(self) -> None:
        if not isinstance(self.model_class, FiniteClass | ContinuousClass | None):
            raise ValueError(
                "model_class must be a class of mf_envs, such as FiniteClass(models) or ParametricClass; "
                f"got a {type(self.model_class).__name__}"
            )
        checks.one_of("objective", self.objective, ("nash", "social"))
        if self.epsilon is not None:
            checks.positive("epsilon", self.epsilon)
        confidence_level(self.delta)
        if not isinstance(self.literal, bool):
            raise ValueError(f"literal must be True or False, got {self.literal!r}")
        checks.whole_number("planner_iterations", self.planner_iterations)

    def target(self, model: Any, uniform_gap: float) -> float:
        """Epsilon, or its default for a model in which the uniform policy has this gap."""
        if self.epsilon is not None:
            return self.epsilon
        crowd = model.crowd(None)
        rounding = 1e-13 * len(crowd.rewards) * float(np.abs(crowd.rewards).max())
        return max(RELATIVE_TARGET * uniform_gap, 1e-9 * crowd.return_range(), rounding)

    def require_literal(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None and not self.literal:
                raise ValueError(f"{name}= applies only with literal=True")


@dataclass(frozen=True, eq=False)
class Batch(Storable):
    """Transitions seen among one `population` (H, S, A), or queried at fixed `densities` (H, …)."""

    tally: Tally
    population: Floats | None
    densities: Floats | None = None

    def chances(self, members: FiniteClass) -> Floats:
        return members.chances(self.tally, self.population, self.densities)

    def log_likelihoods(self, members: FiniteClass) -> Floats:
        return members.log_likelihood_of(self.tally, self.population, self.densities)

    def joined(self, other: "Batch") -> "Batch":
        """With another batch from the same population or densities."""
        return Batch(self.tally + other.tally, self.population, self.densities)


def confidence_level(delta: float) -> float:
    if not 0 < checks.real_number("delta", delta) < 1:
        raise ValueError(f"delta must lie strictly between 0 and 1, got {delta!r}")
    return float(delta)


def class_for(spec: MeanFieldSpec, settings: ClassSettings) -> FiniteClass | ContinuousClass | None:
    """The user's class or else the env's, checked against the env; None if there is neither."""
    chosen = settings.model_class
    if chosen is None:
        if spec.model_class is None:
            return None
        chosen = ClassSettings(spec.model_class()).model_class
    members = chosen if isinstance(chosen, FiniteClass) else chosen.sample(4)
    require_same_problem(spec, members.known, "the model class", "the env")
    ours, theirs = spec.observer.representatives, members[0].observer("state").representatives
    # A class of grid models is only near a continuous env, which is enough for an estimate.
    near_enough = theirs.ndim == 1 and isinstance(chosen, ContinuousClass)
    if not near_enough and (ours.shape != theirs.shape or not np.allclose(ours, theirs)):
        raise ValueError("the model class and the env have different state spaces")
    _require_known_reward(spec, members)
    return chosen


def _require_known_reward(spec: MeanFieldSpec, members: FiniteClass) -> None:
    """Compare every member's reward with the env's, at every step and at spread and gathered densities."""
    if members.family.shares_reward:
        members = members.take(slice(1))
    rng, shape = np.random.default_rng(0), members.known.density_shape
    size = math.prod(shape)
    probes = [rng.dirichlet(np.full(size, spread), spec.horizon) for spread in (0.3, 1.0, 10.0)]
    for share in (0.7, 0.99):
        probes.append((1 - share) * probes[1])
        probes[-1][np.arange(spec.horizon), rng.integers(size, size=spec.horizon)] += share
    for densities in (*probes, members[0].discretize().crowd(None).densities):
        number = _first_other_reward(spec, members, densities.reshape(spec.horizon, *shape))
        if number is not None:
            raise ValueError(f"the reward of member {number} {_OTHER_REWARD}")


def require_known_reward_along(spec: MeanFieldSpec, members: FiniteClass, table: Floats) -> None:
    """The same at each member's own flow under a policy, which is all that a bound on its gap rests on."""
    if members.known.reward is not spec.reward or not members.family.shares_reward:
        for number in range(len(members)):
            densities = members[number].discretize().crowd(table).densities
            if _first_other_reward(spec, members.take([number]), densities) is not None:
                raise ValueError(f"along the policy found, the reward of a member {_OTHER_REWARD}")


def _first_other_reward(spec: MeanFieldSpec, members: FiniteClass, densities: Floats) -> int | None:
    known = spec.reward.batch(np.arange(spec.horizon), densities)
    tolerance = REWARD_TOLERANCE * np.ptp(known) + np.finfo(np.float32).eps * np.abs(known)
    for number in range(len(members)):
        theirs = members.family.rewards(members.parameters[number : number + 1], densities[None])[0]
        if (np.abs(theirs - known) > tolerance).any():
            return number
    return None
