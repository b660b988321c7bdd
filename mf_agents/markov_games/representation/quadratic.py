"""An encoder with no training: the columns, their squares, and products of the top principal components.

Rings, states that show up to their sign, and a sprite that is anywhere in its cell are all linear in these.
"""

import numpy as np

from mf_agents.markov_games.encoders import Encoder, Quadratic
from mf_agents.markov_games.representation.method import EncodedView

# Up to this many axes all products are taken; beyond it, those of the leading few.
ALL_PRODUCTS, LEADING_PRODUCTS = 24, 12
MOST_SQUARES = 256
SAMPLES_PER_FEATURE = 8


def encoders(linear: EncodedView) -> list[Encoder]:
    """The encoder on top of a linear view, if the view has samples enough for it."""
    n_samples, n_columns = len(linear.points), len(linear.axes.mean)
    narrow = n_columns <= ALL_PRODUCTS
    projection = linear.axes.matrix[:, : ALL_PRODUCTS if narrow else LEADING_PRODUCTS]
    squared = np.arange(0 if narrow or n_columns > MOST_SQUARES else n_columns)
    stage = Quadratic(projection, squared)
    return [(*linear.encoder, stage)] if n_samples >= SAMPLES_PER_FEATURE * stage.n_features else []
