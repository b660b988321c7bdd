"""The schedule of Alg. 1 as printed, and the regret-to-PAC conversion (Alg. 3) of its control branch."""

import math
from dataclasses import dataclass, field

from mf_agents.mean_field.selection import Verdict
from mf_envs.checks import Floats
from mf_envs.storage import Storable


@dataclass
class Regret2Pac(Storable):
    """Alg. 3: try a few of the policies played, drawn at random, and keep the best mean return."""

    drawn: list[Verdict]
    episodes_each: int
    returns: Floats
    episodes: int = 0

    @property
    def finished(self) -> bool:
        return self.episodes == self.episodes_each * len(self.drawn)

    def wanted(self) -> tuple[Floats, int]:
        """The policy to deploy next, and the episodes that it still needs."""
        number, done = divmod(self.episodes, self.episodes_each)
        return self.drawn[number].table, self.episodes_each - done

    def add(self, rewards: Floats) -> None:
        self.returns[self.episodes // self.episodes_each] += rewards.sum()
        self.episodes += len(rewards)

    def winner(self) -> Verdict:
        return self.drawn[int(self.returns.argmax())]


@dataclass
class Rounds(Storable):
    """A round takes H episodes in Mode 1 and, in a game, H in Mode 2, and keeps one transition of each."""

    limit: int | None  # K, if it is known
    is_game: bool
    done: int = 0
    deviating: bool = False
    played: list[Verdict] = field(default_factory=list)
    good: int = 0  # how many of those were within epsilon
    conversion: Regret2Pac | None = None

    def radius(self, n_models: int, horizon: int, delta: float, budget: int | None) -> float:
        """Line 9. K is the limit, or what the budget allows, or else this round's own number."""
        planned = self.limit or (budget or 0) // ((1 + self.is_game) * horizon)
        return math.log(2 * n_models * max(planned, self.done + 1) * horizon / delta)

    def ends_round(self) -> bool:
        """Count a request, and say whether it was the last of its round."""
        self.deviating = self.is_game and not self.deviating
        self.done += not self.deviating
        return not self.deviating

    def add(self, verdict: Verdict) -> None:
        self.played.append(verdict)
        self.good += verdict.settled

    @property
    def over(self) -> bool:
        """Without K, control ends when a policy drawn at random is good with probability 2/3."""
        if self.limit is not None:
            return self.done >= self.limit
        return self.good > 0 and 3 * self.good >= 2 * self.done
