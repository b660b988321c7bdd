"""`gerl` and `nash-vi` on soccer, as shares of the uniform policy's gap. The defaults were tuned elsewhere.

python -m benchmarks.gerl_soccer [small] [littman] [images] [photographs]
"""

import time
from collections.abc import Sequence

import numpy as np
import pettingzoo

import mf_agents
import mf_envs
from benchmarks.harness import run_parts, show
from mf_envs.markov_games.catalogue.soccer import SoccerImages


def table(title: str, agents: Sequence[str], budgets: Sequence[int], seeds: int, **options: object) -> None:
    env = pettingzoo.make("parallel", "mf/Soccer-v0", **options)
    game, rows = env.unwrapped.model, []
    uniform = mf_envs.exploitability(game, mf_envs.UniformPolicy(game.action_counts), samples=20)
    for name in agents:
        shares, seconds = np.zeros((2, seeds, len(budgets)))
        for seed in range(seeds):
            agent = mf_agents.make(name, env, seed=seed)
            for k, budget in enumerate(budgets):
                started = time.process_time()
                policy = agent.learn(budget - agent.episodes).policy
                seconds[seed, k:] += time.process_time() - started
                shares[seed, k] = mf_envs.exploitability(game, policy, samples=20) / uniform
        for k, budget in enumerate(budgets):
            rows.append((name, f"{budget:,}", shares[:, k].mean(), shares[:, k].max(), seconds[:, k].mean()))
    show(f"{title}, {seeds} seeds", ("agent", "episodes", "share", "worst", "s"), rows)


def small() -> None:
    table("3×3, coordinates", ["gerl", "nash-vi"], [300, 1000, 5000, 20_000], 5, rows=3, columns=3, horizon=6)


def littman() -> None:
    table("4×5, coordinates", ["gerl"], [100_000], 5)


def images() -> None:
    options = {"rows": 3, "columns": 3, "horizon": 6, "emission": "image", "noise": 0.2}
    table("3×3, noisy images", ["gerl"], [20_000], 5, **options)


def photograph(h: int, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The 3×3 pitch, shifted by up to a pixel along each axis, in changing light and with noise."""
    images = SoccerImages(3, 3, 3, noise=0)(h, states, rng)
    for axis in (2, 3):
        shifted = rng.random(len(states)) < 0.5
        images[shifted] = np.roll(images[shifted], 1, axis)
    return images * rng.uniform(0.5, 1.5, (len(states), 1, 1, 1)) + 0.2 * rng.normal(size=images.shape)


def photographs() -> None:
    table("3×3, shifted images", ["gerl"], [20_000], 5, rows=3, columns=3, horizon=6, emission=photograph)


if __name__ == "__main__":
    run_parts(small, littman, images, photographs)
