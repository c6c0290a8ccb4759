"""The operators that onnxruntime's quantiser writes.

Integer products are summed as floats, which is exact up to 2²⁴ and runs on every device.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from outlast.files.exported import onnx_arithmetic, onnx_layers
from outlast.files.exported.quantising import along, centred, dequantise, saturated
from outlast.files.exported.registry import register

type ZeroPoint = Tensor | None


@register("onnx.QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: ZeroPoint = None,
    *,
    axis: int = 1,
    block_size: Literal[0] = 0,
    output_dtype: torch.dtype | None = None,
    precision: Literal[0] = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = output_dtype or torch.uint8 if zero_point is None else zero_point.dtype
    return saturated(x.to(torch.float32) / along(scale, axis, x), zero_point, axis, dtype)


@register("onnx.DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: ZeroPoint = None,
    *,
    axis: int = 1,
    block_size: Literal[0] = 0,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    return dequantise(x, x_scale, x_zero_point, axis, output_dtype or x_scale.dtype)


@register("onnx.DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, ...]:
    # The scale keeps one axis, so that there is a place for one for each row.
    low, high = x.amin().clamp(max=0).reshape(1), x.amax().clamp(min=0).reshape(1)
    scale = torch.where(high == low, 1.0, (high - low) / 255)
    zero_point = saturated(-low / scale, None, None, torch.uint8)
    return quantize_linear(x, scale, zero_point), scale, zero_point


@register("onnx.MatMulInteger")
def matmul_integer(
    x: Tensor, weight: Tensor, x_zero_point: ZeroPoint = None, weight_zero_point: ZeroPoint = None
) -> Tensor:
    sums = onnx_layers.matmul(centred(x, x_zero_point, -2), centred(weight, weight_zero_point, -1))
    return sums.to(torch.int32)


@register("onnx.ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero_point: ZeroPoint = None,
    weight_zero_point: ZeroPoint = None,
    **window: Any,
) -> Tensor:
    sums = onnx_layers.conv(centred(x, x_zero_point), centred(weight, weight_zero_point, 0), **window)
    return sums.round().to(torch.int32)


@register("onnx.QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor,
    output_scale: Tensor,
    output_zero_point: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    offsets = None if bias is None else bias.to(torch.float32)
    sums = onnx_layers.conv(
        centred(x, x_zero_point), centred(weight, weight_zero_point, 0), offsets, **window
    )
    steps = sums * along(x_scale * weight_scale / output_scale, 1, sums)
    return saturated(steps, output_zero_point, None, output_zero_point.dtype)


@register("onnx.QLinearMatMul")
def qlinear_matmul(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor,
    output_scale: Tensor,
    output_zero_point: Tensor,
) -> Tensor:
    sums = onnx_layers.matmul(centred(x, x_zero_point), centred(weight, weight_zero_point, -1))
    steps = sums * (x_scale * weight_scale / output_scale)
    return saturated(steps, output_zero_point, None, output_zero_point.dtype)


@register("onnx.com.microsoft.QGemm")
def qgemm(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor,
    bias: Tensor | None = None,
    output_scale: Tensor | None = None,
    output_zero_point: ZeroPoint = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    x, weight = centred(x, x_zero_point), centred(weight, weight_zero_point, 0 if transB else 1)
    offsets = None if bias is None else bias.to(torch.float32)
    sums, scale = (
        onnx_layers.gemm(x, weight, offsets, transA=transA, transB=transB),
        alpha * x_scale * weight_scale,
    )
    if output_scale is None or output_zero_point is None:
        return sums * scale
    return saturated(sums * (scale / output_scale), output_zero_point, None, output_zero_point.dtype)


def _requantised(values: Tensor, scale: Tensor, zero_point: ZeroPoint, like: Tensor) -> Tensor:
    return quantize_linear(values, scale, zero_point, output_dtype=like.dtype)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def call(
        left: Tensor,
        left_scale: Tensor,
        left_zero_point: ZeroPoint,
        right: Tensor,
        right_scale: Tensor,
        right_zero_point: ZeroPoint,
        output_scale: Tensor,
        output_zero_point: ZeroPoint = None,
    ) -> Tensor:
        a, b = dequantise(left, left_scale, left_zero_point), dequantise(right, right_scale, right_zero_point)
        return _requantised(function(a, b), output_scale, output_zero_point, left)

    return call


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(
        x: Tensor,
        x_scale: Tensor,
        x_zero_point: ZeroPoint,
        output_scale: Tensor,
        output_zero_point: ZeroPoint = None,
        *,
        channels_last: Literal[0] = 0,
        **attributes: Any,
    ) -> Tensor:
        values = function(dequantise(x, x_scale, x_zero_point), **attributes)
        return _requantised(values, output_scale, output_zero_point, x)

    return call


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return x.softmax(axis) if opset >= 13 else onnx_arithmetic.flat_softmax(x, axis=axis)


register("onnx.com.microsoft.QLinearAdd")(_binary(torch.add))
register("onnx.com.microsoft.QLinearMul")(_binary(torch.mul))
register("onnx.com.microsoft.QLinearAveragePool")(_unary(onnx_layers.average_pool))
register("onnx.com.microsoft.QLinearGlobalAveragePool")(_unary(onnx_layers.global_average_pool))
register("onnx.com.microsoft.QLinearLeakyRelu")(_unary(onnx_arithmetic.leaky_relu))
register("onnx.com.microsoft.QLinearSigmoid")(_unary(torch.sigmoid))
register("onnx.com.microsoft.QLinearSoftmax")(_unary(_softmax))


@register("onnx.com.microsoft.QLinearConcat")
def qlinear_concat(output_scale: Tensor, output_zero_point: Tensor, *part: Tensor, axis: int) -> Tensor:
    values = list(map(dequantise, part[::3], part[1::3], part[2::3], strict=True))
    return quantize_linear(torch.cat(values, axis), output_scale, output_zero_point)


@register("onnx.com.microsoft.QLinearWhere")
def qlinear_where(condition: Tensor, *part: Tensor) -> Tensor:
    chosen, otherwise = map(dequantise, part[:6:3], part[1:6:3], part[2:6:3], strict=True)
    return quantize_linear(torch.where(condition, chosen, otherwise), *part[6:])
