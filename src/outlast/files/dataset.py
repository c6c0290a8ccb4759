"""Data as tensors, with the names that go with it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.errors import InputError, require_between
from outlast.examples import Loaded

SCHEMA_ATTRIBUTE = "outlast_schema"


@dataclass(frozen=True)
class Column:
    """A column of a table: a number, or one input of 0 or 1 for each of its `categories`."""

    name: str
    categories: tuple[str, ...] = ()


@dataclass(frozen=True)
class Schema:
    """What a model's inputs and outputs stand for. It travels with the model, so new files are read alike."""

    columns: tuple[Column, ...] = ()
    target: str | None = None
    classes: tuple[str, ...] = ()

    def attach(self, model: nn.Module) -> None:
        """Record this on a model, as plain values, so that the model does not come to need Outlast."""
        columns = tuple((column.name, column.categories) for column in self.columns)
        setattr(model, SCHEMA_ATTRIBUTE, (columns, self.target, self.classes))

    @staticmethod
    def of(model: nn.Module | None) -> Schema | None:
        """What is recorded on a model, or on a model inside it."""
        for module in model.modules() if model is not None else ():
            if SCHEMA_ATTRIBUTE in vars(module):
                columns, target, classes = vars(module)[SCHEMA_ATTRIBUTE]
                return Schema(tuple(Column(*column) for column in columns), target, classes)
        return None


@dataclass(frozen=True, eq=False)
class Dataset(Loaded):
    """Unscaled inputs, with class indices or a row of real numbers as targets, or none.

    `notes` states every choice that was made in reading it. `named_task` is the task, if the user named it,
    and `normalised` how its images were.
    """

    inputs: Batch
    targets: Any = None
    schema: Schema = Schema()
    notes: tuple[str, ...] = ()
    named_task: str | None = None
    normalised: str | None = None

    def __len__(self) -> int:
        return batches.count(self.inputs)

    @property
    def task(self) -> str | None:
        """Either classification or regression; None without targets."""
        if not isinstance(self.targets, Tensor):
            return None
        return "regression" if self.targets.is_floating_point() else "classification"

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each class index."""
        return self.schema.classes

    @property
    def features(self) -> tuple[str, ...]:
        """The name of each input that comes from a table."""
        return tuple(
            name
            for column in self.schema.columns
            for name in [f"{column.name}={category}" for category in column.categories] or [column.name]
        )

    @property
    def pair(self) -> tuple[Batch, Tensor]:
        """The inputs and the targets."""
        if self.targets is None:
            raise InputError("This needs labelled data, and the data has no targets.")
        return self.inputs, self.targets

    @property
    def outputs(self) -> int:
        """How many outputs a model of this data has."""
        return len(self.classes) or self.pair[1][0].numel()

    def take(self, rows: Tensor | slice) -> Dataset:
        """Some of the rows."""
        return self._each(lambda tensor: tensor[rows])

    def to(self, device: torch.device | str) -> Dataset:
        """The same data on a device."""
        return self._each(lambda tensor: tensor.to(device))

    def split(self, held_out: float = 0.3, seed: int = 0) -> tuple[Dataset, Dataset]:
        """Shuffled training rows and held-out rows, with every class in proportion in both.

        >>> from outlast.files.data import load_data
        >>> train, held = load_data("iris").split(0.2)
        >>> len(train), held.targets.bincount().tolist()
        (120, [10, 10, 10])
        """
        require_between("held_out", held_out, 0, 1)
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(self))
        if self.task == "classification":
            first_labels = self.pair[1].reshape(len(self), -1)[:, 0].cpu().numpy()
            order = order[np.argsort(first_labels[order], kind="stable")]
        # Evenly spaced picks from rows grouped by class.
        is_held = np.diff(np.floor(np.arange(len(self) + 1) * held_out + 0.5)) > 0
        if is_held.all() or not is_held.any():
            raise InputError(
                f"Cannot hold out {held_out:.0%} of {len(self)} rows and keep rows on both sides."
            )
        train, held = (torch.from_numpy(rng.permutation(order[side])) for side in (~is_held, is_held))
        return self.take(train), self.take(held)

    def _each(self, function: Any) -> Dataset:
        targets = None if self.targets is None else batches.each(function, self.targets)
        return replace(self, inputs=batches.each(function, self.inputs), targets=targets)
