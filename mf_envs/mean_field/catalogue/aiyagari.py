"""The savings economy of Aiyagari (1994), with the parameters of QuantEcon's lecture on it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.catalogue import shared
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.rewards import Batched
from mf_envs.policies import PolicyLike

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

LEAST_ASSETS = 1e-10


class Prices(NamedTuple):
    """The mean assets K, and the prices at which a firm with one unit of labour demands them."""

    capital: float
    interest_rate: float
    wage: float


@dataclass(frozen=True, eq=False)
class _Economy:
    levels: Floats  # (A,) the assets that a household may hold
    assets: Floats  # (S,)
    productivity: Floats  # (S,)
    capital_share: float
    depreciation: float

    def prices(self, capital: float) -> Prices:
        share = self.capital_share
        return Prices(
            capital, share * capital ** (share - 1) - self.depreciation, (1 - share) * capital**share
        )

    def consumption(self, prices: Prices) -> Floats:
        cash = prices.wage * self.productivity + (1 + prices.interest_rate) * self.assets
        return cash[:, None] - self.levels

    def reward(self, steps: Ints, densities: Floats) -> Floats:
        utility = np.full((len(densities), len(self.assets), len(self.levels)), -np.inf)
        for table, capital in zip(utility, densities @ self.assets, strict=True):
            consumption = self.consumption(self.prices(capital))
            np.log(consumption, out=table, where=consumption > 0)
        return utility

    def gradient(self, h: int, density: Floats, weights: Floats) -> Floats:
        prices = self.prices(float(density @ self.assets))
        consumption, share = self.consumption(prices), self.capital_share
        marginal = np.divide(weights, consumption, out=np.zeros_like(weights), where=consumption > 0)
        wage_slope = share * prices.wage / prices.capital
        rate_slope = (share - 1) * (prices.interest_rate + self.depreciation) / prices.capital
        return (
            marginal.sum(axis=1) @ (wage_slope * self.productivity + rate_slope * self.assets) * self.assets
        )


class AiyagariModel(MeanFieldModel):
    """The model of `aiyagari`, which also tells its prices and draws its wealth distribution."""

    economy: _Economy

    def prices(self, policy: PolicyLike) -> Prices:
        """The capital, interest rate and wage at the invariant density of `policy`."""
        return self.economy.prices(float(self.crowd(policy).flow[0] @ self.economy.assets))

    def draw(self, figure: "FigureBase", policy: Floats) -> None:
        """Add the wealth distribution, the savings rule and the capital market to a figure."""
        levels, prices = self.economy.levels, self.prices(policy)
        density = self.crowd(policy).flow[0].reshape(len(levels), -1)
        saved = (self.table(policy)[0] @ levels).reshape(density.shape) - levels[:, None]
        wealth, market, savings = figure.subplot_mosaic("WM;SM", width_ratios=[3, 2]).values()
        labels = [f"productivity {level:g}" for level in self.economy.productivity[: density.shape[1]]]
        wealth.stackplot(levels, density.T, labels=labels, step="mid")
        wealth.set(ylabel="share", title="Households")
        wealth.sharex(savings)
        wealth.tick_params(labelbottom=False)
        savings.plot(levels, saved)
        savings.axhline(0, color="grey", linewidth=0.5)
        savings.set(xlabel="assets", ylabel="mean saving")
        capitals = prices.capital * np.linspace(0.5, 1.5, 50)
        rates = [self.economy.prices(capital).interest_rate for capital in capitals]
        market.plot(capitals, rates, color="C2", label="demand")
        market.plot(prices.capital, prices.interest_rate, "ko", label="supply under this policy")
        title = f"K = {prices.capital:.5g}\nr = {prices.interest_rate:.4g}\nw = {prices.wage:.4g}"
        market.set(xlabel="capital K", ylabel="interest rate r", title=title)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)


def aiyagari(
    size: int = 200,
    max_assets: float = 20.0,
    productivity: ArrayLike = (0.1, 1.0),
    persistence: float = 0.9,
    capital_share: float = 0.33,
    depreciation: float = 0.05,
    discount: float = 0.96,
) -> AiyagariModel:
    """Households save against bad luck, at the wage and interest rate that their mean assets set.

    State 2·i + j has the i-th level of assets and the j-th productivity, and the action is the next
    level. The reward is log consumption, and -inf where nothing would be left to consume.

    Args:
        size: The number of asset levels, evenly spaced from 1e-10.
        max_assets: The highest level.
        productivity: A household's two levels of productivity, by which the wage is multiplied.
        persistence: The probability of keeping one's productivity.
        capital_share: The exponent of capital in the firm's Cobb-Douglas output.
        depreciation: The share of capital that wears out in a step.
        discount: The discount for each step.
    """
    size = checks.whole_number("size", size, 2)
    shared.refuse_large_game(1, 2 * size, size, 2)
    levels = np.linspace(LEAST_ASSETS, checks.positive("max_assets", max_assets), size)
    economy = _Economy(
        levels,
        levels.repeat(2),
        np.tile(checks.finite("productivity", productivity, (2,)), size),
        checks.real_number("capital_share", capital_share, 0, 1),
        checks.real_number("depreciation", depreciation, 0, 1),
    )
    keep = checks.real_number("persistence", persistence, 0, 1)
    successors = np.broadcast_to(np.arange(2 * size).reshape(size, 2), (2 * size, size, 2))
    luck = np.tile([[keep, 1 - keep], [1 - keep, keep]], (size, 1))
    model = AiyagariModel(
        None,
        shared.start(None, 2 * size),
        size,
        np.broadcast_to(luck[:, None], successors.shape),
        Batched(economy.reward, economy.gradient),
        discount=discount,
        successors=successors,
        coordinates=shared.cells((size, 2)),
    )
    model.economy = economy
    return model
