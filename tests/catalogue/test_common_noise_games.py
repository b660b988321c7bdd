"""MFAX's games, against their definitions written out in plain loops."""

import gymnasium as gym
import numpy as np
import pytest

import mf_envs


def model_of(name, **settings):
    return gym.make(f"mf/{name}-v0", **settings).unwrapped.model


@pytest.mark.parametrize(("h", "shock", "push"), [(7, 1, -5), (8, 1, 0), (20, 0, 0), (21, 0, -5), (29, 1, 5)])
def test_linear_quadratic_by_hand(h, shock, push):
    model = model_of("NoisyLinearQuadratic")
    density = np.zeros((99, 7))
    density[40, 5] = 1  # all are at 40 and move by +2
    weights = np.exp(-(np.arange(-3, 4) ** 2) / 2)
    arrivals = model.next_states(h, 40, 5, density, shock)
    assert arrivals[39 + push : 46 + push] == pytest.approx(weights / weights.sum())
    g = 42 + push - 30
    expected = -0.5 * g**2 if h == 29 else -0.5 * 9 + 0.1 * -3 * g - 0.25 * g**2
    assert model.reward(h, density, shock)[30, 0] == pytest.approx(expected)
    assert len(model.histories) == 60


def test_nobody_passes_the_bar():
    model = model_of("NoisyBeachBar", bar=50)
    # From cell 47, a move of +5 stops at 49, and only the noise to the left has room.
    assert model.next_states(0, 47, 10, model.initial, 1)[47:51] == pytest.approx([0.05, 0.1, 0.85, 0])
    # State 50 is cell 51, beside the bar.
    rewards = [model.reward(h, model.initial, z)[50, 6] for h, z in ((13, 1), (14, 1), (15, 1), (15, 0))]
    assert rewards == pytest.approx(np.array([-1, -51.5, -1, -101]) - 1 / 101)


def test_only_a_deviator_who_foresees_the_coin_gains_on_the_beach():
    model = model_of("NoisyBeachBar")
    perfect = mf_envs.best_response(model, None)
    assert mf_envs.exploitability(model, perfect) == 0

    def foreseeing(bar, stays_open):
        known = model_of("NoisyBeachBar", bar=bar)
        moves, values = known.transition(0, known.initial, 1), np.zeros(100)
        beside = np.isin(np.arange(100), (bar - 1, bar))[:, None]
        for h in reversed(range(30)):
            rewards = known.reward(h, known.initial, int(stays_open or h < 15))
            rewards += (h == 14) * beside * (50.5 if stays_open else -50.5)
            values = (rewards + 0.99 * moves @ values).max(axis=1)
        return values.mean()

    clairvoyant = np.mean([foreseeing(bar, fate) for bar in range(25, 76) for fate in (False, True)])
    assert clairvoyant - mf_envs.value(model, perfect) == pytest.approx(2.4403, abs=1e-4)
