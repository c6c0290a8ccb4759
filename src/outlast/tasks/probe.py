"""Trying a model on a few rows, to settle its task before any work is done."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outlast import batches
from outlast.batches import Batch
from outlast.cluster.cluster import first_member
from outlast.errors import InputError, is_out_of_memory, listing
from outlast.heads import heads_of
from outlast.modules import evaluating, forward, in_mode, seeded
from outlast.tasks.choice import TASKS, Request
from outlast.tasks.detection import Detection
from outlast.tasks.task import Task


def settled_task(
    request: Request, model: nn.Module, inputs: Batch, labels: Batch | None, *, needs_labels: bool = False
) -> Task:
    """The task, checked against what the model returns and the labels."""

    def settled(rows: Batch) -> Task:
        member, squashing = first_member(model), _Squashing()
        with squashing, member.register_forward_hook(squashing.note_heads):
            output = runner(request)(model, batches.each(torch.clone, rows))
        task = request.resolved(model, output, labels, needs_labels)
        outputs = task.read(output, rows)
        task = task.settled(outputs, inputs, squashing.heads)
        if labels is not None:
            task.targets(inputs, outputs, labels)
        return task

    with evaluating(), in_mode(model, training=False), seeded(0):
        # Only two rows show whether a lone tensor has an axis for them.
        is_detector = isinstance(request.task, Detection) or batches.has_sizes(inputs)
        return on_few_rows(settled, inputs, batches.fewest(inputs) if is_detector else 2)


def runner(request: Request) -> Callable[[Any, Batch], Any]:
    """How the model is to be tried out."""
    task = TASKS[request.task]() if isinstance(request.task, str) else request.task
    return forward if task is None else task.outline


def on_few_rows[Found](attempt: Callable[[Batch], Found], inputs: Batch, few: int = 2) -> Found:
    """An attempt on a `few` rows or, as a model may be built for one size of batch, on a whole batch."""
    for rows in (batches.take(inputs, slice(few)), next(batches.split(inputs))):
        try:
            return attempt(rows)
        except Exception as error:  # The user's own code, which may raise anything.
            if is_out_of_memory(error):
                raise
            failure = error
    if isinstance(failure, InputError):
        raise failure
    shapes = listing(f"{list(each.shape[1:])} {each.dtype}" for each in batches.tensors(inputs))
    raise InputError(f"The model cannot take these inputs, whose rows are {shapes}: {failure!r}") from failure


class _Squashing(TorchFunctionMode):
    """Finds the `heads` that come straight from a softmax or a sigmoid, which makes them probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self.heads: frozenset[str] = frozenset()
        self._results: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "").startswith(("softmax", "sigmoid", "special_expit")):
            self._results.append(result)
        return result

    def note_heads(self, module: nn.Module, args: Any, output: Any) -> None:
        memories = {each.untyped_storage().data_ptr() for each in self._results}
        self.heads = frozenset(
            name
            for name, head in heads_of(output).items()
            if isinstance(head, Tensor) and head.untyped_storage().data_ptr() in memories
        )
