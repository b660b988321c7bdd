"""A model trained with Stable-Baselines3 or sb3-contrib, as a policy that the exact scores take."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from scipy.spatial import KDTree
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from mf_agents.baselines.sb3.hosting import isolated
from mf_agents.baselines.sb3.training_envs import (
    Batch,
    TrainingEnv,
    require_own_masks,
    take_apart,
    was_normalised,
)
from mf_agents.core.messages.specs import MeanFieldSpec, Spec
from mf_agents.core.samplers.choosing import spec_of
from mf_envs import checks, masks
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.markov_games.game import MarkovGame
from mf_envs.mean_field.continuous.controls import Atoms, ContinuousPolicy
from mf_envs.mean_field.envs.control import Control, advance, control_observations, decision_rules
from mf_envs.mean_field.envs.observers import observe
from mf_envs.mean_field.envs.probe import Probe
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.policies import MasterPolicy, Observations, Policy, TabularPolicy
from mf_envs.storage import PathLike

CHUNK_ENTRIES = 2**22  # SB3 expands a state to one-hot, so large games are tabulated in pieces
# In a stationary game, the rule is taken once a step moves the density by less than this.
SETTLED, MAX_SETTLING_STEPS = 1e-7, 5000

# The evenly spaced points that stand for an actor's noise on each axis, by the number of axes.
NOISE_POINTS = {1: 65, 2: 15, 3: 7, 4: 5}

# The probabilities (n, S, A) at n nodes of one step and n densities, given the masks (n, S, A).
Rule = Callable[[Ints, Floats, Mask], Floats]


def from_sb3(
    model: BaseAlgorithm,
    env: object,
    deterministic: bool = False,
    normalize: VecNormalize | Literal[False] | None = None,
    *,
    horizon: int | None = None,
    discount: float | None = None,
) -> Policy:
    """The policy that `model` plays now on `env`. Further training does not change it.

    Args:
        model: An algorithm of SB3 or sb3-contrib. One with a memory is refused.
        env: The env that it was trained on: single, batched or a `VecEnv`, with its wrappers.
        deterministic: Take an actor's most likely action in place of its distribution. DQN and TD3 are
            always greedy, and on mode="control" the action is always the mean.
        normalize: The `VecNormalize` that it was trained behind, if neither it nor `env` holds that.
            False declares that the model saw the observations as they are.
        horizon: The most steps in an episode, for a mean-field simulator of your own.
        discount: In place of that, for a simulator of a stationary game.

    Returns:
        For a mean-field env, a `TabularPolicy`; a `MasterPolicy` if the model observes the density or the
        tree is too large; or with a `Box` of actions, a `ContinuousPolicy`. For a Markov game, one
        player's policy.

    Example:
        >>> from stable_baselines3 import A2C
        >>> env = gym.make("mf/SIS-v0", horizon=5)
        >>> policy = mf_agents.from_sb3(A2C("MlpPolicy", env).learn(50), env)
        >>> gap = mf_envs.exploitability(env.unwrapped.model, policy)
    """
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"expected a Stable-Baselines3 model, got a {type(model).__name__}")
    if any(isinstance(module, torch.nn.RNNBase) for module in model.policy.modules()):
        raise ValueError(
            f"{type(model).__name__} has a recurrent network, whose memory makes it act on the whole "
            "episode so far. Exact scores need a Markov policy: estimate its return with evaluate_policy."
        )
    parts = _training_env(model, env, normalize)
    with isolated(0):
        if _is_simulator(parts.inner):
            spec = spec_of(parts.inner, horizon, False, discount)
            return _simulator_table(model, parts, deterministic, spec)
        if isinstance(parts.inner.model, MarkovGame):
            return _seat(model, parts, deterministic)
        return _mean_field_policy(model, parts, deterministic)


def _mean_field_policy(model: BaseAlgorithm, parts: TrainingEnv, deterministic: bool) -> Policy:
    env = parts.inner
    grid, controls = env.model.discretize(), isinstance(env, Control)
    _check_spaces(model, parts, [env.single_action_space if isinstance(env, VectorEnv) else env.action_space])
    network, parts.normalize = _copied(model.policy), copy.deepcopy(parts.normalize)
    sees_density = controls or env.observe_population
    if isinstance(model.action_space, spaces.Box) and not (sees_density or grid.timeline.n_shocks):
        return ContinuousPolicy(partial(_real_actions, network, parts, deterministic))
    rule: Rule = partial(_probe_rule, network, parts, deterministic)
    if controls:
        rule = partial(_control_rule, network, parts)
    if grid.timeline.stationary:
        return _settled(grid, rule, sees_density)
    if not grid.timeline.is_listed:
        return SB3MasterPolicy(grid=grid, chosen=rule)
    traced, flow = _traced(grid, rule)
    if sees_density and not controls:
        master = SB3MasterPolicy(grid=grid, chosen=rule, traced=traced, flow=flow)
        # A model may tell two histories apart by their numbers alone, as no MasterPolicy can.
        if grid.timeline.widest <= 1 or np.allclose(grid.table(master), traced.table, atol=1e-5):
            return master
    return traced


def _copied(network: BasePolicy) -> BasePolicy:
    # The last distribution that an actor made may hold a graph, which cannot be copied.
    made = [
        getattr(getattr(part, "action_dist", None), name, None)
        for part in network.modules()
        for name in ("distribution", "gaussian_actions")
    ]
    return copy.deepcopy(network, dict.fromkeys(map(id, made))).cpu()


def _training_env(model: BaseAlgorithm, env: object, normalize: Any) -> TrainingEnv:
    """The parts of `env`, with what it lacks of the env that the model still holds."""
    parts, held = take_apart(env), take_apart(model.get_env() or env)
    simulator = _is_simulator(parts.inner)
    truth = None if simulator else getattr(parts.inner, "model", None)
    if not (simulator or isinstance(truth, MarkovGame) or isinstance(parts.inner, (Probe, Control))):
        raise TypeError(
            "expected an env from gym.make or gym.make_vec, or a simulator with set_population, "
            f"got a {type(parts.inner).__name__}"
        )
    if parts.unknown:
        raise ValueError(
            f"from_sb3 cannot tell what {parts.unknown[0]} does to observations and actions. If it leaves "
            "them alone, pass the env without it; if it is an ObservationWrapper, pass one copy of the env."
        )
    if held.transforms and not parts.transforms and held.inner_space == parts.inner_space:
        parts.transforms, parts.space = held.transforms, held.space
    parts.normalize = None if normalize is False else normalize or parts.normalize or held.normalize
    if _takes_masks(model.policy) and not simulator:
        for masker in parts.maskers or held.maskers:
            require_own_masks(masker)
    if parts.normalize is None and normalize is None and was_normalised(model, parts, truth):
        raise ValueError(
            "the model was trained behind a VecNormalize, which its file does not hold. Pass normalize="
            "VecNormalize.load(path, env) with the saved statistics, or normalize=False if it left the "
            "observations alone."
        )
    return parts


def _check_spaces(model: BaseAlgorithm, parts: TrainingEnv, actions: list[spaces.Space]) -> None:
    if model.observation_space != parts.space or model.action_space not in actions:
        raise ValueError(
            f"the model maps {model.observation_space} to {model.action_space}, "
            f"but this env needs a map from {parts.space} to {actions[0]}"
        )


def _is_simulator(inner: object) -> bool:
    return not isinstance(inner, (Probe, Control)) and "set_population" in dir(inner)


def _simulator_table(
    model: BaseAlgorithm, parts: TrainingEnv, deterministic: bool, spec: Spec
) -> TabularPolicy:
    assert isinstance(spec, MeanFieldSpec) and spec.layout is not None
    layout, space = spec.layout, parts.inner_space
    if not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)):
        raise ValueError(
            "from_sb3 needs a simulator whose observation is its state alone, or the pair (step, state), "
            f"so that the model's policy has a table; got {space}"
        )
    if spec.why_no_table:
        raise ValueError(f"from_sb3 gives a table for a simulator, but {spec.why_no_table}")
    # Samplers renormalise a table over the masks that they see. That suits a softmax, but not an argmax.
    if deterministic and _takes_masks(model.policy) and spec.legal is None:
        raise ValueError("deterministic=True needs the masks of all states: give the simulator `legal`")
    _check_spaces(model, parts, [parts.inner.action_space])
    table = np.empty(spec.policy_shape)
    for h in range(len(table)):
        inputs = parts.inputs(layout.observations(layout.axes.centres, h).astype(space.dtype))
        if layout.actions is None:
            allowed = None if spec.legal is None else spec.legal[h]
            table[h] = _probabilities(model.policy, inputs, deterministic, allowed)
        else:
            table[h] = layout.actions.on_nearest_levels(*_atoms(model.policy, inputs, deterministic))
    return spec.readable(TabularPolicy(table))


def _control_rule(
    network: BasePolicy, parts: TrainingEnv, nodes: Ints, densities: Floats, allowed: Mask
) -> Floats:
    grid = parts.inner.model.discretize()
    seen = control_observations(grid.timeline, grid.timeline.steps[nodes[0]], densities, nodes)
    actions = network.predict(parts.inputs(seen), deterministic=True)[0]
    return decision_rules(actions, grid.n_states, None if grid.legal is None else grid.legal[nodes])


def _probe_rule(
    network: BasePolicy,
    parts: TrainingEnv,
    deterministic: bool,
    nodes: Ints,
    densities: Floats,
    allowed: Mask,
) -> Floats:
    env, n_states = parts.inner, densities.shape[1]
    timeline, rules = env.model.discretize().timeline, np.empty(allowed.shape)
    for rows in np.array_split(np.arange(densities.size), -(-densities.size * n_states // CHUNK_ENTRIES)):
        crowds, cells = np.divmod(rows, n_states)
        states = env.observer.representatives[cells]
        seen: Batch = observe(env.observer, timeline, int(timeline.steps[nodes[0]]), states, nodes[crowds])
        if env.observe_population:
            seen = {"agent": seen, "population": densities.astype(np.float32)[crowds]}
        inputs = parts.inputs(seen)
        if isinstance(network.action_space, spaces.Box):
            rules[crowds, cells] = env.model.box.on_levels(*_atoms(network, inputs, deterministic))
        else:
            rules[crowds, cells] = _probabilities(network, inputs, deterministic, allowed[crowds, cells])
    return rules


def _real_actions(
    network: BasePolicy, parts: TrainingEnv, deterministic: bool, h: int, positions: Floats
) -> Atoms:
    seen = observe(parts.inner.observer, parts.inner.model.discretize().timeline, h, positions, 0)
    with isolated(0):
        return _atoms(network, parts.inputs(seen), deterministic)


def _atoms(network: Any, inputs: Batch, deterministic: bool) -> Atoms:
    """The real actions (n, M, k) that an actor takes, and their probabilities (n, M)."""
    space, actor = network.action_space, getattr(network, "actor", None)
    k, squashes = math.prod(space.shape), "get_action_dist_params" in dir(actor)
    if deterministic or not (squashes or "get_distribution" in dir(network)):
        actions = network.predict(inputs, deterministic=True)[0].reshape(-1, 1, k)
        return actions.astype(np.float64), np.ones(actions.shape[:2])
    if getattr(actor or network, "use_sde", False) or k not in NOISE_POINTS:
        raise ValueError(
            f"an actor's noise is scored if each step draws it afresh, on up to {max(NOISE_POINTS)} axes. "
            "deterministic=True scores its mean actions."
        )
    network.set_training_mode(False)
    with torch.no_grad():
        tensors = network.obs_to_tensor(inputs)[0]
        if squashes:
            means, log_spreads, _ = network.actor.get_action_dist_params(tensors)
        else:
            means, log_spreads = network.get_distribution(tensors).distribution.mean, network.log_std
        means, spreads = means.cpu().numpy()[:, None], log_spreads.exp().cpu().numpy().reshape(-1, 1, k)
    # Gauss-Hermite's points would do badly at the kink where an action is clipped.
    points = np.linspace(-1, 1, NOISE_POINTS[k]) * min(4, math.sqrt(1.5 * NOISE_POINTS[k]))
    weights = np.exp(-(points**2) / 2)
    grid = np.indices((len(points),) * k).reshape(k, -1).T
    actions, shares = means + spreads * points[grid], (weights / weights.sum())[grid].prod(axis=1)
    low, high = space.low.ravel(), space.high.ravel()
    actions = low + (high - low) * (np.tanh(actions) + 1) / 2 if squashes else actions
    return actions.clip(low, high), np.tile(shares, (len(actions), 1))


def _played(grid: MeanFieldModel, rule: Rule, nodes: Ints, densities: Floats) -> Floats:
    """What is played of the model's choices, by the envs' rule for an action that is not allowed."""
    legal = np.ones((len(nodes), *grid.rule_shape), dtype=bool) if grid.legal is None else grid.legal[nodes]
    chosen = masks.played_policy(rule(nodes, densities, legal), legal)
    allowed = grid.reward.batch(nodes, grid.coupled(densities.copy(), chosen)) > -np.inf
    if np.array_equal(allowed, legal):
        return chosen
    return masks.played_policy(rule(nodes, densities, allowed), allowed)


def _traced(grid: MeanFieldModel, rule: Rule) -> tuple[TabularPolicy, Floats]:
    """The table that a population traces out by the rule, and its density at each node."""
    timeline, table = grid.timeline, np.empty(grid.policy_shape)
    flow = np.tile(grid.initial, (len(table) + 1, 1))
    for nodes in np.split(timeline.nodes, timeline.first_nodes[1:-1]):
        densities = flow[timeline.parents[nodes] + 1]
        table[nodes] = _played(grid, rule, nodes, densities)
        flow[nodes + 1] = advance(grid, nodes, densities, table[nodes])[0]
    return TabularPolicy(table, grid.horizon if timeline.n_shocks else None), flow[timeline.parents + 1]


@dataclass(frozen=True, eq=False, kw_only=True)
class SB3MasterPolicy(MasterPolicy, tag="sb3-master-policy"):
    """An SB3 model's choices at any density.

    On a listed tree the model also saw each history's number. It is shown that of the history in which
    its own followers have the nearest density.

    Attributes:
        traced, flow: On a listed tree, the table that its followers trace out, and their densities.
    """

    grid: MeanFieldModel
    chosen: Rule
    traced: TabularPolicy | None = None
    flow: Floats | None = None

    @property
    def table(self) -> Floats:
        """(nodes, S, A) what its followers play from the model's start."""
        self.grid.timeline.require_listed()
        assert self.traced is not None
        return self.traced.table

    def save(self, path: PathLike) -> None:
        """Write `table`, which is all that a file can hold of it."""
        if self.traced is None:
            raise ValueError("this policy has no table to save: save the SB3 model, and call from_sb3 on it")
        self.traced.save(path)

    def decide(self, h: int, densities: Floats, shocks: Ints | None) -> Floats:
        timeline = self.grid.timeline
        latest = [None] * len(densities) if shocks is None else shocks.tolist()
        nodes = np.array([timeline.node(h, shock) for shock in latest])
        checks.finite("mu", densities, (len(nodes), self.grid.n_states))
        if self.flow is not None and timeline.widest > 1:
            for first in np.unique(nodes):
                alike = np.flatnonzero((timeline.steps == h) & (timeline.shocks == timeline.shocks[first]))
                here = shocks == timeline.shocks[first]
                nodes[here] = alike[KDTree(self.flow[alike]).query(densities[here])[1]]
        with isolated(0):
            return _played(self.grid, self.chosen, nodes, densities)


