"""Whether the rewards that were paid agree with the declared reward. They may be noisy around it.

Until a rare prize or fine first comes, right rewards look exactly like wrong ones. So a miss settles
nothing at once: it must last for `patience` visits, and the learner plays on until it does or vanishes.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mf_agents.core.messages.requests import ProbeRequest
from mf_agents.core.messages.specs import MeanFieldSpec
from mf_agents.mean_field.estimates.visits import Visits, pooled_moments
from mf_agents.mean_field.with_class.matching import probe_densities
from mf_agents.mean_field.with_class.probing import probe_request
from mf_envs.checks import Floats, Mask
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.storage import Storable

# A mean of fewer rewards than this is not judged, and fewer repeats than this do not show the noise.
LEAST_VISITS, LEAST_REPEATS = 20, 100
STANDARD_ERRORS = 6.0
# A mean may also be off by this share of the noise, as it is among finitely many agents.
BIAS_SHARE = 0.25
# Paying nothing is what a sparse reward does, and gets this many times the patience.
SPARSE_PATIENCE = 5
# A prize or a fine that has not come yet misses on one side. A miss on both gets less patience.
TWO_SIDED_HASTE = 4
# A miss this many times the largest declared reward is no prize's absence, and gets no patience.
GROSS_MISS = 20
MEMBERS_AT_ONCE = 16


class Miss(NamedTuple):
    """Like steps whose mean reward lies outside the declared bounds, by more than their noise."""

    visits: float  # how many of them count against the patience
    description: str
    at_any_density: bool = True  # if not, the fault is that of a class's flows, and not the reward's

    def error(self, advice: str) -> ValueError:
        return ValueError(
            f"the reply's rewards contradict the declared reward: {self.description}. {advice} "
            "If part of the reward is a prize or fine too rare to have come yet, raise reward_patience."
        )


@dataclass(frozen=True, eq=False)
class RewardCheck(Storable, tag="reward-check"):
    """The check of a learner with a model class, which repeats any request whose rewards missed.

    Attributes:
        noise: The standard deviation that earlier repeats have revealed.
        repeat: The population's and the probe's tables in the request that is in doubt, if one is.
        episodes: The size of its next repeat.
        visits: How long the miss has lasted.
    """

    noise: float = 0.0
    repeat: tuple[Floats, Floats] | None = None
    episodes: int = 0
    visits: float = 0.0

    @property
    def in_doubt(self) -> bool:
        return self.repeat is not None

    def request(self, spec: MeanFieldSpec) -> ProbeRequest:
        assert self.repeat is not None
        return probe_request(spec, *self.repeat, self.episodes)

    def after_miss(self, spec: MeanFieldSpec, request: ProbeRequest, miss: Miss, patience: int) -> Self:
        visits = self.visits + miss.visits
        growth = min(max((patience - visits) / miss.visits, 2), 4)
        episodes = min(math.ceil(growth * request.episodes), spec.max_episodes)
        tables = request.population.table.copy(), request.policy.table.copy()
        return replace(self, repeat=tables, episodes=episodes, visits=visits)

    def after_agreement(self, request: ProbeRequest, paid: Visits) -> Self:
        # A repeat that the budget cut short may be too small to show the miss.
        if not self.in_doubt or request.episodes < self.episodes:
            return self
        return type(self)(max(self.noise, _largest_deviation(paid.counts, paid.scatters)))


def miss_of_class(
    spec: MeanFieldSpec,
    members: FiniteClass,
    population: Floats,
    paid: Visits,
    tolerance: float,
    noise: float,
    thorough: bool,
) -> Miss | None:
    """Compare the rewards with those at every member's flow, and then with those at other densities.

    Unless `thorough`, only the rewards that cannot differ between members are compared.
    """
    reward, is_first = members.known.reward, members.known.timeline.parents < 0
    if not thorough and not (reward.constant and reward.terminal_is_constant):
        is_same = is_first & (spec.horizon > 1 or reward.terminal_is_constant)
        paid = _where(paid, is_same[paid.rows // (spec.n_states * spec.n_actions)])
    if paid.counts.sum() < LEAST_VISITS:
        return None
    low, high = np.full(len(paid.rows), np.inf), np.full(len(paid.rows), -np.inf)

    def admit(densities: Floats, final: Floats) -> None:
        declared = _declared(spec, members, paid, densities, final)
        np.minimum(low, declared.min(axis=0), out=low)
        np.maximum(high, declared.max(axis=0), out=high)

    spans = [slice(1), *(slice(i, i + MEMBERS_AT_ONCE) for i in range(1, len(members), MEMBERS_AT_ONCE))]
    for span in spans if thorough else spans[:1]:
        admit(*members.take(span).densities(population))
        if (miss := _miss(spec, paid, low, high, tolerance, noise)) is None:
            return None
    assert miss is not None

    start = members.take([0]).densities(population)[0][0]
    # Only in a finite population, or on a grid, is the first density in doubt.
    is_known = is_first & (spec.n_agents is None)
    for densities, final in probe_densities(members.known, every_state=True):
        densities[is_known] = start[is_known]
        # The model need not be defined at a density that never arises.
        with contextlib.suppress(ValueError):
            admit(densities[None], final[None])
    # A few densities do not span all rewards, so their range is widened.
    width = np.subtract(high, low, out=np.zeros(len(low)), where=low > -np.inf)
    everywhere = _miss(spec, paid, low - width, high + width, tolerance, noise)
    return everywhere or miss._replace(at_any_density=False)


def miss_without_class(spec: MeanFieldSpec, batches: Sequence[tuple[Floats, Visits]]) -> Miss | None:
    """Compare the rewards at the first step, whose density is known, or at all steps if it has no effect.

    Each batch is a population's table and what was paid in it. They are judged together.
    """
    reward, line = spec.reward, spec.timeline
    if reward is None or spec.continuous:
        return None
    # In a stationary game the crowd has long left its start.
    start_is_known = spec.initial is not None and spec.n_agents is None and not spec.stationary
    has_terminal = reward.has_terminal & (line.steps == line.steps[-1])
    checked = (reward.constant | (start_is_known & (line.steps == 0))) & ~has_terminal
    if not len(nodes := np.flatnonzero(checked)):
        return None
    start = np.full(spec.n_states, 1 / spec.n_states) if spec.initial is None else spec.initial
    starts, n_pairs = np.tile(start, (len(nodes), 1)), spec.n_states * spec.n_actions
    parts, by_part, tables = [], [], None
    for population, visits in batches:
        if tables is None or spec.coupling != "state":
            densities = starts if spec.coupling == "state" else starts[..., None] * population[nodes]
            tables = reward.batch(nodes, densities).reshape(len(nodes), -1)
        parts.append(part := _where(visits, checked[visits.rows // n_pairs]))
        by_part.append(tables[nodes.searchsorted(part.rows // n_pairs), part.rows % n_pairs])
    paid = Visits(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
    declared = np.concatenate(by_part)
    paid, declared = _where(paid, np.isfinite(declared)), declared[np.isfinite(declared)]
    if not len(declared):
        return None
    # Smaller differences are left to the fitted table.
    margins = 0.01 * np.maximum(np.abs(declared), np.median(np.abs(declared)))
    return _miss(spec, paid, declared, declared, margins, 0.0)


def _where(paid: Visits, kept: Mask) -> Visits:
    return Visits(*(column[kept] for column in vars(paid).values()))


def _declared(
    spec: MeanFieldSpec, members: FiniteClass, paid: Visits, densities: Floats, final: Floats
) -> Floats:
    """What the k entries should have paid at each of n flows, as (n, k), or as bounds (2 n, k) on a grid."""
    timeline = members.known.timeline
    nodes, states, actions = np.unravel_index(paid.rows, spec.policy_shape)
    tables, terminal = members.family.rewards(
        members.parameters[:1].repeat(len(densities), axis=0), densities, final
    )
    if spec.continuous:
        # The grid has the rewards at the cells' centres only, so all cells' count as plausible.
        lowest = tables.min(axis=2, where=tables > -np.inf, initial=np.inf)[:, nodes, actions]
        highest = tables.max(axis=2)[:, nodes, actions]
        declared = np.concatenate([2 * lowest - highest, 2 * highest - lowest])
        terminal = np.tile(terminal, (2, 1, 1))
    else:
        declared = tables[:, nodes, states, actions]
    last = nodes >= timeline.leaves[0]
    declared[:, last] += (
        timeline.discount * terminal[:, nodes[last] - timeline.leaves[0], paid.successors[last]]
    )
    return declared


def _miss(
    spec: MeanFieldSpec, paid: Visits, low: Floats, high: Floats, tolerance: Floats | float, noise: float
) -> Miss | None:
    """Where the rewards lie above `high` or below `low`, which hold a bound for each entry of `paid`."""
    if high.min() == -np.inf:
        visits, entry = math.inf, int(high.argmin())
    else:
        # float32 rewards are right only to their last bit.
        slack = tolerance + np.finfo(np.float32).eps * np.abs(paid.means)
        gross = GROSS_MISS * np.abs(high).max() or math.inf
        above = _longest_excess(spec, paid, paid.means - high - slack, noise, gross)
        below = _longest_excess(spec, paid, low - paid.means - slack, noise, gross)
        visits, entry = above[0] + below[0], max(above, below)[1]
        visits *= TWO_SIDED_HASTE if above[0] and below[0] else 1
    if not visits:
        return None
    node, state, action = np.unravel_index(paid.rows[entry], spec.policy_shape)
    declared = f"{low[entry]:.6g}" + ("" if low[entry] == high[entry] else f" to {high[entry]:.6g}")
    return Miss(
        visits,
        f"action {action} in state {state} at step {spec.timeline.steps[node]} paid "
        f"{paid.means[entry]:.6g} on average, where {declared} was declared",
    )


def _longest_excess(
    spec: MeanFieldSpec, paid: Visits, excess: Floats, noise: float, gross: float
) -> tuple[float, int]:
    """The most visits for which a mean `excess` is more than noise, and an entry that shows it.

    Means are taken over one row, over one state and action, and over all entries.
    """
    judged, longest = np.flatnonzero(np.isfinite(excess)), (0.0, 0)
    if paid.counts[judged].sum() < LEAST_VISITS:
        return longest
    rows, firsts, row_of = np.unique(paid.rows[judged], return_index=True, return_inverse=True)
    counts, means, scatters = pooled_moments(
        row_of, firsts, paid.counts[judged], excess[judged], paid.scatters[judged]
    )
    noise = max(noise, _noise(counts, means, scatters))
    has_paid = np.bincount(row_of, np.abs(paid.means[judged]) + paid.scatters[judged]) > 0
    for keys in (rows, rows % (spec.n_states * spec.n_actions), np.zeros_like(rows)):
        group_of = np.unique(keys, return_inverse=True)[1]
        visits = np.bincount(group_of, counts)
        misses = np.bincount(group_of, counts * means) / visits
        allowed = noise * (BIAS_SHARE + STANDARD_ERRORS / np.sqrt(visits))
        if not len(wrong := np.flatnonzero((misses > allowed) & (visits >= LEAST_VISITS))):
            continue
        # A prize can come only in the rows that miss. So this is Kish's effective sample size, with
        # each visit weighted by its miss.
        weights = np.maximum(means, 0) / misses[wrong].max()
        squares = np.bincount(group_of, counts * weights**2 * np.where(has_paid, 1, SPARSE_PATIENCE))
        effective = np.bincount(group_of, counts * weights)[wrong] ** 2 / squares[wrong]
        effective[misses[wrong] > gross] = math.inf
        worst_row = np.where(group_of == wrong[effective.argmax()], counts * means, -np.inf).argmax()
        longest = max(longest, (float(effective.max()), int(judged[firsts[worst_row]])))
    return longest


def _noise(counts: Floats, means: Floats, scatters: Floats) -> float:
    """About the largest standard deviation within a row; or the overall one, where rows seldom repeat."""
    repeats = counts.sum() - len(counts)
    if repeats < LEAST_REPEATS:
        between = counts @ (means - np.average(means, weights=counts)) ** 2
        return math.sqrt((scatters.sum() + between) / counts.sum())
    return max(_largest_deviation(counts, scatters), math.sqrt(scatters.sum() / repeats))


def _largest_deviation(counts: Floats, scatters: Floats) -> float:
    # The largest of many variances from few visits is far too large, so those are shrunk.
    return math.sqrt((scatters / (counts + 4)).max())
