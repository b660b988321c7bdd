import gymnasium as gym
import numpy as np
import pytest

from mf_envs import MeanFieldModel
from mf_envs.mean_field.classes.finite import FiniteClass


@pytest.fixture
def env_of():
    def build(model, model_class=None):
        return gym.make("mf/MeanField-v0", mode="generative", model=model, model_class=model_class)

    return build


@pytest.fixture
def users_class(random_model):
    """Separately written models with one start and one reward."""

    def build(seed, n_models=8, **sizes):
        first = random_model(seed, **sizes)
        shared = (first.horizon, first.initial, first.n_actions)
        dynamics = [random_model([seed, number], **sizes).transition for number in range(n_models)]
        return FiniteClass([MeanFieldModel(*shared, rows, first.reward, first.coupling) for rows in dynamics])

    return build


@pytest.fixture
def coin():
    """Action 0 reaches the prize with this chance, and action 1 with chance ½."""

    def build(chance, horizon=2):
        rows = np.tile([[1 - chance, chance], [0.5, 0.5]], (2, 1, 1))
        return MeanFieldModel(horizon, [1, 0], 2, rows, [[0, 0], [1, 1]])

    return build
