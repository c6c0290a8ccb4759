"""The one call that trains."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeAlias, overload

import numpy as np
import torch
from torch import nn

from outlast import calling
from outlast.errors import InputError, require_count
from outlast.faults.records import blank_failures
from outlast.faults.schedule import Schedule
from outlast.faults.targets import require_shapes
from outlast.faults.wear import Wear
from outlast.training.autograd import train_by_autograd
from outlast.training.compiled import train_in_kernel
from outlast.training.course import Course, Replica, trainable
from outlast.training.pinning import pin
from outlast.training.resampled import Resampled
from outlast.training.rules import Adam, Rule
from outlast.training.snapshot import undone_on_error
from outlast.training.stacked import train_stacked

Failing: TypeAlias = Wear | Schedule | Resampled | Sequence[Schedule] | None

_ADAM = Adam()


@overload
def train(
    model: nn.Module,
    data: Any,
    wear: Failing = ...,
    *,
    epochs: int = ...,
    batch_size: int = ...,
    rule: Rule = ...,
    seed: int = ...,
) -> Schedule: ...
@overload
def train(
    model: Sequence[nn.Module],
    data: Any,
    wear: Failing = ...,
    *,
    epochs: int = ...,
    batch_size: int = ...,
    rule: Rule = ...,
    seed: int = ...,
) -> list[Schedule]: ...
def train(
    model: nn.Module | Sequence[nn.Module],
    data: Any,
    wear: Failing = None,
    *,
    epochs: int = 20,
    batch_size: int = 64,
    rule: Rule = _ADAM,
    seed: int = 0,
) -> Schedule | list[Schedule]:
    """Train a module in place, or a list of replicas, each with its own shuffling and failures.

    `data` is a pair `(x, y)` or a DataLoader, or a list with one for each replica. Under a `Wear` or a
    `Schedule` (or a list of schedules), components fail for good as training goes on, with time counted in
    steps. Under `Resampled(wear)` every step meets fresh failures. The faults are gone afterwards; the
    schedule of lasting failures is returned, one for each replica, so that `damage` can put them back.
    Under `Backprop` with `batch_size=1`, a dense nn.Sequential runs in the kernel.

    >>> import outlast, torch
    >>> model, x = torch.nn.Linear(4, 2), torch.randn(100, 4)
    >>> wear = outlast.Wear(outlast.Dead(), when=outlast.Exactly(2))
    >>> len(outlast.train(model, (x, x[:, 0] > 0), wear))
    2
    """
    models = [model] if isinstance(model, nn.Module) else list(model)
    course = Course(rule, epochs, batch_size, wear if isinstance(wear, Resampled) else None)
    replicas = _replicas(models, data, None if isinstance(wear, Resampled) else wear, course, seed)
    pins = [pin(replica.model, replica.schedule) for replica in replicas]
    gradients = {parameter: parameter.grad for parameter in _unshared_parameters(models)}
    try:
        with undone_on_error(chain(gradients, *(model.buffers() for model in models))):
            for replica in train_stacked(train_in_kernel(replicas, course), course):
                train_by_autograd(replica, course)
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
    schedules = [pinned() for pinned in pins]
    return schedules[0] if isinstance(model, nn.Module) else schedules


def _replicas(
    models: list[nn.Module],
    data: Any,
    wear: Wear | Schedule | Sequence[Schedule] | None,
    course: Course,
    seed: int,
) -> list[Replica]:
    require_count("seed", seed, low=0)
    if not models or not all(isinstance(model, nn.Module) for model in models):
        raise InputError("Expected a torch.nn.Module, or a list of them.")
    if isinstance(data, list) and all(isinstance(pair, tuple | torch.utils.data.DataLoader) for pair in data):
        _require_one_each("data sets", data, models)
        examples = [calling.as_examples(pair, model) for pair, model in zip(data, models, strict=True)]
    else:
        examples = [calling.as_examples(data, models[0])] * len(models)
    seeds = np.random.SeedSequence(seed).generate_state(len(models), np.uint64).tolist()

    if isinstance(wear, Wear):
        schedules = [
            wear.sample(model, course.steps(len(targets)), [own, 2])
            for model, (_, targets), own in zip(models, examples, seeds, strict=True)
        ]
    elif wear is None or isinstance(wear, Schedule):
        schedules = [Schedule(blank_failures(0), ()) if wear is None else wear] * len(models)
    elif isinstance(wear, Sequence) and all(isinstance(each, Schedule) for each in wear):
        _require_one_each("schedules", wear, models)
        schedules = list(wear)
    else:
        raise InputError(f"`wear` must be a Wear, a Schedule or Resampled(wear); got {type(wear).__name__}.")
    for model, schedule in zip(models, schedules, strict=True):
        require_shapes(model, schedule)
    return [
        Replica(model, *pair, schedule, own)
        for model, pair, schedule, own in zip(models, examples, schedules, seeds, strict=True)
    ]


def _require_one_each(what: str, values: Sequence[Any], models: list[nn.Module]) -> None:
    if len(values) != len(models):
        raise InputError(f"There are {len(models)} models but {len(values)} {what}.")


def _unshared_parameters(models: list[nn.Module]) -> list[torch.Tensor]:
    parameters = [each for model in models for each in trainable(model)]
    if len(set(map(id, parameters))) < len(parameters):
        raise InputError("A module or a weight is listed twice. Replicas share none: use copy.deepcopy.")
    return parameters
