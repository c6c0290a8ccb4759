"""Indices that name a place on each axis, such as (3, 0, 2, 1). They are packed until the shape is known."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from outlast.errors import InputError, listing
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
    return joined(places), len(places)


def joined(places: Sequence[Any]) -> Any:
    """Coordinates as one number; or an array for each axis as one array."""
    return sum(place << _BITS // len(places) * axis for axis, place in enumerate(places))


def unpacked(index: Any, axes: int) -> tuple[Any, ...]:
    """The inverse of `joined`."""
    bits = _BITS // axes
    return tuple(index >> bits * axis & (1 << bits) - 1 for axis in range(axes))


def flattened(failures: Failures, names: Sequence[str], shapes: Mapping[str, Sequence[int]]) -> Failures:
    """The failures with row-major indices in place of coordinates."""
    flat, rows = failures.copy(), np.flatnonzero(failures["axes"])
    flat["axes"] = 0
    sites, tensors, ranks = (failures[name][rows].astype(np.int64) for name in ("site", "tensor", "axes"))
    kinds = (tensors * len(SITES) + sites) * (_MOST_AXES + 1) + ranks
    for kind in np.unique(kinds):
        own = rows[kinds == kind]
        site, tensor, axes = failures[own[0]][["site", "tensor", "axes"]].tolist()
        name, places = names[tensor], np.stack(unpacked(failures["index"][own], axes))
        if SITES[site] != "weight" or name not in shapes:
            raise InputError(
                f"The index {tuple(places[:, 0].tolist())} needs a stored tensor with one number in each "
                f"element, and the model has none named {name!r}. It has: {listing(shapes)}. For a node, an "
                "activation or packed numbers, give a flat index."
            )
        shape = tuple(shapes[name])
        outside = (shape <= places.T).any(1) if len(shape) == axes else np.ones(len(own), bool)
        if outside.any():
            first = tuple(places[:, outside.argmax()].tolist())
            raise InputError(f"Index {first} is outside {name}, of shape {shape}.")
        flat["index"][own] = np.ravel_multi_index(tuple(places), shape)
    return flat
