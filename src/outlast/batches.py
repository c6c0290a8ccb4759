"""Batches of inputs, outputs or targets: a tensor, or a tuple or dict of tensors, with rows along axis 0."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Batch = Tensor | tuple[Tensor, ...] | dict[str, Tensor]
type Indices = NDArray[np.int64]

# Images of different sizes are a dict of padded tensors, with each one's height and width under this key.
SIZES = "outlast_sizes"
IMAGES = "outlast_images"  # Their key, if the model takes them without a keyword.


def tensors(batch: Batch) -> list[Tensor]:
    """The tensors of a batch, in order."""
    if isinstance(batch, Tensor):
        return [batch]
    return list(batch.values() if isinstance(batch, dict) else batch)


def each(function: Callable[..., Tensor], first: Batch, *others: Any) -> Any:
    """Apply `function` to corresponding tensors of one or more batches, keeping their structure."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, dict):
        return {key: function(value, *(other[key] for other in others)) for key, value in first.items()}
    return tuple(map(function, first, *others, strict=True))


def count(batch: Batch) -> int:
    """The number of rows."""
    return tensors(batch)[0].shape[0]


def take(batch: Batch, rows: Tensor | slice) -> Any:
    """Some rows. Picking them by a tensor makes a copy."""
    if isinstance(rows, slice):
        return each(lambda tensor: tensor[rows], batch)
    return each(lambda tensor: tensor.index_select(0, rows.to(tensor.device)), batch)


def rows_of(batch: Batch) -> Iterator[Any]:
    """Each row as a batch of one."""
    return (take(batch, slice(row, row + 1)) for row in range(count(batch)))


def padded(parts: Sequence[Tensor], fill: float = 0) -> Tensor:
    """Tensors of different sizes as the rows of one, each at the start of every axis."""
    shape = [max(lengths) for lengths in zip(*(part.shape for part in parts), strict=True)]
    batch = parts[0].new_full((len(parts), *shape), fill)
    for row, part in zip(batch, parts, strict=True):
        row[*map(slice, part.shape)] = part
    return batch


def has_sizes(batch: Batch) -> bool:
    """Whether a batch holds images of different sizes."""
    return isinstance(batch, dict) and SIZES in batch


def concatenate(batches: Sequence[Batch]) -> Any:
    """Batches of one structure, joined end to end."""
    return batches[0] if len(batches) == 1 else each(lambda *parts: torch.cat(parts), *batches)


def split(inputs: Batch) -> Iterator[Batch]:
    """Consecutive batches of a size that suits the processor's cache."""
    return (take(inputs, rows) for rows in slices(count(inputs), batch_size(inputs)))


def batch_size(inputs: Batch) -> int:
    """How many rows to run at once. It decides speed alone."""
    if has_sizes(inputs):  # They run one by one anyway.
        return 1
    # A whole number is likely a token, which stands for a few hundred activations.
    numbers = sum(each[:1].numel() * (1 if each.is_floating_point() else 96) for each in tensors(inputs))
    fitting = 2**18 // max(numbers, 1)
    return min(max(fitting, 8), 2048)


def fewest(inputs: Batch) -> int:
    """How many rows to try a model on. A second costs too much if each is a large image."""
    return 1 if has_sizes(inputs) or sum(each[:1].numel() for each in tensors(inputs)) >= 2**17 else 2


def slices(rows: int, most: int) -> Iterator[slice]:
    """The fewest even slices of so many rows that hold at most `most` each."""
    parts = math.ceil(rows / most)
    return (slice(rows * part // parts, rows * (part + 1) // parts) for part in range(parts))


def spread(rows: int, most: int) -> slice:
    """At most `most` of so many rows, evenly spaced."""
    return slice(None, None, math.ceil(rows / most))
