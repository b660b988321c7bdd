"""The states of the routing game, and how vehicles move between them.

A vehicle's state is its destination, its place and a slot. A place is a link, an origin, or "arrived".
In slot 0 it has just entered a link, and the link's load now fixes the n steps that it will spend there.
In slot k > 0 it has k - 1 steps left to wait. With none left, which in slot 0 means n = 1, its action
picks the next link that takes time, with any connectors that lead to it. So the transition needs the
density of states alone.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation.rows import Rows
from mf_envs.mean_field.routing.network import RoadNetwork, Trip
from mf_envs.numerics.sampling import Successors

# A time this close below a whole number of steps differs from it by rounding alone.
WHOLE_STEP = 1e-9
LOOP_LEAK = 1e-13
REMEDY = "Use a longer time_step, fewer destinations, or max_link_steps."


class Queue(NamedTuple):
    """The states of those bound for one destination in one place. `node` is where they go on from."""

    destination: Hashable
    place: int
    node: Hashable
    slots: range


class Stretch(NamedTuple):
    """How much longer the quickest routes become, as factors, because each link takes a whole step."""

    mean: float
    worst: float
    worst_trip: Trip


class Traffic:
    """The transition function, with the numbering of the states.

    Attributes:
        places: A name for each link, then for each origin, then for having arrived.
        coordinates: (S, 3) each state's destination, place and slot, as indices.
        tolls: (S, A) the toll of each way on, as a time. It is due if the vehicle leaves in this step.
        tolls_ahead: (S,) the least that is still to be paid on the way to the destination.
    """

    def __init__(
        self,
        roads: RoadNetwork,
        trips: Sequence[Trip],
        horizon: int,
        time_step: float,
        smooth: bool,
        max_link_steps: int,
    ) -> None:
        self._roads, self._time_step, self._smooth = roads, time_step, smooth
        # Who spends the whole horizon on a link never leaves it, so longer times are all alike.
        self._longest, self.n_links = min(max_link_steps, horizon), len(roads.links)
        self.vehicles = sum(trip.vehicles for trip in trips)
        self._fewest = np.floor(self._link_steps(np.zeros(self.n_links))).astype(np.int64)
        self._most = np.ceil(self._link_steps(np.full(self.n_links, self.vehicles))).astype(np.int64)
        self._durations = np.arange(self._most.max() + 1)
        self.destinations = list(dict.fromkeys(trip.destination for trip in trips))
        origins = list(dict.fromkeys(trip.origin for trip in trips))
        self._origin_places = {origin: self.n_links + i for i, origin in enumerate(origins)}
        self.places = [f"{tail}→{head}" for tail, head in roads.links]
        self.places += [*(f"at {origin}" for origin in origins), "arrived"]

        self._arrived = len(self.places) - 1

        self._trips: dict[Hashable, list[Trip]] = defaultdict(list)
        for trip in trips:
            self._trips[trip.destination].append(trip)
        self._queues: list[Queue] = []
        # For each destination and node, the places that its actions lead to, each with its toll.
        self._choices: dict[Hashable, dict[Hashable, dict[int, float]]] = {}
        self.n_states = self.n_actions = 0
        for destination in self.destinations:
            queues = self._queues_to(destination, horizon)
            self._queues += queues
            self.n_states += sum(len(queue.slots) for queue in queues)
            self.n_actions = max(self.n_actions, *map(len, self._choices[destination].values()))
            # A city's network is refused after a few destinations, and not after thousands.
            checks.refuse_oversize(
                "a part of this game's policy", horizon, self.n_states, self.n_actions, remedy=REMEDY
            )
        sizes = [len(queue.slots) for queue in self._queues]
        # Adding a slot to its queue's offset gives the state.
        self._offsets = {
            (queue.destination, queue.place): int(end) - queue.slots.stop
            for queue, end in zip(self._queues, np.cumsum(sizes), strict=True)
        }
        columns = [(self.destinations.index(queue.destination), queue.place) for queue in self._queues]
        slots = np.concatenate([queue.slots for queue in self._queues])
        self.coordinates = np.column_stack([np.repeat(columns, sizes, axis=0), slots])
        self._state_places = self.coordinates[:, 1].copy()
        self.initial = self._start(trips)
        self._starts, self._successors, self._sources = self._connect()
        self.legal = (np.diff(self._starts) > 0).reshape(self.n_states, self.n_actions)
        self.tolls, self.tolls_ahead = self._charge()

    def __call__(self, h: int, mu: Floats) -> Rows:
        steps = self._link_steps(self.loads(mu))
        # Each link's probability of taking n steps is shared between the two whole numbers nearest its time.
        durations = np.maximum(1 - np.abs(steps[:, None] - self._durations), 0)
        durations[0, 0] = 1  # no link takes 0 steps, so this entry serves the moves that are certain
        return Rows(self._starts, self._successors, durations.take(self._sources))

    def loads(self, mu: Floats) -> Floats:
        """The vehicles on each link, at a density (S,)."""
        return self.vehicles * np.maximum(np.bincount(self._state_places, mu)[: self.n_links], 0)

    def tolls_due(self, mu: Floats) -> Floats:
        """(S, A) each action's mean toll. Who has just entered a link leaves it only if it takes one step."""
        one_step = np.maximum(2 - self._link_steps(self.loads(mu)), 0)
        has_entered = self.coordinates[:, 2] == 0
        leaves = np.where(has_entered, one_step.take(self._state_places, mode="clip"), 1)
        return leaves[:, None] * self.tolls

    def stretch(self, loads: Floats) -> Stretch:
        """The effect of links that are shorter than a step, at these loads (links,)."""
        times = self._roads.travel_times(loads)
        padded = np.where(self._roads.takes_time, np.maximum(times, self._time_step), 0)
        trips = [trip for to_one in self._trips.values() for trip in to_one]
        if (padded == times).all():
            return Stretch(1, 1, trips[0])
        true, played = self._quickest(times), self._quickest(padded)
        factors = np.divide(played, true, out=np.ones(len(trips)), where=true > 0)
        vehicles = np.array([trip.vehicles for trip in trips])
        mean = vehicles @ played / (vehicles @ true) if true.any() else 1
        return Stretch(mean, factors.max(), trips[factors.argmax()])

    def state_names(self) -> list[str]:
        def name(queue: Queue, slot: int) -> str:
            stage = "" if queue.place == self._arrived else f", wait {slot - 1}" if slot else ", entered"
            return f"{self.places[queue.place]}{stage}, to {queue.destination}"

        return [name(queue, slot) for queue in self._queues for slot in queue.slots]

    def turning_rule(self, shares: Floats) -> Floats:
        """(S, A): leave each node in proportion to its links' `shares`, or evenly if they have none."""
        weights = self.legal.astype(np.float64)
        for destination, place, node, slots in self._queues:
            if (onward := self._split(destination, node, shares)).any():
                states = self._offsets[destination, place] + np.array(slots)
                weights[states[self.legal[states].sum(axis=1) > 1], : len(onward)] = onward
        return weights / weights.sum(axis=1, keepdims=True)

    def _split(self, destination: Hashable, node: Hashable, shares: Floats) -> Floats:
        """How many of a node's vehicles end up in each of its choices, turning by `shares` at every node."""
        roads, choices = self._roads, self._choices[destination]
        junctions = [each for each in roads.connected(node, destination) if each in choices]
        places = list(choices[node])
        if len(places) == 1:
            return np.ones(1)
        turns, exits = np.zeros((len(junctions), len(junctions))), np.zeros((len(junctions), len(places)))
        for i, junction in enumerate(junctions):
            if junction == destination:
                exits[i, places.index(self._arrived)] = 1
                continue
            links = roads.leaving(junction, destination, choices)
            weights = shares[links] if shares[links].any() else np.ones(len(links))
            for link, share in zip(links, weights / weights.sum(), strict=True):
                if roads.takes_time[link]:
                    exits[i, places.index(link)] += share
                else:
                    turns[i, junctions.index(roads.links[link][1])] += share
        # Connectors may form loops. The leak lets go of vehicles that the shares would keep in one.
        return np.linalg.solve(np.eye(len(junctions)) - (1 - LOOP_LEAK) * turns, exits)[junctions.index(node)]

    def _quickest(self, times: Floats) -> Floats:
        """The least time of each trip, given each link's."""
        quickest = []
        for destination, trips in self._trips.items():
            distances = self._roads.distances(destination, times)
            quickest += [distances[trip.origin] for trip in trips]
        return np.array(quickest)

    def _steps(self, times: Floats) -> Floats:
        steps = times / self._time_step
        return steps if self._smooth else np.floor(steps + WHOLE_STEP)

    def _link_steps(self, loads: Floats) -> Floats:
        return np.minimum(np.maximum(self._steps(self._roads.travel_times(loads)), 1), self._longest)

    def _choices_at(
        self, node: Hashable, destination: Hashable, reaching: Container[Hashable]
    ) -> dict[int, float]:
        """The places that a vehicle can go on to, each with its toll and that of the connectors before it."""
        roads = self._roads
        junctions = roads.connected(node, destination)
        if junctions.get(destination) == 0:
            return {self._arrived: 0.0}
        choices = {
            link: toll + roads.tolls[link]
            for junction, toll in junctions.items()
            for link in roads.leaving(junction, destination, reaching)
            if roads.takes_time[link]
        }
        if destination in junctions:
            choices[self._arrived] = junctions[destination]
        return dict(sorted(choices.items()))

    def _queues_to(self, destination: Hashable, horizon: int) -> list[Queue]:
        """Links from which the destination cannot be reached get no states."""
        roads = self._roads
        empty = self._steps(roads.travel_times(np.zeros(self.n_links)))
        distances = roads.distances(destination, np.maximum(empty, roads.takes_time))
        self._choices[destination] = choices = {
            node: self._choices_at(node, destination, distances) for node in distances
        }
        links = sorted({place for onward in choices.values() for place in onward} - {self._arrived})
        queues = [Queue(destination, link, roads.links[link][1], range(self._most[link])) for link in links]
        waits: dict[Hashable, int] = defaultdict(int)
        for origin, _, departure, _ in self._trips[destination]:
            if origin not in distances:
                raise ValueError(
                    f"no route leads from {origin!r} to {destination!r} without passing a closed link or a "
                    "node with through=False"
                )
            wait = float(self._steps(np.array(departure)))
            if wait + distances[origin] >= horizon:
                raise ValueError(
                    f"even on empty roads, the trip from {origin!r} to {destination!r} arrives at step "
                    f"{wait + distances[origin]:.0f}. Raise horizon={horizon} or time_step={self._time_step}."
                )
            waits[origin] = max(waits[origin], int(np.ceil(wait)))
        for origin, wait in waits.items():
            queues.append(Queue(destination, self._origin_places[origin], origin, range(1, wait + 2)))
        return [*queues, Queue(destination, self._arrived, destination, range(1))]

    def _charge(self) -> tuple[Floats, Floats]:
        tolls, ahead = np.zeros((self.n_states, self.n_actions)), np.zeros(self.n_states)
        if not self._roads.tolls.any():
            return tolls, ahead
        least = {each: self._roads.distances(each, self._roads.tolls) for each in self.destinations}
        for destination, place, node, slots in self._queues:
            states = self._offsets[destination, place] + np.array(slots)
            onward = list(self._choices[destination][node].values())
            tolls[states[np.array(slots) <= 1], : len(onward)] = onward
            ahead[states] = least[destination][node]
        return tolls, ahead

    def _start(self, trips: Sequence[Trip]) -> Floats:
        initial = np.zeros(self.n_states)
        for origin, destination, departure, vehicles in trips:
            wait, late = divmod(float(self._steps(np.array(departure))), 1)
            state = self._offsets[destination, self._origin_places[origin]] + int(wait) + 1
            initial[state] += vehicles * (1 - late)
            initial[state + 1] += vehicles * late
        return initial / self.vehicles

    def _connect(self) -> tuple[Ints, Successors, Ints]:
        """Every possible move, in compressed rows, and where its probability lies in `__call__`'s table."""
        # Each part has its states, actions, next states and places in the table, or one number for all.
        parts: list[tuple[Ints | int, ...]] = []
        for destination, place, node, slots in self._queues:
            offset, row = self._offsets[destination, place], place * len(self._durations)
            onward = np.array([self._offsets[destination, to] for to in self._choices[destination][node]])
            actions, waiting = np.arange(len(onward)), offset + np.arange(2, slots.stop)
            if slots.stop > 1:
                parts += [(waiting, 0, waiting - 1, 0), (offset + 1, actions, onward, 0)]
            if place == self._arrived:
                parts.append((offset, 0, offset, 0))
            elif place < self.n_links:
                if passes_at_once := self._fewest[place] == 1:
                    parts.append((offset, actions, onward, row + 1))
                longer = np.arange(max(2, self._fewest[place]), slots.stop + 1)
                parts.append(
                    (offset, actions[:, None] if passes_at_once else 0, offset + longer - 1, row + longer)
                )
        columns = zip(*(np.broadcast_arrays(*part) for part in parts), strict=True)
        states, actions, successors, sources = (np.concatenate(column, axis=None) for column in columns)
        shape = (self.n_states * self.n_actions, self.n_states)
        # Stored zeros might be dropped, so the places are stored plus one.
        pattern = csr_array((sources + 1, (states * self.n_actions + actions, successors)), shape)
        return pattern.indptr.astype(np.int64), pattern.indices.astype(np.int32), pattern.data - 1
