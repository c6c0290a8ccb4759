"""The losses that a rule can name, which the kernel has too. Classes lie along the last axis."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outlast import batches
from outlast.batches import Batch
from outlast.errors import InputError
from outlast.tasks.classification import Classification
from outlast.tasks.padding import UNLABELLED
from outlast.tasks.task import squeezed

type Loss = Callable[[Tensor, Tensor], Tensor]

_ONE_OUTPUT = Classification(padded=False)  # It serves only to unwrap an output.


def as_outputs(targets: Tensor, shape: torch.Size) -> Tensor:
    """Targets in the `shape` of the outputs. Labels become one-hot rows, unless there is one output."""
    if targets.numel() == shape.numel():
        return targets.reshape(shape)
    return torch.zeros(shape, device=targets.device).scatter_(-1, targets.reshape(*shape[:-1], 1), 1)


def _cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    scores = outputs.flatten(end_dim=-2)
    return F.cross_entropy(scores, targets.reshape(scores.shape if targets.is_floating_point() else -1))


def _binary_cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    wanted = as_outputs(targets, outputs.shape).to(outputs.dtype)
    return F.binary_cross_entropy_with_logits(outputs, wanted, reduction="sum") / len(outputs)


def _squared(outputs: Tensor, targets: Tensor) -> Tensor:
    wanted = as_outputs(targets, outputs.shape).to(outputs.dtype)
    return F.mse_loss(outputs, wanted, reduction="sum") / (2 * len(outputs))


LOSSES: dict[str, Loss] = {
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
    "squared": _squared,
}


def rule_objective(loss: str | Loss | None, targets: Batch) -> Callable[[nn.Module, Batch, Any], Tensor]:
    """A rule's loss on a model's one output. A name is checked against all `targets` at the first step."""

    def objective(model: nn.Module, inputs: Batch, wanted: Any) -> Tensor:
        nonlocal loss
        outputs = _ONE_OUTPUT.read(_ONE_OUTPUT.run(model, inputs), inputs)
        if not callable(loss):
            loss = LOSSES[checked_loss(loss, batches.tensors(targets)[0], outputs.shape[1:])]
        return loss(outputs, wanted)

    return objective


def checked_loss(name: str | None, targets: Tensor, row: torch.Size) -> str:
    """The name of the loss to use, once `targets` are known to suit it and outputs whose rows are `row`."""
    labels = not targets.is_floating_point()
    name = name or ("cross_entropy" if labels else "squared")
    classes, given = row[-1] if row else 1, squeezed(targets.shape[1:])
    if name == "cross_entropy" and classes == 1:
        raise InputError(
            "Cross-entropy needs an output for each class, and the model has one output. "
            'Choose loss="binary_cross_entropy" if that is a logit, and "squared" if it is a probability. '
            "For regression, pass floats."
        )
    if labels and classes > 1 and given == squeezed(row[:-1]):
        known = (targets >= 0) & (targets < classes) | (targets == UNLABELLED) & (name == "cross_entropy")
        if not known.all():
            raise InputError(
                f"The model has {classes} outputs, so labels run from 0 to {classes - 1}; "
                f"got {int(targets[~known][0])}."
            )
    elif given != squeezed(row) or (labels and name == "cross_entropy"):
        raise InputError(
            f"Each row of the targets holds {'labels' if labels else 'floats'} of shape "
            f"{tuple(targets.shape[1:])}, but the model puts out {tuple(row)}. "
            "Give whole-number labels or a float for every output, or pass a task."
        )
    elif name != "squared" and not (targets.min() >= 0 and targets.max() <= 1):
        raise InputError(f"The targets of {name} are probabilities or memberships, from 0 to 1.")
    return name
