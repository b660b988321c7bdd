"""From tables to the requests of `omle` and `bridge`, and from their replies to batches."""

import math

import numpy as np
from numpy.typing import NDArray

from mf_agents.core.requests import ProbeEpisodes, ProbeRequest, QueryCounts, QueryRequest
from mf_agents.core.specs import MeanFieldSpec
from mf_agents.mean_field.goodness_of_fit import FitTest
from mf_agents.mean_field.probing import covering_probe
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.classes.samples import Batch, CountedTransitions
from mf_envs.mean_field.gaussian import GaussianModel
from mf_envs.policies import TabularPolicy


def probe_request(spec: MeanFieldSpec, population: Floats, probe: Floats, episodes: int) -> ProbeRequest:
    return ProbeRequest(
        population=TabularPolicy(population),
        policy=TabularPolicy(probe),
        episodes=min(episodes, spec.max_episodes),
    )


def fit_probe_request(spec: MeanFieldSpec, fit: FitTest, members: FiniteClass, table: Floats) -> ProbeRequest:
    """One population throughout. The probe first follows it, and then makes up for the rows it missed."""
    if fit.own is None:
        return probe_request(spec, table, table, fit.next_size())
    probe = covering_probe(members, fit.own, fit.next_size())
    assert fit.own.population is not None
    return probe_request(spec, fit.own.population, probe, fit.next_size())


def episode_batch(
    spec: MeanFieldSpec,
    members: FiniteClass,
    request: ProbeRequest,
    reply: ProbeEpisodes,
    kept: NDArray[np.bool_] | None = None,
) -> Batch:
    """The reply's transitions, or those that the mask `kept` (episodes, H) selects."""
    states = reply.states
    cells = spec.observer.cells(states.reshape(-1, *states.shape[2:])).reshape(states.shape[:2])
    transitions = CountedTransitions.of_episodes(
        np.broadcast_to(np.arange(spec.horizon), reply.actions.shape),
        cells[:, :-1] * spec.n_actions + reply.actions,
        cells[:, 1:],
        states[:, :-1] if spec.continuous and isinstance(members[0], GaussianModel) else None,
        kept,
    )
    return Batch(transitions, request.population.table.copy())


def query_request(samples: Ints, densities: Floats) -> QueryRequest:
    """The request for `samples` (H, S, A) at each step's density."""
    steps, states, actions = np.nonzero(samples)
    return QueryRequest(
        steps=steps, states=states, actions=actions, densities=densities[steps], samples=samples[samples > 0]
    )


def fit_query_request(
    spec: MeanFieldSpec, fit: FitTest, densities: Floats, room: float, rng: np.random.Generator
) -> QueryRequest:
    """Queries spread evenly over all rows, at the densities that the test began with."""
    n_rows = math.prod(spec.policy_shape)
    each, extra = divmod(int(min(fit.next_size(), room)), n_rows)
    samples = (each + (rng.permutation(n_rows) < extra)).reshape(spec.policy_shape)
    return query_request(samples, fit.densities(densities))


def query_batch(spec: MeanFieldSpec, request: QueryRequest, reply: QueryCounts, densities: Floats) -> Batch:
    """The reply's transitions, which were queried at these `densities` (H, …)."""
    points, next_states = np.nonzero(reply.counts)
    rows = request.states * spec.n_actions + request.actions
    counts = reply.counts[points, next_states]
    return Batch(
        CountedTransitions(request.steps[points], rows[points], next_states, counts), None, densities
    )
