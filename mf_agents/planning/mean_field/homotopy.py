"""The central path from the uniform policy to an equilibrium, for games in which descent cycles.

Each action has a probability π and a slack σ with πσ = (1 - t)² / A, and within a state tQ + σ is
the same for all actions. At t = 0 only the uniform policy solves this; at t = 1 the slack is the
action's disadvantage, which is the condition for an equilibrium. One number x = π - σ carries
both. The path may turn back in t, so it is followed by arc length.
"""

from collections.abc import Callable

import numpy as np

from mf_agents.planning.mean_field.driver import Steps
from mf_envs.checks import Floats

# A Jacobian costs one pass for each entry of the policy, and a dense solve.
MAX_ENTRIES = 1500
CORRECTIONS = 8
END = 1e-7


def follow_central_path(shape: tuple[int, int, int], scale: float) -> Steps[None]:
    """Yield policies along the path; `scale` brings Q-values to about the size of probabilities."""
    n_actions = shape[2]

    def residual(position: Floats) -> Steps[Floats]:
        x, t = position[:-1].reshape(shape), position[-1]
        barrier = (1 - t) ** 2 / n_actions
        # The smaller of π and σ comes from their product, since a difference would cancel.
        larger = (np.abs(x) + np.sqrt(x * x + 4 * barrier)) / 2
        smaller = barrier / larger
        weights, slack = np.where(x > 0, larger, smaller), np.where(x > 0, smaller, larger)
        totals = weights.sum(axis=-1, keepdims=True)
        point = yield weights / totals
        levels = t * scale * point.q + slack
        return (levels - levels.mean(axis=-1, keepdims=True) + 1 - totals).ravel()

    position = np.append(np.full(np.prod(shape), 1 / n_actions - 1), 0.0)
    value = yield from residual(position)
    tangent = np.zeros(len(position))
    tangent[-1] = 1
    length = 0.3
    while 1 - position[-1] > END:
        remaining = 1 - position[-1]
        jacobian = np.empty((len(position), len(position)))
        nudge = 1e-6 * min(remaining, 1) ** 0.5
        for column in range(len(position)):
            nudged = position.copy()
            nudged[column] -= nudge
            jacobian[:-1, column] = (value - (yield from residual(nudged))) / nudge
        jacobian[-1] = tangent
        try:
            inverse = np.linalg.inv(jacobian).astype(np.float64, copy=False)
        except np.linalg.LinAlgError:
            return
        # The last column spans the null space; projecting it out makes corrections cross the path.
        tangent = inverse[:, -1] / np.linalg.norm(inverse[:, -1])
        inverse = inverse[:, :-1] - np.outer(tangent, tangent @ inverse[:, :-1])
        length = min(2 * length, 0.8 * remaining / max(tangent[-1], 1e-9))
        while (
            landing := (yield from _correct(residual, position + length * tangent, inverse, length))
        ) is None:
            length /= 2
            if length < 1e-6 * remaining:
                return
        position, value = landing


def _correct(
    residual: Callable[[Floats], Steps[Floats]], position: Floats, inverse: Floats, length: float
) -> Steps[tuple[Floats, Floats] | None]:
    """Broyden's method back to the path. None if it strays, which could lead to another branch."""
    allowed = 0.4 * length
    move: Floats | None = None
    for _ in range(CORRECTIONS):
        if position[-1] >= 1:
            return None
        value = yield from residual(position)
        correction = -inverse @ value
        if move is not None:
            inverse = inverse + np.outer(correction, move @ inverse) / (move @ (move - correction))
            correction = -inverse @ value
        size = np.linalg.norm(correction)
        if size < 1e-3 * min(length, 1 - position[-1]):
            return position, value
        if not size < allowed:
            return None
        position, move, allowed = position + correction, correction, 0.8 * size
    return None
