"""Turning a column of answers into class indices or real numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast.errors import InputError, listing
from outlast.files.dataset import Schema
from outlast.files.text import TextColumn, plain_key

# Whole numbers are taken for classes if there are at most this many different ones.
MOST_NUMBERED_CLASSES = 20


@dataclass(frozen=True)
class Expected:
    """What the user or the model says of the targets."""

    task: str | None = None
    classes: tuple[str, ...] = ()  # The model's own names for its outputs.
    has_model: bool = False
    layout: Schema = field(default_factory=Schema)  # The columns and the target that a table is to supply.


def as_targets(
    values: TextColumn | NDArray[Any], what: str, expected: Expected
) -> tuple[Tensor, tuple[str, ...]]:
    """The targets, and the names of their classes, of which regression has none."""
    if isinstance(values, TextColumn):
        if expected.task == "regression":
            raise InputError(f"Regression needs numbers, but {what} holds text: {listing(values.names, 5)}.")
        return _classes(values, what, expected)
    if expected.task == "regression" or (expected.task is None and not _look_like_classes(values)):
        shape = values.shape if expected.has_model and values.ndim > 2 else (len(values), -1)
        return torch.from_numpy(values.astype(np.float32).reshape(shape)), ()
    if values.size != len(values):
        if expected.has_model and not (values % 1).any():
            return torch.from_numpy(values.astype(np.int64)), ()
        raise InputError(
            f"Classification needs one label a row, or whole numbers and --model, but {what} has the shape "
            f"{values.shape}."
        )
    numbers = np.unique(values)
    codes = np.searchsorted(numbers, values.ravel())
    names = tuple(np.format_float_positional(number, trim="-") for number in numbers.astype(float))
    return _classes(TextColumn(codes, names), what, expected, are_numbers=True)


def describe(what: str, targets: Tensor, classes: Sequence[str]) -> str:
    """A sentence on how the targets were read."""
    if classes:
        return f"The target is {what}, read as {len(classes)} classes: {listing(classes, 10)}."
    kind = "numbers to predict (regression)" if targets.is_floating_point() else "several labels to a row"
    return f"The target is {what}, read as {kind}."


def _look_like_classes(values: NDArray[Any]) -> bool:
    if values.size != len(values) or (values % 1).any():
        return False
    distinct = len(np.unique(values))
    return distinct <= min(MOST_NUMBERED_CLASSES, max(2, len(values) / 2))


def _classes(
    labels: TextColumn, what: str, expected: Expected, *, are_numbers: bool = False
) -> tuple[Tensor, tuple[str, ...]]:
    known = {plain_key(name): place for place, name in enumerate(expected.classes)}
    strangers = [name for name in labels.names if plain_key(name) not in known]
    are_indices = all(name.isdecimal() and len(name) < 7 for name in labels.names)
    if not strangers:
        places, classes = [known[plain_key(name)] for name in labels.names], expected.classes
    elif expected.has_model and are_indices and not any(map(str.isdecimal, expected.classes)):
        places = [int(name) for name in labels.names]
        classes = expected.classes or tuple(map(str, range(max(places) + 1)))
    elif known:
        raise InputError(
            f"The model does not know the class {strangers[0]!r} in {what}. "
            f"It knows: {listing(expected.classes)}."
        )
    elif expected.has_model and not are_numbers:
        classes = tuple(sorted(labels.names))  # Capitals first, as scikit-learn and torchvision number them.
        places = np.searchsorted(classes, labels.names).tolist()
    else:
        places, classes = list(range(len(labels.names))), labels.names
    if len(classes) < 2 and not expected.has_model:
        raise InputError(f"There is only one class in {what}: {classes[0]!r}.")
    return torch.from_numpy(np.array(places, np.int64)[labels.codes]), classes
