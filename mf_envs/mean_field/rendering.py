"""Pictures of a density."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.mean_field.model import MeanFieldModel

METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 4}


def checked_mode(render_mode: str | None) -> str | None:
    return (
        None if render_mode is None else checks.one_of("render_mode", render_mode, METADATA["render_modes"])
    )


def density_image(model: MeanFieldModel, density: Floats) -> NDArray[np.uint8]:
    """An RGB picture (height, width, 3) of a state density (S,)."""
    shades = (255 * density / density.max()).astype(np.uint8)
    return np.tile(shades[None, :, None], (8, 1, 3))
