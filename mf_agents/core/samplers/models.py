"""Samplers of our own envs. They draw whole requests from the model, and leave the env's state alone."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mf_agents.core.messages.layouts import Array
from mf_agents.core.messages.replies import ControlEpisodes, GameEpisodes, ProbeEpisodes, QueryCounts, Reply
from mf_agents.core.messages.requests import (
    ControlRequest,
    GameRequest,
    ProbeRequest,
    QueryRequest,
    Request,
    draw_reals,
)
from mf_agents.core.messages.specs import MAX_REPLY_ENTRIES, GameSpec, MeanFieldSpec
from mf_agents.core.samplers.wrappers import Env, record_episodes
from mf_envs import checks, masks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.markov_games.envs.episodes import play
from mf_envs.markov_games.envs.seats import SeatMixin
from mf_envs.markov_games.game import MarkovGame
from mf_envs.mean_field.continuous.controls import RealActionPolicy
from mf_envs.mean_field.continuous.gaussian import GaussianModel
from mf_envs.mean_field.envs.control import ControlVectorEnv
from mf_envs.mean_field.envs.paths import CrowdPaths
from mf_envs.mean_field.envs.population import FinitePopulation
from mf_envs.mean_field.envs.probe import require_generative
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.protocols import MeanField
from mf_envs.mean_field.stationary.crowd import starting_from
from mf_envs.numerics import sampling
from mf_envs.storage import identity
from mf_envs.storage.fingerprints import fingerprint


class _ModelSampler(ABC):
    model: MeanField | MarkovGame

    def __init__(self, env: Env, inner: Env, horizon: int | None) -> None:
        self._env, self._inner, self.model = env, inner, inner.model
        if horizon not in (None, self._horizon):
            raise ValueError(f"horizon={horizon} was given, but this env's horizon is {self._horizon}")

    def answer(self, request: Request, start: int, stop: int) -> Reply:
        # A part is cut from the whole. That is drawn afresh, as the model's parameters may have changed.
        reply = self._draw(request, np.random.default_rng(request.seed))
        part = reply if stop - start == request.episodes else reply[start:stop]
        if isinstance(part, ProbeEpisodes | ControlEpisodes):
            record_episodes(self._env, part.rewards)
        elif isinstance(part, GameEpisodes):
            record_episodes(self._env, part.rewards[..., self._seat or 0])
        return part

    def identity(self) -> str:
        member = None if isinstance(self.model, MarkovGame) else self._inner.problem.member
        noise = 0 if isinstance(self.model, MarkovGame) else self._inner.problem.reward_noise
        return fingerprint(identity.digest(self.model), member, *([noise] if noise else []))

    @property
    def _seat(self) -> int | None:
        return self._inner.player if isinstance(self._inner, SeatMixin) else None

    @property
    @abstractmethod
    def _horizon(self) -> int: ...

    @abstractmethod
    def _draw(self, request: Request, rng: np.random.Generator) -> Reply: ...

    def _refusal(self, request: Request) -> TypeError:
        return TypeError(f"a {type(self._inner).__name__} cannot answer a {type(request).__name__}")


class GameSampler(_ModelSampler):
    model: MarkovGame

    @cached_property
    def spec(self) -> GameSpec:
        game = self.model
        declared = game.n_latent, game.zero_sum, game.reward_range, game.neighbourhoods
        return GameSpec(
            game.horizon,
            game.action_counts,
            game.observation_space,
            *declared,
            self._seat,
            discount=game.discount,
            masked=game.legal is not None,
        )

    @property
    def _horizon(self) -> int:
        return self.model.horizon

    def _draw(self, request: Request, rng: np.random.Generator) -> GameEpisodes:
        if not isinstance(request, GameRequest):
            raise self._refusal(request)
        if isinstance(self._inner, SeatMixin) and self._inner.has_opponents:
            raise ValueError(
                "agents play every seat, so they would ignore this env's opponents. Learn on an env "
                "without them, or use mf_agents.train_best_response to learn against them."
            )
        observations, actions, rewards, latents = play(self.model, request.act, request.episodes, rng)
        allowed = self.model.action_masks(latents[:, :-1])
        return GameEpisodes(
            observations, actions, rewards, latents if request.with_latents else None, allowed
        )


class MeanFieldSampler(_ModelSampler):
    """Probe agents in an infinite crowd, queries, and episodes of the control env."""

    model: MeanField

    @cached_property
    def spec(self) -> MeanFieldSpec:
        grid, inner = self._grid, self._inner
        controls = inner.mode == "control"
        return MeanFieldSpec(
            grid.horizon,
            grid.n_states,
            grid.n_actions,
            grid.initial,
            grid.reward,
            grid.coupling,
            inner.mode,
            self.model.observer("state") if controls else inner.observer,
            inner.problem.model_class,
            legal=legal_by_step(grid),
            discount=grid.discount,
            shocks=grid.shocks,
            shows_density=not controls and inner.observe_population,
            **self._grids,
        )

    @property
    def _grids(self) -> dict[str, Any]:
        """What a spec holds of a model with continuous states."""
        model = self.model
        if not isinstance(model, GaussianModel):
            return {}
        return {"grid": model.grid, "action_values": None if model.box is None else model.box.values}

    @property
    def _grid(self) -> MeanFieldModel:
        return self.model.discretize()

    @property
    def _horizon(self) -> int:
        return self._grid.timeline.episode_length

    def answer(self, request: Request, start: int, stop: int) -> Reply:
        if self._grid.timeline.stationary:
            remedy = "Its length grows as the discount nears 1: use a planner, or a lower discount."
            checks.refuse_oversize("one episode", self._horizon, limit=MAX_REPLY_ENTRIES, remedy=remedy)
        return super().answer(request, start, stop)

    def _draw(self, request: Request, rng: np.random.Generator) -> Reply:
        match request:
            case ProbeRequest():
                reply = self._probe(request, rng)
                return replace(reply, rewards=self._inner.problem.noisy(reply.rewards, rng))
            case ControlRequest():
                return self._control(request, rng)
            case QueryRequest():
                return self._query(request, rng)
        raise self._refusal(request)

    def _probe(self, request: ProbeRequest, rng: np.random.Generator) -> ProbeEpisodes:
        grid, observer = self._grid, self.model.observer("state")
        own_crowds = request.reads_crowd or request.initial is not None or request.per_crowd > 1
        if own_crowds or not grid.timeline.is_listed:
            return self._probe_along_paths(request, rng)
        real = request.plays_reals(self.spec)
        crowd, table = self.model.crowd(request.population), grid.table(None if real else request.policy)
        if request.start != "both":
            crowd = starting_from(crowd, request.start)
        allowed = crowd.allowed if isinstance(crowd, Crowd) else grid.legal
        if allowed is not None:
            table = masks.restricted(table, allowed)
        paths, branches = grid.timeline.draw_paths(request.episodes, rng), grid.timeline.n_shocks > 0
        states, rewards, shown = [crowd.start(request.episodes, rng)], [], []
        actions: list[Array] = []
        for h, path in enumerate(paths):
            nodes, cells = path if branches else h % len(table), observer.cells(states[h])
            if real:
                actions.append(
                    self._reals(request.policy, np.broadcast_to(nodes, len(cells)), states[h], rng)
                )
            else:
                actions.append(sampling.draw(_rules(table, nodes, cells), rng))
            if allowed is not None:
                shown.append(allowed[nodes, cells])
            next_states, step_rewards = crowd.step(nodes, states[h], actions[h], rng)
            states.append(next_states)
            rewards.append(step_rewards)
        densities = None
        if self._inner.mode != "control" and self._inner.observe_population:
            # Row 0 of the flow is the start, and row n + 1 follows node n.
            densities = crowd.flow[np.pad(paths.T + 1, ((0, 0), (1, 0)))]
        return ProbeEpisodes(
            _by_episode(states),
            _by_episode(actions),
            _by_episode(rewards),
            masks=_by_episode(shown) if shown else None,
            nodes=paths.T if branches else None,
            densities=densities,
        )

    def _reals(
        self, policy: RealActionPolicy, nodes: Ints, positions: Floats, rng: np.random.Generator
    ) -> Floats:
        """The actions (n, k) that are really played."""
        if not isinstance(self.model, GaussianModel) or self.model.box is None:
            raise TypeError("this policy chooses real actions, but the env's are Discrete")
        actions = draw_reals(policy, self._grid.timeline, nodes, positions, rng)
        return self.model.box.clipped("the policy's actions", actions, len(actions))

    def _probe_along_paths(self, request: ProbeRequest, rng: np.random.Generator) -> ProbeEpisodes:
        """Each crowd is computed along its own shocks and from its own start, which needs no tree."""
        grid, timeline = self._grid, self._grid.timeline
        if timeline.stationary:
            raise ValueError("a stationary game has one crowd, so it takes neither a MasterPolicy nor starts")
        if request.plays_reals(self.spec):
            raise ValueError(
                "with a large tree, starts or a MasterPolicy, a probe must play the grid's actions"
            )
        own = np.arange(request.episodes) // checks.whole_number("per_crowd", request.per_crowd)
        n_crowds, starts = math.ceil(request.episodes / request.per_crowd), None
        if request.initial is not None:
            shape = n_crowds, grid.n_states
            starts = checks.distributions("initial", request.initial[:n_crowds], shape)[own]
        paths, policy = timeline.draw_paths(n_crowds, rng)[:, own], grid.rules(request.policy)
        crowds = CrowdPaths(self.model, grid.rules(request.population), paths, starts)
        states, densities, actions, rewards, shown = [crowds.start(rng)], [crowds.densities], [], [], []
        for h in range(self._horizon):
            rules = crowds.probabilities(policy, states[h])
            shown.append(allowed := crowds.allowed(states[h]))
            actions.append(sampling.draw(rules if allowed is None else masks.restricted(rules, allowed), rng))
            next_states, step_rewards = crowds.step(states[h], actions[h], rng)
            states.append(next_states)
            rewards.append(step_rewards)
            densities.append(crowds.densities)
        return ProbeEpisodes(
            _by_episode(states),
            _by_episode(actions),
            _by_episode(rewards),
            masks=_masks_by_agent([None if step is None else step[None] for step in shown]),
            nodes=paths.T if timeline.n_shocks else None,
            densities=_by_episode(densities) if request.reads_crowd or self.spec.shows_density else None,
        )

    def _control(self, request: ControlRequest, rng: np.random.Generator) -> ControlEpisodes:
        copies = ControlVectorEnv(self._inner.problem, request.episodes)
        copies.np_random = rng
        observations, actions, rewards = [copies.reset()[0]], [], []
        for h in range(self._horizon):
            actions.append(request.policy.act(h, observations[h], rng))
            next_observations, step_rewards, *_ = copies.step(np.clip(actions[h], -1, 1))
            observations.append(next_observations)
            rewards.append(step_rewards)
        return ControlEpisodes(*map(_by_episode, (observations, actions, rewards)))

    def _query(self, request: QueryRequest, rng: np.random.Generator) -> QueryCounts:
        require_generative(self._inner.mode)
        model, rows, where = self._grid, None, None
        probabilities = np.empty((len(request.samples), model.n_states))
        for i, (h, density) in enumerate(zip(request.steps.tolist(), request.densities, strict=True)):
            # Neighbouring points mostly share a step and a density, and so one call of the model.
            if rows is None or where != (h, density.tobytes()):
                rows, where = model.rows(h, density), (h, density.tobytes())
            state, action = request.states[i], request.actions[i]
            row = np.ravel_multi_index((state, action), model.policy_shape[1:])
            if model.legal is not None and not model.legal[h, state, action]:
                raise ValueError(f"a query asks for action {action} in state {state}, where it is not legal")
            probabilities[i] = rows.row(int(row), model.n_states)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        return QueryCounts(rng.multinomial(request.samples, probabilities))


class PopulationSampler(MeanFieldSampler):
    """Games of N agents. Their crowd is finite, so the model's reward and class do not describe it."""

    @cached_property
    def spec(self) -> MeanFieldSpec:
        grid = self._grid
        return MeanFieldSpec(
            grid.horizon,
            grid.n_states,
            grid.n_actions,
            observer=self._inner.observer,
            legal=legal_by_step(grid),
            discount=grid.discount,
            shocks=grid.shocks,
            n_agents=len(self._inner.possible_agents),
            shows_density=True,
            **self._grids,
        )

    def _draw(self, request: Request, rng: np.random.Generator) -> ProbeEpisodes:
        if not isinstance(request, ProbeRequest):
            raise self._refusal(request)
        grid, n_agents = self._grid, len(self._inner.possible_agents)
        probes = request.probes(n_agents)
        games = FinitePopulation(self.model, n_agents, len(probes))
        if request.initial is not None:
            raise ValueError(
                "N agents start from the model's density: learn from many starts in the probe env"
            )
        real = request.plays_reals(self.spec)
        if real and not isinstance(request.population, RealActionPolicy):
            raise ValueError("among N agents, a probe with real actions needs a population with real actions")
        population, policy = (
            grid.rules(None if real else one) for one in (request.population, request.policy)
        )
        states, actions, rewards, shown, paths = [games.reset(rng)], [], [], [], []
        densities = [games.density()]
        for _ in range(self._horizon):
            paths.append(np.broadcast_to(np.reshape(games.nodes, (-1, 1)), probes.shape))
            shown.append(allowed := games.allowed())
            if real:
                seen = paths[-1].ravel(), games.states.reshape(probes.size, -1)
                others, own = (self._reals(one, *seen, rng) for one in (request.population, request.policy))
                actions.append(np.where(probes.reshape(-1, 1), own, others).reshape(*probes.shape, -1))
            else:
                both = np.stack([rules(games.nodes, densities[-1]) for rules in (population, policy)])
                rules = both[probes.astype(np.int64), np.arange(len(probes))[:, None], games.cells]
                rules = rules if allowed is None else masks.restricted(rules, allowed)
                actions.append(sampling.draw(rules.reshape(probes.size, -1), rng).reshape(probes.shape))
            next_states, step_rewards = games.step(actions[-1], rng)
            states.append(next_states)
            rewards.append(step_rewards)
            densities.append(games.density())
        return ProbeEpisodes(
            _by_agent(states),
            _by_agent(actions),
            self._inner.problem.noisy(_by_agent(rewards), rng),
            masks=_masks_by_agent(shown),
            nodes=_by_agent(paths) if grid.timeline.n_shocks else None,
            densities=for_each_agent(_by_episode(densities), n_agents),
            probes=probes.ravel(),
        )


def legal_by_step(model: MeanFieldModel) -> Mask | None:
    return None if model.legal is None else model.legal[model.timeline.first_nodes[:-1]]


def for_each_agent(by_game: Floats, n_agents: int) -> Floats:
    """Each game's array once for each of its agents. A game so large that it comes alone is not copied."""
    games, *shape = by_game.shape
    return np.broadcast_to(by_game[:, None], (games, n_agents, *shape)).reshape(-1, *shape)


def _rules(table: Floats, nodes: int | Ints, cells: Ints) -> Floats:
    return table[nodes].take(cells, axis=0) if isinstance(nodes, int) else table[nodes, cells]


def _by_episode(steps: list[Array]) -> Array:
    return np.array(steps).swapaxes(0, 1)


def _by_agent(steps: list[Array]) -> Array:
    """Arrays (games, N, …) for each step, as one (games * N, steps, …)."""
    return _by_episode([step.reshape(-1, *step.shape[2:]) for step in steps])


def _masks_by_agent(steps: list[Mask | None]) -> Mask | None:
    some = next((step for step in steps if step is not None), None)
    if some is None:
        return None
    return _by_agent([np.ones_like(some) if step is None else step for step in steps])
