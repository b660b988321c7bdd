"""The game at a temperature τ, in which an agent also earns -τ log π(a|s), or -τ log(π / prior).

The prior's part, τ log prior(a|s), is an ordinary reward. So the passes need to know only the temperature.
"""

import numpy as np

from mf_envs import checks
from mf_envs.checks import Floats, Ints
from mf_envs.mean_field.models.model import MeanFieldModel, table_by_node
from mf_envs.mean_field.models.rewards import Reward, RewardTables
from mf_envs.policies import PolicyLike


class RewardWithPrior(Reward):
    """A reward plus `bonus` (nodes, S, A). That is -inf where the prior is zero, which forbids the action."""

    def __init__(self, reward: Reward, bonus: Floats) -> None:
        vars(self).update(vars(reward))
        self.bonus = bonus

    def batch(self, nodes: Ints, densities: Floats) -> Floats:
        rewards = super().batch(nodes, densities) + self.bonus[nodes]
        if (is_stuck := rewards.max(axis=-1) == -np.inf).any():
            i, state = np.argwhere(is_stuck)[0]
            step = self.timeline.steps[nodes[i]]
            raise ValueError(f"the prior has none of the allowed actions in state {state} at step {step}")
        return rewards

    def tables(self, nodes: Ints, densities: Floats) -> RewardTables:
        return RewardTables(self.batch(nodes, densities), np.arange(len(nodes)), self._zeros)


def regularised(model: MeanFieldModel, temperature: float, prior: PolicyLike = None) -> MeanFieldModel:
    """A copy of `model` whose crowds have this temperature. At zero it is the model itself.

    Scores and planners all begin here, so this is also where they catch up with an optimiser's changes.
    """
    if model.tensors is not None and model.tensors.is_trained and not model.temperature:
        model = model.refreshed()
    temperature = checks.real_number("temperature", temperature, 0)
    table = None if prior is None else _prior_table(model, prior)
    if temperature == 0:
        return model
    if table is None:
        return model._with(temperature=temperature)
    with np.errstate(divide="ignore"):
        bonus = np.broadcast_to(temperature * np.log(table), model.policy_shape)
    return model._with(temperature=temperature, reward=RewardWithPrior(model.reward, bonus))


def _prior_table(model: MeanFieldModel, prior: PolicyLike) -> Floats:
    table, shape = table_by_node(prior, model.timeline, model.n_states), model.policy_shape
    if table.shape not in (shape, (1, *shape[1:]), shape[1:], shape[2:]):
        raise ValueError(f"prior must have shape {shape}, {shape[1:]} or {shape[2:]}, got {table.shape}")
    return checks.distributions("prior", table)
