"""The crowd of a stationary game: one node that leads to itself, at a discount."""

import numpy as np

from mf_envs import masks
from mf_envs.checks import Floats
from mf_envs.compiling import compiled
from mf_envs.mean_field import kernels
from mf_envs.mean_field.crowd import Crowd
from mf_envs.mean_field.markov_chains import chain_of

# Residuals above this share of the quantities' size mean that a solve has failed.
RESIDUAL = 1e-9
# An action must be better by this share of the values' size, or policy iteration would chase rounding.
TIE = 2e-15


class StationaryCrowd(Crowd):
    """Both rows of `flow` are the invariant density, from which an agent starts."""

    _optimal_values: Floats | None = None

    def _backward(self, policy: Floats, flow: Floats, optimal: bool, q: Floats) -> float:
        """The policy's values by a linear solve; the optimal ones, once, by policy iteration from there."""
        discount, rows, rewards = self.timeline.discount, self.rows.at(0), self.reward_tables.at(0)
        rule, n_states = policy[0], len(rewards)
        solved, backed_up = np.empty((2, n_states)), np.empty((3, n_states))
        no_term = np.zeros(n_states)

        def evaluate(rule: Floats) -> Floats:
            return chain_of(rows, rule).values(_mean_rewards(rule, rewards), discount)

        def back_up(rule: Floats, optimal: bool) -> None:
            ahead = discount * solved
            kernels.back_up(
                *rows, rewards, no_term, rule, ahead, optimal, q[0], backed_up, 0, n_states, *self.unrolled
            )

        def require_solved(kind: int) -> None:
            if not _agree(solved[kind], backed_up[kind], RESIDUAL):
                raise FloatingPointError(
                    "the values of this stationary game overflowed, or miss Bellman's equation"
                )

        all_allowed = _mean_rewards(rule, rewards).min() > -np.inf
        kept = rule if all_allowed else masks.restricted(rule, rewards > -np.inf)
        known = self._optimal_values
        solved[:] = evaluate(kept) if known is None or not optimal else known
        if known is None:
            # A pure policy has just been evaluated, so the iteration can hold on to it.
            greedy = kept * (kept == 1) if np.count_nonzero(kept) == n_states else np.zeros(rule.shape)
            for _ in range(n_states + 100):
                back_up(rule, optimal=True)
                if not _improve(greedy, q[0], TIE / (1 - discount) ** 0.5):
                    break
                solved[0] = evaluate(greedy)
            require_solved(0)
            self._optimal_values = solved[0].copy()
        else:
            solved[0] = known
            back_up(rule, optimal=True)
        regret = kernels.mean_loss(flow[0], backed_up[2]) / (1 - discount)
        if not optimal:
            back_up(kept, optimal=False)
            require_solved(1)
        return regret

    def deviator_flow(self, policy: Floats) -> Floats:
        """In both rows, the discounted share of its time that a deviator spends in each state."""
        discount = self.timeline.discount
        visits = chain_of(self.rows.at(0), policy[0]).visits(self.flow[0].copy(), discount)
        return np.tile((1 - discount) * visits, (2, 1))


@compiled
def _mean_rewards(rule: Floats, rewards: Floats) -> Floats:
    means = np.zeros(len(rule))
    for state in range(len(rule)):
        for action in range(rule.shape[1]):
            if rule[state, action] > 0:
                means[state] += rule[state, action] * rewards[state, action]
    return means


@compiled
def _improve(greedy: Floats, q: Floats, tie: float) -> bool:
    """Switch a pure rule (S, A), or one of zeros, to the best actions. Say whether any changed."""
    changed = False
    for state in range(len(q)):
        best, held = q[state].argmax(), greedy[state].argmax()
        if greedy[state, held] == 0 or q[state, best] > q[state, held] + tie * abs(q[state, best]):
            greedy[state, held] = 0.0
            greedy[state, best], changed = 1.0, True
    return changed


@compiled
def _agree(solved: Floats, backed_up: Floats, tolerance: float) -> bool:
    """Whether a Bellman backup leaves the values as they were."""
    size = 0.0
    for value in solved:
        size = max(size, abs(value))
    for state in range(len(solved)):
        if not abs(backed_up[state] - solved[state]) <= tolerance * size + 1e-300:
            return False
    return True
