import gymnasium as gym
import numpy as np
import pettingzoo
import pytest

import mf_agents
import mf_envs
from mf_agents import solve_game
from mf_agents.planning.games.induction import backward_induction, equilibrium_play, fixed_play
from mf_envs.markov_games.evaluation import returns

GAMES = {
    "block": ("mf/BlockGame-v0", {}),
    "hard block": ("mf/BlockGame-v0", {"n_actions": (2, 3, 2), "emission": "nonlinear", "distractors": 2}),
    "own emission": ("mf/BlockGame-v0", {"emission": lambda h, z, rng: rng.normal(20 * z, 1, (2, len(z))).T}),
    "low-rank": ("mf/LowRankGame-v0", {"horizon": 2}),
    "factored": ("mf/FactoredGame-v0", {"n_players": 4}),
}
every_game = pytest.mark.parametrize(("env_id", "settings"), GAMES.values(), ids=GAMES)


@every_game
@pytest.mark.parametrize("concept", ["nash", "cce", "ce"])
def test_planning_on_the_true_model_leaves_no_gap(env_id, settings, concept):
    game = gym.make(env_id, **settings).model
    solution, tolerance = solve_game(game, concept), 0.005 if "LowRank" in env_id else 1e-6
    assert mf_envs.exploitability(game, solution.policy, concept) < tolerance
    np.testing.assert_allclose(returns(game, solution.policy), solution.values, atol=tolerance)


def test_backward_induction_by_hand():
    # Action 1 costs 1 now and leads to the state that pays 3.
    rewards = np.reshape([0, -1, 0, -1, 0, 0, 3, 3], (2, 2, 2, 1))

    def plan(play):
        return backward_induction(lambda h, values: rewards[h] + values, play, 2, np.zeros((2, 1)))

    best = plan(equilibrium_play((2,), "nash"))
    np.testing.assert_allclose(best.values, [[2], [2]])
    np.testing.assert_allclose(best.rules[0], [[0, 1], [0, 1]])
    legal = [[[[True, False], [True, True]]], [np.ones((2, 2), dtype=bool)]]
    np.testing.assert_allclose(plan(equilibrium_play((2,), "nash", legal)).values, [[0], [2]])
    np.testing.assert_allclose(plan(fixed_play(np.full((2, 2, 2), 0.5))).values, [[1], [1]])


@every_game
def test_the_oracle_closes_the_gap_in_fixed_memory_and_its_policy_is_usable(env_id, settings, tmp_path):
    env = pettingzoo.make("parallel", env_id, **settings)
    agent = mf_agents.make("latent-oracle", env)
    sizes = {name: array.shape for name, array in agent.learner.state.items()}
    uniform = mf_envs.exploitability(env.model, mf_agents.make("uniform", env).learn().policy)
    policy = agent.learn(100_000).policy
    gap = mf_envs.exploitability(env.model, policy)
    assert gap < uniform / 20
    assert sizes == {name: array.shape for name, array in agent.learner.state.items()}
    policy.save(tmp_path / "policy")
    assert mf_envs.exploitability(env.model, mf_envs.load_policy(tmp_path / "policy")) == gap
    actions, _ = agent.predict(env.reset(seed=0)[0]["player_0"], episode_start=True)
    env.step(dict(zip(env.agents, actions, strict=True)))


def test_the_oracle_learns_from_its_episodes_and_not_from_the_model():
    env = gym.make("mf/LockGame-v0", n_players=1)
    assert returns(env.model, mf_agents.make("latent-oracle", env).learn(5000).policy) < 0.06


@pytest.mark.parametrize(
    ("name", "env_id"),
    [
        *(("latent-oracle", f"mf/{kind}Game-v0") for kind in ("Block", "LowRank", "Factored")),
        *((name, env_id) for name in ("uniform", "myopic") for env_id in ("mf/BlockGame-v0", "mf/SIS-v0")),
    ],
)
def test_the_contract_holds(name, env_id):
    mf_agents.check_agent(name, gym.make(env_id, **({"horizon": 1} if "LowRank" in env_id else {})))


