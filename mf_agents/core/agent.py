"""The handle that users hold: a learner, a sampler, and the account of what has been spent."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import methodcaller
from typing import Any

import numpy as np

from mf_agents.core import logging, prediction
from mf_agents.core.learner import AnyPolicy, Learner, Record, Report, Result, Status
from mf_agents.core.logging import progress_of, says_stop
from mf_agents.core.messages import known_masks
from mf_agents.core.messages.layouts import Observation
from mf_agents.core.messages.replies import ProbeEpisodes, Reply
from mf_agents.core.messages.requests import GameRequest, ProbeRequest, Request
from mf_agents.core.messages.specs import GameSpec, MeanFieldSpec
from mf_agents.core.prediction import Carried, Clock, Prediction
from mf_agents.core.recovery import Account, Journal, plain_interrupts
from mf_agents.core.samplers.choosing import Sampler
from mf_agents.core.samplers.stepping import UNREPEATABLE
from mf_agents.core.settings import names
from mf_envs import checks, storage
from mf_envs.numerics.sampling import stream
from mf_envs.policies import TabularPolicy

LEARNER_STREAM, REQUEST_STREAM, PREDICT_STREAM = range(3)
# An episode cannot be divided. With `seconds=`, a stationary game's may have this many steps for each second.
EPISODE_STEPS_PER_SECOND = 10_000


class Agent:
    """A learner with its env and the account of what it has spent. `mf_agents.make` builds it.

    Ctrl-C or an error leaves it as it was before the request in hand, ready to go on or to be saved.

    Args:
        name: The algorithm's name in the registry, or "module:Class".
        learner: The algorithm.
        sampler: What answers its requests, or None if you will.
        seed: Fixes every sample.
        knowledge: The `given` of `make`.
        literal: Whether the learner is the form that its paper prints.

    Attributes:
        spec: All that the learner knows in advance.
    """

    # Limits are kept in steps: an episode is H of them, and a query one.

    def __init__(
        self,
        name: str,
        learner: Learner,
        sampler: Sampler | None,
        seed: int,
        knowledge: str | None = None,
        literal: bool = False,
    ) -> None:
        self.name, self.sampler, self.seed = name, sampler, seed
        self._knowledge, self._literal = knowledge, literal
        self.spec = learner.spec
        self._journal = Journal(learner, Account(stream(seed, PREDICT_STREAM)))
        self._result: tuple[object, Result] | None = None  # the last one, and when it was made

    @property
    def learner(self) -> Learner:
        """The algorithm. After an interrupt or an error it may be a new object."""
        learner = self._journal.learner
        self._journal.drop_backup()  # The caller may change it, which no replay would repeat.
        return learner

    @property
    def account(self) -> Account:
        """What has been spent and recorded, and the open request."""
        return self._journal.account

    @account.setter
    def account(self, account: Account) -> None:
        self._journal.account = account

    @property
    def episodes(self) -> int:
        """The episodes spent so far. In an N-agent env, a game counts as N."""
        return self.account.episodes

    @property
    def queries(self) -> int:
        """The generative queries spent so far."""
        return self.account.queries

    @property
    def iterations(self) -> int:
        """The algorithm's iterations so far."""
        return _iterations(self._learner, self.account)

    @property
    def policy(self) -> AnyPolicy:
        """The present answer."""
        return self.result().policy

    @property
    def given(self) -> str:
        """What the learner was given in advance, as tables print it."""
        withheld = self._knowledge == "sizes" and isinstance(self.spec, MeanFieldSpec)
        return "sizes only" if withheld and self._learner.given != "nothing" else self._learner.given

    def ask(self) -> Request | None:
        """The next request, or None when the learner or its budget is finished.

        Asking again before `tell` gives the same request.
        """
        if self.account.parts:
            self._deliver(self.account)
        return self._pending()

    def tell(self, reply: Reply | None) -> None:
        """Answer the last request. A malformed reply raises, and the request stays open."""
        request = self.account.pending
        if request is None or self.account.parts:
            raise RuntimeError("there is no open request: call ask() before tell()")
        checked = request.checked(reply, self.spec)
        if self.account.source is None and isinstance(reply, Reply):
            self.account.source = reply.source()
        self._receive(checked, request.episodes, request.queries)

    def learn(
        self,
        episodes: int | None = None,
        *,
        queries: int | None = None,
        iterations: int | None = None,
        seconds: float | None = None,
        callback: Callable[["Agent"], bool | None] | None = None,
        progress_bar: bool = False,
        tensorboard_log: storage.PathLike | None = None,
    ) -> Result:
        """Run the ask/tell loop until the first limit. A further call adds to it.

        Two calls give the same result as one call with the sum of their limits, except for `seconds`.

        Args:
            episodes: The most episodes to sample. In an N-agent env, a game counts as N.
            queries: The most generative queries. An episode counts as H of them.
            iterations: The most iterations of the algorithm.
            seconds: The time after which no further request is made.
            callback: `callback(agent)` runs after each request, and stops the loop by returning False.
            progress_bar: Whether to show one.
            tensorboard_log: A folder for TensorBoard logs of `history` and of the exact score.

        Returns:
            The present `Result`.
        """
        self.advance(episodes, queries, iterations, seconds, callback, progress_bar, tensorboard_log)
        return self.result()

    def advance(
        self,
        episodes: int | None = None,
        queries: int | None = None,
        iterations: int | None = None,
        seconds: float | None = None,
        callback: Callable[["Agent"], bool | None] | None = None,
        progress_bar: bool = False,
        tensorboard_log: storage.PathLike | None = None,
    ) -> None:
        """`learn` without the work of building a result."""
        if self.sampler is None:
            raise RuntimeError("this agent was made from a spec, so it has no env: use ask() and tell()")
        no_limit = all(
            limit is None for limit in (episodes, queries, iterations, seconds, self._learner.budget)
        )
        if no_limit and not self._learner.ends_alone:
            raise ValueError("learn() needs a limit: episodes=, queries=, iterations= or seconds=")
        steps = min(_limit("episodes", episodes) * self.spec.horizon, _limit("queries", queries))
        last_step = self._steps + self.account.credit + steps
        last_iteration = self.iterations + _limit("iterations", iterations)
        duration = math.inf if seconds is None else self._checked_seconds(seconds)
        self.account.credit = 0
        with (
            plain_interrupts(),
            progress_of(self.name, progress_bar) as show,
            self._logging(tensorboard_log) as log,
            self._learner.watch(callback, self) as watcher,
        ):
            started, first_step, first_iteration = time.monotonic(), self._steps, self.iterations
            while self.iterations < last_iteration and time.monotonic() - started < duration:
                if (no_limit and self._learner.target_met) or self._pending() is None:
                    break
                if not self._sample(self.sampler, last_step - self._steps):
                    self.account.credit = int(last_step - self._steps)
                    break
                started += log()
                show(
                    (self._steps - first_step, min(last_step, self._last_step) - first_step),
                    (self.iterations - first_iteration, last_iteration - first_iteration),
                    (time.monotonic() - started, duration),
                )
                if watcher is not None and says_stop(watcher(self)):
                    break

    def set_logger(self, logger: object) -> None:
        """Give a Stable-Baselines3 baseline one of that library's loggers."""
        self._learner.set_logger(logger)
        self._journal.logger = logger

    def result(self) -> Result:
        """The present answer, from every sample spent so far."""
        waiting = 0 if self.account.pending is None else self.account.pending.queries
        now = self.account.requests, self.account.sampled, waiting
        if self._result is None or self._result[0] != now:
            self._result = now, self._new_result(waiting)
        return self._result[1]

    def predict(
        self,
        observation: Observation,
        state: Carried = None,
        episode_start: Observation = None,
        deterministic: bool = False,
        action_masks: Observation = None,
    ) -> Prediction:
        """Draw actions from the learned policy, with Stable-Baselines3's signature.

        Args:
            observation: What the env gave, or a batch of those.
            state: What the last call returned. It carries the step where observations do not show it.
            episode_start: Whether this is an episode's first observation, for each in the batch.
            deterministic: Ignored: the most likely action of an equilibrium is not an equilibrium.
            action_masks: The env's `info["action_mask"]`, or for a PettingZoo env a dict of them by agent.

        Returns:
            The actions, and the state to pass to the next call.
        """
        return self._predictor().predict(observation, Clock(state, episode_start), action_masks)

    def seat(self, player: int) -> prediction.SeatPredictor:
        """An object whose `predict` gives one player's action in a Markov game."""
        if not isinstance(self.spec, GameSpec):
            raise ValueError("only a Markov game has seats")
        return prediction.SeatPredictor(self._predictor, checks.index("player", player, self.spec.n_players))

    def save(self, path: storage.PathLike) -> None:
        """Write a checkpoint that `mf_agents.load` continues from."""
        learner = self._learner
        settings = {name: getattr(learner.settings, name) for name in names(type(learner.settings))}
        content = {
            "name": self.name,
            "seed": self.seed,
            "budget": learner.budget,
            "settings": settings | ({"literal": True} if self._literal else {}),
            "given": self._knowledge,
            "horizon": self.spec.horizon,
            "discount": self._stationary_discount,
            "mean_field": isinstance(self.spec, MeanFieldSpec),
            "identity": self._identity_to_save(),
            "has_samples": self._steps > 0,
            "state": learner.snapshot(),
            "account": self.account,
            "rng": learner.rng,
        }
        storage.write(path, "agent", content)

    @property
    def _stationary_discount(self) -> float | None:
        spec = self.spec
        return spec.discount if isinstance(spec, MeanFieldSpec) and spec.stationary else None

    def identity(self) -> dict[str, str]:
        """Digests of what the learner was given and of the env that it samples. It never sees them."""
        if self.account.source is None and self.sampler is not None:
            self.account.source = self.sampler.identity()
        return self.spec.identity | ({} if self.account.source is None else {"env": self.account.source})

    def _identity_to_save(self) -> dict[str, str]:
        try:
            return self.identity()
        except Exception as error:
            # What was learned must not be lost with a simulator that has broken down.
            identity = self.spec.identity | {"env": UNREPEATABLE}
            message = f"the env raised {error!r}, so load() will compare its sizes but not its behaviour"
            warnings.warn(message, stacklevel=3)
            return identity

    @property
    def _learner(self) -> Learner:
        return self._journal.learner

    def _checked_seconds(self, seconds: float) -> float:
        seconds, spec = checks.real_number("seconds", seconds, 0), self.spec
        stationary = isinstance(spec, MeanFieldSpec) and spec.stationary
        too_long = stationary and spec.horizon > EPISODE_STEPS_PER_SECOND * max(seconds, 1)
        if too_long and (request := self._pending()) is not None and request.episodes:
            raise ValueError(
                f"seconds={seconds:g} cannot be kept: at this discount one episode has {spec.horizon:,} "
                f"steps. Allow {math.ceil(spec.horizon / EPISODE_STEPS_PER_SECOND):,} seconds or more, "
                "lower the discount, or use a planner."
            )
        return seconds

    def _predictor(self) -> prediction.Predictor:
        private = self._learner.private or (isinstance(self.spec, GameSpec) and self.spec.shared is None)
        return prediction.Predictor(self.spec, self.policy, private, self.account.predict_rng)

    def _new_result(self, waiting_queries: int) -> Result:
        learner, account, history = self._learner, self.account, tuple(self.account.history)
        if account.parts:
            # A copy learns from the unfinished request, so that stopping here changes nothing later.
            learner = copy.deepcopy(learner)
            request, reply, account = self._delivery(account)
            if record := _stamped(learner.tell(request, _copied(reply)), learner, account):
                history += (record,)
        report = self._report(learner, account)
        if report.status == Status.BUDGET and waiting_queries:
            reason = f"{report.message} Its next batch takes {waiting_queries:,} queries."
            report = replace(report, reason=reason)
        elif report.status == Status.BUDGET and self._game > 1 and not self.episodes:
            report = replace(report, reason=f"{report.message} One game counts as {self._game:,} episodes.")
        return Result(**vars(report), **_spent(learner, account), history=history)

    def _report(self, learner: Learner, account: Account) -> Report:
        report, spec = learner.report(), self.spec
        if isinstance(spec, MeanFieldSpec) and isinstance(report.policy, TabularPolicy):
            # A certificate is for the learner's own policy, which no guess may change.
            seen = account.allowed if report.certificate is None else None
            allowed = known_masks.best_guess(seen, spec.legal)
            policy = known_masks.restricted(report.policy, allowed, spec)
            if spec.shocks is not None:
                policy = TabularPolicy(policy.table, spec.horizon)  # so that it knows its rows for histories
            return replace(report, policy=spec.readable(policy))
        return report

    @contextmanager
    def _logging(self, folder: storage.PathLike | None) -> Iterator[Callable[[], float]]:
        """A function that logs the records that are new, and returns the seconds that this took."""
        if folder is None:
            yield lambda: 0.0
            return
        model = None if self.sampler is None else self.sampler.model
        settings = self._learner.settings
        scores = None if model is None else lambda: logging.exact_scores(model, self.policy, settings)
        with logging.RunLog(folder, len(self.account.history), scores) as log:
            yield lambda: log.update(self.account.history, self._spent())
            log.update(self.result().history, self._spent(), last=True)

    def _spent(self) -> Record:
        return _spent(self._learner, self.account)

    @property
    def _steps(self) -> int:
        return self.episodes * self.spec.horizon + self.queries

    @property
    def _last_step(self) -> float:
        return _limit("budget", self._learner.budget) * (
            self.spec.horizon if self._learner.unit == "episodes" else 1
        )

    @property
    def _game(self) -> int:
        """The episodes that can only be sampled together."""
        return (self.spec.n_agents or 1) if isinstance(self.spec, MeanFieldSpec) else 1

    def _affordable(self, episodes: int, room: float) -> int:
        return int(min(episodes, room / self.spec.horizon)) // self._game * self._game

    def _completed(self, request: Request, room: float) -> Request:
        """A learner's request as the env is asked it: allowed, within `room` steps, and seeded."""
        spec = self.spec
        if request.episodes > spec.max_episodes:
            raise ValueError(f"a request may ask for {spec.max_episodes} episodes, not {request.episodes}")
        if isinstance(request, GameRequest) and request.with_latents and not self._learner.privileged:
            raise ValueError("only a learner marked as privileged may ask for latent states")
        if isinstance(request, ProbeRequest) and isinstance(spec, MeanFieldSpec):
            allowed = known_masks.best_guess(self.account.allowed, spec.legal)
            population, policy = (
                spec.readable(known_masks.restricted(one, allowed, spec))
                if isinstance(one, TabularPolicy)
                else one
                for one in (request.population, request.policy)
            )
            request = replace(request, population=population, policy=policy)
            if spec.n_agents is not None:
                request = request.in_whole_games(spec.n_agents, spec.max_episodes)
        if 0 < (affordable := self._affordable(request.episodes, room)) < request.episodes:
            request = request.first(affordable)
        seed = int(stream(self.seed, REQUEST_STREAM, self.account.requests).integers(2**63))
        return replace(request, seed=seed, horizon=spec.horizon, discount=self._stationary_discount)

    def _pending(self) -> Request | None:
        room = self._last_step - self._steps

        def opened(request: Request | None) -> tuple[Account, None]:
            return replace(self.account, pending=request and self._completed(request, room)), None

        if self.account.pending is None and room > 0:
            self._journal.run(methodcaller("ask"), opened)
        request, sampled = self.account.pending, self.account.sampled
        if request is None or (request.episodes - sampled) * self.spec.horizon + request.queries > room:
            return None
        return request

    def _sample(self, sampler: Sampler, room: float) -> bool:
        """Sample as much of the open request as fits in `room` steps, and say whether any did."""
        request, start = self.account.pending, self.account.sampled
        assert request is not None
        episodes = self._affordable(request.episodes - start, room)
        if request.queries > room or (request.episodes and not episodes):
            return False
        reply = None if type(request) is Request else sampler.answer(request, start, start + episodes)
        self._receive(reply, episodes, request.queries)
        return True

    def _receive(self, reply: Reply | None, episodes: int, queries: int) -> None:
        before = self.account
        assert before.pending is not None
        account = replace(
            before,
            parts=[*before.parts, reply],
            sampled=before.sampled + episodes,
            episodes=before.episodes + episodes,
            queries=before.queries + queries,
        )
        if account.sampled == before.pending.episodes:
            self._deliver(account)
        else:
            self.account = account

    def _deliver(self, account: Account) -> None:
        """Tell the learner this account's samples. If that raises, the request stays open."""
        request, reply, closed = self._delivery(account)
        learner = self._learner
        self._journal.run(
            lambda learner: learner.tell(request, _copied(reply)),
            lambda record: (closed, _stamped(record, learner, closed)),
            sum(array.nbytes for array in _own_arrays(reply).values()),
        )

    def _delivery(self, account: Account) -> tuple[Request, Reply | None, Account]:
        """The request and the reply that the learner is to be told, and the account after that."""
        request, parts = account.pending, [part for part in account.parts if part is not None]
        assert request is not None
        reply, allowed = type(parts[0]).join(parts) if parts else None, account.allowed
        if account.sampled != request.episodes:
            request = request.first(account.sampled)
        if isinstance(request, ProbeRequest) and isinstance(reply, ProbeEpisodes):
            assert isinstance(self.spec, MeanFieldSpec)
            # A learner that knows the reward knows where it forbids an action.
            by_table = isinstance(request.policy, TabularPolicy) and not self.spec.continuous
            by_table = by_table and self.spec.why_no_table is None
            if by_table and self.spec.reward is None and not self._learner.knows_masks:
                allowed = known_masks.updated(allowed, reply, self.spec)
            request, reply = request.wanted_part(reply)
        closed = replace(
            account, pending=None, parts=[], sampled=0, requests=account.requests + 1, allowed=allowed
        )
        return request, reply, closed


def _copied(reply: Reply | None) -> Reply | None:
    """A reply that a learner may overwrite, since the original may have to be told again."""
    if reply is None:
        return None
    return replace(reply, **{name: array.copy("K") for name, array in _own_arrays(reply).items()})


def _own_arrays(reply: Reply | None) -> dict[str, Any]:
    """The writeable ones. A read-only array may be a huge broadcast of a small one."""
    parts = {} if reply is None else vars(reply)
    return {
        name: part for name, part in parts.items() if isinstance(part, np.ndarray) and part.flags.writeable
    }


def _iterations(learner: Learner, account: Account) -> int:
    return account.requests if learner.iterations is None else learner.iterations


def _spent(learner: Learner, account: Account) -> Record:
    iterations = _iterations(learner, account)
    return {"iterations": iterations, "episodes": account.episodes, "queries": account.queries}


def _stamped(record: Record | None, learner: Learner, account: Account) -> Record | None:
    return None if record is None else _spent(learner, account) | record


def _limit(name: str, limit: int | None) -> float:
    return math.inf if limit is None else checks.count(name, limit)