def _settled(grid: MeanFieldModel, rule: Rule, sees_density: bool) -> TabularPolicy:
    density, node = grid.initial[None], grid.timeline.nodes
    for _ in range(MAX_SETTLING_STEPS if sees_density else 100):
        played = _played(grid, rule, node, density)
        following = advance(grid, node, density, played)[0] if sees_density else grid.crowd(played).flow[:1]
        if np.abs(following - density).max() < SETTLED:
            return TabularPolicy(played)
        density = following
    raise ValueError("a population that follows this model never settles, so it has no stationary policy")


def _seat(model: BaseAlgorithm, parts: TrainingEnv, deterministic: bool) -> "SB3Policy":
    game, player = parts.inner.model, getattr(parts.inner, "player", None)
    counts = game.action_counts if player is None else [game.action_counts[player]]
    _check_spaces(model, parts, [spaces.Discrete(count) for count in counts])
    sample = game.observe(0, np.zeros(8, dtype=np.int64), np.random.default_rng(0))
    if not np.array_equal(np.ravel(parts.transformed(sample.copy())), sample.ravel()):
        raise ValueError(
            "in a Markov game from_sb3 takes wrappers that reshape observations, and VecNormalize. "
            "Make any other change in the model's features extractor."
        )
    weights = {name: tensor.cpu().numpy().copy() for name, tensor in model.policy.state_dict().items()}
    return SB3Policy(model.policy, weights, deterministic, _standardisation(parts.normalize))


