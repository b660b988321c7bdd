"""How far the N-agent game is from its mean-field limit, measured by simulation."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.envs.population import FinitePopulation
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.models.model import MeanFieldModel, Rules
from mf_envs.mean_field.protocols import MeanField
from mf_envs.numerics import sampling
from mf_envs.policies import MasterPolicy, PolicyLike

# Episodes run together in batches of about this many agents, or entries of a transition.
BATCH = 2**17


class Estimate(NamedTuple):
    """A mean over independent episodes."""

    mean: float
    standard_error: float

    @classmethod
    def of(cls, samples: Floats) -> "Estimate":
        return cls(float(samples.mean()), float(samples.std(ddof=1)) / math.sqrt(len(samples)))

    def __str__(self) -> str:
        return f"{self.mean:.4g} ± {self.standard_error:.2g}"


@dataclass(frozen=True)
class FiniteGaps:
    """What `finite_gaps` measures.

    Attributes:
        n_agents: The number N of agents in a game.
        episodes: The number of games behind each estimate.
        limit_value: The exact return in the mean-field limit.
        value: An agent's expected return in the N-agent game.
        return_distance: How far one episode's return, averaged over its agents, is from the limit.
        density_distance: The total variation between the empirical density and the limit's flow,
            averaged over the steps.
        limit_gain: What the deviation gains in the limit: the exploitability, for a best response.
        gain: What it gains for one agent among N. That can be negative.
    """

    n_agents: int
    episodes: int
    limit_value: float
    value: Estimate
    return_distance: Estimate
    density_distance: Estimate
    limit_gain: float
    gain: Estimate


def finite_gaps(
    model: MeanField,
    policy: PolicyLike,
    n_agents: int,
    episodes: int = 100,
    seed: int = 0,
    deviation: PolicyLike = None,
) -> FiniteGaps:
    """Let `n_agents` play `policy`, then play again with the same noise while one of them deviates.

    `deviation` defaults to the best response to `policy` in the limit. The deviator counts in the
    density, so the others' rewards and transitions react to it. A `MasterPolicy` reads that density too.

    Args:
        model: A mean-field model with a horizon.
        policy: What the agents play.
        n_agents: The number N of agents in a game.
        episodes: The number of games to average over.
        seed: Fixes every draw.
        deviation: What the one agent plays instead.
    """
    grid = FinitePopulation(model, n_agents).grid
    if grid.timeline.stationary:
        raise ValueError("finite_gaps compares whole episodes, so it needs a model with a horizon")
    episodes = checks.whole_number("episodes", episodes, 2)
    checks.refuse_oversize("the results of the episodes", episodes, 4)
    seeds = np.random.SeedSequence(checks.whole_number("seed", seed, 0))
    limit = grid.crowd(policy)
    loyal = _Deviator.of(grid, limit, policy if isinstance(policy, MasterPolicy) else limit.policy)
    deviating = _Deviator.of(grid, limit, limit.best_response() if deviation is None else deviation)
    batch = max(1, BATCH // max(n_agents, limit.rows.width))
    samples = np.empty((4, episodes))
    population = None
    for first in range(0, episodes, batch):
        copies = min(batch, episodes - first)
        if population is None or population.shape[0] != copies:
            population = FinitePopulation(model, n_agents, copies)
        (noise,) = seeds.spawn(1)
        together = _play(population, limit, loyal, loyal, np.random.default_rng(noise))
        apart = _play(population, limit, loyal, deviating, np.random.default_rng(noise))
        samples[:, first : first + copies] = (
            together.values,
            np.abs(together.returns - loyal.value),
            together.distances,
            apart.first_values - together.first_values,
        )
    value, return_distance, density_distance, gain = map(Estimate.of, samples)
    return FiniteGaps(
        n_agents,
        episodes,
        loyal.value,
        value,
        return_distance,
        density_distance,
        deviating.value - loyal.value,
        gain,
    )


class _Deviator(NamedTuple):
    """The first agent's policy, and its exact values in the limit."""

    table: Floats  # (nodes, S, A)
    q: Floats  # (nodes, S, A), all finite
    ahead: Floats  # (nodes, S) the discounted value of the state that follows each node
    value: float
    rules: Rules | None  # of a MasterPolicy, which reads the agents' own density and not the limit's

    @classmethod
    def of(cls, grid: MeanFieldModel, limit: Crowd, policy: PolicyLike) -> "_Deviator":
        table = grid.table(policy, limit)
        line, value = limit.timeline, limit.value(table)
        if value == -np.inf:
            raise ValueError("the policy or the deviation reaches an action that pays -inf")
        q = limit.q_values(table)
        # N agents may take an action that the limit forbids. Any finite Q for it leaves the means unbiased.
        q = np.where(q > -np.inf, q, np.nan_to_num(q.max(axis=-1, keepdims=True), neginf=0))
        state_values = np.einsum("nsa,nsa->ns", table, q)
        rules = grid.rules(policy) if isinstance(policy, MasterPolicy) else None
        return cls(table, q, line.values_ahead(state_values, limit.terminal), value, rules)

    def rules_in(self, population: FinitePopulation, agents: slice) -> Floats:
        """(copies, agents, A) how these agents would choose now."""
        nodes, cells = population.nodes, population.cells[:, agents]
        table, rows = self.table, nodes
        if self.rules is not None:
            table, rows = self.rules(nodes, population.density()), np.arange(len(nodes))
        return table.reshape(-1, table.shape[2]).take(rows[:, None] * table.shape[1] + cells, axis=0)


