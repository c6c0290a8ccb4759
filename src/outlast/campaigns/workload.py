"""What a campaign is run on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch, Indices
from outlast.campaigns.outcomes import CHANGED, NON_FINITE, Judged
from outlast.errors import InputError
from outlast.evaluation.model_copy import ModelCopy, checked_task
from outlast.evaluation.scorer import Scorer, require_shaped_like
from outlast.examples import as_data, named_task
from outlast.faults.activations import Activations, activations
from outlast.faults.records import Target
from outlast.faults.sites import sites_of, stored
from outlast.faults.wear import Wear
from outlast.heads import finite_rows
from outlast.modules import evaluating, seeded
from outlast.tasks.choice import Request
from outlast.tasks.comparison import Comparison
from outlast.tasks.probe import on_few_rows
from outlast.tasks.task import Task


class UnhealthyError(InputError):
    """A model has no answer even without a fault."""


@dataclass(frozen=True)
class Workload:
    """The user's model and inputs, their `targets` if they have labels, and the task that judges them.

    The engines follow one tensor of outputs, so several heads are packed side by side. `sample` has the
    healthy outputs of a few rows, unpacked.
    """

    model: nn.Module
    inputs: Batch
    targets: Any
    task: Task
    sample: Any

    @classmethod
    @evaluating()
    def checked(cls, model: nn.Module, inputs: Batch, labels: Batch | None, task: Task) -> Workload:
        """The workload for a settled task, which is scored by its own rule, as pairs are single rows."""
        labels, task = labels if task.reads_labels else None, task.without_metric()
        with seeded(0):
            model_copy = ModelCopy(model, inputs, task.outline)

            def outlined(rows: Batch) -> Any:
                return task.read(model_copy.run(batches.each(torch.clone, rows)), rows)

            sample = batches.take(on_few_rows(outlined, inputs, batches.fewest(inputs)), slice(2))
            task.changed(task.answers(sample), task.answers(sample))  # Refuses a task that cannot say.
            if labels is None:
                return cls(model, inputs, None, task, sample)
            if task.needs_answers(targets := task.targets(inputs, sample, labels)):
                model_copy.set_apart()
                task = Scorer(task, partial(predicted, model_copy, task), inputs, labels).task
        return cls(model, inputs, targets, task.fitted(targets), sample)

    def __len__(self) -> int:
        return batches.count(self.inputs)

    @property
    def stakes(self) -> float:
        """The most that a pair can lose or gain."""
        return 1.0 if self.targets is None else max(float(self.task.stakes(self.targets).max()), 1)

    def take(self, rows: Indices) -> Workload:
        """The same model on some of the rows, which are sorted and distinct."""
        is_range = rows[-1] - rows[0] < len(rows)
        chosen = slice(rows[0], rows[-1] + 1) if is_range else torch.from_numpy(rows)
        return replace(self, inputs=batches.take(self.inputs, chosen), targets=self._targets(chosen))

    def outputs(self, model_copy: ModelCopy, inputs: Batch) -> Tensor:
        """What the task reads of a model's output, packed. The model may write to the inputs."""
        outputs = self.task.read(model_copy.run(inputs), inputs)
        require_shaped_like(self.sample, outputs)
        return packed(outputs)

    def predicted(self, model: nn.Module) -> Tensor:
        """`outputs` on all its rows, from a model in whatever state it is in."""
        require_shaped_like(self.sample, outputs := self.task.predict(model, self.inputs))
        return packed(outputs)

    def reference(self, healthy: Tensor) -> Any:
        """What is kept of the healthy outputs to compare others with."""
        if not finite_rows(healthy).all():
            raise UnhealthyError("The healthy model gives NaN or infinity, so no fault can be blamed.")
        return self.task.answers(self._unpacked(healthy))

    def judge(self, outputs: Tensor, reference: Any, rows: Tensor) -> Judged:
        """The outcomes of faulty outputs on some rows."""
        answers, is_broken = self.task.answers(self._unpacked(outputs)), ~finite_rows(outputs)
        flags = (self.task.changed(reference, answers) | is_broken) * CHANGED + is_broken * NON_FINITE
        differences = self.task.differences(reference, answers) if self.task.kinds else None
        if (targets := self._targets(rows)) is None:
            return flags.to(torch.uint8), None, differences
        lost = self.task.errors(answers, targets) - self.task.errors(reference, targets)
        return flags.to(torch.uint8), lost, differences

    def _unpacked(self, outputs: Tensor) -> Any:
        if isinstance(self.sample, Tensor):
            return outputs
        parts = iter(outputs.split([each[0].numel() for each in batches.tensors(self.sample)], 1))
        return batches.each(lambda usual: next(parts).reshape(-1, *usual.shape[1:]), self.sample)

    def _targets(self, rows: Tensor | slice) -> Any:
        return None if self.targets is None else batches.take(self.targets, rows)


def campaign_arguments(
    model: nn.Module, x: Any, labels: Any, request: Request
) -> tuple[Batch, Batch | None, Task]:
    """The user's inputs, labels and task, checked against the model."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module; got {type(model).__name__}.")
    request = request.or_else(named_task(x))
    if isinstance(x, torch.utils.data.DataLoader):
        x, own_labels = as_data(x, model)
        if labels is not None and own_labels is not None:
            raise InputError("The DataLoader has labels of its own, so `labels` would be a second set.")
        labels = own_labels if labels is None and not isinstance(request.task, Comparison) else labels
    inputs, labels = as_data((x, labels), model)
    return inputs, labels, checked_task(request, model, inputs, labels)


def packed(outputs: Batch) -> Tensor:
    """Several heads side by side."""
    if isinstance(outputs, Tensor):
        return outputs
    return torch.cat([each.reshape(len(each), -1) for each in batches.tensors(outputs)], 1)


def predicted(model_copy: ModelCopy, task: Task, inputs: Batch) -> Any:
    """`task.predict`, from the state that the model was given in."""
    with model_copy.fresh():
        return task.predict(model_copy.model, inputs)


@evaluating()
def transient_outputs(model: nn.Module, inputs: Batch, task: Task, wear: Wear) -> Activations:
    """The activations that a wear can strike, found on a copy of the model."""
    if batches.has_sizes(inputs):
        raise InputError("Activations can be struck only in images of one size (--image-size).")
    with seeded(0):
        model_copy = ModelCopy(model, inputs, partial(task.outline, in_full=True), task.outline)
    return activations(
        model_copy.model, wear, lambda rows: model_copy.run(batches.take(inputs, rows)), batches.count(inputs)
    )


def weight_bytes(model: nn.Module) -> int:
    """The memory that a model's tensors take."""
    return sum(site.tensor.nbytes for site in stored(sites_of(model)) if site.format)


def require_timeless(targets: Sequence[Target]) -> None:
    """Refuse faults that would have no effect, since no time passes in a campaign."""
    if any(target.hits.uses("decay") for target in targets):
        raise InputError("Drift grows with time, and a campaign has none. Simulate it with `lifetime`.")
