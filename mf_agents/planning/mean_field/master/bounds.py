"""Bounds on a policy's gap from sampled paths, by information relaxation (Brown, Smith and Sun, 2010).

A deviator who sees a whole path of shocks pays, on each arrival, V̂(z) - E[V̂(z')] for the shock z that was
drawn. That costs nothing in the mean to anyone who cannot see ahead, so what this deviator still gains is an
upper bound, for any V̂. With the best response's values it is the gap itself. A deviator who is greedy for
E[V̂] needs no future shock, and gives a lower bound.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from mf_agents.core import settings as agent_settings
from mf_agents.core.starts import Starts
from mf_agents.core.tools.torch_settings import plain_torch
from mf_agents.planning.mean_field.master import networks
from mf_agents.planning.mean_field.master.networks import LearnedMasterPolicy, Network
from mf_agents.planning.mean_field.master.paths import Paths, Rules, Walk
from mf_agents.planning.mean_field.master.settings import MasterSettings
from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.evaluation.regularised import regularised
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.protocols import MeanField, require_mean_field
from mf_envs.policies import PolicyLike, TabularPolicy

# Each end of the interval is wrong with at most this probability.
RISK = 0.025


@dataclass(frozen=True)
class Bounds:
    """Where a policy's exploitability lies, at 95%.

    Attributes:
        low, high: The two ends.
        value: The population's mean return.
        clairvoyant: What a deviator gains who knows all future shocks, or None if no path was sampled.
            It does not vanish at an equilibrium.
        paths: How many were sampled for the bounds. With none, both ends are the exact gap.
    """

    low: float
    high: float
    value: float
    clairvoyant: float | None = None
    paths: int = 0


def bound_exploitability(
    model: MeanField,
    policy: PolicyLike,
    paths: int = 2000,
    starts: Starts = None,
    seed: int = 0,
    *,
    temperature: float = 0.0,
    prior: PolicyLike = None,
) -> Bounds:
    """Bound what one agent gains by its best deviation, on a tree of shocks of any size.

    The deviator sees each shock when it comes, and never a future one. Where going over the whole tree is
    less work than sampling it, both bounds are the exact gap.

    Args:
        model: A mean-field model.
        policy: A `MasterPolicy`, a table, or None for the uniform policy.
        paths: The paths of shocks to sample. As many more fit the values, unless the policy brings its own.
        starts: A function that draws a start density from a generator, or densities (n, S) to draw from.
            The bounds are then on the mean gap over those starts.
        seed: Fixes the paths.
        temperature: τ adds -τ log π(a|s) to the reward.
        prior: With it the term is -τ log(π / prior).

    Example:
        >>> import gymnasium as gym, mf_agents
        >>> model = gym.make("mf/Macroeconomy-v0", horizon=30, size=10, n_actions=4).unwrapped.model
        >>> bounds = mf_agents.bound_exploitability(model, None, paths=20)
        >>> 0 < bounds.low < bounds.high < 1.5 * bounds.low
        True
    """
    grid, n = require_mean_field(model).discretize(), checks.whole_number("paths", paths, 2)
    given = {"starts": starts, "temperature": temperature, "prior": prior}
    settings = agent_settings.build(MasterSettings, given, "bound_exploitability")
    rng = np.random.default_rng(checks.whole_number("seed", seed, 0))
    return exact_bounds(grid, policy, n, settings) or sampled_bounds(grid, policy, n, settings, rng)


def exact_bounds(
    model: MeanFieldModel, policy: PolicyLike, n: int, settings: MasterSettings
) -> Bounds | None:
    """The exact gap, unless n paths are less work."""
    timeline = model.timeline
    table = policy.table if isinstance(policy, TabularPolicy) else policy
    # Such a table has no place on the lattice, and no rule for another start.
    is_by_history = timeline.widest > 1 and np.shape(table)[:1] == (timeline.n_nodes,)  # type: ignore[arg-type]
    if settings.starts is not None and is_by_history:
        raise ValueError("a table with a row for each history belongs to one start, so it takes no starts=")
    is_small = timeline.n_nodes <= 2 * n * timeline.n_steps
    if settings.starts is not None or not timeline.is_listed or not (is_small or is_by_history):
        return None
    crowd = regularised(model, settings.temperature, settings.prior).crowd(policy)
    gap = crowd.exploitability()
    return Bounds(gap, gap, crowd.value())


def sampled_bounds(
    model: MeanFieldModel, policy: PolicyLike, n: int, settings: MasterSettings, rng: np.random.Generator
) -> Bounds:
    paths, checked_rules = Paths(model, settings), model.rules(policy)

    def rules(h: int, shocks: Ints, densities: Tensor) -> Tensor:
        nodes = model.timeline.pair_nodes[h, shocks]
        return paths.engine.tensor(checked_rules(nodes, densities.numpy(force=True)))

    with plain_torch(), torch.no_grad():
        return estimate(paths, rules, _critic(paths, rules, policy, n, rng), n, rng)


def estimate(paths: Paths, rules: Rules, critic: Network, n: int, rng: np.random.Generator) -> Bounds:
    """The bounds from n new paths, which the critic has never seen."""
    sizes = np.diff([*range(0, n, paths.batch), n]).tolist()
    returns = torch.cat([_returns(paths, paths.sample(rules, size, rng), critic) for size in sizes])
    own, *others = returns.numpy(force=True).T
    if own.min() == -math.inf:
        return Bounds(math.inf, math.inf, -math.inf, math.inf, n)
    greedy, penalised, clairvoyant, unpenalised_own = others
    # Each gain is a difference of two long sums. At an equilibrium their rounding is all that is left of it.
    rounding = 4 * paths.horizon * np.finfo(float).eps * np.abs(own).max()
    low, high = -upper_limit(own - greedy) - rounding, upper_limit(penalised - own) + rounding
    foresight = (clairvoyant - unpenalised_own).mean()
    return Bounds(max(float(low), 0.0), max(float(high), 0.0), float(own.mean()), float(foresight), n)


def upper_limit(sample: Floats) -> float:
    """What the true mean exceeds with probability RISK: Student's limit, widened for a long upper tail.

    A good policy loses most on rare paths. A sample with too few of them has both a low mean and a low
    spread. The Cornish-Fisher term makes up for that (Johnson, 1978).
    """
    n, mean, spread = len(sample), sample.mean(), sample.std(ddof=1)
    if spread == 0:
        return float(mean)
    quantile, skewness = stdtrit(n - 1, 1 - RISK), (((sample - mean) / spread) ** 3).mean()
    quantile += max(skewness, 0) * (2 * quantile**2 + 1) / (6 * math.sqrt(n))
    return float(mean + quantile * spread / math.sqrt(n))


def lattice_values(paths: Paths, lattice: Walk) -> Network:
    """The best response's values on the lattice."""
    table, values = lattice.terminal.new_zeros(*paths.marginals.shape, paths.model.n_states), lattice.terminal
    for h, step in paths.backward(lattice):
        values = paths.best_value(paths.q_values(step, paths.ahead_on_lattice(h, lattice, values)))
        table[h, lattice.shocks[h]] = values
    return Network(table)


