"""`solve`: an equilibrium or the social optimum of a known mean-field model."""

import functools
import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numba.core import event

from mf_agents.core.learner import Result
from mf_agents.core.logging import progress_of, says_stop
from mf_agents.core.recovery import plain_interrupts
from mf_agents.core.starts import Starts
from mf_agents.planning.mean_field import classic
from mf_agents.planning.mean_field.auto.race import auto
from mf_agents.planning.mean_field.auto.settings import DEFAULTS
from mf_agents.planning.mean_field.master.settings import MasterSettings
from mf_agents.planning.mean_field.search import BaseSearch, Search, Steps
from mf_envs import checks
from mf_envs.mean_field.continuous.gaussian import GaussianModel
from mf_envs.mean_field.evaluation.regularised import regularised
from mf_envs.mean_field.evaluation.scores import runs_on_device
from mf_envs.mean_field.protocols import MeanField, is_mean_field, require_mean_field
from mf_envs.policies import PolicyLike

if TYPE_CHECKING:
    from mf_agents.planning.mean_field.master.solving import MasterSearch

METHODS: dict[str, Callable[..., Steps[None]]] = {
    "auto": auto,
    "fictitious-play": classic.fictitious_play,
    "fixed-point": classic.fixed_point,
    "mirror-descent": classic.mirror_descent,
    "prior-descent": classic.prior_descent,
    "proximal": classic.proximal,
}
# In a terminal, a progress bar appears once a solve has taken this many seconds.
LONG_SOLVE = 3.0
# `auto` ends by itself; the other methods would go on for ever.
CLASSIC_ITERATIONS = 10_000


@dataclass(frozen=True)
class PlannerSettings:
    """What a planner is asked for.

    Attributes:
        objective: "nash", or "social" for the population's best return (method "auto" only).
        tolerance: The absolute gap to stop at. None is 1e-6 of the uniform policy's gap, with
            penalised actions left out, and at least 1e-12 of the return's range.
        start: A policy to start from, in place of the uniform one.
        iterations: The most policies to evaluate. None is 10,000, or no limit for "auto".
        step_size: The one parameter of a method other than "auto".
        restarts: The random starts of the social objective; None is 8.
        temperature: τ adds -τ log π(a|s) to the reward. The default tolerance is then 1e-10 of the gap.
        prior: A policy, one rule (S, A) or one distribution (A,). The term is then -τ log(π / prior).
    """

    objective: str = "nash"
    tolerance: float | None = None
    start: PolicyLike = None
    iterations: int | None = None
    step_size: float | None = None
    restarts: int | None = None
    temperature: float = 0.0
    prior: PolicyLike = None

    def __post_init__(self) -> None:
        checks.one_of("objective", self.objective, ("nash", "social"))
        if checks.real_number("temperature", self.temperature, 0) and self.objective == "social":
            raise ValueError('temperature= applies only to objective="nash"')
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


def begin(model: MeanField, method: str, settings: PlannerSettings, seed: int) -> BaseSearch:
    """A search that has evaluated its first policy."""
    if not is_mean_field(model):
        raise TypeError(
            f"planners take a mean-field model, such as env.unwrapped.model; got a {type(model).__name__}. "
            "For a Markov game use mf_agents.solve_game."
        )
    kind: type[Search] = Search
    steps = METHODS[checks.one_of("method", method, [*METHODS, "master"])]
    if settings.objective == "social":
        if method != "auto":
            raise ValueError(f'{method} finds Nash equilibria; for objective="social" use method="auto"')
        # Its derivatives load SciPy, which most solves can do without.
        from mf_agents.planning.mean_field.social import SocialSearch, social

        kind = SocialSearch
        steps = social if settings.restarts is None else functools.partial(social, restarts=settings.restarts)
    if settings.step_size is not None:
        if method == "auto":
            raise ValueError('method="auto" has no step_size: it tunes itself')
        if method in ("fictitious-play", "fixed-point"):
            checks.real_number(f"the step_size of {method}", settings.step_size, 0, 1)
        steps = functools.partial(steps, step_size=settings.step_size)
    grid = regularised(model.discretize(), settings.temperature, settings.prior)
    # A game that is small enough for Newton's method is better off with the whole race.
    is_large = math.prod(grid.policy_shape) > DEFAULTS.most_entries
    suits_device = method == "mirror-descent" or (method == "auto" and is_large)
    if kind is Search and suits_device and runs_on_device(grid):
        from mf_agents.planning.mean_field.auto.on_device import DeviceSearch, ascend, descend

        descent = functools.partial(descend, step_size=settings.step_size or 1.0)
        return DeviceSearch(grid, ascend if method == "auto" else descent, settings.start, settings.tolerance)
    search = kind(grid, steps, settings.start, settings.tolerance, seed)
    search.continuous = model if isinstance(model, GaussianModel) else None
    return search


