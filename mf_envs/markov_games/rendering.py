"""Pictures of an observation. They show what the players see, never the latent state."""

import numpy as np
from numpy.typing import NDArray

from mf_envs.markov_games.kernels import Observations

CELL_PIXELS = 16


def observation_image(observation: Observations) -> NDArray[np.uint8]:
    """A strip with a square for each coordinate: red where it is positive, blue where negative."""
    signed = observation / (np.abs(observation).max() or 1)
    colours = 255 * (1 - np.stack([np.maximum(-signed, 0), np.abs(signed), np.maximum(signed, 0)], axis=1))
    return np.tile(colours.astype(np.uint8).repeat(CELL_PIXELS, axis=0), (CELL_PIXELS, 1, 1))
