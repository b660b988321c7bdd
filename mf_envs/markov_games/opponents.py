"""The players whom a one-seat env plays itself."""

from typing import Any

import numpy as np

from mf_envs import checks
from mf_envs.checks import Ints
from mf_envs.markov_games.evaluation import joint_policy
from mf_envs.markov_games.game import MarkovGame
from mf_envs.markov_games.kernels import Observations
from mf_envs.policies import Policy, draw_actions


class Opponents:
    """Everyone but `player`. They make one joint draw, so any correlation among them is kept.

    `policy` is None for uniform play, a policy for the other players alone, a policy for all players
    (whose draw for `player` is dropped), or a sequence of one-agent policies for either group.
    """

    def __init__(self, game: MarkovGame, player: int, policy: Any) -> None:
        self._game, self._player = game, player
        self._policy = None if policy is None else joint_policy(policy)
        self._seats = [seat for seat in range(game.n_players) if seat != player]
        if self._policy is None:
            return
        sample = game.observe(0, np.zeros(1, dtype=np.int64), np.random.default_rng(0))
        given = checks.floats("the opponents' policy", self._policy.probabilities(0, sample))
        others = tuple(game.action_counts[seat] for seat in self._seats)
        if given.shape[1:] == game.action_counts:
            self._seats = list(range(game.n_players))
        elif given.shape[1:] != others:
            raise ValueError(
                f"the opponents' policy must be over the actions {others} of the other players, or "
                f"{game.action_counts} of all; its probabilities have shape {given.shape}"
            )
        checks.distributions("the opponents' policy", given.reshape(1, -1))

    def act(self, h: int, observations: Observations, rng: np.random.Generator) -> Ints:
        """(n,) joint actions in which `player` takes action 0."""
        counts, strides, n = self._game.action_counts, self._game.action_strides, len(observations)
        joint = np.zeros(n, dtype=np.int64)
        actions = None if self._policy is None else self._draw(self._policy, h, observations, rng)
        for column, seat in enumerate(self._seats):
            if seat == self._player:
                continue
            if actions is None:
                # For a few thousand draws, this takes half the time of `rng.integers`.
                joint += strides[seat] * (rng.random(n) * counts[seat]).astype(np.int64)
            else:
                joint += strides[seat] * checks.indices(
                    f"player {seat}'s action", actions[:, column], counts[seat]
                )
        return joint

    def _draw(self, policy: Policy, h: int, observations: Observations, rng: np.random.Generator) -> Ints:
        shape = (len(observations), len(self._seats))
        if getattr(type(policy), "act", Policy.act) is not Policy.act:
            return np.reshape(policy.act(h, observations, rng), shape)
        # The default `act` would draw from anything, NaN included.
        name = f"the opponents' policy at step {h}"
        counts = [self._game.action_counts[seat] for seat in self._seats]
        chances = checks.finite(name, policy.probabilities(h, observations), (shape[0], *counts))
        checks.distributions(name, chances.reshape(shape[0], -1))
        return draw_actions(chances, rng).reshape(shape)
