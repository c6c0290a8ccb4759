"""What the paths that train dense replicas side by side have in common."""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from outlast.kernel.plan import UnsuitableError
from outlast.training.course import Course, Replica
from outlast.training.losses import checked_loss


def train_alike(
    train_group: Callable[[list[Replica], Course], None],
    replicas: list[Replica],
    course: Course,
    most_weights: int = sys.maxsize,
) -> list[Replica]:
    """Train groups of nn.Sequential replicas of one size, and return those that are unsuitable."""
    alike, rest = defaultdict(list), []
    for replica in replicas:
        if type(replica.model) is nn.Sequential:
            alike[replica.rows, tuple(each.shape for each in replica.model.parameters())].append(replica)
        else:
            rest.append(replica)
    for (_, shapes), same in alike.items():
        size = max(most_weights // max(sum(shape.numel() for shape in shapes), 1), 1)
        for group in (same[start : start + size] for start in range(0, len(same), size)):
            try:
                train_group(group, course)
            except UnsuitableError:
                rest += group
    return rest


class Table(NamedTuple):
    """The examples of several replicas, the row at which each one's own start, and the name of their loss."""

    inputs: Tensor
    targets: Tensor
    starts: NDArray[np.int64]
    loss: str

    @classmethod
    def of(cls, replicas: list[Replica], course: Course, inputs: int, units: int) -> Table:
        """The table for networks with this many inputs and output units."""
        if callable(course.rule.loss):
            raise UnsuitableError("Only named losses have a known gradient.")
        shared = all(each.targets is replicas[0].targets for each in replicas)
        owners = replicas[:1] if shared else replicas
        xs = [x for each in owners if isinstance(x := each.inputs, Tensor) and x.shape[1:] == (inputs,)]
        ys = [each.targets for each in owners]
        if len(xs) < len(ys) or len({(y.shape, y.dtype) for y in ys}) > 1:
            raise UnsuitableError("The inputs must be tables, with targets of one kind.")
        x, y = (xs[0], ys[0]) if shared else (torch.cat(xs), torch.cat(ys))
        loss = checked_loss(course.rule.loss, y, torch.Size([units]))
        if loss == "cross_entropy" and not _sum_to_one(y):
            raise UnsuitableError("Every row needs a label, or probabilities that sum to 1.")
        return cls(x, y, np.arange(len(replicas)) * (0 if shared else replicas[0].rows), loss)


def _sum_to_one(targets: Tensor) -> bool:
    if targets.is_floating_point():
        return bool(np.allclose(targets.flatten(1).sum(1).numpy(), 1))
    return bool(targets.min() >= 0)
