import dataclasses

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest

import mf_agents
import mf_envs
from benchmarks.noisy_games import TUNED, stairs
from benchmarks.user_games import Charging, Commute, Fishing
from mf_agents.planning.mean_field.scale import scale_of

GO_TO = np.tile(np.eye(3), (3, 1, 1))


def env_of(model, **options):
    return gym.make("mf/MeanField-v0", model=model, **options)


def learn(model, episodes, **settings):
    return mf_agents.make("omle", env_of(model), **{"given": "sizes"} | settings).learn(episodes)


def share(model, policy):
    """The gap, over that of the uniform policy without penalised actions."""
    return mf_envs.exploitability(model, policy) / scale_of(model).gap


def random_game(scale=1.0, offset=0.0, penalty=0.0):
    rng = np.random.default_rng(2)
    rewards, moves = rng.random((4, 3)), rng.dirichlet(np.full(4, 0.5), (4, 3))
    rewards[:2, 0] -= penalty
    return mf_envs.MeanFieldModel(
        5, [0.7, 0.3, 0, 0], 3, moves, lambda h, mu: offset + scale * (rewards - 3 * mu[:, None] ** 2)
    )


def test_two_roads_reach_the_hand_worked_split():
    result = mf_agents.make("omle", gym.make("mf/LeftRight-v0"), given="sizes").learn(300)
    assert result.policy.table[0, 0] == pytest.approx([2 / 3, 1 / 3], abs=1e-3)
    assert result.certificate is None


@pytest.mark.parametrize(
    ("simulator", "finding"),
    [
        (Charging(horizon=6, capacity=5), "action"),
        (Commute(sections=6, horizon=8), "transitions: the density"),
        (Fishing(side=3, horizon=5), "the mass in the agent's state"),
    ],
)
def test_plain_simulators_are_learned_from_their_sizes(simulator, finding):
    # About one seed in five misses one of these, so most of five must meet each.
    results = [
        mf_agents.make("omle", simulator, horizon=simulator.horizon, seed=seed).learn(1500)
        for seed in range(5)
    ]
    assert np.median([share(simulator.exact_model(), result.policy) for result in results]) < 0.06
    assert sum(finding in " ".join(result.details["depends_on"]) for result in results) >= 3


@pytest.mark.parametrize("changes", [{}, {"scale": 1e-7}, {"scale": 1e4, "offset": -1e9}, {"penalty": 1e13}])
def test_units_and_penalties_do_not_matter(changes):
    model = random_game(**changes)
    result = learn(model, 1000)
    assert share(model, result.policy) < 0.05
    assert result.details["epsilon"] == pytest.approx(0.01 * scale_of(model).gap, rel=0.5)


def test_an_epidemic_is_learned_though_its_density_is_hidden():
    model = gym.make("mf/SIS-v0", horizon=12).unwrapped.model
    assert share(model, learn(model, 3000).policy) < 0.02


def test_it_goes_on_improving_where_the_class_is_wrong():
    def reward(h, mu):
        # No term of the class has this product, nor a slope that changes with the step.
        costs = (1 + h) * np.exp(2 * mu) * (1 + np.roll(mu, 1) * np.roll(mu, 2) * 5) * [1, 1.3, 1.6]
        return -np.tile(costs[:, None], 3)

    model = mf_envs.MeanFieldModel(4, [1, 0, 0], 3, GO_TO, reward)
    assert share(model, learn(model, 2000).policy) < 1e-3


def test_moves_that_change_with_the_step_are_not_pooled():
    moves = np.array([0.9 * np.roll(GO_TO, h, axis=2) + 0.1 / 3 for h in range(4)])
    model = mf_envs.MeanFieldModel(
        4, [1, 0, 0], 3, moves, lambda h, mu: np.tile([[1], [0], [0.8]] - mu[:, None], 3)
    )
    result = learn(model, 2000)
    assert share(model, result.policy) < 0.03
    assert "transitions: the step or the shock" in result.details["depends_on"]


def test_optimism_opens_a_lock_that_random_play_would_not():
    # One of four actions leads on from each of eight states, so random play wins once in 65,536 episodes.
    keys, moves = np.random.default_rng(0).integers(4, size=8), np.zeros((10, 4, 10))
    moves[..., 9] = 1
    moves[np.arange(8), keys] = np.eye(10)[1:9]
    rewards = np.zeros((10, 4))
    rewards[8], rewards[9] = 1, 0.01
    model = mf_envs.MeanFieldModel(9, np.eye(10)[0], 4, moves, rewards)
    assert mf_envs.value(model, learn(model, 1000).policy) > 0.95


