"""The one call that trains."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

import numpy as np
import torch
from torch import nn

from outlast import batches
from outlast.batches import Batch
from outlast.errors import InputError, require_count
from outlast.examples import as_examples, named_task
from outlast.faults.records import blank_failures
from outlast.faults.schedule import Schedule
from outlast.faults.sites import CHECK_BITS
from outlast.faults.targets import require_shapes
from outlast.faults.wear import Wear
from outlast.modules import evaluating, forward, in_mode, seeded
from outlast.tasks.choice import Request, TaskLike, declared_task
from outlast.tasks.probe import on_few_rows, settled_task
from outlast.tasks.task import Task
from outlast.training.autograd import train_by_autograd
from outlast.training.compiled import train_in_kernel
from outlast.training.config import Objective, Replica, TrainingConfig, trainable
from outlast.training.pinning import pin
from outlast.training.resampled import Resampled
from outlast.training.rules import Adam, Rule

type Failing = Wear | Schedule | Resampled | Sequence[Schedule] | None

_ADAM = Adam()
NO_FAILURES = Schedule(blank_failures(0), ())


class _Keywords(TypedDict, total=False):
    task: TaskLike
    epochs: int
    batch_size: int
    rule: Rule
    seed: int


@overload
def train(model: nn.Module, data: Any, wear: Failing = ..., **settings: Unpack[_Keywords]) -> Schedule: ...
@overload
def train(
    model: Sequence[nn.Module], data: Any, wear: Failing = ..., **settings: Unpack[_Keywords]
) -> list[Schedule]: ...
def train(
    model: nn.Module | Sequence[nn.Module],
    data: Any,
    wear: Failing = None,
    *,
    task: TaskLike = None,
    epochs: int = 20,
    batch_size: int = 64,
    rule: Rule = _ADAM,
    seed: int = 0,
) -> Schedule | list[Schedule]:
    """Train a module in place, plainly or while its components fail. The faults are gone afterwards.

    Args:
        model: A module, or a list of replicas, each with its own shuffling and failures.
        data: A pair `(x, y)` or a DataLoader, or a list with one for each replica.
        wear: Under a `Wear` or a `Schedule`, or a list of schedules, components fail for good as training
            goes on, with time counted in steps. Under `Resampled(wear)` every step meets fresh failures.
        task: What the outputs mean, which then gives the loss. Without one, the rule's `loss` serves. If
            that is None, a Hugging Face model declares its task.
        epochs: Passes over the data.
        batch_size: Rows in a step. With 1, under `Backprop`, a dense `nn.Sequential` runs in the kernel.
        rule: `Adam` or `Backprop`.
        seed: Fixes the shuffling and the failures.

    Returns:
        The schedule of lasting failures, or one for each replica, so that `damage` can put them back.

    >>> import outlast, torch
    >>> model, x = torch.nn.Linear(4, 2), torch.randn(100, 4)
    >>> wear = outlast.Wear(outlast.Dead(), when=outlast.Exactly(2))
    >>> len(outlast.train(model, (x, x[:, 0] > 0), wear))
    2
    """
    models = [model] if isinstance(model, nn.Module) else list(model)
    config = TrainingConfig(rule, epochs, batch_size, wear if isinstance(wear, Resampled) else None)
    replicas = _replicas(models, data, None if config.resampled else wear, config, seed)
    request = Request.of(task).or_else(named_task(data) if rule.loss is None else None)
    if task is not None and rule.loss not in (None, type(rule).loss):
        raise InputError("Both the task and the rule name a loss. Leave one out.")
    schedules = train_replicas([_under_task(each, request, rule) for each in replicas], config)
    return schedules[0] if isinstance(model, nn.Module) else schedules


def train_replicas(replicas: list[Replica], config: TrainingConfig) -> list[Schedule]:
    """`train`, for checked arguments. After an error the weights are as they were."""
    models = [replica.model for replica in replicas]
    pins = [pin(replica.model, replica.schedule) for replica in replicas]
    gradients = {parameter: parameter.grad for parameter in _unshared_parameters(models)}
    written = [*gradients, *(each for model in models for each in _written_alongside(model))]
    before = [tensor.detach().clone() for tensor in written]
    try:
        for replica in train_in_kernel(replicas, config):
            train_by_autograd(replica, config)
    except BaseException:
        for tensor, values in zip(written, before, strict=True):
            tensor.detach().copy_(values)
        raise
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
    return [pinned() for pinned in pins]


def objective_of(task: Task, loss: Callable[[Any, Any], torch.Tensor]) -> Objective:
    """The mean over a batch of one of a task's losses."""
    return lambda model, inputs, targets: loss(task.read(task.run(model, inputs), inputs), targets).mean()


