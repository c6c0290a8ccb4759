"""Outputs that are boxes around objects."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.cluster.boxes import SAME_OBJECT, iou, matched
from outlast.errors import InputError, require_between, require_choice, require_count, require_positive
from outlast.heads import finite_rows
from outlast.modules import OneByOne
from outlast.tasks.decoding import (
    CLASS,
    CORNERS,
    NOTHING,
    SCORE,
    as_found,
    image_sizes,
    images_in,
    labelled_table,
    table_of,
)
from outlast.tasks.metrics import is_from_torchmetrics, metric_value
from outlast.tasks.task import DROP, Task

_MOSTLY_EMPTY = 2 / 3
_BLUE, _RED = "#0072b2", "#d52b1e"


@dataclass(frozen=True, kw_only=True)
class Detection(Task):
    """Boxes around objects, matched one to one by class and overlap.

    It reads torchvision's and Hugging Face's detectors as they are. With labels the score is COCO's mAP, and
    with none it is each image's F1 against the healthy model's boxes.

    Args:
        decode: For any other detector, such as a YOLO head: a function from its output to a dict of "boxes"
            (corners, in pixels), "scores" and "labels" for each image, or to one dict for the batch.
        threshold: The least score of a box that counts as a detection. The metric sees the others too.
        iou: The least intersection over union of two boxes around one object.
        most: How many boxes of an image are read, by falling score.
        names: Those of the classes, for the report. By default the model's `names`, or its configuration's.
        metric: "f1" in place of mAP, which lets `lifetime` and `mission` stop at the first few images. Or
            your own: `f(found, targets) -> float` on lists of such dicts, or a torchmetrics `Metric`.

    >>> import outlast, torch
    >>> boxes = torch.tensor([[[0.0, 0.0, 4.0, 4.0], [5.0, 5.0, 9.0, 9.0]]])
    >>> labels = [{"boxes": [[0, 0, 4, 5]], "labels": [0]}]
    >>> task = outlast.Detection(decode=lambda output: {"boxes": output}, metric="f1")
    >>> round(outlast.evaluate(torch.nn.Identity(), (boxes, labels), task).value, 2)
    0.67
    """

    decode: Callable[[Any], Any] | None = None
    threshold: float = 0.5
    iou: float = SAME_OBJECT
    most: int = 300
    names: Sequence[str] = field(default=(), repr=False)
    _keeps_f1: bool = field(init=False, repr=False, default=False)
    # What an image with no objects weighs in the score, and one with some.
    _weights: tuple[float, float] = field(init=False, repr=False, compare=False, default=(1.0, 1.0))

    kinds: ClassVar[Mapping[str, str]] = {
        "missed": "An object is missed",
        "phantom": "A phantom appears",
        "misclassified": "An object changes class",
    }

    def __post_init__(self) -> None:
        if isinstance(self.metric, str):
            require_choice("metric", self.metric, ["f1"])
            vars(self).update(metric=None, _keeps_f1=True)
        super().__post_init__()
        for name in ("threshold", "iou"):
            require_between(name, getattr(self, name), 0, 1)
        require_positive("iou", self.iou)
        require_count("most", self.most)
        if not (self.decode is None or callable(self.decode)):
            raise InputError(f"`decode` must be a function of the model's output; got {self.decode!r}.")

    def completed(self, model: nn.Module, labelled: bool) -> Self:
        """The task, with the model's names for its classes, and under mAP if labels allow it."""
        metric = (
            mean_average_precision if labelled and self.metric is None and not self._keeps_f1 else self.metric
        )
        return self.replaced(names=self.names or class_names(model), metric=metric)

    def spare_doubtful_boxes(self, model: Any) -> None:
        """Make a copy of a torchvision detector skip NMS under the threshold, which changes no answer."""
        if self.decode is None and type(model).__module__.startswith("torchvision.models.detection."):
            last_step = getattr(model, "roi_heads", model)
            last_step.score_thresh = max(last_step.score_thresh, 0.99 * self.threshold)

    def read(self, output: Any, inputs: Batch) -> Tensor:
        if isinstance(output, OneByOne):
            return torch.cat(list(map(self.read, output, batches.rows_of(inputs), strict=True)))
        return table_of(output if self.decode is None else self.decode(output), inputs, self.most)

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.masked_fill(outputs[..., SCORE, None] < self.threshold, NOTHING)

    def changed(self, healthy: Tensor, faulty: Tensor) -> Tensor:
        return self.differences(healthy, faulty).any(1) | ~finite_rows(faulty)

    def differences(self, healthy: Tensor, faulty: Tensor) -> Tensor:
        counts = torch.zeros(len(healthy), len(self.kinds), dtype=torch.long)
        is_settled = counts.new_zeros(len(healthy), dtype=torch.bool)
        if healthy.shape == faulty.shape:  # Most faults leave the boxes in their order.
            overlaps = iou(healthy[..., CORNERS], faulty[..., CORNERS])
            is_settled = ((overlaps >= self.iou) & (healthy[..., CLASS] == faulty[..., CLASS])).all(1)
        for row in (~is_settled).nonzero()[:, 0].tolist():
            counts[row] = torch.stack([marks.sum() for marks in self._mistakes(healthy[row], faulty[row])])
        return counts.to(faulty.device)

    def _mistakes(self, wanted: Tensor, found: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """In one image: the `wanted` lines that are missed, and the `found` ones of the other two kinds."""
        missed, phantom = wanted[:, CLASS] >= 0, found[:, CLASS] >= 0
        ours, theirs = missed.nonzero()[:, 0], phantom.nonzero()[:, 0]
        is_near = iou(wanted[ours, None, CORNERS], found[theirs, CORNERS]) >= self.iou
        is_alike = wanted[ours, None, CLASS] == found[theirs, CLASS]
        # No number of pairs across classes is worth one pair within a class.
        rows, columns = matched(is_near * (1 + is_alike * len(ours)))
        misclassified = torch.zeros_like(phantom)
        missed[ours[rows]] = phantom[theirs[columns]] = False
        misclassified[theirs[columns]] = ~is_alike[rows, columns]
        return missed, phantom, misclassified

    def shown(self, inputs: Batch, healthy: Tensor, faulty: Tensor) -> dict[str, str | bytes]:
        from outlast.report.boxes import drawn

        if images_in(inputs).ndim != 4:
            return {}
        (height, width), before, after = image_sizes(inputs)[0], *self.answers(torch.cat([healthy, faulty]))
        pixels = images_in(inputs)[0, :, :height, :width].float().cpu().numpy()
        missed, phantom, misclassified = self._mistakes(before, after)
        counts = f"{missed.sum()} missed, {phantom.sum()} phantom, {misclassified.sum()} of another class"
        is_broken = not finite_rows(faulty)
        return {
            "Healthy (red: missed under the fault)": drawn(pixels, self._labelled(before, missed)),
            "With the fault: " + ("the output is not finite" if is_broken else f"{counts} (red)"): drawn(
                pixels, self._labelled(after, phantom | misclassified)
            ),
        }

    def _labelled(self, lines: Tensor, is_wrong: Tensor) -> Iterator[tuple[list[float], str, str]]:
        """The wrong ones last, so that they lie on top."""
        marked = zip(lines.flip(0).tolist(), is_wrong.flip(0).tolist(), strict=True)
        for (*corners, score, label), wrong in sorted(marked, key=lambda each: each[1]):
            if label >= 0:
                name = self.names[int(label)] if label < len(self.names) else f"{label:g}"
                yield corners, f"{name} {score:.2f}", _RED if wrong else _BLUE

    @property
    def changed_if(self) -> str:
        return (
            f"its boxes with a score of {self.threshold:g} or more (the best {self.most}, if there are more) "
            f"cannot be paired with the healthy ones, by class and an IoU of {self.iou:g} or more"
        )

    def targets(self, inputs: Batch, outputs: Tensor, labels: Any) -> Tensor:
        return self.answers(outputs) if labels is None else labelled_table(labels, inputs)

    def fitted(self, targets: Tensor, answers: Any = None, drop: float = DROP) -> Self:
        """Where most images are empty, a model that finds nothing must not count as working."""
        empty = float((_count(_objects(targets)) == 0).float().mean())
        if empty == 1:
            warnings.warn(
                f"No image has an object to find at a threshold of {self.threshold:g}.", stacklevel=2
            )
        is_lopsided = _MOSTLY_EMPTY <= empty < 1
        return self.replaced(_weights=(0.5 / empty, 0.5 / (1 - empty)) if is_lopsided else (1.0, 1.0))

    def errors(self, answers: Tensor, targets: Tensor) -> Tensor:
        objects = _objects(targets)
        missed, phantom, misclassified = self.differences(objects, answers).T
        wrong = (missed + phantom + 2 * misclassified) / (_count(objects) + _count(answers)).clamp(min=1)
        return self.stakes(targets).mul(wrong.where(finite_rows(answers), 1))

    def stakes(self, targets: Tensor) -> Tensor:
        return torch.where(_count(_objects(targets)) == 0, *self._weights)

    def constant_score(self, targets: Tensor) -> float:
        return float((self.stakes(targets) * (_count(_objects(targets)) == 0)).mean())

    @property
    def chance(self) -> float | None:
        return 0.0 if self.metric is mean_average_precision else None

    def score(self, outputs: Tensor, targets: Tensor) -> float:
        if self.metric is None:
            return super().score(outputs, targets)
        wanted = [each | {"iscrowd": (each["scores"] == 0).long()} for each in as_found(targets.cpu())]
        found = as_found(outputs.cpu())
        if not is_from_torchmetrics(self.metric):
            return metric_value(self.metric, found, wanted)
        return _first_figure(self.metric.clone().cpu(), found, wanted)  # type: ignore[attr-defined]

    def score_name(self, labelled: bool) -> str:
        if self.metric is None:
            return (
                "balanced " * (self._weights != (1, 1)) + "F1" + " against the healthy boxes" * (not labelled)
            )
        return "mAP" if self.metric is mean_average_precision else super().score_name(labelled)

    @property
    def reads_labels(self) -> bool:
        return True


def class_names(model: nn.Module) -> tuple[str, ...]:
    """What a model calls its classes: its `names`, as YOLO's have, or Hugging Face's `id2label`."""
    for module in model.modules():
        names = vars(module).get("names") or getattr(vars(module).get("config"), "id2label", None)
        if isinstance(names, Mapping):
            names = [names.get(number, number) for number in range(max(names) + 1)]
        if isinstance(names, list | tuple):
            return () if names[0] == "LABEL_0" else tuple(map(str, names))
    return ()


def mean_average_precision(found: list[dict[str, Tensor]], targets: list[dict[str, Tensor]]) -> float:
    """COCO's: the mean over classes, and over IoUs from 0.5 to 0.95."""
    if not find_spec("torchvision"):
        raise InputError("mAP needs Outlast's `detection` extra.")
    from torchmetrics.detection import MeanAveragePrecision

    metric = MeanAveragePrecision()
    metric.warn_on_many_detections = False
    return _first_figure(metric, found, targets)


def _first_figure(metric: Any, found: Any, targets: Any) -> float:
    """Those of torchmetrics for detectors give a dict, which begins with their main figure."""
    metric.reset()
    metric.update(found, targets)
    figures = metric.compute()
    return float(next(iter(figures.values())) if isinstance(figures, dict) else figures)


def _objects(targets: Tensor) -> Tensor:
    """The targets, less any crowds."""
    return targets.masked_fill(targets[..., SCORE, None] == 0, NOTHING)


def _count(table: Tensor) -> Tensor:
    return (table[..., CLASS] >= 0).sum(1)
