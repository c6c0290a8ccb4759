"""What a model is trained towards. Its loss weighs outputs, classes and positions as its score does.

A loss of its own gets the numbers of the rows for targets, and looks up what it needs.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outlast import calling
from outlast.answers import are_probabilities, class_axis, is_known
from outlast.hardening.method import Mission
from outlast.scores import Reading, shares
from outlast.training.losses import Loss, as_outputs, checked_loss
from outlast.units import variances

_ROWS_TO_READ, _ROWS_FOR_VARIANCES = 64, 10_000
_SIGNS = 4  # Their weight: enough for a multi-label model to gain, and little enough for any other.


class Lesson(NamedTuple):
    """`targets` and a `loss` for `train`, and the `units` of parameters that carry those of a regression."""

    targets: Tensor
    loss: str | Loss
    units: dict[Tensor, Tensor]


def lesson(model: nn.Module, mission: Mission) -> Lesson:
    """Outputs that all lie in [0, 1] are probabilities, and others logits."""
    inputs, labels, reading = mission.inputs, mission.targets, mission.reading
    if reading is not None and reading.balanced:
        labels = None  # They would undo the model's own trade of false alarms for finds.
    # With labels, a few rows show what kind the outputs are.
    rows = slice(None) if labels is None else calling.spread(len(labels), _ROWS_TO_READ)
    outputs = calling.predict(model, calling.take(inputs, rows))
    reading = reading or Reading.of(outputs, labels)
    targets = reading.targets(inputs, outputs, labels)
    if reading.task == "regression":
        return Lesson(*_regression(targets, outputs.shape[1:], reading), _units(model, outputs))
    return Lesson(*_classification(targets, outputs, reading, imitates=labels is None), {})


def _regression(targets: Tensor, row: torch.Size, reading: Reading) -> tuple[Tensor, Loss]:
    checked_loss("squared", targets, row)
    targets = targets.reshape(len(targets), *row)
    wide = torch.promote_types(targets.dtype, torch.float32)
    sample = targets[calling.spread(len(targets), _ROWS_FOR_VARIANCES)]
    gains = variances(sample, reading.least_variances).rsqrt().to(wide)

    def loss(outputs: Tensor, rows: Tensor) -> Tensor:
        wanted = targets[rows]
        errors = torch.where(is_known(wanted), outputs - wanted, 0) * gains
        return errors.square().sum() / (2 * len(rows))

    return torch.arange(len(targets)), loss


def _units(model: nn.Module, outputs: Tensor) -> dict[Tensor, Tensor]:
    """The length of each row of links, in layers that are narrow enough to be a head."""
    width = outputs.shape[class_axis(outputs)] if outputs.ndim > 1 else 1
    units: dict[Tensor, Tensor] = {}
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and len(layer.weight) <= width:
            lengths = layer.weight.detach().flatten(1).double().norm(dim=1)
            lengths = lengths.where(lengths > 0, lengths.max() or 1)
            for each in layer.parameters(recurse=False):
                units[each] = lengths.reshape(-1, *[1] * (each.ndim - 1))
    return units


def _classification(
    labels: Tensor, outputs: Tensor, reading: Reading, imitates: bool
) -> tuple[Tensor, str | Loss]:
    yes_or_no = reading.says_yes_or_no(outputs)
    if are_probabilities(outputs):
        name, wanted = "squared", outputs
    elif yes_or_no:
        name, wanted = "binary_cross_entropy", outputs.sigmoid()
    elif imitates and not reading.confirmed:
        name, wanted = "either", outputs
    else:
        name, wanted = "cross_entropy", outputs.softmax(reading.axis)
    is_plain = not reading.balanced and (yes_or_no or reading.axis == -1) and is_known(labels).all()
    if is_plain and name != "either":  # Named losses have faster paths.
        return wanted if imitates else labels, name

    row = reading.by_answer(outputs).shape[1:]
    checked_loss("squared" if yes_or_no else "cross_entropy", labels, row)
    labels = labels.reshape(len(labels), *row[:-1])
    weights = (shares(labels, reading.balanced) * len(labels)).float()
    wanted = reading.by_answer(wanted) if imitates else labels

    def loss(outputs: Tensor, rows: Tensor) -> Tensor:
        counted = (own := weights[rows]) > 0
        losses = _LOSSES[name](reading.by_answer(outputs)[counted], wanted[rows][counted])
        return (losses * own[counted]).sum() / len(rows)

    return torch.arange(len(labels)), loss


def _squared(probabilities: Tensor, wanted: Tensor) -> Tensor:
    return (probabilities - as_outputs(wanted, probabilities.shape)).square().sum(-1) / 2


def _binary_cross_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    wanted = wanted.reshape(logits.shape).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(-1)


def _either(logits: Tensor, healthy: Tensor) -> Tensor:
    """Keeps both which logit is highest and which are above 0, as the model's user may read either."""
    highest = F.cross_entropy(logits, healthy.softmax(-1), reduction="none")
    return highest + _SIGNS * _binary_cross_entropy(logits, healthy.sigmoid())


# Each gives a loss for every answer, from outputs `[answers, classes]`.
_LOSSES: dict[str, Loss] = {
    "squared": _squared,
    "binary_cross_entropy": _binary_cross_entropy,
    "cross_entropy": partial(F.cross_entropy, reduction="none"),
    "either": _either,
}
