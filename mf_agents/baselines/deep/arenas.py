"""What differs between the kinds of env: the requests, a player's share of a reply, and the average."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from mf_agents.baselines.deep.features import CrowdFeatures, ObservationFeatures, PointFeatures, StateFeatures
from mf_agents.baselines.deep.policies import ControlNetworks, CrowdNetworks, SimulatorNetworks
from mf_agents.baselines.deep.settings import Recipe
from mf_agents.baselines.episodes import (
    Trajectories,
    first_masks,
    first_occupancy,
    path_of,
    played_steps,
    probe_trajectories,
    sampled_occupancy,
    whole_games,
)
from mf_agents.baselines.networks import ActionNetwork, NetworkPolicy, read_masks
from mf_agents.core.messages.requests import GameEpisodes, GameRequest, ProbeEpisodes, ProbeRequest
from mf_agents.core.messages.specs import MAX_REPLY_ENTRIES, GameSpec, MeanFieldSpec
from mf_agents.core.starts import draw_starts
from mf_agents.core.tools.process import one_thread
from mf_agents.planning.averaging import OccupancyAverage
from mf_envs import masks
from mf_envs.checks import Floats
from mf_envs.policies import Policy, ProductPolicy, TabularPolicy

SQUASHED = 1 - 1e-6  # float32 cannot tell actions that lie nearer to a bound


class _OneProbe:
    """What the arenas of mean-field games share."""

    spec: MeanFieldSpec
    on_policy: bool

    def request_size(self, episodes: int) -> int:
        # A game of a few agents has one probe, and centring its rewards takes two.
        few = self.on_policy and (self.spec.n_agents or 1) < 20
        return whole_games(self.spec, max(episodes, 2 * (self.spec.n_agents or 1) * few))

    def uniform_average(self, player: int) -> Any:
        return NetworkPolicy(self.spec.n_actions)

    def joint(self, seats: Sequence[Policy]) -> Policy:
        return seats[0]

    def request(self, resident: Policy, playing: dict[int, Policy], episodes: int) -> ProbeRequest:
        return ProbeRequest(population=resident, policy=playing[0], episodes=episodes, with_crowd=True)

    def own(self, episodes: Trajectories, reply: ProbeEpisodes) -> Trajectories:
        """Among N agents, an on-policy responder learns only from those who played its policy."""
        return episodes[reply.probes] if self.on_policy and reply.probes is not None else episodes


class MeanFieldArena(_OneProbe):
    """One player: the probe agent. Its policies are tables, on the actions that were last seen `allowed`."""

    def __init__(self, spec: MeanFieldSpec, on_policy: bool) -> None:
        self.spec, self.on_policy, self.allowed = spec, on_policy, first_masks(spec)
        self.features = [StateFeatures.of(spec)]
        self.action_spaces = [spaces.Discrete(spec.n_actions)]

    def policy(self, player: int, network: ActionNetwork, epsilon: float = 0) -> TabularPolicy:
        with one_thread():
            table = network.choice(network.state_scores(), self.allowed)
        uniform = self.allowed / self.allowed.sum(axis=-1, keepdims=True)
        return TabularPolicy((1 - epsilon) * table + epsilon * uniform)

    def trajectories(self, reply: ProbeEpisodes, player: int) -> Trajectories:
        return self.own(probe_trajectories(self.spec, reply, self.allowed), reply)

    def uniform_average(self, player: int) -> OccupancyAverage:
        return OccupancyAverage(first_occupancy(self.spec))

    def response(self, network: ActionNetwork, episodes: Trajectories) -> Floats:
        """A trained network in the form that the average takes in."""
        return sampled_occupancy(self.spec.timeline, self.policy(0, network).table, episodes)

    def average_policy(self, average: OccupancyAverage) -> TabularPolicy:
        return TabularPolicy(masks.restricted(average.occupancy, self.allowed))


class _Mixtures(ABC):
    """For players whose average is a mixture of all their responses' networks."""

    @abstractmethod
    def uniform_average(self, player: int) -> NetworkPolicy: ...

    @abstractmethod
    def playing(self, mixture: NetworkPolicy) -> Policy:
        """A mixture as a policy of this env."""

    def policy(self, player: int, network: ActionNetwork, epsilon: float = 0) -> Policy:
        return self.playing(self.uniform_average(player).mixed(network, 1 - epsilon))

    def response(self, network: ActionNetwork, episodes: Trajectories) -> ActionNetwork:
        return network

    def average_policy(self, average: NetworkPolicy) -> Policy:
        return self.playing(average)


