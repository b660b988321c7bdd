"""What scorers, envs and samplers need of a mean-field model, whether its states are discrete or not."""

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.envs.observers import Observer
from mf_envs.policies import PolicyLike

if TYPE_CHECKING:
    from mf_envs.mean_field.continuous.controls import ActionBox
    from mf_envs.mean_field.evaluation.crowd import Crowd
    from mf_envs.mean_field.models.model import MeanFieldModel

# The states of n agents: indices (n,), or positions (n, d).
States: TypeAlias = NDArray[Any]
# One agent's: an index, or a position (d,).
State: TypeAlias = Any


class CrowdSampler(Protocol):
    """Steps of agents who are too few to move the crowd around them."""

    @property
    def on_grid(self) -> "Crowd":
        """The same crowd in the model on which policies are scored."""

    @property
    def flow(self) -> Floats: ...

    @property
    def allowed(self) -> Mask | None: ...

    def start(self, n: int, rng: np.random.Generator) -> States: ...

    def step(
        self, nodes: Any, states: States, actions: Ints, rng: np.random.Generator, /
    ) -> tuple[States, Floats]: ...

    def start_one(self, rng: np.random.Generator) -> State: ...

    def step_one(
        self, node: int, state: State, action: int, rng: np.random.Generator, /
    ) -> tuple[State, float]: ...


@runtime_checkable
class MeanField(Protocol):
    """A `MeanFieldModel` or a `GaussianModel`."""

    def discretize(self) -> "MeanFieldModel":
        """The model on which policies are defined and scored."""

    def crowd(self, population: PolicyLike, /) -> CrowdSampler: ...

    def starting_at(self, initial: ArrayLike, /) -> "MeanField": ...

    def states_in(self, cells: Ints, rng: np.random.Generator, /) -> States: ...

    def observer(self, observation: str, /) -> Observer: ...

    def query(
        self,
        h: int,
        state: State,
        action: Any,
        mu: ArrayLike,
        n: int,
        rng: np.random.Generator,
        shock: int | None = None,
        /,
    ) -> States: ...

    def fingerprint(self) -> str: ...


def box_of(model: MeanField) -> "ActionBox | None":
    """The box of a model whose actions are real."""
    return getattr(model, "box", None)


def is_mean_field(model: object) -> TypeGuard[MeanField]:
    # Python caches this test. `isinstance` with a protocol takes as long as scoring a small game.
    return issubclass(type(model), MeanField)


def require_mean_field(model: object) -> MeanField:
    if not is_mean_field(model):
        raise TypeError(
            f"expected a mean-field model, such as env.unwrapped.model; got a {type(model).__name__}"
        )
    return model
