"""What every task has in common."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from outlast import batches
from outlast.batches import Batch
from outlast.errors import InputError, listing
from outlast.heads import finite_rows, heads_of
from outlast.modules import forward
from outlast.tasks.metrics import Metric, metric_name, metric_value, require_metric

# A loss of score that matters, and the disagreement that goes with it: many changed answers were in doubt.
DROP, DISAGREEMENT = 0.05, 0.12


class UnreadableError(InputError):
    """An output is not what the task reads."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Task(ABC):
    """What a model's outputs mean. It is the only code that reads them.

    A task of your own needs `changed`, and is then scored by the share of rows that have not. Give it `read`
    for outputs that are not one tensor, and `divergence` for it to be hardened and healed. *Outputs* are what
    `read` gives, *answers* what they say, and *targets* the answers that are wanted.

    Args:
        metric: Your own score, in place of the task's: `f(outputs, targets) -> float`, where higher is
            better, or a torchmetrics `Metric`.
    """

    metric: Metric | None = None

    worst: ClassVar[float] = 0.0  # The least that the task's own score can be.
    kinds: ClassVar[Mapping[str, str]] = {}  # The kinds of change that it tells apart, each with its words.

    def __post_init__(self) -> None:
        require_metric(self.metric)

    # Getting outputs

    def run(self, model: Callable[..., Any], inputs: Batch) -> Any:
        """Whatever the model returns for a batch."""
        return forward(model, inputs)

    def outline(self, model: Callable[..., Any], inputs: Batch, in_full: bool = False) -> Any:
        """`run`, for trying a model out: only the output's shape counts, and `in_full` every layer's."""
        return self.run(model, inputs)

    def read(self, output: Any, inputs: Batch) -> Any:
        """That as a tensor, or a dict of them, with a row for each input, padded to a fixed shape."""
        heads = heads_of(output)
        if len(heads) != 1 or not isinstance(only := next(iter(heads.values())), Tensor):
            raise UnreadableError(_several(heads, output))
        rows = batches.count(inputs)
        if only.shape[:1] == (rows,):
            return only
        if rows == 1:  # A model that ends in `squeeze()` loses the axis of a batch of one.
            return only[None]
        raise UnreadableError(
            f"The model gave an output of shape {list(only.shape)} for {rows} inputs. "
            "It must have a row for each input."
        )

    def predict(self, model: Callable[..., Any], inputs: Batch) -> Any:
        """The outputs for a batch, which stays as it is even if the model works in place."""
        return self.read(self.run(model, batches.each(torch.clone, inputs)), inputs)

    def settled(self, outputs: Any, inputs: Batch, squashed: frozenset[str]) -> Self:
        """The task, checked against a few rows of `outputs`. Those `squashed` end in a softmax or sigmoid."""
        return self

    # Comparing

    def answers(self, outputs: Any) -> Any:
        """What the outputs say, such as classes. A NaN must give an answer that is never right."""
        return outputs

    @abstractmethod
    def changed(self, healthy: Any, faulty: Any) -> Tensor:
        """For each row, whether two sets of answers differ."""

    def differences(self, healthy: Any, faulty: Any) -> Tensor:
        """`[rows, kinds]`: how many changes of each of the `kinds` there are between two sets of answers."""
        raise NotImplementedError

    def shown(self, inputs: Batch, healthy: Any, faulty: Any) -> dict[str, str | bytes]:
        """One row's outputs for a report: under each heading, text or a PNG."""
        return {}

    @property
    def changed_if(self) -> str:
        """`changed` in words."""
        return f"{type(self).__name__} says so"

    @property
    def ranks_last_axis(self) -> bool:
        """Whether answers depend only on the highest scores along the last axis, which spares some work."""
        return False

    # Scoring

    def targets(self, inputs: Batch, outputs: Any, labels: Any) -> Any:
        """The checked `labels`, or else the answers of healthy `outputs`. With labels, any rows' will do."""
        return self.answers(outputs) if labels is None else labels

    def fitted(self, targets: Any, answers: Any = None, drop: float = DROP) -> Self:
        """The task, weighing classes or outputs for these targets and a model that gives these `answers`."""
        return self

    def needs_answers(self, targets: Any) -> bool:
        """Whether `fitted` depends on a model's answers. If not, a campaign need not get them all."""
        return False

    def errors(self, answers: Any, targets: Any) -> Tensor:
        """What each row gets wrong. The task's own score is 1 less their mean."""
        return (self.changed(targets, answers) | ~finite_rows(answers)).float()

    def stakes(self, targets: Any) -> Tensor:
        """The errors of rows that are worth nothing. Their mean is 1."""
        return torch.ones(batches.count(targets), device=batches.tensors(targets)[0].device)

    def rarity(self, targets: Any) -> Tensor:
        """How much more than an average row each one counts, for holding a rare class."""
        return torch.ones_like(self.stakes(targets))

    def regret(self, outputs: Any, healthy: Any, targets: Any) -> Tensor:
        """Each row's expected errors, with no labels: `targets` are the answers of the `healthy` outputs."""
        return self.errors(self.answers(outputs), targets)

    def constant_score(self, targets: Any) -> float:
        """The score of the best answer that ignores the input."""
        return 0.0

    def kept(self, outputs: Any, targets: Any) -> Any:
        """What a metric needs of some rows' outputs, which is held until all rows have run."""
        return outputs

    @property
    def chance(self) -> float | None:
        """The metric of no usable answer. If it is not known, rows are given each other's outputs."""
        return None

    def score(self, outputs: Any, targets: Any) -> float:
        """The score of all rows at once, from what was `kept` of their outputs."""
        if self.metric is not None:
            return metric_value(self.metric, outputs, targets)
        return max(1 - float(self.errors(self.answers(outputs), targets).mean()), self.worst)

    def score_name(self, labelled: bool) -> str:
        """What the score is called."""
        if self.metric is not None:
            return metric_name(self.metric)
        return "accuracy" if labelled else "agreement"

    @property
    def has_metric(self) -> bool:
        """Whether the score is the user's, and so cannot be taken row by row."""
        return self.metric is not None

    @property
    def reads_labels(self) -> bool:
        """False if labels are for the metric alone, and may be anything."""
        return self.metric is None

    def without_metric(self) -> Self:
        """The task under its own score."""
        return self.replaced(metric=None)

    # Learning

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """For each row, a smooth stand-in for `errors`."""
        raise InputError(f"{type(self).__name__} has no `loss`, so it cannot learn from labels.")

    def divergence(self, outputs: Any, healthy: Any) -> Tensor:
        """For each row, a smooth loss that is 0 where the outputs say what the healthy ones do."""
        raise InputError(f"{type(self).__name__} has no `divergence`, which hardening and healing train on.")

    def imitation_loss(self, outputs: Any, healthy: Any) -> Tensor:
        """For each row, what hardening trains on in place of `loss` when it has no labels."""
        return self.divergence(outputs, healthy)

    def spread(self, healthy: Any) -> float:
        """The mean divergence of an answer that ignores the input."""
        others = batches.each(lambda each: each.roll(1, 0), healthy)
        return float(self.divergence(others, healthy).mean()) / 2

    def activations(self, outputs: Any, targets: Any = None) -> Any:
        """The outputs on the scale of their targets, as the papers train them, or the ideal ones."""
        return outputs if targets is None else targets

    @property
    def learns(self) -> bool:
        """Whether hardening and healing have anything to train on."""
        return type(self).divergence is not Task.divergence

    @property
    def imitates(self) -> bool:
        """Whether hardening should learn from the model's own outputs even where there are labels."""
        return not self.reads_labels or type(self).loss is Task.loss

    @property
    def has_units(self) -> bool:
        """Whether outputs may be of any size, and the weights that lead to them too."""
        return False

    # Settings

    def settings(self) -> dict[str, Any]:
        """The fields that are plain values, from which `replaced` makes the same task again."""
        plain = bool | int | float | str
        return {
            name: value for name, value in vars(self).items() if name[0] != "_" and isinstance(value, plain)
        }

    def replaced(self, **changes: Any) -> Self:
        """A checked copy with other values."""
        task = copy.copy(self)
        vars(task).update(changes)
        task.__post_init__()
        return task

    def __str__(self) -> str:
        return type(self).__name__


