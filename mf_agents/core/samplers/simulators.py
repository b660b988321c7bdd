"""Mean-field games that are only simulated: a Gymnasium env with `set_population`, or N like agents.

These loops run once for each step of each agent, so they use Python's lists and remember what they
have checked. NumPy's cost for each call would be most of their time.
"""

import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from mf_agents.core.messages import known_masks
from mf_agents.core.messages.layouts import AnySpace, Array, Info, Observation, checked_mask, mask_in
from mf_agents.core.messages.replies import PlayedSteps, ProbeEpisodes
from mf_agents.core.messages.requests import AnyPolicy, ProbeRequest, Request
from mf_agents.core.messages.specs import MeanFieldSpec
from mf_agents.core.messages.states import StateLayout
from mf_agents.core.samplers import stepping, wrappers
from mf_agents.core.samplers.models import for_each_agent, legal_by_step
from mf_agents.core.samplers.wrappers import Env
from mf_envs import checks, masks
from mf_envs.checks import Floats, Mask
from mf_envs.numerics import simplex
from mf_envs.policies import TabularPolicy


class _Stepped(ABC):
    """What both samplers share: how the env is read, and how it is told from others."""

    model = None
    spec: MeanFieldSpec

    def _read(
        self,
        env: Env,
        spaces: tuple[AnySpace, AnySpace],
        spec_of: Callable[[StateLayout], MeanFieldSpec],
        paired: bool | None,
    ) -> None:
        """`paired` says whether two whole numbers are (step, state), if that is known."""
        self._env = env
        inner = getattr(env, "unwrapped", env)
        pair, factors = (StateLayout.of(*spaces, inner, one) for one in (True, False))

        def read_as(layout: StateLayout) -> None:
            self.spec, self._reader = spec_of(layout), _Reader(layout)

        if paired is None and pair != factors and wrappers.innermost(env) is None:
            # Only episodes tell which it is. If neither fits, the fault is reported when the env is played.
            with suppress(Exception):
                read_as(pair)
                self._sample(stepping.stand_in(env), 4)
                return
            with suppress(Exception):
                read_as(factors)
                if not _counts_steps(self._sample(stepping.stand_in(env), 8), factors):
                    return
        read_as(factors if paired is False else pair)

    @abstractmethod
    def answer(self, request: Request, start: int, stop: int) -> ProbeEpisodes: ...

    def identity(self) -> str:
        n = stepping.identifying_episodes(self.spec.horizon)
        return stepping.identity(self._env, lambda env: self._sample(env, n))

    def _sample(self, env: Env, episodes: int) -> ProbeEpisodes:
        """Some episodes of a copy of the env, which are always the same."""
        spec, game, twin = self.spec, self.spec.n_agents or 1, copy.copy(self)
        twin._env, n = env, math.ceil(episodes / game) * game
        if spec.why_no_table:
            population = policy = spec.uniform_policy()
        else:
            # Uniform play often keeps a symmetry that would hide a difference.
            uneven = spec.uniform() * np.random.default_rng(0).exponential(size=spec.policy_shape) ** 2
            population, policy = TabularPolicy(simplex.normalise(uneven)), TabularPolicy(spec.uniform())
        return twin.answer(ProbeRequest(population=population, policy=policy, episodes=n), 0, n)


def _counts_steps(reply: ProbeEpisodes, layout: StateLayout) -> bool:
    """Whether one of the state's factors rises at every step, as in a pair that is written wrongly."""
    assert reply.lengths is not None
    played = np.arange(reply.rewards.shape[1]) < reply.lengths[:, None]
    rises = np.diff(layout.points(reply.states), axis=1)[played]
    return bool((rises > 0).all(axis=0).any())


