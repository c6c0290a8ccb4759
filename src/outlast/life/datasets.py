"""Dividing the user's data into what is served and what is scored."""

import os
from dataclasses import replace
from typing import Any

import pandas as pd
from torch import Tensor, nn

from outlast import calling
from outlast.errors import InputError
from outlast.files.data import load_alike, load_data
from outlast.files.dataset import Dataset, Schema
from outlast.files.recoding import recoded
from outlast.hardening.rows import answers, labels_unless_fitted

_MOST_TEST_ROWS = 10_000
_NAMED = (str, os.PathLike, pd.DataFrame, Dataset)
_SAMPLE = slice(256)


def stream_and_test(data: Any, stream: Any, model: nn.Module | None, seed: int) -> tuple[Dataset, Dataset]:
    """The rows to serve, which with no `model` also train the members, and the rows to score on."""
    whole = _as_dataset(data, model)
    if whole.targets is None:
        raise InputError("A life is measured against true targets, and the data has none.")
    if stream is not None:
        if not (isinstance(data, _NAMED) and isinstance(stream, _NAMED)):  # Arrays have no names to match.
            return _as_dataset(stream, model), whole
        if not isinstance(stream, Dataset):
            stream = load_alike(stream, whole, model)
        return _in_one_schema(_as_dataset(stream, model), whole, model)
    return whole.split(min(0.3 if model is None else 0.5, _MOST_TEST_ROWS / len(whole)), seed)


def _in_one_schema(served: Dataset, test: Dataset, model: nn.Module | None) -> tuple[Dataset, Dataset]:
    """Members that are still to be trained take the stream's columns, and the categories of both."""
    if model is None:
        test = recoded(test, served.schema, may_add=True)
    else:
        test = recoded(test, Schema.of(model) or Schema())
    return recoded(served, test.schema), test


def _as_dataset(data: Any, model: nn.Module | None) -> Dataset:
    if isinstance(data, str | os.PathLike | pd.DataFrame):
        data = load_data(data, model=model)
    if isinstance(data, Dataset):
        inputs, targets = calling.as_data(data, model)
        if targets is not None and data.told_task in (None, "classification"):
            labels = _as_classes(inputs, targets, model)
            # A file's reader has settled all but several labels to a row.
            targets = labels if labels.numel() > len(labels) else targets
        return replace(data, inputs=inputs, targets=targets)
    inputs, targets = calling.as_data(data, model)
    if targets is None:
        return Dataset(inputs)
    targets = _as_classes(inputs, targets, model)
    return _for_training(inputs, targets) if model is None else Dataset(inputs, targets)


def _as_classes(inputs: calling.Inputs, targets: Tensor, model: nn.Module | None) -> Tensor:
    """Targets that are all 0 or 1 are labels, even as floats: in one column, one-hot, or several to a row."""
    if not ((targets == 0) | (targets == 1)).all():
        return targets
    if model is None:
        if targets.numel() == len(targets):
            return targets.long()
        return targets.argmax(-1) if (targets.sum(-1) == 1).all() else targets
    return labels_unless_fitted(targets, answers(model, calling.take(inputs, _SAMPLE)))


def _for_training(inputs: calling.Inputs, targets: Tensor) -> Dataset:
    inputs = calling.each(Tensor.float, inputs)
    if targets.is_floating_point():
        return Dataset(inputs, targets.float().reshape(len(targets), -1))
    if targets.numel() != len(targets) or not 0 <= targets.min() <= targets.max() < len(targets):
        raise InputError("Classes must be numbered from 0, one to a row. For regression, give floats.")
    return Dataset(inputs, targets.flatten(), Schema(classes=tuple(map(str, range(int(targets.max()) + 1)))))
