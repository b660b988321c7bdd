"""Optimistic maximum likelihood with no model class from the user. It needs only the game's sizes.

Each round follows Alg. 1 of Huang, Yardim and He, over the class of `general_class`:

1. Play a batch of probe episodes among the present population.
2. Fit the model to all batches, those near the present answer above all.
3. Solve the model, and move the population part of the way to its solution.
   The answer is the moved policy, or the best that has been played if the model prefers that.
4. Choose the next probe by optimism: best responses with a bonus for what is uncertain.

A general class has no confidence set that could be searched, so the gap is estimated and never proven.
"""

from dataclasses import dataclass, field, replace
from statistics import NormalDist

import numpy as np
from numpy.linalg import norm
from scipy.special import softmax

from mf_agents.core.learner import Learner, Report, Status
from mf_agents.core.messages.replies import PlayedSteps
from mf_agents.core.messages.requests import ProbeEpisodes, ProbeRequest
from mf_agents.core.messages.specs import MeanFieldSpec
from mf_agents.core.settings import Count, NonNegative, Positive, PositiveCount, Probability, Share
from mf_agents.core.tools.process import one_thread
from mf_agents.mean_field.estimates.visits import SeenMasks, optimistic_occupancy, policy_of
from mf_agents.mean_field.general_class.model import FittedModel, Uncertainty
from mf_agents.mean_field.general_class.samples import PopulationSamples
from mf_agents.mean_field.general_class.settings import ModelSettings
from mf_agents.mean_field.reward_check import miss_without_class
from mf_agents.mean_field.with_class.probing import seeking
from mf_agents.mean_field.with_class.settings import EpisodeSettings
from mf_agents.planning.mean_field.scale import Scale, scale_of
from mf_agents.planning.mean_field.solving import solve
from mf_envs import masks
from mf_envs.checks import Floats, Mask
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.stationary.crowd import StationaryCrowd, starting_from
from mf_envs.mean_field.stationary.settling import UnsettledError
from mf_envs.policies import TabularPolicy
from mf_envs.storage import Storable

# The oldest batches are forgotten beyond this number, or this many entries of their populations' tables.
MOST_BATCHES, FEWEST_BATCHES, MOST_ENTRIES = 64, 8, 2**23
# A game may have no equilibrium, and `learn()` with no limit must end all the same.
MOST_EPISODES_WITHOUT_LIMIT = 1_000_000


@dataclass(frozen=True)
class GeneralOmleSettings(EpisodeSettings):
    """The settings of `omle` with no model class.

    Attributes:
        model_class: None. A class makes `omle` take its other form.
        objective: "nash" for the game, or "social" for the population's best return.
        epsilon: The estimated gap to stop at, in the reward's units. With None it learns for as long as
            it is allowed, and `learn()` with no limit stops at 1% of the uniform policy's gap.
        delta: The estimate allows for errors that are exceeded with about this probability.
        planner_iterations: The most iterations that one call of the planner may take.
        fit_episodes: The fewest episodes that the model must be fitted to before its estimate counts.
        untried_chance: Nor does it count while one agent could meet an untried action with this probability.
        least_tries: An action is untried in a state until it has been played this often, and at each step.
        batch_growth: Each batch is this share of all episodes so far, so the rounds grow with the
            logarithm of the budget.
        first_batch: The least and the most episodes of the first batches, which depend on the game's size.
        first_step: The share of the way to the model's solution that the population moves at first.
        largest_step: The limit of that share. A full step would empty a state on the model's word alone.
        step_factors: What multiplies the share when a move reverses the last one, and when it does not.
        reversal: The cosine between two moves below which the second reverses the first.
        largest_estimate: The uniform policy is reported while the estimate is this many times its gap, or
            while the model prefers it.
        precision: The model is solved to this share of the population's gap in it.
        own_share: The share of a batch's probes that follow the population.
        optimisms: The rest follow one best response for each of these multiples of the bonus.
        dither: For the social optimum, the share of the crowd that wanders, to show what the density does.
        dithers: For an equilibrium that share is the first number times the root of the rewards' sampling
            error over the uniform policy's gap, and at most the second.
    """

    planner_iterations: PositiveCount = 300
    fit_episodes: Count = 800
    untried_chance: Probability = 0.01
    least_tries: Count = 8
    batch_growth: NonNegative = 0.28
    first_batch: tuple[PositiveCount, PositiveCount] = (8, 64)
    first_step: Probability = 0.5
    largest_step: Share = 0.7
    step_factors: tuple[Positive, Positive] = (0.6, 1.3)
    reversal: float = -0.4
    largest_estimate: Positive = 4.0
    precision: Share = 0.08
    own_share: Share = 0.4
    optimisms: tuple[NonNegative, ...] = (1.0, 2.0, 4.0, 16.0, 1000.0)
    dither: Share = 0.1
    dithers: tuple[NonNegative, Share] = (0.8, 0.35)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.optimisms:
            raise ValueError("optimisms must hold at least one number")


