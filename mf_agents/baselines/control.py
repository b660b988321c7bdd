"""PPO as the social planner on mode="control": one player, whose action is a decision rule."""

import numpy as np
from gymnasium import spaces

from mf_agents.baselines.features import ObservationFeatures
from mf_agents.baselines.networks import GaussianActor
from mf_agents.baselines.rounds import Baseline
from mf_agents.baselines.settings import Changes
from mf_agents.baselines.trajectories import Trajectories
from mf_agents.core.requests import ControlEpisodes, ControlRequest
from mf_agents.core.results import Report
from mf_agents.core.specs import MeanFieldSpec
from mf_envs.mean_field.control import decision_rules
from mf_envs.policies import TabularPolicy


class ControlArena:
    def __init__(self, spec: MeanFieldSpec) -> None:
        self.features = ObservationFeatures.of(spec.horizon, 1 + spec.n_states)
        self.action_spaces = [spaces.Box(-1, 1, (spec.n_states * spec.n_actions,))]

    def trajectories(self, reply: ControlEpisodes, player: int) -> Trajectories:
        observations = np.ascontiguousarray(reply.observations, dtype=np.float32)
        return Trajectories(observations, reply.actions, reply.rewards.astype(np.float64, order="C"))


class ControlPPO(Baseline):
    """Each round, and a budget, ends with one episode without noise: turn 1, which traces the policy."""

    algorithm = "ppo"

    def changes(self, family: str) -> Changes:
        if family == "dqn":
            raise ValueError('DQN needs discrete actions, so only "ppo" applies to mode="control"')
        network = {"hidden": (64, 64), "learning_rate": 0.003, "weight_decay": 0, "entropy": 0}
        return network | {"round_episodes": 16, "round_requests": 4}

    def new_arena(self) -> ControlArena:
        return ControlArena(self.spec)

    def ask(self) -> ControlRequest:
        responder, episodes = self.responders[0], self.request_episodes()
        spread = responder.model.policy.log_std.detach().exp().numpy()
        if self.budget:
            episodes = min(episodes, self.budget - self.state.episodes - 1)
        if self.state.turn or not episodes:
            spread, episodes = np.zeros_like(spread), 1
        return ControlRequest(policy=GaussianActor(responder.network(), spread), episodes=episodes)

    def tell(self, request: ControlRequest, reply: ControlEpisodes) -> dict[str, float] | None:
        if not request.policy.spread.any():
            return self._keep_best(reply)
        self.train(0, reply)
        if self.count(request.episodes):
            self.state.round += 1
            self.state.turn = 1
        return None

    def report(self) -> Report:
        details = {"rounds": self.state.round - 1}
        if self.state.best is None:
            return Report(TabularPolicy.uniform(*self.spec.policy_shape), details=details)
        policy, value = self.state.best
        return Report(policy, details=details | {"value": value})

    def _keep_best(self, reply: ControlEpisodes) -> dict[str, float]:
        """The control env is deterministic, so one episode gives the traced policy's exact value."""
        state, value = self.state, float(reply.rewards.sum())
        if state.best is None or value > state.best[1]:
            rules = decision_rules(np.clip(reply.actions[0], -1, 1), self.spec.n_states)
            state.best = TabularPolicy(rules), value
        state.episodes += 1
        state.turn = 0
        return {"round": state.round - 1, "return": value}
