"""Dividing the user's data into what is served and what is scored."""

import os
from dataclasses import replace
from typing import Any

import pandas as pd
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.errors import InputError
from outlast.examples import as_data
from outlast.files.data import load_alike, load_data
from outlast.files.dataset import Dataset, Schema
from outlast.files.recoding import recoded

_MOST_TEST_ROWS = 10_000
_NAMED = (str, os.PathLike, pd.DataFrame, Dataset)


def stream_and_test(
    data: Any, stream: Any, model: nn.Module | None, task: str | None, seed: int
) -> tuple[Dataset, Dataset]:
    """The rows to serve, which with no `model` also train the members, and the rows to score on."""
    whole = _as_dataset(data, model, task)
    if whole.targets is None and (task or whole.named_task) != "generation":  # Healthy texts will do.
        raise InputError("A life is measured against true targets, and the data has none.")
    if stream is not None:
        if not (isinstance(data, _NAMED) and isinstance(stream, _NAMED)):  # Arrays have no names to match.
            return _as_dataset(stream, model, task), whole
        if not isinstance(stream, Dataset):
            stream = load_alike(stream, whole, model)
        return _in_one_schema(_as_dataset(stream, model, task), whole, model)
    return whole.split(min(0.3 if model is None else 0.5, _MOST_TEST_ROWS / len(whole)), seed)


def _in_one_schema(served: Dataset, test: Dataset, model: nn.Module | None) -> tuple[Dataset, Dataset]:
    """Members that are still to be trained take the stream's columns, and the categories of both."""
    if model is None:
        test = recoded(test, served.schema, may_add=True)
    else:
        test = recoded(test, Schema.of(model) or Schema())
    return recoded(served, test.schema), test


def _as_dataset(data: Any, model: nn.Module | None, task: str | None) -> Dataset:
    if isinstance(data, str | os.PathLike | pd.DataFrame):
        data = load_data(data, task=task, model=model)
    inputs, targets = as_data(data, model)
    if isinstance(data, Dataset):
        return replace(data, inputs=inputs, targets=targets)
    return (
        Dataset(inputs, targets)
        if model is not None or targets is None
        else _for_training(inputs, targets, task)
    )


def _for_training(inputs: Batch, targets: Any, task: str | None) -> Dataset:
    """Integers and a column of 0 and 1 are classes, and other floats values, unless the `task` is named."""
    inputs = batches.each(Tensor.float, inputs)
    if task not in (None, "classification", "multilabel", "regression") or not isinstance(targets, Tensor):
        raise InputError("Outlast trains networks for classes, labels or values alone. Pass your own model.")
    is_yes_or_no = targets.numel() == len(targets) and ((targets == 0) | (targets == 1)).all()
    if task == "regression" or (task is None and targets.is_floating_point() and not is_yes_or_no):
        return Dataset(inputs, targets.float().reshape(len(targets), -1))
    if task == "multilabel":
        return Dataset(inputs, targets.long().reshape(len(targets), -1), named_task=task)
    if (
        targets.numel() != len(targets)
        or (targets % 1).any()
        or not 0 <= targets.min() <= targets.max() < len(targets)
    ):
        raise InputError("Classes must be numbered from 0, one to a row. For others, pass the task.")
    return Dataset(
        inputs, targets.long().flatten(), Schema(classes=tuple(map(str, range(int(targets.max()) + 1))))
    )
