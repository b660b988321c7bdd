"""`solve`: an equilibrium or the social optimum of a known mean-field model."""

import functools
import math
import time
from dataclasses import dataclass
from typing import Any

from mf_agents.core.results import Result
from mf_agents.planning.mean_field import classic
from mf_agents.planning.mean_field.auto import auto
from mf_agents.planning.mean_field.driver import Search
from mf_agents.planning.mean_field.social import SocialSearch, social
from mf_envs import checks

METHODS: dict[str, Any] = {
    "auto": auto,
    "fictitious-play": classic.fictitious_play,
    "fixed-point": classic.fixed_point,
    "mirror-descent": classic.mirror_descent,
    "prior-descent": classic.prior_descent,
    "proximal": classic.proximal,
}
# `auto` ends by itself; the other methods would go on for ever.
CLASSIC_ITERATIONS = 10_000


@dataclass(frozen=True)
class PlannerSettings:
    """What a planner is asked for.

    Attributes:
        objective: "nash", or "social" for the population's best return (method "auto" only).
        tolerance: The absolute gap to stop at. None is 1e-6 of the uniform policy's gap, and at
            least 1e-12 of the return's range.
        start: A policy to start from, in place of the uniform one.
        iterations: The most policies to evaluate. None is 10,000, or no limit for "auto".
        step_size: The one parameter of a method other than "auto".
        restarts: The random starts of the social objective; None is 8.
    """

    objective: str = "nash"
    tolerance: float | None = None
    start: Any = None
    iterations: int | None = None
    step_size: float | None = None
    restarts: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("objective", self.objective, ("nash", "social"))
        if self.tolerance is not None:
            checks.real_number("tolerance", self.tolerance, 0)
        if self.iterations is not None:
            checks.count("iterations", self.iterations)
        if self.step_size is not None and checks.real_number("step_size", self.step_size, 0) == 0:
            raise ValueError("step_size must be positive")
        if self.restarts is not None:
            checks.whole_number("restarts", self.restarts, 0)
            if self.objective != "social":
                raise ValueError('restarts= applies only to objective="social"')

    def last_iteration(self, method: str) -> float:
        if self.iterations is not None:
            return self.iterations
        return math.inf if method == "auto" else CLASSIC_ITERATIONS


def begin(model: Any, method: str, settings: PlannerSettings, seed: int) -> Search:
    """A search that has evaluated its first policy."""
    if hasattr(model, "action_counts"):
        raise TypeError("planners solve mean-field models; for a Markov game use mf_agents.solve_game")
    if not hasattr(model, "crowd"):
        raise TypeError(
            f"planners take a mean-field model, such as env.unwrapped.model; got a {type(model).__name__}"
        )
    kind: type[Search] = Search
    steps = METHODS[checks.one_of("method", method, METHODS)]
    if settings.objective == "social":
        if method != "auto":
            raise ValueError(f'{method} finds Nash equilibria; for objective="social" use method="auto"')
        kind = SocialSearch
        steps = social if settings.restarts is None else functools.partial(social, restarts=settings.restarts)
    if settings.step_size is not None:
        if method == "auto":
            raise ValueError('method="auto" has no step_size: it tunes itself')
        if method in ("fictitious-play", "fixed-point"):
            checks.real_number(f"the step_size of {method}", settings.step_size, 0, 1)
        steps = functools.partial(steps, step_size=settings.step_size)
    return kind(model.discretize(), steps, settings.start, settings.tolerance, seed)


def solve(
    model: Any,
    method: str = "auto",
    objective: str = "nash",
    tolerance: float | None = None,
    *,
    seconds: float | None = None,
    seed: int = 0,
    **settings: Any,
) -> Result:
    """The best policy that `method` finds, and whether it met the tolerance.

    For Nash, `certificate` is that policy's exact exploitability. `details["value"]` is its return.
    `settings` are the other fields of `PlannerSettings`: start, iterations, step_size, restarts.
    """
    deadline = math.inf if seconds is None else time.monotonic() + checks.real_number("seconds", seconds, 0)
    chosen = PlannerSettings(objective, tolerance, **settings)
    search = begin(model, method, chosen, checks.whole_number("seed", seed, 0))
    last_iteration = (
        math.inf if seconds is not None and chosen.iterations is None else chosen.last_iteration(method)
    )
    history: list[dict[str, Any]] = []
    while not search.finished and search.iterations < last_iteration and time.monotonic() < deadline:
        search.advance()
        if not search.exhausted:
            history.append({"iterations": search.iterations, **search.record()})
    return Result(**vars(search.report()), iterations=search.iterations, history=tuple(history))
