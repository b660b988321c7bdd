"""One agent among infinitely many: the data collection and generative model of Huang, Yardim and He."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.bases import render_modes
from mf_envs.bases.vector import NOT_STARTED, LockstepVectorEnv, refuse_step
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field import rendering
from mf_envs.mean_field.envs.changes import Watch
from mf_envs.mean_field.envs.observers import Array, ShockObserver, observe
from mf_envs.mean_field.envs.paths import CrowdPaths
from mf_envs.mean_field.envs.problems import Problem
from mf_envs.mean_field.models.repeatability import UnrepeatableError
from mf_envs.mean_field.protocols import CrowdSampler, State, States, box_of
from mf_envs.mean_field.stationary.crowd import starting_from
from mf_envs.mean_field.stationary.settling import UnsettledError
from mf_envs.numerics import sampling
from mf_envs.policies import PolicyLike

Observation = Array | dict[str, Array]
Options = dict[str, Any]

# The crowd of a tree of shocks with more nodes than this is computed only along the paths that are drawn.
SMALL_TREE = 4096
# Once those have cost as much as the whole tree, that is computed after all, if it holds no more numbers.
KEPT_ENTRIES = 2**26
# A change that no variable shows is looked for once in so many episodes.
EPISODES_BETWEEN_CHECKS = 512


class Probe:
    """What the single and the batched env share: the crowd, the masks and the queries.

    An episode is played in `_crowd`, which is computed ahead for all nodes, unless it has `_drawn` crowds.
    """

    np_random: np.random.Generator
    _h: int
    _copies = 1

    def _set_up(
        self, problem: Problem, mode: str, observe_population: bool, observation: str, render_mode: str | None
    ) -> tuple[gymnasium.Space[Observation], gymnasium.Space[Any]]:
        self.problem, self.model, self.mode = problem, problem.model, mode
        self._grid, self._box = self.model.discretize(), box_of(self.model)
        self._timeline = self._grid.timeline
        self._length, self.truncates = self._timeline.episode_length, self._timeline.stationary
        # Checking a tree costs more, so it waits longer.
        self._check_period = EPISODES_BETWEEN_CHECKS * math.ceil(self._timeline.n_nodes / self._length)
        self._has_shocks = bool(self._timeline.n_shocks)
        self.observe_population = observe_population
        self.observer = self.model.observer(observation)
        self.render_mode = render_modes.checked_mode(render_mode)
        self._shows_masks, self._noise = False, problem.reward_noise
        self._watch, self._unchecked = Watch(), 0
        self._next_crowd: CrowdSampler | None = None
        self._drawn: CrowdPaths | None = None
        self._population = _Kept(None)
        self._origin: str | Floats | None = None
        # A stationary game is of use even if its uniform crowd never settles. Only playing in that is not.
        with suppress(UnsettledError):
            self.set_population(None)
        space: gymnasium.Space[Any] = self.observer.space
        if observe_population:
            density = spaces.Box(0, 1, (self._grid.n_states,), dtype=np.float32)
            space = spaces.Dict({"agent": space, "population": density})
        return space, self._box.space() if self._box else spaces.Discrete(self._grid.n_actions)

    def set_population(self, policy: PolicyLike) -> None:
        """Set what the crowd plays. An episode that has made a step ends with its old crowd."""
        timeline = self._timeline
        if not self._has_shocks or (timeline.is_listed and timeline.n_nodes <= SMALL_TREE):
            self._compute_crowd(policy)
        else:
            self._try_path(policy)
        self._population = _Kept(policy)
        if self._h == 0:
            self._enter(self._origin)

    def query(
        self, h: int, state: State, action: int, mu: ArrayLike, n: int = 1, shock: int | None = None
    ) -> States:
        """n next states from a state and action at any density, and under common noise at any shock."""
        require_generative(self.mode)
        checks.refuse_oversize("the answer to this query", checks.whole_number("n", n, 0))
        return self.model.query(h, state, action, mu, n, self.np_random, shock)

    def _compute_crowd(self, policy: PolicyLike) -> None:
        crowd = self.model.crowd(policy)
        self._next_crowd = _starting_from(crowd, "invariant") if self.truncates else crowd
        self._shows_masks |= crowd.allowed is not None
        if self.problem.holds_user_functions and self._watch.sees_change():
            self._watch = Watch(self.model)
        self._unchecked = 0

    def _try_path(self, policy: PolicyLike) -> None:
        """Take a policy for drawn crowds. One episode shows most of its faults, and of the masks, at once."""
        rules, rng = self._grid.rules(policy), np.random.default_rng(0)
        trial = CrowdPaths(self.model, rules, self._timeline.draw_paths(1, rng))
        states = trial.start(rng)
        for _ in range(self._length):
            self._shows_masks |= trial.has_masks
            states, _ = trial.step(states, np.zeros(1, dtype=np.int64), rng)
        self._next_crowd, self._rules, self._nodes_drawn = None, rules, 0

    def _begin(self, options: Options | None) -> None:
        start = None
        if options:
            checks.reset_options(options, "population", "start", "reset_mask")
            start = options.get("start")
            names_start = self.truncates and isinstance(start, str)
            if start is not None and not names_start:
                start = self._grid.starts(start, 1 if self.truncates else self._copies)
            if "population" in options:
                self.set_population(options["population"])
        if self._next_crowd is None:
            if self.truncates or self._repays_whole_tree():
                self._compute_crowd(self._population.policy)
        elif self.problem.holds_user_functions:
            self._unchecked += 1
            if self._watch.sees_change() or self._unchecked > self._check_period:
                self._require_fresh(self._next_crowd)
        if self._has_shocks or start is not None:
            self._paths = self._timeline.draw_paths(self._copies, self.np_random)
        self._enter(start)

    def _enter(self, start: str | Floats | None) -> None:
        """Choose the crowd of an episode that has made no step."""
        crowd, self._origin, self._drawn = self._next_crowd, start, None
        if crowd is None:
            assert not isinstance(start, str)
            self._drawn = CrowdPaths(self.model, self._rules, self._paths, start)
        elif start is None:
            self._crowd = crowd
        elif isinstance(start, str):
            self._crowd = _starting_from(crowd, start)
        elif self.truncates:
            other = self.model.starting_at(start.ravel()).crowd(self._population.policy)
            self._crowd = _starting_from(other, "initial")
            self._shows_masks |= other.allowed is not None
        else:
            rules = self._grid.rules(self._population.policy)
            self._drawn = CrowdPaths(self.model, rules, self._paths, start)

    def _repays_whole_tree(self) -> bool:
        grid, timeline = self._grid, self._timeline
        self._nodes_drawn += 0 if self._drawn is None else self._drawn.computed
        if not timeline.is_listed or self._nodes_drawn < timeline.n_nodes:
            return False
        transitions = 0 if grid.transitions.fixed else grid.transitions.most_entries
        return timeline.n_nodes * (grid.n_states * grid.n_actions + transitions) <= KEPT_ENTRIES

    def _require_fresh(self, crowd: CrowdSampler) -> None:
        try:
            self._grid.require_repeatable(crowd.on_grid)
        except UnrepeatableError as error:
            raise ValueError(
                "the model's functions no longer give what they gave when this env's crowd was set. After "
                "changing a parameter that they read, call env.unwrapped.set_population(policy) again, or "
                "make a new env. They must not be random."
            ) from error
        self._watch, self._unchecked = Watch(self.model), 0

    def _allowed(self, nodes: int | Ints, states: States) -> Mask:
        """The masks (n, A) of n agents. After the last step, that step's masks stand."""
        if self._h == NOT_STARTED:
            refuse_step(self._h)
        if self._drawn is not None:
            allowed = self._drawn.allowed(states)
        elif (allowed := self._crowd.allowed) is not None:
            cells = self.observer.cells(states)
            return allowed[nodes].take(cells, axis=0) if isinstance(nodes, int) else allowed[nodes, cells]
        return np.ones((len(states), self._grid.n_actions), dtype=bool) if allowed is None else allowed

    def _density(self, h: int, nodes: int | Ints) -> Floats:
        """The population's at these nodes of step h, or after them once the episode has ended."""
        if self._drawn is not None:
            return self._drawn.densities
        before = nodes if h == self._length else self._timeline.parents[nodes]
        return self._crowd.flow[before + 1]