def _returns(paths: Paths, walk: Walk, critic: Network) -> Tensor:
    """(n, 5) each path's returns.

    With the penalty: the population's, the greedy deviator's, and that of one who sees the path. Without
    it: that last deviator's, and the population's.
    """
    mean, drawn = networks.forecasts(critic, paths, walk)
    fitted = greedy = penalised = clairvoyant = walk.terminal
    own = (walk.final * walk.terminal).sum(dim=1)
    paid = torch.zeros_like(own)
    for h, step in paths.backward(walk):
        greedy = paths.value(paths.q_values(step, greedy), paths.best_rules(paths.q_values(step, fitted)))
        penalised = paths.best_value(paths.q_values(step, penalised))
        clairvoyant = paths.best_value(paths.q_values(step, clairvoyant))
        # A forbidden action in an empty state gives 0 · ∞.
        earned = (walk.densities[h] * paths.value(step.rewards, walk.rules[h])).nansum(dim=1)
        own, paid = earned + paths.model.discount * own, paths.model.discount * paid
        if h:
            fitted, penalty = mean[h - 1], drawn[h - 1] - mean[h - 1]
            greedy, penalised = greedy - penalty, penalised - penalty
            paid = paid + (walk.densities[h] * penalty).sum(dim=1)
    deviators = [(walk.densities[0] * values).sum(dim=1) for values in (greedy, penalised, clairvoyant)]
    return torch.stack([own - paid, *deviators, own], dim=1)


def _critic(paths: Paths, rules: Rules, policy: PolicyLike, n: int, rng: np.random.Generator) -> Network:
    """The best response's values: a learned policy's own if they suit the game, or else fitted on n paths."""
    lattice = paths.lattice(rules, paths.mean_start(rng))
    critic, walk = lattice_values(paths, lattice), paths.sample(rules, paths.batch, rng)
    if isinstance(policy, LearnedMasterPolicy) and policy.critic["table"].shape == critic.table.shape:
        brought = Network(**networks.to_tensors(policy.critic, critic.table.device))
        trials = [_returns(paths, walk, candidate) for candidate in (brought, critic)]
        brought_high, lattice_high = ((returns[:, 2] - returns[:, 0]).mean() for returns in trials)
        if brought_high <= lattice_high:
            return brought
    critic.grow(lattice, walk, paths.settings.width, rng)
    for _ in range(n // paths.batch):
        walk = paths.sample(rules, paths.batch, rng)
        (mean, drawn), ahead, targets = networks.forecasts(critic, paths, walk), walk.terminal, []
        for h, step in paths.backward(walk):
            targets.append(paths.best_value(paths.q_values(step, ahead)))
            if h:
                ahead = mean[h - 1] + paths.settings.trace_decay * (targets[-1] - drawn[h - 1])
        networks.fit_values(critic, paths, walk, torch.cat(targets[::-1]), rng)
    return critic.averaged()
