"""A Stable-Baselines3 algorithm that is handed its episodes, and keeps nothing between calls.

What it has learned is a `Training`: plain arrays, which the learner holds and a checkpoint stores.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

from mf_agents.baselines.experience import Experience, RewardUnits
from mf_agents.baselines.features import Features
from mf_agents.baselines.isolation import isolated
from mf_agents.baselines.networks import ACTIVATIONS, Network
from mf_agents.baselines.settings import Recipe
from mf_agents.core.threads import one_thread
from mf_envs.immutable import Immutable
from mf_envs.storage import Storable


@dataclass(frozen=True, eq=False)
class Training(Storable):
    """All that one responder remembers.

    Attributes:
        parameters: SB3's `get_parameters()`, the networks and the optimiser, with arrays for tensors.
        counters: The algorithm's numeric attributes, a subclass's own included.
        network: What it would play now.
        replay: The episodes that DQN keeps.
    """

    parameters: dict[str, Any]
    counters: dict[str, float]
    features: Features
    units: RewardUnits
    network: Network
    replay: Experience | None = None


@dataclass(frozen=True)
class Lesson:
    """One request's place in the schedule."""

    first_rate: float  # the learning rate at its start, as a share of the recipe's
    last_rate: float
    replay_episodes: int


class _Spaces(gymnasium.Env[Any, Any]):
    """Tells SB3's constructor the sizes. It cannot be played."""

    def __init__(self, width: int, action_space: spaces.Space[Any]) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,), dtype=np.float32)
        self.action_space = action_space


class Responder(Immutable, ABC):
    """Trains one player. `untrained` is its `Training` before any episode."""

    greedy: ClassVar[bool]

    def __init__(
        self, recipe: Recipe, features: Features, action_space: spaces.Space[Any], rng: np.random.Generator
    ) -> None:
        self.recipe = recipe
        options = {"gamma": 1.0, **self._options(), **recipe.options}
        options["policy_kwargs"] = {
            "net_arch": [int(width) for width in recipe.hidden],
            **self._policy_options(action_space),
            **recipe.options.get("policy_kwargs", {}),
        }
        rate, zeros = float(recipe.learning_rate), np.zeros(len(features.steps) - 1)
        with isolated(int(rng.integers(2**32))):
            try:
                self.model = recipe.algorithm(
                    "MlpPolicy",
                    _Spaces(features.width, action_space),
                    learning_rate=lambda share: rate * share,
                    device="cpu",
                    **options,
                )
            except TypeError as error:
                raise ValueError(
                    f"{recipe.algorithm.__name__} does not take these options: {error}"
                ) from error
            self.model.set_logger(Logger(None, []))
            self._check_architecture(features.width)
            self.untrained = self._captured(features, RewardUnits(0, zeros, zeros), None)

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """Keywords for the algorithm's constructor."""

    @abstractmethod
    def _policy_options(self, action_space: spaces.Space[Any]) -> dict[str, Any]:
        """Keywords for its policy's constructor."""

    @abstractmethod
    def _actor(self) -> list[torch.nn.Module]:
        """The modules that lead from features to the actions' scores, in order."""

    @abstractmethod
    def _fit(
        self, training: Training, experience: Experience, lesson: Lesson, rng: np.random.Generator
    ) -> Experience | None:
        """Call the model's `train`, and return the episodes to keep."""

    def train(
        self, training: Training, experience: Experience, lesson: Lesson, rng: np.random.Generator
    ) -> Training:
        features = (
            training.features if training.units.episodes else training.features.fitted(experience.inputs)
        )
        training = replace(training, features=features, units=training.units.updated(experience.rewards))
        with isolated(int(rng.integers(2**32))):
            self.model.set_parameters(_converted(training.parameters, np.ndarray, torch.tensor), device="cpu")
            vars(self.model).update(training.counters)
            self.model.num_timesteps += experience.rewards.size
            replay = self._fit(training, experience, lesson, rng)
            return self._captured(features, training.units, replay)

    def _adam(self, **options: float) -> dict[str, Any]:
        """Policy keywords for Adam, unless the user names another optimiser."""
        if "optimizer_class" in self.recipe.options.get("policy_kwargs", {}):
            return {}
        decay = {"weight_decay": float(self.recipe.weight_decay), "decoupled_weight_decay": True}
        return {"optimizer_kwargs": {"fused": True, **decay, **options}}

    def _captured(self, features: Features, units: RewardUnits, replay: Experience | None) -> Training:
        parameters = _converted(self.model.get_parameters(), torch.Tensor, _array)
        counters = {
            name: value for name, value in vars(self.model).items() if isinstance(value, (int, float))
        }
        first, *layers = [
            (_array(module.weight.T), _array(module.bias))
            for module in self._actor()
            if isinstance(module, torch.nn.Linear)
        ]
        if not all(np.isfinite(weights).all() for weights, _ in (first, *layers)):
            raise FloatingPointError("the network's weights are no longer finite: lower learning_rate")
        activation = self.model.policy.activation_fn.__name__
        with one_thread():
            network = Network(*features.fold(*first), tuple(layers), activation, self.greedy)
        return Training(parameters, counters, features, units, network, replay)

    def _check_architecture(self, width: int) -> None:
        """A `Network` must compute what the model does."""
        modules, activation = self._actor(), self.model.policy.activation_fn
        expected = [torch.nn.Linear, activation] * len(self.recipe.hidden) + [torch.nn.Linear]
        plain = activation.__name__ in ACTIVATIONS and [type(module) for module in modules] == expected
        if plain and modules[0].in_features == width:
            probe = torch.randn(8, width)
            with torch.no_grad():
                if self._is_output(torch.nn.Sequential(*modules)(probe), probe):
                    return
        raise ValueError(
            f"a responder's network must be SB3's plain MlpPolicy, with one of {', '.join(ACTIVATIONS)}. "
            "Train any other network yourself, and wrap it with from_sb3."
        )

    @abstractmethod
    def _is_output(self, scores: torch.Tensor, features: torch.Tensor) -> bool:
        """Whether the model's own policy acts by these scores."""


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().numpy().copy()


def _converted(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _converted(branch, kind, convert) for key, branch in tree.items()}
    if isinstance(tree, list):
        return [_converted(branch, kind, convert) for branch in tree]
    return convert(tree) if isinstance(tree, kind) else tree
