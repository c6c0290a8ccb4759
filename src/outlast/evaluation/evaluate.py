"""A model's score as it is."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from outlast.errors import InputError
from outlast.evaluation.scorer import Scorer, rows_variance
from outlast.examples import as_examples, named_task
from outlast.modules import evaluating, in_mode, seeded
from outlast.stats.estimate import Estimate
from outlast.tasks.choice import Request, TaskLike
from outlast.tasks.probe import settled_task


@dataclass(frozen=True)
class Score(Estimate):
    """A score with its 95% interval over the choice of rows, and the names of its `metric` and `task`."""

    metric: str
    task: str


def evaluate(model: nn.Module, data: Any, task: TaskLike = None) -> Score:
    """Score a model in evaluation mode, as every other call does. It runs the model itself, faults and all.

    Args:
        model: Any module, also inside a `damage` block.
        data: A pair `(x, y)`, a DataLoader, or what `load_data` gives.
        task: What the outputs mean, and the metric. By default what the model declares, or a plain case.

    >>> import outlast, torch
    >>> x = torch.tensor([[2.0, 1.0], [1.0, 2.0], [0.0, 1.0], [3.0, 1.0]])
    >>> task = outlast.Classification(balanced=False)
    >>> score = outlast.evaluate(torch.nn.Identity(), (x, [0, 1, 1, 1]), task)
    >>> score.value, score.metric
    (0.75, 'accuracy')
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module; got {type(model).__name__}.")
    inputs, labels = as_examples(data, model)
    settled = settled_task(Request.of(task).or_else(named_task(data)), model, inputs, labels)
    with evaluating(), in_mode(model, training=False), seeded(0):
        scorer = Scorer(settled, partial(settled.predict, model), inputs, labels, may_be_damaged=True)
    measured = scorer.healthy
    estimate = scorer.estimate(np.array([measured.score]), rows_variance(measured.deviations()[None]))
    return Score(**vars(estimate), metric=scorer.name, task=str(settled))
