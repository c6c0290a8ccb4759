"""One call's worth of training, checked and split into what replicas share and what each has of its own."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.errors import InputError, require_count
from outlast.faults.schedule import Schedule
from outlast.kernel.patterns import Shuffled
from outlast.training.resampled import Resampled
from outlast.training.rules import Rule

type Objective = Callable[[nn.Module, Batch, Batch], Tensor]  # A model's loss on inputs and targets.


@dataclass(frozen=True)
class Replica:
    """A module with its data, its lasting failures and its seed. Without an `objective` it has its rule's."""

    model: nn.Module
    inputs: Batch
    targets: Batch
    schedule: Schedule
    seed: int
    objective: Objective | None = None

    @property
    def rows(self) -> int:
        """The number of examples."""
        return batches.count(self.targets)


@dataclass(frozen=True)
class TrainingConfig:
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

    def steps(self, rows: int) -> int:
        """The steps in the whole of training."""
        return self.epochs * math.ceil(rows / self.batch_size)

    def batches(self, replica: Replica) -> Iterator[Tensor]:
        """The rows of each step. Batches are even, as a last one of one row would break batch norm."""
        rows, rng = replica.rows, np.random.default_rng([replica.seed, 1])
        device = batches.tensors(replica.inputs)[0].device
        for start in range(0, self.epochs * rows, rows):
            if self.batch_size == 1:  # The kernel's order, so that a seed means the same on both paths.
                order = (
                    Shuffled(rows, [replica.seed])
                    .rows(slice(1), start, start + rows)
                    .ravel()
                    .astype(np.int64)
                )
            else:
                order = rng.permutation(rows)
            yield from torch.from_numpy(order).to(device).tensor_split(math.ceil(rows / self.batch_size))

    def has_failures(self, replica: Replica) -> bool:
        """Whether a replica meets failures, lasting or fresh."""
        return self.resampled is not None or bool(len(replica.schedule))


def trainable(model: nn.Module) -> list[Tensor]:
    """The parameters that require a gradient."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def diverged(rule: Rule) -> InputError:
    """The error for training that overflowed with no failure to blame."""
    return InputError(
        f"Training diverged at a learning rate of {rule.learning_rate:g}. Lower it, or scale the data."
    )


def learnt_nothing() -> InputError:
    """The error for training in which the failures left no step to take."""
    return InputError(
        "The failures made every gradient infinite or NaN, so nothing was learnt. "
        "Train under fewer of them, or guard the model's ranges first."
    )
