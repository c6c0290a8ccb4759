"""Ranges of stored numbers in any format, and stand-ins for those that cannot be trusted."""

import math

import torch
from torch import Tensor

from outlast.faults.words import stored_as


def extremes(values: Tensor) -> tuple[float, float]:
    """The least number and the greatest. Both are NaN if any is."""
    low, high = torch.aminmax(_comparable(values))
    return low.item(), high.item()


def around(values: Tensor, margin: float = 2) -> tuple[float, float] | None:
    """A range for statistics or scales, which keeps positive ones so. None if any is not finite."""
    low, high = extremes(values)
    limit = margin * max(-low, high)
    return (low / margin if low >= 0 else -limit, limit) if math.isfinite(limit) else None


def all_inside(values: Tensor, low: float, high: float) -> bool:
    """Whether no number is NaN or out of the range."""
    least, greatest = extremes(values)
    return low <= least and greatest <= high


def inside(values: Tensor, low: float, high: float) -> Tensor:
    """Which numbers are in the range."""
    values = _comparable(values)
    return (low <= values) & (values <= high)


def clamped(values: Tensor, limit: float) -> Tensor:
    """The nearest numbers within ± the limit."""
    if values.is_floating_point():
        return _comparable(values).clamp(-limit, limit).to(values.dtype)
    return stored_as(values.double().clamp(-limit, limit), values.dtype)


def replaced(values: Tensor, lost: Tensor, *, by_mean: bool) -> Tensor:
    """The numbers with 0, or the mean of the others, for each that is `lost`."""
    numbers = _comparable(values)
    kept = torch.where(lost, 0, numbers)
    if by_mean:
        finite = kept.float().nan_to_num(0, 0, 0)  # A mask may hold infinities.
        mean = finite.sum() / (~lost).sum().clamp(min=1)
        kept = torch.where(lost, (mean if values.is_floating_point() else mean.round()).to(kept.dtype), kept)
    return kept.to(values.dtype)


def _comparable(values: Tensor) -> Tensor:
    """PyTorch computes little on float8 or on wide unsigned types, and ONNX runtimes on narrow integers."""
    if values.is_floating_point():
        return values.float() if values.itemsize == 1 else values
    return values.long()