class SimulatorSampler(_Stepped):
    """One probe agent at a time, in the crowd that the simulator builds from the population's policy."""

    def __init__(
        self, env: Env, horizon: int | None, discount: float | None = None, paired: bool | None = None
    ) -> None:
        if not env.has_wrapper_attr("set_population"):
            raise TypeError(
                f"{type(env.unwrapped).__name__} has no method set_population(policy), which a mean-field "
                "simulator needs to be told what the crowd plays. A game of several players must be a "
                "PettingZoo env."
            )
        # A wrapper's masks narrow those in the info. The env's own method stands in where that has none.
        self._has_masker = any(wrappers.defines(layer, "action_masks") for layer in wrappers.layers(env))
        own_method = wrappers.innermost(env) is None and env.has_wrapper_attr("action_masks")
        self._has_mask_method = self._has_masker or own_method
        spec_of = partial(_spec, env, horizon, None, discount)
        self._read(env, (env.observation_space, env.action_space), spec_of, paired)

    def answer(self, request: Request, start: int, stop: int) -> ProbeEpisodes:
        request, env, horizon = _checked(request, self.spec), self._env, self.spec.horizon
        # A simulator may draw its crowd.
        env.unwrapped.np_random = np.random.default_rng([request.seed, 1])
        self._set_population(request.population)
        rules, episodes = _Rules(request.policy), []
        seeds, uniforms = stepping.randomness(request.seed, start, stop, horizon)
        # This is where MaskablePPO looks, so an env that was written for it has its masks nowhere else.
        mask_method = env.get_wrapper_attr("action_masks") if self._has_mask_method else None
        stationary = self.spec.stationary
        # Our stationary envs mix the two starts only when they are asked to.
        as_it_likes = request.start == "both" and not (stationary and wrappers.innermost(env))
        options = {} if as_it_likes else {"options": {"start": request.start}}
        for seed, draws in zip(seeds, uniforms, strict=True):
            episode = _Episode(self._reader, rules, draws.tolist())
            observation, info = _unpacked(env.reset(seed=seed, **options), 2, "reset")
            for h in range(horizon):
                mask = mask_in(observation, info)
                if callable(mask_method) and (mask is None or self._has_masker):
                    mask = self._narrowed(mask, mask_method(), h)
                outcome = env.step(episode.act(h, observation, mask, stationary))
                observation, reward, terminated, truncated, info = _unpacked(outcome, 5, "step")
                episode.rewards.append(stepping.reward(reward))
                if terminated or truncated:
                    break
            if not (terminated or truncated or stationary):
                raise stepping.went_on(horizon)
            episode.end(observation, terminated)
            episodes.append(episode)
        return request.first(stop - start).checked(self._reader.reply(episodes), self.spec)

    def _narrowed(self, shown: Observation | None, asked: Observation, h: int) -> Observation:
        """The actions that both masks allow."""
        if shown is None:
            return asked
        n_actions, where = self.spec.n_actions, f"at step {h}"
        return checked_mask(shown, n_actions, where) & checked_mask(asked, n_actions, where)

    def _set_population(self, policy: AnyPolicy) -> None:
        legal = self.spec.legal
        if isinstance(policy, TabularPolicy):
            policy = self.spec.readable(known_masks.restricted(policy, legal, self.spec))
        try:
            self._env.get_wrapper_attr("set_population")(policy)
        except (ValueError, AssertionError) as error:
            if legal is None and self._reader.layout.plain:
                error.add_note(
                    "If set_population refuses illegal actions, give the env the attribute `legal`: booleans "
                    "(S, A) or (H, S, A). A learner cannot know the mask of a state that it has not visited."
                )
            raise


