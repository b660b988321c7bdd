"""What the samplers that call an env's `reset` and `step` share."""

import copy
from collections.abc import Callable, Iterable
from itertools import accumulate

import numpy as np

from mf_agents.core.replies import Reply
from mf_agents.core.wrappers import Env
from mf_envs import checks
from mf_envs.checks import Floats
from mf_envs.fingerprints import fingerprint

# The identity of an env that does not repeat an episode when it is given the same seed.
UNREPEATABLE = "unrepeatable"


def stand_in(env: Env) -> Env:
    """A copy for episodes that no learner sees, or the env itself if it holds something like a window."""
    try:
        return copy.deepcopy(env)
    except Exception:
        return env


def identifying_episodes(horizon: int) -> int:
    """How many episodes tell one env from another: about 500 steps."""
    return max(8, 500 // horizon)


def identity(play: Callable[[], Reply]) -> str:
    """A digest of seeded episodes. An env that ignores its seed cannot be told from others that way."""
    first, second = fingerprint(play()), fingerprint(play())
    return first if first == second else UNREPEATABLE


def checked_horizon(horizon: int | None) -> int:
    if horizon is None:
        raise ValueError("an env that is not from mf_envs needs horizon=, the most steps in one episode")
    return checks.whole_number("horizon", horizon)


def randomness(seed: int, start: int, stop: int, width: int) -> tuple[list[int], Floats]:
    """For each of the episodes start … stop-1, a seed for `reset` and `width` uniform numbers.

    An episode gets the same however its request is divided.
    """
    rng = np.random.Generator(np.random.PCG64(seed).advance(start * (1 + width)))
    uniforms = rng.random((stop - start, 1 + width))
    return (uniforms[:, 0] * 2**31).astype(np.int64).tolist(), uniforms[:, 1:]


def thresholds(weights: Iterable[float]) -> list[float]:
    """Cumulative probabilities, in which `bisect_right` finds a uniform number's action."""
    sums = list(accumulate(weights))
    return [partial / sums[-1] for partial in sums]


def truncated_early(steps: int, horizon: int) -> ValueError:
    return ValueError(
        f"the env truncated its episode after {steps} steps, but horizon={horizon}. Pass the true length. "
        "An episode that is over before the horizon must be terminated, and not truncated."
    )


def went_on(horizon: int) -> ValueError:
    return ValueError(
        f"the episode went on after horizon={horizon} steps. Pass the true length, or have the env "
        "truncate its episodes there."
    )
