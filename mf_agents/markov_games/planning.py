"""Backward induction over cells, with and without the bonus (Algorithm 2, lines 11 to 15)."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mf_agents.markov_games.step_models import StepModel
from mf_agents.planning.stage_games import solve_stage_games
from mf_envs.checks import Floats


@dataclass(frozen=True)
class Bonus:
    """`factor` is α, and `reward_range` bounds one step's reward."""

    factor: float
    reward_range: tuple[float, float]
    horizon: int
    literal: bool

    def __call__(self, model: StepModel, variances: Floats) -> Floats:
        """(C, A, M), given the variances of reward plus next value."""
        if self.literal:
            total = np.minimum(self.factor * model.widths, self.horizon).sum(axis=-1, keepdims=True)
            return np.broadcast_to(total, variances.shape)
        # Bernstein's form: a step whose outcome is certain stops drawing visits after a few.
        low, high = self.reward_range
        width, square = ((model.widths**power).mean(axis=-1, keepdims=True) for power in (1, 2))
        return self.factor * (np.sqrt(variances) * width + (high - low) * square)

    def clip(self, q_values: Floats, h: int) -> Floats:
        """To the range of the remaining return."""
        low, high = self.reward_range
        return np.clip(q_values, (self.horizon - h) * low, (self.horizon - h) * high)


class Plan(NamedTuple):
    """Each step's joint `rules` (C, A) and the `payoffs` (C, A, M) that they solve; first `values` (C, M)."""

    rules: list[Floats]
    payoffs: list[Floats]
    values: Floats


def solve(payoffs: Floats, action_counts: tuple[int, ...], concept: str) -> Floats:
    """`solve_stage_games` with the joint action as one axis: from (n, A, M) to (n, A)."""
    games = payoffs.reshape(len(payoffs), *action_counts, len(action_counts))
    return solve_stage_games(games, concept).reshape(payoffs.shape[:2])


def plan(
    models: Sequence[StepModel], action_counts: tuple[int, ...], concept: str, bonus: Bonus | None
) -> Plan:
    """An equilibrium of the estimated game, in which every player also earns the bonus, if there is one."""
    rules, payoffs, values = [], [], np.zeros((1, len(action_counts)))
    for h, model in reversed(list(enumerate(models))):
        q_values = _backup(model, values, h, bonus, 1)
        rule = solve(q_values, action_counts, concept)
        values = (rule[:, None] @ q_values)[:, 0]
        rules.append(rule)
        payoffs.append(q_values)
    return Plan(rules[::-1], payoffs[::-1], values)


def pessimistic_values(models: Sequence[StepModel], rules: Sequence[Floats], bonus: Bonus) -> Floats:
    """(C, M): the first values of these rules when the bonus is subtracted."""
    values = np.zeros((1, models[0].rewards.shape[-1]))
    for h, model in reversed(list(enumerate(models))):
        values = (rules[h][:, None] @ _backup(model, values, h, bonus, -1))[:, 0]
    return values


def _backup(model: StepModel, values: Floats, h: int, bonus: Bonus | None, sign: int) -> Floats:
    if bonus is None:
        return model.rewards + model.expect(values)
    offsets = values - values.mean(axis=0)
    ahead, offset, square = np.split(model.expect(np.hstack([values, offsets, offsets**2])), 3, axis=-1)
    variances = model.variances + np.maximum(square - offset**2, 0)
    return bonus.clip(model.rewards + ahead + sign * bonus(model, variances), h)


def product_of_marginals(rule: Floats, action_counts: tuple[int, ...]) -> Floats:
    joint = rule.reshape(len(rule), *action_counts)
    players = range(1, joint.ndim)
    marginals = (joint.sum(axis=tuple(j for j in players if j != i), keepdims=True) for i in players)
    return functools.reduce(np.multiply, marginals).reshape(rule.shape)