class ManyAgentsSampler(_Stepped):
    """Whole games of a PettingZoo env whose agents are all alike. Each agent's part is one episode."""

    def __init__(self, env: Env, horizon: int | None, paired: bool | None = None) -> None:
        self._agents = list(env.possible_agents)
        first = self._agents[0]
        observations, actions = env.observation_space(first), env.action_space(first)
        for agent in self._agents:
            if env.observation_space(agent) != observations or env.action_space(agent) != actions:
                raise ValueError(
                    f"mean_field=True needs like agents, but {agent} has other spaces than {first}"
                )
        spec_of = partial(_spec, env, horizon, len(self._agents), None)
        self._read(env, (observations, actions), spec_of, paired)

    def answer(self, request: Request, start: int, stop: int) -> ProbeEpisodes:
        request = _checked(request, self.spec)
        n_agents, horizon = len(self._agents), self.spec.horizon
        first, last = start // n_agents, stop // n_agents
        probes = request.probes(n_agents)[first:last]
        rules = _Rules(request.population), _Rules(request.policy)
        seeds, uniforms = stepping.randomness(request.seed, first, last, n_agents * horizon)
        episodes: list[_Episode] = []
        for seed, draws, roles in zip(seeds, uniforms, probes.tolist(), strict=True):
            game = [
                _Episode(self._reader, rules[role], own)
                for role, own in zip(roles, draws.reshape(n_agents, horizon).tolist(), strict=True)
            ]
            self._play(seed, dict(zip(self._agents, game, strict=True)))
            episodes += game
        reply = self._reader.reply(episodes)
        densities = for_each_agent(_densities(reply, n_agents, self.spec), n_agents)
        reply = dataclasses.replace(reply, densities=densities, probes=probes.ravel())
        return request.first(stop - start).checked(reply, self.spec)

    def _play(self, seed: int, playing: dict[Hashable, "_Episode"]) -> None:
        seen, infos = _unpacked(self._env.reset(seed=seed), 2, "reset")
        for h in range(self.spec.horizon):
            _require_all("observation", seen, playing, h)
            actions = {
                agent: episode.act(h, seen[agent], mask_in(seen[agent], infos.get(agent)))
                for agent, episode in playing.items()
            }
            seen, earned, terminated, truncated, infos = _unpacked(self._env.step(actions), 5, "step")
            _require_all("reward", earned, playing, h)
            for agent in list(playing):
                playing[agent].rewards.append(stepping.reward(earned[agent]))
                if terminated.get(agent) or truncated.get(agent):
                    playing.pop(agent).end(seen.get(agent), terminated.get(agent))
            if not playing:
                return
        raise stepping.went_on(self.spec.horizon)


class _Reader:
    """Turns observations and masks into numbers. Each distinct mask is checked once."""

    def __init__(self, layout: StateLayout) -> None:
        self.layout = layout
        self.masks: list[list[bool]] = [[True] * layout.n_actions]
        self._shape = () if layout.first_step is None else (2,)
        self._mask_numbers: dict[bytes, int] = {}

    def place(self, observation: Observation) -> tuple[int | None, int | Floats]:
        """The step, if it is shown, and the state."""
        layout = self.layout
        own = np.asarray(observation if layout.key is None else observation[layout.key])
        if layout.states is None and own.shape == self._shape and own.dtype.kind in "iu":
            step, state = (None, own.item()) if layout.first_step is None else own.tolist()
            if 0 <= (state := state - layout.first_state) < layout.n_states:
                return step if step is None else step - layout.first_step, state
        # The slower way takes floats too, and explains what is wrong.
        steps, states = layout.decode(own)
        if len(states) != 1:
            raise ValueError(f"the observation {own!r:.100} does not have the shape of its space")
        state = states[0].copy() if layout.positions else states.item()
        return None if steps is None else steps.item(), state

    def mask_number(self, mask: Observation, h: int, state: int | Floats) -> int:
        number = self._mask_numbers.get(key := np.asarray(mask).tobytes())
        if number is None:
            allowed = checked_mask(mask, self.layout.n_actions, f"at step {h} in state {state}")
            self.masks.append(allowed.tolist())
            number = self._mask_numbers[key] = len(self.masks) - 1
        return number

    def reply(self, episodes: list["_Episode"]) -> ProbeEpisodes:
        shown = self.layout.shows_density
        return ProbeEpisodes(
            np.array([episode.states for episode in episodes]),
            np.array([episode.actions for episode in episodes]),
            np.array([episode.rewards for episode in episodes]),
            masks=np.array(self.masks)[np.array([episode.masks for episode in episodes])],
            densities=np.array([episode.densities for episode in episodes]) if shown else None,
            lengths=np.array([episode.length for episode in episodes]),
        )


