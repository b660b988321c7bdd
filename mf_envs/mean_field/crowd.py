"""The ordinary MDP that one agent faces once the population's policy is fixed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mf_envs import simplex
from mf_envs.checks import Floats, Ints
from mf_envs.compiling import Unroll
from mf_envs.markov_games.kernels import draw_rows
from mf_envs.mean_field import kernels
from mf_envs.mean_field.transitions import EpisodeRows, Rows

# Smaller batches do not repay the table of running sums.
LARGE_BATCH = 256


@dataclass(eq=False)
class Crowd:
    """Exact values and sampled steps both come from here. Arguments are trusted, not checked."""

    policy: Floats  # (H, S, A), what the population plays
    flow: Floats  # (H + 1, S), with the density after the last step
    densities: Floats  # (H, S) or (H, S, A), as the model's functions saw them
    rows: EpisodeRows
    rewards: Floats  # (H, S, A)
    unrolled: tuple[Unroll, Unroll]

    def backward(self, policy: Floats, flow: Floats, optimal: bool) -> tuple[Floats, float]:
        """Q-values, optimal or the policy's own, and the regret of those who follow it along `flow`."""
        return kernels.backward(*self.rows, self.rewards, policy, flow, optimal, *self.unrolled)

    def q_values(self, policy: Floats | None = None) -> Floats:
        """(H, S, A) values of an agent who goes on by `policy`, or optimally if that is None."""
        return self.backward(self.policy if policy is None else policy, self.flow, policy is None)[0]

    def deviator_flow(self, policy: Floats) -> Floats:
        """(H + 1, S) state distributions of one agent who plays `policy` in this crowd."""
        flow = np.zeros_like(self.flow)
        flow[0] = self.flow[0]
        kernels.push_all(*self.rows, policy, flow, *self.unrolled)
        return flow

    def deviator_occupancy(self, policy: Floats) -> Floats:
        """(H, S, A) how often that agent takes each action in each state."""
        return self.deviator_flow(policy)[:-1, :, None] * policy

    def return_range(self) -> float:
        """The spread of the returns that are possible in this crowd."""
        rewards = self.rewards.reshape(len(self.rewards), -1)
        return float((rewards.max(axis=1) - rewards.min(axis=1)).sum())

    def value(self, policy: Floats | None = None) -> float:
        """The mean return of one agent who plays `policy`, or the population's own if that is None."""
        flow, table = (self.flow, self.policy) if policy is None else (self.deviator_flow(policy), policy)
        return float(np.einsum("hs,hsa,hsa->", flow[:-1], table, self.rewards))

    def exploitability(self) -> float:
        return self.backward(self.policy, self.flow, True)[1]

    def best_response(self) -> Floats:
        """A deterministic table; among equally good actions it takes the first."""
        q = self.q_values()
        return (q.argmax(axis=-1)[..., None] == np.arange(q.shape[-1])).astype(np.float64)

    def start(self, n: int, rng: np.random.Generator) -> Any:
        """n first states."""
        return simplex.draw_many(self.flow[0], n, rng)

    def step(self, h: int, states: Any, actions: Ints, rng: np.random.Generator) -> tuple[Any, Floats]:
        """The next states and rewards of n agents."""
        rows = states * self.rewards.shape[2] + actions
        if len(rows) >= LARGE_BATCH and self._running_sums is not None:
            sums = self._running_sums[h % len(self._running_sums)]
            return draw_rows(sums, rows, rng.random(len(rows))), self.rewards[h].take(rows)
        return self._steps[h].draw(rows, rng), self.rewards[h].take(rows)

    def start_one(self, rng: np.random.Generator) -> Any:
        return kernels.draw_successor(*self._start_row, 0, rng.random())

    def step_one(self, h: int, state: Any, action: int, rng: np.random.Generator) -> tuple[Any, float]:
        """`step` for one agent, without the cost of arrays."""
        starts, successors, chances = self._steps[h]
        row = state * self.rewards.shape[2] + action
        successor = kernels.draw_successor(starts, successors, chances, row, rng.random())
        return successor, self.rewards.item(h, state, action)

    @cached_property
    def _running_sums(self) -> Floats | None:
        """For long dense rows, which a search draws from faster than a scan."""
        n_states, chances = self.flow.shape[1], self.rows.chances
        if self.rows.successors.size or n_states <= kernels.SHORT_ROW:
            return None
        return chances.reshape(len(chances), -1, n_states).cumsum(axis=-1)

    @cached_property
    def _steps(self) -> list[Rows]:
        return [self.rows.at(h) for h in range(len(self.rewards))]

    @cached_property
    def _start_row(self) -> Rows:
        occupied = np.flatnonzero(self.flow[0])
        return Rows(np.array([0, len(occupied)]), occupied.astype(np.int32), self.flow[0, occupied])
