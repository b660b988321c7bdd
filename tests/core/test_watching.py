import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import mf_agents
import mf_envs
from tests.core.test_simulators import Corridor, Prober


def logged(folder):
    events = EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return {
        tag: {event.step: make_ndarray(event.tensor_proto).item() for event in events.Tensors(tag)}
        for tag in events.Tags()["tensors"]
    }


def test_logs_hold_each_record_and_the_exact_score(tmp_path):
    env = gym.make("mf/SIS-v0", horizon=3)
    agent = mf_agents.make(Prober, env)
    agent.learn(14, tensorboard_log=tmp_path)
    result, log = agent.learn(10, tensorboard_log=tmp_path), logged(tmp_path)
    assert log["total"] == pytest.approx({record["episodes"]: record["total"] for record in result.history})
    assert list(log["total"]) == [7, 14, 21, 24]
    assert log["score/exploitability"][24] == pytest.approx(mf_envs.exploitability(env.unwrapped.model, None))
    assert result.history == mf_agents.make(Prober, env).learn(24).history


def test_a_simulator_has_no_exact_score_to_log(tmp_path):
    mf_agents.make(Prober, Corridor(), horizon=3).learn(7, tensorboard_log=tmp_path)
    assert set(logged(tmp_path)) == {"episodes", "iterations", "queries", "total"}


def test_monitors_record_the_episodes_that_an_agent_samples(tmp_path):
    statistics = gym.wrappers.RecordEpisodeStatistics(gym.make("mf/SIS-v0", horizon=3), stats_key="own")
    env = Monitor(statistics, str(tmp_path))
    total = sum(record["total"] for record in mf_agents.make(Prober, env).learn(10).history)
    env.close()
    assert (statistics.episode_count, env.get_total_steps()) == (10, 30)
    written = np.loadtxt(tmp_path / "monitor.csv", delimiter=",", skiprows=2)[:, 0]
    for returns in (statistics.return_queue, env.get_episode_rewards(), written):
        assert sum(returns) == pytest.approx(total)
