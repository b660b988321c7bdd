import gymnasium as gym
import numpy as np
import pettingzoo
import pytest

import mf_agents
import mf_envs
from benchmarks.user_games import Charging, Fishing
from mf_agents import estimate_exploitability


class Bandit(gym.Env):
    """Noisy arms, pulled `horizon` times, in a crowd that has no effect. Arm 0 may end the episode."""

    def __init__(self, means, horizon=1, quits=False):
        self.means, self.horizon, self.quits = means, horizon, quits
        self.observation_space, self.action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(len(means))

    def set_population(self, policy):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.h = 0
        return 0, {}

    def step(self, action):
        self.h += 1
        over = self.h == self.horizon or (self.quits and action == 0)
        return 0, self.means[action] + self.np_random.standard_normal(), over, False, {}


def holds(interval, gap):
    return interval.low <= gap <= interval.high


def test_it_covers_the_exact_gap_from_random_policies_to_the_equilibrium():
    env = gym.make("mf/Garnet-v0", size=4, horizon=4, instance=3)
    model, rng = env.unwrapped.model, np.random.default_rng(0)
    equilibrium = mf_agents.solve(model).policy.table
    covered, widths = 0, []
    for seed, share in enumerate([0, 0.02, 0.2, 1] * 10):
        policy = (1 - share) * equilibrium + share * rng.dirichlet(np.ones(3), (4, 4))
        interval = estimate_exploitability(env, policy, episodes=10_000, seed=seed)
        covered += holds(interval, mf_envs.exploitability(model, policy))
        widths.append(interval.high - interval.low)
    assert covered >= 36
    assert np.mean(widths) < 0.2 * mf_envs.exploitability(model, None)


def test_rounding_does_not_lose_the_gap_of_a_game_with_no_chance():
    env = gym.make("mf/LeftRight-v0")
    for left in np.linspace(0.05, 0.95, 10):
        policy = np.tile([left, 1 - left], (2, 3, 1))
        gap = mf_envs.exploitability(env.unwrapped.model, policy)
        assert holds(estimate_exploitability(env, policy, 300), gap)


def test_the_best_of_many_equal_arms_is_not_taken_for_a_gain():
    lows = [
        estimate_exploitability(Bandit(np.zeros(20)), None, 600, horizon=1, seed=s).low for s in range(20)
    ]
    assert np.count_nonzero(lows) <= 2


def test_an_arm_that_is_barely_better_is_not_missed():
    policy = [[[1.0, 0.0]]]
    intervals = [
        estimate_exploitability(Bandit([0, 0.05]), policy, 400, horizon=1, seed=s) for s in range(30)
    ]
    assert sum(holds(interval, 0.05) for interval in intervals) >= 27


def test_an_episode_that_ends_early_is_worth_nothing_after():
    # Playing on three times earns 3. The uniform policy earns 1/2 + 1/4 + 1/8.
    interval = estimate_exploitability(Bandit([0, 1], 3, quits=True), None, 4000, horizon=3)
    assert holds(interval, 3 - 7 / 8)
    assert interval.high - interval.low < 0.5


@pytest.mark.parametrize("simulator", [Charging(horizon=4, capacity=5), Fishing(side=2, horizon=4)])
def test_masks_terminal_rewards_and_penalties_of_a_plain_simulator(simulator):
    model = simulator.exact_model()
    allowed = simulator.legal & (simulator.payoffs(0, simulator.legal / simulator.legal.sum()) > -1e5)
    policy = np.tile(allowed / allowed.sum(axis=1, keepdims=True), (4, 1, 1))
    gap = mf_envs.exploitability(model, policy)
    interval = estimate_exploitability(simulator, mf_envs.TabularPolicy(policy), 4000, horizon=4)
    assert 0.7 * gap < interval.low <= gap <= interval.high < 1.3 * gap


def test_common_noise_and_discounting():
    rng = np.random.default_rng(1)
    rewards, moves = rng.random((2, 3, 2)), rng.dirichlet(np.ones(3), (2, 3, 2))
    model = mf_envs.MeanFieldModel(
        3,
        [0.5, 0.5, 0],
        2,
        lambda h, mu, z: moves[z],
        lambda h, mu, z: rewards[z] - mu[:, None],
        terminal_reward=[0, 1, 2],
        discount=0.6,
        shocks=mf_envs.Shocks([0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]]),
    )
    gap = mf_envs.exploitability(model, None)
    interval = estimate_exploitability(
        gym.make("mf/MeanField-v0", model=model), np.full((3, 3, 2), 0.5), 40_000
    )
    assert 0.85 * gap < interval.low <= gap <= interval.high < 1.15 * gap


def test_a_game_of_many_agents_counts_as_that_many_episodes():
    interval = estimate_exploitability(
        pettingzoo.make("parallel", "mf/LeftRight-v0", n_agents=50), None, 20_020
    )
    assert interval.episodes == 20_000
    # Left costs 1/2 and right 1, up to a term in 1/N.
    assert interval.low < 0.26 and 0.24 < interval.high < 0.35


def test_the_seed_fixes_the_interval_and_confidence_widens_it():
    env = gym.make("mf/SIS-v0", horizon=5)
    first, again = (estimate_exploitability(env, None, 2000, seed=4) for _ in range(2))
    surer = estimate_exploitability(env, None, 2000, seed=4, confidence=0.999)
    assert first == again
    assert surer.low < first.low < first.high < surer.high


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("SIS", {"episodes": 5}, "episodes must be an integer of at least 100"),
        ("SIS", {"confidence": 1}, "confidence must lie"),
        ("SIS", {"policy": np.ones((2, 2))}, "a policy must have shape"),
        ("TwoBars", {}, "needs a horizon"),
        ("BlockGame", {}, "Markov game"),
    ],
)
def test_bad_input_is_refused_with_its_cause(name, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        estimate_exploitability(gym.make(f"mf/{name}-v0"), **{"policy": None} | arguments)
