"""From a learner's answer to its report: the one place that decides what counts as a certificate."""

import math
from collections.abc import Mapping

from mf_agents.core.results import Report, Status
from mf_agents.mean_field.goodness_of_fit import FitTest
from mf_agents.mean_field.plans import BoundedPolicy
from mf_envs.policies import TabularPolicy


def record(phase: str, answer: BoundedPolicy, survivors: int) -> dict[str, object]:
    """An entry of the history."""
    return {
        "phase": phase,
        "bound": None if math.isinf(answer.bound) else answer.bound,
        "survivors": survivors,
    }


def report_of(
    answer: BoundedPolicy, fit: FitTest, rejected: bool, covers_truth: bool, figures: Mapping[str, object]
) -> Report:
    """`covers_truth` says that the answer's set holds the truth, if the class does, at level delta."""
    policy, details = TabularPolicy(answer.table), {**figures, "epsilon": answer.epsilon}
    if rejected:
        return Report(policy, Status.CLASS_REJECTED, details=details)
    if math.isinf(answer.bound):
        return Report(policy, details=details)
    if not fit.passed:
        reason = (
            f"The test of fit has had {fit.spent} of its {fit.size} samples, and nothing is certified "
            "before it ends. Give it more budget to go on."
        )
        return Report(policy, Status.BUDGET, None, answer.bound, details, reason)
    proven = covers_truth and answer.exact
    status, reason = Status.BUDGET, ""
    if answer.bound <= answer.epsilon:
        status = Status.CONVERGED if proven else Status.ESTIMATED
    elif answer.stalled:
        status = Status.STALLED
        reason = (
            f"The gap stays at {answer.bound:.3g}, above epsilon = {answer.epsilon:.3g}, and more samples "
            "will not help. Raise epsilon or planner_iterations, or refine a literal bridge's grid."
        )
    certificate, estimate = (answer.bound, None) if proven else (None, answer.bound)
    return Report(policy, status, certificate, estimate, details, reason)
