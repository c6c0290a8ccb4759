"""Quantisation operators as plain arithmetic, through which a fault can be followed element by element."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def spelt_out(op: Any) -> Callable[..., Any] | None:
    """A function that does what an operator does, in steps that the engine knows."""
    if op.namespace == "torchao" and op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
        return op.decompose  # type: ignore[no-any-return]
    return _PT2E.get(str(op).removeprefix("quantized_decomposed."))


def _quantise(x: Tensor, scale: float, zero_point: int, least: int, most: int, dtype: torch.dtype) -> Tensor:
    return ((x.float() * (1 / scale)).round() + zero_point).clamp(least, most).to(dtype)


def _dequantise(codes: Tensor, scale: Any, zero_point: Any, *_: Any, out_dtype: Any = None) -> Tensor:
    return torch.mul(codes.to(out_dtype or torch.float32) - zero_point, scale)


def _dequantise_channels(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    shape = -1, *[1] * (codes.ndim - 1 - axis % codes.ndim)
    centred = codes if zero_points is None else codes - zero_points.view(shape)
    return (centred * scales.view(shape)).to(out_dtype or torch.float32)


_PT2E: dict[str, Callable[..., Tensor]] = {
    "quantize_per_tensor.default": _quantise,
    "dequantize_per_tensor.default": _dequantise,
    "dequantize_per_channel.default": _dequantise_channels,
}
