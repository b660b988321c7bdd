"""Real actions, simulators with ordinary spaces, and policies that read the crowd."""

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO, SAC, TD3

import mf_agents
import mf_envs
from mf_envs import MasterPolicy, TabularPolicy

H = 3
QUICK = {"updates": 2, "round_episodes": 4, "hidden": (8,), "batch_size": 16}


class Herd(gym.Env):
    """Agents on a line pay for their distance from 500 beyond the crowd's mean. They move 1,000 at most."""

    def __init__(self, bound=4e3, real=True):
        self.observation_space = spaces.Box(-bound, bound, (1,))
        self.action_space = spaces.Box(-1e3, 1e3, (1,)) if real else spaces.Discrete(3, start=-1)
        self.unit = 1 if real else 1e3

    def set_population(self, policy):
        x, self.means = self.np_random.uniform(-1e3, 1e3, (20, 1)), []
        for h in range(H):
            self.means.append(x.mean())
            x = x + self.unit * policy.act(h, x, self.np_random).reshape(x.shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.h, self.x = 0, self.np_random.uniform(-1e3, 1e3, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.h, self.x = self.h + 1, (self.x + self.unit * action).astype(np.float32)
        return self.x, -abs(self.x[0] - 500 - self.means[self.h - 1] / 10), self.h == H, False, {}


class Board(gym.Env):
    """A factored state, numbered from 1. An action raises one factor, and the last of them pays."""

    def __init__(self, sizes):
        self.observation_space = spaces.MultiDiscrete(sizes, start=np.ones(len(sizes), int))
        self.action_space = spaces.Discrete(len(sizes))

    def set_population(self, policy):
        self.policy = policy

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.h, self.state = 0, self.np_random.integers(1, 3, self.action_space.n)
        return self.state.copy(), {}

    def step(self, action):
        self.h += 1
        self.state[action] += 1
        return self.state.copy(), float(action == self.action_space.n - 1), self.h == H, False, {}


def play(agent, env, seed=0):
    """The return of one episode by `predict`, whose actions must be in their space."""
    (observation, info), state, total, over, first = env.reset(seed=seed), None, 0, False, True
    while not over:
        action, state = agent.predict(observation, state, first, action_masks=info.get("action_mask"))
        assert env.action_space.contains(action)
        observation, reward, over, _, info = env.step(action)
        total, first = total + reward, False
    return total


def steering(**options):
    def reward(h, x, a, mu):
        return -((a[:, 0] - 0.3) ** 2)

    def drift(h, x, a, mu):
        return x + a / 10

    return mf_envs.GaussianModel(
        H, np.full(8, 1 / 8), 3, drift, reward, 0.1, bins=8, actions=(-1, 1), **options
    )


def weather(horizon):
    """Two roads, each of which costs its load. The shock names the one that pays a bonus for choosing it."""

    def reward(h, mu, z):
        return np.eye(2)[z] - mu[:, None] / 10

    shocks = mf_envs.Shocks([0.5, 0.5], [[0.7, 0.3], [0.3, 0.7]])
    return mf_envs.MeanFieldModel(
        horizon, [0.9, 0.1], 2, np.tile(np.eye(2), (2, 1, 1)), reward, shocks=shocks
    )


def of(model, **options):
    return gym.make("mf/MeanField-v0", model=model, **options)


def any_start(rng):
    return rng.dirichlet([1, 1])


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("sac-fp", of(steering()), QUICK),
        ("ppo-fp", Herd(np.inf), QUICK),
        ("dqn-md", Herd(real=False), QUICK),
        ("q-md", Herd(), {}),
        ("q-md", Board([6, 6]), {}),
        ("dqn-md", of(weather(H), observe_population=True), QUICK | {"starts": any_start}),
    ],
)
def test_the_contract_holds_and_predict_speaks_the_envs_own_spaces(name, env, settings):
    mf_agents.check_agent(name, env, episodes=17, horizon=H, **settings)
    agent = mf_agents.make(name, env, horizon=H, **settings)
    env.unwrapped.set_population(agent.learn(17).policy)
    play(agent, env)


@pytest.mark.parametrize("name", ["sac-fp", "ppo-fp"])
def test_real_actions_beat_every_level_of_the_grid(name):
    # The best action is 0.3, and the best of the levels -1, 0 and 1 loses 0.09 a step.
    model = steering()
    policy = mf_agents.make(name, of(model), updates=40, batch_size=128, round_episodes=60).learn(400).policy
    assert mf_envs.value(model, policy) > -0.06 * H


