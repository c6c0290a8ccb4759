"""What counts as a changed prediction, and the flags that say what became of a (fault, input) pair."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from outlast import calling
from outlast.answers import class_axis, finite_rows, is_known, require_clear_positions, surely_finite
from outlast.calling import Inputs
from outlast.errors import InputError, require_choice, require_positive

CHANGED, NON_FINITE, LOST, GAINED, WITHOUT_EFFECT, UNUSED, RAN_PLAINLY = (1 << bit for bit in range(7))

type Flags = NDArray[np.uint8]
type Prediction = str | Callable[[Tensor, Tensor], Tensor]

_MEANINGS = {
    "class": "its highest-scoring class differs (at any position, if it has several)",
    "next-token": "the most likely token after its last unpadded position differs",
    "logit": "any output is on the other side of 0",
    "probability": "any output is on the other side of 0.5",
}


@dataclass(frozen=True)
class Criterion:
    """Compares a faulty model's outputs with the healthy model's, and with labels."""

    prediction: Prediction = "class"
    tolerance: float | None = None
    padded: bool = False  # Whether the inputs have an `attention_mask` that hides some positions.

    def __post_init__(self) -> None:
        if not callable(self.prediction):
            require_choice("prediction", self.prediction, _MEANINGS)
        if self.tolerance is not None:
            require_positive("tolerance", self.tolerance)
            if self.prediction != "class":
                raise InputError("A tolerance is for regression. Give it or `prediction`, not both.")

    def __str__(self) -> str:
        if self.tolerance is not None:
            return f"any output moves by more than {self.tolerance:g}"
        if callable(self.prediction):
            return f"{getattr(self.prediction, '__name__', 'the function given')} says so"
        return _MEANINGS[self.prediction]

    @property
    def picks_highest(self) -> bool:
        """Whether a prediction is the place of the highest score."""
        return self.tolerance is None and self.prediction in ("class", "next-token")

    def answer(self, model: nn.Module, inputs: Inputs) -> Tensor:
        """The part of the model's output that is judged."""
        returned = calling.forward(model, inputs)
        if self.picks_highest and (name := _name_of_features(returned)):
            raise InputError(
                f"The model returns {name} and no logits, so it has no classes to change. Give a tolerance "
                "for how far those values may move, or a model with a head."
            )
        output = calling.with_rows(calling.main_output(returned), calling.count(inputs))
        mask = self._padding_mask(inputs, output)
        if self.prediction != "next-token":
            if mask is None:
                return output
            return output.masked_fill((mask == 0)[..., None] if output.ndim == 3 else mask == 0, 0)
        if output.ndim != 3:
            raise InputError(
                f"Next-token prediction needs outputs [rows, positions, tokens]; got {list(output.shape)}."
            )
        if mask is None:
            return output[:, -1]
        last = ((mask != 0) * torch.arange(mask.shape[1], device=mask.device)).argmax(1)
        return output[torch.arange(len(output), device=last.device), last]

    def reference(self, healthy: Tensor, rows: int, labels: Tensor | None) -> Tensor:
        """What is kept of the healthy outputs to compare others with, once all that can be is checked."""
        if healthy.shape[:1] != (rows,):
            raise InputError(
                f"The model gave an output of shape {list(healthy.shape)} for {rows} inputs. "
                "It must have a row for each input."
            )
        if not _finite(healthy).all():
            raise InputError(
                "The healthy model's output holds a NaN or an infinity, so no fault can be blamed."
            )
        reference = self._predicted(healthy)
        if labels is not None and self.tolerance is None and not callable(self.prediction):
            self._require_classes(healthy, labels[is_known(labels)])
        if labels is not None or callable(self.prediction):
            self.flags(healthy, reference, labels)
        return reference

    def flags(self, outputs: Tensor, reference: Tensor, labels: Tensor | None) -> Tensor:
        """For each row, the sum of those of CHANGED, NON_FINITE, LOST and GAINED that apply."""
        finite, predicted = _finite(outputs), self._predicted(outputs)
        flags = (self._differ(reference, predicted) | ~finite) * CHANGED + ~finite * NON_FINITE
        if labels is not None:
            was_right, is_right = self._right(reference, labels), self._right(predicted, labels) & finite
            flags += (was_right & ~is_right) * LOST + (is_right & ~was_right) * GAINED
        return flags.to(torch.uint8)

    def count_right(self, outputs: Tensor, labels: Tensor) -> int:
        """How many answers are finite and fit their labels. An answer is a class, or else a whole row."""
        predicted = self._predicted(outputs)
        if self.picks_highest:
            right = (predicted == labels.reshape(predicted.shape)).reshape(len(outputs), -1)
        else:
            right = self._right(predicted, labels)
        return int((right if surely_finite(outputs) else right[_finite(outputs)]).count_nonzero())

    def _padding_mask(self, inputs: Inputs, output: Tensor) -> Tensor | None:
        """The attention mask, if the output has an answer for each of its positions."""
        mask = inputs["attention_mask"] if self.padded and isinstance(inputs, dict) else None
        if mask is None or output.shape[:2] != mask.shape:
            return None
        if self.tolerance is not None:
            require_clear_positions(inputs, output)
        says_yes_or_no = output.ndim == 2 and self.prediction in ("logit", "probability")
        return mask if output.ndim == 3 or says_yes_or_no else None

    def _require_classes(self, healthy: Tensor, labels: Tensor) -> None:
        classes = healthy.shape[class_axis(healthy)] if self.picks_highest else 2
        is_outside = (labels < 0) | (labels >= classes)
        if (labels % 1).any() or (healthy.is_floating_point() and is_outside.any()):
            raise InputError(
                f"The model has {classes} classes, but the labels run from {labels.min():g} to "
                f"{labels.max():g}. For regression, give a tolerance."
            )

    def _predicted(self, outputs: Tensor) -> Tensor:
        if self.tolerance is not None or callable(self.prediction) or not outputs.is_floating_point():
            return outputs
        if self.prediction in ("logit", "probability"):
            return outputs > (0.5 if self.prediction == "probability" else 0)
        axis = class_axis(outputs)
        if outputs.ndim < 2 or outputs.shape[axis] < 2:
            raise InputError(
                "The model has one output, so there is no highest-scoring class. Give a tolerance for "
                'regression, or the prediction "logit" or "probability" for two classes.'
            )
        return outputs.max(axis).indices

    def _differ(self, reference: Tensor, predicted: Tensor) -> Tensor:
        if callable(self.prediction):
            differ = torch.as_tensor(self.prediction(reference, predicted), device=predicted.device)
            if differ.dtype != torch.bool or differ.shape != predicted.shape[:1]:
                raise InputError(
                    f"The prediction function must return one bool for each of the {len(predicted)} rows; "
                    f"got {differ.dtype} of shape {list(differ.shape)}."
                )
            return differ
        if self.tolerance is None:
            return _any_in_row(predicted != reference)
        return _any_in_row((predicted - reference).abs() > self.tolerance)

    def _right(self, predicted: Tensor, labels: Tensor) -> Tensor:
        if callable(self.prediction) or labels.numel() != predicted.numel():
            raise InputError(
                f"Labels of shape {list(labels.shape[1:])} for each row do not fit these predictions. "
                "Give a class for each prediction or, with a tolerance, a value for each output."
            )
        labels = labels.reshape(predicted.shape)
        if self.tolerance is None:
            labels = labels.where(is_known(labels), predicted)
        return ~self._differ(labels, predicted)


def _name_of_features(returned: object) -> str | None:
    """The name of a model's main output, if that says that it holds features and not scores."""
    if not isinstance(returned, Mapping) or "logits" in returned:
        return None
    name = str(next(iter(returned), ""))
    return name if any(word in name for word in ("hidden", "embed", "feature", "pooler")) else None


def _any_in_row(marks: Tensor) -> Tensor:
    return marks if marks.ndim == 1 else marks.flatten(1).any(1)


def _finite(outputs: Tensor) -> Tensor:
    if surely_finite(outputs):
        return outputs.new_ones(len(outputs), dtype=torch.bool)
    return finite_rows(outputs.reshape(len(outputs), -1))
