"""A model trained with Stable-Baselines3, as a policy that the exact scores take."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from mf_agents.baselines.isolation import isolated
from mf_agents.core.specs import GameSpec, MeanFieldSpec, own_env, spec_of
from mf_envs.checks import Floats
from mf_envs.mean_field.control import advance, control_observations, control_spaces, decision_rules
from mf_envs.policies import Policy, TabularPolicy

CHUNK_ENTRIES = 2**22  # SB3 expands a state to one-hot, so large games are tabulated in pieces


def from_sb3(
    model: BaseAlgorithm, env: Any, deterministic: bool = False, normalize: VecNormalize | None = None
) -> Policy:
    """The policy that `model` plays now on `env`. Further training does not change it.

    A mean-field env gives a `TabularPolicy`; where the model observes the density, that is the table
    which it traces out when everyone follows it. A Markov game gives one player's policy.

    Args:
        model: Any trained SB3 algorithm.
        env: The env that it was trained on, single or batched.
        deterministic: Take an actor's most likely action in place of its distribution. DQN is always
            greedy, and on mode="control" the action is always the mean.
        normalize: The `VecNormalize` that it was trained behind, if it no longer holds that.
    """
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"expected a Stable-Baselines3 model, got a {type(model).__name__}")
    inner = own_env(env)
    if inner is None:
        raise TypeError(f"expected an env from gym.make or gym.make_vec, got a {type(env).__name__}")
    spec, normalize = spec_of(env), normalize or model.get_vec_normalize_env()
    if isinstance(spec, GameSpec):
        seats = spec.action_counts if spec.seat is None else [spec.action_counts[spec.seat]]
        _check_spaces(model, spec.observation_space, [spaces.Discrete(count) for count in seats])
        weights = {name: tensor.cpu().numpy().copy() for name, tensor in model.policy.state_dict().items()}
        return SB3Policy(model.policy, weights, deterministic, _standardisation(normalize))
    prepare = normalize.normalize_obs if normalize else lambda observations: observations
    if spec.mode == "control":
        observation_space, action_space = control_spaces(inner.model.discretize())
        _check_spaces(model, observation_space, [action_space])

        def rule(h: int, density: Floats) -> Floats:
            observation = prepare(
                control_observations(inner.model.discretize().timeline, h, density[None], np.array([h]))
            )
            return decision_rules(model.predict(observation, deterministic=True)[0], spec.n_states)[0]

    else:
        observation_space = getattr(inner, "single_observation_space", inner.observation_space)
        _check_spaces(model, observation_space, [spaces.Discrete(spec.n_actions)])

        def rule(h: int, density: Floats) -> Floats:
            pieces = _probe_observations(spec, h, density if inner.observe_population else None)
            return np.concatenate(
                [_probabilities(model.policy, prepare(piece), deterministic) for piece in pieces]
            )

    with isolated(0):
        return _traced(inner.model.discretize(), rule)


def _traced(grid: Any, rule: Callable[[int, Floats], Floats]) -> TabularPolicy:
    table, density = np.empty(grid.policy_shape), grid.initial
    for h in range(grid.horizon):
        table[h] = rule(h, density)
        density = advance(grid, np.array([h]), density[None], table[h][None])[0][0]
    return TabularPolicy(table)


def _probe_observations(spec: MeanFieldSpec, h: int, density: Floats | None) -> Any:
    """What an agent in each state observes at step h, a piece at a time."""
    size = max(1, CHUNK_ENTRIES // spec.n_states)
    for start in range(0, spec.n_states, size):
        agents = spec.observer.encode(h, spec.observer.representatives[start : start + size])
        if density is None:
            yield agents
        else:
            yield {"agent": agents, "population": np.tile(density.astype(np.float32), (len(agents), 1))}


def _check_spaces(model: BaseAlgorithm, observations: spaces.Space[Any], actions: list[Any]) -> None:
    if model.observation_space != observations or model.action_space not in actions:
        raise ValueError(
            f"the model maps {model.observation_space} to {model.action_space}, "
            f"but this env needs a map from {observations} to {actions[0]}"
        )


def _standardisation(normalize: Any) -> tuple[Floats, Floats, float] | None:
    if normalize is None or not normalize.norm_obs:
        return None
    moments = normalize.obs_rms
    return moments.mean.copy(), np.sqrt(moments.var + normalize.epsilon), float(normalize.clip_obs)


def _probabilities(network: Any, observations: Any, deterministic: bool) -> Floats:
    """(n, A). It never calls the algorithm's `predict`, which explores."""
    if deterministic or not isinstance(network, ActorCriticPolicy):
        return np.eye(network.action_space.n)[network.predict(observations, deterministic=True)[0]]
    network.set_training_mode(False)
    with torch.no_grad():
        distribution: Any = network.get_distribution(network.obs_to_tensor(observations)[0]).distribution
    return distribution.logits.cpu().double().softmax(dim=1).numpy()


@dataclass(frozen=True, eq=False)
class SB3Policy(Policy, tag="sb3-policy"):
    """One player of a Markov game, played by a private copy of an SB3 policy.

    A saved file holds the weights. Load it with `network=`, any SB3 policy of the same architecture.

    Attributes:
        standardisation: `VecNormalize`'s mean, standard deviation and bound for the observations.
    """

    network: BasePolicy
    weights: dict[str, np.ndarray] = field(repr=False)
    deterministic: bool
    standardisation: tuple[Floats, Floats, float] | None

    def __post_init__(self) -> None:
        with isolated(0):
            network = type(self.network)(**self.network._get_constructor_parameters())
        network.load_state_dict({name: torch.tensor(array) for name, array in self.weights.items()})
        object.__setattr__(self, "network", network)

    def probabilities(self, h: int, observations: Any) -> Floats:
        inputs = np.asarray(observations)
        if self.standardisation is not None:
            mean, spread, bound = self.standardisation
            inputs = np.clip((inputs - mean) / spread, -bound, bound)
        with isolated(0):
            return _probabilities(self.network, inputs.astype(np.float32), self.deterministic)
