"""How far the scores on a grid are from those of the continuous game."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.continuous.controls import RealActionPolicy
from mf_envs.mean_field.continuous.grid_model import GridModel
from mf_envs.mean_field.evaluation.crowd import Caveat, Crowd
from mf_envs.policies import PolicyLike


@dataclass(frozen=True)
class GridErrorSettings:
    """What a result says about its grid.

    Attributes:
        large_error: A solution is no answer if its error is above this share of the uniform policy's gap.
        kept_actions: The estimate keeps so many of a cell's likeliest actions, so it costs about one pass.
        strip: A wall's strip is this share of the box.
        pile: It is crowded once it has gained this share of the agents.
    """

    large_error: float = 0.05
    kept_actions: int = 4
    strip: float = 0.05
    pile: float = 0.1


SETTINGS = GridErrorSettings()


class DiscretizationError(NamedTuple):
    """How far one policy's scores move when the cells are refined."""

    flow: float  # the largest total variation between the two histograms at any step
    value: float
    exploitability: float


def on_finer_cells(model: GridModel, policy: PolicyLike, factor: int) -> DiscretizationError:
    finer = _split(model, factor)
    model, (table,) = model.with_actions_of(policy)
    coarse = model.crowd(table)
    if isinstance(policy, RealActionPolicy):
        finer, (table,) = finer.with_actions_of(policy)
    else:
        table = coarse.policy[:, finer.agents.parents]
    fine = finer.crowd(table)
    histograms = np.array(list(map(finer.agents.coarse, fine.flow)))
    return DiscretizationError(
        float(np.abs(histograms - coarse.flow).sum(axis=1).max() / 2),
        abs(fine.value() - coarse.value()),
        abs(fine.exploitability() - coarse.exploitability()),
    )


def caveats(model: GridModel, crowd: Crowd, gap: float, scale: float) -> list[Caveat]:
    """What to say of a crowd with this `gap`, where the uniform policy's is `scale`."""
    try:
        error = estimated_error(model, crowd, gap)
    except ValueError as fault:
        # The finer grid may be past a limit, or its crowd may never settle. The solution still stands.
        text = f"The discretisation error is unknown, since on a finer grid {str(fault).split('. ')[0]}."
        return [Caveat(text, False), *_crowded_walls(model, crowd)]
    text = f"The discretisation error is about {error:.2g}."
    is_large = error > SETTINGS.large_error * scale > 0
    if is_large:
        remedy = "bins and n_actions" if model.diffusion.box else "bins"
        text += f" That is large beside the uniform policy's gap of {scale:.2g}: raise {remedy}."
    return [Caveat(text, is_large, {"discretization_error": error}), *_crowded_walls(model, crowd)]


def estimated_error(model: GridModel, crowd: Crowd, gap: float) -> float:
    """The larger of the errors in the crowd's value and gap, from cells and action levels half as wide.

    A change in the value counts twice, as if it fell only in proportion to the width. The gain from finer
    actions falls with the square, so ¾ of it shows.
    """
    few, table = _with_likeliest_actions(model, crowd)
    finer = _split(few, 2)
    fine = finer.crowd_of_table(table.take(finer.agents.parents, axis=1))
    # At a temperature, the levels are part of the game.
    gain = 0.0 if crowd.temperature else fine.exploitability() - gap
    return max(2 * abs(fine.value() - few.crowd_of_table(table).value()), 4 / 3 * gain)


def _with_likeliest_actions(model: GridModel, crowd: Crowd) -> tuple[GridModel, Floats]:
    """The model with only those actions and the half levels around the first, and the policy in it."""
    timeline, box = model.timeline, model.diffusion.box
    if box is None:
        return model, crowd.policy
    width = min(model.n_actions, SETTINGS.kept_actions * timeline.widest)
    by_step = np.split(crowd.policy, timeline.first_nodes[1:-1])
    kept = np.array([_largest(rules.sum(axis=0), width) for rules in by_step])
    table = np.take_along_axis(crowd.policy, kept[timeline.steps], axis=2)
    halves = np.vstack([np.diag(box.grid.widths / 2), np.diag(-box.grid.widths / 2)])
    levels = box.values[kept]
    actions = np.concatenate([levels, (levels[:, :, :1] + halves).clip(box.low, box.high)], axis=2)
    table = np.pad(table + np.finfo(np.float64).tiny, ((0, 0), (0, 0), (0, len(halves))))
    few = model.with_agents(width=actions.shape[2], choices=lambda h, *shock: actions[h])
    return few, table / table.sum(axis=2, keepdims=True)


def _largest(weights: Floats, count: int) -> Ints:
    """The places of each row's largest weights, in falling order. It overwrites them."""
    places = np.empty((len(weights), count), dtype=np.int64)
    for column in places.T:
        column[:] = weights.argmax(axis=1)
        weights[np.arange(len(weights)), column] = -1
    return places


def _split(model: GridModel, factor: int) -> GridModel:
    agents, d = model.agents, len(model.cells.bins)
    sizes = model.timeline.n_steps, *model.rule_shape, factor**d, d
    checks.refuse_oversize("the moves (horizon × cells × actions × axes)", *sizes)
    parents, choices = replace(agents, factor=factor).parents, agents.choices
    return model.with_agents(
        factor=factor,
        legal=None if agents.legal is None else agents.legal[:, parents],
        choices=choices and (lambda *when: choices(*when)[parents]),
    )


def _crowded_walls(model: GridModel, crowd: Crowd) -> list[Caveat]:
    grid, timeline, found = model.cells, model.timeline, []
    if grid.boundary == "wrap":
        return []
    for axis, (cells, bins) in enumerate(zip(grid.coordinates().T, grid.bins, strict=True)):
        depth = max(1, round(SETTINGS.strip * bins))
        for wall, strip in ((grid.low[axis], cells < depth), (grid.high[axis], cells >= bins - depth)):
            share = np.bincount(timeline.steps, timeline.probabilities * (crowd.flow[1:] @ strip)).max()
            if share > max(model.initial @ strip, depth / bins) + SETTINGS.pile:
                text = (
                    f"{100 * share:.0f}% of the crowd piles up at the wall x[{axis}] = {wall:.6g}. "
                    "Widen the box, unless that wall is part of the game."
                )
                found.append(Caveat(text, blocks_convergence=False))
    return found
