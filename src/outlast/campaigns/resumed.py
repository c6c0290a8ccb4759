"""The route for detectors: the model's own code, resumed where the fault strikes.

Until then each module gives back what it gave in the healthy pass, without running. So nothing is assumed of
the steps that depend on the data, such as NMS, and each image may have its own size.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outlast.batches import Indices
from outlast.campaigns.calls import Call, HealthyPass, intercepted, shared
from outlast.campaigns.graph.layers import rounding_allowance
from outlast.campaigns.graph.propagation import HUGE
from outlast.campaigns.outcomes import RAN_PLAINLY, Outcomes
from outlast.campaigns.pairs import FaultBatch
from outlast.campaigns.strikes import Strikes, WeightPatches, in_force
from outlast.campaigns.workload import Workload
from outlast.errors import is_out_of_memory
from outlast.evaluation.model_copy import ModelCopy
from outlast.evaluation.tensors import alike, is_same
from outlast.tasks.detection import Detection

# The allowance is for a layer's sums on the whole. In the worst of an image's many places, rounding is more.
_WORST_PLACE = 8


class _Masked(BaseException):
    """The rest of a pass would be the healthy one. No `except Exception` in the model catches this."""


class ResumedRoute:
    """Takes one row at a time, and keeps the healthy pass over the last."""

    def __init__(self, model_copy: ModelCopy, workload: Workload, memory: int) -> None:
        self._model_copy, self._workload, self._memory = model_copy, workload, memory
        self._kept: tuple[int, HealthyPass | None] = -1, None

    def run(self, rows: Indices, fault_batches: Sequence[FaultBatch], outcomes: Outcomes) -> list[FaultBatch]:
        """Fill in the outcomes of pairs on a block of rows, and return those that it cannot follow."""
        for place, row in enumerate(rows.tolist()):
            own = self._workload.take(np.array([row]))
            for fault_batch in fault_batches:
                for fault, pairs in fault_batch.pairs.where(fault_batch.pairs.rows == place).by_fault():
                    with suppress(_Masked):
                        if (outputs := self._under(fault_batch.strikes, fault, row, own)) is None:
                            outcomes.record(pairs.ids, RAN_PLAINLY)
                        else:
                            reference = own.reference(outputs[0])
                            outcomes.record(pairs.ids, *own.judge(outputs[1], reference, pairs.rows * 0))
        return [each.narrowed(outcomes.flags[each.places] == RAN_PLAINLY) for each in fault_batches]

    def _under(
        self, strikes: Sequence[Strikes], fault: int, row: int, own: Workload
    ) -> tuple[Tensor, Tensor] | None:
        """The healthy outputs and those under one fault, if it can be followed."""
        if (healthy := self._healthy(row, own)) is None:
            return None
        resumption = _Resumption(self._model_copy, healthy, strikes, fault)
        if not resumption.is_seen:
            return None
        try:
            with in_force(strikes, fault):
                return healthy.outputs, resumption.outputs(own)
        except Exception as error:  # The plain route finds out whether the fault is to blame.
            if is_out_of_memory(error):
                raise
            self._kept = -1, None  # It may have been written to.
            return None

    def _healthy(self, row: int, own: Workload) -> HealthyPass | None:
        """None unless resuming it at its very end gives the same outputs."""
        if self._kept[0] != row:
            self._kept = row, None  # Freed first, so that two passes are never held at once.
            try:
                healthy = HealthyPass(self._model_copy, own, self._memory // 2)
                again = _Resumption(self._model_copy, healthy, [], 0).outputs(own)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return None
            own.reference(healthy.outputs)  # Refuses a NaN.
            self._kept = row, healthy if alike(healthy.outputs, again) else None
        return self._kept[1]


class _Resumption:
    """One faulty pass. While all is as in the healthy one, `_next` is the call that is due there."""

    def __init__(
        self, model_copy: ModelCopy, healthy: HealthyPass, strikes: Sequence[Strikes], fault: int
    ) -> None:
        self._model_copy, self._calls = model_copy, healthy.calls
        weights = [each for each in strikes if isinstance(each, WeightPatches)]
        self._struck = {each.key for each in strikes}
        self._can_rejoin = len(weights) == len(strikes)  # A fault in an output acts after its module's call.
        self._patch = weights[0].lone(fault) if len(strikes) == len(weights) == 1 else None
        self._is_moderate = bool(self._patch and self._patch.new.double().abs() < HUGE)
        readers = [k for k, call in enumerate(self._calls) if not self._struck.isdisjoint(call.uses)]
        self._last_reader = max(readers, default=0)
        self.is_seen = self._struck <= self._calls[0].reaches
        self._next: int | None = None if 0 in readers else 1

    def outputs(self, own: Workload) -> Tensor:
        """What the task reads of the pass."""
        with self._model_copy.fresh(), intercepted(model := self._model_copy.model, self._called):
            if self._is_moderate and isinstance(own.task, Detection):  # Else a doubtful box may be NaN.
                own.task.spare_doubtful_boxes(model)
            return own.predicted(model).clone()

    def _called(self, module: nn.Module, forward: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        place, self._next = self._next, None
        if place is None or place == len(self._calls) or (call := self._calls[place]).module is not module:
            return forward()
        if self._struck.isdisjoint(call.reaches) and call.is_kept:
            self._next = call.after
            return shared(call.output)[0]
        added = None
        if self._struck.isdisjoint(call.uses):
            self._next = place + 1
        elif (added := self._added(module, args)) and added.is_rounding:
            self._rejoin(call)
        output = added.to(call.output) if added and call.is_kept else forward()
        if self._next is None and self._can_rejoin and _are_equal(output, call.output):
            self._rejoin(call)
        return output

    def _rejoin(self, call: Call) -> None:
        """The fault has left no trace by the end of this call."""
        if call.after > self._last_reader:
            raise _Masked
        self._next = call.after

    def _added(self, layer: Any, args: tuple[Any, ...]) -> _Added | None:
        """What one changed weight adds to a plain layer's output, for the price of one channel."""
        if not (self._patch and len(args) == 1 and (product := _product(layer))):
            return None
        (stored, index, old, new), weight, x = self._patch, layer.weight.detach(), args[0]
        if not stored.is_set_to(weight):
            return None
        channel, place = divmod(index, weight[0].numel())
        row = weight[channel, None].clone(memory_format=torch.contiguous_format)
        change = torch.zeros_like(row)
        change.view(-1)[place], row.view(-1)[place] = new - old, old
        values = product(x, change)
        if values.itemsize < 4 or not change.isfinite().all():  # Short floats would be rounded twice.
            return None
        rounding = product(x.abs(), row.abs()) * (rounding_allowance(weight, len(weight)) * _WORST_PLACE)
        return _Added(values, 1 - weight.ndim, channel, bool((values.abs() <= rounding).all()))


class _Added(NamedTuple):
    values: Tensor
    axis: int
    channel: int
    is_rounding: bool

    def to(self, healthy: Tensor) -> Tensor:
        output = healthy.clone()
        output.narrow(self.axis, self.channel, 1).add_(self.values)
        return output


def _product(layer: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    if type(layer) is nn.Conv2d and (layer.groups, layer.padding_mode) == (1, "zeros"):
        return partial(F.conv2d, stride=layer.stride, padding=layer.padding, dilation=layer.dilation)
    return F.linear if type(layer) is nn.Linear else None


def _are_equal(output: Any, healthy: Any) -> bool:
    """Only a lone tensor is compared, since anything else may hold Python's numbers."""
    return isinstance(output, Tensor) and isinstance(healthy, Tensor) and is_same(output, healthy)
