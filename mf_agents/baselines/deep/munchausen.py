"""Munchausen deep online mirror descent (Laurière et al., 2022, arXiv 2203.11973).

Mirror descent plays the softmax of the sum of all its past Q-values. Adding τ log π to the reward makes
one Q-network learn that sum, so nothing is averaged and no past network is kept.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from mf_agents.baselines.deep.dqn import DQNResponder, SquaredErrorDQN
from mf_agents.baselines.deep.responder import Keywords, Responder
from mf_agents.baselines.deep.rounds import Baseline, Episodes
from mf_agents.baselines.deep.settings import BaselineSettings, Changes, reading_crowd
from mf_agents.baselines.episodes import Trajectories
from mf_agents.baselines.networks import ActionNetwork
from mf_agents.core.learner import Report
from mf_agents.core.messages.requests import Request
from mf_agents.core.messages.specs import MeanFieldSpec
from mf_agents.core.settings import Positive, Share
from mf_envs.checks import Floats
from mf_envs.policies import TabularPolicy

LOG_FLOOR = math.log(1e-6)  # of a probability, so that an action which was given up can come back


class MunchausenDQN(SquaredErrorDQN):
    """DQN whose target evaluates π = softmax(Q_previous / τ), which stands still for a round."""

    def __init__(self, *arguments: object, temperature: float, alpha: float, **options: object) -> None:
        super().__init__(*arguments, **options)  # type: ignore[arg-type]
        self.temperature, self.alpha = temperature, alpha
        # As a part of the policy, it is saved with the other networks.
        self.policy.q_net_previous = self.q_net_previous = self.policy.make_q_net().eval()
        self.end_round()

    def targets(self, batch: ReplayBufferSamples) -> torch.Tensor:
        """r + α τ log π(a|s) + γ Σ π(a′|s′) (Q_target(s′, a′) − τ log π(a′|s′)), as (n, 1)."""
        tau = self.temperature
        log_policy = (self.q_net_previous(batch.observations) / tau).log_softmax(dim=1).clamp(min=LOG_FLOOR)
        next_log_policy = (self.q_net_previous(batch.next_observations) / tau).log_softmax(dim=1)
        soft_q = self.q_net_target(batch.next_observations) - tau * next_log_policy.clamp(min=LOG_FLOOR)
        next_values = (next_log_policy.exp() * soft_q).sum(dim=1, keepdim=True)
        bonus = self.alpha * tau * log_policy.gather(1, batch.actions)
        return batch.rewards + bonus + (1 - batch.dones) * self.gamma * next_values

    def end_round(self) -> None:
        self.q_net_previous.load_state_dict(self.q_net.state_dict())


class MunchausenResponder(DQNResponder):
    greedy = False
    base = MunchausenDQN

    def options(self) -> tuple[Keywords, Keywords]:
        options, policy_options = super().options()
        return options | {"temperature": self.recipe.temperature, "alpha": self.recipe.alpha}, policy_options

    def actor(self) -> list[torch.nn.Module]:
        return list(self.model.q_net_previous.q_net)

    def scores(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model.q_net_previous(inputs)

    def reward_scale_samples(self, episodes: Trajectories) -> Floats:
        """Returns, scaled as if the rewards were independent. Where they persist, steps must be shorter."""
        weights = self.model.gamma ** np.arange(episodes.rewards.shape[1])
        return (episodes.rewards @ weights)[:, None] / np.linalg.norm(weights)

    def network(self) -> ActionNetwork:
        """π, whose logits are Q_previous / τ."""
        network, tau = super().network(), self.recipe.temperature
        if not network.layers:
            return replace(network, first=network.first / tau, step_biases=network.step_biases / tau)
        *hidden, (weights, bias) = network.layers
        return replace(network, layers=(*hidden, (weights / tau, bias / tau)))


@dataclass(frozen=True)
class MunchausenSettings(BaselineSettings):
    """The settings of DQN, and these.

    Attributes:
        temperature: τ, in units of the return's standard deviation over √H. By default it is 0.7 √H,
            or 0.25 √H where the network reads the crowd. A step of mirror descent is 1 / τ.
        alpha: The share of the old logits that a round keeps. Below 1, the gap has a floor.
    """

    temperature: Positive | None = None
    alpha: Share | None = None


class MunchausenMirrorDescent(Baseline):
    Settings = MunchausenSettings
    accepts = (MeanFieldSpec,)
    algorithm = "dqn"

    def changes(self, family: str) -> Changes:
        if family != "dqn":
            raise ValueError("Munchausen mirror descent needs DQN, or a subclass of it")
        # The luck that a crowd's probes share is taken out of their rewards, which allows longer steps.
        reads_crowd = reading_crowd(self.spec, self.settings)
        return {
            # The error in a learned value grows as the root of the steps in an episode.
            "temperature": (0.25 if reads_crowd else 0.7) * math.sqrt(self.spec.horizon),
            "alpha": 0.99,
            "exploration": (0.3, 0.3),
            "memory": 1,
            "growth": 1,
            "learning_rate": 0.01,
        }

    def responder_class(self) -> type[Responder]:
        return MunchausenResponder

    def ask(self) -> Request:
        return self.arena.request(self._policy(), {0: self.exploring(0)}, self.request_episodes())

    def tell(self, request: Request, reply: Episodes) -> dict[str, float] | None:
        episodes = self.train(0, reply)
        if not self.count(request.episodes):
            return None
        self.responders[0].model.end_round()
        self.state.round += 1
        return {"round": self.state.round - 1, "return": episodes.mean_return()}

    def report(self) -> Report:
        return Report(self._policy(), details={"rounds": self.state.round - 1})

    def rates(self, episodes: int) -> tuple[float, float]:
        """Each round's values enter the policy, so each needs the learning rate to fall."""
        return self.round_rates()

    def _policy(self) -> TabularPolicy:
        return self.arena.policy(0, self.responders[0].network(), 0 if self.state.round > 1 else 1)
