"""All that a learner knows in advance. A spec holds no env, no dynamics and no latent state."""

import copy
import dataclasses
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Literal, Self

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from mf_agents.core.messages.layouts import AnySpace, Player, View
from mf_agents.core.messages.states import AxesObserver, SimulatorTable, StateLayout, UniformActions
from mf_envs import checks, masks
from mf_envs.checks import Floats, Mask
from mf_envs.mean_field.continuous.controls import GridPolicy
from mf_envs.mean_field.continuous.grids import Grid
from mf_envs.mean_field.envs.observers import Observer, state_observer
from mf_envs.mean_field.models.model import COUPLINGS, legal_by_node, table_by_node
from mf_envs.mean_field.models.rewards import Function, Reward, RewardSource
from mf_envs.mean_field.models.timeline import Shocks, Timeline, TreeTooLargeError
from mf_envs.policies import Policy, PolicyLike, TabularPolicy, UniformPolicy
from mf_envs.storage.fingerprints import fingerprint
from mf_envs.storage.identity import reward_digest

# The most numbers in the observations of one reply, which bounds a learner's working memory.
MAX_REPLY_ENTRIES = 2**23
GIVEN = ("sizes", "reward", "class")


@dataclass(frozen=True, eq=False, init=False)
class MeanFieldSpec:
    """The sizes of a mean-field game, and whatever else is known of it but its transitions.

    With continuous states, `n_states`, `initial`, `reward` and policies refer to the model's grid.

    Args:
        horizon: The steps in an episode. None is a stationary game, and `horizon` then becomes the
            step at which its episodes are truncated.
        n_states: The number of states S.
        n_actions: The number of actions A.
        initial: The start distribution (S,), if it is known.
        reward: The reward in any form that a `MeanFieldModel` takes, if it is known.
        coupling: Whether the game depends on the density of the "state" or the "state_action" pairs.
            By default it is the first if the reward is given, and else the second, which covers both.
        mode: The env's mode: "probe", "generative" or "control".
        observer: Turns states into observations. By default these are pairs (step, state).
        model_class: A class of models that holds the truth, or a function that builds one. The
            attribute is such a function, or None.
        legal: Booleans (S, A) or (H, S, A), if they are known. The attribute has `policy_shape`.
        terminal_reward: As a `MeanFieldModel` takes it, beside a `reward`. The attribute is a function.
        discount: As a `MeanFieldModel` takes it.
        shocks: The common noise, as a `MeanFieldModel` takes it.
        n_agents: The number of agents in each game, where episodes come from an N-agent env.
        shows_density: Whether the env shows the state densities. A reply built by hand may leave them out.
        layout: How `predict` reads a simulator's observations.
        action_values: (A, k) the action in each column of a table, where the env takes a `Box` of them.
        grid: The cells of a `GaussianModel`.

    Example:
        >>> agent = mf_agents.make("omle", MeanFieldSpec(horizon=10, n_states=5, n_actions=2))
    """

    horizon: int
    n_states: int
    n_actions: int
    initial: Floats | None
    reward: Reward | None
    coupling: str
    mode: str
    observer: Observer
    model_class: Callable[[], object] | None
    legal: Mask | None
    terminal_reward: Callable[..., Floats] | None
    timeline: Timeline
    shocks: Shocks | None
    n_agents: int | None
    shows_density: bool
    layout: StateLayout | None
    action_values: Floats | None
    grid: Grid | None

    def __init__(
        self,
        horizon: int | None,
        n_states: int,
        n_actions: int,
        initial: ArrayLike | None = None,
        reward: RewardSource | Reward | None = None,
        coupling: str | None = None,
        mode: str = "probe",
        observer: Observer | None = None,
        model_class: object = None,
        *,
        legal: ArrayLike | None = None,
        terminal_reward: ArrayLike | Function | None = None,
        discount: float = 1.0,
        shocks: Shocks | None = None,
        n_agents: int | None = None,
        shows_density: bool = False,
        layout: StateLayout | None = None,
        action_values: ArrayLike | None = None,
        grid: Grid | None = None,
    ) -> None:
        pairs = checks.whole_number("n_states", n_states), checks.whole_number("n_actions", n_actions)
        checks.refuse_oversize("a policy", checks.whole_number("horizon", horizon or 1), *pairs)
        timeline = Timeline(horizon, discount, shocks, math.prod(pairs))
        allowed = legal_by_node(legal, timeline, pairs)
        if reward is None and terminal_reward is not None:
            raise ValueError("terminal_reward= needs reward= too")
        if reward is not None and not isinstance(reward, Reward):
            reward = Reward(reward, terminal_reward, timeline, pairs, allowed)
        coupling = coupling or ("state_action" if reward is None else "state")
        if layout is not None and layout.states is not None:
            observer = AxesObserver(timeline.episode_length, layout)
        if layout is not None and layout.actions is not None and layout.actions.counts:
            action_values = layout.actions.levels
        if model_class is not None and not callable(model_class):
            model_class = partial(_same, model_class)
        vars(self).update(
            horizon=timeline.episode_length,
            n_states=pairs[0],
            n_actions=pairs[1],
            initial=None if initial is None else checks.distributions("initial", initial, pairs[:1]),
            reward=reward,
            coupling=checks.one_of("coupling", coupling, COUPLINGS),
            mode=checks.one_of("mode", mode, ("probe", "generative", "control")),
            observer=observer or state_observer(timeline, n_states),
            model_class=model_class,
            legal=allowed,
            terminal_reward=partial(_terminal, reward) if reward and reward.has_terminal else None,
            timeline=timeline,
            shocks=shocks,
            n_agents=None if n_agents is None else checks.whole_number("n_agents", n_agents),
            shows_density=shows_density,
            layout=layout,
            grid=grid,
            action_values=None if action_values is None else checks.finite("action_values", action_values),
        )

    @property
    def policy_shape(self) -> tuple[int, int, int]:
        """(nodes, S, A). There is a node for each step or history of shocks; a stationary game has one."""
        self.timeline.require_listed()
        return self.timeline.n_nodes, self.n_states, self.n_actions

    @property
    def stationary(self) -> bool:
        """Whether the game has no horizon, so that its episodes are truncated."""
        return self.timeline.stationary

    @property
    def discount(self) -> float:
        """What a reward is worth one step earlier. Replies' rewards are not discounted."""
        return self.timeline.discount

    @property
    def continuous(self) -> bool:
        """Whether replies hold positions in place of state indices."""
        return self.observer.representatives.dtype.kind == "f"

    @property
    def action_bounds(self) -> Floats | None:
        """(2, k) the corners of a `Box` of actions, or None where they are `Discrete`."""
        if self.layout is not None and self.layout.actions is not None:
            return self.layout.actions.bounds
        return None if self.action_values is None else self.action_values[[0, -1]]

    @property
    def why_no_table(self) -> str | None:
        """Why no policy of this game is a table of `policy_shape`, or None if they may be."""
        if not self.timeline.is_listed:
            return "its tree of shocks is too large to list"
        return None if self.layout is None else self.layout.why_no_table

    def require_table(self, user: str) -> None:
        """Refuse a game that has no table, and name the agents that take it."""
        if self.why_no_table is None:
            return
        if not self.timeline.is_listed:
            remedy = 'dqn-md or ppo-fp, which learn from samples, or "master", which plans from the model'
        else:
            remedy = "dqn-md, dqn-fp or ppo-fp" if self.action_bounds is None else "sac-fp or ppo-fp"
        error = ValueError if self.timeline.is_listed else TreeTooLargeError
        raise error(f"{user} needs a table over the whole game, but {self.why_no_table}. Use {remedy}.")

    def readable(self, policy: TabularPolicy) -> TabularPolicy:
        """The table as a policy that reads the env's own observations, where that takes a grid."""
        if self.grid is not None and self.action_values is not None:
            cells = dataclasses.asdict(self.grid)
            return GridPolicy(
                policy.table, self.timeline.horizon, cells=cells, action_values=self.action_values
            )
        if self.layout is None or self.layout.plain:
            return policy
        return SimulatorTable(policy.table, layout=self.layout)

    @property
    def max_episodes(self) -> int:
        """The most episodes that one request may ask for. In an N-agent env these are whole games."""
        width = self.n_states * self.n_actions if self.mode == "control" else 4
        width = max(width, self.n_states * self.shows_density, self.observer.representatives[0].size)
        game = self.n_agents or 1
        return game * max(1, MAX_REPLY_ENTRIES // ((self.horizon + 1) * width * game))

    @cached_property
    def identity(self) -> dict[str, str]:
        """Digests of what it gives a learner, by behaviour."""
        timeline = self.timeline
        shape = timeline.n_nodes, self.n_states, self.n_actions
        weights = timeline.weights if timeline.is_listed else self.discount
        sizes = shape, self.horizon, weights, self.legal, self.n_agents
        shown: tuple[object, ...] = self.mode == "control", self.observer.space.shape
        if self.layout is not None and not self.layout.plain:
            shown += (self.layout.states, self.layout.actions)
        digests = {"sizes": fingerprint(sizes, shown, self.initial, self.coupling)}
        if self.reward is not None:
            digests["reward"] = reward_digest(self.reward, self.coupling == "state")
        if self.model_class is not None:
            digests["class"] = fingerprint(self.model_class())
        return digests

    def uniform(self) -> Floats:
        """A new table of `policy_shape` that is uniform over the legal actions."""
        table = np.full(self.policy_shape, 1 / self.n_actions)
        return table if self.legal is None else masks.restricted(table, self.legal)

    def uniform_policy(self) -> Policy:
        """Uniform play, also where the game has no table."""
        if self.layout is not None and self.why_no_table:
            return UniformActions(self.layout)
        return TabularPolicy((self if self.timeline.is_listed else self.without_shocks()).uniform())

    def without_shocks(self) -> "MeanFieldSpec":
        """The sizes and the legal actions of a game with a horizon, with one node for each step."""
        legal = None if self.legal is None else self.legal[self.timeline.first_nodes[:-1]]
        sizes = self.horizon, self.n_states, self.n_actions
        return MeanFieldSpec(
            *sizes, observer=self.observer, legal=legal, discount=self.discount, n_agents=self.n_agents
        )

    def table(self, policy: PolicyLike) -> Floats:
        """A policy's checked table of `policy_shape`. None is `uniform()`."""
        self.require_table("this score")
        is_uniform = isinstance(policy, UniformPolicy) and policy.action_counts == (self.n_actions,)
        if policy is None or is_uniform:
            return self.uniform()
        if self.layout is not None:
            policy = getattr(policy, "table", policy)  # Networks have one where there is a grid.
        table = table_by_node(policy, self.timeline, self.n_states)
        return checks.distributions("a policy", table, self.policy_shape)

    def given(self, knowledge: str) -> Self:
        """This spec with no more than the "sizes", the "reward" and start too, or the "class" as well."""
        withheld: dict[str, object] = {}
        if checks.one_of("given", knowledge, GIVEN) != "class":
            withheld["model_class"] = None
        if knowledge == "sizes":
            withheld |= dict.fromkeys(("initial", "reward", "terminal_reward"))
            # A query must have the density's shape.
            withheld["coupling"] = self.coupling if self.mode == "generative" else "state_action"
        spec = copy.copy(self)
        vars(spec).update(withheld)
        vars(spec).pop("identity", None)
        return spec


def _same(thing: object) -> object:
    return thing


def _terminal(reward: Reward, mu: ArrayLike, shock: int | None = None) -> Floats:
    leaf = reward.timeline.node(reward.timeline.n_steps - 1, shock)
    return reward.terminal(np.array([leaf]), checks.floats("mu", mu)[None])[0].copy()


@dataclass(frozen=True, eq=False)
class GameSpec:
    """The sizes and the declared structure of a Markov game.

    Attributes:
        horizon: The most steps in an episode.
        action_counts: Each player's number of actions.
        observation_space: That of what all players are shown. An image keeps its shape.
        n_latent: The number of latent states (for each player, in a factored game), if declared.
        zero_sum: Whether the game is declared to be two-player zero-sum.
        reward_range: Declared bounds on one step's reward, if any.
        neighbourhoods: In a factored game, the players whose states each player depends on.
        seat: The player for whom `predict` acts, if the env is a one-seat env.
        shared: What all players are shown: the one "observation" that the env gives them all, its
            "state", or None if it has neither.
        views: Each player's `View` of the private observations, where these differ or have masks.
        state_space: The space by which the env's `state()` is flattened, if that is not an array.
        discount: What a reward is worth one step earlier. Replies' rewards are not discounted.
        masked: Whether the game is declared to have illegal actions. Replies' `masks` show which they are.
        players: How `predict` reads the observations of a PettingZoo env that is not ours.
    """

    horizon: int
    action_counts: tuple[int, ...]
    observation_space: gymnasium.spaces.Box
    n_latent: int | None = None
    zero_sum: bool = False
    reward_range: tuple[float, float] | None = None
    neighbourhoods: tuple[tuple[int, ...], ...] | None = None
    seat: int | None = None
    _: KW_ONLY
    shared: Literal["observation", "state"] | None = "observation"
    views: tuple[View, ...] | None = None
    state_space: AnySpace | None = None
    discount: float = 1.0
    masked: bool = False
    players: tuple[Player, ...] | None = dataclasses.field(default=None, repr=False)

    @property
    def n_players(self) -> int:
        """The number of players M."""
        return len(self.action_counts)

    @cached_property
    def n_features(self) -> int:
        """The length of a flattened observation."""
        return math.prod(self.observation_space.shape)

    @property
    def n_private_features(self) -> int:
        """The length of all players' views side by side. Without `views` they share one observation."""
        if self.views is None:
            return self.n_features
        return (self.views[-1].mask_columns or self.views[-1].columns)[1]

    @property
    def max_episodes(self) -> int:
        """The most episodes that one request may ask for."""
        width = max(self.n_features, self.n_private_features)
        return max(1, MAX_REPLY_ENTRIES // ((self.horizon + 1) * width))

    @property
    def identity(self) -> dict[str, str]:
        """A digest of what it gives a learner."""
        sizes = self.horizon, self.action_counts, self.n_features, self.neighbourhoods
        discount = () if self.discount == 1 else (self.discount,)
        return {"sizes": fingerprint(sizes, self.shared, self.views, *discount)}

    def given(self, knowledge: str) -> Self:
        """This spec, which holds neither rewards nor a class to withhold."""
        checks.one_of("given", knowledge, GIVEN)
        return self


Spec = MeanFieldSpec | GameSpec
