import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import mf_agents
from mf_agents.core.sampler import Sampler
from mf_envs import UniformPolicy


class Counter(ParallelEnv):
    """Shows the step and a random number in one reused buffer, and pays each agent its own action."""

    metadata, render_mode = {}, None
    possible_agents = ("left", "right")
    seen = spaces.Box(0, 9, (2, 1))
    choices = spaces.Discrete(3, start=-1)

    def __init__(self, spoil=lambda *outcome: None, **changes):
        vars(self).update(changes, spoil=spoil, buffer=np.zeros((2, 1)))

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.choices

    def reset(self, seed=None, options=None):
        self.rng, self.h, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self.observe(), {}

    def step(self, actions):
        self.h += 1
        flags = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, self.h == 3)
        outcome = self.observe(), dict(actions), *flags, {}
        self.spoil(*outcome)
        return outcome

    def observe(self):
        self.buffer[:, 0] = self.h, self.rng.random()
        return dict.fromkeys(self.agents, self.buffer)


def request(horizon=3):
    uniform = UniformPolicy((3, 3))
    return mf_agents.GameRequest(policy=uniform, action_counts=(3, 3), episodes=20, seed=4, horizon=horizon)


def test_episodes_are_recorded_as_played():
    spec, reply = mf_agents.spec_of(Counter(), 3), mf_agents.answer(Counter(), request())
    assert (spec.horizon, spec.action_counts, spec.n_features) == (3, (3, 3), 2)
    np.testing.assert_array_equal(reply.observations[..., 0], [[0, 1, 2, 3]] * 20)
    np.testing.assert_array_equal(reply.rewards, reply.actions - 1)
    assert len(np.unique(reply.observations[..., 1])) == 80


def test_an_episode_is_the_same_however_the_request_is_divided():
    whole, part = mf_agents.answer(Counter(), request()), Sampler(Counter()).answer(request(), 7, 12)
    np.testing.assert_array_equal(part.observations, whole.observations[7:12])
    np.testing.assert_array_equal(part.actions, whole.actions[7:12])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda seen, *_: seen.update(right=np.ones((2, 1))), "different observations"),
        (lambda seen, *_: seen.update(left=np.ones(5)), "has shape"),
        (lambda seen, *_: seen["left"].fill(np.nan), "NaN"),
        (lambda seen, earned, *_: earned.pop("right"), "no reward"),
        (lambda seen, earned, *_: earned.update(left=np.inf), "finite"),
        (lambda seen, earned, terminated, *_: terminated.update(right=True), "right after 1 steps"),
        (lambda *outcome: outcome[-1].update(left={"action_mask": [1, 0, 1]}), "masks"),
    ],
)
def test_an_env_that_is_no_markov_game_is_reported(spoil, message):
    with pytest.raises(ValueError, match=message):
        mf_agents.answer(Counter(spoil), request())


@pytest.mark.parametrize(("horizon", "message"), [(2, "went on after"), (4, "after 3 steps")])
def test_a_wrong_horizon_is_reported(horizon, message):
    with pytest.raises(ValueError, match=message):
        mf_agents.answer(Counter(), request(horizon))


@pytest.mark.parametrize(
    ("env", "horizon", "message"),
    [
        (Counter(), None, "horizon="),
        (Counter(), 10**9, "limit"),
        (Counter(seen=spaces.Discrete(3)), 3, "Box"),
        (Counter(choices=spaces.Box(0, 1)), 3, "Discrete"),
        (Counter(possible_agents=range(40)), 3, "joint actions"),
        (parallel_to_aec(Counter()), 3, "aec_to_parallel"),
        (gym.make("CartPole-v1"), 3, "PettingZoo parallel"),
        ("mf/BlockGame-v0", None, "got a str"),
    ],
)
def test_what_cannot_be_handled_is_refused_at_once(env, horizon, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mf_agents.make("uniform", env, horizon=horizon)
