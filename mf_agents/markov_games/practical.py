"""`gerl`: the default form of GERL_MG2. Each round collects episodes, refits decoders and plans with a bonus.

The method is Algorithm 2 of Ni et al., "Representation Learning for General-sum Low-rank Markov Games".
docs/gerl-paper.md says where this form departs from it, and why.
"""

import math
from functools import cache, partial
from typing import ClassVar

import numpy as np

from mf_agents.core.learner import Learner
from mf_agents.core.requests import GameEpisodes, GameRequest
from mf_agents.core.results import Report
from mf_agents.core.specs import GameSpec
from mf_agents.core.torch_settings import plain_torch
from mf_agents.markov_games import collection, diagnosis, penalties
from mf_agents.markov_games.decoders import BlindDecoder, LearnedDecoder, StepDecoder
from mf_agents.markov_games.encoders import Encoder
from mf_agents.markov_games.experience import SMALLEST_BUFFER, Experience, Transitions, buffer_capacity
from mf_agents.markov_games.representation import neural, regression
from mf_agents.markov_games.representation.columns import COARSE_FEATURES, coarse, standardised
from mf_agents.markov_games.representation.decoder_class import DecoderClass, joint_class
from mf_agents.markov_games.representation.linear_algebra import Array, whitened
from mf_agents.markov_games.representation.method import Effort, Problem
from mf_agents.markov_games.representation.objectives import LeastSquares, ObjectiveType
from mf_agents.markov_games.representation.outcomes import controllable, standardised_rewards
from mf_agents.markov_games.representation.regression import Samples
from mf_agents.markov_games.representation.search import Fit, SharedEncoder, search
from mf_agents.markov_games.settings import GerlSettings
from mf_agents.markov_games.state import Iterate, State
from mf_agents.planning.games.empirical import StepModel, ridge_model, step_mean
from mf_agents.planning.games.induction import (
    GamePlan,
    Play,
    backward_induction,
    equilibrium_play,
    fixed_play,
)
from mf_agents.planning.games.policies import MixturePolicy
from mf_envs.checks import Floats
from mf_envs.policies import Policy, UniformPolicy

# A settled decoder is only checked, for which observations with this many numbers in all are enough.
CHECKED_ENTRIES = 2**16
# The growth of the episodes between thorough searches. Every fourth is exhaustive.
GROWTH = 1.5
POOLED_ROWS, POOLED_ENTRIES = 2**17, 2**25


