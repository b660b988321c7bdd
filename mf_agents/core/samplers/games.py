"""Any PettingZoo parallel env as a Markov game, played through `reset` and `step` alone."""

import copy
import math
from bisect import bisect_right
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from gymnasium import spaces

from mf_agents.core.messages import acting
from mf_agents.core.messages.layouts import AnySpace, Array, Info, Observation, Player, View, mask_in
from mf_agents.core.messages.replies import GameEpisodes
from mf_agents.core.messages.requests import GameRequest, Request
from mf_agents.core.messages.specs import MAX_REPLY_ENTRIES, GameSpec
from mf_agents.core.samplers import stepping
from mf_agents.core.samplers.wrappers import Env
from mf_envs import checks
from mf_envs.checks import Mask
from mf_envs.policies import UniformPolicy

MAX_JOINT_ACTIONS = 2**20
# The random play that finds out what an env shows.
TRIAL_EPISODES, TRIAL_STEPS = 4, 50
# A policy is asked only once about an observation, until this many bytes of them are remembered.
REMEMBERED_BYTES = 2**20

ByAgent = Mapping[Hashable, Observation]


class PettingZooSampler:
    model = None

    def __init__(self, env: Env, horizon: int | None) -> None:
        self._env = env
        self._players = players = tuple(
            Player.of(agent, env.observation_space(agent), env.action_space(agent))
            for agent in env.possible_agents
        )
        steps, counts = stepping.checked_horizon(horizon), tuple(player.n_actions for player in players)
        remedy = "If its agents are many and alike, pass mean_field=True."
        joint = "a distribution over this env's joint actions"
        checks.refuse_oversize(joint, *counts, limit=MAX_JOINT_ACTIONS, remedy=remedy)
        self._refuse_long(steps, max(math.prod(player.box.shape) for player in players))
        trial = _RandomPlay(players)
        trial.play(stepping.stand_in(env), min(steps, TRIAL_STEPS))
        self.spec = trial.spec(steps)
        self._refuse_long(steps, max(self.spec.n_features, self.spec.n_private_features))
        self._dtype = np.float64 if trial.doubles else np.float32

    def identity(self) -> str:
        counts, n = self.spec.action_counts, stepping.identifying_episodes(self.spec.horizon)
        request = GameRequest(policy=UniformPolicy(counts), action_counts=counts, episodes=n, private=True)

        def play(twin: Env) -> GameEpisodes:
            reply = self._on(twin).answer(request, 0, n)
            if reply.acting is not None:
                # The stored digests leave out what a player is paid before its first action.
                reply.rewards[~reply.acting] = 0
            return reply

        return stepping.identity(self._env, play)

    def answer(self, request: Request, start: int, stop: int) -> GameEpisodes:
        spec = self.spec
        if not isinstance(request, GameRequest) or request.with_latents:
            raise TypeError(
                "a third party's env can only answer a GameRequest that asks for no latent states"
            )
        if request.action_counts != spec.action_counts:
            raise ValueError(
                f"the request is for the actions {request.action_counts}; the env has {spec.action_counts}"
            )
        private = request.private and spec.views is not None
        if not private and spec.shared is None:
            raise ValueError(f"{acting.NOTHING_SHARED} A request for its episodes needs private=True.")
        n, horizon, n_players = stop - start, spec.horizon, spec.n_players
        width = spec.n_private_features if private else spec.n_features
        reply = GameEpisodes(
            np.zeros((n, horizon + 1, width), self._dtype),
            np.zeros((n, horizon, n_players), np.int64),
            np.zeros((n, horizon, n_players)),
            masks=np.ones((n, horizon, sum(spec.action_counts)), bool),
            lengths=np.zeros(n, np.int64),
            acting=np.zeros((n, horizon, n_players), bool),
        )
        rules = _JointRules(request, (width,) if private else spec.observation_space.shape)
        seeds, uniforms = stepping.randomness(request.seed, start, stop, horizon * n_players)
        for i, seed in enumerate(seeds):
            draws = uniforms[i].reshape(horizon, n_players).tolist()
            self._play(reply, i, seed, rules, draws, start + i, private)
        return request.first(n).checked(reply, spec)

    def _on(self, env: Env) -> Self:
        sampler = copy.copy(self)
        sampler._env = env
        return sampler

    def _play(
        self,
        reply: GameEpisodes,
        i: int,
        seed: int,
        rules: "_JointRules",
        draws: list[list[float]],
        number: int,
        private: bool,
    ) -> None:
        """Play the request's episode `number` into row i of the reply."""
        assert reply.masks is not None and reply.lengths is not None and reply.acting is not None
        env, players, horizon = self._env, self._players, self.spec.horizon
        observations, masks, rewards = reply.observations[i], reply.masks[i], reply.rewards[i]
        seen, infos = env.reset(seed=seed)
        ended: set[Hashable] = set()
        playing = _playing(env, players, ended)
        for h in range(horizon):
            self._read_masks(seen, infos, playing, h, masks[h])
            self._observe(seen, masks[h] if private else None, h, observations[h])
            chosen = rules.draw(h, number, observations[h], masks[h], draws[h])
            reply.actions[i, h] = chosen
            actions = {players[k].name: players[k].action(chosen[k]) for k in playing}
            seen, earned, terminated, truncated, infos = env.step(actions)
            for k, player in enumerate(players):
                if k in playing:
                    rewards[h, k] = stepping.reward(_own("reward", earned, player, h))
                    reply.acting[i, h, k] = True
                elif player.name not in ended and earned.get(player.name) is not None:
                    # It may be paid as it joins, before its first action.
                    rewards[h, k] = stepping.reward(earned[player.name])
            ended.update(agent for agent in actions if terminated.get(agent) or truncated.get(agent))
            if not (playing := _playing(env, players, ended)):
                break
        else:
            raise stepping.went_on(horizon)
        if h + 1 < horizon and all(truncated.get(agent) and not terminated.get(agent) for agent in actions):
            raise stepping.truncated_early(h + 1, horizon)
        reply.lengths[i] = h + 1
        self._observe(seen, np.ones_like(masks[h]) if private else None, h + 1, observations[h + 1])
        observations[h + 2 :] = observations[h + 1]

    def _read_masks(
        self, seen: ByAgent, infos: Mapping[Hashable, Info], playing: list[int], h: int, out: Mask
    ) -> None:
        first = 0
        for k, player in enumerate(self._players):
            stop = first + player.n_actions
            if k not in playing:
                out[first + 1 : stop] = False
            else:
                mask = mask_in(_own("observation", seen, player, h), infos.get(player.name))
                if mask is not None:
                    out[first:stop] = player.allowed(mask, f"of {player.name} at step {h}")
            first = stop

    def _observe(self, seen: ByAgent, masks: Mask | None, h: int, out: Array) -> None:
        """Write the players' views and `masks` into `out`, or with no masks what they all are shown."""
        if masks is not None:
            acting.fill_views(self.spec, seen, masks, out)
        elif self.spec.shared == "state":
            out[:] = np.ravel(acting.state_features(self.spec.state_space, self._env.state()))
        elif present := [player for player in self._players if player.name in seen]:
            first, *others = present
            out[:] = features = first.features(seen[first.name])
            for other in others:
                own = seen[other.name]
                if own is not seen[first.name] and not _same(other.features(own), features):
                    raise ValueError(
                        f"{first.name} and {other.name} saw different observations at step {h}, though they "
                        "shared one in a trial. Wrap the env so that each gets the whole state."
                    )

    @staticmethod
    def _refuse_long(horizon: int, width: int) -> None:
        checks.refuse_oversize("one episode's observations", horizon + 1, width, limit=MAX_REPLY_ENTRIES)


