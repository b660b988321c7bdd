"""`omle` and `bridge` with masks, penalties, terminal rewards, a discount, common noise and simulators."""

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest

import mf_agents
import mf_envs
from mf_envs import FiniteClass, MeanFieldModel

LEGAL = np.array([[1, 1, 0], [1, 1, 1], [0, 1, 1]], dtype=bool)
WEATHER = mf_envs.Shocks([0.6, 0.4], [[0.8, 0.2], [0.3, 0.7]])
FORMS = [("omle", {}), ("omle", {"literal": True}), ("bridge", {})]
FORMS += [("bridge", {"literal": True, "grid": 6, "alignment": 0.05})]


def members_of(penalty=0.0, n_models=4, horizon=3, **extras):
    """Congestion games with random moves. Where LEGAL is false, an action costs `penalty` more."""
    rng = np.random.default_rng(0)
    prizes = np.array([[0.0], [1.0], [0.6]]) + 0.1 * rng.random((3, 3)) - np.where(LEGAL, 0, penalty)
    unread = np.where(extras.get("legal", True), 0, np.nan) * np.ones((3, 3))

    def member(tables):
        def transition(h, mu, z=0):
            return (1 - 0.3 * mu[0]) * tables[z] + 0.3 * mu[0] * tables[2] + unread[..., None]

        def reward(h, mu, z=0):
            return prizes - (0.5 + z) * mu[:, None] + unread

        return MeanFieldModel(horizon, [0.5, 0.3, 0.2], 3, transition, reward, **extras)

    return FiniteClass(member(rng.dirichlet(np.full(3, 0.7), (3, 3, 3))) for _ in range(n_models))


def assert_certified(truth, result):
    assert result.status == "converged"
    gap = mf_envs.exploitability(truth, result.policy)
    assert gap - 1e-12 <= result.certificate <= result.details["epsilon"] < np.inf


@pytest.mark.parametrize(("name", "form"), FORMS)
@pytest.mark.parametrize(
    "kind",
    [
        {"legal": LEGAL, "terminal_reward": lambda mu: np.array([2.0, 0, 1]) - mu, "discount": 0.8},
        {"penalty": np.inf},
    ],
    ids=["legal, terminal, discount", "forbidden"],
)
def test_each_form_certifies(name, form, kind, env_of):
    members = members_of(**kind)
    result = mf_agents.make(name, env_of(members[2], members), epsilon=0.05, **form).learn()
    assert_certified(members[2], result)
    assert not result.policy.table[:, ~LEGAL].any()


@pytest.mark.parametrize("literal", [False, True])
def test_omle_certifies_under_common_noise(literal, env_of):
    members = members_of(shocks=WEATHER, legal=LEGAL, discount=0.9, terminal_reward=lambda mu, z: -z * mu)
    result = mf_agents.make("omle", env_of(members[1], members), epsilon=0.05, literal=literal).learn()
    assert result.policy.table.shape == (2 + 4 + 8, 3, 3)
    assert_certified(members[1], result)


def test_a_continuous_class_is_fitted_under_common_noise(env_of):
    def features(h, mu, z):
        return np.where(LEGAL[..., None], np.eye(2)[(np.arange(3) + z) % 2] * (1 - mu[0]) + mu[0] / 2, np.nan)

    family = mf_envs.LowRankClass(
        3, [1, 0, 0], 3, features, np.eye(3)[[2] * 3].T, legal=LEGAL, shocks=WEATHER
    )
    truth = np.array([[0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
    result = mf_agents.make("omle", env_of(family.model(truth), family)).learn(3000)
    assert result.details["parameter"] == pytest.approx(truth, abs=0.07)
    assert mf_envs.exploitability(family.model(truth), result.policy) < 1e-3


@pytest.mark.parametrize("name", ["omle", "bridge"])
def test_a_dominated_actions_penalty_changes_nothing(name, env_of):
    results = []
    for penalty in (1e3, 1e13, np.inf):
        members = members_of(penalty)
        results.append(mf_agents.make(name, env_of(members[2], members)).learn())
        assert_certified(members[2], results[-1])
    work = [result.episodes + result.queries for result in results]
    assert max(work) <= 3 * min(work)
    for result in results[:2]:
        assert result.details["epsilon"] == pytest.approx(results[2].details["epsilon"])
        assert result.policy.table == pytest.approx(results[2].policy.table, abs=0.05)


def test_a_penalty_hides_no_difference_between_rewards(env_of):
    truth = members_of(1e13)[0]
    other = MeanFieldModel(3, truth.initial, 3, truth.transition, lambda h, mu: truth.reward(h, mu) + 0.01)
    with pytest.raises(ValueError, match="reward of member 1"):
        mf_agents.make("omle", env_of(truth), model_class=FiniteClass([truth, other]))


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"legal": LEGAL}, "legal actions"),
        ({"discount": 0.9}, "discount"),
        ({"terminal_reward": [0, 0, 1]}, "terminal reward"),
        ({"shocks": WEATHER}, "common noise"),
    ],
)
def test_a_class_of_another_game_is_refused(extras, message, env_of):
    with pytest.raises(ValueError, match=message):
        mf_agents.make("omle", env_of(members_of(**extras)[0], members_of()))


