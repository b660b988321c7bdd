"""A policy's scores: exact where the env has a model, and otherwise the best that samples allow."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

import mf_agents
import mf_envs
from mf_agents.core.messages.requests import ProbeEpisodes, ProbeRequest
from mf_agents.core.messages.specs import GameSpec, MeanFieldSpec
from mf_agents.core.samplers.choosing import Sampler
from mf_agents.core.samplers.wrappers import Env
from mf_agents.experiments.sweeps.runs import ESTIMATE, EXACT, LOWER_BOUND, UPPER_BOUND, Point, Run
from mf_agents.planning.mean_field.master.settings import MasterSettings
from mf_envs.markov_games.evaluation import Evaluation, default_samples
from mf_envs.markov_games.game import MarkovGame
from mf_envs.mean_field.protocols import MeanField, is_mean_field
from mf_envs.policies import Policy

# Without `score_episodes`, a score from samples takes the run's own budget, within these limits.
DEFAULT_EPISODES = (1_000, 20_000)
FEWEST_GAMES = 20
# Without it, bounds take this many batches of paths, which are fewer in a large game.
BOUNDING_BATCHES = 40
# A point before the last takes this share of a Markov game's observations, if its error is then this small.
INTERIM_SHARE, INTERIM_ERROR = 1 / 8, 0.02
# Added to the run's seed, so that no policy is scored on the samples that it learned from.
SCORING_SEED = 1_000_003


@dataclass(frozen=True)
class Scorer:
    env: Env
    sampler: Sampler
    goal: str
    run: Run

    @property
    def scoring(self) -> str:
        model = self.sampler.model
        if is_mean_field(model) and not model.discretize().timeline.is_listed:
            return ESTIMATE if self.goal == "social" else UPPER_BOUND
        if model is not None:
            return EXACT
        return LOWER_BOUND if isinstance(self.sampler.spec, GameSpec) else ESTIMATE

    def scores(self, policy: Policy, last: bool) -> Point:
        """A policy that takes a forbidden action has an infinite gap, but no score is NaN."""
        model = self.sampler.model
        if isinstance(model, MarkovGame):
            found = self._evaluation(model, policy, last)
            # A CCE gain can be negative, and must not make up for another run's gap in a mean.
            gap = max(found.exploitability, 0) if self.goal == "cce" else found.exploitability
            scores = {
                "exploitability": gap,
                "standard_error": found.standard_error,
                "value": found.returns[0],
            }
        elif model is not None and self.scoring != EXACT:
            scores = self._bounds(model, policy)
        elif model is not None:
            gap, value = mf_envs.exploitability(model, policy), mf_envs.value(model, policy)
            scores = {"exploitability": gap, "standard_error": 0, "value": value}
        else:
            scores = self._lower_bound(policy) if self.scoring == LOWER_BOUND else self._estimate(policy)
        for name, score in scores.items():
            if math.isnan(score):
                raise FloatingPointError(f"the policy's {name} is not a number")
        return {name: float(score) for name, score in scores.items()}

    def _evaluation(self, game: MarkovGame, policy: Policy, last: bool) -> Evaluation:
        """An average of hundreds of networks would otherwise take longer to score than to learn."""
        if not last and (samples := default_samples(game, INTERIM_SHARE)) < default_samples(game):
            found = mf_envs.evaluate(game, policy, self.goal, samples=samples)
            # An error of 0 may only mean that so few observations missed a rare mistake.
            if 0 < found.standard_error <= INTERIM_ERROR * found.exploitability:
                return found
        return mf_envs.evaluate(game, policy, self.goal)

    @property
    def _episodes(self) -> int:
        return int(self.run.options.get("score_episodes", np.clip(self.run.budget, *DEFAULT_EPISODES)))

    def _bounds(self, model: MeanField, policy: Policy) -> Point:
        """For a tree of shocks that is too large to list. The score is the upper bound."""
        default = BOUNDING_BATCHES * MasterSettings().batch(model.discretize())
        paths = max(2, self.run.options.get("score_episodes", default))
        found = mf_agents.bound_exploitability(model, policy, paths, seed=self.run.seed + SCORING_SEED)
        return {"exploitability": found.high, "low": found.low, "high": found.high, "value": found.value}

    def _lower_bound(self, policy: Policy) -> Point:
        """The most that a trained best response gains for any one player."""
        spec, seed = self.sampler.spec, self.run.seed + SCORING_SEED
        assert isinstance(spec, GameSpec)
        gain = max(
            mf_agents.trained_exploitability(
                self.env, policy, self._episodes, seed, player, horizon=spec.horizon
            )
            for player in range(spec.n_players)
        )
        # The largest of several noisy gains is too high, so the players share the 95% interval's error.
        radius = NormalDist().inv_cdf(1 - 0.025 / spec.n_players) * gain.standard_error
        ends = {"low": max(gain - radius, 0), "high": max(gain + radius, 0)}
        return {"exploitability": max(gain, 0), "standard_error": gain.standard_error} | ends

    def _estimate(self, policy: Policy) -> Point:
        """The mean return of fresh episodes, and for an equilibrium the middle of the gap's interval."""
        spec, seed = self.sampler.spec, self.run.seed + SCORING_SEED
        assert isinstance(spec, MeanFieldSpec)
        game = spec.n_agents or 1  # an env of N agents plays N episodes at a time
        for_gap = max(self._episodes, FEWEST_GAMES * game)
        episodes = min(for_gap if self.goal == "social" else for_gap // 10, spec.max_episodes)
        episodes = game * max(1, episodes // game)
        request = ProbeRequest(
            population=policy, policy=policy, episodes=episodes, seed=seed, horizon=spec.horizon
        )
        reply = self.sampler.answer(request, 0, episodes)
        assert isinstance(reply, ProbeEpisodes)
        value = {"value": reply.rewards.sum(axis=1).mean()}
        if self.goal == "social":
            return value
        gap = mf_agents.estimate_exploitability(self.env, policy, for_gap, spec.horizon, seed)
        return value | {"exploitability": (gap.low + gap.high) / 2, "low": gap.low, "high": gap.high}
