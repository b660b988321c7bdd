"""The social optimum: gradient ascent on the population's return, from several starts.

The return is not concave in the policy, so the result is a local optimum with no certificate.
"""

from typing import Any

import numpy as np

from mf_agents.core.results import Report, Status
from mf_agents.planning.mean_field.auto import auto
from mf_agents.planning.mean_field.driver import Point, Search, Steps
from mf_agents.planning.mean_field.marginal import marginal_q, refuse_slow_differences
from mf_envs.checks import Floats
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.projection import project
from mf_envs.policies import TabularPolicy

DRAWS_PER_RESTART = 8
SCOUTING_STEPS = 40
FINAL_STEPS = 3000
# The line search compares with the worst of this many recent values (Birgin, Martínez and Raydan).
LINE_SEARCH_MEMORY = 10


class SocialSearch(Search):
    """A search that keeps the policy with the highest return."""

    def __init__(self, model: MeanFieldModel, *arguments: Any) -> None:
        refuse_slow_differences(model)
        super().__init__(model, *arguments)
        self.best_value = self.latest_value = self.best.crowd.value()

    @staticmethod
    def default_tolerance(uniform: Point) -> float:
        return max(Search.default_tolerance(uniform), 1e-8 * uniform.crowd.return_range())

    @property
    def finished(self) -> bool:
        return self.exhausted

    def consider(self, point: Point) -> None:
        self.latest_value = point.crowd.value()
        if self.latest_value > self.best_value:
            self.best, self.best_value = point, self.latest_value

    def record(self) -> dict[str, float]:
        return {"value": self.latest_value}

    def report(self) -> Report:
        gain = _first_order_gain(self.best, marginal_q(self.model, self.best.crowd))
        status, reason = Status.BUDGET, ""
        if self.exhausted and gain <= self.tolerance:
            status, reason = Status.ESTIMATED, "This is the best local optimum found; a better one may exist."
        elif self.exhausted:
            status, reason = (
                Status.STALLED,
                "The return stopped rising before its slope vanished: a kink, or coarse rounding.",
            )
        return Report(TabularPolicy(self.best.policy), status, None, gain, self.details(), reason)


def social(search: SocialSearch, first: Point, restarts: int = 8) -> Steps[None]:
    """Climb a little from the start, from Nash and from random policies; then finish the best."""
    yield from _climb(search, first, SCOUTING_STEPS)
    # With the equilibrium among the candidates, the answer is never worse than it.
    nash = Search(search.model, auto, None, None, search.seed)
    while not nash.finished and (table := nash.propose()) is not None:
        nash.accept((yield table))
    yield from _climb(search, (yield nash.best.policy), SCOUTING_STEPS)
    rng = search.rng()
    horizon, n_states, n_actions = search.model.policy_shape
    for restart in range(restarts):
        # Nearly pure and well mixed starts take turns.
        concentration = np.full(n_actions, 1.0 if restart % 2 else 0.2)
        chosen, chosen_value = first, -np.inf
        for _ in range(DRAWS_PER_RESTART if restart % 4 < 2 else 1):
            point = yield rng.dirichlet(concentration, (horizon, n_states))
            if search.latest_value > chosen_value:
                chosen, chosen_value = point, search.latest_value
        yield from _climb(search, chosen, SCOUTING_STEPS)
    yield from _climb(search, search.best, FINAL_STEPS)


def _climb(search: SocialSearch, point: Point, steps: int) -> Steps[None]:
    """Spectral projected gradient ascent, in the metric that weighs each state by its mass."""
    values = [point.crowd.value()]
    q = marginal_q(search.model, point.crowd)
    step = 1 / max(-float(q.min()), 1e-300)
    for _ in range(steps):
        if _first_order_gain(point, q) <= search.tolerance / 4:
            return
        mass = point.crowd.flow[:-1, :, None]
        target = project(point.policy + step * q)
        slope = float((mass * q * (target - point.policy)).sum())
        share = 1.0
        while True:
            trial = yield (1 - share) * point.policy + share * target
            if search.latest_value > min(values[-LINE_SEARCH_MEMORY:]) + 1e-4 * share * slope:
                break
            share /= 3
            if share < 1e-9:
                return
        values.append(search.latest_value)
        trial_q = marginal_q(search.model, trial.crowd)
        move = trial.policy - point.policy
        curvature = float((mass * move * (q - trial_q)).sum())
        spectral = float((mass * move * move).sum()) / curvature if curvature > 0 else np.inf
        step = min(spectral, 10 * step * share)
        point, q = trial, trial_q


def _first_order_gain(point: Point, centred_q: Floats) -> float:
    """The most that the return's linear approximation gains: zero at a stationary policy."""
    return abs(float(np.einsum("hs,hsa,hsa->", point.crowd.flow[:-1], point.policy, centred_q)))
