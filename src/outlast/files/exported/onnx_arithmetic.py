"""ONNX's elementwise operators and reductions."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from outlast.files.exported.registry import register

# fmt: off
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs, "Atan": torch.atan, "Ceil": torch.ceil, "Cos": torch.cos, "Erf": torch.erf,
    "Exp": torch.exp, "Floor": torch.floor, "HardSwish": F.hardswish, "Identity": lambda x: x,
    "IsNaN": torch.isnan, "Log": torch.log, "Mish": F.mish, "Neg": torch.neg, "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal, "Relu": torch.relu, "Round": torch.round, "Sigmoid": torch.sigmoid,
    "Sign": torch.sign, "Sin": torch.sin, "Softplus": F.softplus, "Softsign": F.softsign, "Sqrt": torch.sqrt,
    "Tanh": torch.tanh,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "And": torch.logical_and, "Equal": torch.eq, "Greater": torch.gt, "GreaterOrEqual": torch.ge,
    "Less": torch.lt, "LessOrEqual": torch.le, "Or": torch.logical_or, "Sub": torch.sub,
    "Xor": torch.logical_xor, "BitwiseAnd": torch.bitwise_and, "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
}
_VARIADIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Max": torch.maximum, "Min": torch.minimum, "Sum": torch.add,
}
_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceL2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceSum": lambda x, axes, keep: x.sum(axes, keep, dtype=x.dtype),
    "ReduceSumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
}
# fmt: on


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def call(constant: Tensor) -> Tensor:
        return function(constant)

    return call


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def call(left: Tensor, right: Tensor) -> Tensor:
        return function(left, right)

    return call


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def call(*operand: Tensor) -> Tensor:
        return reduce(function, operand)

    return call


def _reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    def call(
        x: Tensor, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:  # Each element is reduced alone.
            return function(x.unsqueeze(-1), [-1], False)
        return function(x, axes or list(range(x.ndim)), bool(keepdims))

    return call


_FAMILIES: list[tuple[Any, Any]] = [
    (_unary, _UNARY),
    (_binary, _BINARY),
    (_variadic, _VARIADIC),
    (_reduction, _REDUCTIONS),
]
for _wrap, _family in _FAMILIES:
    for _name, _function in _family.items():
        register(f"onnx.{_name}")(_wrap(_function))


@register("onnx.Add")
def add(*bias: Tensor) -> Tensor:  # A stored operand is named for its role, on either side.
    return torch.add(*bias)


@register("onnx.Mul")
def mul(*gain: Tensor) -> Tensor:
    return torch.mul(*gain)


@register("onnx.Mod")
def mod(left: Tensor, right: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(left, right) if fmod else torch.remainder(left, right)


@register("onnx.Where")
def where(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(condition, chosen, otherwise)


@register("onnx.Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return x if min is None and max is None else torch.clamp(x, min, max)


@register("onnx.IsInf")
def is_inf(x: Tensor, *, detect_negative: Literal[1] = 1, detect_positive: Literal[1] = 1) -> Tensor:
    return x.isinf()


@register("onnx.LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@register("onnx.PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@register("onnx.Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@register("onnx.Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * F.elu(x, alpha)


@register("onnx.HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@register("onnx.Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@register("onnx.Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * torch.sigmoid(alpha * x)


@register("onnx.Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@register("onnx.LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


@register("onnx.Softmax before opset 13")
def flat_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.flatten(axis).softmax(-1).reshape(x.shape)


@register("onnx.LogSoftmax before opset 13")
def flat_log_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.flatten(axis).log_softmax(-1).reshape(x.shape)


@register("onnx.ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: Literal[0] = 0) -> Tensor:
    return x.argmax(axis, bool(keepdims))


@register("onnx.ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: Literal[0] = 0) -> Tensor:
    return x.argmin(axis, bool(keepdims))


@register("onnx.CumSum")
def cum_sum(x: Tensor, axis: Any, *, exclusive: Literal[0] = 0, reverse: Literal[0] = 0) -> Tensor:
    return x.cumsum(axis[0] if isinstance(axis, list) else axis, dtype=x.dtype)
