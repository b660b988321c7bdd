"""The states of the routing game, and how vehicles move between them.

A vehicle's state is its destination, its place and a slot. A place is a link, an origin, or "arrived".
In slot 0 it has just entered a link, and the link's load now fixes the n steps that it will spend there.
In slot k > 0 it has k - 1 steps left to wait. With none left, which in slot 0 means n = 1, its action
picks the next link. So the transition needs the density of states alone.
"""

import copy
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.routing.network import RoadNetwork, Trip

# A time this close below a whole number of steps differs from it by rounding alone.
WHOLE_STEP = 1e-9
REMEDY = "Use a longer time_step, fewer destinations, or max_link_steps."


class Queue(NamedTuple):
    """The states of those bound for one destination in one place. `node` is where they go on from."""

    destination: Hashable
    place: int
    node: Hashable
    slots: range


class Traffic:
    """The transition function, with the numbering of the states.

    Attributes:
        places: A name for each link, then for each origin, then for having arrived.
        coordinates: (S, 3) each state's destination, place and slot, as indices.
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

        self._queues: list[Queue] = []
        # For each destination and node, the places that its actions lead to.
        self._choices: dict[tuple[Hashable, Hashable], list[int]] = defaultdict(list)
        for destination in self.destinations:
            self._add_queues(
                destination, [trip for trip in trips if trip.destination == destination], horizon
            )
        sizes = [len(queue.slots) for queue in self._queues]
        self.n_states, self.n_actions = sum(sizes), max(map(len, self._choices.values()))
        checks.refuse_oversize("a policy of this game", horizon, self.n_states, self.n_actions, remedy=REMEDY)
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
        self._pattern, self._sources = self._connect()
        self.legal = (np.diff(self._pattern.indptr) > 0).reshape(self.n_states, self.n_actions)

    def __call__(self, h: int, mu: Floats) -> csr_array:
        steps = self._link_steps(self.loads(mu))
        # Each link's probability of taking n steps is shared between the two whole numbers nearest its time.
        durations = np.maximum(1 - np.abs(steps[:, None] - self._durations), 0)
        durations[0, 0] = 1  # no link takes 0 steps, so this entry serves the moves that are certain
        matrix = copy.copy(self._pattern)
        matrix.data = durations.take(self._sources)
        return matrix

    def loads(self, mu: Floats) -> Floats:
        """The vehicles on each link, at a density (S,)."""
        return self.vehicles * np.maximum(np.bincount(self._state_places, mu)[: self.n_links], 0)

    def state_names(self) -> list[str]:
        def name(queue: Queue, slot: int) -> str:
            stage = (
                "" if queue.place == len(self.places) - 1 else f", wait {slot - 1}" if slot else ", entered"
            )
            return f"{self.places[queue.place]}{stage}, to {queue.destination}"

        return [name(queue, slot) for queue in self._queues for slot in queue.slots]

    def turning_rule(self, shares: Floats) -> Floats:
        """(S, A): leave each node in proportion to its links' `shares`, or evenly if they have none."""
        weights, shares = self.legal.astype(np.float64), np.append(shares, np.zeros(len(self.places)))
        for destination, place, node, slots in self._queues:
            if (onward := shares[self._choices[destination, node]]).any():
                states = self._offsets[destination, place] + np.array(slots)
                weights[states[self.legal[states].sum(axis=1) > 1], : len(onward)] = onward
        return weights / weights.sum(axis=1, keepdims=True)

    def _steps(self, times: Floats) -> Floats:
        steps = times / self._time_step
        return steps if self._smooth else np.floor(steps + WHOLE_STEP)

    def _link_steps(self, loads: Floats) -> Floats:
        return np.minimum(np.maximum(self._steps(self._roads.travel_times(loads)), 1), self._longest)

    def _add_queues(self, destination: Hashable, trips: Sequence[Trip], horizon: int) -> None:
        """Links from which the destination cannot be reached get no states."""
        roads, arrived = self._roads, len(self.places) - 1
        distances = roads.distances(
            destination, np.maximum(self._steps(roads.travel_times(np.zeros(self.n_links))), 1)
        )
        for link, (tail, head) in enumerate(roads.links):
            if tail != destination and head in distances and roads.may_enter(head, destination):
                self._queues.append(Queue(destination, link, head, range(self._most[link])))
                self._choices[destination, tail].append(link)
        waits: dict[Hashable, int] = defaultdict(int)
        for origin, _, departure, _ in trips:
            if origin not in distances:
                raise ValueError(f"no route leads from {origin!r} to {destination!r}")
            wait = float(self._steps(np.array(departure)))
            if wait + distances[origin] >= horizon:
                raise ValueError(
                    f"even on empty roads, the trip from {origin!r} to {destination!r} arrives at step "
                    f"{wait + distances[origin]:.0f}. Raise horizon={horizon} or time_step={self._time_step}."
                )
            waits[origin] = max(waits[origin], int(np.ceil(wait)))
        for origin, wait in waits.items():
            self._queues.append(Queue(destination, self._origin_places[origin], origin, range(1, wait + 2)))
        self._queues.append(Queue(destination, arrived, destination, range(1)))
        self._choices[destination, destination] = [arrived]

    def _start(self, trips: Sequence[Trip]) -> Floats:
        initial = np.zeros(self.n_states)
        for origin, destination, departure, vehicles in trips:
            wait, late = divmod(float(self._steps(np.array(departure))), 1)
            state = self._offsets[destination, self._origin_places[origin]] + int(wait) + 1
            initial[state] += vehicles * (1 - late)
            initial[state + 1] += vehicles * late
        return initial / self.vehicles

    def _connect(self) -> tuple[csr_array, Ints]:
        """Every move that can happen, and where its probability lies in `__call__`'s table."""
        # Each part has its states, actions, next states and places in the table, or one number for all.
        parts: list[tuple[Ints | int, ...]] = []
        for destination, place, node, slots in self._queues:
            offset, row = self._offsets[destination, place], place * len(self._durations)
            onward = np.array([self._offsets[destination, to] for to in self._choices[destination, node]])
            actions, waiting = np.arange(len(onward)), offset + np.arange(2, slots.stop)
            if slots.stop > 1:
                parts += [(waiting, 0, waiting - 1, 0), (offset + 1, actions, onward, 0)]
            if place == len(self.places) - 1:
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
        return pattern, pattern.data - 1