class PointArena(_OneProbe, _Mixtures):
    """The probe reads its state's numbers as they are, and its actions are real if `real`."""

    allowed = None  # the masks come with the observations

    def __init__(self, spec: MeanFieldSpec, on_policy: bool, real: bool) -> None:
        self.spec, self.on_policy, self.bounds = spec, on_policy, spec.action_bounds if real else None
        self.features = [PointFeatures.of(spec)]
        box = None if self.bounds is None else spaces.Box(-1, 1, self.bounds.shape[1:])
        self.action_spaces = [box or spaces.Discrete(spec.n_actions)]

    def playing(self, mixture: NetworkPolicy) -> Policy:
        spec = self.spec
        if spec.layout is not None:
            return SimulatorNetworks(mixture, spec.layout, self.bounds is not None, spec.timeline.n_steps)
        assert spec.action_values is not None
        return ControlNetworks(mixture, spec.action_values, spec.timeline.n_shocks)

    def average_policy(self, average: NetworkPolicy) -> Policy:
        """With real actions the uniform start is left out, as its share would outweigh other errors."""
        if self.bounds is not None and average.networks:
            weights = np.array([0, *average.weights[1:]])
            average = replace(average, weights=tuple((weights / weights.sum()).tolist()))
        return self.playing(average)

    def joint(self, seats: Sequence[Any]) -> Policy:
        """What the crowd plays. The noise on a real action serves only to explore."""
        mixture = seats[0].mixture
        if self.bounds is not None:
            mixture = replace(mixture, networks=tuple(network.most_likely() for network in mixture.networks))
        return self.playing(mixture)

    def trajectories(self, reply: ProbeEpisodes, player: int) -> Trajectories:
        spec, actions, (n, horizon) = self.spec, reply.actions, reply.rewards.shape
        allowed = np.ones((n, horizon + 1, spec.n_actions if self.bounds is None else 0), dtype=bool)
        if self.bounds is not None:
            actions = 2 * (actions - self.bounds[0]) / np.ptp(self.bounds, axis=0) - 1
            # PPO's Gaussian is that before the squashing, which SAC does itself.
            if self.on_policy:
                actions = np.arctanh(actions.clip(-SQUASHED, SQUASHED))
            else:
                actions = actions.astype(np.float32)
        elif reply.masks is not None:
            allowed[:, :-1] = reply.masks
        points = reply.states if spec.layout is None else spec.layout.points(reply.states)
        if spec.shocks is not None:
            points = np.dstack([points, spec.timeline.shocks[path_of(reply.nodes, n, horizon, False)]])
        played = played_steps(reply.lengths, horizon)
        episodes = Trajectories.of(points, actions, reply.rewards, allowed, played, None, spec.stationary)
        return self.own(episodes, reply)