def test_what_needs_a_horizon_or_no_shocks_says_so(env_of):
    stationary = MeanFieldModel(None, [1.0], 1, [[[1.0]]], [[0.0]], discount=0.9)
    with pytest.raises(ValueError, match="needs a horizon"):
        FiniteClass([stationary])
    for name, form in FORMS:
        with pytest.raises(ValueError, match="horizon"):
            mf_agents.make(name, env_of(stationary), model_class=members_of(), **form)
    noisy = members_of(shocks=WEATHER)
    with pytest.raises(ValueError, match="common noise"):
        mf_agents.make("bridge", env_of(noisy[0], noisy))


class Simulator(gym.Env):
    """A model behind the plain interface, with noisy rewards and masks."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(3)

    def __init__(self, model):
        self._model = model

    def set_population(self, policy):
        flow = list(enumerate(mf_envs.flow(self._model, policy)))
        self._sums = [self._model.transition(h, mu).cumsum(axis=2) for h, mu in flow]
        self._rewards = [self._model.reward(h, mu) for h, mu in flow]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._h, self._state = 0, int(self._model.initial.cumsum().searchsorted(self.np_random.random()))
        return self._state, {"action_mask": LEGAL[self._state]}

    def step(self, action):
        reward = self._rewards[self._h][self._state, action] + self.np_random.normal()
        self._state = int(self._sums[self._h][self._state, action].searchsorted(self.np_random.random()))
        self._h += 1
        return self._state, reward, self._h == 3, False, {"action_mask": LEGAL[self._state]}


def test_a_class_works_with_a_plain_simulator():
    members = members_of(legal=LEGAL)
    result = mf_agents.make(
        "omle", Simulator(members[3]), horizon=3, model_class=members, epsilon=0.1
    ).learn()
    assert result.details["confidence_set"] == [3]
    assert_certified(members[3], result)


def test_a_class_gives_an_estimate_among_finitely_many_agents():
    problem = gym.make("mf/SIS-v0", horizon=8).unwrapped.problem
    env = pettingzoo.make("parallel", "mf/SIS-v0", horizon=8, n_agents=100)
    result = mf_agents.make(
        "omle", env, 4, horizon=8, mean_field=True, model_class=problem.model_class()
    ).learn()
    assert (result.status, result.certificate) == ("estimated", None)
    assert mf_envs.exploitability(problem.model, result.policy) <= result.details["epsilon"]


def test_no_certificate_rests_on_a_flow_that_rounding_decides(env_of):
    def logistic_map(h, mu):
        share = 4 * mu[0] * mu[1]
        return np.tile([min(share, 1), max(1 - share, 0)], (2, 2, 1))

    model = MeanFieldModel(80, [0.3, 0.7], 2, logistic_map, lambda h, mu: [[mu[0], 0.5]] * 2)
    agent = mf_agents.make("omle", env_of(model, FiniteClass([model])), epsilon=0.01, fit_episodes=0)
    result = agent.learn(1)
    assert result.certificate is None
    assert "rounding decides" in result.message
