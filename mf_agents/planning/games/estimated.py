"""Planning in a Markov game known from counts: optimistically to explore, and cautiously to answer."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from mf_agents.core.messages.specs import GameSpec
from mf_agents.core.settings import NonNegative, Positive, PositiveCount, Share
from mf_agents.planning.games.empirical import StepModel
from mf_agents.planning.games.induction import GamePlan, backward_induction, equilibrium_play, fixed_play
from mf_agents.planning.stage_games import solve_stage_games
from mf_envs.checks import Floats, Mask

# The chances of a uniform action among which a cautious plan chooses, in each cell.
TREMBLES = (1.0, 0.75, 0.5, 0.3, 0.15, 0.05, 0.0)
UNIFORM = (
    "The data do not yet show that any plan is less exploitable than uniform play, so the policy is uniform."
)
JOINED_VIEWS = (
    "The players see different things and the env has no state(), so the policy reads all their "
    "observations side by side: no player can follow it alone."
)

# Each step's joint distributions (C, J).
Rules = Sequence[Floats]


@dataclass(frozen=True)
class PlanSettings:
    """How `gerl` and `nash-vi` explore and answer.

    Attributes:
        concept: The equilibrium to learn: "nash", "cce" (coarse correlated) or "ce" (correlated).
        bonus: The factor of the exploration bonus; 0 turns it off.
        ridge: The weight, in visits, of a state's mean in the estimate for each of its joint actions.
        spread: Where steps share their states, the share of the exploring policy that is spread over the
            joint actions by their bonuses. The rest follows an optimistic equilibrium.
        caution: In standard errors, the margin that the returned plan allows for errors in its estimates.
        safety: In standard errors, the margin with which that plan must beat uniform play to be returned.
        precise_share: The bound on the plan's gap, as a share of uniform play's gap, below which the
            margin no longer matters.
        surprise: The standard error that an untried joint action has beyond its state's own variance, as a
            share of the range of the step's values. It fades quickly with visits.
        change_score: In standard errors, the difference between steps at which they stop sharing counts.
        penalty_ratio: An action is penalised if it always loses this many times what all the steps' other
            rewards could make up. Its rewards then set no scale.
        smallest_round: The fewest episodes between two plans.
        round_growth: The most that a longer round adds, as a share of the episodes so far.
        spread_growth: The same for a policy that is spread by the bonuses, which goes stale sooner.
    """

    concept: Literal["nash", "cce", "ce"] = "nash"
    bonus: NonNegative = 1.0
    ridge: Positive = 0.02
    spread: Share = 0.8
    caution: NonNegative = 0.6
    safety: NonNegative = 1.0
    precise_share: Share = 0.1
    surprise: NonNegative = 0.15
    change_score: NonNegative = 4.0
    penalty_ratio: Positive = 10.0
    smallest_round: PositiveCount = 256
    round_growth: Positive = 0.25
    spread_growth: Positive = 0.1


class Answer(NamedTuple):
    """A plan, what its user must be told, and whether its estimates would do without a margin."""

    plan: GamePlan
    notes: list[str]
    is_precise: bool


@dataclass(frozen=True, eq=False)
class EstimatedGame:
    """Each step's model, the `start` (C,), and the `legal` actions (C, Aᵢ) of each step and player."""

    spec: GameSpec
    models: Sequence[StepModel]
    start: Floats
    legal: Sequence[Sequence[Mask]] | None

    def q_values(self, h: int, values: Floats) -> Floats:
        """(C, J, M), from the next step's `values` (C′, M)."""
        return self.models[h].rewards + self.models[h].expect(self.spec.discount * values)

    def evaluate(self, rules: Rules) -> GamePlan:
        return backward_induction(self.q_values, fixed_play(rules), len(rules), self._end)

    def return_range(self, h: int, rewards: tuple[float, float]) -> Floats:
        """The least and the largest return from step h on, where one step's rewards have this range."""
        return np.multiply(rewards, (self.spec.discount ** np.arange(self.spec.horizon - h)).sum())

    def _backup(self, h: int, values: Floats) -> tuple[Floats, Floats]:
        """The Q-values, and the variance of one sample of each."""
        model, values = self.models[h], self.spec.discount * values
        # Moments about the mean value lose no precision. The end of an episode has the value 0.
        centre = values.mean(axis=0)
        moments = model.expect(np.hstack([values, (values - centre) ** 2, np.ones((len(values), 1))]))
        ahead, square, going_on = np.split(moments, [len(centre), 2 * len(centre)], axis=-1)
        square += np.where(going_on < 1 - 1e-9, 1 - going_on, 0) * centre**2
        return model.rewards + ahead, model.variances + np.maximum(square - (ahead - centre) ** 2, 0)

    def _allowed(self, h: int) -> Sequence[Mask]:
        if self.legal is not None:
            return self.legal[h]
        return [
            np.ones((len(self.models[h].rewards), count), dtype=bool) for count in self.spec.action_counts
        ]

    def _uniform(self, h: int) -> Floats:
        """(C, J): every legal joint action alike."""
        shape = (len(self.models[h].rewards), *self.spec.action_counts)
        anything = np.full(shape, 1 / np.prod(shape[1:]))
        return _trembling(anything, self._allowed(h), 1).reshape(shape[0], -1)

    @property
    def _end(self) -> Floats:
        return np.zeros((1, self.spec.n_players))

    # Exploring.

    def explore(self, settings: PlanSettings, rewards: tuple[float, float]) -> tuple[Rules, Floats, Floats]:
        """The next round's rules, and an optimistic equilibrium's returns with and against the bonus.

        The bonus has Bernstein's form, so a step whose outcome is certain stops drawing visits after a few.
        """
        horizon, span, bonuses = self.spec.horizon, rewards[1] - rewards[0], {}

        def q_values(sign: int, h: int, values: Floats) -> Floats:
            (q, variances), widths = self._backup(h, values), self.models[h].widths
            width, squared_width = (w.mean(axis=-1, keepdims=True) for w in (widths, np.square(widths)))
            bonuses[sign, h] = settings.bonus * (np.sqrt(variances) * width + span * squared_width)
            return np.clip(q + sign * bonuses[sign, h], *self.return_range(h, rewards))

        # With the bonus even a zero-sum stage game is general-sum, where a CCE is far cheaper than Nash.
        concept = "cce" if settings.concept == "nash" else settings.concept
        play = equilibrium_play(self.spec.action_counts, concept, self.legal)
        upper = backward_induction(functools.partial(q_values, 1), play, horizon, self._end)
        lower = backward_induction(
            functools.partial(q_values, -1), fixed_play(upper.rules), horizon, self._end
        )
        rules = self._spread(upper.rules, [bonuses[1, h] / span for h in range(horizon)], settings.spread)
        return rules, self.start @ upper.values, self.start @ lower.values

    def _spread(self, rules: Rules, bonuses: Sequence[Floats], share: float) -> Rules:
        """Move this share of each rule to the joint actions that have large bonuses, or lead to such.

        An equilibrium alone would spend a whole round on the few joint actions that lead it at the start.
        """
        spread, ahead = list(rules), np.zeros((1, 1))
        for h in reversed(range(len(rules))):
            uniform = self._uniform(h)
            later = np.maximum(self.models[h].expect(self.spec.discount * ahead)[..., 0], 0)
            # However small the ridge, an untried action must not outweigh a path that leads to many.
            unknown = np.square(np.minimum(bonuses[h].mean(axis=-1), 1)) + later
            # What lies ahead whatever is played is no reason to play anything.
            anyway = later.min(axis=1, keepdims=True, where=uniform > 0, initial=np.inf)
            weights = uniform * (np.square(unknown - anyway) + 1e-100)
            spread[h] = (1 - share) * rules[h] + share * weights / weights.sum(axis=1, keepdims=True)
            # A mean would fade with every step, and lose what is unknown at the end of a long path.
            ahead = unknown.max(axis=1, keepdims=True, where=uniform > 0, initial=0)
        return spread

    def leverage(self, rules: Rules) -> Floats:
        """(H,): how uncertain these rules' visits to each step are, as E ‖φ‖² in the norm of Σ⁻¹, over d."""
        by_step, distribution = np.zeros(len(rules)), self.start
        for h, (model, rule) in enumerate(zip(self.models, rules, strict=True)):
            occupancy = distribution[:, None] * rule
            # One visit doubles what is known of an untried action, however small the ridge.
            uncertainty = np.minimum(np.square(model.widths).mean(axis=-1), 1)
            by_step[h] = (occupancy * uncertainty).sum() / model.dimension
            # Episodes may end, so less than all of the mass may arrive.
            distribution = np.maximum(model.push(occupancy), 0)
            distribution /= max(1, distribution.sum())
        return by_step

    def round_length(self, leverage: Floats, most: float, settings: PlanSettings) -> int:
        """About what it takes to double the counts at the most uncertain step, up to `most` episodes.

        So rounds are short while new states keep turning up, and grow geometrically afterwards.
        """
        needed = min(1 / leverage.max(), most)
        return min(max(settings.smallest_round, int(needed)), self.spec.max_episodes)

    # Answering.

    def answer(self, settings: PlanSettings) -> Answer:
        """The plan with the least upper bound on its gap.

        The bound is a player's optimistic value of its best deviation, less its value of following. In a
        zero-sum game, lowering it is each player planning against its opponent's optimistic payoffs.
        """
        uniform = [self._uniform(h) for h in range(self.spec.horizon)]
        rules, _ = self._bounded(lambda h, stage: stage.safest(), settings, settings.caution)
        _, bound = self._bounded(lambda h, stage: rules[h], settings, settings.safety)
        # Noise alone would make uniform play look exploitable.
        _, uniform_gap = self._bounded(lambda h, stage: uniform[h], settings, -settings.safety / 4)
        notes = [JOINED_VIEWS] if self.spec.shared is None else []
        # On a tie the plan wins, since uniform play can be an equilibrium that is bad for all.
        if bound <= max(uniform_gap, 0):
            return Answer(self.evaluate(rules), notes, bound < settings.precise_share * uniform_gap)
        return Answer(self.evaluate(uniform), [*notes, UNIFORM], is_precise=False)

    def _bounded(
        self, choose: Callable[[int, "_Stage"], Floats], settings: PlanSettings, margin: float
    ) -> tuple[Rules, float]:
        """The chosen rules, and a bound on their gap that allows `margin` standard errors at every step."""
        shape = (-1, *self.spec.action_counts, self.spec.n_players)
        rules, following, deviating = [], self._end, self._end
        for h in reversed(range(self.spec.horizon)):
            upper, variances = self._backup(h, deviating)
            visits = 1 / np.square(self.models[h].widths).mean(axis=-1, keepdims=True)
            squared_errors = _squared_errors(upper, variances, visits, settings.surprise)
            q, upper, squared_errors = (
                t.reshape(shape) for t in (self.q_values(h, following), upper, squared_errors)
            )
            stage = _Stage(q, upper, squared_errors, margin, self._allowed(h), settings.concept)
            rule = choose(h, stage).reshape(shape[:-1])
            following, deviating = stage.following(rule), stage.deviating(rule)
            rules.append(rule.reshape(len(rule), -1))
        return rules[::-1], float((self.start @ (deviating - following)).max())


