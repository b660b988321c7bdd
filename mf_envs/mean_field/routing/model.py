"""The routing game as a mean-field model."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import networkx as nx
import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.evaluation.crowd import Caveat, Crowd
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.routing import plots, tntp
from mf_envs.mean_field.routing.network import FilePath, RoadNetwork
from mf_envs.mean_field.routing.traffic import Stretch, Traffic
from mf_envs.policies import PolicyLike, TabularPolicy

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

# A solver's last digits leave up to this share of the vehicles on routes that never arrive.
NEGLIGIBLE_SHARE = 1e-4
# The factors by which links shorter than a step may lengthen trips before a result says so, and at all.
REPORTED_STRETCH, REFUSED_STRETCH = 1.1, 1.5


class RoutingModel(MeanFieldModel):
    """Vehicles that pick their way through a road network, each to arrive as early as it can.

    A vehicle that enters a link with v vehicles on it, itself included, spends the time
    t₀(1 + b(v / capacity)^power) there, and at least one step unless t₀ is 0. Its return is minus its
    arrival time and its tolls. One that has not arrived by the horizon counts as arriving at step
    `horizon + 1`.

    Args:
        network: A NetworkX graph, or the path of a TNTP network file. Each edge has the attributes
            `free_flow_time` (t₀) and `capacity`, and may have `b` (0.15), `power` (4) and `toll` (0).
            An infinite t₀ closes it. A node with `through=False` is only an origin or a destination.
            Plots use the nodes' `pos`, if given.
        demand: (origin, destination, departure time, vehicles) for each trip, or the path of a TNTP
            trips file.
        horizon: The number of steps.
        time_step: The length of a step, in the unit of the free-flow times.
        rounding: How a time becomes whole steps. "smooth" rounds at random, keeping the mean. "floor"
            rounds down, as OpenSpiel does, which makes the game discontinuous.
        max_link_steps: Cuts longer travel times short, which changes the game but saves states.
        value_of_time: The money that one unit of time is worth. A toll counts as toll / value_of_time.
            A network with tolls needs it; `inf` ignores them.

    Attributes:
        links: Each link's (tail, head).
        destinations: The node that each of the model's `types` is bound for.
        vehicles: How many there are in all.

    Example:
        >>> roads = nx.DiGraph([("A", "B", {"free_flow_time": 2, "capacity": 10})])
        >>> model = RoutingModel(roads, [("A", "B", 0, 10)], horizon=10, time_step=0.5)
        >>> round(-mf_envs.value(model, None), 6)
        2.3
    """

    def __init__(
        self,
        network: "nx.Graph | FilePath",
        demand: "Iterable[Sequence[object]] | FilePath",
        horizon: int,
        time_step: float,
        rounding: str = "smooth",
        max_link_steps: int | None = None,
        value_of_time: float | None = None,
    ) -> None:
        horizon = checks.whole_number("horizon", horizon)
        self.time_step = checks.positive("time_step", time_step)
        smooth = checks.one_of("rounding", rounding, ("smooth", "floor")) == "smooth"
        longest = horizon if max_link_steps is None else checks.whole_number("max_link_steps", max_link_steps)
        roads = RoadNetwork(
            tntp.read_tntp_network(network) if isinstance(network, str | os.PathLike) else network,
            value_of_time,
        )
        trips = roads.trips(tntp.read_tntp_trips(demand) if isinstance(demand, str | os.PathLike) else demand)
        self._graph = roads.graph
        self._traffic = traffic = Traffic(roads, trips, horizon, self.time_step, smooth, longest)
        # Congestion only lengthens links, so one that is too short with every vehicle on it always is.
        stretch = traffic.stretch(np.full(len(roads.links), traffic.vehicles))
        if stretch.mean >= REFUSED_STRETCH:
            raise ValueError(self._too_coarse(stretch))
        self.links, self.destinations = tuple(roads.links), tuple(traffic.destinations)
        self.vehicles = traffic.vehicles
        self._arrived = arrived = traffic.coordinates[:, 1] == len(traffic.places) - 1
        waiting = np.outer(np.where(arrived, 0, self.time_step), np.ones(traffic.n_actions))
        super().__init__(
            horizon,
            traffic.initial,
            traffic.n_actions,
            traffic,
            (lambda h, mu: -waiting - traffic.tolls_due(mu)) if traffic.tolls.any() else -waiting,
            legal=traffic.legal,
            # The step in which a vehicle leaves the network is refunded, and one is added if it never does.
            terminal_reward=np.where(arrived, self.time_step, -self.time_step - traffic.tolls_ahead),
            state_names=traffic.state_names(),
            coordinates=traffic.coordinates,
            types=traffic.coordinates[:, 0],
        )

    def link_loads(self, policy: PolicyLike) -> Floats:
        """(H, links): the vehicles on each of `links` during each step, when all follow `policy`."""
        return self._loads(self.crowd(policy))

    def arrived(self, policy: PolicyLike) -> float:
        """The share of the vehicles that arrive within the horizon, when all follow `policy`."""
        return float(self.crowd(policy).flow[-1, self._arrived].sum())

    def caveats(self, crowd: Crowd) -> list[Caveat]:
        """Whether the horizon or the time step, and not the roads, decide this crowd's travel times."""
        caveats = super().caveats(crowd)
        flow = crowd.flow
        if crowd.temperature and (lost := flow[-1, ~self._arrived].sum()) > NEGLIGIBLE_SHARE:
            text = f"At this temperature {100 * lost:.3g}% of the vehicles are still under way at the end."
            caveats.append(Caveat(text, blocks_convergence=False))
            # The horizon is to blame only if the quickest routes outlast it too.
            flow = crowd.deviator_flow(replace(crowd, temperature=0.0).best_response())
        if (stranded := flow[-1, ~self._arrived].sum()) > NEGLIGIBLE_SHARE:
            text = (
                f"{100 * stranded:.3g}% of the vehicles do not arrive within horizon={self.horizon}, so "
                "their delays are cut short. Raise the horizon."
            )
            caveats.append(Caveat(text, blocks_convergence=True))
        loads = self._loads(crowd)
        # The mean load that a link's own users meet.
        met = np.divide((loads**2).sum(0), loads.sum(0), out=np.zeros(len(self.links)), where=loads.any(0))
        if (stretch := self._traffic.stretch(met)).worst > REPORTED_STRETCH:
            caveats.append(
                Caveat(self._too_coarse(stretch), blocks_convergence=stretch.mean > REPORTED_STRETCH)
            )
        return caveats

    def turning_policy(self, shares: Mapping[tuple[Hashable, Hashable], float]) -> TabularPolicy:
        """The policy that leaves every node, at every step, in fixed proportions.

        Args:
            shares: A weight for each (tail, head). Links that are left out have none. Where no link
                towards a destination has any, its vehicles spread evenly.
        """
        links = set(self.links)
        for link, share in shares.items():
            if link not in links:
                raise ValueError(f"the network has no link {link!r}")
            checks.real_number(f"the share of {link!r}", share, 0)
        rule = self._traffic.turning_rule(np.array([shares.get(link, 0.0) for link in self.links]))
        return TabularPolicy(np.broadcast_to(rule, self.policy_shape))

    def draw(self, figure: "FigureBase", policy: PolicyLike) -> None:
        """Add to a Matplotlib figure a map of the links' peak loads, and the loads over time."""
        plots.draw_loads(figure, self._graph, self.links, self.link_loads(policy), self.time_step)

    def _loads(self, crowd: Crowd) -> Floats:
        return np.array([self._traffic.loads(density) for density in crowd.flow[1:]])

    def _too_coarse(self, stretch: Stretch) -> str:
        origin, destination, *_ = stretch.worst_trip
        return (
            f"Some links are shorter than time_step={self.time_step:g}, but each takes a whole step. That "
            f"makes the mean trip {stretch.mean:.3g} times as long, and the one from {origin!r} to "
            f"{destination!r} {stretch.worst:.3g} times. Shorten time_step, or give those links no time."
        )
