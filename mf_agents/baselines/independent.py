"""Independent learners: every player trains on the same episodes, and nothing is averaged.

In a mean-field game the population plays the learner's latest policy. On mode="control" the one
player is the planner.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mf_agents.baselines.arenas import ControlArena
from mf_agents.baselines.networks import GaussianActor
from mf_agents.baselines.rounds import Baseline
from mf_agents.core.requests import ControlEpisodes, ControlRequest, Request
from mf_agents.core.results import Report
from mf_envs.mean_field.control import decision_rules
from mf_envs.policies import TabularPolicy
from mf_envs.storage import Storable


@dataclass(frozen=True, eq=False)
class Trace(Storable):
    """The decision rules of a control episode played without noise, and its return."""

    policy: TabularPolicy
    value: float


class Independent(Baseline):
    controls = True
    changes: ClassVar = {
        # With no average to return, only a long memory damps the cycles of greedy play.
        "dqn": {
            "hidden": (64,),
            "exploration": (0.9, 0.1),
            "memory": 20,
            "learning_rate": 0.01,
            "weight_decay": 0.5,
        },
        "ppo": {"entropy": 0.1, "learning_rate": 0.003, "weight_decay": 0.1},
    }

    def ask(self) -> Request:
        if isinstance(self.arena, ControlArena):
            return self._control_request()
        playing = {player: self.exploring(player) for player in range(len(self.responders))}
        return self.arena.request(self._latest(), playing, self.request_episodes())

    def tell(self, request: Any, reply: Any) -> dict[str, Any] | None:
        if isinstance(self.arena, ControlArena) and not request.policy.spread.any():
            return self._keep_best(reply)
        shares = [self.train(player, reply) for player in range(len(self.responders))]
        if not self.count(request.episodes):
            return None
        record = {"round": self.state.round, "return": shares[0].mean_return()}
        self.state.round += 1
        self.state.turn = int(isinstance(self.arena, ControlArena))
        return None if self.state.turn else record

    def report(self) -> Report:
        details: dict[str, Any] = {"rounds": self.state.round - 1}
        if not isinstance(self.arena, ControlArena):
            return Report(self._latest(), details=details)
        if self.state.answer is None:
            return Report(TabularPolicy.uniform(*self.spec.policy_shape), details=details)
        return Report(self.state.answer.policy, details=details | {"value": self.state.answer.value})

    def _latest(self) -> Any:
        epsilon = 0 if self.state.episodes else 1
        trainings = enumerate(self.state.trainings)
        return self.arena.joint(
            [self.arena.policy(player, each.network, epsilon) for player, each in trainings]
        )

    def _control_request(self) -> ControlRequest:
        """Each round, and a budget, ends with one episode without noise: turn 1, which traces the policy."""
        state, training = self.state, self.state.trainings[0]
        spread = np.exp(training.parameters["policy"]["log_std"])
        episodes = self.request_episodes()
        if self.budget:
            episodes = min(episodes, self.budget - state.episodes - 1)
        if state.turn or not episodes:
            spread, episodes = np.zeros_like(spread), 1
        return ControlRequest(policy=GaussianActor(training.network, spread), episodes=episodes)

    def _keep_best(self, reply: ControlEpisodes) -> dict[str, Any]:
        """The control env is deterministic, so one episode gives the traced policy's exact value."""
        state, value = self.state, float(reply.rewards.sum())
        if state.answer is None or value > state.answer.value:
            rules = decision_rules(np.clip(reply.actions[0], -1, 1), self.spec.n_states)
            state.answer = Trace(TabularPolicy(rules), value)
        state.episodes += 1
        state.turn = 0
        return {"round": state.round - 1, "return": value}


class IndependentDQN(Independent):
    algorithm = "dqn"


class IndependentPPO(Independent):
    algorithm = "ppo"