def _squared_errors(q: Floats, variances: Floats, visits: Floats, surprise: float) -> Floats:
    """Of the means `q` (C, J, M). Besides the samples, one more stands for what has not been seen."""
    # A few samples show too little of their own variance, so they borrow that of the whole step.
    repeats = np.maximum(np.round(visits) - 1, 0)
    scatter = (visits * variances * (repeats > 0)).sum(axis=(0, 1))
    noise = (scatter + q.var(axis=(0, 1))) / (repeats.sum() + 1)
    weights = 1 / (1 + visits)
    return (variances + 2 * noise * weights + (surprise * np.ptp(q, axis=(0, 1)) * weights) ** 2) * weights


@dataclass(frozen=True)
class _Stage:
    """One step's games. Tables are (C, A1, …, AM, M), and rules are (C, A1, …, AM).

    Attributes:
        q: The payoffs if all follow the later rules.
        upper: Those of a player who deviates from them, and `squared_errors` their independent errors.
        margin: The standard errors that are added to a deviation's gain.
    """

    q: Floats
    upper: Floats
    squared_errors: Floats
    margin: float
    legal: Sequence[Mask]
    concept: str

    @functools.cached_property
    def _players(self) -> list[tuple[Mask, Floats, Floats]]:
        """Each one's legal actions, and its `upper` and `squared_errors` by its own action."""
        return [
            (allowed, _by_own_action(self.upper[..., i], i), _by_own_action(self.squared_errors[..., i], i))
            for i, allowed in enumerate(self.legal)
        ]

    def following(self, rule: Floats) -> Floats:
        """(C, M): what each player earns by the rule."""
        return (rule.reshape(len(rule), 1, -1) @ self.q.reshape(len(rule), -1, len(self.legal)))[:, 0]

    def deviating(self, rule: Floats) -> Floats:
        """(C, M): an upper bound on what each player earns by its best deviation from the rule."""
        bounds = np.empty((len(rule), len(self.legal)))
        for i, (allowed, means, squared_errors) in enumerate(self._players):
            told = _by_own_action(rule, i)
            # The errors are those of the gain, so they cancel where the deviation changes nothing.
            kept = np.einsum("cab,cab,cab->ca", told, told, squared_errors)[..., None]
            if self.concept == "ce":
                others = told
                errors = (told**2 @ squared_errors.mT + kept) * (1 - np.eye(allowed.shape[1]))
            else:
                others = np.einsum("cab->cb", told)[:, None]
                changed = np.einsum("cb,cab,cab->ca", others[:, 0], others - 2 * told, squared_errors)
                errors = np.maximum(changed[:, None] + kept.sum(axis=1, keepdims=True), 0)
            payoffs = others @ means.mT + self.margin * np.sqrt(errors)
            bounds[:, i] = np.where(allowed[:, None], payoffs, -np.inf).max(axis=2).sum(axis=1)
        return bounds

    def safest(self) -> Floats:
        """The rules with the least bound: an estimated equilibrium or two players' minimax, with trembles.

        Errors average out under a mixed rule, so where nothing is known the least bound is uniform play's.
        """
        candidates = [solve_stage_games(self.q, self.concept, self.legal)]
        if self._is_opposed():
            first = solve_stage_games(self.upper[..., 1:] * [-1, 1], "nash", self.legal)
            second = solve_stage_games(self.upper[..., :1] * [1, -1], "nash", self.legal)
            candidates.append(first.sum(axis=2, keepdims=True) * second.sum(axis=1, keepdims=True))
        best, least = np.empty_like(candidates[0]), np.full(len(self.q), np.inf)
        # The most mixed rule comes first, and a later one must beat it by more than rounding.
        rounding = 1e-12 * np.abs(self.q).reshape(len(best), -1).max(axis=1)
        for chance in TREMBLES:
            for candidate in candidates:
                rule = _trembling(candidate, self.legal, chance)
                values = self.following(rule)
                # Of equally safe rules, the one that pays more is better.
                bound = (np.maximum(self.deviating(rule) - values, 0) - 1e-6 * values).sum(axis=1)
                better = bound < least - rounding
                best[better], least[better] = rule[better], bound[better]
        return best

    def _is_opposed(self) -> bool:
        """Whether there are two players, of whom one's gain is mostly the other's loss."""
        if len(self.legal) != 2:
            return False
        first, second = (self.q - self.q.mean(axis=(1, 2), keepdims=True)).reshape(-1, 2).T
        return bool(first @ second <= -0.8 * np.linalg.norm(first) * np.linalg.norm(second))


def _by_own_action(table: Floats, player: int) -> Floats:
    """A table (C, A1, …, AM) as (C, the player's action, the others' actions)."""
    return np.ascontiguousarray(table.swapaxes(1, 1 + player)).reshape(
        len(table), table.shape[1 + player], -1
    )


def _trembling(rule: Floats, legal: Sequence[Mask], chance: float) -> Floats:
    """The rule under which each player, on its own and with this chance, takes any legal action instead."""
    for i, allowed in enumerate(legal):
        others = tuple(1 + k for k in range(len(legal)) if k != i)
        uniform = np.expand_dims(allowed / allowed.sum(axis=1, keepdims=True), others)
        rule = (1 - chance) * rule + chance * uniform * rule.sum(axis=1 + i, keepdims=True)
    return rule
