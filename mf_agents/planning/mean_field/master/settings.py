"""What the master planner is asked for, and its tuning values."""

from dataclasses import dataclass

from mf_agents.core.settings import Count, NonNegative, Positive, PositiveCount, Share
from mf_agents.core.starts import Starts
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.policies import PolicyLike


@dataclass(frozen=True)
class MasterSettings:
    """Only the first five say what is wanted. The others suit any game, whatever its units.

    Attributes:
        starts: A function that draws a start density from a generator, or densities (n, S) to draw from.
        tolerance: An absolute gap to stop at, as sampled paths estimate it.
        iterations: The most iterations.
        temperature: τ adds -τ log π(a|s) to the reward.
        prior: One distribution (A,), one rule (S, A) or a policy by step. The term is then -τ log(π / prior).
        default_iterations: With no limit, it ends after so many more, or fewer where batches are cut.
        lattice_iterations: The first so many iterations are mirror descent on the lattice.
        lattice_period: Among those, one in so many also samples paths, to see what the lattice misses.
        lattice_change: The share by which the direction of a step on the lattice should differ from the last.
        batch_paths: The paths of one iteration.
        batch_entries: A batch is cut to about this many numbers, paths × steps × states × actions.
        bounding_batches: The batches on which a result's bounds rest.
        width: The units in each of a network's two hidden layers.
        updates: The parts into which a batch is split, each for one update of the networks.
        learning_rate: That of the first updates. It falls as one over the root of the iterations.
        decay_iterations: The iterations over which it stays about the same.
        averaged_share: The networks that are reported average about this last share of the iterations.
        smoothing: The policy aims at a soft response, whose temperature is this share of the gap per step.
        mirror_step: How far each target lies towards that response, in logits.
        trace_decay: The λ that mixes a path's own values with the fitted ones.
        empty_weight: The weight of the states in a fit, beyond their density, as a share of the crowd.
    """

    starts: Starts = None
    tolerance: NonNegative | None = None
    iterations: Count | None = None
    temperature: NonNegative = 0.0
    prior: PolicyLike = None
    default_iterations: PositiveCount = 1500
    lattice_iterations: PositiveCount = 40
    lattice_period: PositiveCount = 5
    lattice_change: Positive = 0.5
    batch_paths: PositiveCount = 24
    batch_entries: PositiveCount = 2**23
    bounding_batches: PositiveCount = 12
    width: PositiveCount = 128
    updates: PositiveCount = 4
    learning_rate: Positive = 0.015
    decay_iterations: Positive = 10.0
    averaged_share: Share = 0.05
    smoothing: Positive = 0.5
    mirror_step: Share = 0.03
    trace_decay: Share = 0.9
    empty_weight: Positive = 0.1

    def batch(self, model: MeanFieldModel) -> int:
        """How many paths of this model to walk at a time."""
        entries = model.timeline.n_steps * model.n_states * model.n_actions
        return min(self.batch_paths, max(2, self.batch_entries // entries))