@pytest.mark.parametrize(("name", "bound"), [("ppo-fp", np.inf), ("q-md", 4e3)])
def test_a_simulator_in_odd_units_is_learned(name, bound):
    env = Herd(bound)
    agent = mf_agents.make(name, env, horizon=H, round_episodes=40)
    env.set_population(agent.learn(1200).policy)
    # Uniform play loses about 2,400, and standing still 1,900.
    assert np.mean([play(agent, env, seed) for seed in range(30)]) > -1500


def test_a_table_numbers_cells_and_levels_in_c_order():
    env = Herd()
    env.state_bins, env.action_levels = 4, 3
    table = np.tile(np.eye(3)[[2, 2, 0, 1]], (H, 1, 1))
    request = mf_agents.make("q-md", env, horizon=H).ask()
    policy = mf_agents.spec_of(env, H).readable(TabularPolicy(table))
    actions = policy.act(0, [[-5e3], [-1.0], [1.0], [2001.0]], np.random.default_rng(0))
    np.testing.assert_array_equal(actions, [[1e3], [1e3], [-1e3], [0]])
    reply = mf_agents.answer(env, request)
    np.testing.assert_allclose(np.diff(reply.states[..., 0]), 1e3 * (reply.actions - 1), atol=1e-3)
    board = Board([5, 6, 7])
    reply = mf_agents.answer(board, mf_agents.make("q-md", board, horizon=H).ask())
    np.testing.assert_array_equal(np.diff(reply.states), np.array([42, 7, 1])[reply.actions])


def test_too_many_factors_for_a_table_are_learned_by_a_network():
    env = Board([9] * 5)
    with pytest.raises(ValueError, match="more than 8,192 states"):
        mf_agents.make("omle", env, horizon=H)
    agent = mf_agents.make("dqn-md", env, horizon=H, updates=8)
    agent.learn(300)
    assert np.mean([play(agent, env, seed) for seed in range(10)]) > 2.5


@pytest.mark.parametrize(
    ("name", "env", "settings", "cause"),
    [
        ("q-md", Herd(np.inf), {"horizon": H}, "Box of states is unbounded. Use sac-fp"),
        ("sac-fp", Herd(real=False), {"horizon": H}, "SAC needs one agent with a Box"),
        ("dqn-md", Herd(), {"horizon": H, "starts": any_start}, "one of our mean-field envs"),
        ("q-md", of(weather(40)), {}, "too large to list. Use dqn-md or ppo-fp"),
        ("omle", of(weather(40)), {}, "too large to list. Use dqn-md or ppo-fp"),
        ("dqn-md", of(weather(40)), {"reads_crowd": False}, "must read the crowd"),
        ("dqn-md", of(weather(H)), {"starts": [[0.5, 0.6]]}, "starts"),
        ("dqn-md", of(weather(H)), {"starts": lambda rng: [1.0]}, "a start must have shape"),
    ],
)
def test_what_cannot_be_learned_is_refused_with_the_remedy(name, env, settings, cause):
    with pytest.raises(ValueError, match=cause):
        mf_agents.make(name, env, **settings).learn(8)


@pytest.mark.parametrize("name", ["dqn-md", "ppo-fp"])
def test_a_tree_too_large_to_list_is_learned(name, tmp_path):
    env = of(weather(25), observe_population=True)
    agent = mf_agents.make(name, env, updates=8)
    agent.learn(500).policy.save(tmp_path / "policy")
    policy = mf_envs.load_policy(tmp_path / "policy")
    assert np.mean([policy.rule(h, [0.4, 0.6], z)[:, z] for h in range(25) for z in (0, 1)]) > 0.85
    assert play(agent, env) > 17
    with pytest.raises(ValueError, match="observe_population=True"):
        agent.predict(of(weather(25)).reset()[0])


