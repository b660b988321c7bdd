"""Any PettingZoo parallel env as a Markov game, played through `reset` and `step` alone.

Every episode must last exactly `horizon` steps, by termination or truncation. Cutting a longer one would
solve another game than the env's, and padding a shorter one would need an observation that it never gave.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from mf_agents.core.requests import GameEpisodes, GameRequest, Request
from mf_agents.core.specs import MAX_REPLY_ENTRIES, GameSpec
from mf_envs import checks

MAX_JOINT_ACTIONS = 2**20


def third_party_spec(env: Any, horizon: int | None) -> GameSpec:
    """The sizes of the env's game, or an error that says why it is none."""
    if hasattr(env, "agent_iter"):
        raise ValueError(
            "agents need a parallel env: convert this AEC env with pettingzoo.utils.aec_to_parallel"
        )
    if not all(hasattr(env, name) for name in ("possible_agents", "reset", "step", "action_space")):
        raise TypeError(
            "expected an environment from mf_envs (see gym.make and pettingzoo.make), a PettingZoo parallel "
            f"env with possible_agents, or a spec; got a {type(env).__name__}"
        )
    agents = list(env.possible_agents)
    if not agents:
        raise ValueError("this env has no possible_agents")
    space = env.observation_space(agents[0])
    for agent in agents:
        seen, actions = env.observation_space(agent), env.action_space(agent)
        if not isinstance(seen, spaces.Box):
            raise ValueError(f"observations must lie in a Box, but {agent} observes {seen}")
        if seen.shape != space.shape:
            raise ValueError(
                f"agents must share one observation, but {agent} has {seen} and {agents[0]} {space}"
            )
        if not isinstance(actions, spaces.Discrete):
            raise ValueError(f"actions must be Discrete, but {agent} has {actions}")
    if horizon is None:
        raise ValueError("a third party's env needs horizon=, the number of steps in each of its episodes")
    counts = tuple(int(env.action_space(agent).n) for agent in agents)
    checks.refuse_oversize("a distribution over this env's joint actions", *counts, limit=MAX_JOINT_ACTIONS)
    steps = checks.whole_number("horizon", horizon)
    checks.refuse_oversize("one episode's observations", steps + 1, *space.shape, limit=MAX_REPLY_ENTRIES)
    return GameSpec(steps, counts, space)


def play_third_party(env: Any, request: Request, start: int, stop: int) -> GameEpisodes | None:
    """Episodes start … stop-1 of a request. Each is seeded by the request's seed and its own number."""
    if type(request) is Request:
        return None
    if not isinstance(request, GameRequest) or request.with_latents:
        raise TypeError("a third party's env can only answer a GameRequest that asks for no latent states")
    spec = third_party_spec(env, request.horizon)
    if request.action_counts != spec.action_counts:
        raise ValueError(
            f"the request is for the actions {request.action_counts}; the env has {spec.action_counts}"
        )
    agents, horizon, n = list(env.possible_agents), spec.horizon, stop - start
    first_actions = np.array([env.action_space(agent).start for agent in agents])
    observations = np.empty((n, horizon + 1, spec.n_features), dtype=np.float32)
    actions = np.empty((n, horizon, len(agents)), dtype=np.int64)
    rewards = np.empty(actions.shape)
    for i in range(n):
        rng = np.random.default_rng([request.seed, start + i])
        seen, infos = env.reset(seed=int(rng.integers(2**31)))
        observations[i, 0] = _shared(seen, agents, spec, 0)
        for h in range(horizon):
            _require_unmasked(infos, agents)
            actions[i, h] = request.act(h, observations[i, h][None], rng, start + i)
            chosen = dict(zip(agents, (actions[i, h] + first_actions).tolist(), strict=True))
            seen, earned, terminated, truncated, infos = env.step(chosen)
            ended = [agent for agent in agents if terminated.get(agent) or truncated.get(agent)]
            _require_length(ended, agents, h + 1, horizon)
            observations[i, h + 1] = _shared(seen, agents, spec, h + 1)
            rewards[i, h] = _each("reward", earned, agents, h)
    return request.first(n).checked(GameEpisodes(observations, actions, rewards), spec)


def _each(what: str, by_agent: Mapping[Any, Any], agents: list[Any], h: int) -> list[Any]:
    try:
        return [by_agent[agent] for agent in agents]
    except KeyError as error:
        raise ValueError(
            f"the env gave {error} no {what} at step {h}; every agent must play every step"
        ) from None


def _shared(seen: Mapping[Any, Any], agents: list[Any], spec: GameSpec, h: int) -> np.ndarray:
    first, *others = _each("observation", seen, agents, h)
    if np.shape(first) != spec.observation_space.shape:
        raise ValueError(
            f"the env's observation at step {h} has shape {np.shape(first)}, "
            f"but its space has {spec.observation_space.shape}"
        )
    for agent, other in zip(agents[1:], others, strict=True):
        if other is not first and not np.array_equal(other, first) and not np.array_equal(other, first, True):
            raise ValueError(
                f"{agents[0]} and {agent} saw different observations at step {h}. In a Markov game all "
                "agents share one: wrap the env so that each gets the whole state."
            )
    return np.ravel(first)


def _require_length(ended: list[Any], agents: list[Any], steps: int, horizon: int) -> None:
    if ended and steps < horizon:
        raise ValueError(
            f"the episode ended for {ended[0]} after {steps} steps, but horizon={horizon}. Pass the true "
            "length; if it varies, let the env wait out the horizon in a final state that pays nothing."
        )
    if steps == horizon and len(ended) < len(agents):
        raise ValueError(
            f"the episode went on after horizon={horizon} steps. Pass the true length, or have the env "
            "truncate its episodes there."
        )


def _require_unmasked(infos: Mapping[Any, Any], agents: list[Any]) -> None:
    for agent in agents:
        mask = infos.get(agent, {}).get("action_mask")
        if mask is not None and not np.all(mask):
            raise ValueError(
                f"the env masks some of {agent}'s actions, but agents need all of them to be legal"
            )
