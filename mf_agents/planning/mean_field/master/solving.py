"""The master planner as a search, for the loop of `solve`."""

import time

import numpy as np

from mf_agents.core.learner import Record
from mf_agents.core.messages.requests import Request
from mf_agents.planning.mean_field.master.planner import Master
from mf_agents.planning.mean_field.master.settings import MasterSettings
from mf_envs.mean_field.protocols import MeanField


class MasterSearch(Master):
    """It has what `solve` reads of a `BaseSearch`, and keeps time back for the bounds."""

    def __init__(self, model: MeanField, settings: MasterSettings, seed: int) -> None:
        super().__init__(None, settings, np.random.default_rng(seed), None)
        self.reveal(model)
        self._durations: list[float] = []

    @property
    def finished(self) -> bool:
        return self.is_accurate

    @property
    def next_work(self) -> float:
        """The bounds take their batches and seven more, each about as long as an iteration."""
        pace = np.median(self._durations[-9:]) if len(self._durations) > 2 else 0
        return float((self.settings.bounding_batches + 8) * pace)

    def advance(self) -> bool:
        began = time.monotonic()
        self.tell(Request(), None)
        self._durations.append(time.monotonic() - began)
        return True

    def record(self) -> Record:
        return {"exploitability": self.progress.gap}

    def digits(self) -> tuple[float, float]:
        return 0.0, 0.0
