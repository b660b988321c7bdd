"""A finite model class, scored and fitted as one batch."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Immutable, Ints, Mask
from mf_envs.mean_field.classes.families import Family, Listed, Member, Parameters
from mf_envs.mean_field.classes.steps import Batch, CountedTransitions, Step
from mf_envs.mean_field.continuous.gaussian import GaussianModel
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.evaluation.crowd import present
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.policies import PolicyLike
from mf_envs.storage.fingerprints import fingerprint

MAX_MEMBERS = 2**17
# Members are taken in batches of about this many numbers, which stay in the processor's cache.
BATCH_ENTRIES = 2**18


def checked_size(n_members: int) -> int:
    if n_members > MAX_MEMBERS:
        raise ValueError(f"a class of {n_members:,} models is too large; the limit is {MAX_MEMBERS:,}")
    return n_members


class FiniteClass(Immutable):
    """A list of candidate models, among which `omle` and `bridge` look for the true one.

    It indexes and iterates like a list. Every score has one entry for each of its n members, and each
    member is scored at its own flow.

    Args:
        models: Each a `MeanFieldModel` or a `GaussianModel`. They must agree in their horizon, sizes,
            start, coupling, legal actions, discount and shocks. The learners need one reward for all, too.

    Example:
        >>> rows = [np.tile([1 - p, p], (2, 1, 1)) for p in (0.2, 0.8)]
        >>> models = FiniteClass(MeanFieldModel(2, [1, 0], 1, each, [[0], [1]]) for each in rows)
        >>> models.value(None)
        array([0.2, 0.8])
    """

    family: Family
    parameters: Parameters

    def __init__(self, models: Iterable[Member]) -> None:
        if isinstance(models, Sized):
            checked_size(len(models))
        members = list(islice(models, MAX_MEMBERS + 1))
        if not checked_size(len(members)):
            raise ValueError("a model class needs at least one model")
        self._hold(Listed(members), np.arange(len(members)))

    @classmethod
    def of(cls, family: Family, parameters: Parameters) -> "FiniteClass":
        """The members of a family that have these parameters, which are trusted."""
        members = cls.__new__(cls)
        members._hold(family, parameters)
        return members

    def __repr__(self) -> str:
        return f"FiniteClass({len(self):,} models)"

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, number: int) -> Member:
        return self.family.model(self.parameters[operator.index(number)])

    def __iter__(self) -> Iterator[Member]:
        return map(self.family.model, self.parameters)

    def describe(self) -> str:
        """A short name of the class, for messages and tables."""
        kind = "FiniteClass" if isinstance(self.family, Listed) else type(self.family).__name__
        return f"{kind}, {len(self):,} model{'s' * (len(self) != 1)}"

    def discrete(self, number: int) -> MeanFieldModel:
        """A member, or its grid model if its states are continuous."""
        return self[number].discretize()

    def take(self, members: Ints | Mask | list[int] | slice) -> "FiniteClass":
        """The class of the members that indices, a mask or a slice select."""
        return FiniteClass.of(self.family, self.parameters[members])

    def fingerprint(self) -> str:
        """The digest by which a checkpoint recognises the class."""
        return fingerprint(self.family, self.parameters)

    def flow(self, policy: PolicyLike) -> Floats:
        """The state densities (n, nodes, S) when everyone follows `policy`."""
        table, timeline = self.known.table(policy), self.known.timeline
        return self._batched(lambda part: present(timeline, part._forward(table)[0]).swapaxes(0, 1))

    def value(self, policy: PolicyLike) -> Floats:
        """The population's mean return (n,) when everyone follows `policy`."""
        table = self.known.table(policy)
        return self._batched(lambda part: part._value(table))

    def exploitability(self, policy: PolicyLike) -> Floats:
        """The gain (n,) of the best deviation from `policy`: Eq. 3 of Huang, Yardim and He."""
        table = self.known.table(policy)
        return self._batched(lambda part: part._exploitability(table))

    def transition(self, h: int, density: ArrayLike, shock: int | None = None) -> Floats:
        """All members' transitions (n, S, A, S) at one step, density and, under common noise, shock."""
        known = self.known
        shape = (len(self), known.n_states, known.n_actions, known.n_states)
        checks.refuse_oversize("the transitions of this class", *shape)
        mu = checks.distributions("mu", checks.finite("mu", density, known.density_shape).ravel())
        return (
            self.step(known.timeline.node(h, shock), mu.reshape(known.density_shape)).dense().reshape(shape)
        )

    def log_likelihood(
        self, population: PolicyLike, states: ArrayLike, actions: ArrayLike, nodes: ArrayLike | None = None
    ) -> Floats:
        """The log-likelihood (n,) of one agent's episodes among `population`, or -inf if they are impossible.

        The agent's own policy adds the same term for every member, and is left out.

        Args:
            population: The policy of all the other agents.
            states: (episodes, H + 1), or (episodes, H + 1, d) if they are continuous.
            actions: (episodes, H).
            nodes: Under common noise, the history (episodes, H) at each step, as its row in a policy's table.
        """
        known, observer, timeline = self.known, self[0].observer("state"), self.known.timeline
        taken = checks.indices("action", actions, known.n_actions)
        if taken.ndim != 2 or taken.shape[1] != known.horizon or not len(taken):
            raise ValueError(f"actions must have shape (episodes, {known.horizon}), got {taken.shape}")
        if nodes is None and timeline.widest > 1:
            raise ValueError("under common noise the episodes' nodes= must be given")
        path = checks.indices("node", timeline.nodes if nodes is None else nodes, timeline.n_nodes)
        shape = (len(taken), timeline.n_steps + 1, *observer.representatives.shape[1:])
        visited = checks.finite("states", states, shape)
        if len(shape) == 2:
            cells, positions = checks.indices("state", states, known.n_states), None
        else:
            cells, positions = (
                observer.cells(visited.reshape(-1, shape[2])).reshape(shape[:2]),
                visited[:, :-1].reshape(-1, shape[2]),
            )
        rows = (cells[:, :-1] * known.n_actions + taken).ravel()
        transitions = CountedTransitions.of(
            np.broadcast_to(path, taken.shape).ravel(),
            rows,
            cells[:, 1:].ravel(),
            np.ones_like(rows),
            positions,
        )
        return self.log_likelihood_of(Batch(transitions, known.table(population)))

    def log_likelihood_of(self, batch: Batch) -> Floats:
        """The log-likelihood (n,) of a trusted batch. An impossible transition gives -inf."""
        counts = batch.transitions.counts.astype(np.float64)
        with np.errstate(divide="ignore"):
            return self._batched(
                lambda part: np.einsum("nk,k->n", np.log(part._probabilities(batch)), counts), len(counts)
            )

    def probabilities(self, batch: Batch) -> Floats:
        """The probabilities (n, k) of a trusted batch's transitions.

        Each member is at its own flow under the batch's population, or else all are at its densities.
        """
        return self._batched(lambda part: part._probabilities(batch), len(batch.transitions.counts))

    def step(self, node: int, density: Floats) -> Step:
        """All members' transitions at one trusted density."""
        return self.family.step(self.parameters, node, np.repeat(density[None], len(self), axis=0))

    def densities(self, table: Floats) -> tuple[Floats, Floats]:
        """Under a trusted table: the densities (n, nodes, …) as the members' functions see them, and the
        state densities (n, leaves, S) after the last step."""
        flow, densities, _ = self._forward(table)
        return densities, self._final(flow)

    def rows_along(self, table: Floats) -> Floats:
        """Each member's transitions (n, nodes, S*A, S) at its own flow, under a trusted table."""
        return np.stack([step.dense() for step in self._forward(table)[2]], axis=1)

    def _hold(self, family: Family, parameters: Parameters) -> None:
        self.family, self.parameters, self.known = family, checks.read_only(parameters.view()), family.known

    def _batched(self, score: Callable[["FiniteClass"], Floats], extra_entries: int = 0) -> Floats:
        size = max(
            1, BATCH_ENTRIES // (self.known.timeline.n_nodes * self.family.step_entries + extra_entries)
        )
        if size >= len(self):
            return score(self)
        return np.concatenate([score(self.take(slice(i, i + size))) for i in range(0, len(self), size)])

    def _forward(self, table: Floats) -> tuple[Floats, Floats, list[Step]]:
        """Every member's `Crowd.flow` as (nodes + 1, n, S), the densities (n, nodes, …) and the steps."""
        known, n = self.known, len(self)
        flow = np.empty((len(table) + 1, n, known.n_states))
        flow[0] = known.initial
        steps, ones = [], np.ones((known.n_states, 1))
        for node, parent in enumerate(known.timeline.parents.tolist()):
            occupancies = flow[parent + 1, :, :, None] * table[node]
            steps.append(
                self.family.step(self.parameters, node, flow[parent + 1] if known.by_state else occupancies)
            )
            arrivals = steps[node].push(occupancies.reshape(n, -1))
            # Where rows are linear in the density, a rounding error in its sum doubles with each step.
            np.divide(arrivals, arrivals @ ones, out=flow[node + 1])
        return flow, known.coupled(present(known.timeline, flow).swapaxes(0, 1), table), steps

    def _final(self, flow: Floats) -> Floats:
        return flow[-len(self.known.timeline.leaves) :].swapaxes(0, 1)

    def _value(self, table: Floats) -> Floats:
        timeline, (flow, densities, _) = self.known.timeline, self._forward(table)
        rewards, terminal = self.family.rewards(self.parameters, densities, self._final(flow))
        masses = np.einsum("h,hns,hsa->nhsa", timeline.weights, present(timeline, flow), table)
        running = np.einsum("nhsa,nhsa->n", masses, np.where(masses > 0, rewards, 0))
        last = np.einsum("l,nls,nls->n", timeline.weights[timeline.leaves], self._final(flow), terminal)
        return running + timeline.discount * last

    def _exploitability(self, table: Floats) -> Floats:
        """A model's own backups, applied to the n*S states of all members side by side.

        A step may be factored, so it takes the means over next states itself. Each row of the backup
        then leads to one entry, its mean.
        """
        line, (flow, densities, steps) = self.known.timeline, self._forward(table)
        rewards, terminal = self.family.rewards(self.parameters, densities, self._final(flow))
        n, size, n_actions = len(self), flow[0].size, table.shape[2]
        own_means = np.arange(size * n_actions + 1), np.arange(size * n_actions, dtype=np.int32)
        rows, zeros = (*own_means, np.ones(size * n_actions)), np.zeros(size)
        values, ahead = np.empty((line.n_nodes, 3, size)), np.empty((2, size))
        rules, q = np.empty((2, size, n_actions))
        means = np.empty((2, size * n_actions))
        for node in reversed(range(line.n_nodes)):
            last = terminal[:, max(0, node - line.leaves[0])].flatten()
            first, stop = line.first_children[node : node + 2]
            kernels.look_ahead(values, first, stop, line.branching, last, line.discount, ahead, 0, size)
            means[:] = steps[node].expect(ahead[0].reshape(n, -1)).ravel()
            rules.reshape(n, -1)[:] = table[node].ravel()
            paid = rewards[:, node].flatten().reshape(size, -1)
            kernels.back_up(*rows, paid, zeros, rules, means, True, q, values[node], 0, size, (), (0,))
        masses = line.weights[:, None, None] * present(line, flow)
        return np.einsum("hns,hns->n", masses, np.where(masses > 0, values[:, 2].reshape(masses.shape), 0))

    def _probabilities(self, batch: Batch) -> Floats:
        seen = batch.transitions
        probabilities = np.empty((len(self), len(seen.counts)))
        if batch.population is None:
            assert batch.densities is not None
            for node, span in seen.by_node():
                step = self.step(node, batch.densities[node])
                probabilities[:, span] = step.probabilities(seen.rows[span], seen.next_states[span])
            return probabilities
        _, densities, steps = self._forward(batch.population)
        for node, span in seen.by_node():
            rows, next_states = seen.rows[span], seen.next_states[span]
            if seen.positions is None:
                probabilities[:, span] = steps[node].probabilities(rows, next_states)
                continue
            origins, actions = seen.positions[span], rows % self.known.n_actions
            h, shock = self.known.timeline.steps.item(node), self.known.timeline.shock_at(node)
            for i, model in enumerate(self):
                assert isinstance(model, GaussianModel)
                probabilities[i, span] = model.arrival_probabilities(
                    h, origins, actions, densities[i, node], next_states, *shock
                )
        return probabilities