@dataclass
class GeneralOmleState(Storable, tag="general-omle"):
    policy: Floats  # the present one, which each round moves towards the model's solution
    population: Floats  # what the crowd plays next: that policy, dithered
    probe: Floats
    densities: Floats  # (nodes, S) of that population, as predicted
    seen_masks: SeenMasks
    first_states: Floats  # (S,) how many episodes began in each state
    batches: list[PopulationSamples] = field(default_factory=list)
    solution: Floats | None = None  # of the last model
    step_size: float = GeneralOmleSettings.first_step
    last_move: Floats | None = None  # from the population's occupancy to the solution's
    estimate: float | None = None
    epsilon: float | None = None
    findings: list[str] = field(default_factory=list)  # what the model depends on, in words
    episodes: int = 0
    untried: float = 0.0  # the most untried actions that an episode can expect to meet
    best_played: Floats | None = None  # of all policies so far, by the last model
    answer: Floats | None = None  # what is reported, if that is not `policy`


class GeneralOmle(Learner):
    """Fit a model of the rewards and the transitions, solve it, and probe where it may be wrong."""

    Settings = GeneralOmleSettings
    accepts = (MeanFieldSpec,)
    ends_alone = True
    spec: MeanFieldSpec
    settings: GeneralOmleSettings
    state: GeneralOmleState

    def __init__(
        self, spec: MeanFieldSpec, settings: GeneralOmleSettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        super().__init__(spec, settings, rng, budget)
        known = [
            name for name, part in (("reward", spec.reward), ("start", spec.initial)) if part is not None
        ]
        self.given = ", ".join(known) or "sizes only"
        uniform, spread = spec.uniform(), np.full(spec.policy_shape[:2], 1 / spec.n_states)
        self.state = GeneralOmleState(
            uniform, uniform, uniform, spread, SeenMasks.declared(spec), np.zeros(spec.n_states)
        )
        self.state.step_size = settings.first_step

    @property
    def target_met(self) -> bool:
        return self._is_done() or self.state.episodes >= MOST_EPISODES_WITHOUT_LIMIT

    def ask(self) -> ProbeRequest | None:
        if self._is_done() and self.settings.epsilon is not None:
            return None
        population, probe = TabularPolicy(self.state.population), TabularPolicy(self.state.probe)
        # Where a stationary population settles may depend on its start, so that must be seen apart.
        start = "initial" if self.spec.stationary else "both"
        return ProbeRequest(
            population=population, policy=probe, episodes=self._batch_size(), with_crowd=True, start=start
        )

    def tell(self, request: ProbeRequest, reply: ProbeEpisodes) -> dict[str, float | None]:
        self._record(request, reply)
        priors = ModelSettings() if self.settings.objective == "nash" else ModelSettings(crowding_caution=0)
        with one_thread():
            try:
                self._plan(priors)
            except (UnsettledError, FloatingPointError):
                # Slopes from few samples may keep a stationary crowd from settling. Fixed transitions cannot.
                self._plan(replace(priors, fewest_samples=np.inf))
        return {"estimate": self.state.estimate, "step_size": self.state.step_size}

    def _plan(self, priors: ModelSettings) -> None:
        """Fit, solve, move the population, and choose the next probe."""
        state, n_states = self.state, self.spec.n_states
        legal = state.seen_masks.likely(self.spec.legal)
        fitted = FittedModel(self.spec, state.batches, state.first_states, legal, state.policy, priors)
        model, scale = fitted.model, scale_of(fitted.model)
        # A penalised action is dropped at once: even a trace of it would be the whole gap.
        usable = scale.crowd.policy > 0 if fitted.reward.has_penalties else fitted.legal

        def crowds_of(*tables: Floats | None) -> list[Crowd]:
            known = (masks.restricted(fitted.widened(table), usable) for table in tables if table is not None)
            return [model.crowd_of_table(table) for table in known]

        present, *_ = starts = crowds_of(state.policy, state.solution)
        solved = self._solved(fitted, min(starts, key=self._loss), present, scale)
        moved = self._step_towards(model, present, solved)
        # Far from its samples a model may be wrong, so a move may lose what had been reached.
        best_played = min([present, *crowds_of(state.best_played)], key=self._loss)
        answer = min(moved, best_played, key=self._loss)
        uncertainty = Uncertainty(fitted, answer)
        state.estimate = self._estimated_gap(best_played, solved, answer, uncertainty)
        crowd = self._dithered(fitted, moved, usable, scale, priors)
        state.epsilon = self.settings.target(scale)
        state.untried, explorer = self._untried_actions(fitted, crowd)
        only_untried_remain = self._within_epsilon() and not self._is_done()
        probe = explorer if only_untried_remain else self._optimistic_probe(fitted, crowd, uncertainty)
        state.policy, state.population = moved.policy[:, :n_states], crowd.policy[:, :n_states]
        state.probe, state.densities = probe[:, :n_states], crowd.present[:, :n_states]
        state.solution, state.best_played = solved.policy[:, :n_states], best_played.policy[:, :n_states]
        is_guess = max(state.estimate / self.settings.largest_estimate, self._loss(answer)) > scale.gap
        is_guess &= self.settings.objective == "nash"
        state.answer = (scale.crowd if is_guess else answer).policy[:, :n_states]
        state.batches, state.findings = fitted.batches, fitted.findings()

    def report(self) -> Report:
        state = self.state
        details = {
            "epsilon": state.epsilon,
            "learning_episodes": state.episodes,
            "fit_episodes": 0,
            "untried": state.untried,
            "depends_on": list(state.findings),
        }
        status, reason = Status.ESTIMATED if self._is_done() else Status.BUDGET, ""
        if state.untried > self.settings.untried_chance:
            reason = (
                "Some actions within reach are still untried, and the estimate leaves out what they may "
                "pay. Give it more budget to go on."
            )
        table = state.policy if state.answer is None else state.answer
        table = masks.restricted(table, state.seen_masks.likely(self.spec.legal))
        policy = TabularPolicy(table, self.spec.horizon)
        return Report(policy, status, None, state.estimate, details, reason)

    def _is_done(self) -> bool:
        return self._within_epsilon() and self.state.untried <= self.settings.untried_chance

    def _within_epsilon(self) -> bool:
        state = self.state
        if state.estimate is None or state.epsilon is None or state.episodes < self.settings.fit_episodes:
            return False
        return state.estimate <= state.epsilon

    def _batch_size(self) -> int:
        spec, settings = self.spec, self.settings
        # A batch should meet a fair share of the states and actions, or it is not worth a fit.
        smallest = np.clip(spec.n_states * spec.n_actions / spec.horizon / 4, *settings.first_batch)
        return min(int(max(smallest, settings.batch_growth * self.state.episodes)), spec.max_episodes)

    def _record(self, request: ProbeRequest, reply: ProbeEpisodes) -> None:
        state, steps = self.state, PlayedSteps.of(self.spec, reply)
        seen_masks = state.seen_masks.after(steps)
        population = masks.restricted(request.population.table, seen_masks.allowed)
        batch = PopulationSamples.of(self.spec, population, state.densities, reply, steps)
        kept = int(np.clip(MOST_ENTRIES // population.size, FEWEST_BATCHES, MOST_BATCHES))
        batches = [*state.batches, batch][-kept:]
        paid = [(batch.population, batch.visits) for batch in batches if batch.has_rewards]
        miss = miss_without_class(self.spec, paid)
        if miss is not None and miss.visits >= self.settings.reward_patience:
            raise miss.error('If the reward is not known, leave it out of the spec, or pass given="sizes".')
        state.seen_masks, state.batches = seen_masks, batches
        state.first_states = state.first_states + steps.first_states
        state.episodes += len(reply.actions)

    def _loss(self, crowd: Crowd) -> float:
        return crowd.exploitability() if self.settings.objective == "nash" else -crowd.value()

    def _solved(self, fitted: FittedModel, start: Crowd, present: Crowd, scale: Scale) -> Crowd:
        settings = self.settings
        # Precision far below the sampling error would be wasted.
        gap = min(max(present.exploitability(), 0.1 * (self.state.estimate or 0)), scale.gap)
        tolerance = settings.precision * gap if settings.objective == "nash" else scale.target(1e-4)
        # Such a crowd must be followed for hundreds of steps in each iteration.
        must_settle = self.spec.stationary and fitted.transitions.depends_on_density
        result = solve(
            fitted.model,
            objective=settings.objective,
            tolerance=max(tolerance, scale.target(1e-6)),
            seed=int(self.rng.integers(2**31)),
            start=start.policy,
            iterations=max(settings.planner_iterations // (15 if must_settle else 1), 1),
            restarts=None if settings.objective == "nash" else 1,
        )
        return fitted.model.crowd(result.policy)

    def _step_towards(self, model: MeanFieldModel, present: Crowd, solved: Crowd) -> Crowd:
        """Mix the two occupancies. The step shrinks while the solutions overshoot (Kesten, 1958)."""
        state, settings, before = self.state, self.settings, _occupancy(present)
        move = _occupancy(solved) - before
        last, state.last_move = state.last_move, move[:, : self.spec.n_states]
        if last is not None:
            shrinking, growth = settings.step_factors
            reverses = np.vdot(state.last_move, last) < settings.reversal * norm(state.last_move) * norm(last)
            state.step_size = min(
                state.step_size * (shrinking if reverses else growth), settings.largest_step
            )
        moved = model.crowd_of_table(policy_of(before + state.step_size * move, solved.policy))
        if moved.allowed is not None and moved.policy[~moved.allowed].any():
            # A known reward may forbid at the mixed density what it allowed at both ends.
            moved = model.crowd_of_table(masks.restricted(moved.policy, moved.allowed))
        return moved

    def _estimated_gap(self, played: Crowd, solved: Crowd, answer: Crowd, uncertainty: Uncertainty) -> float:
        """What the best `played` policy was seen to lack, plus what sampling errors may hide."""
        # A row's error is much the same at all steps, since they pool their samples.
        signs = self.rng.standard_normal((2, *answer.policy.shape[1:]))
        errors = NormalDist().inv_cdf(1 - self.settings.delta / 2) * uncertainty.errors()
        if self.settings.objective == "social":
            exposures = np.einsum("n,nsa->sa", answer.timeline.weights, answer.occupancy * errors)
            return max(solved.value() - played.value(), 0) + float(np.linalg.norm(exposures))
        hidden = np.mean([_with_bonus(answer, sign * errors / 2).exploitability() for sign in signs])
        return min(played.exploitability() + float(hidden), np.finfo(float).max)

    def _dithered(
        self, fitted: FittedModel, moved: Crowd, usable: Mask, scale: Scale, priors: ModelSettings
    ) -> Crowd:
        """`moved`, with a part of the crowd sent elsewhere. Only that shows what the density does."""
        settings, shape = self.settings, moved.policy.shape
        share = settings.dither
        if settings.objective == "nash":
            # The sampling error of a return, if all states were visited evenly.
            error = moved.timeline.total_weight * fitted.reward.error
            factor, largest = settings.dithers
            share = min(factor * np.sqrt(error / max(scale.gap, 1e-300)), largest)
        if share < 1e-3:
            return moved
        # Those who go follow a random liking for states and actions, which moves more mass than random play.
        liking = self.rng.standard_normal((shape[1], 1)) + self.rng.standard_normal(shape[2]) / 2
        liking = liking + self.rng.standard_normal(shape) / 2
        keen = moved.with_rewards(np.where(usable, liking, -1e6)).best_response()
        # Some play at random, or a stationary crowd would all drain into the state that is liked best.
        wanderers = fitted.model.crowd_of_table(masks.restricted(keen + 0.2 / shape[2], usable))

        def mixed(share: float) -> Crowd:
            occupancy = (1 - share) * moved.occupancy + share * wanderers.occupancy
            return fitted.model.crowd_of_table(policy_of(occupancy, moved.policy))

        crowd = mixed(share)
        if settings.objective == "social":
            return crowd
        # A shift of a few errors shows the slope here. A larger one shows a steep curve's slope elsewhere.
        felt = (moved.occupancy > 0) & np.isfinite(crowd.rewards)
        changes = crowd.rewards[felt] - moved.rewards[felt]
        shift = np.sqrt(np.average(changes**2, weights=moved.occupancy[felt]))
        most = priors.largest_shift * error / moved.timeline.total_weight
        return crowd if shift <= most else mixed(share * most / shift)

    def _optimistic_probe(self, fitted: FittedModel, crowd: Crowd, uncertainty: Uncertainty) -> Floats:
        # The answer fears a penalty on what was never tried; the probe does not.
        hope = -fitted.reward.risks[fitted.stages.of_node]
        line = crowd.timeline
        visits = self._batch_size() * line.episode_length / line.n_steps * line.probabilities[:, None, None]
        own_share = self.settings.own_share
        own = own_share * _occupancy(crowd)
        explored = optimistic_occupancy(
            lambda bonus: _occupancy(crowd, _with_bonus(crowd, hope + bonus).best_response()),
            uncertainty.bonus,
            self.settings.optimisms,
            visits * own,
            visits * (1 - own_share),
        )
        return policy_of(own + (1 - own_share) * explored, crowd.policy)

    def _untried_actions(self, fitted: FittedModel, crowd: Crowd) -> tuple[float, Floats]:
        """The most untried actions that an episode can expect to meet, and a policy that seeks them.

        No error bar covers such an action, since it may pay more than anything that was seen.
        """
        spec, stages = self.spec, fitted.stages.of_node
        tries = np.zeros((len(fitted.stages), *crowd.policy.shape[1:]))
        for batch in self.state.batches:
            nodes, states, actions = np.unravel_index(batch.visits.rows, spec.policy_shape)
            np.add.at(tries, (stages[nodes], states, actions), batch.visits.counts)
        # The model may lead to states that never occur, so only those that were seen count.
        was_seen = tries.any(axis=2, keepdims=True)
        untried = was_seen & ((tries == 0) | (tries.sum(axis=0) < self.settings.least_tries))
        explorer = seeking(crowd, (untried[stages] & fitted.legal).astype(np.float64))
        # A soft response splits ties, where a greedy one would send a whole batch down one path.
        return explorer.value(explorer.best_response()), softmax(5 * explorer.q_values(), axis=-1)


def _occupancy(crowd: Crowd, policy: Floats | None = None) -> Floats:
    """(nodes, S, A) that of the crowd or of a deviator. In a stationary game both starts count."""
    if not isinstance(crowd, StationaryCrowd):
        return crowd.occupancy if policy is None else crowd.deviator_occupancy(policy)
    if policy is None:
        return crowd.visited[..., None] * crowd.policy
    return (crowd.deviator_occupancy(policy) + starting_from(crowd, "initial").deviator_occupancy(policy)) / 2


def _with_bonus(crowd: Crowd, bonus: Floats) -> Crowd:
    return replace(crowd.with_rewards(crowd.rewards + bonus), terminal=crowd.terminal)