class CrowdArena(_OneProbe, _Mixtures):
    """The probe reads the density and the shock, so that its policies are `MasterPolicy`s."""

    def __init__(
        self, spec: MeanFieldSpec, on_policy: bool, recipe: Recipe, rng: np.random.Generator
    ) -> None:
        self.spec, self.on_policy, self.recipe, self.rng = spec, on_policy, recipe, rng
        self.by_step = MeanFieldArena(spec.without_shocks(), on_policy)
        self.allowed, self.action_spaces = self.by_step.allowed, self.by_step.action_spaces
        self.features = [CrowdFeatures.of(spec)]
        self.per_crowd = spec.n_agents or recipe.probes

    def request_size(self, episodes: int) -> int:
        most = min(
            self.spec.max_episodes, MAX_REPLY_ENTRIES // ((self.spec.horizon + 1) * self.spec.n_states)
        )
        crowds = min(math.ceil(super().request_size(episodes) / self.per_crowd), most // self.per_crowd)
        return max(1, crowds) * self.per_crowd

    def request(self, resident: Policy, playing: dict[int, Policy], episodes: int) -> ProbeRequest:
        request = replace(super().request(resident, playing, episodes), per_crowd=self.per_crowd)
        if self.recipe.starts is None:
            return request
        n_crowds = math.ceil(episodes / self.per_crowd)
        return replace(
            request, initial=draw_starts(self.recipe.starts, n_crowds, self.spec.n_states, self.rng)
        )

    def trajectories(self, reply: ProbeEpisodes, player: int) -> Trajectories:
        assert reply.densities is not None
        episodes = probe_trajectories(self.by_step.spec, replace(reply, nodes=None), self.allowed)
        shocks = self.spec.timeline.shocks[path_of(reply.nodes, len(reply.rewards), self.spec.horizon, False)]
        inputs = np.dstack([episodes.inputs, shocks, reply.densities]).astype(np.float32)
        # What all probes of a crowd earn alike is the luck of its start and shocks, which no action changes.
        crowds = np.arange(len(inputs)) // self.per_crowd
        sizes = np.bincount(crowds)[:, None]
        means = np.add.reduceat(episodes.rewards, np.arange(0, len(inputs), self.per_crowd)) / sizes
        rewards = episodes.rewards - means[crowds] + episodes.rewards.mean(axis=0)
        return self.own(replace(episodes, inputs=inputs, rewards=rewards), reply)

    def playing(self, mixture: NetworkPolicy) -> CrowdNetworks:
        return CrowdNetworks(mixture=mixture, features=self.features[0], allowed=self.allowed.copy())


class GameArena(_Mixtures):
    """Any number of players. Each sees its own observation if the game is played `private`ly."""

    allowed = None  # the masks come with the observations

    def __init__(self, spec: GameSpec, private: bool = True) -> None:
        self.spec, self.views = spec, spec.views if private else None
        shared = [spec.observation_space.shape] * spec.n_players
        shapes = shared if self.views is None else [view.shape for view in self.views]
        self.features = [ObservationFeatures.of(spec.horizon, shape) for shape in shapes]
        self.action_spaces = [spaces.Discrete(count) for count in spec.action_counts]

    def request_size(self, episodes: int) -> int:
        return episodes

    def playing(self, mixture: NetworkPolicy) -> NetworkPolicy:
        return mixture

    def joint(self, seats: Sequence[Policy]) -> ProductPolicy:
        return ProductPolicy(tuple(seats))

    def request(self, resident: Policy, playing: dict[int, Policy], episodes: int) -> GameRequest:
        seats = [playing.get(player) or resident.seat(player) for player in range(self.spec.n_players)]
        return self.joint_request(self.joint(seats), episodes)

    def joint_request(self, policy: Policy, episodes: int) -> GameRequest:
        counts, private = self.spec.action_counts, self.views is not None
        return GameRequest(policy=policy, action_counts=counts, episodes=episodes, private=private)

    def trajectories(self, reply: GameEpisodes, player: int) -> Trajectories:
        counts, observations = self.spec.action_counts, reply.observations
        allowed = np.ones((*observations.shape[:2], counts[player]), dtype=bool)
        if reply.masks is not None:
            allowed[:, :-1] = read_masks(reply.masks, (sum(counts[:player]), sum(counts[: player + 1])))
        if self.views is not None:
            observations = observations[..., slice(*self.views[player].columns)]
        played = played_steps(reply.lengths, self.spec.horizon)
        if reply.acting is not None:
            played = reply.acting[..., player] & (True if played is None else played)
        return Trajectories.of(
            observations, reply.actions[..., player], reply.rewards[..., player], allowed, played
        )

    def uniform_average(self, player: int) -> NetworkPolicy:
        uniform = NetworkPolicy(self.spec.action_counts[player])
        if self.views is None:
            return uniform
        view, width = self.views[player], self.spec.n_private_features
        return replace(uniform, columns=view.columns, mask_columns=view.mask_columns, width=width)
