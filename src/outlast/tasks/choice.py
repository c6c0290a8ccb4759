"""The task of a call: the one that the user names, or else the default."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from outlast.batches import Batch
from outlast.cluster.boxes import has_queries, is_box_list
from outlast.cluster.cluster import first_member
from outlast.errors import InputError, require_choice
from outlast.heads import heads_of, is_from_transformers
from outlast.modules import OneByOne
from outlast.tasks.classification import Classification, MultiLabel, NextToken, Segmentation
from outlast.tasks.comparison import Comparison
from outlast.tasks.decoding import holds_only_boxes
from outlast.tasks.detection import Detection
from outlast.tasks.generation import Generation, are_tokens
from outlast.tasks.metrics import Metric
from outlast.tasks.padding import UNLABELLED
from outlast.tasks.regression import Regression
from outlast.tasks.several import Heads
from outlast.tasks.task import Task
from outlast.tasks.writing import can_write

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multilabel": MultiLabel,
    "regression": Regression,
    "segmentation": Segmentation,
    "next-token": NextToken,
    "generation": Generation,
    "detection": Detection,
}
_PREDICTIONS: dict[str, Any] = {
    "class": "classification",
    "next-token": NextToken(last=True),
    "logit": MultiLabel(probabilities=False),
    "probability": MultiLabel(probabilities=True),
}
# By the `problem_type` of a Hugging Face classifier's configuration.
_PROBLEMS: dict[Any, type[Task]] = {"multi_label_classification": MultiLabel, "regression": Regression}
_ANY_LENGTH = 4096  # For a module that decides for itself how many tokens to generate.

type Prediction = str | Callable[[Tensor, Tensor], Tensor]
type TaskLike = Task | str | Mapping[Any, Any] | Sequence[Any] | Request | None


@dataclass(frozen=True)
class Request:
    """What the user says of the task before the model has run. A `tolerance` is for each of its outputs."""

    task: Task | str | None = None
    tolerance: float | None = None
    metric: Metric | str | None = None

    @staticmethod
    def of(task: TaskLike, prediction: Prediction | None = None, tolerance: float | None = None) -> Request:
        """From a call's arguments."""
        if isinstance(task, Request):
            return task
        if tolerance is not None and task in (None, "regression") and prediction in (None, "class"):
            return Request(tolerance=Regression(tolerance=tolerance).tolerance)
        if tolerance is not None or (task is not None and prediction is not None):
            raise InputError("Give a task, a prediction or a tolerance, and not both of any two.")
        if callable(prediction):
            return Request(Comparison(prediction))
        if prediction is not None:
            require_choice("prediction", prediction, _PREDICTIONS)
            return Request(_PREDICTIONS[prediction])
        if isinstance(task, Mapping | tuple | list):
            return Request(Heads(task))
        if isinstance(task, type):
            raise InputError(f"Pass a task, not its class: task={task.__name__}().")
        if not (task is None or isinstance(task, Task)):
            require_choice("task", task, TASKS)
        return Request(task)  # type: ignore[arg-type]

    def or_else(self, task: str | None) -> Request:
        """The request, with this task if it names none."""
        return replace(self, task=task) if self.task is None and self.tolerance is None else self

    @property
    def kind(self) -> str | None:
        """The name of the task, for reading data."""
        if isinstance(self.task, Task):
            return next((name for name, kind in TASKS.items() if isinstance(self.task, kind)), None)
        return self.task

    def resolved(self, model: nn.Module, output: Any, labels: Batch | None, needs_labels: bool) -> Task:
        """The task for a model that returns `output`. With `needs_labels`, its shape alone will not do."""
        heads = list(heads_of(output).values())
        task: Task
        if isinstance(self.task, Task):
            task = self.task
        elif self.tolerance is not None:
            task = Regression(tolerance=self.tolerance)
            task = task if len(heads) == 1 else Heads(dict.fromkeys(heads_of(output), task))
        elif self.task == "classification" and len(heads) == 1 and _are_class_maps(heads[0], labels):
            task = Segmentation()
        elif self.task is None:
            task = default_task(model, output, labels, needs_labels)
        else:
            task = TASKS[self.task]()
        if isinstance(task, Generation):
            task = task.spelling_as(model)
        if isinstance(task, Detection):
            task = task.completed(model, labelled=labels is not None)
        return task if self.metric is None else task.replaced(metric=self.metric)


