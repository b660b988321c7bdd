"""How much work the default form spends on a step's decoder in each round.

Dear searches come as the episodes grow by a factor, so that together they cost a few times the last one.
"""

import math
from collections.abc import Sequence

from mf_agents.markov_games.representation.decoder_class import DecoderClass
from mf_agents.markov_games.representation.method import Effort
from mf_agents.markov_games.representation.search import Fit

# The growth of the episodes between thorough searches. Every fourth is exhaustive.
GROWTH = 1.5
# By this many episodes every step has had an exhaustive search on ample data: the one at GROWTH ** 24.
FAIR_SEARCH = 17_000


def is_due(before: int, after: int, growth: float = GROWTH) -> bool:
    """Whether the episodes have passed a power of `growth`."""
    return int(math.log(after, growth)) > int(math.log(max(before, 1), growth))


def effort(fits: Sequence[Fit], h: int, decoders: DecoderClass, before: int, after: int) -> Effort:
    """For step h, in the round that took the episodes from `before` to `after`."""
    can_wait = seems_single(fits, h, decoders) and after < FAIR_SEARCH / GROWTH
    # A decoder that outlasted that search is given up only if the test of misfit finds something.
    is_proven = fits[h].predictive and not fits[h].in_doubt and before > FAIR_SEARCH
    if is_due(before, after, GROWTH**4) and not (can_wait or is_proven):
        return Effort.EXHAUSTIVE
    return Effort.THOROUGH if is_due(before, after) and _is_promising(fits[h], decoders) else Effort.QUICK


def seems_single(fits: Sequence[Fit], h: int, decoders: DecoderClass) -> bool:
    """Where a linear decoder does at other steps, one that shows nothing most likely has one state."""
    return not _is_promising(fits[h], decoders) and any(
        fit.complete and fit.decoder.is_linear for fit in fits
    )


def _is_promising(fit: Fit, decoders: DecoderClass) -> bool:
    return fit.predictive or fit.in_doubt or decoders.kind != "auto"