class _Episodes(NamedTuple):
    """One number for each copy."""

    returns: Floats  # the agents' mean return
    distances: Floats
    values: Floats  # an unbiased sample of an agent's return, if all of them play the plan
    first_values: Floats  # an unbiased sample of the first agent's return


def _play(
    population: FinitePopulation, limit: Crowd, loyal: _Deviator, plan: _Deviator, rng: np.random.Generator
) -> _Episodes:
    """One episode of each copy, in which the first agent follows `plan` and the rest `loyal`.

    One agent's return stays noisy however large N is. In a discrete model its expectation equals
    the limit's value plus Σ_h E[(r + P·V)(s, a; empirical density) - Q(s, a)], with the limit's V
    and Q. Those terms shrink with the density's error, so they are sampled in place of the return.
    """
    grid, line = population.grid, limit.timeline
    copies, n_agents = population.shape
    discrete = population.model is grid
    returns, distances = np.zeros((2, copies))
    values, first_values = np.full((2, copies), plan.value if discrete else 0.0)
    population.reset(rng)
    for h in range(line.n_steps):
        nodes, cells, weight = population.nodes, population.cells, line.discount**h
        distances += np.abs(population.density() - limit.present[nodes]).sum(axis=1) / (2 * line.n_steps)
        rows = nodes[:, None] * grid.n_states + cells
        rules = loyal.rules_in(population, slice(None))
        if plan is not loyal:
            rules[:, :1] = plan.rules_in(population, slice(1))
        actions = sampling.draw(rules.reshape(-1, grid.n_actions), rng).reshape(copies, n_agents)
        _, scores = population.step(actions, rng)
        returns += weight * scores.mean(axis=1)
        if discrete:
            scores = population.backups(plan.ahead[nodes if line.n_shocks else nodes[:1]])
            scores -= plan.q.take(rows * grid.n_actions + actions)
            if plan.rules is not None:
                # The terms above cancel only for actions that are drawn from the limit's table.
                surplus = rules - plan.table[nodes[:, None], cells]
                scores += (surplus * plan.q[nodes[:, None], cells]).sum(axis=2)
            if h == line.n_steps - 1 and not grid.reward.terminal_is_constant:
                shifts = (
                    grid.reward.terminal(nodes, population.density()) - limit.terminal[nodes - line.leaves[0]]
                )
                scores += line.discount * np.take_along_axis(shifts, population.cells, axis=1)
        values += weight * scores.mean(axis=1)
        first_values += weight * scores[:, 0]
    return _Episodes(returns, distances, values, first_values)