class _Rules:
    """A policy and, if it is a table, its cumulative probabilities by step, state and mask."""

    def __init__(self, policy: AnyPolicy) -> None:
        self.policy, self.is_table = policy, isinstance(policy, TabularPolicy)
        self.known: dict[tuple[int, int, int], list[float]] = {}

    def add(self, key: tuple[int, int, int], allowed: list[bool]) -> list[float]:
        table = self.policy.table
        rule = table[key[0] % len(table), key[1]]  # A stationary game has one node.
        weights = [p * legal for p, legal in zip(rule.tolist(), allowed, strict=True)]
        self.known[key] = thresholds = stepping.thresholds(weights if any(weights) else allowed)
        return thresholds


class _Episode:
    """One agent's episode, as it is being played."""

    def __init__(self, reader: _Reader, rules: _Rules, uniforms: list[float]) -> None:
        self._reader, self._rules, self._uniforms = reader, rules, uniforms
        self.states: list[int | Floats] = []
        self.actions: list[int | Floats] = []
        self.rewards: list[float] = []
        self.masks: list[int] = []
        self.densities: list[Floats] = []
        self.length = 0

    def act(
        self, h: int, observation: Observation, mask: Observation | None, stationary: bool = False
    ) -> int | Array:
        """The next action, as the env takes it."""
        step, state = self._see(observation)
        if step is not None and step != h and (step or not stationary):
            raise ValueError(
                f"at step {h} the observation shows step {step}. A pair must be (step, state), and the "
                "step must count up from its space's start."
            )
        layout = self._reader.layout
        number = 0 if mask is None else self._reader.mask_number(mask, h, state)
        action = self._choose(h, state, number) if self._rules.is_table else self._ask(h, observation, number)
        if layout.actions is None:
            return action + layout.first_action
        return layout.encode(np.array([action]))[0]

    def end(self, observation: Observation | None, terminated: bool) -> None:
        """Take the last observation, and wait out the horizon in its state."""
        self.length, horizon = len(self.actions), len(self._uniforms)
        if self.length < horizon and not terminated:
            raise stepping.truncated_early(self.length, horizon)
        if observation is None:
            self._wait()
        else:
            self._see(observation)
        for h in range(self.length, horizon):
            if self._rules.is_table:
                self._choose(h, self.states[-1], 0)
            else:
                self.actions.append(self.actions[-1])
                self.masks.append(0)
            self.rewards.append(0.0)
            self._wait()

    def _see(self, observation: Observation) -> tuple[int | None, int | Floats]:
        place = self._reader.place(observation)
        self.states.append(place[1])
        if self._reader.layout.shows_density:
            self.densities.append(np.array(observation["population"], dtype=np.float64))
        return place

    def _choose(self, h: int, state: int | Floats, mask: int) -> int:
        cell = state if isinstance(state, int) else self._reader.layout.cells(np.array([state])).item()
        key = h, cell, mask
        thresholds = self._rules.known.get(key) or self._rules.add(key, self._reader.masks[mask])
        action = bisect_right(thresholds, self._uniforms[h])
        self.actions.append(action)
        self.masks.append(mask)
        return action

    def _ask(self, h: int, observation: Observation, mask: int) -> int | Floats:
        """The action of a policy that is no table, and so reads the observation itself."""
        layout, policy = self._reader.layout, self._rules.policy
        seen = np.array([observation if layout.key is None else observation[layout.key]])
        masks = [np.array([self._reader.masks[mask]])] if mask else []
        action = policy.act(h, seen, self._rng, *masks)[0]
        if layout.actions is None:
            action = checks.index("action", action - layout.first_action, layout.n_actions)
        elif not getattr(policy, "real", True):
            action = layout.actions.nearest_levels(np.reshape(action, (1, -1))).item()
        else:
            action = np.clip(
                checks.finite("an action", action, layout.actions.shape).ravel(), *layout.actions.bounds
            )
        self.actions.append(action)
        self.masks.append(mask)
        return action

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(int(self._uniforms[0] * 2**53))

    def _wait(self) -> None:
        self.states.append(self.states[-1])
        self.densities += self.densities[-1:]


