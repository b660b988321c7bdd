"""All that a learner knows in advance. A spec holds no env, no dynamics and no latent state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from mf_envs.checks import Floats
from mf_envs.fingerprints import fingerprint
from mf_envs.mean_field.observers import Observer

# The most numbers in the observations of one reply, which bounds a learner's working memory.
MAX_REPLY_ENTRIES = 2**23


@dataclass(frozen=True, eq=False)
class MeanFieldSpec:
    """Sizes, the start and the reward, which the paper takes as known.

    With continuous states, `n_states`, `initial`, `reward` and policies refer to the model's grid.
    `model_class` builds the env's default class, and is None if it has none.
    """

    horizon: int
    n_states: int
    n_actions: int
    initial: Floats
    reward: Any
    coupling: str
    mode: str
    observer: Observer
    model_class: Callable[[], Any] | None = None

    @property
    def policy_shape(self) -> tuple[int, int, int]:
        return self.horizon, self.n_states, self.n_actions

    @property
    def continuous(self) -> bool:
        return self.observer.representatives.dtype.kind == "f"

    @property
    def max_episodes(self) -> int:
        """The most episodes that one request may ask for."""
        width = self.n_states * self.n_actions if self.mode == "control" else 4
        return max(1, MAX_REPLY_ENTRIES // ((self.horizon + 1) * width))

    def fingerprint(self) -> str:
        space = self.observer.space
        return fingerprint(
            self.policy_shape, self.initial, self.coupling, self.mode == "control", space.shape
        )


@dataclass(frozen=True, eq=False)
class GameSpec:
    """The sizes and the declared structure of a Markov game.

    Attributes:
        n_latent: The number of latent states (for each player, in a factored game), if declared.
        zero_sum: Whether the game is declared to be two-player zero-sum.
        reward_range: Declared bounds on one step's reward, if any.
        neighbourhoods: In a factored game, the players whose states each player depends on.
        seat: The player for whom `predict` acts, if the env is a one-seat env.
    """

    horizon: int
    action_counts: tuple[int, ...]
    observation_space: gymnasium.spaces.Box
    n_latent: int | None = None
    zero_sum: bool = False
    reward_range: tuple[float, float] | None = None
    neighbourhoods: tuple[tuple[int, ...], ...] | None = None
    seat: int | None = None

    @property
    def n_players(self) -> int:
        return len(self.action_counts)

    @property
    def n_features(self) -> int:
        """The length of a flattened observation."""
        return int(np.prod(self.observation_space.shape))

    @property
    def max_episodes(self) -> int:
        """The most episodes that one request may ask for."""
        return max(1, MAX_REPLY_ENTRIES // ((self.horizon + 1) * self.n_features))

    def fingerprint(self) -> str:
        return fingerprint(self.horizon, self.action_counts, self.n_features, self.neighbourhoods)


Spec = MeanFieldSpec | GameSpec
# Wrappers that leave the episodes as they are.
_PASSIVE = frozenset(
    [
        "AssertOutOfBoundsWrapper",
        "Autoreset",
        "DictInfoToList",
        "HumanRendering",
        "Monitor",
        "OrderEnforcing",
        "OrderEnforcingWrapper",
        "PassiveEnvChecker",
        "RecordEpisodeStatistics",
        "RecordVideo",
        "RenderCollection",
        "TurnByTurnEnv",
    ]
)


def own_env(env: Any) -> Any | None:
    """The `mf_envs` env inside any wrappers, or None for a third party's."""
    inner = getattr(env, "unwrapped", None)
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        return own_env(env.envs[0])
    if inner is None or not type(inner).__module__.startswith("mf_envs."):
        return None
    if env is not inner and hasattr(env, "possible_agents") and not hasattr(env, "agent_iter"):
        # A wrapped parallel env may behave in any way, so it is played through its own methods.
        return None
    while env is not inner:
        if not _is_passive(env, inner.model.horizon):
            raise ValueError(
                f"agents sample the env's model in batches, which would skip {type(env).__name__}. "
                "Pass the env without that wrapper, or answer the agent's requests in your own loop."
            )
        env = env.env
    return inner


def _is_passive(wrapper: Any, horizon: int) -> bool:
    if isinstance(wrapper, gymnasium.wrappers.TimeLimit):
        return wrapper._max_episode_steps >= horizon
    kind = type(wrapper)
    bases = (gymnasium.Wrapper, gymnasium.vector.VectorWrapper)
    return kind.__name__ in _PASSIVE or any(
        kind.step is base.step and kind.reset is base.reset for base in bases
    )


def spec_of(env: Any, horizon: int | None = None) -> Spec:
    """What a learner may know about an env. A third party's PettingZoo env needs `horizon`."""
    inner = own_env(env)
    if inner is None:
        from mf_agents.core.third_party import third_party_spec

        return third_party_spec(env, horizon)
    model = inner.model
    if horizon not in (None, model.horizon):
        raise ValueError(f"horizon={horizon} was given, but this env's horizon is {model.horizon}")
    if hasattr(model, "action_counts"):
        return GameSpec(
            model.horizon,
            model.action_counts,
            model.observation_space,
            model.n_latent,
            model.zero_sum,
            model.reward_range,
            model.neighbourhoods,
            getattr(inner, "player", None),
        )
    if not hasattr(inner, "mode"):
        raise ValueError(
            "agents learn a mean-field game from its Gymnasium env: use gym.make, not pettingzoo.make"
        )
    grid = model.discretize()
    observer = model.observer("state") if inner.mode == "control" else inner.observer
    return MeanFieldSpec(
        grid.horizon,
        grid.n_states,
        grid.n_actions,
        grid.initial,
        grid.reward,
        grid.coupling,
        inner.mode,
        observer,
        inner.problem.model_class,
    )
