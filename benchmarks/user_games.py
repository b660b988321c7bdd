"""Three simulators as a user would write them: plain Gymnasium envs, in their own units.

A learner sees only `reset`, `step` and `set_population`. `exact_model` exists to score its answer.
"""

import gymnasium
import numpy as np

import mf_envs


class Simulator(gymnasium.Env):
    """One agent in a crowd whose flow is worked out whenever the crowd's policy is set."""

    horizon: int
    start: np.ndarray
    legal: np.ndarray
    noise = 0.0

    def moves(self, h, crowd):
        """(S, A, S) among a crowd (S, A)."""
        raise NotImplementedError

    def payoffs(self, h, crowd):
        """(S, A) among a crowd (S, A)."""
        raise NotImplementedError

    def final_payoffs(self):
        return np.zeros(len(self.start))

    def open(self):
        self.observation_space = gymnasium.spaces.Discrete(len(self.start))
        self.action_space = gymnasium.spaces.Discrete(self.legal.shape[1])
        uniform = self.legal / self.legal.sum(axis=1, keepdims=True)
        self.set_population(mf_envs.TabularPolicy(np.tile(uniform, (self.horizon, 1, 1))))

    def set_population(self, policy):
        density, self.thresholds, self.rewards = self.start, [], []
        for h, rule in enumerate(policy.table):
            crowd = density[:, None] * rule
            moves = self.moves(h, crowd)
            self.thresholds.append(moves.cumsum(axis=2)[..., :-1])
            self.rewards.append(self.payoffs(h, crowd))
            density = np.einsum("sa,sat->t", crowd, moves)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.h, self.state = 0, int(self.start.cumsum()[:-1].searchsorted(self.np_random.random()))
        return self.state, self.info()

    def step(self, action):
        reward = self.rewards[self.h][self.state, action] + self.noise * self.np_random.standard_normal()
        self.state = int(self.thresholds[self.h][self.state, action].searchsorted(self.np_random.random()))
        self.h += 1
        if self.h == self.horizon:
            reward += self.final_payoffs()[self.state]
        return self.state, reward, self.h == self.horizon, False, self.info()

    def info(self):
        return {"action_mask": self.legal[self.state]}

    def exact_model(self):
        return mf_envs.MeanFieldModel(
            self.horizon,
            self.start,
            self.legal.shape[1],
            self.moves,
            self.payoffs,
            "state_action",
            legal=self.legal,
            terminal_reward=self.final_payoffs(),
        )


class Charging(Simulator):
    """Cars charge overnight at a price, in cents, that is convex in the total load.

    A car may not charge past its capacity, sometimes loses a unit, and pays for what it lacks at dawn.
    """

    def __init__(self, instance=0, capacity=9, horizon=12):
        rng = np.random.default_rng(instance)
        self.horizon, self.noise = horizon, 2.0
        self.levels, self.power = np.arange(capacity + 1), np.arange(4)
        self.start = np.pad(rng.dirichlet(np.full(4, 4.0)), (0, capacity - 3))
        self.legal = self.levels[:, None] + self.power <= capacity
        self.base_load = 1 + 0.6 * np.cos(np.linspace(0, 5, horizon) + rng.uniform(0, 1))
        self.tariff, self.leak = rng.uniform(6, 10), rng.uniform(0.05, 0.2)
        self.open()

    def moves(self, h, crowd):
        charged, unit = (
            np.minimum(self.levels[:, None] + self.power, self.levels[-1]),
            np.eye(len(self.levels)),
        )
        return (1 - self.leak) * unit[charged] + self.leak * unit[np.maximum(charged - 1, 0)]

    def payoffs(self, h, crowd):
        price = self.tariff * (self.base_load[h] + crowd.sum(axis=0) @ self.power) ** 1.5
        return np.tile(-price * self.power - 1.5 * self.power**2, (len(self.levels), 1))

    def final_payoffs(self):
        return -8.0 * (self.levels[-1] - self.levels) ** 2


class Commute(Simulator):
    """Drivers on a ring road head for town. A move fails more often the fuller the section ahead is.

    They may wait, drive one section, or pay a toll to go two. Each minute out of town costs 0.01.
    """

    def __init__(self, instance=0, sections=12, horizon=15):
        rng = np.random.default_rng(instance)
        self.horizon, self.sections = horizon, np.arange(sections)
        self.start = np.pad(rng.dirichlet(np.full(3, 4.0)), (0, sections - 3))
        self.legal = np.ones((sections, 3), dtype=bool)
        self.capacities = rng.uniform(0.1, 0.4, sections)
        self.town = self.sections >= sections - 3
        self.toll = rng.uniform(0.004, 0.008)
        self.open()

    def moves(self, h, crowd):
        ahead, unit = (self.sections[:, None] + np.arange(3)) % len(self.sections), np.eye(len(self.sections))
        passes = (0.95 / (1 + (crowd.sum(axis=1) / self.capacities) ** 2))[ahead, None]
        return passes * unit[ahead] + (1 - passes) * unit[:, None]

    def payoffs(self, h, crowd):
        by_section = -0.01 * ~self.town - 0.01 * crowd.sum(axis=1)
        return by_section[:, None] - [0, 0.001, self.toll]


class Fishing(Simulator):
    """Boats move on a grid of grounds, whose noisy catch falls off once the fleet there passes a threshold.

    A current sets boats east. Sailing off the chart is ruled out by a fine of a million.
    """

    def __init__(self, instance=0, side=4, horizon=10):
        rng = np.random.default_rng(instance)
        self.horizon, self.noise = horizon, 100.0
        cells = np.indices((side, side)).reshape(2, -1).T
        targets = cells[:, None] + [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)]
        self.off_chart = ((targets < 0) | (targets >= side)).any(axis=2)
        reached, unit = targets.clip(0, side - 1), np.eye(side * side)
        drifted = np.minimum(reached + np.array([0, 1]), side - 1)
        self.sailing = 0.8 * unit[reached @ [side, 1]] + 0.2 * unit[drifted @ [side, 1]]
        self.start = unit[[0, side * (side - 1)]].mean(axis=0)
        self.legal = np.ones((side * side, 5), dtype=bool)
        self.stocks = rng.uniform(300, 1000, side * side)
        self.open()

    def moves(self, h, crowd):
        return self.sailing

    def payoffs(self, h, crowd):
        catch = self.stocks / (1 + (8 * crowd.sum(axis=1)) ** 3)
        return catch[:, None] - 40 * (np.arange(5) > 0) - 1e6 * self.off_chart