@pytest.mark.parametrize("n_agents", [None, 5])
def test_a_request_plays_master_policies_in_each_crowd(n_agents):
    model = weather(25)
    env = (
        of(model)
        if n_agents is None
        else pettingzoo.make("parallel", "mf/MeanField-v0", model=model, n_agents=5)
    )
    emptier = MasterPolicy(lambda h, mu, z: np.eye(2)[[mu.argmin()] * 2])
    by_shock = MasterPolicy(lambda h, mu, z: np.eye(2)[[z] * 2])
    starts = None if n_agents else np.array([[0.2, 0.8], [0.7, 0.3]])
    request = mf_agents.ProbeRequest(
        population=emptier, policy=by_shock, episodes=10, per_crowd=5, initial=starts
    )
    reply = mf_agents.answer(env, request)
    probes = np.ones(10, bool) if n_agents is None else reply.probes
    np.testing.assert_array_equal(reply.actions[probes], model.timeline.shocks[reply.nodes][probes])
    np.testing.assert_array_equal(reply.actions[~probes], reply.densities[~probes, :-1].argmin(axis=2))
    if n_agents is None:
        np.testing.assert_allclose(reply.densities[::5, :3, 0], [[0.2, 1, 0], [0.7, 0, 1]])


def test_n_agents_play_real_actions():
    env = pettingzoo.make("parallel", "mf/MeanField-v0", model=steering(), n_agents=4)
    agent = mf_agents.make("sac-fp", env, **QUICK)
    agent.learn(16)
    actions = agent.predict(env.reset(seed=0)[0])[0]
    assert all(env.action_space(name).contains(action) for name, action in actions.items())


@pytest.mark.parametrize("algorithm", [SAC, TD3, PPO])
def test_an_sb3_model_on_a_box_is_scored_as_it_plays(algorithm):
    model = steering()
    copies = mf_agents.to_sb3(gym.make_vec("mf/MeanField-v0", num_envs=4, model=model))
    small = (
        {"n_steps": 4, "batch_size": 16, "n_epochs": 1}
        if algorithm is PPO
        else {"learning_starts": 8, "buffer_size": 99}
    )
    trained = algorithm("MlpPolicy", copies, policy_kwargs={"net_arch": [8]}, seed=0, **small).learn(16)
    batch = gym.make_vec("mf/MeanField-v0", num_envs=4000, model=model)
    for deterministic in (True, False):
        seen, total = batch.reset(seed=0)[0], 0
        for _ in range(H):
            seen, rewards, *_ = batch.step(trained.predict(seen, deterministic=deterministic)[0])
            total += rewards.mean()
        policy = mf_agents.from_sb3(trained, copies, deterministic)
        assert mf_envs.value(model, policy) == pytest.approx(total, rel=0.03)


@pytest.mark.parametrize("horizon", [4, 25])
def test_an_sb3_model_that_sees_the_crowd_is_a_master_policy(horizon):
    env = of(weather(horizon), observe_population=True)
    trained = PPO("MultiInputPolicy", env, seed=0, policy_kwargs={"ortho_init": False})
    policy = mf_agents.from_sb3(trained, env)
    env.unwrapped.set_population(policy)
    seen, _ = env.reset(seed=1)
    for h in range(4):
        expected = trained.policy.get_distribution(trained.policy.obs_to_tensor(seen)[0]).distribution.probs
        _, state, shock, *_ = seen["agent"]
        np.testing.assert_allclose(
            policy.rule(h, seen["population"], shock)[state], expected.detach()[0], atol=1e-5
        )
        seen = env.step(0)[0]


def test_a_simulator_with_no_table_has_a_trained_exploiter():
    gain = mf_agents.trained_exploitability(Herd(np.inf), None, 400, horizon=H, algorithm="ppo", updates=4)
    assert gain > 3 * gain.standard_error > 0


def test_sac_follows_a_shock():
    model = mf_envs.GaussianModel(
        2,
        np.full(8, 1 / 8),
        9,
        lambda h, x, a, mu, z: x,
        lambda h, x, a, mu, z: -((a[:, 0] - z + 0.5) ** 2),
        *(0.1, 0, 1, 8),
        actions=(-1, 1),
        shocks=mf_envs.Shocks([0.5, 0.5], [[0.7, 0.3], [0.3, 0.7]]),
    )
    env = gym.make("mf/MeanField-v0", model=model)
    agent = mf_agents.make("sac-fp", env, batch_size=128, round_episodes=50, updates=100)
    policy = agent.learn(300).policy
    assert [policy(1, [[0.5]], z).item() for z in (0, 1)] == pytest.approx([-0.5, 0.5], abs=0.15)
    assert mf_envs.exploitability(model, policy) < 0.05 * mf_envs.exploitability(model, None)
    assert agent.predict(env.reset(seed=0)[0])[0] in env.action_space
    with pytest.raises(ValueError, match="the shock must be given"):
        policy(1, [[0.5]])
