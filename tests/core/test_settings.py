from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest

from mf_agents.core import settings


@dataclass(frozen=True)
class Ours:
    __module__ = "mf_agents.example"
    rate: settings.Positive = 0.1
    rounds: settings.PositiveCount | None = 3
    hidden: tuple[settings.PositiveCount, ...] = (8,)
    concept: Literal["nash", "cce"] = "nash"


@dataclass(frozen=True)
class Theirs:
    rate: int = 1


def test_values_are_taken_as_numpy_and_sweep_files_write_them():
    values = {"rate": np.float32(2), "rounds": None, "hidden": [np.int64(4), 2]}
    assert settings.build(Ours, values, "it") == Ours(2.0, None, (4, 2))
    assert settings.build(Ours, {"rate": None}, "it") == Ours()
    assert settings.build(Theirs, {"rate": 0.5}, "it").rate == 0.5


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"rate": 0}, "rate=0 is not valid: .*> 0"),
        ({"rate": float("inf")}, "finite"),
        ({"rounds": True}, "rounds=True"),
        ({"hidden": [4, 0]}, "hidden=.*>= 1"),
        ({"concept": "nsah"}, "Did you mean 'nash'"),
        ({"rte": 1}, "Did you mean 'rate'"),
    ],
)
def test_a_bad_value_is_named(values, cause):
    with pytest.raises(ValueError, match=cause):
        settings.build(Ours, values, "it")
