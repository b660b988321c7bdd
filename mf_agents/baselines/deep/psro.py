"""Policy-space response oracles (Lanctot et al., 2017), on the responders of fictitious play.

Each player keeps a population: the uniform policy, and its past responses. A round adds a response for
each player, plays the new members against the others' to fill in the table of returns, and takes the
equilibrium of that table as the members' weights.

The table is of members who play whole episodes. The policy that is trained against and returned is Markov,
as every policy here is: at each step a player draws a member afresh, by those weights.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from mf_agents.baselines.deep.fictitious_play import DQNFictitiousPlay
from mf_agents.baselines.deep.rounds import Episodes
from mf_agents.baselines.deep.settings import BaselineSettings, Changes
from mf_agents.baselines.episodes import Trajectories
from mf_agents.baselines.networks import NetworkPolicy
from mf_agents.core.messages.requests import Request
from mf_agents.core.messages.specs import GameSpec
from mf_agents.core.settings import Positive, PositiveCount
from mf_agents.planning.stage_games import solve_stage_games
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.storage import Storable

MAX_PROFILES = 2**12


@dataclass(frozen=True)
class PSROSettings(BaselineSettings):
    """The settings of every baseline, and these.

    Attributes:
        population: The most members that a player keeps. The response of least weight makes room for a
            new one. By default as many as give the table about 256 entries.
        evaluation: The episodes that a round spends on the table, as a share of those on its responses.
        resamples: The weights are the mean of the equilibria of this many tables, drawn within the
            standard errors of its entries. With 1 they are the equilibrium of the table itself.
    """

    population: Annotated[int, Meta(ge=2)] | None = None
    evaluation: Positive = 0.4
    resamples: PositiveCount = 32


@dataclass(eq=False)
class MetaGame(Storable, tag="psro-table"):
    """The populations, and the returns of each profile of their members.

    Attributes:
        members: Each player's responses after the uniform policy, with their latest weights.
        sums: (K1, …, KM, 3, M) the sums over episodes of 1, of each player's return and of its square.
        pending: The profiles that this round has still to play, each with its number of episodes.
    """

    members: list[NetworkPolicy]
    sums: Floats
    pending: list[tuple[tuple[int, ...], int]]

    def weights(self, resamples: int, rng: np.random.Generator) -> list[Floats]:
        """Each player's marginal of the table's equilibrium."""
        counts, totals, squares = np.moveaxis(self.sums, -2, 0)
        means, players = totals / counts, tuple(range(counts.ndim - 1))
        # One variance for all entries, because a few episodes say little of their own.
        spread = np.maximum(squares - totals * means, 0).sum(axis=players)
        errors = np.sqrt(spread / np.maximum((counts - 1).sum(axis=players), 1) / counts)
        noise = rng.standard_normal((resamples, *means.shape)) * (resamples > 1)
        total = means.sum(axis=-1)
        if len(players) == 2 and np.ptp(total) <= 1e-9 * np.ptp(means):
            noise[..., 1] = -noise[..., 0]  # a zero-sum table stays one
        joint = solve_stage_games(means + errors * noise, "nash").mean(axis=0)
        return [joint.sum(axis=players[:player] + players[player + 1 :]) for player in players]


class PSRO(DQNFictitiousPlay):
    Settings = PSROSettings  # type: ignore[assignment]
    accepts = (GameSpec,)

    def __init__(
        self, spec: GameSpec, settings: PSROSettings, rng: np.random.Generator, budget: int | None
    ) -> None:
        n_players = spec.n_players
        self.population = settings.population or min(16, max(2, round(256 ** (1 / n_players))))
        remedy = "Lower population, or use dqn-fp."
        sizes = [self.population] * n_players
        checks.refuse_oversize("psro's table of returns", *sizes, remedy=remedy, limit=MAX_PROFILES)
        super().__init__(spec, settings, rng, budget)  # type: ignore[arg-type]
        members = [self.arena.uniform_average(player) for player in range(n_players)]
        self.table = MetaGame(members, np.zeros((1,) * n_players + (3, n_players)), [])

    def changes(self, family: str) -> Changes:
        # Its rounds are fewer than those of fictitious play, so each takes more gradient steps.
        return {"round_episodes": 24} | ({"updates": 96} if family == "dqn" else {})

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"table": self.table}

    def restore(self, data: dict[str, Any]) -> None:
        super().restore(data)
        self.table = data["table"]

    def ask(self) -> Request:
        if not self.table.pending:
            return super().ask()
        profile, episodes = self.table.pending[0]
        seats = [self._weighted(player, 1.0 * (np.arange(k + 1) == k)) for player, k in enumerate(profile)]
        return self.arena.joint_request(self.arena.joint(seats), episodes)

    def tell(self, request: Request, reply: Episodes) -> dict[str, float] | None:
        table, state = self.table, self.state
        if not table.pending:
            record = super().tell(request, reply)
            if record and state.turn == 0:
                self._schedule_evaluation()
            return record
        returns = self.spec.discount ** np.arange(self.spec.horizon) @ reply.rewards
        table.sums[table.pending.pop(0)[0]] += [(returns**power).sum(axis=0) for power in range(3)]
        state.episodes += request.episodes
        if not table.pending:
            for player, weights in enumerate(table.weights(self.settings.resamples, self.rng)):
                table.members[player] = replace(table.members[player], weights=tuple(weights.tolist()))
                state.averages[player] = state.anticipated[player] = self._weighted(player, weights)
        return None

    def _add_response(self, player: int, latest: Trajectories, weight: float) -> None:
        members, sums = self.table.members[player], self.table.sums
        networks, weights = list(members.networks), list(members.weights)
        if len(weights) == self.population:
            least = 1 + int(np.argmin(weights[1:]))
            del networks[least - 1], weights[least]
            sums = np.delete(sums, least, axis=player)
        networks.append(self.responders[player].network().most_likely())
        self.table.members[player] = replace(members, networks=tuple(networks), weights=(*weights, 0.0))
        self.table.sums = np.insert(sums, len(weights), 0, axis=player)

    def _schedule_evaluation(self) -> None:
        """Play the new profiles, and those that have had under half as many episodes as these now get."""
        counts, recipe = self.table.sums[..., 0, 0], self.recipe
        training = self.spec.n_players * recipe.round_requests * self.request_episodes()
        each = math.ceil(self.settings.evaluation * training / (counts == 0).sum())
        each = min(max(each, 2), self.spec.max_episodes)
        thin = np.argwhere(2 * counts < each).tolist()
        self.table.pending = [(tuple(profile), each - int(counts[*profile])) for profile in thin]

    def _weighted(self, player: int, weights: Floats) -> NetworkPolicy:
        """The mixture of a player's first members, without those of no weight."""
        members, used = self.table.members[player], np.flatnonzero(weights[1:])
        networks = tuple(members.networks[k] for k in used)
        return replace(members, networks=networks, weights=(float(weights[0]), *weights[1 + used].tolist()))