def _spec(
    env: Env, horizon: int | None, n_agents: int | None, discount: float | None, layout: StateLayout
) -> MeanFieldSpec:
    if discount is None:
        horizon = stepping.checked_horizon(horizon)
    elif horizon is not None:
        raise ValueError("discount= makes a simulator's game stationary, so it cannot have a horizon too")
    if horizon is not None and layout.first_step is not None and horizon > layout.n_steps:
        raise ValueError(
            f"horizon={horizon}, but the observation (step, state) has room for only {layout.n_steps} steps"
        )
    pairs = layout.n_states, layout.n_actions
    inner = wrappers.innermost(env)
    if inner is not None and not layout.plain:
        raise ValueError(
            "to be played as a simulator, one of our envs must show the pair (step, state) and take "
            "Discrete actions. Pass it without its wrappers."
        )
    legal = _declared_legal(env, (horizon or 1, *pairs)) if inner is None else _model_legal(inner, discount)
    shows_density = layout.shows_density or n_agents is not None
    return MeanFieldSpec(
        horizon,
        *pairs,
        legal=legal,
        discount=1.0 if discount is None else discount,
        n_agents=n_agents,
        shows_density=shows_density,
        layout=layout,
    )


def _declared_legal(env: Env, sizes: tuple[int, int, int]) -> Mask | None:
    """A simulator's attribute `legal`, unless that is something other than a table of masks."""
    try:
        legal = masks.booleans("legal", getattr(getattr(env, "unwrapped", env), "legal", ()))
    except ValueError:
        return None
    return legal if legal.shape in (sizes, sizes[1:]) else None


def _model_legal(inner: Env, discount: float | None) -> Mask | None:
    """The legal actions of our own env, under a wrapper that makes it a simulator."""
    grid = inner.model.discretize()
    stationary = discount is not None
    if stationary != grid.timeline.stationary or (stationary and discount != grid.discount):
        raise ValueError("pass discount= if and only if this env's game is stationary, and then its own")
    if grid.shocks is not None or (grid.discount < 1 and not stationary):
        raise ValueError(
            "a simulator with a horizon has neither shocks nor a discount, so pass this env without "
            "its wrappers"
        )
    return legal_by_step(grid)


def _checked(request: Request, spec: MeanFieldSpec) -> ProbeRequest:
    if not isinstance(request, ProbeRequest):
        raise TypeError(f"a simulator can only answer a ProbeRequest, and not a {type(request).__name__}")
    if request.reads_crowd or request.initial is not None:
        raise ValueError("a simulator builds its own crowd, so it takes neither a MasterPolicy nor a start")
    tables = [one.table for one in (request.population, request.policy) if isinstance(one, TabularPolicy)]
    if tables:
        spec.require_table("a TabularPolicy")
    if len(tables) == 1 and spec.n_agents and spec.action_bounds is not None:
        raise ValueError("among N agents with real actions, both policies must be tables, or neither")
    for table in tables:
        if table.shape != spec.policy_shape:
            raise ValueError(f"a policy must have shape {spec.policy_shape}, got {table.shape}")
    return request


def _unpacked(outcome: Observation, size: int, method: str) -> Observation:
    if type(outcome) not in (tuple, list) or len(outcome) != size:
        wanted = "observation, info" if size == 2 else "observation, reward, terminated, truncated, info"
        raise ValueError(f"the env's {method} must return ({wanted}), got {outcome!r:.100}")
    return outcome


def _require_all(what: str, by_agent: Info, playing: dict[Hashable, _Episode], h: int) -> None:
    if not by_agent.keys() >= playing.keys():
        agent = next(agent for agent in playing if agent not in by_agent)
        raise ValueError(
            f"the env gave {agent} no {what} at step {h}. Each agent must play every step, from the first "
            "until it is terminated."
        )


def _densities(reply: ProbeEpisodes, n_agents: int, spec: MeanFieldSpec) -> Floats:
    """Each game's share (games, H + 1, S) of its agents in each state. Those who have left are in none."""
    assert reply.lengths is not None
    cells, n_states = PlayedSteps.of(spec, reply).cells, spec.n_states
    n, steps = cells.shape
    present = np.arange(steps) <= reply.lengths[:, None]
    rows = (np.arange(n) // n_agents * steps)[:, None] + np.arange(steps)
    counts = np.bincount((rows * n_states + cells)[present], minlength=n // n_agents * steps * n_states)
    return counts.reshape(-1, steps, n_states) / n_agents