def solve(
    model: MeanField,
    method: str = "auto",
    objective: str = "nash",
    tolerance: float | None = None,
    *,
    temperature: float = 0.0,
    prior: PolicyLike = None,
    start: PolicyLike = None,
    starts: Starts = None,
    iterations: int | None = None,
    seconds: float | None = None,
    step_size: float | None = None,
    restarts: int | None = None,
    seed: int = 0,
    callback: Callable[[dict[str, float]], bool | None] | None = None,
    progress_bar: bool | None = None,
) -> Result:
    """Find a Nash equilibrium, or the social optimum, of a known mean-field model.

    Args:
        model: A `MeanFieldModel`, or a continuous model, which is solved on its grid.
        method: "auto", "fictitious-play", "fixed-point", "mirror-descent", "prior-descent", "proximal"
            or "master". That learns a `MasterPolicy`, and "auto" turns to it with `starts`, or where the tree
            of shocks is too large to list. Its `details` has the bounds "low" and "high" on the gap.
        objective: "nash", or "social" for the population's best return (method "auto" only).
        tolerance: The absolute gap to stop at. None is 1e-6 of the uniform policy's gap, with
            penalised actions left out, or 1e-10 of it at a temperature.
        temperature: τ adds -τ log π(a|s) to the reward. All figures are then those of that game.
        prior: A policy, one rule (S, A) or one distribution (A,). The term is then -τ log(π / prior).
        start: A policy to start from, in place of the uniform one.
        starts: For "master", a function that draws a start density from a generator, or densities (n, S).
        iterations: The most policies to evaluate. With no limit of either kind, "auto" ends by itself
            and the other methods after 10,000.
        seconds: The most time to take, to within about one pass of the model. Compiling does not count.
        step_size: The one parameter of a method other than "auto".
        restarts: The random starts of the social objective; None is 8.
        seed: For the random restarts.
        callback: Gets each record of the history as it is made, and stops the search by returning False.
        progress_bar: Whether to show one. None shows it in a terminal, after three seconds.

    Returns:
        The best policy seen, as a table (nodes, S, A). For Nash, `certificate` is its exact exploitability,
        or None where rounding decides that. `details` has its "value", its "exploitability" and the
        "tolerance" that was aimed at, and for a continuous model its "discretization_error".

    Example:
        >>> import gymnasium as gym, mf_agents
        >>> result = mf_agents.solve(gym.make("mf/BeachBar-v0").unwrapped.model)
        >>> result.certificate <= result.details["tolerance"]
        True
    """
    began = time.monotonic()
    duration = math.inf if seconds is None else checks.real_number("seconds", seconds, 0)
    settings = PlannerSettings(
        objective, tolerance, start, iterations, step_size, restarts, temperature, prior
    )
    if method == "auto" and objective == "nash" and is_mean_field(model):
        method = "auto" if starts is None and model.discretize().timeline.is_listed else "master"
    if starts is not None and method != "master":
        raise ValueError('starts= applies only to method="master", which finds Nash equilibria')
    seed = checks.whole_number("seed", seed, 0)
    history: list[dict[str, float]] = []
    show_after = LONG_SOLVE if progress_bar is None else 0.0 if progress_bar else math.inf
    with plain_interrupts(), ExitStack() as stack:
        # The first solve after an installation would otherwise spend its time on compiling alone.
        compiling = stack.enter_context(event.install_listener("numba:compile", event.TimingListener()))
        search: BaseSearch | MasterSearch
        if method == "master":
            search = _begin_master(model, settings, starts, seed)
            last_iteration: float = search.default_iterations if iterations is None else iterations
        else:
            search, last_iteration = begin(model, method, settings, seed), settings.last_iteration(method)
        if iterations is None and duration < math.inf:
            last_iteration = math.inf
        show = None
        while not search.finished and search.iterations < last_iteration:
            elapsed = time.monotonic() - began - (compiling.duration if compiling.done else 0)
            if elapsed + search.next_work >= duration:
                break
            if search.advance():
                history.append({"iterations": search.iterations, **search.record()})
                if callback is not None and says_stop(callback(history[-1])):
                    break
            if elapsed >= show_after:
                show = stack.enter_context(progress_of(method, progress_bar or sys.stdout.isatty()))
                show_after = math.inf
            if show is not None:
                show((elapsed, duration), (search.iterations, last_iteration), search.digits())
    return Result(**vars(search.report()), iterations=search.iterations, history=tuple(history))


def _begin_master(model: MeanField, settings: PlannerSettings, starts: Starts, seed: int) -> "MasterSearch":
    # It loads torch, which the other methods do without.
    from mf_agents.planning.mean_field.master.solving import MasterSearch

    if settings.objective != "nash" or settings.start is not None or settings.step_size is not None:
        raise ValueError(
            "the master planner finds Nash equilibria, and takes no start= or step_size=. For start "
            'densities pass starts=, and to continue a run use mf_agents.make("master", env)'
        )
    own = MasterSettings(
        starts, settings.tolerance, settings.iterations, settings.temperature, settings.prior
    )
    return MasterSearch(require_mean_field(model), own, seed)
