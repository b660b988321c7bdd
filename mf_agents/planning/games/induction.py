"""Backward induction in a finite-horizon Markov game.

A step has C states, which may differ in number between steps, J joint actions and M players.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mf_agents.planning.stage_games import solve_stage_games
from mf_envs.checks import Floats

# From a step and the next step's values (C′, M) to its Q-values (C, J, M). A bonus or a clip goes here.
QValues = Callable[[int, Floats], Floats]
# From a step and its Q-values to each state's joint distribution (C, J) and the players' values (C, M).
Play = Callable[[int, Floats], tuple[Floats, Floats]]


@dataclass(frozen=True, eq=False)
class GamePlan:
    """Each step's joint `rules` (C, J) and Q-values `q` (C, J, M), and the first step's `values` (C, M)."""

    rules: tuple[Floats, ...]
    q: tuple[Floats, ...]
    values: Floats


def backward_induction(q_values: QValues, play: Play, horizon: int, final_values: Floats) -> GamePlan:
    """Play each step's stage games, last step first. `final_values` (C, M) follow the last step."""
    rules, q, values = [], [], final_values
    for h in reversed(range(horizon)):
        q.append(q_values(h, values))
        rule, values = play(h, q[-1])
        rules.append(rule)
    return GamePlan(tuple(rules[::-1]), tuple(q[::-1]), values)


def equilibrium_play(
    action_counts: tuple[int, ...], concept: str, legal: Sequence[Sequence[ArrayLike]] | None = None
) -> Play:
    """An equilibrium of every stage game, which makes the plan a Markov perfect equilibrium.

    `legal[h]` holds the booleans (C, Aᵢ) of each player's legal actions at step h.
    """

    def play(h: int, q: Floats) -> tuple[Floats, Floats]:
        games = q.reshape(len(q), *action_counts, len(action_counts))
        rule = solve_stage_games(games, concept, None if legal is None else legal[h]).reshape(q.shape[:2])
        return rule, _values(rule, q)

    return play


def fixed_play(rules: Sequence[Floats]) -> Play:
    """The given joint distributions (C, J), which makes backward induction evaluate them."""
    return lambda h, q: (rules[h], _values(rules[h], q))


def product_of_marginals(rule: Floats, action_counts: tuple[int, ...]) -> Floats:
    """Joint distributions (C, J) with the correlation between the players dropped."""
    joint = rule.reshape(len(rule), *action_counts)
    players = range(1, joint.ndim)
    marginals = (joint.sum(axis=tuple(j for j in players if j != i), keepdims=True) for i in players)
    return functools.reduce(np.multiply, marginals).reshape(rule.shape)


def _values(rule: Floats, q: Floats) -> Floats:
    return (rule[:, None] @ q)[:, 0]
