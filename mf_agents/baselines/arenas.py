"""What differs between the kinds of env: the requests, a player's share of a reply, and the average."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from mf_agents.baselines.features import ObservationFeatures, StateFeatures
from mf_agents.baselines.networks import ActionNetwork, NetworkPolicy
from mf_agents.baselines.occupancy import UNSEEN, sampled_occupancy
from mf_agents.baselines.trajectories import Trajectories
from mf_agents.core.requests import GameEpisodes, GameRequest, ProbeEpisodes, ProbeRequest
from mf_agents.core.specs import GameSpec, MeanFieldSpec
from mf_agents.core.threads import one_thread
from mf_agents.planning.averaging import OccupancyAverage
from mf_envs.checks import Floats
from mf_envs.policies import Policy, ProductPolicy, TabularPolicy


class MeanFieldArena:
    """One player: the probe agent. Its policies are tables."""

    def __init__(self, spec: MeanFieldSpec) -> None:
        if spec.mode == "control":
            raise ValueError('of the baselines only "ppo" applies to mode="control"; this needs mode="probe"')
        self.spec, self.features = spec, StateFeatures.of(spec)
        self.action_spaces: list[spaces.Space] = [spaces.Discrete(spec.n_actions)]

    def policy(self, player: int, network: ActionNetwork, epsilon: float = 0) -> TabularPolicy:
        states = np.arange(self.spec.n_states)
        with one_thread():
            table = np.array([network.probabilities(h, states) for h in range(self.spec.horizon)])
        return TabularPolicy((1 - epsilon) * table + epsilon / self.spec.n_actions)

    def joint(self, seats: Sequence[TabularPolicy]) -> TabularPolicy:
        return seats[0]

    def request(
        self, resident: TabularPolicy, playing: dict[int, TabularPolicy], episodes: int
    ) -> ProbeRequest:
        return ProbeRequest(population=resident, policy=playing[0], episodes=episodes)

    def trajectories(self, reply: ProbeEpisodes, player: int) -> Trajectories:
        states = reply.states.reshape(-1, *reply.states.shape[2:])
        cells = self.spec.observer.cells(states).reshape(reply.states.shape[:2])
        return Trajectories(
            cells, np.ascontiguousarray(reply.actions), reply.rewards.astype(np.float64, order="C")
        )

    def uniform_average(self, player: int) -> OccupancyAverage:
        return OccupancyAverage(np.full(self.spec.policy_shape, UNSEEN / self.spec.n_actions))

    def response(self, network: ActionNetwork, trajectories: Trajectories) -> Floats:
        """A trained network in the form that the average takes in."""
        return sampled_occupancy(self.policy(0, network).table, trajectories)

    def average_policy(self, average: OccupancyAverage) -> TabularPolicy:
        return TabularPolicy(average.table())


class GameArena:
    """Any number of players, who share an observation."""

    def __init__(self, spec: GameSpec) -> None:
        self.spec, self.features = spec, ObservationFeatures.of(spec.horizon, spec.n_features)
        self.action_spaces: list[spaces.Space] = [spaces.Discrete(count) for count in spec.action_counts]

    def policy(self, player: int, network: ActionNetwork, epsilon: float = 0) -> NetworkPolicy:
        return self.uniform_average(player).mixed(network, 1 - epsilon)

    def joint(self, seats: Sequence[Policy]) -> ProductPolicy:
        return ProductPolicy(tuple(seats))

    def request(self, resident: Policy, playing: dict[int, Policy], episodes: int) -> GameRequest:
        seats = [playing.get(player) or resident.seat(player) for player in range(self.spec.n_players)]
        return GameRequest(policy=self.joint(seats), action_counts=self.spec.action_counts, episodes=episodes)

    def trajectories(self, reply: GameEpisodes, player: int) -> Trajectories:
        return Trajectories(
            np.ascontiguousarray(reply.observations, dtype=np.float32),
            np.ascontiguousarray(reply.actions[..., player]),
            reply.rewards[..., player].astype(np.float64, order="C"),
        )

    def uniform_average(self, player: int) -> NetworkPolicy:
        return NetworkPolicy(self.spec.action_counts[player])

    def response(self, network: ActionNetwork, trajectories: Trajectories) -> ActionNetwork:
        return network

    def average_policy(self, average: NetworkPolicy) -> NetworkPolicy:
        return average
