"""The exact crowd along sampled paths of shocks, and the backward recursion over it.

The lattice is a cheap stand-in for the tree. It has one node for each step and shock, at which the crowds of
all histories are averaged. It is the tree itself where the latest shock tells the whole history.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from mf_agents.core.starts import checked_starts, draw_starts
from mf_agents.planning.mean_field.master.settings import MasterSettings
from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.continuous.grid_model import GridModel
from mf_envs.mean_field.continuous.unlisted import UnlistedDynamics
from mf_envs.mean_field.evaluation.tensors import Moves, TensorPass
from mf_envs.mean_field.models.model import MeanFieldModel, given_table
from mf_envs.mean_field.models.repeatability import require_same

# The decision rules (n, S, A) at step h, for n shocks and densities.
Rules: TypeAlias = Callable[[int, Ints, Tensor], Tensor]
# A walk keeps its transitions up to this many probabilities. Past it, working them out again is as quick.
KEPT_PROBABILITIES = 2**24


class UnlistedMoves:
    """`Moves` on a large grid, from each population's means. They carry no gradient, and need none here."""

    def __init__(self, each: list[Any]) -> None:
        self._each, self.size = each, sum(moves.means.size for moves in each)

    def push(self, occupancy: Tensor) -> Tensor:
        pairs, ones = zip(self._each, occupancy.numpy(), strict=True), np.ones(occupancy.shape[1])
        return torch.from_numpy(np.array([moves.push(shares, ones) for moves, shares in pairs]))

    def expect(self, values: Tensor) -> Tensor:
        pairs = zip(self._each, values.numpy(), strict=True)
        return torch.from_numpy(np.array([moves.expect(row) for moves, row in pairs])).view(*values.shape, -1)


class UnlistedPass(TensorPass):
    """The pass over a large grid in NumPy whose agents share one noise. Listing it is far slower."""

    @staticmethod
    def suits(model: MeanFieldModel) -> bool:
        is_large = isinstance(model.transitions, UnlistedDynamics) and model.tensors is None
        return is_large and isinstance(model, GridModel) and not callable(model.diffusion.sigma)

    def moves(self, steps: Ints, shocks: Ints, densities: Tensor) -> Any:
        each = zip(self.model.timeline.pair_nodes[steps, shocks].tolist(), densities.numpy(), strict=True)
        return UnlistedMoves([self.model.transitions.at(node, density) for node, density in each])


class Decision(NamedTuple):
    """What one agent faces at a step, in each of n crowds."""

    moves: Moves
    rewards: Tensor


@dataclass(frozen=True, eq=False)
class Walk:
    """Crowds over a whole horizon. Each list has an entry for each step, with a row for each crowd."""

    shocks: list[Ints]
    densities: list[Tensor]
    rules: list[Tensor]
    steps: list[Decision]  # the first so many
    final: Tensor  # the densities after the last step
    terminal: Tensor

    def flat(self) -> tuple[Ints, Ints, Tensor]:
        """The step, shock and density of every node."""
        steps = np.repeat(np.arange(len(self.shocks)), [len(shocks) for shocks in self.shocks])
        return steps, np.concatenate(self.shocks), torch.cat(self.densities)


