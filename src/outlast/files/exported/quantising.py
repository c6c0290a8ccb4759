"""Between numbers and their integer codes, in elementwise operators that a campaign can trace."""

import torch
from torch import Tensor

from outlast.files.exported.registry import register
from outlast.files.packed import inner_tensors


def along(values: Tensor, axis: int | None, like: Tensor) -> Tensor:
    """One value, or one for each channel, shaped to broadcast against a tensor."""
    if axis is None or values.numel() == 1:
        return values.reshape(()) if values.ndim else values
    return values.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim))


def centred(codes: Tensor, zero_point: Tensor | None, axis: int | None = None) -> Tensor:
    """Codes less their zero point, as floats."""
    steps = codes.to(torch.float32)
    return steps if zero_point is None else steps - along(zero_point, axis, codes)


def saturated(
    steps: Tensor,
    zero_point: Tensor | None,
    axis: int | None,
    dtype: torch.dtype,
) -> Tensor:
    """The codes nearest to numbers in units of their scale. As in onnxruntime, NaN gets the lowest."""
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    codes = steps.round() if zero_point is None else steps.round() + along(zero_point, axis, steps)
    return codes.nan_to_num(low).clamp(low, high).to(dtype)


@register("outlast.dequantise")
def dequantise(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    axis: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The numbers that codes stand for."""
    values = centred(codes, zero_point, axis) * along(scale, axis, codes)
    return values if values.dtype == dtype else values.to(dtype)


@register("outlast.quantise")
def quantise(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    """PyTorch's way, which multiplies by the reciprocal. ONNX divides, and rounds a few values otherwise."""
    steps = x.to(torch.float32) * along(scale.reciprocal(), axis, x)
    return (steps.round() + along(zero_point, axis, x)).clamp(low, high).to(dtype)


@register("outlast.inner")
def inner(weight: Tensor, name: str) -> Tensor:
    """A part of one of torchao's tensors, such as its codes."""
    return inner_tensors(weight)[name]