class _JointRules:
    """Draws joint actions for one episode at a time. Where observations recur, the policy is asked once."""

    def __init__(self, request: GameRequest, shape: tuple[int, ...]) -> None:
        self._request, self._shape, self._uniform = request, shape, UniformPolicy(request.action_counts)
        self._known: dict[tuple[int, bytes, bytes], list[list[float]]] = {}

    def draw(self, h: int, number: int, observation: Array, masks: Mask, uniforms: list[float]) -> list[int]:
        request, counts = self._request, self._request.action_counts
        follows = request.uniform_from is None or h < request.uniform_from[number]
        follows = follows and not isinstance(request.policy, UniformPolicy)
        key = (h, observation.tobytes(), masks.tobytes()) if follows else (-1, b"", masks.tobytes())
        thresholds = self._known.get(key)
        if thresholds is None:
            if not np.isfinite(observation).all():
                raise ValueError(f"the env's observation at step {h} has NaN or infinity")
            policy, batch = request.policy if follows else self._uniform, observation.reshape(1, *self._shape)
            factors = acting.factors(policy, h, batch, counts, masks[None] if 0 in key[2] else None)
            thresholds = [stepping.thresholds(factor[0].tolist()) for factor in factors]
            if len(self._known) * (len(key[1]) + sum(map(len, thresholds))) < REMEMBERED_BYTES:
                self._known[key] = thresholds
        if len(thresholds) == len(counts):
            return list(map(bisect_right, thresholds, uniforms))
        joint, actions = bisect_right(thresholds[0], uniforms[0]), []
        for count in reversed(counts):
            joint, action = divmod(joint, count)
            actions.append(action)
        return actions[::-1]


