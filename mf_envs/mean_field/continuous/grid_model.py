"""The `MeanFieldModel` behind a `GaussianModel`, in which each agent stands at the centre of its cell."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mf_envs import checks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.continuous.controls import ActionBox, Atoms, GridPolicy, RealActionPolicy
from mf_envs.mean_field.continuous.grids import Grid
from mf_envs.mean_field.continuous.moves import Moves, Noise
from mf_envs.mean_field.continuous.unlisted import UnlistedDynamics
from mf_envs.mean_field.evaluation import kernels
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.models.model import MeanFieldModel, Rules, rules_in_table
from mf_envs.mean_field.models.rewards import Function
from mf_envs.policies import MasterPolicy, PolicyLike

# Integers (n,), or real numbers (n, k).
Actions = NDArray[Any]

# The cost of a transition grows with the noise's reach, and far past the box it only makes it uniform.
MAX_SIGMA_OVER_LENGTH = 10
# With more probabilities than this over all nodes, the passes compute them as they go.
MOST_LISTED = 2**22


def ask(function: Function, h: int, positions: Floats, actions: Actions, mu: Floats, *shock: int) -> Any:
    """Call a function of the user's. It gets copies, which it may keep or change."""
    return function(h, positions.copy("K"), actions.copy("K"), mu.copy(), *shock)


def rewards_of(reward: Function, h: int, positions: Floats, *others: Any) -> Floats:
    return checks.finite(f"the reward at step {h}", ask(reward, h, positions, *others), positions.shape[:1])


def checked_sigma(name: str, sigma: Floats, grid: Grid) -> Floats:
    if sigma.size and sigma.min() < 0:
        raise ValueError(f"{name} must not be negative, got {sigma.min():.6g}")
    if (sigma > MAX_SIGMA_OVER_LENGTH * np.subtract(grid.high, grid.low)).any():
        raise ValueError(f"{name} must be at most {MAX_SIGMA_OVER_LENGTH} box lengths, got {sigma.max():.6g}")
    return sigma


@dataclass(frozen=True, eq=False)
class Diffusion:
    """A `GaussianModel`'s functions, after their checks, with its boxes of positions and of actions."""

    drift: Function
    reward: Function
    sigma: Floats | Function
    terminal_reward: Floats | Function | None
    grid: Grid
    box: ActionBox | None

    def means(self, h: int, positions: Floats, *others: Any) -> Floats:
        """The drift (n, d), with each axis in one piece of memory."""
        name = f"the drift at step {h}"
        means = np.array(checks.floats(name, ask(self.drift, h, positions, *others)), order="F")
        is_valid = means.shape == positions.shape and kernels.all_finite(means.ravel("K"))
        return means if is_valid else checks.finite(name, means, positions.shape)

    def deviations(self, h: int, positions: Floats, *others: Any) -> Floats:
        """The noise's standard deviations: (1, d) for all agents, or (n, d) for each."""
        if not callable(self.sigma):
            return self.sigma[None]
        name, (n, d) = f"sigma at step {h}", positions.shape
        given = checks.finite(name, ask(self.sigma, h, positions, *others))
        if given.shape not in ((), (n,), (n, 1), (n, d)):
            raise ValueError(f"{name} must be a number, or have shape ({n},) or {(n, d)}, got {given.shape}")
        sigma = given.reshape(-1, 1) if given.ndim < 2 else given
        return checked_sigma(name, sigma * np.ones(d), self.grid)


