"""Outputs that the user's own function compares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outlast import batches
from outlast.batches import Batch
from outlast.errors import InputError
from outlast.heads import heads_of
from outlast.tasks.task import Task


@dataclass(frozen=True)
class Comparison(Task):
    """A row has changed if `function(healthy, faulty)` says so. Several outputs come to it as a dict."""

    function: Callable[[Any, Any], Any]

    def read(self, output: Any, inputs: Batch) -> Any:
        if len(heads := heads_of(output)) < 2:
            return super().read(output, inputs)
        return {name: Task.read(self, head, inputs) for name, head in heads.items()}

    def changed(self, healthy: Any, faulty: Any) -> Tensor:
        first = batches.tensors(faulty)[0]
        changed = torch.as_tensor(self.function(healthy, faulty), device=first.device)
        if changed.dtype != torch.bool or changed.shape != first.shape[:1]:
            raise InputError(
                f"The prediction function must return one bool for each of the {len(first)} rows; "
                f"got {changed.dtype} of shape {list(changed.shape)}."
            )
        return changed

    @property
    def changed_if(self) -> str:
        return f"{getattr(self.function, '__name__', 'the function given')} says so"

    def targets(self, inputs: Batch, outputs: Any, labels: Any) -> Any:
        if labels is not None:
            raise InputError("A prediction function compares two outputs, so it cannot go with labels.")
        return outputs
