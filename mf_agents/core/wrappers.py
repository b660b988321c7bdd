"""Finding our env inside wrappers, since agents sample its model in batches and so skip them."""

import time
from collections.abc import Iterator
from typing import Any, TypeAlias

import gymnasium

from mf_envs.checks import Floats
from mf_envs.markov_games.game import MarkovGame

# A Gymnasium or PettingZoo env, a batch or a wrapper. These share no base class.
Env: TypeAlias = Any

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


def layers(env: Env) -> Iterator[Env]:
    """The wrappers around an env, from the outside in. A batch of copies stands for its first."""
    while env is not getattr(env, "unwrapped", env):
        yield env
        env = env.env
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        yield from layers(env.envs[0])


def innermost(env: Env) -> Env | None:
    """The `mf_envs` env inside any wrappers at all, or None for a third party's."""
    inner = getattr(env, "unwrapped", None)
    if isinstance(inner, gymnasium.vector.SyncVectorEnv):
        return innermost(inner.envs[0])
    return inner if type(inner).__module__.startswith("mf_envs.") else None


def own_env(env: Env) -> Env | None:
    """The `mf_envs` env whose model can stand in for `env`, or None if it must be played step by step."""
    inner = innermost(env)
    if inner is None or (env is not inner and is_parallel(env)):
        # A wrapped parallel env may behave in any way.
        return None
    if wrapper := active_wrapper(env):
        raise ValueError(
            f"agents sample the env's model in batches, which would skip {type(wrapper).__name__}. Pass "
            "the env without that wrapper, or answer the agent's requests in your own loop. With horizon=, "
            "a wrapped mean-field env is played step by step, as a simulator."
        )
    return inner


def is_parallel(env: Env) -> bool:
    """Whether it has PettingZoo's parallel API. Envs often have that without the base class."""
    return hasattr(env, "possible_agents") and not hasattr(env, "agent_iter")


def active_wrapper(env: Env) -> Env | None:
    """The outermost wrapper around our env that may change its episodes."""
    model = innermost(env).model  # type: ignore[union-attr]
    length = model.horizon if isinstance(model, MarkovGame) else model.discretize().timeline.episode_length
    return next((wrapper for wrapper in layers(env) if not _is_passive(wrapper, length)), None)


def _is_passive(wrapper: Env, horizon: int) -> bool:
    if isinstance(wrapper, gymnasium.wrappers.TimeLimit):
        return wrapper._max_episode_steps >= horizon
    kind = type(wrapper)
    if "set_population" in dir(kind):
        return False
    bases = (gymnasium.Wrapper, gymnasium.vector.VectorWrapper)
    return kind.__name__ in _PASSIVE or any(
        kind.step is base.step and kind.reset is base.reset for base in bases
    )


def record_episodes(env: Env, rewards: Floats) -> None:
    """Enter episodes with these rewards (n, H) in the wrappers that keep statistics."""
    n, length = rewards.shape
    for wrapper in layers(env):
        if type(wrapper).__name__ == "RecordEpisodeStatistics":
            wrapper.return_queue.extend(rewards.sum(axis=1).tolist())
            wrapper.length_queue.extend([length] * n)
            wrapper.time_queue.extend([0.0] * n)
            wrapper.episode_count += n
        elif type(wrapper).__name__ == "Monitor":
            returns, elapsed = rewards.sum(axis=1).tolist(), time.time() - wrapper.t_start
            wrapper.episode_returns += returns
            wrapper.episode_lengths += [length] * n
            wrapper.episode_times += [elapsed] * n
            wrapper.total_steps += n * length
            for total in returns if wrapper.results_writer else ():
                wrapper.results_writer.write_row({"r": round(total, 6), "l": length, "t": round(elapsed, 6)})
