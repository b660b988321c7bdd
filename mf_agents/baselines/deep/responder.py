"""A Stable-Baselines3 algorithm that holds no env, and trains on the episodes that it is given.

Its policy's input is a node's features, an encoded state or observation, and a penalty for each action.
The policy applies that mask itself, so that any algorithm's `train` respects it.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import Tensor, nn

from mf_agents.baselines.deep.features import Features
from mf_agents.baselines.deep.settings import Recipe
from mf_agents.baselines.episodes import RewardMoments, Trajectories
from mf_agents.baselines.networks import ActionNetwork
from mf_agents.baselines.sb3.hosting import isolated
from mf_agents.core.tools.networks import ACTIVATIONS, Reals, perceptron
from mf_agents.core.tools.process import one_thread
from mf_agents.core.tools.torch_modules import TrainedModule, convolutional
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.storage import Storable

# Added to the score of an action that is not allowed. It is finite, so that 0 × log 0 needs no care.
PENALTY = np.float32(-1e9)

Keywords = dict[str, object]


def input_width(features: Features, n_masked: int) -> int:
    return features.nodes.shape[1] + math.prod(features.shape) + n_masked


def encode(features: Features, nodes: Ints, inputs: np.ndarray, masks: Mask) -> Reals:
    """What a policy is shown of n steps."""
    rows = np.zeros((len(nodes), input_width(features, masks.shape[1])), dtype=np.float32)
    first, stop = features.nodes.shape[1], rows.shape[1] - masks.shape[1]
    rows[:, :first] = features.nodes.take(nodes, axis=0)
    features.encode(inputs, rows[:, first:stop])
    if not masks.all():
        rows[:, stop:] = PENALTY * ~masks
    return rows


class Unmasked(BaseFeaturesExtractor):
    """An input without its penalties. The observation passes through a copy of `decoder`, if there is one."""

    def __init__(
        self, space: spaces.Box, start: int, shape: tuple[int, ...], decoder: str | nn.Module | None
    ) -> None:
        if isinstance(decoder, str):
            decoder = convolutional(shape)
        elif decoder is not None:
            decoder = copy.deepcopy(decoder).cpu().float()
        width = math.prod(shape) if decoder is None else _output_width(decoder, shape)
        super().__init__(space, start + width)
        self.start, self.stop, self.shape, self.decoder = start, start + math.prod(shape), shape, decoder

    def forward(self, inputs: Tensor) -> Tensor:
        if self.decoder is None:
            return inputs[:, : self.stop]
        decoded = self.decoder(inputs[:, self.start : self.stop].reshape(-1, *self.shape))
        return torch.cat([inputs[:, : self.start], decoded], dim=1)


def _output_width(decoder: nn.Module, shape: tuple[int, ...]) -> int:
    wanted = f"decoder must map observations (n, {', '.join(map(str, shape))}) to features (n, d)"
    try:
        output = decoder.eval()(torch.zeros(2, *shape))
    except RuntimeError as error:
        raise ValueError(f"{wanted}: {error}") from error
    if output.ndim != 2:
        raise ValueError(f"{wanted}, but it gave {tuple(output.shape)} for n = 2")
    return output.shape[1]


class MaskedQNetwork(QNetwork):
    def forward(self, obs: Tensor) -> Tensor:  # type: ignore[override]
        return self.q_net(self.features_extractor(obs)) + obs[:, -self.action_space.n :]


class MaskedDQNPolicy(DQNPolicy):
    def make_q_net(self) -> QNetwork:
        extractor = self.make_features_extractor()
        arguments = self.net_args | {"features_extractor": extractor, "features_dim": extractor.features_dim}
        return MaskedQNetwork(**arguments)  # type: ignore[arg-type]


class MaskedActorCriticPolicy(ActorCriticPolicy):
    def get_distribution(self, obs: Tensor) -> Distribution:  # type: ignore[override]
        return self._distribution_and_values(obs)[0]

    def evaluate_actions(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:  # type: ignore[override]
        distribution, values = self._distribution_and_values(obs)
        return values, distribution.log_prob(actions), distribution.entropy()

    def _distribution_and_values(self, obs: Tensor) -> tuple[Distribution, Tensor]:
        actor, critic = self.mlp_extractor(self.features_extractor(obs))
        logits = self.action_net(actor)
        masked = logits + obs[:, -logits.shape[1] :]
        return self.action_dist.proba_distribution(masked), self.value_net(critic)


@dataclass(eq=False)
class Memory(Storable, tag="responder-memory"):
    """What a responder keeps outside its SB3 model. `replay` and `updates` are DQN's."""

    features: Features
    moments: RewardMoments
    replay: Trajectories | None = None
    updates: int = 0


