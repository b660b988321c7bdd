"""What the baselines read from episodes: one player's share, the masks and the visits."""

import math
from dataclasses import dataclass

import numpy as np

from mf_agents.core.messages import known_masks
from mf_agents.core.messages.replies import PlayedSteps, ProbeEpisodes
from mf_agents.core.messages.specs import MeanFieldSpec
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.models.timeline import Timeline
from mf_envs.numerics import simplex
from mf_envs.storage import Storable

# States that no episode reached get this much weight, so that they average the responses evenly.
UNSEEN = 1e-9


@dataclass(frozen=True, eq=False)
class Trajectories(Storable, tag="trajectories"):
    """n episodes of H steps, as one player saw them.

    Attributes:
        inputs: States (n, H + 1), or flat observations (n, H + 1, D).
        actions: (n, H), or (n, H, D) on the control env.
        rewards: (n, H), undiscounted.
        nodes: (n, H + 1) rows of a policy's table: steps, or histories of shocks.
        masks: (n, H + 1, A) the allowed actions.
        played: (n, H) whether the player took the step, which it does not after an early end.
        continues: (n, H) whether the value of what follows the step counts. It does at a truncation.
    """

    inputs: np.ndarray
    actions: np.ndarray
    rewards: Floats
    nodes: Ints
    masks: Mask
    played: Mask
    continues: Mask

    @classmethod
    def of(
        cls,
        inputs: np.ndarray,
        actions: np.ndarray,
        rewards: Floats,
        masks: Mask,
        played: Mask | None = None,
        nodes: Ints | None = None,
        stationary: bool = False,
    ) -> "Trajectories":
        """`played` and `nodes` are (n, H) as in a reply, or None. `masks` may be broadcast."""
        n, horizon = rewards.shape
        played = np.ones((n, horizon), dtype=bool) if played is None else played
        continues = np.column_stack([played[:, 1:] & played[:, :-1], played[:, -1] & stationary])
        return cls(
            np.ascontiguousarray(inputs),
            np.ascontiguousarray(actions),
            rewards.astype(np.float64, order="C"),
            path_of(nodes, n, horizon, stationary),
            np.array(np.broadcast_to(masks, (n, horizon + 1, masks.shape[-1])), order="C"),
            played,
            continues,
        )

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, episodes: slice | Mask) -> "Trajectories":
        return Trajectories(*(array[episodes] for array in vars(self).values()))

    def followed_by(self, later: "Trajectories") -> "Trajectories":
        return Trajectories(*map(np.concatenate, zip(vars(self).values(), vars(later).values(), strict=True)))

    def mean_return(self) -> float:
        return float(self.rewards.sum(axis=1).mean())


def path_of(nodes: Ints | None, n: int, horizon: int, stationary: bool) -> Ints:
    """The nodes (n, H + 1) of n episodes. The last step's node stands after it too."""
    if nodes is None:
        nodes = np.broadcast_to(0 if stationary else np.arange(horizon), (n, horizon))
    return np.ascontiguousarray(np.column_stack([nodes, nodes[:, -1]]))


def played_steps(lengths: Ints | None, horizon: int) -> Mask | None:
    return None if lengths is None else np.arange(horizon) < lengths[:, None]


@dataclass(frozen=True, eq=False)
class RewardMoments(Storable, tag="reward-moments"):
    """The mean and the variance of each step's reward over all episodes so far."""

    episodes: int
    means: Floats
    variances: Floats

    def updated(self, rewards: Floats) -> "RewardMoments":
        episodes = self.episodes + len(rewards)
        share, shift = len(rewards) / episodes, rewards.mean(axis=0) - self.means
        variances = (1 - share) * (self.variances + share * shift**2) + share * rewards.var(axis=0)
        return RewardMoments(episodes, self.means + share * shift, variances)

    def standardise(self, episodes: Trajectories, discount: float) -> np.ndarray:
        """Rewards (n, H) less each step's mean, in standard deviations, so that values stay near 1.

        No best action changes, since every episode loses the same. One that ends early loses the means
        of its missing steps at its last one, and a stationary game has one mean for all steps.
        """
        stationary = episodes.continues[:, -1].any()
        centred = episodes.rewards - episodes.rewards.mean(axis=None if stationary else 0)
        if not episodes.played.all():
            for h in reversed(range(1, centred.shape[1])):
                centred[:, h - 1] += discount * centred[:, h] * ~episodes.played[:, h]
        return (centred / (math.sqrt(self.variances.mean()) or 1.0)).astype(np.float32)


