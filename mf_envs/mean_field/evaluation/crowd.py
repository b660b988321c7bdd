"""The ordinary MDP that one agent faces once the population's policy is fixed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np

from mf_envs import masks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.evaluation.rows import EpisodeRows, LargeMoves, Rows
from mf_envs.mean_field.models.rewards import RewardTables
from mf_envs.mean_field.models.timeline import Timeline
from mf_envs.numerics import sampling, simplex
from mf_envs.numerics.compiling import Unroll

# Smaller batches do not repay the table of running sums.
LARGE_BATCH = 256


class Caveat(NamedTuple):
    """A sentence for a result's message. With `blocks_convergence`, the result is no answer to the game."""

    text: str
    blocks_convergence: bool
    details: Mapping[str, float] = MappingProxyType({})  # figures for the result's own


@dataclass(eq=False)
class Crowd:
    """Exact values and sampled steps both come from here. Arguments are trusted, not checked.

    A node's values are discounted to that node. An action that is not allowed has the reward and the
    Q-values -inf, and all other Q-values are finite. At a `temperature` τ, values include τ times the
    entropy of each choice, and Q-values that of each later one.
    """

    timeline: Timeline
    policy: Floats  # (nodes, S, A), what the population plays
    flow: Floats  # (nodes + 1, S): the start, and then the density after each node
    densities: Floats  # (nodes, S) or (nodes, S, A), as the model's functions saw them
    rows: EpisodeRows
    reward_tables: RewardTables
    terminal: Floats  # (leaves, S) the terminal rewards, or (1, S) if all leaves share them
    unrolled: tuple[Unroll, Unroll]
    large: LargeMoves | None = None
    temperature: float = 0.0

    @cached_property
    def rewards(self) -> Floats:
        """(nodes, S, A), to be read only. No pass needs this array, which is large in a large game."""
        return self.reward_tables.full()

    @property
    def present(self) -> Floats:
        """(nodes, S) the state density at each node."""
        return present(self.timeline, self.flow)

    @property
    def occupancy(self) -> Floats:
        """(nodes, S, A) the population's share in each state and action."""
        return self.present[..., None] * self.policy

    @property
    def visited(self) -> Floats:
        """(nodes, S) how much a choice in each state counts in the regret."""
        return self.present

    @property
    def on_grid(self) -> Self:
        """The crowd itself: its states are discrete already."""
        return self

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        """What its scores leave unsaid. A model may add its own."""
        return ()

    @cached_property
    def allowed(self) -> Mask | None:
        """(nodes, S, A) which actions are legal and pay more than -inf, or None if all are."""
        tables, phases, _ = self.reward_tables
        if tables.min() > -np.inf:
            return None
        allowed = tables > -np.inf
        return np.broadcast_to(allowed, self.policy.shape) if len(tables) == 1 else allowed[phases]

    def with_rewards(self, rewards: Floats) -> Self:
        """This crowd with other rewards (nodes, S, A) and no terminal one. No new action is allowed."""
        rewards = rewards if self.allowed is None else np.where(self.allowed, rewards, -np.inf)
        zeros = np.zeros((1, self.flow.shape[1]))
        tables = RewardTables(np.require(rewards, np.float64, ["C", "W"]), self.timeline.nodes, zeros)
        return replace(self, reward_tables=tables, terminal=zeros)

    def backward(
        self, policy: Floats, flow: Floats, optimal: bool, out: Floats | None = None
    ) -> tuple[Floats, float]:
        """Q-values, optimal or the policy's own, and the regret of those who follow it along `flow`.

        The regret is infinite if they reach an action that is not allowed. The policy's own Q-values
        are then those of the policy kept to the allowed actions.
        """
        # NumPy gets large arrays in huge pages, which Numba's allocator does not.
        q = np.empty(policy.shape) if out is None else out
        return q, self._backward(policy, flow, optimal, q)

    def q_values(self, policy: Floats | None = None) -> Floats:
        """(nodes, S, A) values of an agent who goes on by `policy`, or optimally if that is None."""
        return self.backward(self.policy if policy is None else policy, self.flow, policy is None)[0]

    def deviator_flow(self, policy: Floats) -> Floats:
        """(nodes + 1, S) as `flow`, for one agent who plays `policy` in this crowd."""
        flow = np.zeros_like(self.flow)
        flow[0] = self.flow[0]
        kernels.forward(*self.rows, self.timeline.parents, policy, flow, *self.unrolled)
        return flow

    def deviator_occupancy(self, policy: Floats) -> Floats:
        """(nodes, S, A) how often that agent takes each action in each state, given the node."""
        return present(self.timeline, self.deviator_flow(policy))[:, :, None] * policy

    def value(self, policy: Floats | None = None) -> float:
        """The mean return of one agent who plays `policy`, or the population's own if that is None."""
        flow, table = (self.flow, self.policy) if policy is None else (self.deviator_flow(policy), policy)
        line = self.timeline
        running = kernels.mean_reward(*self.reward_tables, line.parents, line.weights, table, flow)
        if self.temperature:
            entropies = (present(line, flow) * simplex.entropy(table)).sum(axis=1)
            running += self.temperature * float(line.weights @ entropies)
        return running + float(self._leaf_weights @ (flow[-len(line.leaves) :] * self.terminal).sum(axis=1))

    def exploitability(self) -> float:
        return self._backward(self.policy, self.flow, True, np.empty((1, *self.policy.shape[1:])))

    def best_response(self) -> Floats:
        """A deterministic table; among equally good actions it takes the first. Or else the softmax."""
        q = self.q_values()
        if self.temperature:
            return simplex.softmax(q / self.temperature)
        return (q.argmax(axis=-1)[..., None] == np.arange(q.shape[-1])).astype(np.float64)

    def start(self, n: int, rng: np.random.Generator) -> Ints:
        """n first states."""
        return sampling.draw_many(self.flow[0], n, rng)

    def step(
        self, nodes: int | Ints, states: Ints, actions: Ints, rng: np.random.Generator
    ) -> tuple[Ints, Floats]:
        """The next states and rewards of n agents, at one node or each at its own.

        An action that is not allowed is replaced by the first that is. Rewards are not discounted,
        and the last one includes the terminal reward, discounted by one step.
        """
        tables, phases, by_state = self.reward_tables
        rows = states * tables.shape[2] + actions
        if isinstance(nodes, int):
            _, table, term = self._nodes[nodes]
            rewards = table.take(rows)
        else:
            rewards = tables[phases[nodes], states, actions]
        if self.allowed is not None and len(rows) and rewards.min() == -np.inf:
            return self.step(nodes, states, masks.played(actions, self.allowed[nodes, states]), rng)
        if isinstance(nodes, int):
            arrivals, last = self._draw(nodes, rows, rng), nodes >= self._first_paying_leaf
        else:
            arrivals = self._all_rows.draw(self.rows.matrices[nodes] * tables[0].size + rows, rng)
            last = nodes[0] >= self._first_paying_leaf
        if self._pays_by_state:
            rewards += term.take(states) if isinstance(nodes, int) else by_state[nodes, states]
        if last:
            leaves = (nodes - self._first_paying_leaf) % len(self.terminal)
            rewards += self.timeline.discount * self.terminal[leaves, arrivals]
        return arrivals, rewards

    def start_one(self, rng: np.random.Generator) -> int:
        return sampling.draw_successor(*self._start_row, 0, rng.random())

    def step_one(self, node: int, state: int, action: int, rng: np.random.Generator) -> tuple[int, float]:
        """`step` for one agent, without the cost of arrays."""
        (starts, successors, probabilities), table, by_state = self._nodes[node]
        reward = table.item(state, action)
        if reward == -np.inf:
            return self.step_one(node, state, int(np.argmax(table[state] > -np.inf)), rng)
        row = state * table.shape[1] + action
        arrival = sampling.draw_successor(starts, successors, probabilities, row, rng.random())
        if node >= self._first_paying_leaf:
            leaf = (node - self._first_paying_leaf) % len(self.terminal)
            reward += self.timeline.discount * self.terminal.item(leaf, arrival)
        return arrival, reward + by_state.item(state) if self._pays_by_state else reward

    def _backward(self, policy: Floats, flow: Floats, optimal: bool, q: Floats) -> float:
        line, rows, noise, (actions, width) = self.timeline, self.rows, None, self.unrolled
        if self.large is not None and self.large.noise is not None:
            rows, noise, width = self.large.choices, self.large.noise, (0,)
        return kernels.backward.for_size(policy.size // len(policy))(
            *rows,
            noise,
            *self.reward_tables,
            self.terminal,
            line.links,
            policy,
            flow,
            optimal,
            self.temperature or None,
            q,
            actions,
            width,
        )

    def _draw(self, node: int, rows: Ints, rng: np.random.Generator) -> Ints:
        if len(rows) >= LARGE_BATCH and self._running_sums is not None:
            sums, guides = self._running_sums
            matrix = self.rows.matrices[node]
            return sampling.draw_guided(sums[matrix], guides[matrix], rows, rng.random(len(rows)))
        return self._nodes[node][0].draw(rows, rng)

    @property
    def _leaf_weights(self) -> Floats:
        return self.timeline.discount * self.timeline.weights[self.timeline.leaves]

    @cached_property
    def _first_paying_leaf(self) -> int:
        """The first node that a terminal reward follows; past the last node if there is none."""
        return int(self.timeline.leaves[0]) if self.terminal.any() else self.timeline.n_nodes

    @cached_property
    def _pays_by_state(self) -> bool:
        return bool(self.reward_tables.by_state.any())

    @cached_property
    def _running_sums(self) -> tuple[Floats, sampling.Guides] | None:
        """For long dense rows, which a search draws from faster than a scan."""
        n_states, probabilities = self.flow.shape[1], self.rows.probabilities
        if self.rows.successors.size or n_states <= sampling.SHORT_ROW:
            return None
        sums = probabilities.reshape(len(probabilities), -1, n_states).cumsum(axis=-1)
        return sums, sampling.guides_of(sums.reshape(-1, n_states)).reshape(*sums.shape[:2], -1)

    @cached_property
    def _nodes(self) -> list[tuple[Rows, Floats, Floats]]:
        """Each node's transitions, reward table and reward by state, ready for a step."""
        tables, phases, by_state = self.reward_tables
        return [
            (self.rows.at(node), tables[phase], by_state[node % len(by_state)])
            for node, phase in enumerate(phases.tolist())
        ]

    @cached_property
    def _all_rows(self) -> Rows:
        return self.rows.end_to_end()

    @cached_property
    def _start_row(self) -> Rows:
        occupied = np.flatnonzero(self.flow[0])
        return Rows(np.array([0, len(occupied)]), occupied.astype(np.int32), self.flow[0, occupied])


def present(timeline: Timeline, flow: Floats) -> Floats:
    """The densities (nodes, S) at the nodes, from a `flow` that holds those after them."""
    return flow[:-1] if timeline.widest == 1 else flow[timeline.parents + 1]