def _standardisation(normalize: Any) -> tuple[Floats, Floats, float] | None:
    if normalize is None or not normalize.norm_obs:
        return None
    moments = normalize.obs_rms
    return moments.mean.copy(), np.sqrt(moments.var + normalize.epsilon), float(normalize.clip_obs)


def _takes_masks(network: BasePolicy) -> bool:
    return "action_masks" in inspect.signature(network.predict).parameters


def _probabilities(network: Any, inputs: Batch, deterministic: bool, allowed: Mask | None = None) -> Floats:
    """(n, A). It never calls the algorithm's `predict`, which explores."""
    options = {"action_masks": None if allowed is None else allowed.copy()} if _takes_masks(network) else {}
    # sb3-contrib's actors share no base class with SB3's, only this method.
    if deterministic or "get_distribution" not in dir(network):
        actions = network.predict(inputs, deterministic=True, **options)[0]
        if not deterministic and not np.array_equal(network.predict(inputs, deterministic=False)[0], actions):
            raise ValueError(
                f"{type(network).__name__} acts at random, but has no get_distribution to say how. "
                "deterministic=True scores its most likely actions."
            )
        return np.eye(network.action_space.n)[actions]
    network.set_training_mode(False)
    with torch.no_grad():
        distribution = network.get_distribution(network.obs_to_tensor(inputs)[0], **options).distribution
    return distribution.logits.cpu().double().softmax(dim=1).numpy()


