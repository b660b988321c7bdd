"""The lower bound's family against its closed forms."""

import gymnasium as gym
import numpy as np
import pytest

import mf_envs


@pytest.mark.parametrize(("settings", "size"), [({}, 16), ({"d": 4, "lipschitz": 0.3, "epsilon": 0.02}, 21)])
def test_a_policy_gains_only_at_its_own_bump(settings, size):
    members = gym.make("mf/HardControl-v0", **settings).unwrapped.problem.model_class()
    tables, optima = members.family.social_optima(members.parameters)
    assert len(members) == size
    values = np.array([members.value(table) for table in tables[:-1]])
    np.testing.assert_allclose(values, 0.5 + 2 * settings.get("epsilon", 0.05) * np.eye(size - 1, size))
    np.testing.assert_allclose(optima, values.max(axis=0))


def test_every_policy_is_an_equilibrium_of_hard_control(random_policy):
    members = gym.make("mf/HardControl-v0").unwrapped.problem.model_class()
    assert members.exploitability(random_policy(members.known)).max() < 1e-15


def test_separation_keeps_control_and_hides_the_equilibrium(random_policy):
    plain = gym.make("mf/HardControl-v0").unwrapped.problem.model_class()
    members = gym.make("mf/Separation-v0", congestion=0.8, advantage=0.2).unwrapped.problem.model_class()
    for seed in range(20):
        policy = random_policy(members.known, seed)
        np.testing.assert_allclose(members.value(policy), np.repeat(plain.value(policy), 3) + 0.4)
    equilibrium = np.tile([1 / 6, 2 / 3, 1 / 6], (3, 3, 1))  # the projection of (0, 2κ/c, 0) = (0, ½, 0)
    gaps = members.exploitability(equilibrium).reshape(-1, 3)
    assert gaps[:, 1].max() < 1e-15
    assert gaps[:, [0, 2]].min() > 0.2
    assert mf_envs.exploitability(members[1], None) > 0.1


@pytest.mark.parametrize("name", ["HardControl", "Separation"])
def test_the_instance_picks_a_bump_and_leaves_the_class_alone(name):
    problems = [gym.make(f"mf/{name}-v0", instance=instance).unwrapped.problem for instance in (0, 2)]
    members = problems[0].model_class()
    assert members.fingerprint() == problems[1].model_class().fingerprint()
    tables, optima = members.family.social_optima(members.parameters)
    values = np.array([[mf_envs.value(problem.model, table) for table in tables] for problem in problems])
    assert values.max(axis=1) == pytest.approx([optima.max()] * 2)
    assert values[0].argmax() != values[1].argmax()
