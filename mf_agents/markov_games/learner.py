"""The loop that all three GERL_MG2 agents share: collect, update the representation, plan with a bonus."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from mf_agents.core.learner import Learner
from mf_agents.core.requests import GameEpisodes, GameRequest
from mf_agents.core.results import Report, Status
from mf_agents.core.specs import GameSpec
from mf_agents.core.torch_settings import plain_torch
from mf_agents.markov_games import collection, diagnosis, planning
from mf_agents.markov_games.diagnosis import Hindsight
from mf_agents.markov_games.experience import Experience, Transitions
from mf_agents.markov_games.planning import Bonus
from mf_agents.markov_games.policies import CellPolicy, EquilibriumPolicy
from mf_agents.markov_games.representation.fitting import Fit
from mf_agents.markov_games.representation.linear_algebra import Array
from mf_agents.markov_games.settings import GerlSettings
from mf_agents.markov_games.step_models import StepModel
from mf_envs import checks, simplex
from mf_envs.checks import Floats
from mf_envs.policies import Policy, UniformPolicy
from mf_envs.storage import Storable

BUFFER_ENTRIES = 2**25
SMALLEST_BUFFER, LARGEST_BUFFER = 2**11, 2**17
# A settled decoder is only checked, for which observations with this many numbers in all are enough.
CHECKED_ENTRIES = 2**17


@dataclass(frozen=True, eq=False)
class Iterate(Storable):
    """An optimistic policy π⁽ⁿ⁾, each player's values v̄ and v̲ of it, and its Δ."""

    policy: CellPolicy
    optimistic: Floats
    pessimistic: Floats
    delta: float

    def details(self) -> dict[str, Any]:
        return {
            "optimistic_values": self.optimistic.tolist(),
            "pessimistic_values": self.pessimistic.tolist(),
            "delta": self.delta,
        }


@dataclass(eq=False)
class State(Storable):
    """`latest` is the next behaviour; `best` has the least Δ, and is what the literal form returns."""

    experience: Experience
    episodes: int = 0
    seen_rewards: tuple[float, float] | None = None
    latest: Iterate | None = None
    best: Iterate | None = None
    hindsight: Hindsight = field(default_factory=Hindsight)
    evidence: Any = None


