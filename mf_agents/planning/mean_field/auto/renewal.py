"""A stationary game whose equilibrium all but cuts the population in parts, as when agents may stay put.

There the invariant density hangs on crossings far too rare for Newton's method to see. So a small share of
the population is *renewed* at each step: it is drawn afresh from a given density. That game is well
conditioned. Its equilibrium's density becomes the next one to draw from, as in the proximal point method,
until the renewal moves nobody. Rare mistakes then give each part of the real chain its mass.
"""

import math

import numpy as np

from mf_agents.planning.mean_field.auto.attempts import run_inside
from mf_agents.planning.mean_field.auto.mistakes import Mistakes
from mf_agents.planning.mean_field.auto.settings import InteriorPointSettings, RenewalSettings
from mf_agents.planning.mean_field.iterates import Point
from mf_agents.planning.mean_field.newton.interior_point import interior_point
from mf_agents.planning.mean_field.newton.systems import Systems
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs import masks
from mf_envs.checks import Floats
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.rewards import Batched
from mf_envs.mean_field.stationary.markov_chains import chain_of


def renewal(search: Search, settings: RenewalSettings, newton: InteriorPointSettings) -> Steps[None]:
    """Yield a policy of the real game after each renewed one. Ends at once where those cannot help."""
    model, uniform = search.model, search.scale.crowd
    is_small = model.n_states**2 * model.n_actions <= settings.largest_transition
    if not (model.timeline.stationary and model.transitions.fixed is not None and is_small):
        return
    rows = uniform.rows.at(0)
    moves = rows.dense(model.n_states)
    if moves[uniform.policy[0] > 0].all(axis=0).any():
        # Every action can lead to one state, so no policy cuts the chain.
        return

    def method(inner: Search, start: Point) -> Steps[None]:
        return interior_point(inner, Systems(inner.model, inner.costs), start, newton)

    share, source = settings.share * (1 - model.discount), uniform.visited[0]
    least_moved, failures = math.inf, 0
    while failures < settings.most_failures:
        renewed = _renewed(model, moves, source, share)
        # From the last equilibrium, which lies at the boundary, the method would often jam.
        inner = Search(renewed, method, None, settings.accuracy * search.tolerance, search.seed)
        point = yield from run_inside(search, inner, math.inf)
        density = point.crowd.flow[0]
        moved, source = share * np.abs(density - source).sum(), density
        failures, least_moved = failures + (not moved < least_moved / 2), min(least_moved, moved)

        rule = _circulating(point, search.scale.q_spread, settings.smallest_flow * moved)
        if (mistakes := Mistakes.of(search, rule, point.optimal_q[0])) is None:
            yield rule[None]
            continue
        limit = chain_of(rows, rule).limit(density)
        for rarity in settings.rarities:
            yield _reaching(search, mistakes, limit, rarity)


def _renewed(model: MeanFieldModel, moves: Floats, source: Floats, share: float) -> MeanFieldModel:
    """No action affects the renewal. So with a discount that makes up for it, the same ones are best."""
    return MeanFieldModel(
        None,
        model.initial,
        model.n_actions,
        (1 - share) * moves + share * source,
        Batched(model.reward.batch),
        model.coupling,
        None if model.legal is None else model.legal[0],
        discount=model.discount / (1 - share),
    )


def _circulating(point: Point, q_spread: float, smallest_flow: float) -> Floats:
    """A renewed game's rule (S, A), less the trickles that would drain a part of the real chain for good.

    Those are actions that lose more than they are played, and flows of the size of the renewal's own.
    """
    is_good = point.policy * q_spread >= point.optimal_q.max(axis=-1, keepdims=True) - point.optimal_q
    is_busy = is_good & (point.crowd.occupancy > smallest_flow)
    return masks.restricted(point.policy, np.where(is_busy.any(axis=-1, keepdims=True), is_busy, is_good))[0]


def _reaching(search: Search, mistakes: Mistakes, density: Floats, rarity: float) -> Floats:
    """The policy by whose mistakes the population comes to this one of the rule's invariant densities.

    The time spent in a closed class is inversely proportional to its rate of mistakes, so those rates
    can set the classes' masses.
    """
    classes, is_closed = mistakes.classes, mistakes.is_closed
    # A mistake that costs nothing must be rare all the same, or it would move the density in its class.
    rates = rarity * np.minimum(mistakes.rates, np.median(mistakes.rates))
    reached = chain_of(search.scale.crowd.rows.at(0), mistakes.policy(rates)[0]).limit(search.model.initial)
    excess = (np.bincount(classes, reached) / np.maximum(np.bincount(classes, density), 1e-12))[classes]
    rates[is_closed] *= np.maximum(excess[is_closed] / excess[is_closed].max(), 1e-280)
    return mistakes.policy(rates)
