"""The rows that `harden` is given: what their targets mean, and which of them serve what."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outlast import calling
from outlast.answers import are_probabilities, class_axis
from outlast.errors import InputError, require_choice
from outlast.scores import TASKS, Reading, task_of

_MOST_SCORED, _MOST_FOR_CHOOSING = 2000, 1000
_TEST_ROWS_TO_SHARE = 300
_WHICH_TASK = 'say what the outputs are: task (--task) is "classification", "multilabel" or "regression".'


@dataclass(frozen=True)
class Rows:
    """Inputs, with targets that suit the `reading`. With none, a model's own answers stand in for them."""

    inputs: calling.Inputs
    targets: Tensor | None
    reading: Reading

    @classmethod
    def read(cls, data: Any, model: nn.Module, task: str | None) -> Rows:
        """The user's data. The task follows from the targets, where they leave no doubt."""
        inputs, targets = calling.as_data(data, model)
        task = _evident_task(targets) if task is None else task
        require_choice("task", task, TASKS)
        outputs = answers(model, calling.take(inputs, slice(2)))
        if targets is not None and task == "regression":
            targets = targets if targets.is_floating_point() else targets.to(outputs.dtype)
        elif targets is not None:
            targets = as_labels(targets, outputs, may_be_one_hot=task != "multilabel")
        return cls(inputs, targets, Reading.of(outputs, targets, task))

    def __len__(self) -> int:
        return calling.count(self.inputs)

    def hold_out(self, one_in: int, most: int, seed: int) -> tuple[Rows, Rows]:
        """The rows that are kept, and a random few that are held out."""
        order = torch.from_numpy(np.random.default_rng([seed, len(self)]).permutation(len(self)))
        count = min(len(self) // one_in, most)
        return self._take(order[count:]), self._take(order[:count])

    def _take(self, rows: Tensor) -> Rows:
        targets = None if self.targets is None else self.targets[rows]
        return Rows(calling.take(self.inputs, rows), targets, self.reading)


@dataclass(frozen=True)
class Roles:
    """The rows to learn from, to choose the methods on (if there is a choice), and to score on."""

    learnt: Rows
    choosing: Rows | None
    scored: Rows

    @classmethod
    def apart(cls, data: Rows, test: Rows | None, chooses: bool, seed: int) -> Roles:
        """With no row in common."""
        has_test_rows_to_spare = test is not None and len(test) >= _TEST_ROWS_TO_SHARE
        if test is None:
            data, test = data.hold_out(5, _MOST_SCORED, seed)
        if not chooses:
            return cls(data, None, test)
        # The given model has probably learnt `data`, and would look sturdier there than it is.
        if has_test_rows_to_spare:
            test, choosing = test.hold_out(3, _MOST_FOR_CHOOSING, seed)
        else:
            data, choosing = data.hold_out(5, _MOST_FOR_CHOOSING, seed)
        return cls(data, choosing, test)

    @classmethod
    def shared(cls, data: Rows, chooses: bool, seed: int) -> Roles:
        """For methods that read no rows, from which none need be kept."""
        _, scored = data.hold_out(1, _MOST_SCORED, seed)
        return cls(data, scored.hold_out(1, _MOST_FOR_CHOOSING, seed)[1] if chooses else None, scored)


def answers(model: nn.Module, inputs: calling.Inputs) -> Tensor:
    """`calling.predict`, on inputs that may not suit the model."""
    try:
        return calling.predict(model, inputs)
    except (RuntimeError, TypeError, IndexError) as error:
        raise InputError(f"The model cannot take these inputs: {error}") from error


def _evident_task(targets: Tensor | None) -> str:
    if targets is None:
        raise InputError(f"With no labels, {_WHICH_TASK}")
    if targets.is_floating_point() and ((targets == 0) | (targets == 1)).all():
        raise InputError(f"The targets are floats, but all 0 or 1, so {_WHICH_TASK}")
    return task_of(targets)


def as_labels(targets: Tensor, outputs: Tensor, may_be_one_hot: bool = True) -> Tensor:
    """Whole numbers, from those or from a one-hot row or probabilities for each label."""
    axis = class_axis(targets)
    is_by_class = targets.ndim > 1 and targets.shape[axis] > 1 and targets.shape[1:] == outputs.shape[1:]
    if may_be_one_hot and is_by_class and targets.min() >= 0 and ((targets.sum(axis) - 1).abs() < 0.01).all():
        return targets.argmax(axis)
    if (targets != targets.long()).any():
        raise InputError("The targets of a classification are whole numbers, or rows that sum to 1.")
    return targets.long()


def labels_unless_fitted(targets: Tensor, outputs: Tensor) -> Tensor:
    """Zeros and ones as labels, unless the `outputs` on their first rows were fitted to them as numbers."""
    labels = as_labels(targets, outputs)
    is_fitted = labels.shape == targets.shape and _are_estimates(outputs, targets[: len(outputs)])
    return targets if is_fitted else labels


def _are_estimates(outputs: Tensor, targets: Tensor) -> bool:
    """Whether outputs that are no probabilities lie near the targets, as a regression's do and no logits."""
    if not targets.is_floating_point() or outputs.numel() != targets.numel() or are_probabilities(outputs):
        return False
    return bool((outputs.reshape(targets.shape) - targets).square().mean() < targets.var())
