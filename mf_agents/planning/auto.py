"""The default planner."""

import numpy as np

from mf_agents.planning import kernels
from mf_agents.planning.driver import Point, Search, Steps


def auto(search: Search, point: Point) -> Steps[None]:
    yield point.best_response()
    q = point.own_q()
    step = 1 / max(np.ptp(q, axis=-1).max(), 1e-300)
    for _ in range(5000):
        middle = yield kernels.project(point.policy + step * q)
        middle_q = middle.own_q()
        change = middle_q - q
        change -= change.mean(axis=-1, keepdims=True)
        if step * np.linalg.norm(change) > 0.9 * np.linalg.norm(middle.policy - point.policy):
            step /= 2
            continue
        point = yield kernels.project(point.policy + step * middle_q)
        q = point.own_q()
        step *= 1.1
