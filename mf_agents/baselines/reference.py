"""Reference policies, which show what a learner's score is worth. Two of them are shown the truth."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from mf_agents.core.learner import Learner, Report, Status
from mf_agents.core.messages.requests import GameEpisodes, GameRequest, Request
from mf_agents.core.messages.specs import GameSpec
from mf_agents.core.tools.process import one_thread
from mf_agents.planning.games.induction import solve_game
from mf_agents.planning.games.true_features import estimator_for
from mf_agents.planning.mean_field.newton.operators import as_matrix
from mf_agents.planning.mean_field.solving import solve
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.markov_games.evaluation import CONCEPTS
from mf_envs.markov_games.game import MarkovGame
from mf_envs.markov_games.tabular import TabularGame
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.protocols import MeanField
from mf_envs.numerics import simplex
from mf_envs.policies import Policy, TabularPolicy, UniformPolicy

# Large enough to hide the cost of a request, small enough to stay in the cache.
ORACLE_BATCH = 2**14


@dataclass(frozen=True)
class ReferenceSettings:
    """The settings of a reference policy.

    Attributes:
        concept: The equilibrium of a Markov game to plan for: "nash", "cce" or "ce".
    """

    concept: str = "nash"

    def __post_init__(self) -> None:
        checks.one_of("concept", self.concept, CONCEPTS)


class Fixed(Learner):
    """A policy that needs no data."""

    ends_alone = True

    def ask(self) -> None:
        return None

    def tell(self, request: Request, reply: None) -> None:
        raise RuntimeError("a fixed reference policy asks for no data")

    def _report(self, policy: Policy) -> Report:
        return Report(policy, Status.STALLED, reason="This reference policy is fixed and uses no samples.")


class Uniform(Fixed):
    """Every legal action is equally likely."""

    Settings = ReferenceSettings
    given = "nothing"
    private = True
    needs_table = False

    def report(self) -> Report:
        if isinstance(self.spec, GameSpec):
            return self._report(UniformPolicy(self.spec.action_counts))
        return self._report(self.spec.uniform_policy())


class Myopic(Fixed):
    """At each step, an equilibrium of the true immediate rewards, as if nothing came after."""

    Settings = ReferenceSettings
    privileged = True
    given = "the true model"

    def reveal(self, model: MarkovGame | MeanField) -> None:
        if isinstance(model, MarkovGame):
            solution = solve_game(model, self.settings.concept, lambda h, ahead: model.q_values(h, 0 * ahead))
            self._policy = solution.policy
        else:
            checks.one_of("concept for a mean-field model", self.settings.concept, ["nash"])
            self._policy = _myopic_crowd(model.discretize())

    def report(self) -> Report:
        return self._report(self._policy)


def _myopic_crowd(model: MeanFieldModel) -> TabularPolicy:
    if model.timeline.stationary:
        return solve(_without_future(model)).policy
    table, flow = np.empty(model.policy_shape), np.zeros((model.timeline.n_nodes + 1, model.n_states))
    flow[0] = model.initial
    for node, parent in enumerate(model.timeline.parents.tolist()):
        states = flow[parent + 1]
        table[node] = rule = _myopic_rule(model, node, states)
        flow[node + 1] = model.transitions.at(node, model.coupled(states, rule).copy()).push(rule, states)
    return TabularPolicy(table)


def _myopic_rule(model: MeanFieldModel, node: int, states: Floats) -> Floats:
    def reward(h: int, density: Floats) -> Floats:
        return model.reward.batch(np.array([node]), density[None])[0]

    if model.by_state:
        rewards = reward(0, states)
        return simplex.normalise(1.0 * (rewards == rewards.max(axis=1, keepdims=True)))
    # The reward depends on what the others do now, so even one step is a game.
    nowhere = np.zeros((model.n_states, model.n_actions, 1), dtype=np.int64)
    legal = None if model.legal is None else model.legal[node]
    one_step = MeanFieldModel(
        1, states, model.n_actions, nowhere + 1.0, reward, model.coupling, legal, successors=nowhere
    )
    return solve(one_step).policy.table[0]


def _without_future(model: MeanFieldModel) -> MeanFieldModel:
    """A stationary game at the discount 0: the crowd settles as before, but only the present counts."""

    def transition(h: int, density: Floats) -> csr_array:
        return as_matrix(model.transitions.at(0, density), model.n_states)

    moves = transition if model.transitions.fixed is None else transition(0, model.initial)
    return MeanFieldModel(
        None, model.initial, model.n_actions, moves, model.reward, model.coupling, model.legal, discount=0
    )


class LatentOracle(Learner):
    """Plays uniformly, sees the latent states, and plans on its empirical model.

    It shows what a budget buys when the representation is free. It is given the true decoder, a factored
    game's graph and a low-rank game's features, but learns every transition and reward from its episodes.
    Where all steps share their tables, it pools their samples.
    `details["values"]` holds each player's return in the empirical model.
    """

    Settings = ReferenceSettings
    accepts = (GameSpec,)
    privileged = True
    given = "the latent state"
    spec: GameSpec

    def reveal(self, model: MarkovGame) -> None:
        model.start_distribution()  # refuses a game too large to plan, before any episode is spent
        self._game, self._estimator = model, estimator_for(model)
        shapes = self._estimator.shapes()
        steps = model.n_tables if isinstance(model, TabularGame) else model.horizon
        self.state = {name: np.zeros((steps, *shape)) for name, shape in shapes.items()}

    def ask(self) -> GameRequest:
        counts, episodes = self.spec.action_counts, min(ORACLE_BATCH, self.spec.max_episodes)
        return GameRequest(
            episodes=episodes, policy=UniformPolicy(counts), action_counts=counts, with_latents=True
        )

    def tell(self, request: GameRequest, reply: GameEpisodes) -> None:
        assert reply.latents is not None
        latents = checks.indices("the reply's latent", reply.latents, self._game.n_states).T.copy()
        for h in range(self._game.horizon):
            joint = self._game.joint_index(reply.actions[:, h], len(reply.actions))
            for name, sums in self._estimator.sums(h, reply, latents[h], joint, latents[h + 1]).items():
                self.state[name][h % len(self.state[name])] += sums

    def report(self) -> Report:
        with one_thread():
            return self._estimator.report(self.state, self.spec, self.settings.concept)

    def restore(self, snapshot: dict[str, Floats]) -> None:
        if "squares" in self.state and "squares" not in snapshot:
            # Format versions 1 and 2 kept no spread of a block game's rewards, so theirs count as certain.
            visits = np.maximum(snapshot["moves"].sum(axis=-1, keepdims=True), 1)
            snapshot = snapshot | {"squares": snapshot["rewards"] ** 2 / visits}
        self.state = snapshot
