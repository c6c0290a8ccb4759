"""Indices that name a place on each axis, such as (3, 0, 2, 1). They are packed until the shape is known."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from outlast.errors import InputError
from outlast.faults.records import SITES, Failures

_BITS, _MOST_AXES = 63, 6


def is_tuple(cell: Any) -> bool:
    """Whether a table's cell holds coordinates, as they are or as text."""
    return cell.lstrip().startswith(("(", "[")) if isinstance(cell, str) else np.ndim(cell) == 1


def packed(cell: Any) -> tuple[int, int] | None:
    """A cell's coordinates as one number, and how many they are; None unless they are small whole numbers."""
    words = re.findall(r"[^\s,]+", cell.strip("()[] ")) if isinstance(cell, str) else list(map(str, cell))
    if not (0 < len(words) <= _MOST_AXES and all(word.isdecimal() for word in words)):
        return None
    places, bits = list(map(int, words)), _BITS // len(words)
    if max(places) >> bits:
        return None
    return sum(place << bits * axis for axis, place in enumerate(places)), len(places)


def unpacked(index: int, axes: int) -> tuple[int, ...]:
    """The coordinates that `packed` was given."""
    bits = _BITS // axes
    return tuple(index >> bits * axis & (1 << bits) - 1 for axis in range(axes))


def flattened(failures: Failures, names: Sequence[str], shapes: Mapping[str, Sequence[int]]) -> Failures:
    """The failures with row-major indices in place of coordinates."""
    flat, rows = failures.copy(), np.flatnonzero(failures["axes"])
    flat["axes"] = 0
    listed = failures[rows][["site", "tensor", "index", "axes"]].tolist()
    for row, (site, tensor, index, axes) in zip(rows, listed, strict=True):
        name, places = names[tensor], unpacked(index, axes)
        if SITES[site] != "weight" or name not in shapes:
            raise InputError(
                f"The index {places} needs a stored tensor with one number in each element, and the model "
                f"has none named {name!r}. For a node, an activation or packed numbers, give a flat index."
            )
        try:
            flat["index"][row] = np.ravel_multi_index(places, shapes[name])
        except ValueError:
            raise InputError(f"Index {places} is outside {name}, of shape {tuple(shapes[name])}.") from None
    return flat