@dataclass(frozen=True, eq=False)
class SB3Policy(Policy, tag="sb3-policy"):
    """One player of a Markov game, played by a private copy of an SB3 policy.

    A saved file holds the weights. Load it with `network=`, any SB3 policy of the same architecture.

    Attributes:
        standardisation: `VecNormalize`'s mean, standard deviation and bound for the observations.
    """

    network: BasePolicy
    weights: dict[str, np.ndarray] = field(repr=False)
    deterministic: bool
    standardisation: tuple[Floats, Floats, float] | None

    def __post_init__(self) -> None:
        network = _copied(self.network)
        network.load_state_dict({name: torch.tensor(array) for name, array in self.weights.items()})
        object.__setattr__(self, "network", network)

    def probabilities(self, h: int, observations: Observations) -> Floats:
        return self._probabilities(observations, None)

    def masked_probabilities(self, h: int, observations: Observations, allowed: Sequence[Mask]) -> Floats:
        """As in its env: a model that reads no masks has its illegal actions replaced."""
        return masks.played_policy(self._probabilities(observations, allowed[0]), allowed[0])

    def _probabilities(self, observations: Observations, allowed: Mask | None) -> Floats:
        inputs = np.reshape(observations, (-1, *(self.network.observation_space.shape or ())))
        if self.standardisation is not None:
            mean, spread, bound = self.standardisation
            inputs = np.clip((inputs - mean) / spread, -bound, bound)
        with isolated(0):
            return _probabilities(self.network, inputs.astype(np.float32), self.deterministic, allowed)
