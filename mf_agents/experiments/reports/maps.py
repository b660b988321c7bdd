"""Where a model's states lie in a picture: on one plane, or on one for each floor or type of agent."""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.model import MeanFieldModel


@dataclass(frozen=True)
class Map:
    """Each state's `positions` (S, 2) on its own plane, and its `cells` (S, 2) with the planes side by side.

    `corners` has the first cell of each plane, by its name.
    """

    positions: Ints
    cells: Ints
    corners: dict[str, Ints]

    def picture(self, values: Floats) -> Floats:
        """The values (S,) in their cells, and NaN where there is no state."""
        picture = np.full(self.cells.max(axis=0) + 1, np.nan)
        picture[tuple(self.cells.T)] = values
        return picture

    def mark(self, axes: Axes) -> None:
        axes.set_aspect("equal")
        if len(self.corners) > 1:
            axes.set(xticks=[], yticks=[], ylim=(self.cells[:, 0].max() + 0.5, -0.5))
            for name, (row, column) in self.corners.items():
                axes.text(column - 0.5, row - 0.6, name, va="bottom", size="x-small")


def map_of(model: MeanFieldModel) -> Map | None:
    """None unless each state has its own place: its last two coordinates, on the plane of any others."""
    if model.coordinates is None or model.coordinates.shape[1] < 2:
        return None
    positions, leading, kind = model.coordinates[:, -2:], model.coordinates[:, :-2], "layer"
    if model.types is not None and (not leading.size or np.array_equal(leading, model.types[:, None])):
        leading, kind = model.types[:, None], "type"
    names, planes = np.unique(leading, axis=0, return_inverse=True)
    size = positions.max(axis=0) + 1
    margin = 0 if len(names) == 1 else 1 + size.max() // 6
    columns = math.ceil(math.sqrt(len(names)))
    corners = np.column_stack(np.divmod(np.arange(len(names)), columns)) * (size + margin) + [margin, 0]
    cells = corners[planes.ravel()] + positions
    if len(np.unique(cells, axis=0)) < len(cells):
        return None
    titles = [f"{kind} {', '.join(map(str, name))}" for name in names]
    return Map(positions, cells, dict(zip(titles, corners, strict=True)))