def test_myopic_play_is_exact_for_one_step_and_takes_the_lure_of_a_lock():
    env = gym.make("mf/BlockGame-v0", horizon=1, zero_sum=False)
    assert mf_envs.exploitability(env.model, mf_agents.make("myopic", env).learn().policy) < 1e-9
    env = gym.make("mf/LockGame-v0", n_players=1)
    assert returns(env.model, mf_agents.make("myopic", env).learn().policy) == pytest.approx([0.05])


@pytest.mark.parametrize("coupling", ["state", "state_action"])
def test_a_myopic_crowd_best_responds_to_each_steps_own_reward(random_model, coupling):
    model = random_model(2, coupling=coupling)
    table = mf_agents.make("myopic", gym.make("mf/MeanField-v0", model=model)).learn().policy.table
    for h, states in enumerate(mf_envs.flow(model, table)):
        rewards = model.reward(h, states if coupling == "state" else states[:, None] * table[h])
        assert states @ (rewards.max(axis=1) - (table[h] * rewards).sum(axis=1)) < 1e-5


@pytest.mark.parametrize("name", ["uniform", "myopic"])
@pytest.mark.parametrize(
    ("env_id", "mode"), [("mf/SIS-v0", "probe"), ("mf/SIS-v0", "control"), ("mf/Swarm-v0", "probe")]
)
def test_fixed_policies_act_in_every_mean_field_env(name, env_id, mode):
    env = gym.make(env_id, mode=mode)
    agent = mf_agents.make(name, env)
    assert agent.learn(100).episodes == 0
    assert agent.predict(env.reset(seed=0)[0])[0] in env.action_space


@pytest.mark.parametrize("concept", ["nash", "cce", "ce"])
def test_a_dominated_actions_penalty_changes_no_plan(random_tables, concept):
    transitions, rewards, initial = random_tables(3, horizon=3, n_latent=3, counts=(4, 4))
    solutions = []
    for penalty in (1e3, 1e13):
        penalised = rewards.copy()
        penalised[:, :, 3, :, :, 0] = penalised[:, :, :, 3, :, 1] = -penalty
        game = mf_envs.BlockGame(transitions, penalised, initial)
        solutions.append(solve_game(game, concept))
        assert mf_envs.exploitability(game, solutions[-1].policy, concept) < 1e-6
    np.testing.assert_array_equal(solutions[0].policy.table, solutions[1].policy.table)


def myopic_table(model):
    return mf_agents.make("myopic", gym.make("mf/MeanField-v0", model=model)).learn().policy.table


def test_a_myopic_crowd_follows_masks_and_shocks():
    def reward(h, mu, shock):
        return np.tile([shock, 0.5, 9.0], (2, 1))

    shocks, moves = mf_envs.Shocks([0.5, 0.5], np.full((2, 2), 0.5)), np.full((2, 3, 2), 0.5)
    model = mf_envs.MeanFieldModel(
        2, [1, 0], 3, moves, reward, legal=[[True, True, False]] * 2, shocks=shocks
    )
    expected = [[0, 1, 0] if history[-1] == 0 else [1, 0, 0] for history in model.histories]
    np.testing.assert_array_equal(myopic_table(model)[:, 0], expected)


def test_a_myopic_crowd_in_a_stationary_game_ignores_the_future():
    # Action 1 leads to the rich state, and pays more at once only while under a quarter are there.
    def reward(h, mu):
        return np.array([0, 9])[:, None] + [0, 0.25 - mu[1]]

    model = mf_envs.MeanFieldModel(None, [1, 0], 2, np.tile(np.eye(2), (2, 1, 1)), reward, discount=0.9)
    np.testing.assert_allclose(mf_envs.flow(model, myopic_table(model)), [[0.75, 0.25]], atol=1e-3)
