"""The average of fictitious play, as a learner keeps it."""

from dataclasses import dataclass

from mf_envs.checks import Floats
from mf_envs.numerics import simplex
from mf_envs.storage import Storable


@dataclass(frozen=True, eq=False)
class OccupancyAverage(Storable, tag="occupancy-average"):
    """A mixture of policies as one Markov policy: in each state, weigh them by how often they get there.

    `occupancy` is (H, S, A). Where the transitions ignore the density, the policy's own occupancy is
    exactly this average.
    """

    occupancy: Floats

    def mixed(self, occupancy: Floats, weight: float) -> "OccupancyAverage":
        """The average once a share `weight` of the population has switched to a new response."""
        return OccupancyAverage((1 - weight) * self.occupancy + weight * occupancy)

    def table(self) -> Floats:
        return simplex.normalise(self.occupancy)