def _under_task(replica: Replica, request: Request, rule: Rule) -> Replica:
    """The replica with the targets and the loss of its task, unless its rule's loss is to serve."""
    model, inputs = replica.model, replica.inputs

    def probe[Found](function: Callable[[Batch], Found]) -> Found:
        with evaluating(), in_mode(model, training=False), seeded(0):
            return on_few_rows(lambda rows: function(batches.each(torch.clone, rows)), inputs)

    if request.task is None:
        output = probe(lambda rows: forward(model, rows))
        if rule.loss is not None or declared_task(model, output) is None:
            return replica
    task = settled_task(request, model, inputs, replica.targets).without_metric()
    targets = task.targets(inputs, probe(lambda rows: task.predict(model, rows)), replica.targets)
    task = task.fitted(targets)
    return replace(replica, targets=targets, objective=objective_of(task, task.loss))


def _written_alongside(model: nn.Module) -> list[torch.Tensor]:
    """Buffers, and the check bits that follow the weights."""
    return [*model.buffers(), *(each for name, each in model.named_parameters() if name.endswith(CHECK_BITS))]


def _replicas(
    models: list[nn.Module], data: Any, wear: Failing, config: TrainingConfig, seed: int
) -> list[Replica]:
    require_count("seed", seed, low=0)
    if not models or not all(isinstance(model, nn.Module) for model in models):
        raise InputError("Expected a torch.nn.Module, or a list of them.")
    if any(nn.parameter.is_lazy(each) for model in models for each in model.parameters()):
        raise InputError("The model has lazy layers with no weights yet. Call it once before training.")
    if isinstance(data, list) and all(isinstance(pair, tuple | torch.utils.data.DataLoader) for pair in data):
        _require_one_each("data sets", data, models)
        examples = list(map(as_examples, data, models, strict=True))
    else:
        examples = [as_examples(data, models[0])] * len(models)
    wears = wear if isinstance(wear, list | tuple) else [wear] * len(models)
    _require_one_each("schedules", wears, models)
    seeds = np.random.SeedSequence(seed).generate_state(len(models), np.uint64).tolist()
    return [
        Replica(model, x, y, _lasting(own_wear, model, config.steps(batches.count(y)), own_seed), own_seed)
        for model, (x, y), own_wear, own_seed in zip(models, examples, wears, seeds, strict=True)
    ]


def _lasting(wear: object, model: nn.Module, steps: int, seed: int) -> Schedule:
    if isinstance(wear, Wear):
        return wear.sample(model, steps, [seed, 2])
    if isinstance(wear, Schedule):
        require_shapes(model, wear)
        return wear
    if wear is None:
        return NO_FAILURES
    raise InputError(f"`wear` must be a Wear, a Schedule or Resampled(wear); got {type(wear).__name__}.")


def _require_one_each(what: str, values: Sequence[Any], models: list[nn.Module]) -> None:
    if len(values) != len(models):
        raise InputError(f"There are {len(models)} models but {len(values)} {what}.")


def _unshared_parameters(models: list[nn.Module]) -> list[torch.Tensor]:
    parameters = [each for model in models for each in trainable(model)]
    if len(set(map(id, parameters))) < len(parameters):
        raise InputError("A module or a weight is listed twice. Replicas share none: use copy.deepcopy.")
    return parameters
