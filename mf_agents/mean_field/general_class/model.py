"""From the batches to one `MeanFieldModel`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from mf_agents.core.messages.specs import MeanFieldSpec
from mf_agents.mean_field.general_class.priors import smoothed_start
from mf_agents.mean_field.general_class.rewards import fit_reward
from mf_agents.mean_field.general_class.samples import PopulationSamples, StackedSamples, Stages
from mf_agents.mean_field.general_class.settings import ModelSettings
from mf_agents.mean_field.general_class.transitions import fit_transitions
from mf_envs.checks import Floats, Ints, Mask
from mf_envs.mean_field.evaluation.crowd import Crowd
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.mean_field.models.rewards import Batched, RewardSource
from mf_envs.mean_field.models.transitions import TransitionSource


class FittedModel:
    """The member of the general class that fits the batches best.

    If some episode has ended early, the model has one more state than the env, in which nothing happens.

    Args:
        spec: The sizes, and the start and the reward if they are known.
        batches: The samples, with the latest population's last.
        first_states: (S,) how many episodes began in each state.
        legal: (nodes, S, A) the actions that are allowed.
        policy: (nodes, S, A) the one near whose crowd the reward must be right.
        settings: The priors.

    Attributes:
        model: The model, for planners.
        legal: The allowed actions, over the model's states.
        batches: The batches, with better estimates of their densities.
        stages, transitions, reward: The fitted parts, and the stages that index them.
    """

    def __init__(
        self,
        spec: MeanFieldSpec,
        batches: Sequence[PopulationSamples],
        first_states: Floats,
        legal: Mask,
        policy: Floats,
        settings: ModelSettings,
    ) -> None:
        self._spec, self.stages = spec, Stages(spec.timeline)
        self._has_final_state = any((batch.visits.successors == spec.n_states).any() for batch in batches)
        start = _start(spec, batches, first_states)
        self._initial = np.pad(start, (0, int(self._has_final_state)))
        self.legal = self.widened(legal) > 0
        wide = [batch.with_final_state() if self._has_final_state else batch for batch in batches]

        self.transitions = fit_transitions(StackedSamples(wide, self.stages, self._has_final_state), settings)
        if spec.stationary:
            self._moves = self._model(np.zeros(self.legal.shape[1:]), self.transitions.needs_actions, None)
        self.batches = [
            self._refined(batch, widened, settings.model_samples)
            for batch, widened in zip(batches, wide, strict=True)
        ]

        # The reward is fitted at the model's own densities, so that it makes up for their errors.
        paid = [batch for batch in wide if batch.has_rewards]
        own = [replace(batch, densities=self._flow(batch)) for batch in paid]
        present = replace(wide[-1], population=self.widened(policy))
        samples = StackedSamples(
            own, self.stages, self._has_final_state, self._flow(present)[..., None] * present.population
        )
        with_terms = spec.reward is None or not spec.reward.terminal_is_constant
        self.reward = fit_reward(
            samples, self.transitions.tables[0], self._known_at_cells(samples), with_terms, settings
        )
        self._table = self._fixed_rewards()

        needs_actions = self.transitions.needs_actions or (
            spec.reward is not None and spec.coupling != "state"
        )
        needs_actions |= any(one.statistic.needs_actions for one in self.reward.terms.coefficients)
        terminal = (
            self.reward.arrivals.final
            * (np.arange(len(self._initial)) < spec.n_states)
            / max(spec.discount, 1e-9)
        )
        self.model = self._model(Batched(self._rewards), needs_actions, None if spec.stationary else terminal)

    def widened(self, table: Floats | Mask) -> Floats:
        """A table over the env's states, as one over the model's."""
        widths = ((0, 0), (0, int(self._has_final_state)), (0, 0))
        return np.pad(table.astype(np.float64), widths, constant_values=1 / table.shape[2])

    def findings(self) -> list[str]:
        """What the data have shown the model to depend on, in words."""
        found = [f"reward: {name}" for name in self.reward.findings]
        if self.transitions.depends_on_density:
            # Its slopes are linear, and what they miss also differs between the steps.
            return [*found, "transitions: the density"]
        return found + ["transitions: the step or the shock"] * self.transitions.depends_on_stage

    def _model(self, reward: RewardSource, needs_actions: bool, terminal: Floats | None) -> MeanFieldModel:
        spec, coupling = self._spec, "state_action" if needs_actions else "state"
        sizes = spec.timeline.horizon, self._initial, spec.n_actions
        return MeanFieldModel(
            *sizes, self._transition(), reward, coupling, None, terminal, spec.discount, spec.shocks
        )

    def _flow(self, batch: PopulationSamples, model_samples: float = np.inf) -> Floats:
        """The density (nodes, S) of a batch's population."""
        if not self._spec.stationary:
            return self.transitions.densities(batch, self._initial, self.stages, model_samples)
        return self._moves.crowd_of_table(batch.population.copy(), batch.densities[0]).present

    def _refined(
        self, batch: PopulationSamples, wide: PopulationSamples, model_samples: float
    ) -> PopulationSamples:
        """The transitions need the densities, and give better ones. Each round takes one such step.

        Where a density feeds on itself, as in an epidemic, full steps by the model alone would oscillate.
        """
        densities = self._flow(wide, model_samples)
        return replace(batch, densities=(batch.densities + densities[:, : self._spec.n_states]) / 2)

    def _transition(self) -> TransitionSource:
        fitted, stages = self.transitions, self.stages
        if not (fitted.depends_on_density or fitted.depends_on_stage):
            return fitted.tables[0]
        if stages.timeline.n_shocks:

            def under_shock(h: int, density: Floats, shock: int) -> csr_array | Floats:
                return fitted.at(int(stages.at(h, shock)), shock, density)

            return under_shock
        if fitted.depends_on_density:
            return lambda h, density: fitted.at(h, 0, density)
        return [fitted.sparse_at(h, 0, self._initial) for h in range(len(stages))]

    def _fixed_rewards(self) -> Floats:
        """(stages, S, A). What is paid on arrival is paid a step later, which comes to the same."""
        table, later = self.reward.table.copy(), self.stages.timeline.steps[self.stages.nodes] > 0
        table[later] += self.reward.arrivals.running[:, None] / max(self._spec.discount, 1e-9)
        return table

    def _rewards(self, steps: Ints, densities: Floats, shock: Ints | int = 0) -> Floats:
        stages, n_states = self.stages.at(steps, shock), self._spec.n_states
        nodes, occupancies = self.stages.nodes[stages], densities.reshape(*densities.shape[:2], -1)
        rewards = self._table[stages]
        self.reward.terms.add_to(rewards, self.stages.regimes[stages], occupancies)
        rewards[:, n_states:] = 0
        if self._spec.reward is not None:
            rewards[:, :n_states] += self._known(nodes, occupancies)
            # A known reward says which actions this density forbids, better than the masks seen at another.
            if not np.isfinite(rewards).all():
                return rewards
        return np.where(self.legal[nodes], rewards, -np.inf)

    def _known(self, nodes: Ints, occupancies: Floats) -> Floats:
        spec = self._spec
        assert spec.reward is not None
        playing = occupancies[:, : spec.n_states]
        return spec.reward.batch(nodes, playing.sum(axis=2) if spec.coupling == "state" else playing)

    def _known_at_cells(self, samples: StackedSamples) -> Floats | float:
        if self._spec.reward is None:
            return 0.0
        known = samples.at_cells(self._known(self.stages.nodes[samples.context_stages], samples.occupancies))
        # An action that was played was allowed, whatever the estimated density says.
        return np.where(np.isfinite(known), known, samples.rewards[samples.first_entries[:-1]])


