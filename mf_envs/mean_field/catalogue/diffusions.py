"""Games on a line or a circle, with one real action."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.catalogue import shared
from mf_envs.mean_field.continuous.gaussian import GaussianModel, Position, Shock


class LineModel(GaussianModel):
    """A game whose formulas take (x, a, crowd), as arrays or as numbers. One agent then needs no arrays.

    Args:
        summary: Turns the density into the `crowd` that the formulas read, such as its mean.
    """

    def __init__(
        self,
        summary: Callable[[Floats], Any],
        move: Callable[..., Any],
        pay: Callable[..., Any],
        **settings: Any,
    ) -> None:
        super().__init__(
            drift=lambda h, x, a, mu: move(x[:, 0], a[:, 0], summary(mu))[:, None],
            reward=lambda h, x, a, mu: pay(x[:, 0], a[:, 0], summary(mu)),
            **settings,
        )
        self._formulas = summary, move, pay
        # An env's crowd hands out one array for each step, so its summary is kept.
        self._summaries: dict[int, tuple[Floats, Any]] = {}

    def outcome(
        self, h: int, state: Position, action: Any, density: Floats, shock: Shock
    ) -> tuple[Position, float, Position]:
        if not isinstance(action, list):
            return super().outcome(h, state, action, density, shock)
        summary, move, pay = self._formulas
        known = self._summaries.get(h)
        if known is None or known[0] is not density:
            known = self._summaries[h] = density, summary(density)
        return (
            [move(state[0], action[0], known[1])],
            float(pay(state[0], action[0], known[1])),
            self._fixed_sigma,
        )


def _centres(low: float, high: float, bins: int) -> Floats:
    checks.refuse_oversize(
        "this grid", checks.whole_number("bins", bins), limit=2**24, remedy="Use fewer bins."
    )
    return low + (np.arange(bins) + 0.5) * (high - low) / bins


def _bell(centres: Floats, mean: float, deviation: float) -> Floats:
    weights = np.exp(-(((centres - mean) / deviation) ** 2) / 2)
    return np.asarray(weights / weights.sum())


def _time_step(duration: float, horizon: int) -> float:
    return checks.positive("duration", duration) / checks.whole_number("horizon", horizon)


def _require_numbers(**settings: float) -> None:
    for name, setting in settings.items():
        checks.real_number(name, setting)


def systemic_risk(
    horizon: int = 20,
    duration: float = 1.0,
    reversion: float = 1.0,
    incentive: float = 1.0,
    running_cost: float = 2.0,
    terminal_cost: float = 1.0,
    sigma: float = 0.5,
    bins: int = 60,
    n_actions: int = 181,
) -> GaussianModel:
    """Banks borrow or lend to keep their reserves near the mean m (Carmona, Fouque and Sun, 2015).

    A bank's log-reserve moves by dx = (a(m - x) + u) dt + σ dW, from N(0, 0.5²). It pays
    u²/2 - q u (m - x) + ε (m - x)²/2 for each unit of time, and c (m - x)²/2 at the end.

    Args:
        horizon: The number of steps.
        duration: The time that they cover.
        reversion: a.
        incentive: q.
        running_cost: ε.
        terminal_cost: c.
        sigma: σ.
        bins: The number of cells on [-2.5, 2.5].
        n_actions: The number of levels of u on [-3, 3].
    """
    _require_numbers(reversion=reversion, incentive=incentive, sigma=sigma)
    _require_numbers(running_cost=running_cost, terminal_cost=terminal_cost)
    dt, centres = _time_step(duration, horizon), _centres(-2.5, 2.5, bins)
    return LineModel(
        lambda mu: float(mu.dot(centres)),
        lambda x, u, m: x + dt * (reversion * (m - x) + u),
        lambda x, u, m: -dt * (u * u / 2 + (m - x) * (running_cost / 2 * (m - x) - incentive * u)),
        terminal_reward=lambda mu: -terminal_cost / 2 * (mu @ centres - centres) ** 2,
        horizon=horizon,
        initial=_bell(centres, 0, 0.5),
        sigma=sigma * math.sqrt(dt),
        low=-2.5,
        high=2.5,
        bins=bins,
        actions=(-3, 3),
        n_actions=n_actions,
    )


def optimal_execution(
    horizon: int = 50,
    duration: float = 5.0,
    permanent_impact: float = 0.4,
    temporary_impact: float = 0.2,
    risk_aversion: float = 0.1,
    terminal_cost: float = 2.5,
    bins: int = 200,
    n_actions: int = 181,
) -> GaussianModel:
    """Traders sell an inventory, and their mean speed v moves the price (Cardaliaguet and Lehalle, 2018).

    An inventory moves by dq = u dt, from N(1, 0.15²). A trader earns α v q - κ u² - φ q² for each unit
    of time, and pays A q² at the end.

    Args:
        horizon: The number of steps.
        duration: The time that they cover.
        permanent_impact: α.
        temporary_impact: κ.
        risk_aversion: φ.
        terminal_cost: A.
        bins: The number of cells, on about [-0.6, 1.8].
        n_actions: The number of levels of u on [-2.5, 0.5].
    """
    _require_numbers(permanent_impact=permanent_impact, temporary_impact=temporary_impact)
    _require_numbers(risk_aversion=risk_aversion, terminal_cost=terminal_cost)
    # Without noise, traders come to rest at the centre of a cell. So one cell has its centre at zero.
    low = -2.4 * (checks.whole_number("bins", bins) // 4 + 0.5) / bins
    dt, centres = _time_step(duration, horizon), _centres(low, low + 2.4, bins)
    shared.refuse_large_game(horizon, bins, checks.whole_number("n_actions", n_actions, 2), 1)
    speeds = np.linspace(-2.5, 0.5, n_actions)

    def pay(q: Any, u: Any, v: float) -> Any:
        # The inventory in the middle of the step, which makes the sum accurate to second order in dt.
        held = q + dt / 2 * u
        return dt * (held * (permanent_impact * v - risk_aversion * held) - temporary_impact * u * u)

    return LineModel(
        lambda mu: float(mu.dot(speeds).sum()),
        lambda q, u, v: q + dt * u,
        pay,
        terminal_reward=-terminal_cost * centres**2,
        coupling="state_action",
        horizon=horizon,
        initial=_bell(centres, 1, 0.15),
        sigma=0,
        low=low,
        high=low + 2.4,
        bins=bins,
        boundary="clip",
        actions=(-2.5, 0.5),
        n_actions=n_actions,
    )


def kuramoto(
    horizon: int = 100,
    duration: float = 10.0,
    strength: float = 3.0,
    discount_rate: float = 1.0,
    sigma: float = 1.0,
    concentration: float = 2.0,
    bins: int = 48,
    n_actions: int = 33,
) -> GaussianModel:
    """Oscillators pay to be out of phase with the others (Carmona, Cormier and Soner, 2023).

    A phase moves by dx = u dt + σ dW, and costs u²/2 + κ E[2 sin²((x - y)/2)] for each unit of time.
    The crowd stays synchronised if κ is above βσ² + σ⁴/2, which is 1.5 by default, and otherwise spreads out.

    Args:
        horizon: The number of steps.
        duration: The time that they cover.
        strength: κ.
        discount_rate: β.
        sigma: σ.
        concentration: The start is in proportion to exp(concentration × cos x). One near 0 is nearly
            uniform, and then spreading out is an equilibrium for any κ.
        bins: The number of cells on [-π, π].
        n_actions: The number of levels of u on [-4, 4].
    """
    _require_numbers(strength=strength, sigma=sigma)
    dt, centres = _time_step(duration, horizon), _centres(-math.pi, math.pi, bins)
    waves = np.column_stack([np.cos(centres), np.sin(centres)])
    start = np.exp(checks.real_number("concentration", concentration, 0) * (waves[:, 0] - waves[:, 0].max()))
    return LineModel(
        lambda mu: mu.dot(waves).tolist(),
        lambda x, u, means: x + dt * u,
        lambda x, u, means: -dt * (u * u / 2 + strength * (1 - means[0] * np.cos(x) - means[1] * np.sin(x))),
        discount=math.exp(-checks.real_number("discount_rate", discount_rate, 0) * dt),
        horizon=horizon,
        initial=start / start.sum(),
        sigma=sigma * math.sqrt(dt),
        low=-math.pi,
        high=math.pi,
        bins=bins,
        boundary="wrap",
        actions=(-4, 4),
        n_actions=n_actions,
    )


# The games of DEDA-FP. Its noise is uniform on ±0.1; here it is normal, with the same variance.

DEDA_SIGMA = 0.1 / math.sqrt(3)


def linear_quadratic(
    horizon: int = 20, target: float = 0.6, bins: int = 50, n_actions: int = 21
) -> GaussianModel:
    """Agents on [-1, 1] steer towards a target and the mean m, from a uniform start (Magnino et al., 2025).

    They move to x + a + 0.06 m plus noise, and earn -5 (x - target)² - 0.1 a² - (x - m)².

    Args:
        horizon: The number of steps.
        target: Where they want to be.
        bins: The number of cells.
        n_actions: The number of levels of a on [-0.1, 0.1].
    """
    _require_numbers(target=target)
    centres = _centres(-1, 1, bins)
    return LineModel(
        lambda mu: float(mu.dot(centres)),
        lambda x, a, m: x + a + 0.06 * m,
        lambda x, a, m: -5 * (x - target) ** 2 - 0.1 * a * a - (x - m) ** 2,
        horizon=horizon,
        initial=np.full(bins, 1 / bins),
        sigma=DEDA_SIGMA,
        low=-1,
        high=1,
        bins=bins,
        boundary="clip",
        actions=(-0.1, 0.1),
        n_actions=n_actions,
    )


def beach_bar(
    horizon: int = 10, bar: float = 0.5, aversion: float = 0.2, bins: int = 32, n_actions: int = 21
) -> GaussianModel:
    """Agents on [0, 1] want to be near a bar, but not in a crowd (after Magnino et al., 2025).

    They start uniformly, move to x + a plus noise between reflecting walls, and pay
    10 (x - bar)² + aversion × density + a².

    Args:
        horizon: The number of steps.
        bar: Where it stands.
        aversion: The cost of the density where an agent is. The uniform density is 1.
        bins: The number of cells.
        n_actions: The number of levels of a on [-0.3, 0.3].
    """
    _require_numbers(bar=bar, aversion=aversion)
    centres = _centres(0, 1, bins)
    return LineModel(
        lambda mu: mu,
        lambda x, a, mu: x + a,
        lambda x, a, mu: -10 * (x - bar) ** 2 - aversion * bins * np.interp(x, centres, mu) - a * a,
        horizon=horizon,
        initial=np.full(bins, 1 / bins),
        sigma=DEDA_SIGMA,
        bins=bins,
        actions=(-0.3, 0.3),
        n_actions=n_actions,
    )
