"""What `gerl` and `nash-vi` share: exact observations, pooled counts and the cautious answer."""

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import mf_agents
import mf_envs
from mf_agents.planning.games.counts import Arrivals
from mf_agents.planning.games.observations import ObservationTable
from mf_envs.markov_games.catalogue.bidding import goofspiel
from mf_envs.markov_games.catalogue.soccer import soccer

BOTH = pytest.mark.parametrize("name", ["gerl", "nash-vi"])


def run(name, game, episodes, **settings):
    """The result, and its gap as a share of the uniform policy's."""
    env = pettingzoo.make("parallel", "mf/MarkovGame-v0", model=game)
    result = mf_agents.make(name, env, **settings).learn(episodes)
    uniform = mf_envs.exploitability(game, mf_envs.UniformPolicy(game.action_counts))
    return result, mf_envs.exploitability(game, result.policy) / max(uniform, 1e-9)


def stationary_tables(horizon, n_states=4):
    rng = np.random.default_rng(0)
    transitions, rewards = (
        rng.dirichlet(np.ones(n_states), (n_states, 2, 2)),
        rng.normal(size=(n_states, 2, 2)),
    )
    rewards = (rewards[..., None] + 0.2 * rng.normal(size=transitions.shape))[..., None] * [1, -1]
    return np.stack([transitions] * horizon), np.stack([rewards] * horizon), np.full(n_states, 1 / n_states)


def test_sparse_arrivals_are_the_dense_table():
    rng, dense, arrivals = np.random.default_rng(0), np.zeros((12, 5)), Arrivals(5)
    for n in (0, 7, 300):
        pairs, cells = rng.integers(12, size=n), rng.integers(5, size=n)
        np.add.at(dense, (pairs, cells), 1)
        arrivals += Arrivals.of_samples(pairs, cells, 5)
    values, weights = rng.normal(size=(5, 2)), rng.random((4, 3))
    np.testing.assert_allclose(arrivals.sums(values, (4, 3)).reshape(12, 2), dense @ values)
    np.testing.assert_allclose(arrivals.spread(weights), weights.ravel() @ dense)


def test_a_table_ignores_the_clock_and_the_precision_but_merges_nothing():
    table = ObservationTable.of([np.array([[0.1, h], [0.2, h], [0.0, h]]) for h in (5, 4)])
    cells = table.decode(0, [[0.1, 5], [0.2, 5], [-0.0, 5]])
    assert sorted(cells) == [1, 2, 3]
    assert np.array_equal(table.decode(1, np.float32([[0.1, 4], [0.2, 4], [0, 4]])), cells)
    assert table.decode(1, [[0.3, 4], [0.1, 5]]).tolist() == [0, 0]
    assert ObservationTable.of([1e12 + np.arange(3.0)[:, None]]).n_cells == 4


@BOTH
def test_soccer_is_safe_from_few_episodes_and_solved_from_more(name):
    game = soccer(2, 3, horizon=5)
    result, share = run(name, game, 30)
    assert share == pytest.approx(1)
    assert "the policy is uniform" in result.message
    assert run(name, game, 600)[1] <= 1 + 1e-9
    result, share = run(name, game, 14_000)
    assert share < 0.1
    assert result.details["pooled_steps"] == [[0, 1, 2, 3, 4]]


@BOTH
def test_masks(name):
    assert run(name, goofspiel(3), 1500)[1] < 0.05


@BOTH
def test_a_discount(name):
    # Take 1 now, or wait a step for 1.5.
    successors, rewards = np.array([[2, 1], [2, 2], [2, 2]]), np.array([[1, 0], [1.5, 1.5], [0, 0]])
    for discount, value in ((0.5, 1), (0.9, 1.35)):
        tables = np.ones((3, 2, 1)), rewards[..., None, None], [1, 0, 0]
        game = mf_envs.BlockGame(*tables, horizon=2, successors=successors[..., None], discount=discount)
        assert run(name, game, 600)[0].details["values"] == pytest.approx([value], abs=0.01)


@BOTH
def test_one_reward_that_changes_at_one_step_ends_the_pooling(name):
    transitions, rewards, initial = stationary_tables(5)
    rewards[3:, 1, 0, 1] += [1, -1]
    result, share = run(name, mf_envs.BlockGame(transitions, rewards, initial, emission="one-hot"), 3000)
    assert result.details["pooled_steps"] == [[0, 1, 2], [3, 4]]
    assert share < 0.1


def test_noisy_steps_share_a_decoder_and_their_counts():
    def emit(h, states, rng):
        return np.eye(4)[states] + 0.1 * rng.normal(size=(len(states), 4))

    result, share = run("gerl", mf_envs.BlockGame(*stationary_tables(4), emission=emit), 1500)
    assert result.details["pooled_steps"] == [[0, 1, 2, 3]]
    assert share < 0.1


@BOTH
def test_players_who_must_agree_do_not_settle_for_uniform_play(name):
    rewards = np.eye(3)[None, None, :, :, None, None].repeat(2, axis=-1)
    game = mf_envs.BlockGame(np.ones((1, 1, 3, 3, 1)), rewards, [1], emission="one-hot")
    assert run(name, game, 500)[0].details["values"] == pytest.approx([1, 1], abs=0.01)


class Mirror(pettingzoo.ParallelEnv):
    """Each agent sees only its own coin, and both earn 1 if the first names the second's."""

    metadata = {"name": "mirror"}  # noqa: RUF012
    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.coins = dict(zip(self.agents, np.random.default_rng(seed).integers(2, size=2), strict=True))
        return self.coins, {}

    def step(self, actions):
        outcome = (float(actions["first"] == self.coins["second"]), True, False, {})
        return self.coins, *(dict.fromkeys(self.agents, part) for part in outcome)


@pytest.mark.parametrize(("name", "settings"), [("gerl", {"n_latent": 4}), ("nash-vi", {})])
def test_views_are_read_side_by_side_where_nothing_is_shared(name, settings):
    agent = mf_agents.make(name, Mirror(), horizon=1, **settings)
    assert "no player can follow it alone" in agent.learn(300).message
    for coin in (0, 1):
        assert agent.predict({"first": 0, "second": coin}, episode_start=True)[0][0] == coin


@BOTH
def test_the_contract_on_exact_observations(name):
    mf_agents.check_agent(name, pettingzoo.make("parallel", "mf/MarkovGame-v0", model=goofspiel(3)), 301)


def test_nash_vi_refuses_observations_that_never_repeat(game_env):
    with pytest.raises(ValueError, match=r"repeat exactly.*Use gerl"):
        mf_agents.make("nash-vi", game_env()).learn(300)


def test_where_observations_repeat_gerl_learns_what_nash_vi_does():
    first, second = (run(name, goofspiel(3), 1100)[0].details["values"] for name in ("gerl", "nash-vi"))
    assert first == pytest.approx(second)


@pytest.mark.parametrize("episodes", [10, 100])
def test_a_few_noisy_rewards_give_no_policy_worse_than_uniform(episodes):
    rng, shape = np.random.default_rng(0), (20, 2, 2, 2, 2)
    tables = (
        rng.dirichlet(np.ones(2), shape[:-1]),
        rng.uniform(-1, 1, (*shape, 3)),
        np.eye(20)[:3].mean(axis=0),
    )
    game = mf_envs.BlockGame(
        *tables, horizon=4, successors=rng.integers(20, size=shape), reward_noise="bernoulli"
    )
    assert max(run("nash-vi", game, episodes, seed=seed)[1] for seed in range(12)) <= 1 + 1e-9
