"""From a learner's answer to its report: the one place that decides what counts as a certificate."""

import math
from collections.abc import Mapping

from mf_agents.core.results import Report, Status
from mf_agents.core.specs import MeanFieldSpec
from mf_agents.mean_field.goodness_of_fit import FitTest
from mf_agents.mean_field.plans import BoundedPolicy
from mf_agents.mean_field.settings import ModelClass
from mf_envs.mean_field.classes.finite import FiniteClass
from mf_envs.policies import TabularPolicy


def record(phase: str, answer: BoundedPolicy, survivors: int) -> dict[str, object]:
    """An entry of the history."""
    bound = None if math.isinf(answer.bound) else answer.bound
    return {"phase": phase, "bound": bound, "survivors": survivors}


def why_unproven(spec: MeanFieldSpec, model_class: ModelClass) -> str:
    """Why no bound over this class's confidence set is a certificate; empty if one can be."""
    if not isinstance(model_class, FiniteClass):
        return "it is the worst gap over a few samples of a continuous class"
    if spec.continuous:
        return "it is the gap on the model's grid, and leaves out the discretisation error"
    if spec.n_agents is not None:
        return f"the class describes infinitely many agents, and the env has {spec.n_agents:,}"
    return ""


def report_of(
    answer: BoundedPolicy,
    fit: FitTest,
    rejected_by: str,
    model_class: ModelClass,
    unproven: str,
    figures: Mapping[str, object],
    cut_short: bool = False,
) -> Report:
    """`rejected_by` names the data that refuted the class, if any did, and `unproven` is `why_unproven`.

    With `cut_short`, the algorithm has not ended although its answer may be settled.
    """
    name, bound, epsilon = model_class.describe(), answer.bound, answer.epsilon
    policy, details = TabularPolicy(answer.table), {**figures, "epsilon": epsilon, "model_class": name}
    if rejected_by:
        reason = f"No model in the class ({name}) fits the {rejected_by} that were seen. Use a wider class."
        return Report(policy, Status.CLASS_REJECTED, details=details, reason=reason)
    if math.isinf(bound):
        return Report(policy, Status.STALLED if answer.stalled else Status.BUDGET, details=details)

    if not fit.finished:
        unproven = f"the test of fit has not ended after {fit.spent:,} samples"
    elif fit.gave_up:
        unproven = "the test of fit could not visit the rows that decide it often enough"
    elif not answer.exact:
        unproven = unproven or "it rests on local search, or rounding decides it"
    if unproven:
        reason = (
            f"The gap is estimated at {bound:.3g} within the class ({name}). This is not proven: {unproven}."
        )
    else:
        reason = (
            f"The gap is certified to be at most {bound:.3g}, if the class ({name}) holds the true model."
        )

    if cut_short or not fit.finished or not answer.settled:
        status, advice = Status.BUDGET, f"The target is {epsilon:.3g}. Give it more budget to go on."
    elif bound <= epsilon:
        status, advice = (
            Status.ESTIMATED if unproven else Status.CONVERGED,
            f"That meets the target, {epsilon:.3g}.",
        )
    else:
        status = Status.STALLED
        advice = (
            f"More samples will not bring it down to epsilon = {epsilon:.3g}. Raise epsilon or "
            "planner_iterations, or refine a literal bridge's grid."
        )
    certificate, estimate = (None, bound) if unproven else (bound, None)
    return Report(policy, status, certificate, estimate, details, f"{reason} {advice}")
