"""Solve the copy, try its equilibrium on the real model, correct the copy, and again."""

from collections.abc import Callable

import numpy as np

from mf_agents.planning.mean_field import anderson, ascent
from mf_agents.planning.mean_field.ascent import Ascent
from mf_agents.planning.mean_field.linearised.game import LinearisedGame, correct, count_slopes, evaluate
from mf_agents.planning.mean_field.points import Point
from mf_agents.planning.mean_field.search import Search, Steps
from mf_envs.checks import Floats
from mf_envs.compiling import borrowing, compiled

# The most passes of the copy between two real ones, and the most modelled seconds that they may take.
MOST_PASSES, LONGEST_BURST = 200, 0.02
# Until the copy proves right, a burst takes only these seconds and the work of this many real passes.
SHORT_BURST, REAL_PASSES, GROWTH = 1e-3, 2, 4
# The copy is solved to this share of the real gap, and to a smaller one once it has proved right.
ROUGH_SHARE, FINEST_SHARE = 0.2, 1e-6
# The copy is right while the real gap is within this factor of its own.
AGREEMENT = 3.0
# The wrong copies in a row to put up with, and the most that dense slopes add to that while they are learnt.
PATIENCE, MOST_LEARNING = 4, 16
# Anderson acceleration goes on while the gap halves within this many passes. Its step sizes take turns.
HALVING_PASSES, STEP_SIZES = 8, (0.5, 0.17, 1.5)

_ascent_step = ascent.step.serial


class CopySolver:
    """The method that works on a linearised copy. Each policy that it yields is the end of a burst there.

    Attributes:
        is_stuck: Whether the last burst fell short on a copy that was right. Then the game is to blame.
    """

    def __init__(self, search: Search, game: LinearisedGame, new_ascent: Callable[[], Ascent]) -> None:
        self._search, self._game, self._new_ascent, self.is_stuck = search, game, new_ascent, False

    def steps(self, start: Point) -> Steps[None]:
        search, game = self._search, self._game
        n_dense = max(game.of_reward.dense_slopes.shape[1], game.of_transition.dense_slopes.shape[1])
        one_pass = search.costs.linearised_pass(count_slopes(game))
        shortest = duration = SHORT_BURST + REAL_PASSES * search.costs.evaluation
        stake = search.scale.stake if start.policy.size <= anderson.FEW_ENTRIES else 0.0
        point = best = start
        position, climb = start.policy.copy(), self._new_ascent()
        gap, share, mark, wrong = start.gap, ROUGH_SHARE, start.gap, 0
        while wrong < PATIENCE + min(n_dense, MOST_LEARNING) and correct(game, search.model, point.crowd):
            target, policy = max(search.tolerance / AGREEMENT, share * gap), position.copy()
            most_passes = int(min(MOST_PASSES, min(duration, LONGEST_BURST) / one_pass + 2))
            copy_gap, passes = _burst(game, position, policy, climb, stake, target, most_passes)
            yield search.costs.in_calls(passes * one_pass)
            point = yield policy
            is_right = point.gap < AGREEMENT * max(copy_gap, target)
            self.is_stuck = is_right and copy_gap > target
            duration = GROWTH * duration if is_right else shortest
            share = max(
                min(share / 100 if is_right else ROUGH_SHARE * point.gap / gap, ROUGH_SHARE), FINEST_SHARE
            )
            mark, wrong = (point.gap, 0) if point.gap < mark / 2 else (mark, wrong + (not is_right))
            if point.gap > best.gap and not is_right:
                position, climb, gap = best.policy.copy(), self._new_ascent(), best.gap
            else:
                best, gap = search.better(best, point), point.gap


@compiled
def _burst(
    game: LinearisedGame,
    position: Floats,
    best: Floats,
    climb: Ascent,
    stake: float,
    target: float,
    most_passes: int,
) -> tuple[float, int]:
    """Ascend on the copy from `position`, which moves. Return the gap of the `best` policy, and the passes.

    Unless `stake` is zero, Anderson acceleration gets a turn each time that the passes have doubled.
    """
    policy, q = position, np.empty_like(position)
    gap, least_gap = evaluate(game, policy, q), np.inf
    passes, next_turn, turns = 1, 2, 0
    while passes < most_passes and least_gap > target:
        _ascent_step(climb, policy, q, gap)
        policy, q = q, policy
        gap, passes = evaluate(game, policy, q), passes + 1
        if gap < least_gap:
            least_gap = gap
            _copy(policy, best)
        if stake and passes >= next_turn and least_gap > target:
            reached, spent = _extrapolate(game, best, STEP_SIZES[turns % len(STEP_SIZES)] / stake, target)
            if reached < least_gap / 3:
                _copy(best, policy)
                gap = evaluate(game, policy, q)
            least_gap, passes = reached, passes + spent
            next_turn, turns = 2 * passes, turns + 1
    _copy(policy, position)
    return least_gap, passes


@compiled
def _extrapolate(game: LinearisedGame, best: Floats, step_size: float, target: float) -> tuple[float, int]:
    """Improve `best` by Anderson acceleration. Return its gap, and the passes."""
    history, policy, q = anderson.starting_at(best), best, np.empty_like(best)
    least_gap = mark = evaluate(game, policy, q)
    passes = waited = 0
    while waited < HALVING_PASSES and least_gap > target:
        policy = anderson.projection_step(history, policy, q, step_size)
        gap, passes = evaluate(game, policy, q), passes + 1
        mark, waited = (gap, 0) if gap < mark / 2 else (mark, waited + 1)
        if gap < least_gap:
            least_gap = gap
            _copy(policy, best)
    return least_gap, passes


@borrowing
def _copy(source: Floats, target: Floats) -> None:
    for node in range(len(source)):
        for s in range(source.shape[1]):
            for a in range(source.shape[2]):
                target[node, s, a] = source[node, s, a]