class Paths:
    """A game with a horizon, as a source of walks. Without common noise its one shock is 0.

    Attributes:
        changes: (H-1, Z, Z) the probabilities of the next shock.
        marginals: (H, Z) the probability of each shock at each step.
        batch: How many paths to walk at a time.
    """

    def __init__(self, model: MeanFieldModel, settings: MasterSettings) -> None:
        if model.horizon is None:
            raise ValueError(
                "a stationary game (horizon=None) has no paths to sample, and forgets its start. Give it a "
                "horizon, or use solve(model) and mf_envs.exploitability"
            )
        self.model, self.horizon = model, model.horizon
        self.engine = UnlistedPass(model) if UnlistedPass.suits(model) else TensorPass(model)
        self.settings, self.temperature = settings, settings.temperature
        self.batch, self._bonus = settings.batch(model), self._prior_bonus()
        self._is_repeatable = False  # The first walk calls each function twice.
        self._starts = checked_starts(settings.starts, model.n_states)
        shocks = model.shocks
        self.changes = np.ones((self.horizon - 1, 1, 1)) if shocks is None else shocks.by_step(self.horizon)
        marginals = [np.ones(1) if shocks is None else shocks.initial]
        for change in self.changes:
            marginals.append(marginals[-1] @ change)
        self.marginals = np.array(marginals)

    def draw_starts(self, n: int, rng: np.random.Generator) -> Floats:
        if self._starts is None:
            return np.tile(self.model.initial, (n, 1))
        return draw_starts(self._starts, n, self.model.n_states, rng)

    def mean_start(self, rng: np.random.Generator) -> Floats:
        """Where the lattice begins."""
        return np.asarray(self.draw_starts(256, rng).mean(axis=0))

    def sample(self, rules: Rules, n: int, rng: np.random.Generator) -> Walk:
        """The crowds along n independent paths."""
        timeline = self.model.timeline
        shocks = timeline.shocks[timeline.draw_paths(n, rng)]
        return self._walk(rules, list(shocks), self.draw_starts(n, rng), lambda h, following: following)

    def lattice(self, rules: Rules, start: Floats) -> Walk:
        """The crowds at the lattice's nodes."""
        shocks = [np.flatnonzero(marginal) for marginal in self.marginals]

        def merge(h: int, following: Tensor) -> Tensor:
            joint = (self.marginals[h, :, None] * self.changes[h])[np.ix_(shocks[h], shocks[h + 1])]
            return self.engine.tensor((joint / joint.sum(axis=0)).T) @ following

        return self._walk(rules, shocks, np.tile(start, (len(shocks[0]), 1)), merge)

    def backward(self, walk: Walk) -> Iterator[tuple[int, Decision]]:
        """A walk's steps, from the last. Their rewards include the prior's part."""
        for h in reversed(range(self.horizon)):
            if h < len(walk.steps):
                step = walk.steps[h]
            else:
                seen = walk.densities[h]
                seen = seen if self.model.by_state else seen[:, :, None] * walk.rules[h]
                at = np.full(len(seen), h), walk.shocks[h], seen
                step = Decision(self.engine.moves(*at), self.engine.rewards(*at))
            if self._bonus is not None:
                step = step._replace(rewards=step.rewards + self._bonus[h])
                if step.rewards.amax(dim=2).isinf().any():
                    raise ValueError(f"the prior has none of the allowed actions in some state at step {h}")
            yield h, step

    def q_values(self, step: Decision, ahead: Tensor) -> Tensor:
        """(n, S, A), given what the next states are worth (n, S)."""
        return step.rewards + step.moves.expect(self.model.discount * ahead)

    def ahead_on_lattice(self, h: int, walk: Walk, values: Tensor) -> Tensor:
        """What the next states are worth from each node of step h, given the `values` of step h + 1."""
        if h == self.horizon - 1:
            return walk.terminal
        return self.engine.tensor(self.changes[h][np.ix_(walk.shocks[h], walk.shocks[h + 1])]) @ values

    def best_value(self, q: Tensor) -> Tensor:
        if not self.temperature:
            return q.amax(dim=2)
        return self.temperature * torch.logsumexp(q / self.temperature, dim=2)

    def best_rules(self, q: Tensor) -> Tensor:
        if not self.temperature:
            return torch.zeros_like(q).scatter_(2, q.argmax(dim=2, keepdim=True), 1.0)
        return torch.softmax(q / self.temperature, dim=2)

    def value(self, q: Tensor, rules: Tensor) -> Tensor:
        """(n, S) what those rules earn. It is -inf where they take a forbidden action."""
        if self.temperature:
            q = q - self.temperature * rules.log()
        # An action that is never taken gives 0 · ∞.
        return (rules * q).nansum(dim=2)

    def judge(self, q: Tensor, rules: Tensor) -> tuple[Tensor, Tensor]:
        """What the rules earn (n, S), and what they lose. Both are finite, so that learning can go on."""
        best = self.best_value(q)
        advantages = q - best[:, :, None]
        losses = -self.value(advantages, rules)
        if losses.max() == math.inf:
            # A forbidden action counts as somewhat worse than any other.
            worst = (
                2 * advantages.nan_to_num(neginf=0).min() - 10 * self.temperature - 1e-6 * best.abs().max()
            )
            losses = -self.value(advantages.nan_to_num(neginf=float(worst) - 1e-20), rules)
        return best - losses, losses

    def _prior_bonus(self) -> Tensor | None:
        """(H, S, A) the temperature times the prior's logarithm."""
        if self.settings.prior is None:
            return None
        prior = given_table(self.settings.prior, self.model.timeline, self.model.n_states)
        shape = self.horizon, *self.model.rule_shape
        if prior.shape not in (shape, (1, *shape[1:]), shape[1:], shape[2:]):
            raise ValueError(f"prior must have shape {shape}, {shape[1:]} or {shape[2:]}, got {prior.shape}")
        bonus = self.temperature * self.engine.tensor(checks.distributions("prior", prior)).log()
        return bonus.expand(shape) if self.temperature else None

    def _walk(
        self, rules: Rules, shocks: list[Ints], starts: Floats, merge: Callable[[int, Tensor], Tensor]
    ) -> Walk:
        densities, played, steps, kept = [self.engine.tensor(starts)], [], [], 0
        for h, latest in enumerate(shocks):
            played.append(rules(h, latest, densities[h]))
            step = self.engine.step(h, latest, densities[h], played[h])
            self.engine.check(h, latest, densities[h], played[h], step)
            if not self._is_repeatable:
                again = self.engine.step(h, latest, densities[h], played[h])
                names = "the reward", "the transition"
                for name, one, other in zip(names, step[1:], again[1:], strict=True):
                    require_same(name, one.numpy(force=True), other.numpy(force=True))
            kept += (
                step.moves.size if isinstance(step.moves, UnlistedMoves) else step.moves.probabilities.numel()
            )
            if kept <= KEPT_PROBABILITIES:
                steps.append(Decision(step.moves, step.rewards))
            if h < self.horizon - 1:
                densities.append(merge(h, step.following))
        self._is_repeatable = True
        terminal = self.engine.terminal(shocks[-1], step.following)
        checks.finite("the terminal reward", terminal.numpy(force=True))
        return Walk(shocks, densities, played, steps, step.following, terminal)
