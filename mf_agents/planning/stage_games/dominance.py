"""Taking illegal and dominated actions out of stage games, so that their payoffs set no scale.

An equilibrium of what is left is one of the whole game, under every concept. To keep a batch in one
array, an action that is taken out becomes a copy of one that stays, its *substitute*. Any probability
that the copy gets goes to the substitute afterwards. `payoffs` is (n, J, M), and `substitutes` (n, ΣA)
has the players' actions side by side.
"""

import numpy as np
from numpy.typing import NDArray

from mf_envs.checks import Floats, Ints
from mf_envs.compiling import compiled

# A weakly dominated action can be part of the best equilibrium, so it stays unless it can lose this many
# times the range of the action that dominates it.
PENALTY_RATIO = 16


@compiled
def themselves(n: int, counts: Ints) -> Ints:
    """The substitutes while no action has been taken out."""
    substitutes = np.empty((n, counts.sum()), dtype=np.int64)
    for game in range(n):
        start = 0
        for count in counts:
            for action in range(count):
                substitutes[game, start + action] = action
            start += count
    return substitutes


@compiled
def _dominates(table: Floats, player: int, count: int, stride: int, better: int, worse: int) -> bool:
    least, most, low, high = np.inf, 0.0, np.inf, -np.inf
    for before in range(0, len(table), count * stride):
        for first in range(before, before + stride):
            payoff = table[first + better * stride, player]
            lead = payoff - table[first + worse * stride, player]
            if lead < 0:
                return False
            least, most, low, high = min(least, lead), max(most, lead), min(low, payoff), max(high, payoff)
    return least > 0 or most > PENALTY_RATIO * (high - low)


@compiled
def _substitute(table: Floats, own: Ints, stride: int, leaving: int, staying: int) -> None:
    """Make the action `leaving`, and its copies so far, copies of `staying`."""
    for action in range(len(own)):
        if own[action] == leaving:
            own[action] = staying
            for before in range(0, len(table), len(own) * stride):
                for first in range(before, before + stride):
                    for player in range(table.shape[1]):
                        table[first + action * stride, player] = table[first + staying * stride, player]


@compiled
def take_out_illegal(payoffs: Floats, counts: Ints, legal: NDArray[np.bool_], substitutes: Ints) -> None:
    """`legal` (n, ΣA) leaves every player an action. No illegal action's payoff is kept."""
    for game in range(len(payoffs)):
        start, stride = 0, payoffs.shape[1]
        for count in counts:
            stride //= count
            own, staying = substitutes[game, start : start + count], 0
            while not legal[game, start + staying]:
                staying += 1
            for action in range(count):
                if not legal[game, start + action]:
                    _substitute(payoffs[game], own, stride, action, staying)
            start += count


@compiled
def take_out_dominated(payoffs: Floats, counts: Ints, substitutes: Ints) -> None:
    """Iterated elimination of the actions that another pure action dominates."""
    for game in range(len(payoffs)):
        table, changed = payoffs[game], True
        while changed:
            changed, start, stride = False, 0, len(table)
            for player in range(len(counts)):
                count = counts[player]
                stride //= count
                own = substitutes[game, start : start + count]
                for worse in range(count):
                    for better in range(count):
                        both_in = own[worse] == worse and own[better] == better and better != worse
                        if both_in and _dominates(table, player, count, stride, better, worse):
                            _substitute(table, own, stride, worse, better)
                            changed = True
                start += count


@compiled
def move_to_substitutes(joint: Floats, counts: Ints, substitutes: Ints) -> None:
    """In the distributions `joint` (n, J), move each copy's probability to its substitute."""
    for game in range(len(joint)):
        start, stride = 0, joint.shape[1]
        for count in counts:
            stride //= count
            for action in range(count):
                staying = substitutes[game, start + action]
                if staying != action:
                    for before in range(0, joint.shape[1], count * stride):
                        for first in range(before, before + stride):
                            joint[game, first + staying * stride] += joint[game, first + action * stride]
                            joint[game, first + action * stride] = 0
            start += count
