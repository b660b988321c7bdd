"""The handle that users hold: a learner, a sampler, and the account of what has been spent."""

import copy
import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mf_agents.core import prediction
from mf_agents.core.learner import Learner
from mf_agents.core.progress import progress_of
from mf_agents.core.requests import Reply, Request
from mf_agents.core.results import Result, Status
from mf_agents.core.sampler import Sampler
from mf_agents.core.specs import GameSpec
from mf_envs import checks, storage
from mf_envs.seeding import stream

LEARNER_STREAM, REQUEST_STREAM, PREDICT_STREAM = range(3)


@dataclass
class Account(storage.Storable, tag="account"):
    """All that the handle itself remembers."""

    predict_rng: np.random.Generator
    episodes: int = 0
    queries: int = 0
    requests: int = 0
    credit: int = 0  # steps that `learn` allowed, but that were too few for the next request
    pending: Request | None = None
    parts: list[Reply] = field(default_factory=list)  # what has been sampled of `pending`
    sampled: int = 0  # the episodes in `parts`
    history: list[dict[str, Any]] = field(default_factory=list)


class Agent:
    """Built by `mf_agents.make`. Limits are kept in steps: an episode is H of them, a query one."""

    def __init__(
        self,
        name: str,
        learner: Learner,
        sampler: Sampler | None,
        seed: int,
        choices: dict[str, object] | None = None,
    ) -> None:
        self.name, self.learner, self.sampler, self.seed = name, learner, sampler, seed
        self.choices = choices or {}  # the keywords of `make` that are no settings of the learner
        self.spec = learner.spec
        self.account = Account(stream(seed, PREDICT_STREAM))
        self._result: Result | None = None

    @property
    def episodes(self) -> int:
        return self.account.episodes

    @property
    def queries(self) -> int:
        return self.account.queries

    @property
    def iterations(self) -> int:
        return self.account.requests if self.learner.iterations is None else self.learner.iterations

    @property
    def policy(self) -> Any:
        return self.result().policy

    def ask(self) -> Request | None:
        """The next request, or None when the learner or its budget is finished.

        Asking again before `tell` gives the same request.
        """
        if self.account.parts:
            self._deliver()
        return self._pending()

    def tell(self, reply: Any) -> None:
        """Answer the last request. A malformed reply raises, and the request stays open."""
        request = self.account.pending
        if request is None or self.account.parts:
            raise RuntimeError("there is no open request: call ask() before tell()")
        self._receive(request.checked(reply, self.spec), request.episodes, request.queries)

    def learn(
        self,
        episodes: int | None = None,
        *,
        queries: int | None = None,
        iterations: int | None = None,
        seconds: float | None = None,
        callback: Callable[["Agent"], bool | None] | None = None,
        progress_bar: bool = False,
    ) -> Result:
        """Run the ask/tell loop until the first limit. A further call adds to it.

        Two calls give the same result as one call with the sum of their limits, except for
        `seconds`. `callback(agent)` runs after each request, and stops the loop by returning False.
        """
        self.advance(episodes, queries, iterations, seconds, callback, progress_bar)
        return self.result()

    def advance(
        self,
        episodes: int | None = None,
        queries: int | None = None,
        iterations: int | None = None,
        seconds: float | None = None,
        callback: Callable[["Agent"], bool | None] | None = None,
        progress_bar: bool = False,
    ) -> None:
        """`learn` without the work of building a result."""
        if self.sampler is None:
            raise RuntimeError("this agent was made from a spec, so it has no env: use ask() and tell()")
        no_limit = all(
            limit is None for limit in (episodes, queries, iterations, seconds, self.learner.budget)
        )
        if no_limit and not self.learner.ends_alone:
            raise ValueError("learn() needs a limit: episodes=, queries=, iterations= or seconds=")
        steps = min(_limit("episodes", episodes) * self.spec.horizon, _limit("queries", queries))
        last_step = self._steps + self.account.credit + steps
        last_iteration = self.iterations + _limit("iterations", iterations)
        duration = math.inf if seconds is None else checks.real_number("seconds", seconds, 0)
        self.account.credit = 0
        with progress_of(self.name, progress_bar) as show:
            started, first_step, first_iteration = time.monotonic(), self._steps, self.iterations
            while self.iterations < last_iteration and time.monotonic() - started < duration:
                if self._pending() is None:
                    break
                if not self._sample(self.sampler, last_step - self._steps):
                    self.account.credit = int(last_step - self._steps)
                    break
                show(
                    (self._steps - first_step, min(last_step, self._last_step) - first_step),
                    (self.iterations - first_iteration, last_iteration - first_iteration),
                    (time.monotonic() - started, duration),
                )
                if callback is not None and callback(self) is False:
                    break

    def result(self) -> Result:
        """The present answer, from every sample spent so far."""
        if self._result is None:
            agent = self
            if self.account.parts:
                # A copy learns from the unfinished request, so that stopping here changes nothing later.
                agent = Agent(self.name, copy.deepcopy(self.learner), None, self.seed)
                agent.account = dataclasses.replace(self.account, history=list(self.account.history))
                agent._deliver()
            report, waiting = agent.learner.report(), self.account.pending
            if report.status == Status.BUDGET and waiting is not None and waiting.queries:
                reason = f"{report.message} Its next batch takes {waiting.queries:,} queries."
                report = dataclasses.replace(report, reason=reason)
            self._result = Result(
                **vars(report),
                episodes=self.episodes,
                queries=self.queries,
                iterations=agent.iterations,
                history=tuple(agent.account.history),
            )
        return self._result

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[Any, Any]:
        """Actions for one observation or a batch, and the state to pass to the next call.

        Actions are drawn from the learned policy, without exploration, whatever `deterministic`
        says: the most likely action of an equilibrium is not an equilibrium.
        """
        rng = self.account.predict_rng
        return prediction.predict(self.spec, self.policy, observation, state, episode_start, rng)

    def seat(self, player: int) -> prediction.Seat:
        """An object whose `predict` gives one player's action in a Markov game."""
        if not isinstance(self.spec, GameSpec):
            raise ValueError("only a Markov game has seats")
        spec = dataclasses.replace(self.spec, seat=None)

        def predict_jointly(observation: Any, state: Any, starts: Any) -> tuple[Any, Any]:
            return prediction.predict(spec, self.policy, observation, state, starts, self.account.predict_rng)

        return prediction.Seat(predict_jointly, checks.index("player", player, spec.n_players))

    def save(self, path: storage.PathLike) -> None:
        """Write a checkpoint that `mf_agents.load` continues from."""
        settings = self.learner.settings
        fields = {part.name: getattr(settings, part.name) for part in dataclasses.fields(settings)}
        content = {
            "name": self.name,
            "seed": self.seed,
            "budget": self.learner.budget,
            "settings": fields | self.choices,
            "horizon": self.spec.horizon,
            "fingerprints": self.fingerprints(),
            "account": self.account,
            "rng": self.learner.rng,
            "state": self.learner.state,
        }
        storage.write(path, "agent", content)

    def fingerprints(self) -> dict[str, str]:
        """Digests of the spec and, where it is at hand, of the model. The learner never sees them."""
        return {"spec": self.spec.fingerprint()} | (self.sampler.fingerprints() if self.sampler else {})

    @property
    def _steps(self) -> int:
        return self.episodes * self.spec.horizon + self.queries

    @property
    def _last_step(self) -> float:
        return _limit("budget", self.learner.budget) * (
            self.spec.horizon if self.learner.unit == "episodes" else 1
        )

    def _pending(self) -> Request | None:
        account, horizon = self.account, self.spec.horizon
        room = self._last_step - self._steps
        if account.pending is None and room > 0 and (request := self.learner.ask()) is not None:
            if request.episodes > self.spec.max_episodes:
                raise ValueError(
                    f"a request may ask for {self.spec.max_episodes} episodes, not {request.episodes}"
                )
            if getattr(request, "with_latents", False) and not self.learner.privileged:
                raise ValueError("only a learner marked as privileged may ask for latent states")
            if request.episodes * horizon > room >= horizon:
                request = request.first(int(room // horizon))
            seed = int(stream(self.seed, REQUEST_STREAM, account.requests).integers(2**63))
            account.pending = dataclasses.replace(request, seed=seed, horizon=horizon)
            if request.queries:
                self._result = None  # its message names the waiting batch
        request = account.pending
        if request is None or (request.episodes - account.sampled) * horizon + request.queries > room:
            return None
        return request

    def _sample(self, sampler: Sampler, room: float) -> bool:
        """Sample as much of the open request as fits in `room` steps, and say whether any did."""
        request, start = self.account.pending, self.account.sampled
        assert request is not None
        episodes = int(min(request.episodes - start, room / self.spec.horizon))
        if request.queries > room or (request.episodes and not episodes):
            return False
        self._receive(sampler.answer(request, start, start + episodes), episodes, request.queries)
        return True

    def _receive(self, reply: Any, episodes: int, queries: int) -> None:
        account = self.account
        assert account.pending is not None
        account.parts.append(reply)
        account.sampled += episodes
        account.episodes += episodes
        account.queries += queries
        self._result = None
        if account.sampled == account.pending.episodes:
            self._deliver()

    def _deliver(self) -> None:
        account = self.account
        request, parts, sampled = account.pending, account.parts, account.sampled
        assert request is not None
        reply = None if parts[0] is None else type(parts[0]).join(parts)
        record = self.learner.tell(request if sampled == request.episodes else request.first(sampled), reply)
        account.pending, account.parts, account.sampled = None, [], 0
        account.requests += 1
        if record is not None:
            spent = {"iterations": self.iterations, "episodes": self.episodes, "queries": self.queries}
            account.history.append(spent | record)


def _limit(name: str, limit: Any) -> float:
    return math.inf if limit is None else checks.count(name, limit)
