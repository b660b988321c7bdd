"""Alg. 2 and 4 as printed: split the class where it disagrees, or else bridge it over a grid of densities."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from mf_agents.core.requests import QueryCounts, QueryRequest
from mf_agents.mean_field.distances import total_variation
from mf_agents.mean_field.lipschitz import lipschitz_estimates
from mf_agents.mean_field.sample_sizes import bridge_sizes
from mf_agents.mean_field.selection import PLANNER_SHARE, Verdict, equilibrium
from mf_agents.mean_field.task import ClassSettings
from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.classes.density_grid import density_grid
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.storage import Storable

# Limits on the grid's points, on the numbers in the bridge's table and on those read in one search.
MAX_POINTS, MAX_TABLE, MAX_SEARCH = 50_000, 2**25, 2**34
# Counts stay exact in float64.
MAX_QUERIES = 2**53
PROBED_MEMBERS = 32


@dataclass(frozen=True)
class GridSettings(ClassSettings):
    """The hyperparameters of Alg. 2. None is the value in Theorem G.3, at estimated Lipschitz constants.

    Attributes:
        grid: N; the grid's densities have the entries k / N.
        alignment: ε̃, the ℓ1 distance within which the bridge counts as right. ε̄ is a tenth of it.
        split_samples: N̄, the samples at a point that splits the class.
        check_samples: Ñ, the samples at each row along the bridge's equilibrium.
    """

    grid: int | None = None
    alignment: float | None = None
    split_samples: int | None = None
    check_samples: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_literal("grid", "alignment", "split_samples", "check_samples")
        for name in ("grid", "split_samples", "check_samples"):
            if getattr(self, name) is not None:
                checks.whole_number(name, getattr(self, name))
        if self.alignment is not None:
            checks.positive("alignment", self.alignment)


@dataclass
class GridBridge(Storable):
    """`phase` is the branch of the present round: "split" (line 3) or "bridge" (line 7)."""

    epsilon: float
    alignment: float
    grid: int
    split_samples: int
    check_samples: int
    most_rounds: int
    covers_truth: bool  # whether the sample sizes are large enough to prove that the truth survives
    rounds: int = 0
    phase: str = "split"
    table: Floats | None = None  # the bridge's equilibrium,
    densities: Floats | None = None  # its flow,
    rows: Floats | None = None  # and its transitions (H, S, A, S) along that flow
    verdict: Verdict | None = None

    @classmethod
    def of(cls, members: FiniteClass, settings: GridSettings, level: float) -> "GridBridge":
        known, probed = members.known, members.take(slice(PROBED_MEMBERS))
        epsilon = settings.target(members[0], float(probed.exploitability(None).mean()))
        constants = lipschitz_estimates(probed, pairs=32)
        # The theorem takes each reward to lie in [0, 1/H].
        scale = known.horizon * float(np.ptp(members[0].crowd(None).rewards)) or 1.0
        sizes = bridge_sizes(
            epsilon / scale or 1.0,
            level,
            len(members),
            known.policy_shape,
            constants.transition,
            constants.reward / scale,
            alignment=settings.alignment,
        )
        grid = settings.grid or sizes.grid
        split, check = (
            settings.split_samples or sizes.split_samples,
            settings.check_samples or sizes.check_samples,
        )
        _refuse_large_grid(members, grid)
        if sizes.rounds * (split + math.prod(known.policy_shape) * check) > MAX_QUERIES:
            raise ValueError(
                f"the literal bridge would ask for over {MAX_QUERIES:.1e} queries. "
                "Give a larger alignment=, or smaller split_samples= and check_samples=."
            )
        proven = split >= sizes.split_samples and check >= sizes.check_samples
        return cls(epsilon, sizes.alignment, int(grid), int(split), int(check), sizes.rounds, proven)

    def next_queries(self, members: FiniteClass, settings: ClassSettings) -> tuple[Ints, Floats]:
        """This round's samples (H, S, A), and the density at each step."""
        known = members.known
        points = density_grid(math.prod(known.density_shape), self.grid)
        centres = np.empty((known.horizon, len(points), known.n_states * known.n_actions, known.n_states))
        for h, point in np.ndindex(centres.shape[:2]):
            density = points[point].reshape(known.density_shape)
            centres[h, point], ball_sizes = central_rows(
                members.step(h, density).dense(), self.alignment / 10
            )
            if 2 * ball_sizes.min() <= len(members):
                self.phase, samples = "split", np.zeros(known.policy_shape, dtype=np.int64)
                samples[h].flat[ball_sizes.argmin()] = self.split_samples
                return samples, np.repeat(density[None], known.horizon, axis=0)
        bridge = interpolated_model(members, points, centres, self.grid)
        self.phase = "bridge"
        self.table = equilibrium(bridge, PLANNER_SHARE * self.epsilon, self.table, settings).table
        self.densities = bridge.crowd_of_table(self.table).densities
        self.rows = np.array([bridge.transition(h, mu) for h, mu in enumerate(self.densities)])
        return np.full(known.policy_shape, self.check_samples), self.densities

    def eliminate(self, members: FiniteClass, request: QueryRequest, reply: QueryCounts) -> Floats:
        """Lines 5 and 10 to 13: the mask of the members that survive this round."""
        self.rounds += 1
        observed = reply.counts / request.samples[:, None]
        points, radius, aligned = np.array([0]), self.alignment / 20, False
        if self.phase == "bridge":
            assert self.rows is not None
            errors = 2 * total_variation(self.rows[request.steps, request.states, request.actions], observed)
            radius, aligned = self.alignment / 2, bool(errors.max() < self.alignment)
            # Line 13 returns here. The truth is near all the observed rows, which bounds the policy's gap.
            points = np.arange(len(errors)) if aligned else np.array([errors.argmax()])
        kept = np.ones(len(members), dtype=bool)
        for h in np.unique(request.steps[points]):
            here = points[request.steps[points] == h]
            rows = members.transition(h, request.densities[here[0]])[
                :, request.states[here], request.actions[here]
            ]
            kept &= 2 * total_variation(rows, observed[here]).max(axis=1) <= radius
        if kept.any():
            # A round that removes nobody would only be repeated.
            self._judge(members.take(kept), aligned or bool(kept.all()) or self.rounds == self.most_rounds)
        return kept

    def _judge(self, survivors: FiniteClass, is_last: bool) -> None:
        if self.table is None and not is_last:
            return
        table = survivors.known.table(self.table)
        if self.densities is None:
            self.densities = survivors[0].crowd_of_table(table).densities
        bound = float(survivors.exploitability(table).max())
        self.verdict = Verdict(table, bound, self.epsilon, stalled=is_last and bound > self.epsilon)


