"""Matching the boxes of detectors, and voting on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast.batches import Indices
from outlast.heads import finite_along, is_from_transformers

type Found = Mapping[str, Tensor]  # In one image, as torchvision gives them.

FIELDS = frozenset({"boxes", "scores", "labels"})
SAME_OBJECT = 0.5  # The IoU from which two boxes are taken for one object.


def is_box_list(output: Any) -> bool:
    """Whether an output has torchvision's form: the `FIELDS` of each image, and perhaps more."""
    if not (isinstance(output, list) and output):
        return False
    return all(isinstance(found, Mapping) and found.keys() >= FIELDS for found in output)


def has_queries(output: Any) -> bool:
    """Whether an output is a Hugging Face detector's, with a box and class scores for each query."""
    return is_from_transformers(output) and {"logits", "pred_boxes"} <= output.keys()


def iou(ours: Tensor, theirs: Tensor) -> Tensor:
    """Intersection over union of corners `[..., 4]`. It is 1 for equal boxes, even if they have no area."""
    ours, theirs = ours.float(), theirs.float()
    low, high = ours[..., :2].maximum(theirs[..., :2]), ours[..., 2:].minimum(theirs[..., 2:])
    shared = (high - low).clamp(min=0).prod(-1)
    union = sum((each[..., 2:] - each[..., :2]).clamp(min=0).prod(-1) for each in (ours, theirs)) - shared
    return (shared / union).nan_to_num(0).masked_fill((ours == theirs).all(-1), 1)


def matched(gains: Tensor) -> tuple[Indices, Indices]:
    """The rows and columns, one to one, whose `gains` have the greatest sum. Pairs that gain 0 are none."""
    from scipy.optimize import linear_sum_assignment

    table = gains.detach().cpu().double().numpy()
    rows, columns = linear_sum_assignment(table, maximize=True)
    is_pair = table[rows, columns] > 0
    return rows[is_pair], columns[is_pair]


class Ballots:
    """Each member's list of boxes, which cannot be stacked as their numbers differ."""

    def __init__(self, members: Sequence[Sequence[Found]]) -> None:
        self.images = list(zip(*members, strict=True))

    def majority(self) -> list[Found]:
        """For each image, the objects that more than half the members found."""
        return [found[0] if len(found) == 1 else _majority(found) for found in self.images]

    def disagree(self, tolerance: float) -> Tensor:
        """For each image, whether any member has other boxes than the first."""

        def is_alike(ours: Tensor, theirs: Tensor) -> bool:
            return ours.shape == theirs.shape and bool(((ours - theirs).abs() <= tolerance).all())

        agree = (all(is_alike(own[0][k], each[k]) for each in own for k in FIELDS) for own in self.images)
        return ~torch.tensor(list(agree))


def _majority(members: Sequence[Found]) -> Found:
    """Each object is given as one member gave it, mask and all: the one that is nearest to the others."""
    pooled = {name: torch.cat([found[name] for found in members]) for name in members[0]}
    boxes, labels = pooled["boxes"], pooled["labels"]
    numbers = torch.cat([boxes, pooled["scores"][:, None]], 1).detach().float()
    overlaps = iou(boxes[:, None], boxes) * (labels[:, None] == labels)
    overlaps = overlaps.where(overlaps >= SAME_OBJECT, 0).cpu()
    places = torch.arange(len(boxes)).split([len(found["boxes"]) for found in members])
    is_usable = finite_along(numbers).cpu()
    objects: list[list[int]] = []
    for own in (own[is_usable[own]] for own in places):
        gains = [overlaps[each][:, own].amax(0) for each in objects]
        rows, columns = matched(torch.stack(gains) if gains else torch.empty(0, len(own)))
        for row, column in zip(rows, columns, strict=True):
            objects[row].append(int(own[column]))
        objects += [[place] for place in np.delete(own.numpy(), columns).tolist()]
    agreed = (each for each in objects if 2 * len(each) > len(members))
    picks = [each[int(torch.cdist(numbers[each], numbers[each], 1).sum(1).argmin())] for each in agreed]
    chosen = torch.tensor(picks, dtype=torch.long, device=boxes.device)
    chosen = chosen[pooled["scores"][chosen].argsort(descending=True, stable=True)]
    return {name: values[chosen] for name, values in pooled.items()}


class Queries(dict[str, Any]):
    """The stacked heads of Hugging Face detectors, whose `kind` of output says how to read the scores."""

    def __init__(self, heads: dict[str, Any], kind: type) -> None:
        super().__init__(heads)
        self.kind = kind


def aligned(members: list[Any]) -> list[Any]:
    """Hugging Face outputs, reordered so that a query stands for the same object in all of them.

    The order is that of the member nearest to the others, so healthy copies of one network stay as they are.
    """
    is_alike = len({each.logits.shape for each in members}) == 1
    if not is_alike or "pred_masks" in members[0] or torch.compiler.is_exporting():
        return members
    queries = torch.stack([torch.cat([each.logits.softmax(-1), each.pred_boxes], -1) for each in members])
    queries = queries.detach().float().nan_to_num(0, 0, 0)
    leader = queries[(queries - queries.median(0).values).abs().flatten(1).sum(1).argmin()]
    reordered = []
    for output, own in zip(members, queries, strict=True):
        nearness = 1 + (apart := torch.cdist(leader, own, 1)).max() - apart
        order = torch.from_numpy(np.stack([matched(image)[1] for image in nearness])).to(own.device)
        heads = {k: output[k].take_along_dim(order[..., None], 1) for k in ("logits", "pred_boxes")}
        reordered.append(type(output)(**{**output, **heads}))
    return reordered
