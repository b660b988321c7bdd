"""Mirror ascent and mirror descent on a GPU. A policy leaves it only to be reported."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from mf_agents.planning.mean_field import kernels
from mf_agents.planning.mean_field.auto.first_order import LARGEST_STEP, schedule
from mf_agents.planning.mean_field.auto.settings import DEFAULTS
from mf_agents.planning.mean_field.scale import RESOLUTION, ROUNDING
from mf_agents.planning.mean_field.search import (
    REGULARISED_TOLERANCE,
    RELATIVE_TOLERANCE,
    BaseSearch,
    jittered,
)
from mf_envs.checks import Floats
from mf_envs.mean_field.evaluation.device_crowd import DeviceCrowd
from mf_envs.mean_field.evaluation.tensors import TensorPass
from mf_envs.mean_field.models.model import MeanFieldModel
from mf_envs.policies import PolicyLike

# A policy is updated this many entries at a time, which bounds the memory of the intermediate results.
PIECE = 2**26


class DevicePoint:
    """A policy on the device, and its gap. It keeps no crowd, which would double its memory."""

    def __init__(self, engine: TensorPass, crowd: DeviceCrowd) -> None:
        self._engine, self.table, self.gap = engine, crowd.table, crowd.exploitability()
        if math.isnan(self.gap):
            raise FloatingPointError(
                "the values overflowed; scale the rewards down, or forbid actions by -inf"
            )

    @property
    def policy(self) -> Floats:
        return self.table.contiguous().numpy(force=True)

    @cached_property
    def value(self) -> float:
        return DeviceCrowd(self._engine, self.table).value()


class DeviceSearch(BaseSearch[DevicePoint]):
    """A search by one `method`, which yields the next policy whenever it is asked.

    Attributes:
        first_gap: The smaller gap of the uniform policy and of the best response to it. It stands in for
            the `scale`, since a best response takes no penalised action.
    """

    def __init__(
        self,
        model: MeanFieldModel,
        method: Callable[["DeviceSearch"], Iterator[Tensor]],
        start: PolicyLike,
        tolerance: float | None,
    ) -> None:
        self._engine = engine = TensorPass(model)
        crowd = DeviceCrowd.of(engine, None)
        response = DevicePoint(engine, DeviceCrowd(engine, crowd.response()))
        self.first_gap = min(crowd.exploitability(), response.gap)
        self._crowd = crowd if start is None else DeviceCrowd.of(engine, start)
        super().__init__(model, DevicePoint(engine, self._crowd))
        if method is ascend:
            self.best = self.better(self.best, response)
        share, least = (
            (REGULARISED_TOLERANCE, ROUNDING) if model.temperature else (RELATIVE_TOLERANCE, RESOLUTION)
        )
        scales = share * self.first_gap, least * abs(response.value)
        self.tolerance = max(filter(math.isfinite, (0.0, *scales))) if tolerance is None else tolerance
        self._tables = method(self)

    def latest_q(self) -> tuple[Tensor, Tensor]:
        """The latest policy and its Q-values, which the caller may overwrite. Its crowd is let go."""
        crowd = vars(self).pop("_crowd")
        return crowd.table, crowd.own(crowd.table)

    def advance(self) -> bool:
        self.is_broken = True
        if (table := next(self._tables, None)) is not None:
            self._crowd = DeviceCrowd(self._engine, table)
            self.accept(DevicePoint(self._engine, self._crowd))
        self.is_broken, self.exhausted = False, table is None
        return not self.exhausted

    def _score_by_other_rounding(self, best: DevicePoint) -> float | None:
        if self.model.transitions.fixed is not None:
            return None
        other = DeviceCrowd(self._engine, self._engine.tensor(jittered(best.policy))).exploitability()
        return None if self._is_same_gap(best.gap, other) else other


def descend(search: DeviceSearch, step_size: float = 1.0) -> Iterator[Tensor]:
    """`classic.mirror_descent`."""
    logits, shrinkage = None, 1 + step_size * search.model.temperature
    while True:
        table, q = search.latest_q()
        if logits is None:
            logits = (table / table.amax(dim=-1, keepdim=True)).clamp_(min=kernels.UNUSED).log_()
        logits.add_(q, alpha=step_size).div_(shrinkage)
        logits -= logits.amax(dim=-1, keepdim=True)
        table = logits.softmax(dim=-1)
        logits.masked_fill_(q == -torch.inf, math.log(kernels.UNUSED))
        del q
        yield table


def ascend(search: DeviceSearch) -> Iterator[Tensor]:
    """`first_order.MirrorAscent`, until the gap has not halved for a long time."""
    model, temperature = search.model, search.model.temperature
    settings = DEFAULTS.ascent if model.transitions.fixed is not None else DEFAULTS.switching_ascent
    patience = DEFAULTS.device_patience + DEFAULTS.patience_per_step * model.timeline.n_steps
    table, q = search.latest_q()
    # The worst action loses about twice what a random one does.
    q_spread = max(2 * search.first_gap / model.timeline.total_weight, temperature)
    q_spread = q_spread if 0 < q_spread < math.inf else 1.0
    step_sizes = torch.full_like(q[..., :1], settings.first_step / q_spread)
    velocity = torch.zeros_like(q, dtype=torch.float32)
    floor, largest_loss = settings.floor_share, q_spread * model.n_actions
    mark, marked_at, rows = search.best.gap, 0, max(1, PIECE // q[0].numel())

    for iteration in itertools.count():
        if search.best.gap < mark / 2:
            mark, marked_at = search.best.gap, iteration
        if iteration - marked_at > max(patience, marked_at):
            return
        share = search.latest.gap / (largest_loss * model.timeline.total_weight)
        floor = min(floor, settings.floor_share * max(share, 1e-16))
        parameters = *schedule(settings, iteration), floor, largest_loss
        for piece in (slice(first, first + rows) for first in range(0, len(q), rows)):
            _move(q[piece], table[piece], velocity[piece], step_sizes[piece], temperature, parameters)
        yield q
        table, q = search.latest_q()


def _move(
    q: Tensor,
    last: Tensor,
    velocity: Tensor,
    step_sizes: Tensor,
    temperature: float,
    parameters: tuple[float, ...],
) -> None:
    """As `first_order._move`: overwrite `q`, the Q-values of the `last` policy, with the next policy."""
    adaptation, momentum, momentum_after_overshoot, longest_move, floor, largest_loss = parameters
    if temperature:
        q -= temperature * last.clamp(min=1e-300).log()
    likeliest, leader = last.where(q > -torch.inf, -1).max(dim=-1, keepdim=True)
    gains = q - q.gather(-1, leader)
    mean_move = (last * velocity).sum(dim=-1, keepdim=True)
    uphill = (last * gains.clamp(min=-1e100) * (velocity - mean_move)).sum(dim=-1, keepdim=True).sign()
    step_sizes *= 1 + adaptation * uphill.where(uphill > 0, 2 * uphill)
    step_sizes.clamp_(max=1 / temperature if temperature else LARGEST_STEP)
    carried = torch.where(uphill > 0, momentum, momentum_after_overshoot)
    move = (carried * velocity + step_sizes * gains).clamp_(-longest_move, longest_move)
    lowest = floor * likeliest.clamp(min=1e-100)
    weights = last.maximum(lowest) * move.exp()
    is_free = (weights > lowest) & (gains > -torch.inf)
    velocity.copy_(move * is_free)
    weights = weights.where(is_free, lowest * largest_loss / (-gains).clamp(min=largest_loss))
    torch.div(weights, weights.sum(dim=-1, keepdim=True), out=q)
