"""The model class that `omle` and `bridge` are given, and whether it matches the env."""

import math

import numpy as np

from mf_agents.core.specs import MeanFieldSpec
from mf_agents.mean_field.settings import ClassSettings, ModelClass
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.classes.continuous import ContinuousClass
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.classes.linear import MAX_LINEAR_PARAMETERS, TabularClass

MAX_BRIDGE_ENTRIES = 2**25
# Rewards that differ by less than this share of their range count as equal; float32 rounding does too.
REWARD_TOLERANCE = 1e-6
_OTHER_REWARD = (
    "of the model class differs from the env's. This agent learns from transitions only, so every member "
    "must have the env's reward."
)


def class_for(spec: MeanFieldSpec, settings: ClassSettings) -> ModelClass:
    """The user's class or else the env's, checked against the env. With neither, it is all tables."""
    chosen = settings.model_class
    if chosen is None and spec.model_class is not None:
        chosen = ClassSettings(spec.model_class()).model_class
    if chosen is None:
        by_step = math.prod(spec.policy_shape) * spec.n_states <= MAX_LINEAR_PARAMETERS
        return TabularClass(
            spec.horizon, spec.initial, spec.n_actions, spec.reward, spec.coupling, by_step=by_step
        )
    members = chosen if isinstance(chosen, FiniteClass) else chosen.sample(4)
    for part in ("horizon", "n_states", "n_actions", "coupling"):
        if getattr(spec, part) != getattr(members.known, part):
            ours, theirs = getattr(spec, part), getattr(members.known, part)
            raise ValueError(f"the model class has {part}={theirs!r}, but the env has {part}={ours!r}")
    if np.abs(spec.initial - members.known.initial).max() > checks.SUM_TOLERANCE:
        raise ValueError("the model class and the env have different initial distributions")
    ours, theirs = spec.observer.representatives, members[0].observer("state").representatives
    # A class of grid models is only near a continuous env, which is enough for an estimate.
    near_enough = theirs.ndim == 1 and isinstance(chosen, ContinuousClass)
    if not near_enough and (ours.shape != theirs.shape or not np.allclose(ours, theirs)):
        raise ValueError("the model class and the env have different state spaces")
    _require_known_reward(spec, members)
    return chosen


def finite_class_for(spec: MeanFieldSpec, settings: ClassSettings) -> FiniteClass:
    """`class_for` for a learner that eliminates models by querying a generative model."""
    if spec.mode != "generative":
        raise ValueError(
            f'bridge queries a generative model: make the env with mode="generative", not "{spec.mode}"'
        )
    if spec.continuous:
        raise ValueError("bridge needs discrete states; use omle, or an env of model.discretize()")
    checks.refuse_oversize(
        "a bridge model", *spec.policy_shape, spec.n_states, limit=MAX_BRIDGE_ENTRIES, remedy="Use omle."
    )
    chosen = class_for(spec, settings)
    if not isinstance(chosen, FiniteClass):
        raise ValueError(
            "bridge needs a finite class that holds the truth: pass model_class=FiniteClass(models), "
            "or make a built-in env with n_models="
        )
    return chosen


def knowledge_given(model_class: ModelClass) -> str:
    """What a learner with this class knows in advance, as tables print it."""
    if isinstance(model_class, FiniteClass):
        return f"{len(model_class):,} models, reward"
    return f"{math.prod(model_class.shape):,}-parameter class, reward"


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
    for densities in (*probes, members.discrete(0).crowd(None).densities):
        number = _first_other_reward(spec, members, densities.reshape(spec.horizon, *shape))
        if number is not None:
            raise ValueError(f"the reward of member {number} {_OTHER_REWARD}")


def require_known_reward_along(spec: MeanFieldSpec, members: FiniteClass, table: Floats) -> None:
    """The same at each member's own flow under a policy, which is all that a bound on its gap rests on."""
    if members.known.reward is not spec.reward or not members.family.shares_reward:
        for number in range(len(members)):
            densities = members.discrete(number).crowd(table).densities
            if _first_other_reward(spec, members.take([number]), densities) is not None:
                raise ValueError(f"along the policy found, the reward of a member {_OTHER_REWARD}")


def _first_other_reward(spec: MeanFieldSpec, members: FiniteClass, densities: Floats) -> int | None:
    known = spec.reward.batch(np.arange(spec.horizon), densities)
    tolerance = REWARD_TOLERANCE * np.ptp(known) + np.finfo(np.float32).eps * np.abs(known)
    for number in range(len(members)):
        theirs = members.discrete(number).reward.batch(np.arange(spec.horizon), densities)
        if (np.abs(theirs - known) > tolerance).any():
            return number
    return None