class GerlLearner(Learner):
    """A subclass says how a step's decoder is fitted, and how its tally becomes a model."""

    Settings: ClassVar[type] = GerlSettings
    accepts = (GameSpec,)
    spec: GameSpec
    settings: GerlSettings
    state: State

    def __init__(self, spec: GameSpec, settings: Any, rng: np.random.Generator, budget: int | None) -> None:
        super().__init__(spec, settings, rng, budget)
        self.n_actions = math.prod(spec.action_counts)
        self.ridge = settings.ridge or (1.0 if settings.literal else 0.1)
        width = 2 * (spec.n_features + spec.n_players + 3)
        roomy = np.clip(BUFFER_ENTRIES // (spec.horizon * width), SMALLEST_BUFFER, LARGEST_BUFFER)
        self.capacity = settings.buffer_size or int(roomy)
        remedy = "Lower buffer_size."
        checks.refuse_oversize("the buffers", spec.horizon, self.capacity, width, remedy=remedy)
        if settings.literal and 2 * spec.horizon * settings.triples > spec.max_episodes:
            raise ValueError(f"an iteration of 2·H·triples episodes may have {spec.max_episodes} at most")
        blind = self._prepare()
        self.state = State(Experience.empty(spec.horizon, blind, self.n_actions, spec.n_players))

    @abstractmethod
    def _prepare(self) -> Fit:
        """Check the sizes before anything is allocated, and return the fit that knows nothing."""

    @abstractmethod
    def _fit(self, h: int) -> Fit:
        """A decoder from the step's buffer. Later steps have been fitted first."""

    @abstractmethod
    def _model(self, h: int) -> StepModel: ...

    def ask(self) -> GameRequest:
        spec, state = self.spec, self.state
        policy: Policy = UniformPolicy(spec.action_counts) if state.latest is None else state.latest.policy
        if self.settings.literal:
            switches = collection.literal_switches(spec.horizon, self.settings.triples)
        elif state.latest is None:
            switches = np.zeros(min(collection.SMALLEST_ROUND, spec.max_episodes), dtype=np.int64)
        else:
            most, rules = min(state.episodes, spec.max_episodes), state.latest.policy.rules
            with plain_torch():
                switches = collection.adaptive_switches(self._models(), rules, self._start(), most, self.rng)
        return GameRequest(
            episodes=len(switches), policy=policy, action_counts=spec.action_counts, uniform_from=switches
        )

    def tell(self, request: GameRequest, reply: GameEpisodes) -> dict[str, Any]:
        state, literal = self.state, self.settings.literal
        state.episodes += request.episodes
        low, high = state.seen_rewards or (math.inf, -math.inf)
        state.seen_rewards = min(low, float(reply.rewards.min())), max(high, float(reply.rewards.max()))
        with plain_torch():
            steps = collection.by_step(reply, self.spec.action_counts)
            kept = collection.literal_triples(steps) if literal else steps
            state.experience.absorb(kept, not literal, self.capacity, self.rng)
            self._represent(kept)
            state.hindsight = state.hindsight.after(steps, state.experience.decoders, self.rng)
            state.latest = self._iterate()
        if literal and (state.best is None or state.latest.delta < state.best.delta):
            state.best = state.latest
        return state.latest.details()

    def report(self) -> Report:
        state, spec, concept = self.state, self.spec, self.settings.concept
        if state.latest is None:
            return Report(UniformPolicy(spec.action_counts))
        decoders = state.experience.decoders[:-1]
        details = (state.best or state.latest).details() | diagnosis.summary(state.experience.fits[:-1])
        if state.best is not None:
            policy = self._as_concept(state.best.policy)
        else:
            with plain_torch():
                plan = planning.plan(self._models(), spec.action_counts, concept, None)
                policy = EquilibriumPolicy.of(plan, decoders, spec.action_counts, spec.n_features, concept)
            details["values"] = (self._start() @ plan.values).tolist()
        reason = diagnosis.reason(state.experience.fits[:-1], state.hindsight, self.settings)
        return Report(policy, Status.STALLED if reason else Status.BUDGET, details=details, reason=reason)

    def _n_latent(self, declared: int | None) -> int:
        if (n_latent := self.settings.n_latent or declared) is None:
            raise ValueError("this env does not declare its number of latent states: pass n_latent=")
        return n_latent

    def _foremost(self, h: int, dimension: int) -> tuple[Transitions, Array]:
        """What to fit features of this dimension to, and which of it is held out."""
        experience = self.state.experience
        enough = max(CHECKED_ENTRIES // self.spec.n_features, SMALLEST_BUFFER, 32 * dimension)
        kept, held_out = experience.buffers[h].foremost(enough if experience.fits[h].settled else None)
        return kept, held_out & (not self.settings.literal)

    def _represent(self, steps: list[Transitions]) -> None:
        experience = self.state.experience
        for h in reversed(range(self.spec.horizon)):
            if len(steps[h]) and (self.settings.literal or experience.is_stale(h)):
                experience.install(h, self._fit(h))

    def _slack(self, zeta: float) -> float:
        """The last term of Δ."""
        return 2 * self.spec.horizon * math.sqrt(self.n_actions * zeta)

    def _models(self) -> list[StepModel]:
        return [self._model(h) for h in range(self.spec.horizon)]

    def _start(self) -> Floats:
        return simplex.normalise(self.state.experience.tallies[0].visits.sum(axis=1))

    def _iterate(self) -> Iterate:
        spec, settings, models, start = self.spec, self.settings, self._models(), self._start()
        assert self.state.seen_rewards is not None
        bounds = (*self.state.seen_rewards, *(spec.reward_range or ()))
        low, high = min(bounds), max(bounds)
        # Until two rewards differ there is no scale, and any positive one explores the same.
        high = high if high > low else low + max(1, abs(low))
        factor = (0.1 if settings.literal else 1.0) if settings.bonus is None else settings.bonus
        bonus = Bonus(factor, (low, high), spec.horizon, settings.literal)
        plan = planning.plan(models, spec.action_counts, self._exploring_concept, bonus)
        upper, lower = start @ plan.values, start @ planning.pessimistic_values(models, plan.rules, bonus)
        samples = self.state.episodes / (2 * spec.horizon if settings.literal else 1)
        delta = float((upper - lower).max()) + (1 if settings.literal else high - low) * self._slack(
            1 / samples
        )
        decoders = self.state.experience.decoders[:-1]
        return Iterate(
            CellPolicy(decoders, tuple(plan.rules), spec.action_counts, spec.n_features), upper, lower, delta
        )

    @property
    def _exploring_concept(self) -> str:
        """With the bonus even a zero-sum stage game is general-sum, where a CCE is far cheaper than Nash."""
        as_printed = self.settings.literal and not self.spec.zero_sum
        return "cce" if self.settings.concept == "nash" and not as_printed else self.settings.concept

    def _as_concept(self, policy: CellPolicy) -> CellPolicy:
        """In a zero-sum game the marginals of a CCE are a Nash equilibrium."""
        if self.settings.concept == self._exploring_concept:
            return policy
        rules = tuple(planning.product_of_marginals(rule, policy.action_counts) for rule in policy.rules)
        return CellPolicy(policy.decoders, rules, policy.action_counts, policy.n_features)