def first_masks(spec: MeanFieldSpec) -> Mask:
    """The (nodes, S, A) actions that count as allowed before any episode."""
    if spec.mode == "control":
        raise ValueError('of the baselines only "ppo" applies to mode="control"; this needs mode="probe"')
    return spec.uniform() > 0


def first_occupancy(spec: MeanFieldSpec) -> Floats:
    """What the uniform start adds to the average of fictitious play, as (nodes, S, A).

    In a stationary game it counts as a whole response. A mere trace of it would join the parts of the
    chain by leaks, and those would decide where the population settles.
    """
    return spec.uniform() * (1 / spec.n_states if spec.stationary else UNSEEN)


def whole_games(spec: MeanFieldSpec, episodes: float) -> int:
    """The size of a request for about this many episodes. An N-agent env plays N at a time."""
    game = spec.n_agents or 1
    return min(game * math.ceil(episodes / game), spec.max_episodes)


def probe_trajectories(spec: MeanFieldSpec, reply: ProbeEpisodes, allowed: Mask) -> Trajectories:
    """The reply by grid cell. The masks that it shows replace the older ones in `allowed` (nodes, S, A)."""
    steps = PlayedSteps.of(spec, reply)
    allowed[:] = known_masks.with_shown(allowed, steps)
    n, horizon = steps.played.shape
    masks = allowed[path_of(reply.nodes, n, horizon, spec.stationary), steps.cells]
    if reply.masks is not None:
        masks[:, :-1][steps.played] &= reply.masks[steps.played]
    return Trajectories.of(
        steps.cells, reply.actions, reply.rewards, masks, steps.played, reply.nodes, spec.stationary
    )


def sampled_occupancy(timeline: Timeline, table: Floats, episodes: Trajectories) -> Floats:
    """The (nodes, S, A) occupancy of a policy given each node, from episodes that explored around it.

    The mass on each state and action moves on as the samples from there did. Mass with no sample is
    shared among the rest. In a stationary game the result is the policy's discounted occupancy.
    """
    n_states, n_actions = table.shape[1:]
    states, nodes = episodes.inputs, episodes.nodes
    pairs = states[:, :-1] * n_actions + episodes.actions
    density = np.bincount(states[:, 0], minlength=n_states)[None] / len(states)
    if timeline.stationary:
        return _discounted_occupancy(timeline, table, density, pairs.ravel(), states[:, 1:].ravel())
    occupancy = np.empty(table.shape)
    for h in range(timeline.n_steps):
        first, stop = timeline.first_nodes[h : h + 2]
        occupancy[first:stop] = mass = (density[..., None] + UNSEEN) * table[first:stop]
        if h + 1 < timeline.n_steps:
            going = episodes.continues[:, h]
            sources = (nodes[going, h] - first) * n_states * n_actions + pairs[going, h]
            arrivals = (nodes[going, h] - first) * n_states + states[going, h + 1]
            parents = timeline.parents[stop : timeline.first_nodes[h + 2]] - first
            density = _arrivals(mass, sources, arrivals, stop - first)[parents]
    return occupancy


def _discounted_occupancy(
    timeline: Timeline, table: Floats, start: Floats, pairs: Ints, arrivals: Ints
) -> Floats:
    """Where an agent from `start` (1, S) spends its discounted time, by the samples of a stationary game.

    The long-run occupancy would give no weight to the states that empty, which the gap counts too.
    """
    n_states, density = table.shape[1], start
    moves, counts = np.unique(pairs * n_states + arrivals, return_counts=True)
    pairs, arrivals = np.divmod(moves, n_states)
    frequencies = counts / np.bincount(pairs, counts)[pairs]
    for _ in range(timeline.episode_length):
        mass = (density[..., None] + UNSEEN) * table
        arrived = np.bincount(arrivals, mass.take(pairs) * frequencies, n_states)
        moved = simplex.normalise(arrived.astype(np.float64))
        density, before = start + timeline.discount * (moved - start), density
        if np.abs(density - before).max() < UNSEEN:
            break
    return (density[..., None] + UNSEEN) * table


def _arrivals(mass: Floats, sources: Ints, destinations: Ints, n_nodes: int) -> Floats:
    """The densities (n_nodes, S) after the mass has followed the samples, which are flat indices."""
    shares = mass.take(sources) / np.bincount(sources).take(sources)
    totals = np.bincount(destinations, shares, n_nodes * mass.shape[1]).astype(np.float64)
    return simplex.normalise(totals.reshape(n_nodes, -1))