@dataclass(frozen=True, eq=False)
class Agents:
    """One agent for each row of a table: at the centre of a cell, with one of `width` actions.

    It holds no dynamics, since learners hold the reward, and the reward holds this.

    Attributes:
        factor: The cells are those of `grid`, split this many times along each axis.
        choices: Takes the step and any shock, and gives each cell's real actions (S, width, k).
            None stands for the model's own.
    """

    grid: Grid
    box: ActionBox | None
    width: int
    legal: Mask | None = None  # (steps, S, width)
    factor: int = 1
    choices: Callable[..., Floats] | None = None

    @cached_property
    def cells(self) -> Grid:
        return dataclasses.replace(self.grid, bins=tuple(self.factor * bins for bins in self.grid.bins))

    @cached_property
    def parents(self) -> Ints:
        """The cell of `grid` in which each of the `cells` lies."""
        return self.grid.cells(self.cells.centres())

    @cached_property
    def everyone(self) -> tuple[Floats, Actions]:
        """The positions, and the model's own actions. NumPy is quickest where each column is in one piece."""
        positions = self.cells.centres().T.repeat(self.width, axis=1).T
        levels = np.arange(self.width) if self.box is None else self.box.values
        return positions, np.tile(levels.T, 0 if self.choices else self.cells.n_cells).T

    def at(self, h: int, mu: Floats, *shock: int) -> tuple[Any, ...]:
        """The arguments of the model's functions, for the legal rows."""
        positions, actions = self.everyone
        if self.choices is not None:
            actions = self.choices(h, *shock).reshape(len(positions), -1)
        if self.legal is not None:
            positions, actions = positions[self.legal[h].ravel()], actions[self.legal[h].ravel()]
        return h, positions, actions, self.seen(h, mu, *shock), *shock

    def seen(self, h: int, mu: Floats, *shock: int) -> Floats:
        """A density on the model's own cells and levels, which is what its functions see."""
        if self.box is not None and self.choices is not None and mu.ndim == 2:
            mu = self.box.on_levels(self.choices(h, *shock), mu)
        return self.coarse(mu)

    def for_all_rows(self, h: int, results: Floats) -> Floats:
        if self.legal is None:
            return results
        padded = np.zeros((self.legal[h].size, *results.shape[1:]))
        padded[self.legal[h].ravel()] = results
        return padded

    def coarse(self, mu: Floats) -> Floats:
        if self.factor == 1:
            return mu
        summed = np.zeros((self.grid.n_cells, *mu.shape[1:]))
        np.add.at(summed, self.parents, mu)
        return summed

    def rewards(self, reward: Function, h: int, mu: Floats, *shock: int) -> Floats:
        return self.for_all_rows(h, rewards_of(reward, *self.at(h, mu, *shock))).reshape(-1, self.width)

    def terminal(self, reward: Floats | Function, mu: Floats, *shock: int) -> Floats:
        given = reward(self.coarse(mu), *shock) if callable(reward) else reward
        return checks.finite("the terminal reward", np.ravel(given), (self.grid.n_cells,))[self.parents]


