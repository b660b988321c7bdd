"""Stationary games whose rewards read one aggregate of the density, such as a price or a capital stock.

There an equilibrium is a root in one unknown: the aggregate that the best responses to it bring about.
That supply is a step function, so the root is usually a step, at which the population mixes two pure
policies. The search keeps one policy on each side, and tries the aggregate at which they are worth the same.
"""

from dataclasses import dataclass, replace

import numpy as np

from mf_agents.planning.mean_field import kernels
from mf_agents.planning.mean_field.auto.mistakes import Mistakes
from mf_agents.planning.mean_field.auto.settings import MarketSettings
from mf_agents.planning.mean_field.iterates import Point
from mf_agents.planning.mean_field.newton.coupling import Coupling
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs import masks
from mf_envs.checks import Floats
from mf_envs.mean_field.stationary.markov_chains import chain_of


@dataclass(frozen=True, eq=False)
class Trial:
    """The best response to the density at `place` on the line of search, and the place that it supplies."""

    place: float
    q: Floats
    response: Floats
    policy: Floats  # the response, with any mistakes that join its closed classes
    occupancy: Floats
    supply: float


def clear_market(search: Search, start: Point, settings: MarketSettings) -> Steps[None]:
    """Yield mixtures that clear the market. Ends at once where the game is not of this kind."""
    if start.policy.size < settings.fewest_entries:
        return
    model, crowd, response = search.model, start.crowd, start.best_response()
    coupling = Coupling(model)
    coupling.move_to(crowd, np.zeros(crowd.present.shape))
    reward, origin, rows = coupling.effects["reward"], crowd.present, crowd.rows.at(0)

    def play(q: Floats, response: Floats) -> tuple[Floats, Floats]:
        # On a coarse grid the rich may never step down. Without mistakes, whole classes would then come
        # and go with the aggregate, and no mixture would be reached from the start.
        mistakes = Mistakes.of(search, response[0], q[0])
        policy = response if mistakes is None else mistakes.policy(mistakes.is_closed * mistakes.rates)
        return policy, chain_of(rows, policy[0]).limit(model.initial)[:, None] * policy

    low = Trial(0.0, start.optimal_q, response, *play(start.optimal_q, response), 1.0)
    line = low.occupancy.sum(axis=-1) - origin
    # Rewards may be singular at the edge of what is allowed, but hardly at the best actions.
    watched = response.ravel() > 0
    along_line = reward.along(line)[0, watched]
    pass_calls = search.costs.in_calls(search.costs.evaluation)

    def respond(place: float, guess: Floats) -> Trial | None:
        """None if the response moves the rewards in some other way than the line of search does."""
        density = origin + place * line
        rewards = model.reward.tables(model.timeline.nodes, density)
        flow = np.vstack([density, density])
        there = replace(crowd, policy=guess, flow=flow, densities=density, reward_tables=rewards)
        q = there.q_values()
        response = kernels.greedy(q)
        policy, occupancy = play(q, response)
        change = reward.along(occupancy.sum(axis=-1) - origin)[0, watched]
        supply = float(np.vdot(change, along_line) / np.vdot(along_line, along_line))
        is_parallel = np.linalg.norm(change - supply * along_line) <= 1e-2 * np.linalg.norm(along_line)
        return Trial(place, q, response, policy, occupancy, supply) if is_parallel else None

    yield pass_calls
    high = respond(1.0, response)
    if high is None or high.supply >= 1:
        return
    latest, least_gap, failures = high, np.inf, 0
    for _ in range(settings.most_trials):
        yield pass_calls
        if (trial := respond(_next_place(low, high, settings), latest.response)) is None:
            return
        latest, is_new = trial, all(abs(trial.supply - end.supply) > 1e-12 for end in (low, high))
        low, high = (trial, high) if trial.supply > trial.place else (low, trial)
        if not is_new and low.supply >= high.supply:
            excess = low.supply - _indifference(low, high)
            share = np.clip(excess / (low.supply - high.supply + 1e-300), 0, 1)
            mixture = (1 - share) * low.occupancy + share * high.occupancy
            point = yield masks.restricted(mixture + 1e-200 * trial.policy, mixture + trial.policy > 0)
            # Where the mixed chain falls into parts, the population does not reach the mixture's density.
            failures += not point.gap < 0.99 * least_gap
            least_gap = min(least_gap, point.gap)
        if high.place - low.place < 1e-14 or failures == settings.most_failures:
            return


def _indifference(low: Trial, high: Trial) -> float:
    """The place at which the two responses are worth the same, by linear interpolation."""
    mass = (low.occupancy + high.occupancy).sum(axis=-1)

    def lead(q: Floats, own: Trial, other: Trial) -> float:
        return float((q[own.response > 0] - q[other.response > 0])[mass.ravel() > 0] @ mass[mass > 0])

    leads = lead(low.q, low, high), lead(high.q, high, low)
    share = leads[0] / sum(leads) if 0 < sum(leads) < np.inf else 0.5
    return low.place + share * (high.place - low.place)


def _next_place(low: Trial, high: Trial, settings: MarketSettings) -> float:
    """By the secant method while the supply looks smooth, and by indifference once its steps show."""
    width = high.place - low.place
    if np.count_nonzero(low.response > high.response) <= settings.few_switches or width < 1e-6:
        return _indifference(low, high)
    if low.place == 0 or high.place == 1:
        # An end of the line says little of where the root is.
        return low.place + width / 2
    excesses = low.supply - low.place, high.place - high.supply
    return low.place + width * min(max(excesses[0] / sum(excesses), 0.15), 0.85)
