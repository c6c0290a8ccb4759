"""Outputs that the user's own function compares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outlast.batches import Batch
from outlast.errors import InputError
from outlast.tasks.task import Task


@dataclass(frozen=True)
class Comparison(Task):
    """A row has changed if `function(healthy, faulty)` says so."""

    function: Callable[[Tensor, Tensor], Any]

    def changed(self, healthy: Tensor, faulty: Tensor) -> Tensor:
        changed = torch.as_tensor(self.function(healthy, faulty), device=faulty.device)
        if changed.dtype != torch.bool or changed.shape != faulty.shape[:1]:
            raise InputError(
                f"The prediction function must return one bool for each of the {len(faulty)} rows; "
                f"got {changed.dtype} of shape {list(changed.shape)}."
            )
        return changed

    @property
    def changed_if(self) -> str:
        return f"{getattr(self.function, '__name__', 'the function given')} says so"

    def targets(self, inputs: Batch, outputs: Tensor, labels: Any) -> Tensor:
        if labels is not None:
            raise InputError("A prediction function compares two outputs, so it cannot go with labels.")
        return outputs
