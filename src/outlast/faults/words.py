"""Numbers as the hardware stores them, and the arithmetic of a hit on them."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from outlast.faults.records import Hits

_INTEGER_OF_BYTES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALL = slice(None)


def width(values: Tensor) -> int:
    """The bits in each number."""
    return values.element_size() * 8


def as_words(values: Tensor) -> Tensor:
    """The same memory, seen as signed integers."""
    return values.view(_INTEGER_OF_BYTES[values.element_size()])


def peak(values: Tensor) -> float:
    """The largest magnitude."""
    low, high = torch.aminmax(values)
    return max(-float(low), float(high))


def within(values: Tensor, limit: float) -> bool:
    """Whether no number is NaN or beyond ± the limit."""
    low, high = torch.aminmax(values.detach() if values.requires_grad else values)
    return -limit <= low.item() and high.item() <= limit


def computable(values: Tensor) -> Tensor:
    """The numbers in a float type that is wide enough to work on them."""
    return values if values.dtype == torch.float64 else values.float()


def stored_as(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest numbers that `dtype` can hold."""
    if dtype == torch.bool:
        return values.round() != 0
    if not dtype.is_floating_point:
        values = values.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    elif dtype.itemsize == 1:  # Quantisers saturate, where a cast would give NaN.
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)


def on_device(values: ArrayLike, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An array on the device of `like`, and by default in its type. It may share the array's memory."""
    return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(like.device, dtype or like.dtype)


def rows_of(column: Tensor, rows: slice) -> Tensor:
    """Some rows of a column, which has no axis if it holds one value throughout."""
    return column[rows] if column.ndim else column


class Effects:
    """The arithmetic of some hits, for numbers `like` these and on their device.

    Hit k applies to `[..., k]`. A column that no hit uses is None, and costs nothing.
    """

    def __init__(self, hits: Hits, like: Tensor) -> None:
        self._dtype, word = like.dtype, _INTEGER_OF_BYTES[like.element_size()]
        self._affine = self._flip = self._free = self._held = None
        if hits.uses("gain") or hits.uses("offset") or hits.uses("peaks"):
            wide = torch.float64 if like.dtype == torch.float64 else torch.float32
            self._affine = [on_device(hits.packed(name), like, wide) for name in ("gain", "offset", "peaks")]
        if hits.uses("flip"):
            self._flip = on_device(hits.packed("flip"), like, word)
        if hits.uses("hold"):
            self._free = on_device(~hits.packed("hold"), like, word)
            self._held = on_device(hits.packed("held"), like, word) if hits.uses("held") else None

    def apply(self, values: Tensor, rows: slice = _ALL, peaks: Tensor | None = None) -> Tensor:
        """New numbers. Gradients pass through changed bits unchanged.

        `peaks` sizes the hits that are still relative to a range.
        """
        result = self._scale_and_shift(values, rows, peaks)
        if self._flip is not None or self._free is not None:
            words = as_words(result.data)
            words.copy_(self._change_bits(words, rows))
        return result

    def apply_to_words(self, words: Tensor, rows: slice) -> Tensor:
        """`apply`, to numbers that are seen as words."""
        if self._affine is not None:
            words = as_words(self._scale_and_shift(words.view(self._dtype), rows, None))
        return self._change_bits(words, rows)

    def hold(self, words: Tensor, rows: slice) -> Tensor:
        """The words with their stuck bits at their values."""
        if self._free is not None:
            words = words & rows_of(self._free, rows)
        return words if self._held is None else words | rows_of(self._held, rows)

    def _change_bits(self, words: Tensor, rows: slice) -> Tensor:
        return self.hold(words if self._flip is None else words ^ rows_of(self._flip, rows), rows)

    def _scale_and_shift(self, values: Tensor, rows: slice, peaks: Tensor | None) -> Tensor:
        if self._affine is None:
            return values.clone()
        gain, offset, relative = (rows_of(column, rows) for column in self._affine)
        if peaks is not None:
            offset = offset + relative * peaks
        # Selected, not multiplied: 0 × inf must be 0, and an untouched -0.0 or NaN must keep its bits.
        changed = torch.where(gain == 0, offset, gain * computable(values) + offset)
        return torch.where((gain == 1) & (offset == 0), values, stored_as(changed, values.dtype))


def corrupt(values: Tensor, hits: Hits, peaks: Tensor | None = None) -> Tensor:
    """New numbers: `values[..., k]` after `hits[k]`. `peaks` sizes the hits that are relative to a range."""
    return Effects(hits, values).apply(values, peaks=peaks)


class Decay:
    """The drift of some hits, on the device of `like`."""

    def __init__(self, hits: Hits, like: Tensor) -> None:
        # An age is a small difference of large times, so it needs double precision, which MPS lacks.
        dtype = torch.float32 if like.is_mps else torch.float64
        self._start, self._timescale, self._exponent = (
            on_device(hits.packed(name), like, dtype) for name in ("time", "timescale", "decay")
        )

    def share_left(self, rows: slice, now: float) -> Tensor:
        """The share of its value that each number still shows."""
        age = now - rows_of(self._start, rows)
        return (1 + age / rows_of(self._timescale, rows)) ** -rows_of(self._exponent, rows)