def central_rows(rows: Floats, radius: float) -> tuple[Floats, Ints]:
    """For n models' rows (n, R, S): each row of the model with the largest ℓ1 ball, and that ball's size."""
    centres, sizes = rows[0].copy(), np.full(rows.shape[1], len(rows))
    for row in np.flatnonzero(2 * total_variation(rows, rows[0]).max(axis=0) > radius):
        balls = KDTree(rows[:, row]).query_ball_point(rows[:, row], radius, p=1, return_length=True)
        centres[row], sizes[row] = rows[np.argmax(balls), row], np.max(balls)
    return centres, sizes


def interpolated_model(members: FiniteClass, points: Floats, centres: Floats, grid: int) -> MeanFieldModel:
    """Alg. 4, line 8: a weighted mean of the central rows (H, points, S*A, S) at nearby grid points."""
    n_states = members.known.n_states

    def transition(h: int, density: Floats) -> Floats:
        weights = 2 * points.shape[1] / grid - np.abs(points - density.ravel()).sum(axis=1)
        near = np.flatnonzero(weights > 0)
        mean = np.tensordot(weights[near] / weights[near].sum(), centres[h, near], 1)
        return mean.reshape(n_states, -1, n_states)

    return members.family.with_transition(transition)


def _refuse_large_grid(members: FiniteClass, grid: float) -> None:
    size = math.prod(members.known.density_shape)
    per_point = math.prod(members.known.policy_shape) * members.known.n_states
    limit = min(MAX_POINTS, MAX_TABLE // per_point, MAX_SEARCH // (per_point * len(members)))
    # A grid has more points than its N, unless there is one state.
    if (grid > limit and size > 1) or math.comb(int(grid) + size - 1, size - 1) > limit:
        raise ValueError(
            f"the grid of densities with N = {grid:.3g} is too large to search: here it may have {limit:,} "
            "points. Give a smaller grid= and an alignment= to match, such as grid=12, alignment=0.1; "
            "or use the default form, which needs no grid."
        )
