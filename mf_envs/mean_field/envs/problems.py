"""What a mean-field env is built from: a true model and, where it has one, a class that holds it."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.protocols import MeanField, is_mean_field


@dataclass(frozen=True)
class Problem:
    """A catalogue function returns this, or a bare model if it offers no class.

    `model_class` is called when a learner first needs the class. It must not depend on which
    member is true, since learners may hold it. `member` numbers the true one for checkpoints, where
    members differ at so few densities that their fingerprints agree. `holds_user_functions` says that
    the model may read parameters that its user can change. `reward_noise` is the standard deviation of
    the Gaussian noise on each reward that is paid. The model, and so every score, knows nothing of it.
    """

    model: MeanField
    model_class: Callable[[], Any] | None = None
    member: int | None = None
    holds_user_functions: bool = False
    reward_noise: float = 0.0

    def noisy(self, rewards: Floats, rng: np.random.Generator) -> Floats:
        """The rewards that are paid, given their means."""
        return rng.normal(rewards, self.reward_noise) if self.reward_noise else rewards


def build_problem(builder: str, settings: dict[str, object]) -> Problem:
    """Call the catalogue function "module:name" with the user's keyword arguments."""
    settings = dict(settings)
    reward_noise = checks.real_number("reward_noise", settings.pop("reward_noise", 0), 0)
    built = pkgutil.resolve_name(builder)(**settings)
    return replace(built if isinstance(built, Problem) else Problem(built), reward_noise=reward_noise)


def user_problem(model: MeanField | None = None, model_class: Any = None) -> Problem:
    """Any mean-field model of your own.

    Args:
        model: A `MeanFieldModel` or a `GaussianModel`.
        model_class: A class of candidate models to offer to learners, if you have one.
    """
    if not is_mean_field(model):
        raise ValueError(f"mf/MeanField-v0 needs model=, a MeanFieldModel or a GaussianModel; got {model!r}")
    return Problem(model, None if model_class is None else Constant(model_class), holds_user_functions=True)


@dataclass(frozen=True)
class Constant:
    """A function that returns `value`, and that can be pickled."""

    value: Any

    def __call__(self) -> Any:
        return self.value
