"""Models with several heads."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import add, or_
from statistics import fmean
from typing import Any, Self

from torch import Tensor

from outlast.batches import Batch
from outlast.errors import InputError, listing
from outlast.heads import heads_of
from outlast.tasks.metrics import Metric
from outlast.tasks.task import DROP, Task, UnreadableError

type Named = dict[str, Any]


class Heads(Task):
    """A task for each of a model's outputs. A row has changed if any head has, and the score is their mean.

    Calls take a plain dict or tuple of tasks too. Labels have the same form.

    Args:
        tasks: In the form that the model returns, a task for each output, or None to leave it out.
        metric: One score for all heads, which gets their outputs by name and the labels as they are.

    >>> import outlast, torch
    >>> class Both(torch.nn.Module):
    ...     def forward(self, x):
    ...         return {"kind": x, "size": x.sum(1)}
    >>> x = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
    >>> task = {"kind": outlast.Classification(), "size": outlast.Regression()}
    >>> outlast.evaluate(Both(), (x, {"kind": [1, 1], "size": [3.0, 4.0]}), task).value
    0.75
    """

    tasks: dict[str, Task]
    ignored: tuple[str, ...]

    def __init__(self, tasks: Mapping[Any, Any] | Sequence[Any], *, metric: Metric | None = None) -> None:
        super().__init__(metric=metric)
        named = _flattened(tasks)
        chosen = {name: task for name, task in named.items() if task is not None}
        if not chosen or not all(isinstance(task, Task) for task in chosen.values()):
            raise InputError(f"Each head needs a task, such as outlast.Regression(), or None; got {tasks!r}.")
        vars(self).update(tasks=chosen, ignored=tuple(name for name in named if name not in chosen))

    def read(self, output: Any, inputs: Batch) -> Named:
        is_unwrapped = isinstance(output, Tensor) and len(self.tasks) == 1  # As a cluster gives one head.
        heads = dict.fromkeys(self.tasks, output) if is_unwrapped else heads_of(output)
        if self._judged(heads).keys() != self.tasks.keys():
            raise UnreadableError(
                f"The model's outputs are {listing(map(repr, heads))}, and the tasks are for "
                f"{listing(map(repr, self.tasks))}. Give each output a task, or None to leave it out."
            )
        return {name: task.read(heads[name], inputs) for name, task in self.tasks.items()}

    def settled(self, outputs: Named, inputs: Batch, squashed: frozenset[str]) -> Self:
        tasks = {n: task.settled(outputs[n], inputs, squashed & {n}) for n, task in self.tasks.items()}
        return self.replaced(tasks=tasks)

    def answers(self, outputs: Named) -> Named:
        return self._each("answers", outputs)

    def changed(self, healthy: Named, faulty: Named) -> Tensor:
        changed: Tensor = reduce(or_, self._each("changed", healthy, faulty).values())
        return changed

    @property
    def changed_if(self) -> str:
        return ", or ".join(f"in head {name}, {task.changed_if}" for name, task in self.tasks.items())

    def targets(self, inputs: Batch, outputs: Named, labels: Any) -> Any:
        if self.metric is not None and labels is not None:
            return labels
        given = {} if labels is None else self._labels_by_head(labels)
        return {n: task.targets(inputs, outputs[n], given.get(n)) for n, task in self.tasks.items()}

    def fitted(self, targets: Named, answers: Named | None = None, drop: float = DROP) -> Self:
        if self.metric is not None:
            return self
        tasks = {n: task.fitted(targets[n], answers and answers[n], drop) for n, task in self.tasks.items()}
        return self.replaced(tasks=tasks)

    def needs_answers(self, targets: Named) -> bool:
        return any(self._each("needs_answers", targets).values())

    def errors(self, answers: Named, targets: Named) -> Tensor:
        return self._mean("errors", answers, targets)

    def stakes(self, targets: Named) -> Tensor:
        return self._mean("stakes", targets)

    def rarity(self, targets: Named) -> Tensor:
        return self._mean("rarity", targets)

    def regret(self, outputs: Named, healthy: Named, targets: Named) -> Tensor:
        return self._mean("regret", outputs, healthy, targets)

    def constant_score(self, targets: Named) -> float:
        return fmean(self._each("constant_score", targets).values())

    def kept(self, outputs: Named, targets: Named) -> Named:
        return self._each("kept", outputs, targets) if self.metric is None else outputs

    def score(self, outputs: Named, targets: Named) -> float:
        if self.metric is None and self.has_metric:
            return fmean(self._each("score", outputs, targets).values())
        return super().score(outputs, targets)

    def score_name(self, labelled: bool) -> str:
        if self.metric is not None:
            return super().score_name(labelled)
        names = dict.fromkeys(task.score_name(labelled) for task in self.tasks.values())
        return "mean of " * (len(names) > 1) + " and ".join(names)

    @property
    def worst(self) -> float:  # type: ignore[override]
        return fmean(task.worst for task in self.tasks.values())

    @property
    def has_metric(self) -> bool:
        return self.metric is not None or self._any(lambda task: task.has_metric)

    @property
    def reads_labels(self) -> bool:
        return self.metric is None and not self._any(lambda task: not task.reads_labels)

    def without_metric(self) -> Self:
        return self.replaced(metric=None, tasks=self._each("without_metric"))

    def loss(self, outputs: Named, targets: Named) -> Tensor:
        return self._mean("loss", outputs, targets)

    def divergence(self, outputs: Named, healthy: Named) -> Tensor:
        return self._mean("divergence", outputs, healthy)

    def imitation_loss(self, outputs: Named, healthy: Named) -> Tensor:
        return self._mean("imitation_loss", outputs, healthy)

    def spread(self, healthy: Named) -> float:
        return fmean(self._each("spread", healthy).values())

    def activations(self, outputs: Named, targets: Named | None = None) -> Named:
        return self._each("activations", outputs, targets or dict.fromkeys(outputs))

    @property
    def imitates(self) -> bool:
        return self.metric is not None or self._any(lambda task: task.imitates)

    @property
    def has_units(self) -> bool:
        return self._any(lambda task: task.has_units)

    def settings(self) -> Named:
        return {"by_head": self._each("settings")}

    def replaced(self, by_head: Named | None = None, **changes: Any) -> Self:
        if by_head is not None:
            changes["tasks"] = {name: task.replaced(**by_head[name]) for name, task in self.tasks.items()}
        return super().replaced(**changes)

    def __repr__(self) -> str:
        return f"Heads({self.tasks | dict.fromkeys(self.ignored)}, metric={self.metric!r})"

    def __str__(self) -> str:
        named = [f"{name}: {task}" for name, task in self.tasks.items()]
        return listing([*named, *(f"{name}: left out" for name in self.ignored)])

    def _judged(self, heads: Named) -> Named:
        left_out = tuple(f"{name}." for name in self.ignored)
        return {name: head for name, head in heads.items() if not f"{name}.".startswith(left_out)}

    def _labels_by_head(self, labels: Any) -> Named:
        if isinstance(labels, Tensor) and len(self.tasks) == 1:
            return dict.fromkeys(self.tasks, labels)
        if (given := self._judged(heads_of(labels))).keys() != self.tasks.keys():
            raise InputError(
                f"Give labels for each of the heads {listing(map(repr, self.tasks))}, in the form of the "
                "task, or give none."
            )
        return given

    def _each(self, method: str, *arguments: Named) -> Named:
        """What each head's task makes of its own part of the arguments."""
        return {n: getattr(task, method)(*(each[n] for each in arguments)) for n, task in self.tasks.items()}

    def _mean(self, method: str, *arguments: Named) -> Tensor:
        total: Tensor = reduce(add, self._each(method, *arguments).values())
        return total / len(self.tasks)

    def _any(self, test: Callable[[Task], bool]) -> bool:
        return any(map(test, self.tasks.values()))


def _flattened(tasks: Any, prefix: str = "") -> Named:
    if not isinstance(tasks, Mapping | tuple | list):
        return {prefix.removesuffix("."): tasks}
    parts = tasks.items() if isinstance(tasks, Mapping) else enumerate(tasks)
    return {name: task for key, part in parts for name, task in _flattened(part, f"{prefix}{key}.").items()}
