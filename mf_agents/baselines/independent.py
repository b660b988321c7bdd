"""Independent learners: every player trains on the same episodes, and nothing is averaged.

In a mean-field game the population plays the learner's latest policy.
"""

from mf_agents.baselines.rounds import Baseline, Episodes
from mf_agents.baselines.settings import Changes
from mf_agents.core.requests import Request
from mf_agents.core.results import Report
from mf_envs.policies import Policy

TUNED: dict[str, Changes] = {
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


class IndependentDQN(Baseline):
    algorithm = "dqn"

    def changes(self, family: str) -> Changes:
        return TUNED.get(family, {})

    def ask(self) -> Request:
        playing = {player: self.exploring(player) for player in range(len(self.responders))}
        return self.arena.request(self._latest(), playing, self.request_episodes())

    def tell(self, request: Request, reply: Episodes) -> dict[str, float] | None:
        shares = [self.train(player, reply) for player in range(len(self.responders))]
        if not self.count(request.episodes):
            return None
        self.state.round += 1
        return {"round": self.state.round - 1, "return": shares[0].mean_return()}

    def report(self) -> Report:
        return Report(self._latest(), details={"rounds": self.state.round - 1})

    def _latest(self) -> Policy:
        epsilon = 0 if self.state.episodes else 1
        responders = enumerate(self.responders)
        return self.arena.joint([self.arena.policy(i, each.network(), epsilon) for i, each in responders])


class IndependentPPO(IndependentDQN):
    algorithm = "ppo"
