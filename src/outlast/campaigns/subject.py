"""What a campaign is run on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader

from outlast import calling
from outlast.answers import unlabelled_where
from outlast.calling import Inputs
from outlast.campaigns.outcomes import Criterion, Prediction
from outlast.errors import InputError
from outlast.faults.records import Target

type Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Subject:
    """The user's model, its inputs, their labels if any, and what counts as a changed prediction."""

    model: nn.Module
    inputs: Inputs
    labels: Tensor | None
    criterion: Criterion

    @classmethod
    def checked(
        cls, model: nn.Module, x: Any, labels: Any, prediction: Prediction, tolerance: float | None
    ) -> Subject:
        """The subject for the user's arguments."""
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module; got {type(model).__name__}.")
        if isinstance(x, DataLoader):
            x, own_labels = calling.as_data(x, model)
            if labels is not None and own_labels is not None:
                raise InputError("The DataLoader has labels of its own, so `labels` would be a second set.")
            labels = own_labels if labels is None and not callable(prediction) else labels
        inputs, labels = calling.as_data((x, labels), model)
        mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
        if mask is None or mask.all():
            return cls(model, inputs, labels, Criterion(prediction, tolerance))
        labels = None if labels is None else unlabelled_where(mask == 0, labels)
        return cls(model, inputs, labels, Criterion(prediction, tolerance, padded=True))

    def __len__(self) -> int:
        return calling.count(self.inputs)

    @property
    def weight_bytes(self) -> int:
        """The size of the model's parameters."""
        return sum(weight.nbytes for weight in self.model.parameters())

    def take(self, rows: Indices) -> Subject:
        """The same model on some of the rows, which are sorted and distinct."""
        is_range = rows[-1] - rows[0] < len(rows)
        chosen = slice(rows[0], rows[-1] + 1) if is_range else torch.from_numpy(rows)
        return replace(self, inputs=calling.take(self.inputs, chosen), labels=self._labels(chosen))

    def reference(self, healthy: Tensor, rows: Tensor | None = None) -> Tensor:
        """What to compare with, from the healthy outputs on some rows or on all."""
        return self.criterion.reference(healthy, len(self if rows is None else rows), self._labels(rows))

    def flags(self, outputs: Tensor, reference: Tensor, rows: Tensor | None = None) -> Tensor:
        """The outcomes of faulty outputs on some rows or on all."""
        return self.criterion.flags(outputs, reference, self._labels(rows))

    def _labels(self, rows: Tensor | slice | None) -> Tensor | None:
        return self.labels if self.labels is None or rows is None else self.labels[rows]


def require_timeless(targets: Sequence[Target]) -> None:
    """Refuse faults that would have no effect, since no time passes in a campaign."""
    if any(target.hits.uses("decay") for target in targets):
        raise InputError("Drift grows with time, and a campaign has none. Simulate it with `lifetime`.")
