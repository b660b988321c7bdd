"""`mfrl solve`: a known model's equilibrium beside its social optimum."""

import dataclasses
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mf_envs
from mf_agents.core.results import Result, Status
from mf_agents.experiments.environments import full_id, is_game, make_env, short_name, with_objects
from mf_agents.experiments.sweeps import qualified
from mf_agents.experiments.tables import Cell, Table
from mf_agents.planning.mean_field.solving import PlannerSettings, solve
from mf_envs import checks
from mf_envs.storage import PathLike

NAMES = {"nash": "Nash equilibrium", "social": "Social optimum"}


@dataclass(frozen=True)
class Solution:
    """`results` holds the planner's result for "nash", for "social", or for both."""

    label: str
    model: Any
    results: dict[str, Result]

    @property
    def values(self) -> dict[str, float]:
        return {objective: result.details["value"] for objective, result in self.results.items()}

    @property
    def difference(self) -> float | None:
        """What the population loses at the equilibrium."""
        return self.values["social"] - self.values["nash"] if len(self.results) == 2 else None

    @property
    def price_of_anarchy(self) -> float | None:
        """The ratio of the two returns if both are positive, or of the two costs if both are negative."""
        low, high = min(self.values.values()), max(self.values.values())
        if len(self.results) < 2 or low <= 0 <= high:
            return None
        return high / low if low > 0 else low / high

    def table(self) -> Table:
        rows: list[list[Cell]] = [
            [
                NAMES[objective],
                result.details["value"],
                mf_envs.exploitability(self.model, result.policy),
                result.iterations,
                str(result.status),
            ]
            for objective, result in self.results.items()
        ]
        return Table(
            ["Policy", "Value", "Exploitability", "Iterations", "Status"], rows, self.label, digits=7
        )

    def show(self) -> None:
        self.table().show()
        if self.difference is not None:
            ratio = self.price_of_anarchy
            print(f"Difference in value: {self.difference:.7g}")
            print(
                "Price of anarchy:",
                "none, since the values share no sign" if ratio is None else f"{ratio:.7g}",
            )
        for objective, result in self.results.items():
            print(f"{NAMES[objective]}: {result.message}")

    def write(self, out: PathLike) -> None:
        """The table and the plots as `solution.*`, and each policy as `nash.npz` or `social.npz`."""
        from mf_agents.experiments.flow_figures import plot_policies

        self.table().write(Path(out, "solution"))
        for objective, result in self.results.items():
            result.policy.save(Path(out, f"{objective}.npz"))
        policies = {NAMES[objective]: result.policy.table for objective, result in self.results.items()}
        unfinished = [
            f"{NAMES[objective]} not converged"
            for objective, result in self.results.items()
            if result.status in (Status.BUDGET, Status.STALLED)
        ]
        title = ". ".join([self.label, *unfinished])
        plot_policies(self.model.discretize(), policies, Path(out, "solution"), title)


def solve_env(
    env: str,
    env_settings: Mapping[str, Any] | None = None,
    *,
    method: str = "auto",
    objective: str = "both",
    tolerance: float | None = None,
    seconds: float | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
) -> Solution:
    """Solve a mean-field env, named as in a sweep, for "nash", "social" or "both".

    `method` and `settings` go to `mf_agents.solve`. With both objectives, `method`, `start` and
    `step_size` are for the equilibrium, and the search for the optimum starts from it.
    """
    checks.one_of("objective", objective, (*NAMES, "both"))
    env, env_settings = full_id(env), dict(env_settings or {})
    sys.path.insert(0, "")  # the user's modules may lie in the current directory
    try:
        model = make_env(env, env_settings).unwrapped.model
        settings = with_objects(dict(settings or {}))
    finally:
        sys.path.remove("")
    if is_game(model):
        raise ValueError(
            f"solve plans in mean-field games, and {short_name(env)} is a Markov game. "
            f"Try: mfrl compare {short_name(env)} --agents gerl,latent-oracle"
        )
    common: dict[str, Any] = {"tolerance": tolerance, "seconds": seconds, "seed": seed}
    known = [part.name for part in dataclasses.fields(PlannerSettings)]
    for name in settings:
        checks.one_of("planner setting", name, (key for key in known if key not in ("objective", *common)))
    if objective != "both":
        results = {objective: solve(model, method, objective, **common, **settings)}
    else:
        nash = solve(model, method, "nash", **common, **settings | {"restarts": None})
        after_nash = settings | {"start": nash.policy, "step_size": None}
        results = {"nash": nash, "social": solve(model, "auto", "social", **common, **after_nash)}
    return Solution(qualified(short_name(env), env_settings), model, results)
