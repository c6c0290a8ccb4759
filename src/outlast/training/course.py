"""One call's worth of training, checked and split into what replicas share and what each has of its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from outlast.calling import Inputs
from outlast.errors import InputError, require_count
from outlast.faults.schedule import Schedule
from outlast.kernel.patterns import Shuffled
from outlast.training.resampled import FreshFailures, Resampled
from outlast.training.rules import Rule


@dataclass(frozen=True)
class Replica:
    """A module with its data, its lasting failures and its seed."""

    model: nn.Module
    inputs: Inputs
    targets: Tensor
    schedule: Schedule
    seed: int

    @property
    def rows(self) -> int:
        """The number of examples."""
        return len(self.targets)


@dataclass(frozen=True)
class Course:
    """What all replicas go through."""

    rule: Rule
    epochs: int
    batch_size: int
    resampled: Resampled | None

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Rule):
            raise InputError(f"`rule` must be Adam(...) or Backprop(...); got {self.rule!r}.")
        require_count("epochs", self.epochs)
        require_count("batch_size", self.batch_size)

    def batches(self, rows: int) -> int:
        """The steps in an epoch."""
        return math.ceil(rows / self.batch_size)

    def steps(self, rows: int) -> int:
        """The steps in the whole course."""
        return self.epochs * self.batches(rows)

    def orders(self, replica: Replica) -> Iterator[Tensor]:
        """The order of a replica's rows in each epoch."""
        rows, rng = replica.rows, np.random.default_rng([replica.seed, 1])
        for start in range(0, self.epochs * rows, rows):
            if self.batch_size == 1:  # The kernel's order, so that a seed means the same on every path.
                order = Shuffled(rows, [replica.seed]).rows(slice(1), start, start + rows)
                yield torch.from_numpy(order.ravel().astype(np.int64))
            else:
                yield torch.from_numpy(rng.permutation(rows))

    def split(self, order: Tensor) -> tuple[Tensor, ...]:
        """An epoch's batches. They are even, as a last one of one row would break batch normalisation."""
        return order.tensor_split(self.batches(order.shape[-1]), -1)

    def fresh_failures(self, replica: Replica) -> FreshFailures | None:
        """What strikes a replica anew at every step, if anything does."""
        if self.resampled is None:
            return None
        return FreshFailures(replica.model, self.resampled, np.random.default_rng(replica.seed))

    def has_failures(self, replicas: Sequence[Replica]) -> bool:
        """Whether any of the replicas meets failures, lasting or fresh."""
        return self.resampled is not None or any(len(each.schedule) for each in replicas)


def trainable(model: nn.Module) -> list[Tensor]:
    """The parameters that require a gradient."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