def test_common_noise_in_rewards_and_moves_with_a_terminal_reward():
    def reward(h, mu, z):
        return np.tile((np.roll([1, 0.5, 0], z) - 2 * mu)[:, None], 3)

    model = mf_envs.MeanFieldModel(
        3,
        [1, 0, 0],
        3,
        lambda h, mu, z: 0.8 * np.roll(GO_TO, z, axis=1) + 0.2 / 3,
        reward,
        terminal_reward=lambda mu, z: [0, 0, 1] - mu,
        discount=0.9,
        shocks=mf_envs.Shocks([0.5, 0.5], [[0.9, 0.1], [0.3, 0.7]]),
    )
    result = learn(model, 4000)
    assert result.policy.table.shape == (14, 3, 3)
    assert share(model, result.policy) < 0.05


class Queue(gym.Env):
    """Leave at once for 1, or wait a step for 2 less twice the share who wait. Half should wait."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def set_population(self, policy):
        self.waiting = policy.table[0, 0, 1]

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        if self.state == 1:
            return 1, 2 - 2 * self.waiting, True, False, {}
        self.state = int(action)
        return self.state, 1.0 - action, action == 0, False, {}


def test_episodes_that_end_early():
    policy = mf_agents.make("omle", Queue(), horizon=2).learn(400).policy
    assert policy.table[0, 0, 1] == pytest.approx(0.5, abs=0.005)


def test_a_shown_density_reveals_the_shape_of_congestion():
    model = random_game()
    agent = mf_agents.make("omle", env_of(model, observe_population=True), given="sizes")
    result = agent.learn(300)
    shown = agent.learner.state.batches[0].shown
    assert shown == pytest.approx(mf_envs.flow(model, None), abs=1e-6)
    assert result.details["depends_on"][0] == "reward: the mass in the agent's state"


def test_a_game_of_many_agents():
    env = pettingzoo.make("parallel", "mf/BeachBar-v0", n_agents=200, size=6, horizon=5)
    result = mf_agents.make("omle", env, mean_field=True).learn(6000)
    assert share(env.unwrapped.model, result.policy) < 0.05


@pytest.mark.parametrize("given", ["sizes", "reward"])
def test_the_social_optimum_of_pigous_roads(given):
    # One road costs 1 and the other its load. Everyone takes the second, but half should.
    roads = np.tile(np.eye(2), (2, 1, 1))
    model = mf_envs.MeanFieldModel(2, [1, 0], 2, roads, lambda h, mu: -h * np.tile([[1], [mu[1]]], 2))
    result = learn(model, 500, objective="social", given=given)
    assert mf_envs.value(model, result.policy) == pytest.approx(-0.75, abs=1e-3)


def test_it_stops_at_epsilon_and_a_bare_learn_ends():
    model = random_game()
    result = learn(model, 10**6, epsilon=0.05)
    assert (result.status, result.certificate) == ("estimated", None)
    assert 800 <= result.episodes < 20_000
    assert mf_envs.exploitability(model, result.policy) <= 0.05

    agent = mf_agents.make("omle", gym.make("mf/LeftRight-v0"))
    assert agent.learn().status == "estimated"
    assert agent.episodes < 2000
    spent = agent.episodes
    assert agent.learn(500).episodes == spent + 500


@pytest.mark.parametrize("settings", [{"budget": 2000}, {"budget": 10_000, "batch_growth": 1}])
def test_rewards_that_contradict_the_declared_ones_are_refused(settings):
    env = env_of(random_game())
    agent = mf_agents.make("omle", mf_agents.spec_of(env), **settings)
    with pytest.raises(ValueError, match="contradict the declared reward"):
        while (request := agent.ask()) is not None:
            reply = mf_agents.answer(env, request)
            agent.tell(dataclasses.replace(reply, rewards=-reply.rewards))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 3, 2), (3, 1, 2), (2, 2, 1)])
@pytest.mark.parametrize("episodes", [1, 30])
def test_the_smallest_games_and_budgets(shape, episodes):
    horizon, n_states, n_actions = shape
    moves = np.full((n_states, n_actions, n_states), 1 / n_states)
    model = mf_envs.MeanFieldModel(horizon, np.eye(n_states)[0], n_actions, moves, np.zeros(shape[1:]))
    assert learn(model, episodes).policy.table.shape == shape


class TwoBars(gym.Env):
    """A stationary simulator. The bars pay 1 and 0.7 less their crowd, and half of all moves fail."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def set_population(self, policy):
        self.density = np.linalg.matrix_power((policy.table[0] + np.eye(2)) / 2, 4096)[0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward = [1, 0.7][self.state] - self.density[self.state]
        self.state = int(action) if self.np_random.random() < 0.5 else self.state
        return self.state, reward, False, False, {}


def test_a_stationary_simulator_is_learned_and_scored(tmp_path):
    moves = (np.eye(2)[:, None] + np.eye(2)) / 2
    model = mf_envs.MeanFieldModel(
        None, [1, 0], 2, moves, lambda h, mu: np.outer([1, 0.7] - mu, [1, 1]), discount=0.5
    )
    agent = mf_agents.make("omle", TwoBars(), discount=0.5)
    agent.learn(300)
    agent.save(tmp_path / "agent")
    policy = mf_agents.load(tmp_path / "agent", TwoBars()).learn(300).policy
    assert mf_envs.flow(model, policy)[0] == pytest.approx([0.65, 0.35], abs=0.02)
    interval = mf_agents.estimate_exploitability(TwoBars(), None, 1000, discount=0.5)
    assert interval.low < mf_envs.exploitability(model, None) < interval.high < 1.3 * interval.low
    with pytest.raises(ValueError, match="cannot have a horizon"):
        mf_agents.make("omle", TwoBars(), horizon=3, discount=0.5)


@pytest.mark.parametrize(
    ("policy", "gap"), [([[0, 1], [0, 1]], 4), ([[1, 0], [0, 1]], 0), ([[0, 1], [1, 0]], 6)]
)
def test_the_interval_of_a_stationary_game_is_for_the_worse_start(policy, gap):
    # Action 1 leads from state 0 to state 1 for good. It forgoes 2 a step, and there action 0 forgoes 2 more.
    model = mf_envs.MeanFieldModel(
        None, [1, 0], 2, np.eye(2)[[[0, 1], [1, 1]]], [[2, 0], [-2, 0]], discount=0.5
    )
    interval = mf_agents.estimate_exploitability(env_of(model), np.array([policy]), 1000)
    assert gap - 0.3 < interval.low <= gap <= interval.high + 1e-4 < gap + 0.3


@pytest.mark.parametrize(("game", "most"), [("Ring, Student's t(1.5)", 0.15), ("Ring, 0 or 1", 0.08)])
def test_noisy_rewards(game, most):
    build, pay = TUNED[game]
    model, rng = build(), np.random.default_rng(0)
    env = env_of(model)
    agent = mf_agents.make("omle", mf_agents.spec_of(env), given="sizes", budget=3000, batch_growth=0.5)
    while (request := agent.ask()) is not None:
        reply = mf_agents.answer(env, request)
        agent.tell(dataclasses.replace(reply, rewards=1.0 * pay(reply.rewards, None, rng)))
    assert share(model, agent.result().policy) < most
    assert agent.result().details["depends_on"] == ["reward: the mass in the agent's state"]


def test_steep_congestion_with_a_capacity_for_each_place():
    def reward(h, mu):
        return np.tile((np.array([0, 1.4, 1]) * np.tanh((np.array([1, 0.1, 0.25]) - mu) / 0.01))[:, None], 3)

    model = mf_envs.MeanFieldModel(3, [1, 0, 0], 3, GO_TO, reward)
    assert share(model, learn(model, 2000).policy) < 0.02


@pytest.mark.parametrize("settings", [{"given": "sizes"}, {"given": "reward", "objective": "social"}])
def test_the_contract(settings):
    mf_agents.check_agent("omle", gym.make("mf/SIS-v0", horizon=3), episodes=41, **settings)


def test_a_declared_reward_may_be_paid_as_a_rare_prize():
    env = env_of(mf_envs.MeanFieldModel(3, [1, 0, 0], 3, GO_TO, np.arange(9.0).reshape(3, 3)))
    agent, rng = mf_agents.make("omle", mf_agents.spec_of(env), budget=400), np.random.default_rng(0)
    while (request := agent.ask()) is not None:
        reply = mf_agents.answer(env, request)
        wins = rng.random(reply.rewards.shape) < 1 / 500
        agent.tell(dataclasses.replace(reply, rewards=500 * wins * reply.rewards))
    assert agent.episodes == 400


def test_no_estimate_counts_while_actions_within_reach_are_untried():
    # Each state has a key of its own, and a wrong one pays a trifle. So nothing hints at the prize.
    horizon = 30
    keys, steps = np.random.default_rng(0).integers(2, size=horizon), np.arange(horizon)
    moves, rewards = np.zeros((horizon + 1, 2, horizon + 1)), np.zeros((horizon + 1, 2))
    moves[..., -1] = 1
    moves[steps, keys] = np.eye(horizon + 1)[1:]
    rewards[steps, 1 - keys], rewards[horizon - 1] = 1e-4, 1
    model = mf_envs.MeanFieldModel(horizon, np.eye(horizon + 1)[0], 2, moves, rewards)
    agent = mf_agents.make("omle", env_of(model), given="sizes", epsilon=0.01, fit_episodes=20)
    early = agent.learn(40)
    assert early.estimate < 0.01 < mf_envs.exploitability(model, early.policy)
    assert early.status == "budget" and "untried" in early.message
    late = agent.learn(50_000)
    assert late.status == "estimated"
    assert mf_envs.exploitability(model, late.policy) < 0.02


@pytest.mark.parametrize("objective", ["nash", "social"])
def test_the_estimate_allows_for_the_noise_in_the_rewards(objective):
    # All actions are equally good, but n samples with noise 1 show that only to about 1 / √n.
    env = env_of(mf_envs.MeanFieldModel(1, [1], 8, np.ones((1, 8, 1)), np.zeros((1, 8))))
    agent = mf_agents.make(
        "omle", mf_agents.spec_of(env), given="sizes", objective=objective, budget=4000, batch_growth=1
    )
    rng = np.random.default_rng(0)
    while (request := agent.ask()) is not None:
        reply = mf_agents.answer(env, request)
        agent.tell(dataclasses.replace(reply, rewards=rng.normal(size=reply.rewards.shape)))
    scaled = [record["estimate"] * record["episodes"] ** 0.5 for record in agent.result().history]
    assert 0.5 < min(scaled) <= np.median(scaled) < 10


def test_the_uniform_policy_stands_in_while_the_samples_say_nothing():
    env = gym.make("mf/BuildingEvacuation-v0", n_floors=3)
    result = mf_agents.make("omle", env, given="sizes").learn(100)
    assert result.policy.table == pytest.approx(mf_agents.spec_of(env).uniform())


@pytest.mark.parametrize("given", ["reward", "sizes"])
def test_a_stationary_crowd_far_from_its_start_does_not_contradict_the_reward(given):
    model = mf_envs.MeanFieldModel(
        None, [1, 0, 0], 3, GO_TO, lambda h, mu: np.tile(-5 * mu[:, None], 3), discount=0.8
    )
    result = learn(model, 500, given=given, reward_patience=100)
    assert mf_envs.flow(model, result.policy)[0] == pytest.approx(1 / 3, abs=0.01)


def test_a_bad_round_does_not_lose_the_answer():
    env = gym.make("mf/RockPaperScissors-v0", horizon=3)
    agent, shares = mf_agents.make("omle", env, given="sizes", seed=6), []
    while agent.episodes < 2000:
        request = agent.ask()
        agent.tell(mf_agents.answer(env, request))
        shares.append(share(env.unwrapped.model, agent.policy))
    assert shares[-1] < 0.05
    assert (np.array(shares) < 1 + np.minimum.accumulate(shares))[len(shares) // 2 :].all()


def test_fitted_slopes_do_not_trap_a_stationary_crowd_on_its_way():
    model = stairs(None, 0.8)
    agent = mf_agents.make("omle", env_of(model), given="sizes", batch_growth=0.6)
    assert share(model, agent.learn(1500).policy) < 0.02
    reached = mf_envs.flow(model, agent.learner.state.population)[0]
    assert agent.learner.state.densities[0] == pytest.approx(reached, abs=0.03)