class GridModel(MeanFieldModel):
    """A diffusion's chain on the cells and actions of `agents`.

    Args:
        initial: The first histogram, on the diffusion's own cells.
        options: The horizon, and the other arguments of `MeanFieldModel` that no grid changes.
    """

    def __init__(self, diffusion: Diffusion, agents: Agents, initial: Floats, **options: Any) -> None:
        self.diffusion, self.agents, self.cells = diffusion, agents, agents.cells
        self._options = options | {"action_names": None}  # for other agents, whose actions have no names
        sigma, terminal = diffusion.sigma, diffusion.terminal_reward
        noise = None if callable(sigma) else Noise(agents.cells, sigma[None])
        moves = partial(_moves, diffusion, agents, noise)
        super().__init__(
            initial=initial[agents.parents] / agents.factor ** len(agents.grid.bins),
            n_actions=agents.width,
            transition=lambda *at: moves(*at).rows(),
            reward=partial(agents.rewards, diffusion.reward),
            legal=agents.legal,
            terminal_reward=None if terminal is None else partial(agents.terminal, terminal),
            coordinates=agents.cells.coordinates(),
            **options,
        )
        timeline = self.timeline
        functions = {"the drift": diffusion.drift, "the reward": diffusion.reward, "sigma": sigma}
        for name, function in functions.items():
            if callable(function):
                timeline.require_takes_shock(name, function, "h", "positions", "actions", "mu")
        if callable(terminal):
            timeline.require_takes_shock("terminal_reward", terminal, "mu")
        # Where the noise is a function, that of the first step stands for all.
        start = self.coupled(self.initial, np.full(agents.width, 1 / agents.width))
        widths = (noise or moves(0, start, *timeline.shock_at(0)).noise).widths
        entries = math.prod([timeline.n_nodes, *self.rule_shape, *widths])
        if timeline.stationary:
            checks.refuse_oversize("the transitions on this grid", entries, remedy="Use fewer bins.")
        elif entries > MOST_LISTED:
            vars(self)["transitions"] = UnlistedDynamics(self.transitions, moves)

    def refreshed(self) -> Self:
        """Only the start can be out of date, since the diffusion's functions read all other tensors."""
        return self if self.tensors is None else self.starting_at(self.tensors.initial)

    def table(self, policy: PolicyLike, crowd: Crowd | None = None) -> Floats:
        """Real actions are split between the nearest levels."""
        return super().table(self._on_levels(policy), crowd)

    def rules(self, policy: PolicyLike) -> Rules:
        table = self._on_levels(policy)
        if self.diffusion.box and isinstance(policy, RealActionPolicy):
            # It has a row for each node also where the tree is not listed.
            return partial(rules_in_table, np.asarray(table), None)
        return super().rules(table)

    def with_actions_of(self, *policies: PolicyLike) -> tuple["GridModel", list[PolicyLike]]:
        """This model with the policies' real actions after its own, and the policies as they play in it."""
        box, timeline = self.diffusion.box, self.timeline
        real = [policy for policy in policies if isinstance(policy, RealActionPolicy)]
        if box is None or not real:
            return self, list(policies)
        if self.temperature:
            raise ValueError(
                "a temperature prices a table over the levels; a ContinuousPolicy has no entropy"
            )
        timeline.require_listed()
        atoms = {id(policy): self._atoms(policy) for policy in real}
        levels = np.broadcast_to(box.values.T[:, None], (len(box.low), *self.rule_shape))
        stops = np.cumsum([self.n_actions, *(each[0][1].shape[1] for each in atoms.values())]).tolist()

        def choices(h: int, shock: int | None = None) -> Floats:
            # As in `Agents.everyone`, each axis of the actions is in one piece of memory.
            own = [each[timeline.node(h, shock)][0].transpose(2, 0, 1) for each in atoms.values()]
            joined = np.empty((*levels.shape[:2], stops[-1]))
            return np.concatenate([levels, *own], axis=2, out=joined).transpose(1, 2, 0)

        def widened(policy: PolicyLike) -> Floats:
            table = np.zeros((timeline.n_nodes, self.n_states, stops[-1]))
            if id(policy) in atoms:
                i = list(atoms).index(id(policy))
                table[..., stops[i] : stops[i + 1]] = [weights for _, weights in atoms[id(policy)]]
            else:
                # The last policy is the population's, whose densities a MasterPolicy reads.
                crowd = self.crowd(policies[-1]) if isinstance(policy, MasterPolicy) else None
                table[..., : self.n_actions] = self.table(policy, crowd)
            return table

        model = self.with_agents(width=stops[-1], choices=choices)
        return model, list(map(widened, policies))

    def with_agents(self, **changes: Any) -> "GridModel":
        """The same diffusion on other cells or with other actions: `changes` are fields of `Agents`."""
        agents, initial = dataclasses.replace(self.agents, **changes), self.agents.coarse(self.initial)
        model = GridModel(self.diffusion, agents, initial, **self._options)
        # The functions are the same, so the checks for randomness go on and do not start again.
        return model._with(_spot_checks=self._spot_checks)

    def _on_levels(self, policy: PolicyLike) -> PolicyLike:
        box = self.diffusion.box
        if box and isinstance(policy, RealActionPolicy):
            return np.array([box.on_levels(*atoms) for atoms in self._atoms(policy)])
        return policy.moved_to(self.cells, box) if box and isinstance(policy, GridPolicy) else policy

    def _atoms(self, policy: RealActionPolicy) -> list[Atoms]:
        """The policy's actions at the cells' centres, for each node. All nodes get as many."""
        box, centres, timeline = self.diffusion.box, self.cells.centres(), self.timeline
        assert box is not None

        @cache
        def at(h: int, shock: int) -> Atoms:
            actions, weights = policy.atoms(h, centres, shock if timeline.n_shocks else None)
            if actions.shape[-1] != len(box.low):
                raise ValueError(
                    f"the policy's actions at step {h} have shape (n, {actions.shape[-1]}), "
                    f"but this model's have shape (n, {len(box.low)})"
                )
            return box.clipped(f"the policy's actions at step {h}", actions, *weights.shape), weights

        by_node = list(map(at, timeline.steps.tolist(), timeline.shocks.tolist()))
        if not np.allclose(by_node[0][0], at.__wrapped__(0, timeline.shocks.item(0))[0], atol=0):
            raise ValueError(
                "the policy gave two results for the same step and positions, so it would be scored at one "
                "draw. A random control returns a pair: M actions for each agent, and their probabilities."
            )
        most = max(weights.shape[1] for _, weights in by_node)
        return [_padded(atoms, most) for atoms in by_node]


def _padded(atoms: Atoms, width: int) -> Atoms:
    (actions, weights), extra = atoms, ((0, 0), (0, width - atoms[1].shape[1]))
    return (np.pad(actions, (*extra, (0, 0)), "edge"), np.pad(weights, extra)) if extra[1][1] else atoms


def _moves(
    diffusion: Diffusion, agents: Agents, noise: Noise | None, h: int, mu: Floats, *shock: int
) -> Moves:
    """The moves of all rows. `noise` is None where sigma is a function."""
    arguments = agents.at(h, mu, *shock)
    if noise is None:
        sigma = diffusion.deviations(*arguments)
        is_shared = (sigma == sigma[0]).all()
        noise = Noise(agents.cells, sigma[:1] if is_shared else agents.for_all_rows(h, sigma))
    return Moves(agents.for_all_rows(h, diffusion.means(*arguments)), noise)