class Gerl(Learner):
    """Learns features on which the outcomes of a step are linear, and plans by least squares."""

    Settings: ClassVar[type] = GerlSettings
    accepts = (GameSpec,)
    objective: ObjectiveType = LeastSquares
    spec: GameSpec
    settings: GerlSettings
    state: State

    def __init__(
        self, spec: GameSpec, settings: GerlSettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        super().__init__(spec, settings, rng, budget)
        self.n_actions = math.prod(spec.action_counts)
        self.decoder_class, blind = self._decoders()
        self.capacity = buffer_capacity(spec, self.decoder_class.n_latent, settings.buffer_size)
        self.state = State(Experience.empty(spec, blind))

    def _decoders(self) -> tuple[DecoderClass, StepDecoder]:
        """The decoders to choose from, and the one before any data."""
        return joint_class(self.spec, self.settings), BlindDecoder()

    def ask(self) -> GameRequest:
        """Follow the optimistic policy to where it is least certain, and play uniformly from there."""
        spec, state = self.spec, self.state
        policy: Policy = UniformPolicy(spec.action_counts)
        switches = np.zeros(min(collection.SMALLEST_ROUND, spec.max_episodes), dtype=np.int64)
        if state.latest is not None:
            policy, most = state.latest.policy, min(state.episodes, spec.max_episodes)
            with plain_torch():
                models, rules, start = self._models(), state.latest.rules, state.experience.start
                switches = collection.adaptive_switches(models, rules, start, most, self.rng)
        return GameRequest(
            episodes=len(switches), policy=policy, action_counts=spec.action_counts, uniform_from=switches
        )

    def tell(self, request: GameRequest, reply: GameEpisodes) -> dict[str, object]:
        state = self.state
        state.note(reply.rewards)
        with plain_torch():
            steps = collection.by_step(reply, self.spec.action_counts)
            if state.latest is not None and self._has_passed_a_power_of(GROWTH, request.episodes):
                models, span = self._models(), state.reward_range(self.spec)
                state.surprising_return = diagnosis.surprising_return(steps, models, state, span)
            state.experience.add_episodes(steps, self.capacity, self.rng)
            self._learn_representation(steps)
            diagnosis.check_markov(state, steps, self.rng)
            state.ordinary_rewards = penalties.ordinary_range(
                state.experience.counts, self.spec.action_counts
            )
            state.latest = self._plan_optimistically()
        return state.latest.details()

    def _learn_representation(self, steps: list[Transitions]) -> None:
        """Later steps come first, since their decoded states are what earlier ones must predict."""
        experience, shared = self.state.experience, cache(self._shared_encoder)
        for h in reversed(range(self.spec.horizon)):
            effort = self._effort(experience.fits[h], len(steps[0]))
            if experience.is_stale(h) or (effort is not Effort.QUICK and h in experience.unsettled_steps):
                experience.install(h, self._fit(h, effort, shared))

    def _effort(self, fit: Fit, new_episodes: int) -> Effort:
        """Dear searches come as the episodes grow by a factor, so that all cost a few times the last."""
        worthwhile = not self._seems_single(fit) or self.state.episodes > diagnosis.FAIR_SEARCH // 2
        if worthwhile and self._has_passed_a_power_of(GROWTH**4, new_episodes):
            return Effort.EXHAUSTIVE
        due = self._has_passed_a_power_of(GROWTH, new_episodes)
        return Effort.THOROUGH if due and self._is_promising(fit) else Effort.QUICK

    def _is_promising(self, fit: Fit) -> bool:
        return fit.predictive or fit.in_doubt or self.decoder_class.kind != "auto"

    def _seems_single(self, fit: Fit) -> bool:
        """Where a linear decoder does at other steps, one that shows nothing most likely has one state."""
        fits = self.state.experience.fits
        return not self._is_promising(fit) and any(
            other.complete and other.decoder.is_linear for other in fits
        )

    def _has_passed_a_power_of(self, growth: float, new_episodes: int) -> bool:
        after = self.state.episodes
        return int(math.log(after, growth)) > int(math.log(max(after - new_episodes, 1), growth))

    def _fit(self, h: int, effort: Effort, shared: SharedEncoder) -> Fit:
        problem = Problem(self._samples(h, effort), self.decoder_class, self.objective, self.rng, effort)
        decoders = self.state.experience.decoders
        return search(problem, decoders[h], [*decoders[h + 1 : h + 2], *decoders[:h][-1:]], shared)

    def _shared_encoder(self) -> Encoder | None:
        """One network for all the steps whose decoders are not settled."""
        unsettled = self.state.experience.unsettled_steps
        if len(unsettled) < 2:
            return None
        rows = min(POOLED_ROWS, POOLED_ENTRIES // self.spec.n_features) // len(unsettled)
        samples = regression.pooled([self._samples(h, Effort.THOROUGH, max(rows, 64)) for h in unsettled])
        return neural.train(samples, self.decoder_class, self.rng)

    def _samples(self, h: int, effort: Effort, limit: int | None = None) -> Samples:
        """Step h's transitions, with the outcomes that its decoder must predict."""
        (kept, held_out), fits = self._transitions(h, limit), self.state.experience.fits
        axes = int(
            np.clip(
                len(kept) // 32,
                4,
                COARSE_FEATURES if effort is not Effort.QUICK and not fits[h].settled else 16,
            )
        )
        ends = kept.observations, kept.next_observations
        now, then = (
            whitened(standardised(coarse(seen, self.decoder_class.shape)), self.rng, axes) for seen in ends
        )
        following = [controllable(now, then, kept.actions, held_out)]
        if fits[h + 1].decoder.n_cells > 1:
            following.append(fits[h + 1].decoder.features(kept.next_observations) * ~kept.ended[:, None])
        elif not fits[h].decoder.is_linear:
            # No decoder follows, and a linear one would see nothing. The step's own may.
            now, then = (whitened(fits[h].decoder.features(observations), self.rng) for observations in ends)
            following.append(controllable(now, then, kept.actions, held_out))
        rewards = standardised_rewards(kept.outcomes, kept.actions)
        return regression.samples_of(ends[0], kept.actions, rewards, following, held_out, self.rng)

    def _transitions(self, h: int, limit: int | None = None) -> tuple[Transitions, Array]:
        """What to fit a decoder to, and which of it is held out."""
        experience, dimension = self.state.experience, self.decoder_class.n_latent * self.n_actions
        enough = max(CHECKED_ENTRIES // self.spec.n_features, SMALLEST_BUFFER, 32 * dimension)
        is_check = experience.fits[h].settled or self._seems_single(experience.fits[h])
        return experience.buffers[h].by_priority(min(enough, limit or enough) if is_check else limit)

    def _models(self) -> list[StepModel]:
        return [self._estimate(h) for h in range(self.spec.horizon)]

    def _estimate(self, h: int) -> StepModel:
        experience = self.state.experience
        features = experience.fits[h].decoder.cell_features
        return ridge_model(self.state.counts(h), features, self.settings.ridge, step_mean)

    def _plan_optimistically(self) -> Iterate:
        spec, state, horizon = self.spec, self.state, self.spec.horizon
        models, (low, high) = self._models(), state.reward_range(spec)

        def q_values(sign: int, h: int, values: Floats) -> Floats:
            q, bonus = backup_with_bonus(models[h], values, high - low)
            return np.clip(q + sign * self.settings.bonus * bonus, (horizon - h) * low, (horizon - h) * high)

        # With the bonus even a zero-sum stage game is general-sum, where a CCE is far cheaper than Nash.
        concept = "cce" if self.settings.concept == "nash" else self.settings.concept
        end, play = np.zeros((1, spec.n_players)), self._play(concept)
        optimistic = backward_induction(partial(q_values, 1), play, horizon, end)
        pessimistic = backward_induction(partial(q_values, -1), fixed_play(optimistic.rules), horizon, end)
        upper, lower = (state.experience.start @ plan.values for plan in (optimistic, pessimistic))
        delta = float((upper - lower).max()) + (high - low) * self._slack(1 / state.episodes)
        return Iterate(state.policy(optimistic.rules, spec), upper, lower, delta)

    def _play(self, concept: str) -> Play:
        counts = self.spec.action_counts
        return equilibrium_play(counts, concept, self.state.experience.legal(counts))

    def _slack(self, zeta: float) -> float:
        """The last term of Δ."""
        return 2 * self.spec.horizon * math.sqrt(self.n_actions * zeta)

    def report(self) -> Report:
        """An equilibrium of the estimated game, with no bonus."""
        spec, state = self.spec, self.state
        if state.latest is None:
            return Report(UniformPolicy(spec.action_counts))
        with plain_torch():
            models, play = self._models(), self._play(self.settings.concept)

            def q_values(h: int, values: Floats) -> Floats:
                return models[h].rewards + models[h].expect(values)

            plan = backward_induction(q_values, play, spec.horizon, np.zeros((1, spec.n_players)))
        details = state.latest.details() | {"values": (state.experience.start @ plan.values).tolist()}
        return diagnosis.report(self._policy(plan), details, state, self.decoder_class)

    def _policy(self, plan: GamePlan) -> Policy:
        """Where features are soft, it solves each observation's own stage game and not its cell's."""
        spec, decoders = self.spec, self.state.experience.decoders
        decoded, shape = self.state.policy(plan.rules, spec), (-1, *spec.action_counts, spec.n_players)
        if self.state.experience.legal(spec.action_counts) is not None:
            return decoded  # the masks are known by cell
        payoffs = [
            None if features is None else np.tensordot(np.linalg.pinv(features), q, 1).reshape(shape)
            for features, q in zip((decoder.cell_features for decoder in decoders), plan.q, strict=True)
        ]
        if all(q is None for q in payoffs):
            return decoded
        return MixturePolicy(
            LearnedDecoder(decoders, spec.n_features), payoffs, self.settings.concept, decoded
        )


def backup_with_bonus(model: StepModel, values: Floats, span: float) -> tuple[Floats, Floats]:
    """Q-values (C, J, M) from the next step's `values`, and their bonus, for rewards with this range.

    The bonus has Bernstein's form, so a step whose outcome is certain stops drawing visits after a few.
    """
    # Moments about the mean value lose no precision. The end of an episode has the value 0.
    centre = values.mean(axis=0)
    moments = model.expect(np.hstack([values, (values - centre) ** 2, np.ones((len(values), 1))]))
    ahead, square, going_on = np.split(moments, [len(centre), 2 * len(centre)], axis=-1)
    square += np.where(going_on < 1 - 1e-9, 1 - going_on, 0) * centre**2
    variances = model.variances + np.maximum(square - (ahead - centre) ** 2, 0)
    width, squared_width = ((model.widths**power).mean(axis=-1, keepdims=True) for power in (1, 2))
    return model.rewards + ahead, np.sqrt(variances) * width + span * squared_width
