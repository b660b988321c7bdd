"""`dqn-md` beside OpenSpiel's Munchausen deep mirror descent on four rooms.

    python -m benchmarks.munchausen [ITERATIONS]

OpenSpiel runs with the settings of its own example, which has 100 iterations of 1,000 episodes. It needs
dm-haiku, optax and rlax. Scoring is off the clock on both sides.
"""

import sys
import time
from collections.abc import Iterator

import gymnasium as gym

import mf_agents
import mf_envs
from benchmarks.harness import show

EPISODES_PER_ITERATION = 1000
CHECK_EVERY = 100  # episodes between our scores
SEEDS = 3
EXAMPLE = {
    "alpha": 0.99,
    "tau": 10,
    "batch_size": 128,
    "learn_every": 64,
    "discount_factor": 1.0,
    "epsilon_start": 0.1,
    "epsilon_end": 0.1,
    "hidden_layers_sizes": [128, 128],
    "learning_rate": 0.01,
    "loss": "mse",
    "optimizer": "adam",
    "min_buffer_size_to_learn": 1000,
    "replay_buffer_capacity": 40_000,
    "reset_replay_buffer_on_update": False,
    "update_target_network_every": 200,
    "seed": 42,
}


def open_spiel(iterations: int) -> Iterator[tuple[int, float, float]]:
    """The episodes, the CPU seconds and the gap after each iteration."""
    from open_spiel.python import policy, rl_environment
    from open_spiel.python.mfg.algorithms import distribution, nash_conv
    from open_spiel.python.mfg.algorithms import munchausen_deep_mirror_descent as munchausen
    from open_spiel.python.mfg.games import factory

    game = factory.create_game_with_setting("mfg_crowd_modelling_2d", "crowd_modelling_2d_four_rooms")
    env = rl_environment.Environment(
        game,
        mfg_distribution=distribution.DistributionPolicy(game, policy.UniformRandomPolicy(game)),
        mfg_population=0,
        observation_type=rl_environment.ObservationType.OBSERVATION,
    )
    sizes = env.observation_spec()["info_state"][0], env.action_spec()["num_actions"]
    agent = munchausen.MunchausenDQN(0, *sizes, **EXAMPLE)
    descent = munchausen.DeepOnlineMirrorDescent(
        game, [env], [agent], eval_every=10**9, num_episodes_per_iteration=EPISODES_PER_ITERATION
    )
    seconds = 0.0
    for iteration in range(1, iterations + 1):
        started = time.process_time()
        descent.iteration()
        seconds += time.process_time() - started
        yield (
            iteration * EPISODES_PER_ITERATION,
            seconds,
            nash_conv.NashConv(game, descent.policy).nash_conv(),
        )


def ours(gap: float, most_episodes: int, seed: int) -> tuple[int, float, float]:
    """The same three figures, when `dqn-md` with its defaults first reaches a gap."""
    env = gym.make("mf/CrowdModelling2D-v0", preset="four_rooms")
    agent, seconds = mf_agents.make("dqn-md", env, seed), 0.0
    while True:
        started = time.process_time()
        result = agent.learn(CHECK_EVERY)
        seconds += time.process_time() - started
        reached = mf_envs.exploitability(env.unwrapped.model, result.policy)
        if reached <= gap or result.episodes >= most_episodes:
            return result.episodes, seconds, reached


def main(iterations: int) -> None:
    curve = list(open_spiel(iterations))
    show("OpenSpiel", ("episodes", "seconds", "gap"), curve)
    episodes, seconds, gap = min(curve, key=lambda row: row[-1])
    runs = [ours(gap, curve[-1][0], seed) for seed in range(SEEDS)]
    show(
        f"dqn-md, to OpenSpiel's best gap (targets: at most {episodes:,} episodes, and 5 times faster)",
        ("episodes", "seconds", "gap", "times faster"),
        ((*run, seconds / run[1]) for run in runs),
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
