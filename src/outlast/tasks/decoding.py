"""Detectors' outputs and labels as one table, with a line for each box: its corners, score and class."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from outlast import batches
from outlast.batches import SIZES, Batch
from outlast.cluster.boxes import FIELDS, has_queries, is_box_list
from outlast.errors import InputError
from outlast.tasks.task import UnreadableError

CORNERS, SCORE, CLASS = slice(4), 4, 5
NOTHING = -1  # All through a line that holds no box.

# Hugging Face's families. The first take a softmax whose last class is no object, the others a sigmoid.
_SOFTMAX = "Detr", "TableTransformer", "Yolos"
_SIGMOID = (
    "ConditionalDetr", "DabDetr", "DeformableDetr", "DFine", "Deimv2", "LwDetr", "RfDetr", "RTDetr",
    "RTDetrV2",
)  # fmt: skip
_FORM = 'a dict of "boxes" (corners, in pixels), "scores" and "labels" for each image, or one for the batch'


def holds_only_boxes(output: Any) -> bool:
    """Whether an output says that it is a detector's, and has no masks or key points."""
    if is_box_list(output):
        return bool(output[0].keys() == FIELDS)
    return _family(output) in _SOFTMAX + _SIGMOID and "pred_masks" not in output


def table_of(output: Any, inputs: Batch, most: int) -> Tensor:
    """`[images, most, 6]`, by falling score. An image with any number that is not finite is all NaN."""
    if _family(output) in _SOFTMAX + _SIGMOID:
        output = _from_queries(output, image_sizes(inputs), most)
    if isinstance(output, Mapping) and "boxes" in output:
        table = _lines(output, most)
    elif isinstance(output, list | tuple) and all(isinstance(k, Mapping) and "boxes" in k for k in output):
        table = torch.stack([_lines(found, most) for found in output])
    else:
        raise UnreadableError(
            f"Detection cannot tell where the boxes are in a {type(output).__name__}. Pass "
            f"task=outlast.Detection(decode=f), where f turns that into {_FORM}."
        )
    if table.shape[:-2] != (batches.count(inputs),):
        raise UnreadableError(f"The boxes are not those of {batches.count(inputs)} images. Give {_FORM}.")
    return table


def labelled_table(labels: Any, inputs: Batch) -> Tensor:
    """True objects have a score of 1, and crowds, which COCO does not count, of 0."""
    names = labels.keys() if isinstance(labels, Mapping) else set()
    if "boxes" not in names or len(names & {"labels", "class_labels"}) != 1:
        raise InputError(
            'A detector\'s labels are a list with a dict for each image: "boxes" (corners, in pixels) and '
            '"labels", or Hugging Face\'s "boxes" (centre and size, as shares) and "class_labels".'
        )
    boxes, classes = labels["boxes"].float(), labels.get("labels", labels.get("class_labels"))
    if classes.ndim != 2 or boxes.shape != (*classes.shape, 4):
        raise InputError(f"Each labelled object needs 4 numbers and a class; got boxes {list(boxes.shape)}.")
    if "class_labels" in labels:
        boxes = corners(boxes, image_sizes(inputs))
    is_object = classes >= 0
    if (is_object & (boxes[..., 2:] < boxes[..., :2]).any(-1)).any():
        raise InputError("A labelled box ends before it begins. Give its corners: left, top, right, bottom.")
    scores = (labels.get("iscrowd", torch.zeros_like(classes)) == 0).float()
    return torch.cat([boxes, scores[..., None], classes[..., None]], -1).where(is_object[..., None], NOTHING)


def as_found(table: Tensor) -> list[dict[str, Tensor]]:
    """A table in torchvision's form, which torchmetrics takes."""
    images = (lines[lines[:, CLASS] >= 0] for lines in table)
    return [{"boxes": k[:, CORNERS], "scores": k[:, SCORE], "labels": k[:, CLASS].long()} for k in images]


def corners(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Pixels from `[images, boxes, 4]` centres and sizes, which are shares of each image."""
    centres, extents = (half * sizes.flip(-1)[:, None] for half in boxes.split(2, -1))
    return torch.cat([centres - extents / 2, centres + extents / 2], -1)


def images_in(inputs: Batch) -> Tensor:
    """The pixels, which are the first input unless they have Hugging Face's name."""
    return batches.tensors(inputs.get("pixel_values", inputs) if isinstance(inputs, dict) else inputs)[0]


def image_sizes(inputs: Batch) -> Tensor:
    """`[images, 2]`: the height and width of each, less its padding."""
    if isinstance(inputs, dict) and SIZES in inputs:
        return inputs[SIZES]
    if isinstance(inputs, dict) and (mask := inputs.get("pixel_mask")) is not None:
        return torch.stack([mask[:, :, 0].sum(1), mask[:, 0].sum(1)], 1)
    images = images_in(inputs)
    return torch.tensor(images.shape[-2:], device=images.device).expand(len(images), 2)


def _family(output: Any) -> str | None:
    return type(output).__name__.removesuffix("ObjectDetectionOutput") if has_queries(output) else None


def _from_queries(output: Any, sizes: Tensor, most: int) -> dict[str, Tensor]:
    """As the model's image processor does it."""
    logits, boxes = output.logits.float(), corners(output.pred_boxes.float(), sizes)
    if _family(output) in _SOFTMAX:
        scores, labels = logits.softmax(-1)[..., :-1].max(-1)
        return {"boxes": boxes, "scores": scores, "labels": labels}
    scores, places = logits.sigmoid().flatten(1).topk(min(most, logits.shape[1:].numel()))  # NaN is highest.
    boxes = boxes.take_along_dim(places[..., None] // logits.shape[2], 1)
    return {"boxes": boxes, "scores": scores, "labels": places % logits.shape[2]}


def _lines(found: Mapping[str, Tensor], most: int) -> Tensor:
    """With no scores all boxes count, and with no labels all are of one class."""
    boxes = found["boxes"].float()
    scores = found["scores"].float() if "scores" in found else boxes.new_ones(boxes.shape[:-1])
    labels = found["labels"].float() if "labels" in found else torch.zeros_like(scores)
    if boxes.shape != (*scores.shape, 4) or labels.shape != scores.shape or not scores.ndim:
        shapes = ", ".join(str(list(each.shape)) for each in (boxes, scores, labels))
        raise UnreadableError(f"Each box needs 4 numbers, a score and a label; got the shapes {shapes}.")
    lines = torch.cat([boxes, scores[..., None], labels[..., None]], -1)
    order = scores.argsort(dim=-1, descending=True, stable=True)[..., :most, None]
    best = F.pad(lines.take_along_dim(order, -2), (0, 0, 0, most - order.shape[-2]), value=NOTHING)
    return best + (lines * 0).sum((-2, -1), keepdim=True)
