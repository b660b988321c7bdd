"""Compiled loops over transitions in compressed rows, where row s*A + a lists successors and probabilities.

`starts`, `successors` and `probabilities` are the three CSR arrays. Dense rows have no `successors`.
Over an episode each array has a leading axis, and node n uses entry `matrices[n]` of it, or the only one.
`actions` and `width` may fix the number of actions and the length of every row (see `Unroll`).
Indices are unsigned in the inner loops, which spares the test for negative ones.
"""

import numpy as np
from numba import prange

from mf_envs.checks import EXACT_SUM, SUM_TOLERANCE, Floats, Ints, Mask
from mf_envs.mean_field.models.timeline import Links
from mf_envs.numerics.compiling import Threaded, Unroll, borrowing, compiled
from mf_envs.numerics.sampling import Successors

# Threads share out the states in blocks of this many.
BLOCK = 256
# The exponential of anything lower is nearly subnormal, which is slow.
LOWEST_LOGIT = -700.0

# If there is one, the rows lead to afterstates, and this sparse matrix leads on (see `LargeMoves`).
Noise = tuple[Ints, Successors, Floats, Unroll] | None


@borrowing
def first_bad_row(starts: Ints, probabilities: Floats, legal: Mask) -> int:
    """The first row that is no distribution, or -1. Rounding is divided out in place.

    The rows that `legal` rules out, if it is not empty, are set to zero.
    """
    for row in range(len(starts) - 1):
        entries = probabilities[starts[row] : starts[row + 1]]
        if len(legal) and not legal[row]:
            entries.fill(0.0)
            continue
        total, negatives = 0.0, 0
        for k in range(len(entries)):
            total += entries[k]
            negatives += entries[k] < 0
        error = abs(total - 1)
        if negatives or not error <= SUM_TOLERANCE:
            return row
        if error > EXACT_SUM:
            for k in range(len(entries)):
                entries[k] /= total
    return -1


@compiled
def all_finite(values: Floats) -> bool:
    """`np.isfinite(values).all()`, at a fifth of the cost for the small arrays of most games."""
    others = 0
    for k in range(len(values)):
        others += not abs(values[k]) < np.inf
    return others == 0


@borrowing
def _span(starts: Ints, row: int, width: Unroll) -> tuple[np.uint64, np.uint64]:
    """Where a row begins, and its length."""
    if len(width):
        return np.uint64(row * len(width)), np.uint64(len(width))
    return np.uint64(starts[row]), np.uint64(starts[row + 1] - starts[row])


@borrowing
def push(
    starts: Ints,
    successors: Successors,
    probabilities: Floats,
    rule: Floats,
    present: Floats,
    arrivals: Floats,
    actions: Unroll,
    width: Unroll,
) -> None:
    """Add to `arrivals` (S,) what moves there from `present` (S,) under the decision rule (S, A)."""
    n_states, n_actions = len(rule), len(actions) or rule.shape[1]
    for state in range(n_states):
        for action in range(n_actions):
            mass = present[state] * rule[state, action]
            if mass == 0:
                continue
            first, length = _span(starts, state * n_actions + action, width)
            if len(successors):
                for k in range(length):
                    arrivals[np.uint32(successors[first + k])] += mass * probabilities[first + k]
            else:
                for k in range(length):
                    arrivals[k] += mass * probabilities[first + k]


@borrowing
def push_if_valid(
    starts: Ints,
    successors: Successors,
    probabilities: Floats,
    legal: Mask,
    policy: Floats,
    flow: Floats,
    node: int,
    parent: int,
    actions: Unroll,
    width: Unroll,
) -> bool:
    """One node of `forward`, unless a row of probabilities[node] is bad."""
    if first_bad_row(starts, probabilities[node], legal) >= 0:
        return False
    push(
        starts,
        successors,
        probabilities[node],
        policy[node],
        flow[parent + 1],
        flow[node + 1],
        actions,
        width,
    )
    return True


