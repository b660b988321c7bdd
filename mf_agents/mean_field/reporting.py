"""From a learner's verdict to its report: the one place that decides what counts as a certificate."""

import math
from typing import Any

from mf_agents.core.results import Report, Status
from mf_agents.core.specs import MeanFieldSpec
from mf_agents.mean_field.fit_test import FitTest
from mf_agents.mean_field.selection import Verdict
from mf_envs.policies import TabularPolicy


def report_of(
    spec: MeanFieldSpec,
    verdict: Verdict | None,
    fit: FitTest,
    rejected: bool,
    covers_truth: bool,
    details: dict[str, Any],
) -> Report:
    """`covers_truth` says that the verdict's set holds the truth, if the class does, at level delta."""
    if verdict is None:
        policy = TabularPolicy.uniform(*spec.policy_shape)
    else:
        policy, details = TabularPolicy(verdict.table), details | {"epsilon": verdict.epsilon}
    if rejected:
        return Report(policy, Status.CLASS_REJECTED, details=details)
    if verdict is None or math.isinf(verdict.bound):
        return Report(policy, details=details)
    if not fit.passed:
        reason = (
            f"The test of fit has had {fit.spent} of its {fit.size} samples, and nothing is certified "
            "before it ends. Give it more budget to go on."
        )
        return Report(policy, Status.BUDGET, None, verdict.bound, details, reason)
    proven = covers_truth and verdict.exact
    status, reason = Status.BUDGET, ""
    if verdict.bound <= verdict.epsilon:
        status = Status.CONVERGED if proven else Status.ESTIMATED
    elif verdict.stalled:
        status = Status.STALLED
        reason = (
            f"The gap stays at {verdict.bound:.3g}, above epsilon = {verdict.epsilon:.3g}, and more samples "
            "will not help. Raise epsilon or planner_iterations, or refine a literal bridge's grid."
        )
    certificate, estimate = (verdict.bound, None) if proven else (None, verdict.bound)
    return Report(policy, status, certificate, estimate, details, reason)