def _start(spec: MeanFieldSpec, batches: Sequence[PopulationSamples], first_states: Floats) -> Floats:
    if spec.initial is not None:
        return spec.initial
    # N agents show only their own first states, which `first_states` has counted.
    shown = [
        batch.shown[0] for batch in batches if batch.shown is not None and not np.isnan(batch.shown[0, 0])
    ]
    if spec.n_agents is not None or not shown:
        return smoothed_start(first_states)
    return np.sum(shown, axis=0) / np.sum(shown)


class Uncertainty:
    """The error of each row's reward plus expected next value, with the next values taken as known."""

    def __init__(self, fitted: FittedModel, crowd: Crowd) -> None:
        following = _next_values(crowd)
        self._next_variances = np.empty(crowd.policy.shape)
        for node, values in enumerate(following):
            rows = crowd.rows.at(node)
            self._next_variances[node].flat = np.maximum(rows.expect(values**2) - rows.expect(values) ** 2, 0)
        # A row with few samples may lead anywhere, though they all led to one state.
        overall = (crowd.flow[1:] * following**2).sum(axis=1) + fitted.reward.spread**2
        self._unseen_variances = overall[:, None, None]
        self._sample_sizes = fitted.transitions.sample_sizes[fitted.stages.of_node]
        self._reward_variances = fitted.reward.variances[fitted.stages.of_node]
        self._reward_gains = self._reward_variances / (self._reward_variances + fitted.reward.noise + 1e-300)
        transitions = fitted.transitions.rows
        is_random = np.maximum.reduceat(transitions.table, transitions.starts[:-1]) < 0.99
        self._random_share = (np.count_nonzero(is_random) + 1) / (len(is_random) + 1)

    def bonus(self, visits: Floats) -> Floats:
        """(nodes, S, A) the standard errors after so many further visits, if any row may yet surprise."""
        return self._errors(visits, 1.0)

    def errors(self) -> Floats:
        """(nodes, S, A) the standard errors, if a visited row is no likelier to be random than the others."""
        return self._errors(
            np.zeros_like(self._sample_sizes), np.where(self._sample_sizes < 0.5, 1, self._random_share)
        )

    def _errors(self, visits: Floats, pseudo_counts: Floats | float) -> Floats:
        samples = 1 + self._sample_sizes + visits.sum(axis=0)
        by_transition = (self._next_variances + pseudo_counts * self._unseen_variances / samples) / samples
        return np.sqrt(by_transition + self._reward_variances / (1 + visits * self._reward_gains))


def _next_values(crowd: Crowd) -> Floats:
    """(nodes, S) the best return from each state that follows a node, less the crowd's mean of it."""
    following = crowd.timeline.values_ahead(crowd.q_values().max(axis=-1), crowd.terminal)
    return following - (crowd.flow[1:] * following).sum(axis=1, keepdims=True)
