"""Roads and trips as users give them, checked and brought to arrays."""

import os
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import networkx as nx
import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats

# The usual coefficients of the Bureau of Public Roads' formula.
DEFAULT_B, DEFAULT_POWER = 0.15, 4.0

FilePath = str | os.PathLike[str]


class Trip(NamedTuple):
    """`vehicles` leave `origin` for `destination` at the time `departure`."""

    origin: Hashable
    destination: Hashable
    departure: float
    vehicles: float


class RoadNetwork:
    """One-way links, each with the travel time t₀(1 + b(v / capacity)^power) at v vehicles.

    Attributes:
        graph: A private copy of the user's, in which an undirected edge has become two links.
        links: Each link's (tail, head).
    """

    def __init__(self, graph: nx.Graph) -> None:
        if not isinstance(graph, nx.Graph):
            raise TypeError(f"network must be a NetworkX graph or a TNTP file, got a {type(graph).__name__}")
        self.graph = nx.MultiDiGraph(graph.to_directed())
        edges = list(self.graph.edges(data=True))
        if not edges:
            raise ValueError("the network has no links")
        self.links: list[tuple[Hashable, Hashable]] = [(tail, head) for tail, head, _ in edges]
        self._times, self._capacities, self._b, self._powers = np.array([_delay(*edge) for edge in edges]).T

    def travel_times(self, vehicles: Floats) -> Floats:
        return self._times * (1 + self._b * (vehicles / self._capacities) ** self._powers)

    def distances(self, destination: Hashable, lengths: Floats) -> dict[Hashable, float]:
        """The shortest way to `destination` from each node that has one, given each link's length."""
        backwards = nx.MultiDiGraph()
        backwards.add_node(destination)
        for link, (tail, head) in enumerate(self.links):
            if self.may_enter(head, destination):
                backwards.add_edge(head, tail, weight=lengths[link])
        return nx.single_source_dijkstra_path_length(backwards, destination)

    def may_enter(self, node: Hashable, destination: Hashable) -> bool:
        return node == destination or bool(self.graph.nodes[node].get("through", True))

    def trips(self, demand: Iterable[Sequence[object]]) -> list[Trip]:
        """The checked demand, less the trips that use no link."""
        trips = []
        for given in demand:
            if isinstance(given, str) or not isinstance(given, Sequence | np.ndarray) or len(given) != 4:
                raise ValueError(f"a trip must be (origin, destination, departure, vehicles), got {given!r}")
            origin, destination, departure, vehicles = given
            name = f"the trip from {origin!r} to {destination!r}"
            for node in (origin, destination):
                if node not in self.graph:
                    raise ValueError(f"{name} names the node {node!r}, which the network does not have")
            departure = checks.real_number(f"the departure of {name}", departure, 0)
            vehicles = checks.real_number(f"the vehicles of {name}", vehicles, 0)
            if vehicles and origin != destination:
                trips.append(Trip(origin, destination, departure, vehicles))
        if not trips:
            raise ValueError("the demand has no vehicles that travel")
        return trips


def _delay(tail: Hashable, head: Hashable, data: dict[str, object]) -> tuple[float, float, float, float]:
    """A link's free-flow time, capacity, b and power."""
    name = f"the link from {tail!r} to {head!r}"

    def number(key: str, default: float | None = None) -> float:
        if key not in data and default is None:
            raise ValueError(f"{name} needs the attribute {key!r}; it has {list(data)}")
        return checks.real_number(f"the {key} of {name}", data.get(key, default), 0)

    time, b, power = number("free_flow_time"), number("b", DEFAULT_B), number("power", DEFAULT_POWER)
    # Where b is 0 the load does not matter.
    return time, checks.positive(f"the capacity of {name}", number("capacity")) if b else np.inf, b, power