class UpdateSchedule(NamedTuple):
    """For one request: the first and the last learning rate, as shares of the recipe's, and replay's size."""

    rates: tuple[float, float]
    replay_episodes: int


class _Spaces(gymnasium.Env):
    """Tells SB3's constructor the sizes. It cannot be played."""

    def __init__(self, width: int, action_space: spaces.Space) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,), dtype=np.float32)
        self.action_space = action_space


class Responder(ABC):
    """Trains one player. `model` is the SB3 algorithm."""

    greedy: ClassVar[bool]

    def __init__(self, recipe: Recipe, features: Features, action_space: spaces.Space, seed: int) -> None:
        self.recipe, self.action_space = recipe, action_space
        self.memory = Memory(features, RewardMoments(0, np.zeros(1), np.zeros(1)))
        options, policy_options = self.options()
        reading = {"start": features.nodes.shape[1], "shape": features.shape, "decoder": recipe.decoder}
        policy_options |= {"features_extractor_class": Unmasked, "features_extractor_kwargs": reading}
        policy_options["net_arch"] = [int(width) for width in recipe.hidden]
        policy_options |= recipe.options.get("policy_kwargs", {})
        options |= {**recipe.options, "policy_kwargs": policy_options}
        n_masked = int(action_space.n) if isinstance(action_space, spaces.Discrete) else 0
        self.width = input_width(features, n_masked)
        env, rate = _Spaces(self.width, action_space), float(recipe.learning_rate)
        with isolated(seed):
            try:
                self.model = self.algorithm()(
                    options.pop("policy"), env, learning_rate=rate, device="cpu", **options
                )
            except TypeError as error:
                name = recipe.algorithm.__name__
                raise ValueError(f"{name} does not take these options: {error}") from error
            self.model.set_logger(Logger(None, []))
            self._check_architecture()

    def algorithm(self) -> type:
        return self.recipe.algorithm

    @abstractmethod
    def options(self) -> tuple[Keywords, Keywords]:
        """Keywords for the algorithm's constructor, and for its policy's."""

    @abstractmethod
    def extractor(self) -> Unmasked:
        """The module that reads the inputs."""

    @abstractmethod
    def actor(self) -> list[torch.nn.Module]:
        """The modules that lead from its features to the actions' scores, in order."""

    @abstractmethod
    def scores(self, inputs: torch.Tensor) -> torch.Tensor:
        """The Q-values, logits or means by which the model's own policy acts."""

    def log_spread(self) -> tuple[Tensor, Tensor] | None:
        """For real actions, the weights and the bias that give their noise from the last hidden layer."""
        return None

    @abstractmethod
    def fit(self, episodes: Trajectories, schedule: UpdateSchedule, rng: np.random.Generator) -> None:
        """Call the model's `train`."""

    def train(self, episodes: Trajectories, schedule: UpdateSchedule, rng: np.random.Generator) -> None:
        memory = self.memory
        if not episodes.played.any():
            return
        # A user's own decoder gets the observations as they are.
        if not memory.moments.episodes and not isinstance(self.recipe.decoder, torch.nn.Module):
            seen = episodes.inputs[:, :-1][episodes.played]
            memory.features = memory.features.fitted(seen, by_column=self.recipe.decoder is None)
        memory.moments = memory.moments.updated(self.reward_scale_samples(episodes))
        self.model.logger.record("rollout/ep_rew_mean", episodes.mean_return())
        with isolated(int(rng.integers(2**32))):
            self.fit(episodes, schedule, rng)

    def reward_scale_samples(self, episodes: Trajectories) -> Floats:
        """The (n, k) figures whose standard deviation is the unit in which rewards are learned."""
        return episodes.rewards

    def adam(self, **options: float) -> Keywords:
        """Policy keywords for Adam, unless the user names another optimiser."""
        if "optimizer_class" in self.recipe.options.get("policy_kwargs", {}):
            return {}
        decay = {"weight_decay": float(self.recipe.weight_decay), "decoupled_weight_decay": True}
        return {"optimizer_kwargs": {"fused": True, **decay, **options}}

    def network(self) -> ActionNetwork:
        """What it would play now. Further training does not change the result.

        For k real actions, its scores are their k means and then the logs of their k spreads.
        """
        *hidden, (weights, bias) = self._layers()
        if (spread := self.log_spread()) is not None:
            weights, bias = np.hstack([weights, _array(spread[0].T)]), np.append(bias, _array(spread[1]))
        first, *layers = *hidden, (weights, bias)
        if not all(np.isfinite(weights).all() for weights, _ in (first, *layers)):
            raise FloatingPointError("the network's weights are no longer finite: lower learning_rate")
        features, decoder, trained = self.memory.features, self.recipe.decoder, self.extractor().decoder
        of_nodes, of_inputs = np.split(first[0], [features.nodes.shape[1]])
        activation = self.model.policy.activation_fn.__name__
        with one_thread():
            biases = features.nodes @ of_nodes + first[1]
            network = features.reading(
                ActionNetwork(of_inputs, biases, tuple(layers), activation, self.greedy)
            )
        if trained is None:
            return network
        own = decoder if isinstance(decoder, torch.nn.Module) else None
        return replace(network, decoder=TrainedModule.of(own, trained, features.shape, "cpu"))

    def snapshot(self) -> dict[str, Any]:
        """All that it has learned, as data. The counters include those of a user's subclass."""
        attributes = vars(self.model).items()
        return {
            "parameters": _converted(self.model.get_parameters(), torch.Tensor, _array),
            "counters": {name: value for name, value in attributes if isinstance(value, (int, float))},
            "memory": self.memory,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.model.set_parameters(_converted(snapshot["parameters"], np.ndarray, torch.tensor), device="cpu")
        for name, value in snapshot["counters"].items():
            setattr(self.model, name, value)
        self.memory = snapshot["memory"]

    # SB3's algorithms cannot be pickled, so a copy is built anew.
    __setstate__ = restore

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.recipe, self.memory.features, self.action_space, 0), self.snapshot()

    def _layers(self) -> list[tuple[Reals, Reals]]:
        linear = [module for module in self.actor() if isinstance(module, torch.nn.Linear)]
        return [(_array(module.weight.T), _array(module.bias)) for module in linear]

    def _check_architecture(self) -> None:
        """Policies act by a NumPy copy of the network, which must compute what the model does."""
        layers, activation = self._layers(), self.model.policy.activation_fn.__name__
        if activation in ACTIVATIONS and isinstance(self.extractor(), Unmasked):
            self.model.policy.set_training_mode(False)
            probe = torch.randn(8, self.width)
            probe[:, self.extractor().stop :] = 0
            ours = perceptron(_array(self.extractor()(probe)), layers, activation)
            # Logits are known only up to a constant.
            if np.ptp(ours - _array(self.scores(probe)), axis=1).max() < 1e-5 * (1 + np.abs(ours).max()):
                return
        raise ValueError(
            f"a responder's network must be SB3's plain MlpPolicy, with one of {', '.join(ACTIVATIONS)}. "
            "Put a module before it with decoder=, or train any other yourself and wrap it with from_sb3."
        )


def constant(value: float) -> Schedule:
    """SB3's progress stands still, since its `learn` never runs. So a schedule is replaced as it moves."""
    return lambda _: float(value)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().numpy().copy()


def _converted(tree: object, kind: type, convert: Callable[..., object]) -> Any:
    if isinstance(tree, dict):
        return {key: _converted(branch, kind, convert) for key, branch in tree.items()}
    return convert(tree) if isinstance(tree, kind) else tree