@borrowing
def forward(
    starts: Ints,
    successors: Successors,
    probabilities: Floats,
    matrices: Ints,
    parents: Ints,
    policy: Floats,
    flow: Floats,
    actions: Unroll,
    width: Unroll,
) -> None:
    """Add to flow[n + 1] what moves there from the density at each node n."""
    for node in range(len(policy)):
        matrix, pattern = matrices[node], matrices[node] % len(starts)
        present, arrivals = flow[parents[node] + 1], flow[node + 1]
        rows = starts[pattern], successors[pattern], probabilities[matrix]
        push(*rows, policy[node], present, arrivals, actions, width)


@borrowing
def _row_means(
    starts: Ints,
    successors: Successors,
    probabilities: Floats,
    width: Unroll,
    values: Floats,
    means: Floats,
    block: int,
) -> None:
    """`expect` for one block of sparse rows."""
    for row in range(np.uint64(block * BLOCK), np.uint64(min((block + 1) * BLOCK, len(means)))):
        first, length = _span(starts, int(np.int64(row)), width)
        mean = 0.0
        for k in range(length):
            mean += probabilities[first + k] * values[np.uint32(successors[first + k])]
        means[row] = mean


@compiled
def _count_blocks(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK


@Threaded
def gather(
    starts: Ints,
    origins: Successors,
    probabilities: Floats,
    matrices: Ints,
    width: Unroll,
    noise: Noise,
    parents: Ints,
    policy: Floats,
    flow: Floats,
) -> None:
    """`forward` over the transposed matrices, whose row s lists the rows that lead to state s.

    No two states then write to one entry, so threads can share them out.
    """
    n_nodes, n_states, n_actions = policy.shape
    occupancy, chosen = np.empty(n_states * n_actions), np.empty(starts.shape[1] - 1)
    for node in range(n_nodes):
        matrix, present, arrivals = matrices[node], flow[parents[node] + 1], flow[node + 1]
        rule, first, rows, weights = policy[node], starts[matrix], origins[matrix], probabilities[matrix]
        for state in prange(n_states):
            for action in range(n_actions):
                occupancy[np.uint64(state * n_actions + action)] = present[state] * rule[state, action]
        reached = arrivals if noise is None else chosen
        for block in prange(_count_blocks(len(reached))):
            _row_means(first, rows, weights, width, occupancy, reached, block)
        if noise is not None:
            noise_starts, afterstates, shares, noise_width = noise
            for block in prange(_count_blocks(n_states)):
                _row_means(noise_starts, afterstates, shares, noise_width, chosen, arrivals, block)


@borrowing
def back_up(
    starts: Ints,
    successors: Successors,
    probabilities: Floats,
    rewards: Floats,
    state_rewards: Floats,
    rule: Floats,
    ahead: Floats,
    optimal: bool,
    q: Floats,
    values: Floats,
    first_state: int,
    stop_state: int,
    actions: Unroll,
    width: Unroll,
) -> None:
    """One Bellman backup of the optimal values and of the rule's own, for a range of states.

    `ahead` holds the two discounted values of each successor. This fills `q` (S, A) with one kind
    of Q-values, and `values` (3, S) with the two values and the rule's mean disadvantage V* - Q*.
    """
    n_actions = len(actions) or rule.shape[1]
    best_ahead, own_ahead = ahead[0], ahead[1]
    for state in range(np.uint64(first_state), np.uint64(stop_state)):
        best = highest_own = -np.inf
        mass = own = loss = forbidden = 0.0
        for action in range(n_actions):
            first, length = _span(starts, int(np.int64(state)) * n_actions + action, width)
            best_q = own_q = 0.0
            if len(successors):
                for k in range(length):
                    target = np.uint32(successors[first + k])
                    best_q += probabilities[first + k] * best_ahead[target]
                    own_q += probabilities[first + k] * own_ahead[target]
            else:
                for k in range(length):
                    best_q += probabilities[first + k] * best_ahead[k]
                    own_q += probabilities[first + k] * own_ahead[k]
            reward, share = rewards[state, action] + state_rewards[state], rule[state, action]
            best_q, own_q = best_q + reward, own_q + reward
            q[state, action] = best_q if optimal else own_q
            if best_q == -np.inf:
                forbidden += share
                continue
            # A better action adds to the disadvantage of all those before it.
            top = max(best, best_q)
            loss += share * (top - best_q) + (mass * (top - best) if mass > 0 else 0.0)
            best, highest_own, mass, own = top, max(highest_own, own_q), mass + share, own + share * own_q
        if forbidden > 0:
            # With the value of the rule kept to the allowed actions, earlier Q-values still rank theirs.
            own, loss = own / mass if mass > 0 else highest_own, np.inf
        values[0, state], values[1, state], values[2, state] = best, own, loss


@borrowing
def soften(
    q: Floats, rule: Floats, temperature: float, values: Floats, first_state: int, stop_state: int
) -> None:
    """Turn the `values` of `back_up` into those at a temperature τ, given the optimal Q-values.

    The optimal value is τ log Σ exp(Q / τ), and the rule's own gains τ times its entropy. Its disadvantage
    is τ KL(rule ‖ softmax(Q / τ)), summed from terms that are never negative, so a tiny one keeps its digits.
    """
    for state in range(first_state, stop_state):
        best, total = values[0, state], 0.0
        for action in range(q.shape[1]):
            total += np.exp(max((q[state, action] - best) / temperature, LOWEST_LOGIT))
        log_total, entropy, loss = np.log(total), 0.0, 0.0
        for action in range(q.shape[1]):
            share, logit = rule[state, action], (q[state, action] - best) / temperature - log_total
            if q[state, action] == -np.inf:
                continue
            log_share = np.log(share) if share > 0 else LOWEST_LOGIT
            excess = log_share - logit
            entropy -= share * log_share
            if abs(excess) < 1e-4:
                loss += share * excess * excess * (1 / 2 - excess / 6)
            else:
                loss += share * (excess - 1) + np.exp(max(logit, LOWEST_LOGIT))
        values[0, state] = best + temperature * log_total
        values[1, state] += temperature * entropy
        if values[2, state] < np.inf:
            values[2, state] = temperature * loss


@borrowing
def mean_loss(density: Floats, losses: Floats) -> float:
    """The mean of `losses` (S,), in which an infinite one counts only where it is reached."""
    total = 0.0
    for state in range(len(density)):
        total += density[state] * losses[state] if density[state] > 0 else 0.0
    return total


@borrowing
def look_ahead(
    values: Floats,
    first: int,
    stop: int,
    branching: Floats,
    terminal: Floats,
    discount: float,
    ahead: Floats,
    first_state: int,
    stop_state: int,
) -> None:
    """Fill `ahead` (2, S) with the discounted mean values of the children first … stop-1, or `terminal`."""
    for kind in range(2):
        for state in range(np.uint64(first_state), np.uint64(stop_state)):
            ahead[kind, state] = discount * terminal[state] if first == stop else 0.0
        for child in range(first, stop):
            weight, slot = discount * branching[child], child % len(values)
            for state in range(np.uint64(first_state), np.uint64(stop_state)):
                ahead[kind, state] += weight * values[slot, kind, state]


@Threaded
def backward(
    starts: Ints,
    successors: Successors,
    probabilities: Floats,
    matrices: Ints,
    noise: Noise,
    tables: Floats,
    phases: Ints,
    state_rewards: Floats,
    terminal: Floats,
    links: Links,
    policy: Floats,
    flow: Floats,
    optimal: bool,
    temperature: float | None,
    q: Floats,
    actions: Unroll,
    width: Unroll,
) -> float:
    """The regret of agents who follow `policy` along `flow`.

    That is the mean disadvantage of the actions taken, so it suffers no cancellation and is never
    negative. `q` gets the optimal Q-values or the policy's own; if it has one row, those of node 0.
    With None as the `temperature`, the kernel is compiled without that case.
    """
    n_nodes, n_states = policy.shape[:2]
    parents, first_children, branching, weights, discount, widest = links
    # Only two steps' nodes are needed at a time, so their values share a ring of slots.
    values, ahead = np.empty((2 * widest, 3, n_states)), np.empty((2, n_states))
    chosen = ahead if noise is None else np.empty((2, len(noise[0]) - 1))
    losses, regret = np.empty(_count_blocks(n_states)), 0.0
    if temperature is not None:
        optimal_q = np.empty(policy.shape[1:])
    # New memory is slow at its first touch. In the sweep, the other threads would wait for that.
    for node in prange(len(q)):
        q[node, 0, 0] = 0.0
    for node in range(n_nodes - 1, -1, -1):
        last, present = terminal[(node - n_nodes) % len(terminal)], flow[parents[node] + 1]
        first_child, stop_child = first_children[node], first_children[node + 1]
        for block in prange(len(losses)):
            first, stop = block * BLOCK, min((block + 1) * BLOCK, n_states)
            look_ahead(values, first_child, stop_child, branching, last, discount, ahead, first, stop)
        if noise is not None:
            noise_starts, arrivals, shares, noise_width = noise
            for block in prange(_count_blocks(chosen.shape[1])):
                for kind in range(2):
                    _row_means(noise_starts, arrivals, shares, noise_width, ahead[kind], chosen[kind], block)
        matrix, pattern, here = matrices[node], matrices[node] % len(starts), values[node % len(values)]
        for block in prange(len(losses)):
            first, stop = block * BLOCK, min((block + 1) * BLOCK, n_states)
            rows = starts[pattern], successors[pattern], probabilities[matrix]
            paid, rule = (tables[phases[node]], state_rewards[node % len(state_rewards)]), policy[node]
            back_up(*rows, *paid, rule, chosen, optimal, q[node % len(q)], here, first, stop, actions, width)
            if temperature is not None:
                if not optimal:
                    back_up(*rows, *paid, rule, chosen, True, optimal_q, here, first, stop, actions, width)
                soften(q[node % len(q)] if optimal else optimal_q, rule, temperature, here, first, stop)
            losses[block] = mean_loss(present[first:stop], here[2, first:stop])
        for loss in losses:
            regret += loss if loss == np.inf else weights[node] * loss
    return regret


@compiled
def expect(starts: Ints, successors: Successors, probabilities: Floats, values: Floats) -> Floats:
    """Each row's mean of `values`."""
    means = np.empty(len(starts) - 1)
    for row in range(len(means)):
        first, length = _span(starts, row, ())
        mean = 0.0
        if len(successors):
            for k in range(length):
                mean += probabilities[first + k] * values[np.uint32(successors[first + k])]
        else:
            for k in range(length):
                mean += probabilities[first + k] * values[k]
        means[row] = mean
    return means


@borrowing
def mean_reward(
    tables: Floats,
    phases: Ints,
    state_rewards: Floats,
    parents: Ints,
    weights: Floats,
    policy: Floats,
    flow: Floats,
) -> float:
    """The weighted sum over the nodes of the mean reward of agents who follow `policy` along `flow`."""
    total = 0.0
    for node in range(len(policy)):
        table, by_state = tables[phases[node]], state_rewards[node % len(state_rewards)]
        present, earned = flow[parents[node] + 1], 0.0
        for state in range(len(present)):
            for action in range(policy.shape[2]):
                if present[state] > 0 and policy[node, state, action] > 0:
                    reward = table[state, action] + by_state[state]
                    earned += present[state] * (policy[node, state, action] * reward)
        total += earned if earned == -np.inf else weights[node] * earned
    return total