class _Kept(checks.Immutable):
    """A user's policy, safe from later changes to its array, and from pickle's refusal of lambdas."""

    def __init__(self, policy: PolicyLike) -> None:
        self.policy = np.array(policy) if isinstance(policy, np.ndarray | list) else policy


def _starting_from(crowd: Any, start: str) -> CrowdSampler:
    on_grid = starting_from(crowd.on_grid, start)
    return on_grid if crowd is crowd.on_grid else replace(crowd, on_grid=on_grid)


def require_generative(mode: str) -> None:
    if mode != "generative":
        raise RuntimeError(f'queries need an env made with mode="generative"; this one has mode="{mode}"')


class ProbeEnv(Probe, gymnasium.Env[Observation, Any]):
    """One agent in a crowd that follows the policy of `set_population`, at first the uniform one."""

    metadata = render_modes.METADATA
    _np_random: np.random.Generator  # from the first reset on; it spares each step the property's call

    def __init__(
        self,
        problem: Problem,
        mode: str = "probe",
        observe_population: bool = False,
        observation: str = "state",
        render_mode: str | None = None,
    ) -> None:
        self._h, self._node = NOT_STARTED, 0
        self._state: State = 0
        self.observation_space, self.action_space = self._set_up(
            problem, mode, observe_population, observation, render_mode
        )
        self._path = [*range(self._timeline.n_steps), self._timeline.n_steps - 1]

    def reset(
        self, *, seed: int | None = None, options: Options | None = None
    ) -> tuple[Observation, Options]:
        if seed is not None:
            super().reset(seed=seed)
            sampling.separate(self.np_random)
        self._begin(options)
        if self._has_shocks:
            path = self._paths[:, 0].tolist()
            self._path = [*path, path[-1]]
        self._h, self._node = 0, self._path[0]
        if self._drawn is None:
            self._state = self._crowd.start_one(self.np_random)
        else:
            self._state = self._drawn.start(self.np_random)[0].tolist()
            self._shows_masks |= self._drawn.has_masks
        return self._observe(), self._info()

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, Options]:
        if not 0 <= self._h < self._length:
            refuse_step(self._h)
        if self._box:
            action = self._box.clipped_one("action", action)
        else:
            action = checks.index("action", action, self._grid.n_actions)
        rng = self._np_random
        if self._drawn is None:
            self._state, reward = self._crowd.step_one(self._node, self._state, action, rng)
        else:
            self._state, reward = self._drawn.step_one(self._state, action, rng)
            self._shows_masks |= self._drawn.has_masks
        if self._noise:
            reward += self._noise * rng.standard_normal()
        self._h = h = self._h + 1
        if not self.truncates:
            self._node = self._path[h]
        info = self._info() if self._shows_masks or self._has_shocks else {}
        if h < self._length:
            return self._observe(), reward, False, False, info
        return self._observe(), reward, not self.truncates, self.truncates, info

    def action_masks(self) -> Mask:
        """(A,) which actions are allowed now. sb3-contrib's MaskablePPO calls this."""
        return self._allowed(self._node, np.array([self._state]))[0]

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        density = self._grid.initial if self._h == NOT_STARTED else self._density(self._h, self._node)
        return rendering.density_image(self._grid, density.ravel())

    def _observe(self) -> Observation:
        if isinstance(self.observer, ShockObserver):
            agent = self.observer.encode_one(self._h, self._state, self._node)
        else:
            agent = self.observer.encode_one(0 if self.truncates else self._h, self._state)
        if not self.observe_population:
            return agent
        return {"agent": agent, "population": self._density(self._h, self._node).ravel().astype(np.float32)}

    def _info(self) -> Options:
        info: Options = {}
        if self._shows_masks:
            allowed, state = None if self._drawn else self._crowd.allowed, self._state
            # A discrete state's mask is a row of a table, which spares the arrays of a batch.
            mask = (
                allowed[self._node, state]
                if allowed is not None and type(state) is int
                else self.action_masks()
            )
            info["action_mask"] = mask.astype(np.int8)
        if self._has_shocks:
            info["shock"], info["node"] = self._timeline.shocks.item(self._node), self._node
        return info


