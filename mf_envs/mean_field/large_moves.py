"""The forms in which a large game's fixed, sparse transitions are quickest to pass over.

Many transitions are a certain move and then noise, so that all the ways into one *afterstate* have the same
row (Sutton and Barto, 2018, section 6.8). A pass then takes each afterstate's row once.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mf_envs.checks import Floats, Ints
from mf_envs.compiling import Unroll, unroll
from mf_envs.mean_field import kernels
from mf_envs.mean_field.rows import EpisodeRows, Rows
from mf_envs.multicore import SMALLEST_THREADED_LOOP

# With fewer probabilities than this over all nodes, a pass is over before afterstates are found.
FEWEST_ENTRIES = 2**19
# Afterstates are used if they leave at most this share of the probabilities to be read.
MOST_KEPT = 0.6


@dataclass(frozen=True, eq=False)
class LargeMoves:
    """The transitions as `choices` that lead to afterstates, and the `noise` that leads on from these.

    Where rows seldom repeat, there is no noise, and the choices are the transitions themselves.
    """

    choices: EpisodeRows
    noise: kernels.Noise
    transposed_choices: EpisodeRows
    transposed_noise: kernels.Noise

    @classmethod
    def of(cls, rows: EpisodeRows, n_states: int) -> "LargeMoves | None":
        """None where `rows` are as quick as they are."""
        if not rows.successors.size:
            return None
        is_long = len(rows.matrices) * rows.probabilities.shape[1] >= FEWEST_ENTRIES
        if is_long and len(rows.probabilities) == 1 and (found := _afterstates(rows.at(0), n_states)):
            moves, noise = found
            choices = EpisodeRows.stack([moves])._replace(matrices=rows.matrices)
            transposed = choices.transposed(len(noise.starts) - 1), _unrolled(noise.transposed(n_states))
            return cls(choices, _unrolled(noise), *transposed)
        is_wide = rows.starts.shape[1] > SMALLEST_THREADED_LOOP
        return cls(rows, None, rows.transposed(n_states), None) if is_wide else None

    def forward(self, parents: Ints, policy: Floats, flow: Floats) -> None:
        gather = kernels.gather.for_size(policy[0].size)
        gather(*self.transposed_choices, self._transposed_width, self.transposed_noise, parents, policy, flow)

    @cached_property
    def _transposed_width(self) -> Unroll:
        return unroll(self.transposed_choices.common_width(), FEWEST_ENTRIES)


def _unrolled(rows: Rows) -> kernels.Noise:
    return *rows, unroll(EpisodeRows.stack([rows]).common_width(), FEWEST_ENTRIES)


def _afterstates(rows: Rows, n_states: int) -> tuple[Rows, Rows] | None:
    """The move from each row to its afterstate, and the afterstates' rows. None if that saves too little."""
    keys = rows.expect(np.random.default_rng(0).random(n_states))
    _, examples, groups = np.unique(keys, return_index=True, return_inverse=True)
    # In the order of their first rows, neighbours stay close in memory.
    afterstates, examples = np.argsort(np.argsort(examples))[groups], np.sort(examples)
    noise = _selected(rows, examples)
    if len(keys) + len(noise.probabilities) > MOST_KEPT * len(rows.probabilities):
        return None
    # Rows that differ by less than rounding have one key.
    rebuilt = _selected(noise, afterstates)
    if not all(np.array_equal(rebuilt[part], rows[part]) for part in (0, 1, 2)):
        return None
    return Rows(np.arange(len(keys) + 1), afterstates.astype(np.int32), np.ones(len(keys))), noise


def _selected(rows: Rows, numbers: Ints) -> Rows:
    lengths = np.diff(rows.starts)[numbers]
    starts = np.append(0, lengths.cumsum())
    entries = np.arange(starts[-1]) + np.repeat(rows.starts[numbers] - starts[:-1], lengths)
    return Rows(starts, rows.successors[entries], rows.probabilities[entries])
