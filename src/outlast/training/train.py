"""The one call that trains."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, TypedDict, Unpack, overload

import numpy as np
import torch
from torch import nn

from outlast import calling
from outlast.errors import InputError, require_count
from outlast.faults.components import CHECK_BITS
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

type Failing = Wear | Schedule | Resampled | Sequence[Schedule] | None

_ADAM = Adam()
_NO_FAILURES = Schedule(blank_failures(0), ())


class _Settings(TypedDict, total=False):
    epochs: int
    batch_size: int
    rule: Rule
    seed: int


@overload
def train(model: nn.Module, data: Any, wear: Failing = ..., **settings: Unpack[_Settings]) -> Schedule: ...
@overload
def train(
    model: Sequence[nn.Module], data: Any, wear: Failing = ..., **settings: Unpack[_Settings]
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
    replicas = _replicas(models, data, None if course.resampled else wear, course, seed)
    pins = [pin(replica.model, replica.schedule) for replica in replicas]
    gradients = {parameter: parameter.grad for parameter in _unshared_parameters(models)}
    try:
        with undone_on_error(chain(gradients, *map(_written_alongside, models))):
            for replica in train_stacked(train_in_kernel(replicas, course), course):
                train_by_autograd(replica, course)
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
    schedules = [pinned() for pinned in pins]
    return schedules[0] if isinstance(model, nn.Module) else schedules


def _written_alongside(model: nn.Module) -> list[torch.Tensor]:
    """Buffers, and the check bits that follow the weights."""
    return [*model.buffers(), *(each for name, each in model.named_parameters() if name.endswith(CHECK_BITS))]


def _replicas(models: list[nn.Module], data: Any, wear: Failing, course: Course, seed: int) -> list[Replica]:
    require_count("seed", seed, low=0)
    if not models or not all(isinstance(model, nn.Module) for model in models):
        raise InputError("Expected a torch.nn.Module, or a list of them.")
    if any(nn.parameter.is_lazy(each) for model in models for each in model.parameters()):
        raise InputError("The model has lazy layers with no weights yet. Call it once before training.")
    if isinstance(data, list) and all(isinstance(pair, tuple | torch.utils.data.DataLoader) for pair in data):
        _require_one_each("data sets", data, models)
        examples = list(map(calling.as_examples, data, models, strict=True))
    else:
        examples = [calling.as_examples(data, models[0])] * len(models)
    wears = wear if isinstance(wear, list | tuple) else [wear] * len(models)
    _require_one_each("schedules", wears, models)
    seeds = np.random.SeedSequence(seed).generate_state(len(models), np.uint64).tolist()
    return [
        Replica(model, x, y, _lasting(own_wear, model, course.steps(len(y)), own_seed), own_seed)
        for model, (x, y), own_wear, own_seed in zip(models, examples, wears, seeds, strict=True)
    ]


def _lasting(wear: object, model: nn.Module, steps: int, seed: int) -> Schedule:
    if isinstance(wear, Wear):
        return wear.sample(model, steps, [seed, 2])
    if isinstance(wear, Schedule):
        require_shapes(model, wear)
        return wear
    if wear is None:
        return _NO_FAILURES
    raise InputError(f"`wear` must be a Wear, a Schedule or Resampled(wear); got {type(wear).__name__}.")


def _require_one_each(what: str, values: Sequence[Any], models: list[nn.Module]) -> None:
    if len(values) != len(models):
        raise InputError(f"There are {len(models)} models but {len(values)} {what}.")


def _unshared_parameters(models: list[nn.Module]) -> list[torch.Tensor]:
    parameters = [each for model in models for each in trainable(model)]
    if len(set(map(id, parameters))) < len(parameters):
        raise InputError("A module or a weight is listed twice. Replicas share none: use copy.deepcopy.")
    return parameters