def default_task(model: nn.Module, output: Any, labels: Batch | None, needs_labels: bool = False) -> Task:
    """The task that the model declares, or that of a plain case. Anything else is refused."""
    if (declared := declared_task(model, output)) is not None:
        return declared
    if holds_only_boxes(first := output[0] if isinstance(output, OneByOne) else output):
        return Detection()
    if is_box_list(first) or has_queries(first):
        raise InputError(
            "The detector gives more than boxes, or is of an unknown kind. To judge its boxes alone, pass "
            "task=outlast.Detection() (--task detection)."
        )
    heads = heads_of(output)
    if len(heads) != 1:
        return Classification()  # Reading the outputs then names them.
    ((name, outputs),) = heads.items()
    row = list(getattr(outputs, "shape", ()))[1:]
    is_features = is_from_transformers(output) and name != "logits"
    if isinstance(outputs, Tensor) and outputs.is_floating_point() and not is_features:
        if labels is None and len(row) == 1 and row[0] > 1 and not needs_labels:
            return Classification()
        if isinstance(labels, Tensor) and (plain := _plain_case(outputs, labels)) is not None:
            return plain
    targets = "no labels" if labels is None else "these labels"
    raise InputError(
        f"With {targets}, nothing says what the model's {name or 'outputs'} of shape {row} mean. Pass task "
        "(--task): outlast.Classification(), MultiLabel(), Segmentation(), NextToken(), or Regression(), "
        "which takes a tolerance or a metric of your own."
    )


def declared_task(model: nn.Module, output: Any) -> Task | None:
    """What a Hugging Face class and its configuration say, or the names that a model has from its data."""
    for module in (member := first_member(model)).modules():
        if (schema := vars(module).get("outlast_schema")) and (schema[1] or schema[2]):
            return Classification() if schema[2] else Regression()
        # A wrapper may do anything to a pretrained model's output, unless it hands that on.
        if hasattr(module, "can_generate") and (module is member or is_from_transformers(output)):
            return _pretrained_task(module)
        if can_write(module) and are_tokens(output):
            return Generation(tokens=_ANY_LENGTH)
    return None


def _pretrained_task(model: Any) -> Task | None:
    def is_a(*endings: str) -> bool:
        return any(kind.__name__.endswith(endings) for kind in type(model).__mro__)

    config = model.config
    if model.can_generate() or is_a("ForCausalLM", "LMHeadModel"):
        # An encoder-decoder's labels are not shifted: its inputs are.
        return Classification() if getattr(config, "is_encoder_decoder", False) else NextToken()
    if is_a("ForSemanticSegmentation"):
        return Segmentation(ignore_index=getattr(config, "semantic_loss_ignore_index", UNLABELLED))
    if is_a("Classification"):
        # As in its own loss, a single output is a regression unless the configuration says otherwise.
        unsaid = "regression" if config.num_labels == 1 else None
        return _PROBLEMS.get(getattr(config, "problem_type", None) or unsaid, Classification)()
    return Classification() if is_a("ForMaskedLM", "ForMultipleChoice") else None


def _are_class_maps(outputs: Any, labels: Batch | None) -> bool:
    """The name "classification" covers them too."""
    if not isinstance(outputs, Tensor):
        return False
    plain = _plain_case(outputs, labels) if isinstance(labels, Tensor) else None
    return outputs.ndim > 3 or isinstance(plain, Segmentation)


def _plain_case(outputs: Tensor, labels: Tensor) -> Task | None:
    """Real targets in the outputs' shape, or whole numbers that lack just one axis that can hold classes."""
    is_like_outputs = labels[0].numel() == outputs[0].numel()
    if labels.is_floating_point() and is_like_outputs:
        return None if ((labels == 0) | (labels == 1)).all() else Regression()
    if labels[0].numel() == 1 and outputs.ndim <= 2:
        return Classification()
    on_first = outputs.ndim > 2 and labels.shape[1:] == outputs.shape[2:]
    on_last = outputs.ndim > 2 and labels.shape[1:] == outputs.shape[1:-1]
    if on_first and not (on_last and outputs.ndim == 3):
        return Segmentation()
    return Classification() if on_last and not on_first else None