@dataclass
class _RandomPlay:
    """A few random episodes, which no learner sees. Spaces alone do not say what an env shows."""

    players: tuple[Player, ...]
    alike: bool = True  # whether all players were shown the same
    doubles: bool = False  # whether float32 could blur an observation
    masked: set[Hashable] = field(default_factory=set)
    state_shape: tuple[int, ...] | None = None
    state_space: AnySpace | None = None

    def play(self, env: Env, steps: int) -> None:
        rng = np.random.default_rng(0)
        for seed in range(TRIAL_EPISODES):
            seen, infos = env.reset(seed=seed)
            if seed == 0:
                self._try_state(env)
            ended: set[Hashable] = set()
            self._compare(seen)
            for h in range(steps):
                playing = [self.players[k] for k in _playing(env, self.players, ended)]
                if not playing:
                    break
                actions = {player.name: self._any_action(player, seen, infos, h, rng) for player in playing}
                seen, _, terminated, truncated, infos = env.step(actions)
                ended.update(agent for agent in actions if terminated.get(agent) or truncated.get(agent))
                self._compare(seen)

    def spec(self, horizon: int) -> GameSpec:
        first = self.players[0]
        views = self._views()
        shared: Literal["observation", "state"] | None
        if self.alike and all(player.box.shape == first.box.shape for player in self.players):
            shared, space = "observation", first.box
        else:
            shared = None if self.state_shape is None else "state"
            shape = self.state_shape or ((views[-1].mask_columns or views[-1].columns)[1],)
            space = spaces.Box(-np.inf, np.inf, shape, np.float64 if self.doubles else np.float32)
        counts = tuple(player.n_actions for player in self.players)
        plain = shared == "observation" and not self.masked
        return GameSpec(
            horizon,
            counts,
            space,
            shared=shared,
            views=None if plain else views,
            state_space=self.state_space if shared == "state" else None,
            masked=bool(self.masked),
            players=self.players,
        )

    def _views(self) -> tuple[View, ...]:
        views, first = [], 0
        for player in self.players:
            stop = first + math.prod(player.box.shape)
            mask = (stop, stop + player.n_actions) if player.name in self.masked else None
            views.append(View((first, stop), player.box.shape, mask))
            first = mask[1] if mask else stop
        return tuple(views)

    def _try_state(self, env: Env) -> None:
        try:
            declared = getattr(env, "state_space", None)
            space = None if isinstance(declared, spaces.Box) else declared
            state = acting.state_features(space, env.state())
        except Exception:
            return  # Envs without one fail in many ways: PettingZoo's own rock-paper-scissors by a TypeError.
        if state.dtype.kind in "biuf" and state.size:
            self.state_shape, self.state_space = state.shape, space
            self.doubles |= state.dtype == np.float64

    def _compare(self, seen: ByAgent) -> None:
        features = [player.features(seen[player.name]) for player in self.players if player.name in seen]
        self.alike = self.alike and all(_same(other, features[0]) for other in features[1:])
        self.doubles |= any(own.dtype == np.float64 or np.abs(own).max() > 2**24 for own in features)

    def _any_action(
        self, player: Player, seen: ByAgent, infos: Mapping[Hashable, Info], h: int, rng: np.random.Generator
    ) -> int | Array:
        mask = mask_in(_own("observation", seen, player, h), infos.get(player.name))
        if mask is None:
            return player.action(int(rng.integers(player.n_actions)))
        self.masked.add(player.name)
        allowed = player.allowed(mask, f"of {player.name} at step {h}")
        return player.action(int(rng.choice(np.flatnonzero(allowed))))


def _playing(env: Env, players: tuple[Player, ...], ended: set[Hashable]) -> list[int]:
    present = getattr(env, "agents", env.possible_agents)
    return [k for k, player in enumerate(players) if player.name in present and player.name not in ended]


def _own(what: str, by_agent: ByAgent, player: Player, h: int) -> Observation:
    try:
        return by_agent[player.name]
    except KeyError:
        raise ValueError(f"the env gave {player.name} no {what} at step {h}, though it is playing") from None


def _same(one: Array, other: Array) -> bool:
    return one.tobytes() == other.tobytes() or np.array_equal(one, other)
