"""Numbers as the hardware stores them, and the arithmetic of a hit on them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast.faults.records import Hits

_INTEGER_OF_BYTES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def storage(tensor: object) -> Tensor | None:
    """The plain tensor that holds one number for each element of a weight, or None if there is none.

    Writes to it reach the weight and are hidden from autograd.
    """
    if not isinstance(tensor, Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as torchao's, lists its codes first.
        inner = storage(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
        return inner if inner is not None and inner.shape == tensor.shape else None
    if tensor.is_quantized or tensor.is_complex() or tensor.layout != torch.strided:
        return None
    return tensor.data


def width(values: Tensor) -> int:
    """The bits in each number."""
    return values.element_size() * 8


def as_words(values: Tensor) -> Tensor:
    """The same memory, seen as signed integers."""
    return values.view(_INTEGER_OF_BYTES[values.element_size()])


def handy(tensor: Tensor) -> Any:
    """The same memory for indexing and operators: on the CPU as an array, whose small steps cost a fifth."""
    return tensor.numpy() if tensor.is_cpu else tensor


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
    if not dtype.is_floating_point:
        values = values.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return values.to(dtype)


def column(hits: Hits, field: str, like: Tensor) -> Tensor:
    """One field of the hits, ready to broadcast, in the type and on the device of `like`."""
    return torch.from_numpy(np.require(hits.packed(field), requirements=["C", "W"])).to(like)


def moved(values: Tensor, hits: Hits, peaks: Tensor | None = None) -> Tensor:
    """New numbers: `values[..., k]`, scaled and shifted by `hits[k]`.

    `peaks` sizes the hits that are still relative to a range.
    """
    if not (hits.uses("gain") or hits.uses("offset") or hits.uses("peaks")):
        return values.clone()
    wide = computable(values)
    gain, offset = column(hits, "gain", wide), column(hits, "offset", wide)
    if peaks is not None:
        offset = offset + column(hits, "peaks", wide) * peaks
    # Selected, not multiplied: 0 × inf must be 0, and an untouched -0.0 or NaN must keep its bits.
    changed = (gain * wide if hits.uses("gain") else wide) + offset
    if not hits.packed("gain").all():
        changed = torch.where(gain == 0, offset, changed)
    if peaks is None and not np.count_nonzero(hits.packed("offset") == 0):
        return stored_as(changed, values.dtype)
    return torch.where((gain == 1) & (offset == 0), values, stored_as(changed, values.dtype))


def corrupt(values: Tensor, hits: Hits, peaks: Tensor | None = None) -> Tensor:
    """`moved`, and with the bits struck too. Gradients pass through changed bits unchanged."""
    result = moved(values, hits, peaks)
    words = as_words(result.data)
    if hits.uses("flip"):
        words ^= column(hits, "flip", words)
    if hits.uses("hold"):
        words &= ~column(hits, "hold", words)
        words |= column(hits, "held", words)
    return result


def fading(hits: Hits, now: float) -> np.ndarray:
    """The share of its value that each drifting number still shows."""
    return np.asarray((1 + (now - hits["time"]) / hits["timescale"]) ** -hits["decay"])