class ProbeVectorEnv(Probe, LockstepVectorEnv):
    """Many independent probe agents in one crowd. Each has its own draw of any common noise."""

    def __init__(
        self,
        problem: Problem,
        num_envs: int,
        mode: str = "probe",
        observe_population: bool = False,
        observation: str = "state",
        render_mode: str | None = None,
    ) -> None:
        self._h, self._copies = NOT_STARTED, num_envs
        single_spaces = self._set_up(problem, mode, observe_population, observation, render_mode)
        super().__init__(num_envs, self._length, *single_spaces)
        self._nodes: int | Ints = 0
        self._states: States = np.zeros(num_envs, dtype=np.int64)

    def action_masks(self) -> Mask:
        """(num_envs, A) which actions are allowed now."""
        return self._allowed(self._nodes, self._states)

    def _frames(self) -> tuple[render_modes.Frame, ...]:
        densities = np.atleast_2d(self._density(self._h, self._nodes))
        frames = tuple(rendering.density_image(self._grid, density) for density in densities)
        return frames * (self.num_envs // len(frames))

    def _start(self, options: Options) -> Observation:
        self._begin(options)
        if self._drawn is None:
            self._states = self._crowd.start(self.num_envs, self.np_random)
        else:
            self._states = self._drawn.start(self.np_random)
        return self._arrive(0)

    def _advance(self, h: int, actions: Any) -> tuple[Observation, Floats]:
        if self._box:
            actions = self._box.clipped("actions", actions, self.num_envs)
        else:
            actions = checks.indices("action", actions, self._grid.n_actions)
        rng = self.np_random
        if self._drawn is None:
            self._states, rewards = self._crowd.step(self._nodes, self._states, actions, rng)
        else:
            self._states, rewards = self._drawn.step(self._states, actions, rng)
        return self._arrive(h + 1), self.problem.noisy(rewards, rng) if self._noise else rewards

    def _arrive(self, h: int) -> Observation:
        step = min(h, self._timeline.n_steps - 1)
        self._nodes = self._paths[step] if self._has_shocks else step
        agents = observe(self.observer, self._timeline, h, self._states, self._nodes)
        if not self.observe_population:
            return agents
        populations = np.broadcast_to(self._density(h, self._nodes), (self.num_envs, self._grid.n_states))
        return {"agent": agents, "population": populations.astype(np.float32, order="C")}

    def _infos(self) -> dict[str, np.ndarray]:
        infos: dict[str, np.ndarray] = {}
        if self._drawn is not None:
            self._shows_masks |= self._drawn.has_masks
        if self._shows_masks:
            infos["action_mask"] = self.action_masks().astype(np.int8)
        if self._has_shocks:
            infos["shock"], infos["node"] = self._timeline.shocks[self._nodes], np.array(self._nodes)
        return infos
