"""Pictures of a density: bars along a line, or a heat map of a grid, in a panel per floor or type."""

import math

import numpy as np
from numpy.typing import NDArray

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.models.model import MeanFieldModel

Image = NDArray[np.uint8]

# Sizes in pixels. A panel with more cells than pixels adds neighbouring cells together.
PANEL, ROW_OF_PANELS, MARGIN = 320, 800, 8
PANELS_IN_A_ROW = 5
WALL, PAPER, EMPTY_BAR = (150, 150, 150), (255, 255, 255), (236, 236, 240)
# The scale reaches this multiple of the uniform density, or the peak if that is higher, so that
# small differences look small and most frames of an episode share one scale.
HEADROOM = 4


def density_image(model: MeanFieldModel, density: Floats) -> Image:
    """An RGB picture (height, width, 3) of a state density (S,). Its size depends on the model alone."""
    density = checks.distributions("density", density, (model.n_states,))
    panels, positions = _layout(model)
    n_panels = panels.max() + 1
    columns = min(n_panels, max(PANELS_IN_A_ROW, math.isqrt(n_panels)))
    side = max(min(PANEL, ROW_OF_PANELS // columns), MARGIN)

    positions = positions - positions.min(axis=0)
    positions //= positions.max(axis=0) // side + 1
    shape = (n_panels, *(positions.max(axis=0) + 1))
    cells = np.ravel_multi_index((panels, *positions.T), shape)
    masses = np.bincount(cells, density, math.prod(shape)).reshape(shape)
    exists = np.bincount(cells, minlength=masses.size).reshape(shape) > 0
    levels = masses / max(masses.max(), min(HEADROOM / exists.sum(), 1))
    if positions.shape[1] == 1:
        return _tile(_bars(levels, exists, side), columns, PAPER)
    return _tile(_heat_maps(levels, exists, side), columns, WALL)


def _layout(model: MeanFieldModel) -> tuple[Ints, Ints]:
    """Each state's panel (S,) and its position (S, 1 or 2) there. Further axes count panels."""
    types = np.zeros(model.n_states, dtype=np.int64) if model.types is None else model.types
    coordinates = model.coordinates
    if coordinates is None:
        order = np.argsort(types, kind="stable")
        coordinates = np.empty((model.n_states, 1), dtype=np.int64)
        coordinates[order, 0] = np.arange(model.n_states) - np.searchsorted(types[order], types[order])
    elif model.types is not None and coordinates.shape[1] > 1 and (coordinates[:, 0] == types).all():
        if coordinates.shape[1] == 2 and types.max() >= 2 * PANELS_IN_A_ROW:
            # Many types on a line, as a graphon's classes are, make one map with a row for each.
            return np.zeros_like(types), coordinates
        coordinates = coordinates[:, 1:]
    panels = np.unique(types, return_inverse=True)[1]
    for axis in coordinates[:, :-2].T:
        panels = np.unique(panels * (axis.max() + 1) + axis, return_inverse=True)[1]
    return panels, coordinates[:, -2:]


def _colours(levels: Floats) -> Image:
    from matplotlib import colormaps

    # The square root keeps a thin crowd visible beside a dense one.
    return colormaps["viridis"](np.sqrt(levels), bytes=True)[..., :3]


def _heat_maps(levels: Floats, exists: NDArray[np.bool_], side: int) -> Image:
    colours = _colours(levels)
    colours[~exists] = WALL
    # Cells are square, unless the panel would then be less than half as wide or high as it may be.
    down, across = (max(side // max(levels.shape[1:]), side // 2 // cells) for cells in levels.shape[1:])
    return colours.repeat(down, axis=1).repeat(across, axis=2)


def _bars(levels: Floats, exists: NDArray[np.bool_], side: int) -> Image:
    height, pixels = side * 5 // 8, side // levels.shape[1]
    filled = np.arange(height, 0, -1)[:, None] <= np.rint(height * levels)[:, None]
    behind = np.where(exists[..., None], EMPTY_BAR, PAPER).astype(np.uint8)
    # The colour map's yellow end would be faint on paper.
    bars = np.where(filled[..., None], _colours(levels / 2)[:, None], behind[:, None]).repeat(pixels, axis=2)
    gaps = np.arange(bars.shape[2]) % pixels >= pixels - pixels // 6
    bars[:, :, gaps] = PAPER
    return bars


def _tile(panels: Image, columns: int, background: tuple[int, int, int]) -> Image:
    """Panels in rows, with margins. Both sides come out even, as video encoders require."""
    height, width = panels.shape[1:3]
    down, across = height + height % 2 + MARGIN, width + width % 2 + MARGIN
    rows = -(-len(panels) // columns)
    image = np.full((rows * down + MARGIN, columns * across + MARGIN, 3), background, dtype=np.uint8)
    for i, panel in enumerate(panels):
        top, left = MARGIN + i // columns * down, MARGIN + i % columns * across
        image[top : top + height, left : left + width] = panel
    return image
