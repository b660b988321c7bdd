"""A finite model class, scored and fitted as one batch."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.fingerprints import fingerprint
from mf_envs.immutable import Immutable
from mf_envs.mean_field.classes.families import Family, Listed
from mf_envs.mean_field.classes.samples import Batch, CountedTransitions
from mf_envs.mean_field.classes.steps import Step

MAX_MEMBERS = 2**17
# Members are taken in batches of about this many numbers, which stay in the processor's cache.
BATCH_ENTRIES = 2**18


def checked_size(n_members: int) -> int:
    if n_members > MAX_MEMBERS:
        raise ValueError(f"a class of {n_members:,} models is too large; the limit is {MAX_MEMBERS:,}")
    return n_members


class FiniteClass(Immutable):
    """Candidate models with the same sizes, start and coupling. It indexes and iterates like a list.

    Every score has one entry per member, and each member is scored at its own flow.
    """

    family: Family
    parameters: Any

    def __init__(self, models: Iterable[Any]) -> None:
        if isinstance(models, Sized):
            checked_size(len(models))
        members = list(islice(models, MAX_MEMBERS + 1))
        if not checked_size(len(members)):
            raise ValueError("a model class needs at least one model")
        self._hold(Listed(members), np.arange(len(members)))

    @classmethod
    def of(cls, family: Family, parameters: Any) -> "FiniteClass":
        """The members of a family that have these parameters, which are trusted."""
        members = cls.__new__(cls)
        members._hold(family, parameters)
        return members

    def __repr__(self) -> str:
        return f"FiniteClass({len(self):,} models)"

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, number: int) -> Any:
        return self.family.model(self.parameters[operator.index(number)])

    def __iter__(self) -> Iterator[Any]:
        return map(self.family.model, self.parameters)

    def take(self, members: Any) -> "FiniteClass":
        """The class of the members that indices, a mask or a slice select."""
        return FiniteClass.of(self.family, self.parameters[members])

    def fingerprint(self) -> str:
        return fingerprint(self.family, self.parameters)

    def flow(self, policy: Any) -> Floats:
        """The state densities (n, H, S) when everyone follows `policy`."""
        table = self.known.table(policy)
        return self._batched(lambda part: part._forward(table)[0].sum(axis=-1))

    def value(self, policy: Any) -> Floats:
        """The population's mean return (n,)."""
        table = self.known.table(policy)
        return self._batched(lambda part: part._value(table))

    def exploitability(self, policy: Any) -> Floats:
        """The gain (n,) of the best deviation from `policy` (Eq. 3)."""
        table = self.known.table(policy)
        return self._batched(lambda part: part._exploitability(table))

    def transition(self, h: int, density: ArrayLike) -> Floats:
        """All members' transitions (n, S, A, S) at one step and density."""
        known = self.known
        shape = (len(self), known.n_states, known.n_actions, known.n_states)
        checks.refuse_oversize("the transitions of this class", *shape)
        mu = checks.distributions("mu", checks.finite("mu", density, known.density_shape).ravel())
        step = self.step(checks.index("step", h, known.horizon), mu.reshape(known.density_shape))
        return step.dense().reshape(shape)

    def log_likelihood(self, population: Any, states: ArrayLike, actions: ArrayLike) -> Floats:
        """The log-likelihood (n,) of a probe agent's episodes among `population`.

        `states` is (episodes, H + 1), or (episodes, H + 1, d) if continuous; `actions` is (episodes, H).
        The probe's own policy adds the same term for every member, and is left out.
        """
        known, observer = self.known, self[0].observer("state")
        taken = checks.indices("action", actions, known.n_actions)
        if taken.ndim != 2 or taken.shape[1] != known.horizon or not len(taken):
            raise ValueError(f"actions must have shape (episodes, {known.horizon}), got {taken.shape}")
        shape = (len(taken), known.horizon + 1, *observer.representatives.shape[1:])
        visited: Any = checks.finite("states", states, shape)
        if len(shape) == 2:
            visited = checks.indices("state", states, known.n_states)
        cells = observer.cells(visited.reshape(-1, *shape[2:])).reshape(shape[:2])
        transitions = CountedTransitions.of_episodes(
            np.broadcast_to(np.arange(known.horizon), taken.shape),
            cells[:, :-1] * known.n_actions + taken,
            cells[:, 1:],
            visited[:, :-1] if len(shape) == 3 else None,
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

    def step(self, h: int, density: Floats) -> Step:
        """All members' transitions at one trusted density."""
        return self.family.step(self.parameters, h, np.repeat(density[None], len(self), axis=0))

    def densities(self, table: Floats) -> Floats:
        """The densities (n, H, …) as the members' functions see them, under a trusted table."""
        return self._batched(lambda part: part._forward(table)[1])

    def rows_along(self, table: Floats) -> Floats:
        """Each member's transitions (n, H, S*A, S) at its own flow, under a trusted table."""
        return np.stack([step.dense() for step in self._forward(table)[2]], axis=1)

    def _hold(self, family: Family, parameters: Any) -> None:
        self.family, self.parameters, self.known = family, checks.read_only(parameters.view()), family.known

    def _batched(self, score: Callable[["FiniteClass"], Floats], extra_entries: int = 0) -> Floats:
        size = max(1, BATCH_ENTRIES // (self.known.horizon * self.family.step_entries + extra_entries))
        if size >= len(self):
            return score(self)
        return np.concatenate([score(self.take(slice(i, i + size))) for i in range(0, len(self), size)])

    def _forward(self, table: Floats) -> tuple[Floats, Floats, list[Step]]:
        """Eq. 1 for every member: the occupancies (n, H, S, A), the densities and the steps."""
        known, n = self.known, len(self)
        flow = np.empty((known.horizon + 1, n, known.n_states))
        flow[0] = known.initial
        occupancies = np.empty((known.horizon, n, *table.shape[1:]))
        densities = flow[:-1] if known.coupling == "state" else occupancies
        steps = []
        for h in range(known.horizon):
            np.multiply(flow[h, :, :, None], table[h], out=occupancies[h])
            steps.append(self.family.step(self.parameters, h, densities[h]))
            arrivals = steps[h].push(occupancies[h].reshape(n, -1))
            # Where rows are linear in the density, a rounding error in its sum doubles with each step.
            np.divide(arrivals, arrivals @ np.ones((known.n_states, 1)), out=flow[h + 1])
        return occupancies.swapaxes(0, 1), densities.swapaxes(0, 1), steps

    def _value(self, table: Floats) -> Floats:
        occupancies, densities, _ = self._forward(table)
        return np.einsum("nhsa,nhsa->n", occupancies, self.family.rewards(self.parameters, densities))

    def _exploitability(self, table: Floats) -> Floats:
        occupancies, densities, steps = self._forward(table)
        rewards = self.family.rewards(self.parameters, densities)
        gaps, values = np.zeros(len(self)), np.zeros((len(self), self.known.n_states))
        for h in reversed(range(self.known.horizon)):
            q = rewards[:, h] + steps[h].expect(values).reshape(len(self), *table.shape[1:])
            # NumPy reduces a leading axis much faster than a short last one.
            values = np.ascontiguousarray(q.transpose(2, 0, 1)).max(axis=0)
            gaps += np.einsum("nsa,nsa->n", occupancies[:, h], values[:, :, None] - q)
        return gaps

    def _probabilities(self, batch: Batch) -> Floats:
        seen = batch.transitions
        probabilities = np.empty((len(self), len(seen.counts)))
        if batch.population is None:
            assert batch.densities is not None
            for h, span in seen.by_node():
                step = self.step(h, batch.densities[h])
                probabilities[:, span] = step.probabilities(seen.rows[span], seen.next_states[span])
            return probabilities
        _, densities, steps = self._forward(batch.population)
        for h, span in seen.by_node():
            rows, next_states = seen.rows[span], seen.next_states[span]
            if seen.positions is None:
                probabilities[:, span] = steps[h].probabilities(rows, next_states)
                continue
            origins, actions = seen.positions[span], rows % self.known.n_actions
            for i, model in enumerate(self):
                probabilities[i, span] = model.arrival_probabilities(
                    h, origins, actions, densities[i, h], next_states
                )
        return probabilities
