"""Ending a detector's trace at its head. Decoding, whose steps depend on the data, stays plain code."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outlast import batches
from outlast.batches import Batch
from outlast.campaigns.graph.capture import Uncapturable
from outlast.campaigns.outcomes import Judged
from outlast.campaigns.workload import Workload
from outlast.evaluation.model_copy import ModelCopy
from outlast.tasks.detection import Detection

# Beside computing so many bytes for one image, the model's own Python costs nothing, and resuming is as fast.
_LARGE_PASS = 2**24
_ROWS_RECORDED = 5


@dataclass(frozen=True)
class _Undecoded(Workload):
    def outputs(self, model_copy: ModelCopy, inputs: Batch) -> Tensor:
        return model_copy.run(inputs)  # type: ignore[no-any-return]

    def reference(self, healthy: Tensor) -> Any:
        return super().reference(self.task.read(healthy.clone(), healthy))

    def judge(self, outputs: Tensor, reference: Any, rows: Tensor) -> Judged:
        return super().judge(self.task.read(outputs.clone(), outputs), reference, rows)


def to_record(workload: Workload, model_copy: ModelCopy, memory: int) -> Workload:
    """The workload as the graph route should see it. Only a detector's differs, or is refused."""
    if batches.has_sizes(workload.inputs):
        raise Uncapturable("its images differ in size")
    if not isinstance(task := workload.task, Detection):
        return workload
    if task.decode and _ROWS_RECORDED * model_copy.row_bytes <= memory:
        rows = batches.each(torch.clone, batches.take(workload.inputs, slice(len(workload.sample))))
        if isinstance(head := model_copy.run(rows), Tensor) and len(head) == len(workload.sample):
            return _Undecoded(workload.model, workload.inputs, workload.targets, task, head)
    if model_copy.row_bytes > _LARGE_PASS:
        raise Uncapturable("its images are too large to repay recording it")
    return workload
