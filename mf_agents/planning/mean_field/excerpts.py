"""A game that is not monotone, by way of short excerpts of it, which are far easier.

Over a long horizon, an equilibrium mostly keeps to one rule or one short cycle, and leaves it only near the
two ends. So a short game's equilibrium can be stretched. What faults remain are local, and each is mended in
a window around it. Only the real model's score says whether either has helped.
"""

import itertools
from collections.abc import Callable

import numpy as np

from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs import masks, simplex
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.model import MeanFieldModel
from mf_envs.mean_field.rewards import Batched

# The steps of a long window, and the fewest of a shortened game; and the steps that a short window may have.
LENGTH, PATCH_LENGTHS = 20, (5, 6, 7, 8)
# An excerpt's transitions are dense, and one step's may have this many probabilities.
LARGEST_TRANSITION = 2**17
# A window is mended if it holds this share of the gap, and mending goes on while it leaves at most that one.
CONCENTRATED, MOST_LEFT = 0.15, 0.9

Method = Callable[[Search, Point], Steps[None]]


def has_excerpts(model: MeanFieldModel) -> bool:
    is_small = model.n_states**2 * model.n_actions <= LARGEST_TRANSITION
    return is_small and model.shocks is None and model.timeline.n_steps > max(PATCH_LENGTHS)


def is_long(model: MeanFieldModel) -> bool:
    return model.timeline.n_steps > 2 * LENGTH


class Excerpts:
    """Solves excerpts by `method`, each for at most `work` seconds of `costs`."""

    def __init__(self, search: Search, method: Method, rng: np.random.Generator, work: float) -> None:
        self._search, self._method, self._rng, self._work = search, method, rng, work

    def stretched(self) -> Steps[Point]:
        """Solve the game without its middle, and fill that with the cycle that joins up best."""
        model, length = self._search.model, int(self._rng.integers(LENGTH, 2 * LENGTH))
        missing = model.timeline.n_steps - length
        steps = np.arange(length) + missing * (np.arange(length) >= length // 2)
        short = _excerpt(model, steps, model.initial, None)
        rule = self._rng.dirichlet(np.ones(model.n_actions), model.n_states)
        found = yield from self._solved(short, simplex.normalise(rule * short.table(None)))
        occupancy = found.crowd.present[..., None] * found.policy
        first, stop = min(
            itertools.combinations(range(2, length - 2), 2),
            key=lambda ends: np.abs(occupancy[ends[0] :][:2] - occupancy[ends[1] :][:2]).sum(),
        )
        # A cycle that does not fit leaves a seam, to be mended.
        middle = first + np.arange(missing) % (stop - first)
        table = found.policy[np.concatenate([np.arange(stop), middle, np.arange(stop, length)])]
        return (yield table if model.legal is None else masks.restricted(table, model.legal))

    def mended(self, point: Point) -> Steps[Point]:
        """Solve the long window with the most regret anew, for as long as that helps."""
        while True:
            regrets = _regrets(point)
            window = _window(int(regrets.argmax()), LENGTH, len(regrets))
            if not regrets[window].sum() > CONCENTRATED * point.gap:
                return point
            trial = yield from self._with_window_solved(point, window)
            if not trial.gap < MOST_LEFT * point.gap:
                return self._search.better(point, trial)
            point = trial

    def patched(self, point: Point) -> Steps[Point]:
        """Solve one short window anew, drawn by its regret. The steps beside it may get worse."""
        regrets = _regrets(point) + 1e-300
        middle = self._rng.choice(len(regrets), p=regrets / regrets.sum())
        return self._with_window_solved(point, _window(middle, self._rng.choice(PATCH_LENGTHS), len(regrets)))

    def _with_window_solved(self, point: Point, steps: Ints) -> Steps[Point]:
        model, stop, table = self._search.model, steps[-1] + 1, point.policy.copy()
        ahead = point.optimal_q[stop].max(axis=-1) if stop < len(table) else None
        window = _excerpt(model, steps, point.crowd.flow[steps[0]], ahead)
        table[steps] = (yield from self._solved(window, table[steps])).policy
        return (yield table)

    def _solved(self, excerpt: MeanFieldModel, start: Floats) -> Steps[Point]:
        search = self._search
        tolerance = search.tolerance / 4 * excerpt.timeline.total_weight / search.model.timeline.total_weight
        inner = Search(excerpt, self._method, start, tolerance, int(self._rng.integers(2**32)))
        while not inner.finished and inner.work < self._work:
            before = inner.work
            is_iteration = inner.advance()
            yield search.costs.in_calls(inner.work - before)
            if (
                is_iteration
                and inner.iterations % (search.model.timeline.n_steps // excerpt.timeline.n_steps) == 0
            ):
                # A whole pass's worth counts as an iteration, or a limit on those would not bound the time.
                yield search.latest.policy
        return inner.best


def _regrets(point: Point) -> Floats:
    """Each step's part of the gap."""
    q, occupancy = point.optimal_q, point.crowd.present[..., None] * point.policy
    losses = occupancy * np.where(occupancy > 0, q.max(axis=-1, keepdims=True) - q, 0)
    return point.crowd.timeline.weights * losses.sum(axis=(1, 2))


def _window(middle: int, length: int, horizon: int) -> Ints:
    return np.clip(middle - length // 2, 0, horizon - length) + np.arange(length)


def _excerpt(model: MeanFieldModel, steps: Ints, initial: Floats, ahead: Floats | None) -> MeanFieldModel:
    """The game of these steps alone. After them come the values `ahead`, or else the terminal reward."""
    fixed, leaves = model.transitions.fixed, model.timeline.leaves

    def transition(h: int, mu: Floats) -> Floats:
        return model.transitions.at(steps.item(h), mu).dense(model.n_states)

    def terminal_reward(mu: Floats) -> Floats:
        return model.reward.terminal(leaves, mu[None])[0]

    return MeanFieldModel(
        len(steps),
        initial,
        model.n_actions,
        transition if fixed is None else np.array([fixed.at(h).dense(model.n_states) for h in steps]),
        Batched(lambda h, mu: model.reward.batch(steps[h], mu)),
        model.coupling,
        None if model.legal is None else model.legal[steps],
        ahead if ahead is not None else terminal_reward if model.reward.has_terminal else None,
        model.discount,
    )
