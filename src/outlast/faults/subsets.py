"""Choosing exactly so many components, none twice, at a few nanoseconds each."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FEW = 2048
_CROWDED = 1 / 16  # From this share on, a random byte for every component is cheaper than a sort.


def subset(size: int, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """`count` of the numbers under `size`, in order.

    Every such set is equally likely, because each step treats all numbers alike.
    """
    if count <= _FEW:
        return np.sort(rng.choice(size, count, replace=False, shuffle=False))
    if count < _CROWDED * size:
        return _by_sorting(size, count, rng)
    mask = _mask(size, count, rng) if count <= size / 2 else ~_mask(size, size - count, rng)
    if count < size / 9:  # NumPy searches a mask several times as fast if over a tenth of it is set.
        mask = np.concatenate([mask, np.ones(size // 9, bool)])
    return np.flatnonzero(mask)[:count]


def _by_sorting(size: int, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Draw a few too many, and drop the repeats and a random surplus."""
    draws = math.ceil(-size * math.log1p(-(count + _margin(count)) / size))
    found = np.empty(0, int)
    while len(found) < count:
        found = np.sort(rng.integers(size, size=draws, dtype=np.int32 if size < 2**31 else np.int64))
        found = found[_is_first(found)]
    surplus = rng.choice(len(found), len(found) - count, replace=False, shuffle=False)
    return np.delete(found, surplus).astype(np.int64, copy=False)


def _mask(size: int, count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Mark a few too few by a random byte each, and then the rest one by one."""
    words = rng.integers(2**64, size=math.ceil(size / 8), dtype=np.uint64)
    mask = words.view(np.uint8)[:size] < int(256 * (count - _margin(count)) / size)
    missing = count - int(np.count_nonzero(mask))
    while missing > 0:
        drawn = np.sort(rng.integers(size, size=missing))
        missing -= int(np.count_nonzero(_is_first(drawn) & ~mask[drawn]))
        mask[drawn] = True
    return _mask(size, count, rng) if missing else mask


def _is_first(ordered: NDArray[Any]) -> NDArray[np.bool_]:
    return np.concatenate([[True], ordered[1:] != ordered[:-1]])


def _margin(count: int) -> float:
    return 3 * math.sqrt(count)