def by_row(values: Tensor) -> Tensor:
    """The sum over all but the first axis."""
    return values if values.ndim == 1 else values.flatten(1).sum(1)


def any_in_row(marks: Tensor) -> Tensor:
    """`any` over all but the first axis."""
    return marks if marks.ndim == 1 else marks.flatten(1).any(1)


def require_fit(labels: Any, row: torch.Size, hint: str) -> Tensor:
    """The labels with rows of this shape, which they must have apart from axes of length 1."""
    if not isinstance(labels, Tensor) or squeezed(labels.shape[1:]) != squeezed(row):
        found = list(labels.shape[1:]) if isinstance(labels, Tensor) else "several tensors"
        raise InputError(f"Each row of the targets holds {found}, which does not fit {list(row)}. {hint}")
    return labels.reshape(len(labels), *row)


def squeezed(shape: torch.Size) -> list[int]:
    """The shape without its axes of length 1."""
    return [size for size in shape if size != 1]


def _several(heads: dict[str, Any], output: Any) -> str:
    own = "To read it in a way of your own, pass a subclass of outlast.Task with a `read`."
    if len(heads) < 2:
        return f"The model returned {type(output).__name__}, which holds no tensor. {own}"
    example = ", ".join(f"{name!r}: ..." for name in list(heads)[:3])
    return (
        f"The model has several outputs: {listing(heads)}. Give each a task, such as "
        f"outlast.Classification() or outlast.Regression(), or None to leave it out: task={{{example}}}. "
        + own
    )
