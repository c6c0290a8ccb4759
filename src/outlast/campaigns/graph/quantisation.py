"""Quantisation operators as plain arithmetic, through which a fault can be followed element by element."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def spelt_out(op: Any) -> Callable[..., Any] | None:
    """A function that does what an operator does, in steps that the engine knows."""
    if op.namespace == "torchao" and op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
        return op.decompose  # type: ignore[no-any-return]
    return _dequantise_channels if str(op) == "quantized_decomposed.dequantize_per_channel.default" else None


def _dequantise_channels(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    shape = -1, *[1] * (codes.ndim - 1 - axis % codes.ndim)
    centred = codes if zero_points is None else codes - zero_points.view(shape)
    return (centred * scales.view(shape)).to(out_dtype or torch.float32)
