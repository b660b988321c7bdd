"""An interrupt or an error at any point changes nothing: the run goes on as if it had not happened."""

import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import mf_agents
import mf_envs

SOURCE = str(Path(mf_agents.__file__).parent.parent / "mf_")
SMALL_NETWORK = {"hidden": (4,), "updates": 1, "round_episodes": 2}
SIS, LOW_RANK, GAME = ("SIS", {"horizon": 2}), ("LowRank", {}), ("BlockGame", {"horizon": 2})
# The agent, its env and settings, the episodes of a run, and the number of points at which one is cut.
RUNS = [
    ("q-md", SIS, {}, 10, 30),
    ("omle", LOW_RANK, {}, 4, 4),
    ("omle", LOW_RANK, {"given": "sizes"}, 16, 3),
    ("bridge", ("LowRank", {"mode": "generative"}), {}, 300, 3),
    ("gerl", GAME, {"budget": 100}, 100, 2),
    ("latent-oracle", GAME, {"budget": 20}, 20, 3),
    ("dqn-fp", SIS, SMALL_NETWORK, 7, 4),
    ("ppo", GAME, SMALL_NETWORK, 4, 3),
]


def at_line(number, run, action):
    """Call `action` at the library's line with this number in `run()`. Returns the lines that ran."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        if event == "line" and lines == number:
            action()
        return trace if frame.f_code.co_filename.startswith(SOURCE) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return lines


def ctrl_c():
    raise KeyboardInterrupt


def outcome(agent):
    result = agent.result()
    return mf_envs.storage.digest([result.policy, result.history, result.episodes, result.iterations])


def finished(agent, episodes):
    steps = agent.spec.horizon * (episodes - agent.episodes) - agent.queries
    agent.learn(queries=steps)
    return outcome(agent)


@pytest.mark.parametrize(("name", "game", "settings", "episodes", "points"), RUNS)
def test_a_run_goes_on_after_ctrl_c_at_any_line(name, game, settings, episodes, points, tmp_path):
    env = gym.make(f"mf/{game[0]}-v0", **game[1])
    expected = finished(mf_agents.make(name, env, **settings), episodes)
    agent = mf_agents.make(name, env, **settings)
    lines = at_line(0, lambda: agent.advance(episodes), None)
    assert agent.iterations > 0
    for line in np.linspace(0, lines, points + 2, dtype=int)[1:-1]:
        agent = mf_agents.make(name, env, **settings)
        at_line(line, lambda: agent.advance(episodes), ctrl_c)  # noqa: B023
        agent.save(tmp_path / "agent.npz")
        assert finished(agent, episodes) == expected, line
        assert finished(mf_agents.load(tmp_path / "agent.npz", env), episodes) == expected, line


def test_a_signal_handler_may_save_in_the_middle_of_a_call(tmp_path):
    env, path = gym.make("mf/SIS-v0", horizon=2), tmp_path / "agent.npz"
    agent = mf_agents.make("q-md", env)
    lines, expected = at_line(0, lambda: agent.advance(10), None), outcome(agent)
    for line in np.linspace(0, lines, 12, dtype=int)[1:-1]:
        agent = mf_agents.make("q-md", env)
        at_line(line, lambda: agent.advance(10), lambda: agent.save(path))  # noqa: B023
        assert outcome(agent) == finished(mf_agents.load(path, env), 10) == expected


class Doubling(mf_agents.Learner):
    """Sums twice the rewards, and overwrites its reply on the way."""

    failing = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.state = np.zeros(1)

    def ask(self):
        uniform = self.report().policy
        return mf_agents.ProbeRequest(
            population=uniform, policy=uniform, episodes=int(self.rng.integers(2, 5))
        )

    def tell(self, request, reply):
        reply.rewards[:] *= 2
        self.state += reply.rewards.sum()
        if Doubling.failing:
            raise ZeroDivisionError

    def report(self):
        return mf_agents.Report(mf_envs.TabularPolicy(self.spec.uniform()))


def fail_once(agent, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Doubling, "failing", True)
        agent.learn(iterations=1)


def test_a_learners_error_undoes_that_call_and_no_other_change(monkeypatch):
    monkeypatch.setattr("mf_agents.core.recovery.BACKUP_SHARE", 1e-9)
    env = gym.make("mf/SIS-v0", horizon=3)
    agent, undisturbed = (mf_agents.make(Doubling, env) for _ in range(2))
    for each in (agent, undisturbed):
        each.learn(iterations=2)
        each.learner.state += 100
        each.learn(iterations=3)
    fail_once(agent, monkeypatch)
    assert (agent.episodes, agent.iterations) == (undisturbed.episodes, 5)
    assert agent.learn(iterations=2).episodes == undisturbed.learn(iterations=2).episodes
    assert agent.learner.state == undisturbed.learner.state


def test_a_backup_comes_early_once_the_logged_replies_are_large(monkeypatch):
    monkeypatch.setattr("mf_agents.core.recovery.BACKUP_SHARE", 1e-9)
    monkeypatch.setattr("mf_agents.core.recovery.LOGGED_BYTES", 1000)
    env, replayed, tell = gym.make("mf/SIS-v0", horizon=3), [], Doubling.tell
    agent, undisturbed = (mf_agents.make(Doubling, env) for _ in range(2))
    for each in (agent, undisturbed):
        each.learn(iterations=60)
    fail_once(agent, monkeypatch)
    monkeypatch.setattr(Doubling, "tell", lambda *call: replayed.append(call) or tell(*call))
    assert agent.learner.state == undisturbed.learner.state
    assert len(replayed) <= 7  # A reply has at least 160 bytes.


def test_a_learner_that_cannot_be_copied_goes_on_with_a_warning(monkeypatch):
    agent = mf_agents.make(Doubling, gym.make("mf/SIS-v0", horizon=3))
    agent.learner.lock = threading.Lock()
    agent.learn(iterations=2)
    fail_once(agent, monkeypatch)
    with pytest.warns(UserWarning, match="no backup"):
        assert agent.learn(iterations=1).iterations == 3


class Breakable(gym.Wrapper):
    broken = False

    def step(self, action):
        if self.broken:
            raise ConnectionError
        return super().step(action)


def test_an_agent_is_saved_after_its_simulator_has_broken_down(tmp_path):
    env, new = (Breakable(gym.make("mf/SIS-v0", horizon=3)) for _ in range(2))
    agent = mf_agents.make("q-md", env, horizon=3)
    agent.learn(9)
    env.broken = True
    with pytest.raises(ConnectionError):
        agent.learn(9)
    with pytest.warns(UserWarning, match="ConnectionError"):
        agent.save(tmp_path / "agent.npz")
    expected = finished(mf_agents.make("q-md", new, horizon=3), 20)
    assert finished(mf_agents.load(tmp_path / "agent.npz", new), 20) == expected


def test_ctrl_c_inside_a_kernel_is_a_keyboard_interrupt():
    def as_numba_reports_it(agent):
        raise SystemError from KeyboardInterrupt()

    with pytest.raises(KeyboardInterrupt):
        mf_agents.make("q-md", gym.make("mf/SIS-v0", horizon=2)).learn(10, callback=as_numba_reports_it)
