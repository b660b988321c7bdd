"""The one place where requests meet an env. A reply depends on the request's seed alone."""

from typing import Any

import numpy as np

from mf_agents.core.requests import (
    ControlEpisodes,
    ControlRequest,
    GameEpisodes,
    GameRequest,
    ProbeEpisodes,
    ProbeRequest,
    QueryCounts,
    QueryRequest,
    Request,
)
from mf_agents.core.specs import own_env
from mf_envs.mean_field.control import ControlVectorEnv
from mf_envs.mean_field.probe import require_generative


def answer(env: Any, request: Request) -> Any:
    """The reply to a request. The state and the generator of an `mf_envs` env are left alone."""
    return Sampler(env).answer(request, 0, request.episodes)


class Sampler:
    def __init__(self, env: Any) -> None:
        self._env = env
        self._inner = own_env(env)
        self._last: tuple[Request, Any] | None = None

    @property
    def model(self) -> Any:
        """The true model, or None for a third party's env."""
        return None if self._inner is None else self._inner.model

    def fingerprints(self) -> dict[str, str]:
        """What tells this env's model from others of its size."""
        digests = {} if self.model is None else {"model": self.model.fingerprint()}
        problem = getattr(self._inner, "problem", None)
        if problem is not None and problem.member is not None:
            digests["member"] = str(problem.member)
        return digests

    def answer(self, request: Request, start: int, stop: int) -> Any:
        """Episodes start … stop-1 of the reply, the same however the request is divided."""
        if self._inner is None:
            from mf_agents.core.third_party import play_third_party

            return play_third_party(self._env, request, start, stop)
        reply = self._last[1] if self._last and self._last[0] is request else self._draw(request)
        self._last = (request, reply) if stop < request.episodes else None
        return reply if stop - start == request.episodes else reply[start:stop]

    def _draw(self, request: Request) -> Any:
        rng = np.random.default_rng(request.seed)
        is_game = hasattr(self.model, "action_counts")
        match request:
            case GameRequest() if getattr(self._inner, "has_opponents", False):
                raise ValueError(
                    "agents play every seat, so they would ignore this env's opponents. Learn on an env "
                    "without them, or use mf_agents.train_best_response to learn against them."
                )
            case GameRequest() if is_game:
                return _play_game(self.model, request, rng)
            case ProbeRequest() if not is_game:
                return _probe(self.model, request, rng)
            case ControlRequest() if not is_game:
                return _control(self._inner, request, rng)
            case QueryRequest() if not is_game:
                return _query(self._inner, request, rng)
        if type(request) is Request:
            return None
        raise TypeError(f"a {type(self._inner).__name__} cannot answer a {type(request).__name__}")


def _play_game(game: Any, request: GameRequest, rng: np.random.Generator) -> GameEpisodes:
    from mf_envs.markov_games.rollouts import play

    observations, actions, rewards, latents = play(game, request.act, request.episodes, rng)
    return GameEpisodes(observations, actions, rewards, latents if request.with_latents else None)


def _probe(model: Any, request: ProbeRequest, rng: np.random.Generator) -> ProbeEpisodes:
    crowd, observer = model.crowd(request.population), model.observer("state")
    states, actions, rewards = [crowd.start(request.episodes, rng)], [], []
    for h in range(model.horizon):
        actions.append(request.policy.act(h, observer.cells(states[h]), rng))
        next_states, step_rewards = crowd.step(h, states[h], actions[h], rng)
        states.append(next_states)
        rewards.append(step_rewards)
    return ProbeEpisodes(*map(_by_episode, (states, actions, rewards)))


def _control(env: Any, request: ControlRequest, rng: np.random.Generator) -> ControlEpisodes:
    copies = ControlVectorEnv(env.problem, request.episodes)
    observations, actions, rewards = [copies.reset()[0]], [], []
    for h in range(copies.horizon):
        actions.append(request.policy.act(h, observations[h], rng))
        next_observations, step_rewards, *_ = copies.step(np.clip(actions[h], -1, 1))
        observations.append(next_observations)
        rewards.append(step_rewards)
    return ControlEpisodes(*map(_by_episode, (observations, actions, rewards)))


def _query(env: Any, request: QueryRequest, rng: np.random.Generator) -> QueryCounts:
    require_generative(env.mode)
    model, rows, where = env.model.discretize(), None, None
    chances = np.empty((len(request.samples), model.n_states))
    for i, (h, density) in enumerate(zip(request.steps.tolist(), request.densities, strict=True)):
        # Neighbouring points mostly share a step and a density, and so one call of the model.
        if rows is None or where != (h, density.tobytes()):
            rows, where = model.rows(h, density), (h, density.tobytes())
        row = np.ravel_multi_index((request.states[i], request.actions[i]), model.policy_shape[1:])
        chances[i] = rows.row(int(row), model.n_states)
    return QueryCounts(rng.multinomial(request.samples, chances / chances.sum(axis=1, keepdims=True)))


def _by_episode(steps: list[Any]) -> Any:
    return np.array(steps).swapaxes(0, 1)
